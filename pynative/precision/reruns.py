"""Running a call again on other values, with nothing in 16 bits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.casting import widened
from ops.dtype import FLOATS, Kind, Number, float16
from ops.errors import reraise_if_from_signal
from pynative.backend.reading import NESTING
from pynative.dispatch import run_op
from pynative.precision.opening import holds_tensors
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor, wrap

_COMPARISONS = ("greater", "greater_equal", "less", "less_equal")
_CLAMPS = ("clip", "minimum", "maximum")
_NEAR_THE_LIMIT = 0.9


class RerunError(Exception):
    """A call that cannot be followed. The message says why, as it reads after the op's name."""


def bounds_at_the_limit(info: FrontendOpRunInfo, has_faults: bool) -> dict[Operand, float]:
    """The bounds of a clamp to about float16's range, each with the one that lifts it.

    A program clamps so to hide an overflow, and would not in float32. It may also do so by a
    comparison, which is lifted only on the upper side and beside a fault, to spare tests of masks.
    """
    op = info.op_def
    is_comparison = has_faults and op.answers_to(*_COMPARISONS)
    if not op.trusted or not (is_comparison or op.answers_to(*_CLAMPS)):
        return {}
    limit, lifted = FLOATS[float16].overflows, {}
    for each in info.operands[1:] if op.answers_to("clip") else info.operands:
        if each.given.shape == () and each.spec.dtype.category is Kind.FLOAT:
            bound = float(each.value)
            is_upper = is_comparison or op.answers_to("minimum") or each.name.startswith("max")
            is_constant = each.given.weak or not is_comparison
            if is_constant and _NEAR_THE_LIMIT * limit <= (bound if is_upper else -bound) <= limit:
                lifted[each] = math.copysign(math.inf, bound)
    return lifted if len(lifted) < len(info.operands) else {}


def reads_numbers(info: FrontendOpRunInfo) -> bool:
    """Whether the call reads a list of numbers straight to its dtype, as ``asarray`` does."""
    first = info.op_def.args[0].input if info.args else None
    if first is None or first.reads != "data":
        return False
    return isinstance(info.args[0], NESTING) and not holds_tensors(info.args[0])


def rerun(
    info: FrontendOpRunInfo, tensor_for: Callable[[Operand], Tensor], lifted: dict[Operand, float]
) -> list[Tensor]:
    """The call's outputs from other tensors."""
    op = info.op_def
    values = {
        each: tensor_for(each) if isinstance(each.value, Tensor) else each.value
        for each in info.operands
    }
    if reads_numbers(info):
        values[info.operands[0]] = info.args[0]  # It was rounded as it was read.
    for each, bound in lifted.items():
        is_tensor = op.is_torch and isinstance(each.value, Tensor)
        values[each] = wrap(np.array(bound, np.float32)) if is_tensor else bound
    attributes = {
        name: _widened(value) if name == "dtype" or op.is_torch else value
        for name, value in info.attrs.items()
    }
    try:
        if op.is_torch:  # Torch promotes for itself.
            arrays = {each: getattr(value, "_data", value) for each, value in values.items()}
            args, kwargs = info.call_with(arrays.__getitem__, attributes)
            return list(map(wrap, op.kernel(*args, **kwargs)))
        args, kwargs = info.call_with(values.__getitem__, attributes)
        result: Any = run_op(op, *args, **kwargs)
    except Exception as error:
        reraise_if_from_signal(error)
        problem = str(error).partition("\n")[0]
        raise RerunError(f"fails on the float32 run's values: {problem}") from None
    members = result if isinstance(result, list | tuple) else [result]
    return [each for each in members if isinstance(each, Tensor)]


def _widened(attribute: Any) -> Any:
    if isinstance(attribute, list):
        return list(map(_widened, attribute))
    return widened(attribute) if isinstance(attribute, Number) else attribute
