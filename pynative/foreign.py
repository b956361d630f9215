"""What the rest of the dispatcher needs to know of torch, without importing it."""

import sys
from types import FrameType
from typing import Any

from ops.registry import UnknownOpError, get_op_def

_USE_CUSTOM_OP = "To call an op on torch's tensors, with gradients, use pn.torch.custom_op(op)."
WAY_TO_TORCH = (
    "PyTorch does not take a pynative Tensor. Convert it with torch.from_dlpack(x), which carries "
    f"no gradient. {_USE_CUSTOM_OP}"
)


def why_torch_keeps(value: Any) -> str | None:
    """For a torch tensor that NumPy has failed to read, the cause and the way across."""
    if not is_torch_instance(value, "Tensor"):
        return None
    is_narrow = str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))
    if not (value.requires_grad or is_narrow):
        return None
    cause = "requires grad" if value.requires_grad else f"is {value.dtype}, which NumPy lacks"
    steps = ".detach()" * value.requires_grad + ".float()" * is_narrow
    return (
        f"this torch {type(value).__name__} {cause}.\n"
        f"{_USE_CUSTOM_OP} For the values alone, pass pn.from_dlpack(t{steps})."
    )


def is_torch_frame(frame: FrameType) -> bool:
    """Whether a frame runs torch's own code."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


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
