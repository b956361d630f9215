"""Ops that make a tensor from a shape or a range."""

import cmath
import math
from typing import Annotated, Any

import numpy as np

from ops.args import Input
from ops.attributes import DType
from ops.casting import Array, cast, check_holds, check_keeps_imaginary
from ops.device import Device
from ops.dtype import STORED, Kind, Number, complex128, float64, int64
from ops.errors import DispatchTypeError, DispatchValueError, reraise_if_from_signal, shown
from ops.infer import checked_shape, shape_of_rank
from ops.library import _direct
from ops.library._grad import unchanged
from ops.library._rules import Data
from ops.library.conversion import default_dtype_from_data
from ops.promotion import RuleSet
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of

Template = Annotated[Any, Input(dtypes=STORED, reads="shape")]
Sizes = int | tuple[int, ...]


def default_dtype_float(rules: RuleSet, *inputs: Any, **attributes: Any) -> Number:
    """The rule set's default float."""
    return rules.default_float


def _infer_from_shape(shape: Sizes, dtype: Number) -> TensorSpec:
    return spec_of(checked_shape(shape), dtype)


FROM_SHAPE: Rules = {
    "infer": _infer_from_shape,
    "default_dtype": default_dtype_float,
    "autocast": "never",
}


@builtin(FROM_SHAPE, aliases=["Zeros"])
def zeros(shape: Sizes, *, dtype: DType = None, device: Device | None = None) -> Array:
    """A tensor of zeros."""
    return np.zeros(shape, dtype.dtype)


@builtin(FROM_SHAPE, aliases=["Ones"])
def ones(shape: Sizes, *, dtype: DType = None, device: Device | None = None) -> Array:
    """A tensor of ones."""
    result = np.empty(shape, dtype.dtype)
    result.fill(1)  # np.ones takes twice as long on a small shape.
    return result


def _in_dtype(value: Array, dtype: Number) -> Array:
    return value if value.dtype is dtype.dtype else cast(value, dtype)


def _infer_full(shape: Sizes, fill_value: TensorSpec, dtype: Number) -> TensorSpec:
    shape_of_rank("fill_value", fill_value, 0)
    check_keeps_imaginary("fill_value", fill_value.dtype, dtype)
    return _infer_from_shape(shape, dtype)


@builtin(
    infer=_infer_full,
    default_dtype=default_dtype_from_data,
    autocast="never",
    aliases=["FillV2"],
    grad={"fill_value": unchanged},
)
def full(
    shape: Sizes, fill_value: Data, *, dtype: DType = None, device: Device | None = None
) -> Array:
    """A tensor of one value, which is a number or a 0-d tensor."""
    return _direct.filled(shape, _in_dtype(fill_value, dtype))


def _default_dtype_arange(rules: RuleSet, **bounds: Any) -> Number:
    has_float = any(isinstance(each, float) for each in bounds.values())
    return rules.default_dtype(Kind.FLOAT if has_float else Kind.INT)


def _start_and_length(start: float, stop: float | None, step: float) -> tuple[float, int]:
    """The first element of a range, and its length."""
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise DispatchValueError("step must not be 0.")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return start, max(0, -((start - stop) // step))
    try:
        return start, math.ceil(max((stop - start) / step, 0))
    except (OverflowError, ValueError) as error:
        reraise_if_from_signal(error)
        given = ", ".join(map(shown, (start, stop, step)))
        raise DispatchValueError(f"start, stop and step ({given}) give no finite length.") from None


def _infer_arange(start: float, stop: float | None, step: float, dtype: Number) -> TensorSpec:
    first, length = _start_and_length(start, stop, step)
    if dtype.category is Kind.BOOL:
        raise DispatchTypeError("dtype must be a number, not bool.")
    shape = checked_shape(length, "from start to stop, the length")
    if length:
        for end in (first, first + (length - 1) * step):
            check_holds(dtype, int(end), "the range from start to stop")
    return spec_of(shape, dtype)


def arange_part(part: range, start: float, stop: float | None, step: float, dtype: Number) -> Array:
    """The elements of ``arange`` in a range of indices."""
    first, length = _start_and_length(start, stop, step)
    exact = dtype.category is Kind.INT and isinstance(first, int) and isinstance(step, int)
    # Ints are counted modulo 2**64, which is right for every width and sign.
    values: Array = np.arange(part.start, part.stop, dtype=np.uint64 if exact else np.float64)
    if step != 1 and length > 1:
        values *= int(step) % 2**64 if exact else float(step)
    if first and length:
        values += int(first) % 2**64 if exact else float(first)
    return cast(values, dtype)


@builtin(
    infer=_infer_arange,
    default_dtype=_default_dtype_arange,
    autocast="never",
    aliases=["Arange", "Range"],
)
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
    first, length = _start_and_length(start, stop, step)
    if dtype is int64 and isinstance(first, int) and isinstance(step, int):
        end = first + length * step
        if abs(first) + abs(end) + abs(step) < 2**53:  # NumPy finds the length in float64.
            return np.arange(first, end, step, dtype=np.int64)
    return arange_part(range(length), start, stop, step, dtype)


@builtin(FROM_SHAPE, aliases=["Empty"])
def empty(shape: Sizes, *, dtype: DType = None, device: Device | None = None) -> Array:
    """A tensor to be filled in. It holds zeros, so that a replay gives the same bits."""
    return np.zeros(shape, dtype.dtype)


def _default_dtype_like(rules: RuleSet, x: TensorSpec, *others: Any, **attributes: Any) -> Number:
    return x.dtype


def _infer_like(x: TensorSpec, dtype: Number) -> TensorSpec:
    return spec_of(x.shape, dtype)


LIKE: Rules = {"infer": _infer_like, "default_dtype": _default_dtype_like, "autocast": "never"}


@builtin(LIKE, aliases=["ZerosLike"])
def zeros_like(x: Template, /, *, dtype: DType = None, device: Device | None = None) -> Array:
    """Zeros in the shape of x, and by default in its dtype."""
    return np.zeros(x.shape, dtype.dtype)


@builtin(LIKE, aliases=["OnesLike"])
def ones_like(x: Template, /, *, dtype: DType = None, device: Device | None = None) -> Array:
    """Ones in the shape of x, and by default in its dtype."""
    result = np.empty(x.shape, dtype.dtype)
    result.fill(1)  # np.ones takes twice as long on the scalar that starts a backward pass.
    return result


@builtin(LIKE, aliases=["EmptyLike"])
def empty_like(x: Template, /, *, dtype: DType = None, device: Device | None = None) -> Array:
    """A tensor to be filled in, in the shape of x. It holds zeros."""
    return np.zeros(x.shape, dtype.dtype)


def _infer_full_like(x: TensorSpec, fill_value: TensorSpec, dtype: Number) -> TensorSpec:
    return _infer_full((), fill_value, dtype).with_shape(x.shape)


@builtin(LIKE, infer=_infer_full_like, aliases=["FullLike"], grad={"fill_value": unchanged})
def full_like(
    x: Template, /, fill_value: Data, *, dtype: DType = None, device: Device | None = None
) -> Array:
    """One value in the shape of x, and by default in its dtype."""
    return _direct.filled(x.shape, _in_dtype(fill_value, dtype))


def _infer_eye(n_rows: int, n_cols: int | None, dtype: Number) -> TensorSpec:
    shape = (n_rows, n_rows if n_cols is None else n_cols)
    return spec_of(checked_shape(shape, "(n_rows, n_cols)"), dtype)


@builtin(FROM_SHAPE, infer=_infer_eye, aliases=["Eye"])
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType = None,
    device: Device | None = None,
) -> Array:
    """A matrix with ones on the k-th diagonal. A positive k is above the main one."""
    n_cols = n_rows if n_cols is None else n_cols
    result = np.zeros((n_rows, n_cols), dtype.dtype)
    if -n_rows < k < n_cols:
        start = k if k >= 0 else -k * n_cols
        result.ravel()[start : (n_cols - k) * n_cols : n_cols + 1] = 1
    return result


def _default_dtype_linspace(rules: RuleSet, **ends: Any) -> Number:
    has_complex = any(isinstance(each, complex) for each in ends.values())
    return rules.default_dtype(Kind.COMPLEX if has_complex else Kind.FLOAT)


def _infer_linspace(
    start: complex, stop: complex, num: int, dtype: Number, endpoint: bool
) -> TensorSpec:
    for name, end in (("start", start), ("stop", stop)):
        if isinstance(end, complex):
            check_keeps_imaginary(name, complex128, dtype)
        elif isinstance(end, int):
            check_holds(float64, end, name)
        if dtype.category is Kind.INT and not math.isfinite(end.real):
            raise DispatchValueError(f"{name} is {end}, which does not fit {dtype}.")
    if dtype.category is Kind.INT:
        check_holds(dtype, int(start.real), "start")
        if endpoint:
            check_holds(dtype, int(stop.real), "stop")
        elif num > 0:
            total = int(start.real) + int(stop.real) * (num - 1)
            check_holds(dtype, total // num if total > 0 else -(-total // num), "the last value")
    return spec_of(checked_shape(num, "num"), dtype)


def _spaced_ints(part: range, start: int, stop: int, steps: int) -> Array:
    """Truncated, with no float on the way: one could land just under a whole number."""
    fits_int64 = (abs(start) + abs(stop)) * (steps + 1) < 2**62
    indices = np.arange(part.start, part.stop).astype(np.int64 if fits_int64 else object)
    totals = indices * (stop - start) + start * steps
    return np.where(totals < 0, -(-totals // steps), totals // steps)


def linspace_part(
    part: range, start: complex, stop: complex, num: int, dtype: Number, endpoint: bool
) -> Array:
    """The elements of ``linspace`` in a range of indices."""
    steps = max(num - 1 if endpoint else num, 1)
    if dtype.category is Kind.INT and start.real % 1 == stop.real % 1 == 0:
        return _spaced_ints(part, int(start.real), int(stop.real), steps).astype(dtype.dtype)
    scale = 2 if cmath.isinf(stop * 1.0 - start) else 1  # Half of the distance never overflows.
    first, span = start / scale, stop / scale - start / scale
    indices = np.arange(part.start, part.stop, dtype=np.float64)
    offsets = indices * (span / steps) if span / steps else indices / steps * span
    values = cast((offsets + first) * scale, dtype)
    if endpoint and num > 1 and part.stop == num:
        values[-1] = cast(np.array(stop if abs(stop) < 2**63 else stop * 1.0), dtype)
    return values


@builtin(
    infer=_infer_linspace,
    default_dtype=_default_dtype_linspace,
    autocast="never",
    aliases=["LinSpace"],
)
def linspace(
    start: int | float | complex,
    stop: int | float | complex,
    /,
    num: int,
    *,
    dtype: DType = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Array:
    """num evenly spaced values from start to stop, which is left out unless endpoint."""
    return linspace_part(range(num), start, stop, num, dtype, endpoint)
