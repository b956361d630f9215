"""Converting data between dtypes, with the same result on every platform and no warnings."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ops import halves
from ops.dtype import (
    FLOAT8,
    HALVES,
    NARROW,
    Kind,
    Number,
    float16,
    float32,
    float64,
    from_numpy,
    int_range,
)
from ops.errors import DispatchOverflowError, DispatchTypeError, shown

Array = NDArray[Any]

T = TypeVar("T")

FP_ERRORS_IGNORED = contextvars.Context()
FP_ERRORS_IGNORED.run(np.seterr, all="ignore")

ignore_fp_errors = FP_ERRORS_IGNORED.copy
"""``ignore_fp_errors().run(f, ...)`` calls ``f`` with NumPy's floating-point warnings off.

NumPy keeps that state in a context variable, so a preset context does what ``np.errstate`` does
at a tenth of the cost. It is copied because a context can be entered by one thread at a time.
"""


def without_fp_warnings(function: Callable[..., T], *args: Any) -> T:
    """Like ``ignore_fp_errors().run``, but the function sees the caller's other context variables.

    Unlike ``np.errstate``, it leaves the warnings on wherever an interrupt arrives.
    """
    context = contextvars.copy_context()
    context.run(np.seterr, all="ignore")
    return context.run(function, *args)


def cast(array: Array, dtype: Number) -> Array:
    """A copy in ``dtype``. Floats round to nearest even, and a complex loses its imaginary part."""
    return converter(from_numpy(array.dtype), dtype)(array)


@functools.cache
def converter(source: Number, target: Number) -> Callable[[Array], Array]:
    """``cast`` for one pair of dtypes, with its choices already made."""
    numpy_dtype = target.dtype
    if source.category >= Kind.FLOAT and target.category is Kind.INT:
        return lambda array: ignore_fp_errors().run(_saturate, array.real, target)
    if source.category is Kind.COMPLEX and target.category is Kind.FLOAT:
        return lambda array: ignore_fp_errors().run(array.real.astype, numpy_dtype)
    if source in HALVES and target is float32:
        if is_silent_cast(source, target):
            return halves.to_float32
        return lambda array: ignore_fp_errors().run(halves.to_float32, array)
    if source is float32 and target in HALVES:
        return lambda array: ignore_fp_errors().run(halves.narrow, array, numpy_dtype)
    if source in NARROW and target in NARROW and source is not target:
        to_float32, to_target = converter(source, float32), converter(float32, target)
        return lambda array: to_target(to_float32(array))
    if is_silent_cast(source, target):
        return lambda array: array.astype(numpy_dtype)
    return lambda array: ignore_fp_errors().run(array.astype, numpy_dtype)


@functools.cache
def is_silent_cast(source: Number, target: Number) -> bool:
    """Whether NumPy's own ``astype`` makes the cast, and can never warn."""
    if target is not float32 and target is not float64:
        return False
    return source.category < Kind.FLOAT or (target is float32 and _widens_silently(source))


def _widens_silently(source: Number) -> bool:
    """Whether a 16-bit float widens with no warning. Some processors flag a signalling NaN."""
    if source not in HALVES:
        return False
    signalling = np.full(64, 0x7D00 if source is float16 else 0x7FA0, np.uint16).view(source.dtype)
    try:
        with np.errstate(all="raise"):
            signalling.astype(np.float32)
            signalling[:1].astype(np.float32)
    except FloatingPointError:
        return False
    return True


def check_holds(dtype: Number, value: int, name: str) -> None:
    """Refuse a Python int that is out of a dtype's range."""
    if dtype.category is Kind.INT:
        low, high = int_range(dtype)
        if not low <= value <= high:
            raise DispatchOverflowError(
                f"{name} has {shown(value)}, which does not fit {dtype} ({low} to {high}).\n"
                "Use a wider dtype, or a float."
            )
    elif dtype.category >= Kind.FLOAT and abs(value) > sys.float_info.max:
        raise DispatchOverflowError(f"{name} has {shown(value)}, which no float can hold.")


def check_keeps_imaginary(name: str, source: Number, target: Number) -> None:
    """Refuse a cast that would drop an imaginary part without being asked."""
    if source.category is Kind.COMPLEX and target.category in (Kind.INT, Kind.FLOAT):
        raise DispatchTypeError(
            f"{name} is complex, and dtype {target} would lose its imaginary part.\n"
            "Take the real part or the absolute value first."
        )


def check_computes_in(dtype: Number) -> None:
    """Refuse a ``dtype`` attribute that asks for arithmetic in float8."""
    if dtype in FLOAT8:
        raise DispatchTypeError(
            f"dtype is {dtype}, which is for storage and not for arithmetic.\n"
            "Compute in float32, and cast the result with pn.astype."
        )


def compute_dtype(dtype: Number) -> Number:
    """The dtype in which arithmetic on ``dtype`` is done: float32 for floats of under 32 bits."""
    return float32 if dtype in NARROW else dtype


def is_narrow(array: Array) -> bool:
    """Whether an array holds floats of under 32 bits."""
    return array.itemsize < 4 and from_numpy(array.dtype) in NARROW


def upcast(array: Array) -> Array:
    """Convert floats of under 32 bits to float32, which is exact. Return other arrays unchanged."""
    return cast(array, float32) if array.itemsize < 4 and is_narrow(array) else array


def _saturate(floats: Array, dtype: Number) -> Array:
    """Truncate, stop at the limits and take NaN to 0. C leaves the last two undefined."""
    low, high = int_range(dtype)
    floats = upcast(floats)
    ints = floats.astype(dtype.dtype)
    # high + 1 and low are 0 or powers of two, so every float holds them exactly.
    ints[floats >= float(high + 1)] = high
    ints[floats <= float(low)] = low
    ints[np.isnan(floats)] = 0
    return ints
