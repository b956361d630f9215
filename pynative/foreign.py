"""What the rest of the dispatcher needs to know of torch, without importing it."""

import sys
from typing import Any

from ops.registry import UnknownOpError, get_op_def


def is_torch_instance(value: Any, class_name: str) -> bool:
    """Whether a value is an instance of one of torch's classes, such as ``nn.Module``."""
    kind: Any = sys.modules.get("torch")
    for part in class_name.split("."):
        kind = getattr(kind, part, None)
    return kind is not None and isinstance(value, kind)


def name_of_op(op: Any) -> str:
    """The name of one of our ops or, once torch is imported, of one of its, as in ``aten.mm``."""
    torch: Any = sys.modules.get("torch")
    if torch is not None and type(op).__module__ == "torch._ops":
        op = ".".join(str(op).split(".")[:2])
    try:
        return get_op_def(op).name
    except UnknownOpError:
        name = op if "." in op else f"aten.{op}"
        namespace, _, bare = name.partition(".")
        if torch is None or not hasattr(getattr(torch.ops, namespace, None), bare):
            raise
        return str(name)
