"""Functions that turn an array or a number into the ndarray that a kernel gets."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ops import halves
from ops.casting import Array, cast, check_holds, converter, ignore_fp_errors
from ops.dtype import FLOATS, HALVES, Kind, Number, float32, int64, int_range, real_part
from pynative.backend.inputs import unchanged
from pynative.cast_cache import Convert
from pynative.plan import Overflow

_CONSTANTS_KEPT = 32


@functools.lru_cache(maxsize=1024)
def cast_through(*dtypes: Number) -> Convert:
    """A cast through each dtype in turn. The cast cache uses the function itself as a key."""
    if len(dtypes) == 1:
        return unchanged
    if len(dtypes) == 2:
        return converter(*dtypes)
    if len(dtypes) == 3 and dtypes[0] is dtypes[2] is float32 and dtypes[1] in HALVES:
        through = dtypes[1].dtype
        return lambda array: ignore_fp_errors().run(halves.round_through, array, through)
    before, last = cast_through(*dtypes[:-1]), converter(*dtypes[-2:])
    return lambda array: last(before(array))


def rounding_to(dtype: Number, kernel: Callable[..., Array]) -> Callable[..., Array]:
    """``kernel``, with its float32 result rounded to 16 bits. The caller silences warnings."""
    numpy_dtype = dtype.dtype
    return lambda *args, **kwargs: halves.narrow(kernel(*args, **kwargs), numpy_dtype)


def numpy_scalar_converter(*dtypes: Number) -> Callable[[Any], Array]:
    """From a NumPy scalar to a 0-d array, cast through ``dtypes``."""
    convert = cast_through(*dtypes)
    return lambda scalar: convert(np.array(scalar))


@attrs.frozen
class NumberCast:
    """Casts a Python number, or finds a constant's cached array. The compiled replay reads it."""

    constants: dict[Any, Array]
    number_type: type
    convert: Callable[[Any], Any]

    def unwrap(self, value: Any) -> Any:
        """The number as a 0-d array."""
        cached = self.constants.get(value) if type(value) is self.number_type else None
        return self.convert(value) if cached is None else cached


@functools.lru_cache(maxsize=1024)
def number_converter(
    name: str, kind: Kind, dtype: Number, overflow: Overflow, may_share: bool
) -> Callable[[Any], Any]:
    """From a Python number to a 0-d array, rounded once. An int's range is checked each time.

    With ``may_share``, for a kernel that neither writes nor returns it, a constant's array is kept.
    """
    numpy_dtype = dtype.dtype
    kept: dict[float, Array] = {}

    def convert_in_range(value: float) -> Array:
        array = np.array(value, numpy_dtype)
        if may_share:
            if len(kept) >= _CONSTANTS_KEPT:
                kept.clear()
            kept[value] = array
        return array

    limits = FLOATS[real_part(dtype)] if dtype.category >= Kind.FLOAT else None
    smallest, largest = (limits.smallest_normal, limits.max) if limits else (0.0, 0.0)

    def convert_float(value: Any) -> Any:
        if type(value) is float and smallest < abs(value) < largest:  # No warning, no signed zero.
            return convert_in_range(value)
        return ignore_fp_errors().run(np.array, float(value), numpy_dtype)

    safe = int(min(largest, 2**24))  # float32 holds these, so none is rounded twice on its way.
    low, high = int_range(dtype) if dtype.category is Kind.INT else (-safe, safe)

    def convert_int(value: Any) -> Any:
        value = int(value)
        if low <= value <= high:
            return convert_in_range(value)
        if overflow == "exact":  # NumPy compares an array with any Python int exactly.
            return value
        if overflow == "saturate":
            return np.array(min(max(value, low), high), numpy_dtype)
        check_holds(dtype, value, name)
        return cast(np.array(value if abs(value) < 2**63 else float(value)), dtype)

    if kind is Kind.FLOAT and dtype.category is Kind.INT:
        return lambda value: cast(np.array(float(value)), dtype)
    if kind is Kind.FLOAT:
        return NumberCast(kept, float, convert_float).unwrap
    if kind is Kind.INT and dtype.category is not Kind.BOOL:
        return NumberCast(kept, int, convert_int).unwrap
    as_python: Callable[[Any], Any] = (bool, int, float, complex)[kind]
    return lambda value: ignore_fp_errors().run(np.array, as_python(value), numpy_dtype)


def as_signed_index(indices: Array) -> Array:
    """uint64 as int64. NumPy would wrap a huge unsigned index round to a valid negative one."""
    return cast(np.asarray(np.minimum(indices, int_range(int64)[1])), int64)


def read_only(value: Any) -> Array:
    """A view that a user's kernel cannot write."""
    array: Any = value.view() if type(value) is np.ndarray else np.array(value)
    array.setflags(write=False)
    return array  # type: ignore[no-any-return]
