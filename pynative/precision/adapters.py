"""What the shadow runs need from each array library: pynative's own, and PyTorch.

Both libraries' tensors arrive as strided views of a ``Storage`` in the CPU's memory, so the shadows
themselves are NumPy arrays. The libraries differ in how an op is run again.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ops.dtype import Number, float16
from ops.errors import reraise_if_from_signal
from ops.op_def import AnyOp
from pynative.dispatch import run_op
from pynative.host_arrays import NESTING
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor
from pynative.tree import tree_contains, tree_leaves

Widen = Callable[[Number], Number]
"""From a dtype of the real run to the dtype that the shadow runs use in its place."""


class RerunError(Exception):
    """A call cannot be tracked. The message is the reason, worded to follow the op's name."""


class Adapter(Protocol):
    """One array library."""

    def rerun(
        self, info: FrontendOpRunInfo, values: dict[Operand, Any], widen: Widen
    ) -> list[Tensor]:
        """Call an op again, with a Tensor or a number for each operand, and return its outputs."""

    def unreachable(self, owners: Sequence[Any]) -> set[int]:
        """Return the ``id`` of each of these live storages' owners that no Python code can use."""


class _Native:
    """The adapter for pynative's own ops."""

    def rerun(
        self, info: FrontendOpRunInfo, values: dict[Operand, Any], widen: Widen
    ) -> list[Tensor]:
        if reads_numbers(info):  # The operand was rounded when it was read.
            values = values | {info.operands[0]: info.args[0]}
        attributes = dict(info.attrs)
        if isinstance(attributes.get("dtype"), Number):
            attributes["dtype"] = widen(attributes["dtype"])
        args, kwargs = info.call_with(values.__getitem__, attributes)
        return list(tree_leaves(run_op(info.op_def, *args, **kwargs), Tensor))

    def unreachable(self, owners: Sequence[Any]) -> set[int]:
        return set()


_NATIVE = _Native()


def _torch_adapter() -> Adapter:
    from pynative.torch import adapter  # It imports torch.

    return adapter


def adapter_for(op: AnyOp) -> Adapter:
    """Return the adapter of the library that defines an op."""
    return _torch_adapter() if op.tags.external else _NATIVE


def adapters_in_use() -> list[Adapter]:
    """Return the adapter of each library that may have made a tensor."""
    return [_NATIVE, _torch_adapter()] if "pynative.torch.bridge" in sys.modules else [_NATIVE]


def reads_numbers(info: FrontendOpRunInfo) -> bool:
    """Whether the call reads a list of numbers straight to its dtype, as ``asarray`` does."""
    first = info.op_def.args[0].input if info.args else None
    if first is None or first.reads != "data":
        return False
    return isinstance(info.args[0], NESTING) and not tree_contains(info.args[0], Tensor)


def only_moves_data(info: FrontendOpRunInfo) -> bool:
    """Whether an op is a built-in that rounds nothing, such as a gather or a comparison."""
    op = info.op_def
    if not op.tags.reproducible or op.autocast != "never":
        return False
    has_numbers = any(each.given.weak for each in info.operands)
    return not (op.writes or info.casts or has_numbers or "dtype" in info.attrs)


def written_tensors(info: FrontendOpRunInfo) -> list[Tensor]:
    """Return the tensors that a call writes."""
    return [each.value for each in info.operands if each.input_rule.write]


def rerun(info: FrontendOpRunInfo, values: dict[Operand, Any], widen: Widen) -> list[Tensor]:
    """Return a call's outputs in a shadow run. ``values`` replaces some of its operands."""
    values = {each: each.value for each in info.operands} | values
    try:
        return adapter_for(info.op_def).rerun(info, values, widen)
    except Exception as error:
        reraise_if_from_signal(error)
        problem = str(error).partition("\n")[0]
        raise RerunError(f"fails on the {widen(float16)} run's values: {problem}") from None
