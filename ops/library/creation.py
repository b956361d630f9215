"""Ops that make a tensor from a shape or a range."""

import math
from typing import Any

import numpy as np

from ops.attributes import Device, DType
from ops.casting import Array, cast, check_holds, check_keeps_imaginary
from ops.dtype import Kind, Number
from ops.errors import DispatchTypeError, DispatchValueError, shown
from ops.infer import checked_shape, ranked
from ops.library._rules import Data
from ops.library.conversion import dtype_of_data
from ops.promotion import RuleSet
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of

Sizes = int | tuple[int, ...]


def default_float(rules: RuleSet, *inputs: Any, **attributes: Any) -> Number:
    """The rule set's default float."""
    return rules.default_float


def _shaped(shape: Sizes, dtype: Number) -> TensorSpec:
    return spec_of(checked_shape(shape), dtype)


FROM_SHAPE: Rules = {"infer": _shaped, "default_dtype": default_float, "autocast": "never"}


@builtin(FROM_SHAPE, aliases=["Zeros"])
def zeros(shape: Sizes, *, dtype: DType = None, device: Device | None = None) -> Array:
    """A tensor of zeros."""
    return np.zeros(shape, dtype.dtype)


@builtin(FROM_SHAPE, aliases=["Ones"])
def ones(shape: Sizes, *, dtype: DType = None, device: Device | None = None) -> Array:
    """A tensor of ones."""
    return np.ones(shape, dtype.dtype)


def _filled(shape: Sizes, fill_value: TensorSpec, dtype: Number) -> TensorSpec:
    ranked("fill_value", fill_value, 0)
    check_keeps_imaginary("fill_value", fill_value.dtype, dtype)
    return _shaped(shape, dtype)


@builtin(infer=_filled, default_dtype=dtype_of_data, autocast="never", aliases=["FillV2"])
def full(
    shape: Sizes, fill_value: Data, *, dtype: DType = None, device: Device | None = None
) -> Array:
    """A tensor of one value, which is a number or a 0-d tensor."""
    return np.full(shape, cast(fill_value, dtype))


def _range_dtype(rules: RuleSet, **bounds: Any) -> Number:
    has_float = any(isinstance(each, float) for each in bounds.values())
    return rules.default_dtype(Kind.FLOAT if has_float else Kind.INT)


def _range(start: float, stop: float | None, step: float) -> tuple[float, int]:
    """The first element and the length."""
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise DispatchValueError("step must not be 0.")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return start, max(0, -((start - stop) // step))
    try:
        return start, math.ceil(max((stop - start) / step, 0))
    except (OverflowError, ValueError):
        given = ", ".join(map(shown, (start, stop, step)))
        raise DispatchValueError(f"start, stop and step ({given}) give no finite length.") from None


def _ranged(start: float, stop: float | None, step: float, dtype: Number) -> TensorSpec:
    first, length = _range(start, stop, step)
    if dtype.kind is Kind.BOOL:
        raise DispatchTypeError("dtype must be a number, not bool.")
    shape = checked_shape(length, "from start to stop, the length")
    for end in (first, first + (length - 1) * step) if length else ():
        check_holds(dtype, int(end), "the range from start to stop")
    return spec_of(shape, dtype)


@builtin(infer=_ranged, default_dtype=_range_dtype, autocast="never", aliases=["Arange", "Range"])
def arange(
    start: int | float,
    /,
    stop: int | float | None = None,
    step: int | float = 1,
    *,
    dtype: DType = None,
    device: Device | None = None,
) -> Array:
    """start, start + step and so on, up to but not including stop. With one argument, from 0."""
    first, length = _range(start, stop, step)
    exact = dtype.kind is Kind.INT and isinstance(first, int) and isinstance(step, int)
    # Ints are counted modulo 2**64, which is right for every width and sign.
    values: Array = np.arange(length, dtype=np.uint64 if exact else np.float64)
    if step != 1 and length > 1:
        values *= step % 2**64 if exact else float(step)
    if first and length:
        values += first % 2**64 if exact else float(first)
    return cast(values, dtype)
