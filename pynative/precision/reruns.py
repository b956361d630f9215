"""Reruns a call on shadow values, with nothing in 16 bits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.casting import compute_dtype
from ops.dtype import FLOATS, Kind, Number, float16
from ops.errors import reraise_if_from_signal
from pynative.dispatch import run_op
from pynative.host_arrays import NESTING
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor, wrap
from pynative.tree import tree_contains, tree_leaves, tree_map

_COMPARISONS = ("greater", "greater_equal", "less", "less_equal")
_CLAMPS = ("clip", "minimum", "maximum")
_NEAR_THE_LIMIT = 0.9


class RerunError(Exception):
    """A call cannot be tracked. The message is the reason, worded to follow the op's name."""


def unclamped_bounds(info: FrontendOpRunInfo, has_faults: bool) -> dict[Operand, float]:
    """Map each bound of a clamp near float16's limit to the infinite bound that replaces it.

    A program clamps like that to hide an overflow, which float32 would not need. A comparison can
    clamp too, but is unclamped only for an upper bound and after a fault, so mask tests still work.
    """
    op = info.op_def
    is_comparison = has_faults and op.answers_to(*_COMPARISONS)
    if not op.tags.standard_name or not (is_comparison or op.answers_to(*_CLAMPS)):
        return {}
    limit, unclamped = FLOATS[float16].overflows, {}
    for each in info.operands[1:] if op.answers_to("clip") else info.operands:
        if each.given.shape == () and each.spec.dtype.category is Kind.FLOAT:
            bound = float(each.value)
            is_upper = is_comparison or op.answers_to("minimum") or each.name.startswith("max")
            is_constant = each.given.weak or not is_comparison
            if is_constant and _NEAR_THE_LIMIT * limit <= (bound if is_upper else -bound) <= limit:
                unclamped[each] = math.copysign(math.inf, bound)
    return unclamped if len(unclamped) < len(info.operands) else {}


def reads_numbers(info: FrontendOpRunInfo) -> bool:
    """Whether the call reads a list of numbers straight to its dtype, as ``asarray`` does."""
    first = info.op_def.args[0].input if info.args else None
    if first is None or first.reads != "data":
        return False
    return isinstance(info.args[0], NESTING) and not tree_contains(info.args[0], Tensor)


def rerun(
    info: FrontendOpRunInfo,
    tensor_for: Callable[[Operand], Tensor],
    unclamped: dict[Operand, float],
) -> list[Tensor]:
    """Return the call's outputs when ``tensor_for`` supplies its tensors."""
    op = info.op_def
    values = {
        each: tensor_for(each) if isinstance(each.value, Tensor) else each.value
        for each in info.operands
    }
    if reads_numbers(info):
        values[info.operands[0]] = info.args[0]  # The operand was rounded when it was read.
    for each, bound in unclamped.items():
        is_tensor = op.tags.external and isinstance(each.value, Tensor)
        values[each] = wrap(np.array(bound, np.float32)) if is_tensor else bound
    attributes = {
        name: _with_compute_dtypes(value) if name == "dtype" or op.tags.external else value
        for name, value in info.attrs.items()
    }
    try:
        if op.tags.external:  # Torch does its own promotion.
            arrays = {each: getattr(value, "_data", value) for each, value in values.items()}
            args, kwargs = info.call_with(arrays.__getitem__, attributes)
            return list(map(wrap, op.kernel(*args, **kwargs)))
        args, kwargs = info.call_with(values.__getitem__, attributes)
        result: Any = run_op(op, *args, **kwargs)
    except Exception as error:
        reraise_if_from_signal(error)
        problem = str(error).partition("\n")[0]
        raise RerunError(f"fails on the float32 run's values: {problem}") from None
    return list(tree_leaves(result, Tensor))


def _with_compute_dtypes(attribute: Any) -> Any:
    return tree_map(lambda x: compute_dtype(x) if isinstance(x, Number) else x, attribute)
