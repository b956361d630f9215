"""Converting users' data (numbers, nested lists, arrays) to NumPy arrays, with nothing lost."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.casting import Array, cast, check_holds, check_keeps_imaginary, ignore_fp_errors
from ops.dtype import DTYPES, FROM_ML_DTYPES, Kind, Number, float32, float64, from_numpy, int64
from ops.errors import (
    DispatchError,
    DispatchMemoryError,
    DispatchTypeError,
    DispatchValueError,
    reraise_if_from_signal,
    reworded,
    shown,
)
from ops.promotion import RuleSet
from ops.spec import MAX_RANK, TensorSpec, spec_of, weak_spec
from pynative.foreign import why_torch_keeps
from pynative.storage import imported

PYTHON_KINDS = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT, complex: Kind.COMPLEX}
NESTING = (list, tuple, range)
NATIVE = frozenset(each.dtype for each in DTYPES if each not in FROM_ML_DTYPES)
"""The NumPy dtypes that need no closer look."""
NUMPY_SCALARS = (np.number, np.bool_)
BOOLS = (bool, np.bool_)
INTS = (int, np.integer)
_SHORT = 64  # Items of a list.
_SURELY_FITS = 2**26  # Bytes.
_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__")


def number_spec(value: object, *, numpy_is_weak: bool) -> TensorSpec | None:
    """The spec of a Python number or a NumPy scalar. None for anything else."""
    kind = PYTHON_KINDS.get(type(value))
    if kind is not None:
        return weak_spec(kind)
    if isinstance(value, np.generic):
        dtype = from_numpy(value.dtype)
        return weak_spec(dtype.category) if numpy_is_weak else spec_of((), dtype)
    for base, kind in PYTHON_KINDS.items():
        if isinstance(value, base):
            return weak_spec(kind)
    return None


def is_array(value: object) -> bool:
    """Whether ``value`` can share its memory as an array. Bytes are more often text."""
    if isinstance(value, bytes):
        return False
    return isinstance(value, np.ndarray) or _has_array_protocol(value) or _has_buffer(value)


def _has_array_protocol(value: object) -> bool:
    return not isinstance(value, type) and any(hasattr(value, each) for each in _PROTOCOLS)


def _has_buffer(value: Any) -> bool:
    """Before Python 3.12, the only test for the buffer protocol is to use it."""
    try:
        memoryview(value).release()
    except (TypeError, ValueError, BufferError) as error:
        reraise_if_from_signal(error)
        return not isinstance(error, TypeError)  # `borrow` reports a buffer that is closed.
    return True


def as_data(value: Any) -> Any:
    """The argument of ``asarray`` or ``Tensor``, which unlike other operands may be bytes."""
    return memoryview(value) if type(value) is bytes else value


def has_own_ufuncs(value: object) -> bool:
    """Whether a value's type has its own arithmetic, as a quantity with units does."""
    default = np.ndarray.__array_ufunc__
    return getattr(type(value), "__array_ufunc__", default) is not default


def is_special_ndarray(value: object) -> bool:
    """Whether a value is of a subclass of ndarray that has its own arithmetic."""
    return isinstance(value, np.ndarray) and has_own_ufuncs(value)


def is_int(value: object) -> bool:
    """Whether it is an int of Python's or NumPy's. A bool or a duration only subclasses one."""
    return isinstance(value, INTS) and not isinstance(value, bool | np.timedelta64)


def is_native_array(value: object) -> bool:
    """Whether ``value`` is a plain ndarray that a tensor can hold as it is."""
    return type(value) is np.ndarray and value.dtype in NATIVE


def can_share(value: Any) -> bool:
    """Whether a tensor can be made over the memory of ``value``, so that a write reaches it."""
    if not is_array(value) or isinstance(value, np.generic):
        return False
    first, second = borrow(value), borrow(value)  # Two copies would not overlap.
    return not first.size or np.may_share_memory(first, second)


def distinct_elements(array: Array) -> Array:
    """A view in which each axis that only repeats an element has size 1."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def same_bits(a: Array, b: Array) -> bool:
    """Whether two arrays of one dtype are equal, where NaN equals itself and 0.0 is not -0.0."""
    if a.itemsize > 8:
        return same_bits(a.real, b.real) and same_bits(a.imag, b.imag)
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


def fits_in_memory(nbytes: int) -> bool:
    """Whether the system would grant this much memory. Asking touches none of it."""
    try:
        if nbytes > _SURELY_FITS:
            np.empty(min(nbytes, sys.maxsize), np.uint8)
    except MemoryError as error:
        reraise_if_from_signal(error)
        return False
    return True


def _is_masked(value: object) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(value, masked.MaskedArray)


def check_chunk(chunk: Any) -> None:
    """Raise an error for a chunk of a Dask array that means more than its plain values."""
    if _is_masked(chunk):
        raise DispatchTypeError(
            "a masked Dask array would lose its mask. Pass dask.array.ma.filled(array, value)."
        )
    is_tensor = hasattr(chunk, "device_array")  # `map_blocks` of an op gives tensors.
    is_dense = is_array(chunk) or isinstance(chunk, (*NESTING, *PYTHON_KINDS))
    if not is_dense or (has_own_ufuncs(chunk) and not is_tensor):
        raise DispatchTypeError(
            f"the chunks of this Dask array are of type {type(chunk).__name__}, and a tensor holds "
            "only plain values.\nConvert them to NumPy arrays first, with array.map_blocks."
        )


def _as_ndarray(value: Any) -> Array:
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    is_buffer = not _has_array_protocol(value) and _has_buffer(value)
    return np.asanyarray(memoryview(value) if is_buffer else value)  # NumPy hides a closed buffer.


def borrow(value: Any) -> Array:
    """An ndarray over the memory of an array. Only a foreign byte order makes it a copy."""
    if type(value) is not np.ndarray:
        dask = sys.modules.get("dask.array")
        if dask and isinstance(value, dask.Array):  # Its `__array__` would drop a mask or units.
            check_chunk(value._meta)
            value = value.compute()
            check_chunk(value)
        try:
            value = _as_ndarray(value)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            reraise_if_from_signal(error)
            problem = f"this {type(value).__name__} does not lend its data: {error}"
            raise DispatchTypeError(why_torch_keeps(value) or problem) from error
        if _is_masked(value):
            raise DispatchTypeError(
                "a masked array would lose its mask. Pass array.filled(value) or array.data."
            )
        value = np.asarray(value)
    dtype = from_numpy(value.dtype).dtype
    if not value.dtype.isnative:
        return value.astype(dtype)  # type: ignore[no-any-return]
    # A view of our own, so that reshaping the caller's array in place cannot outdate a spec.
    return imported(value if value.dtype is dtype else value.view(dtype))


def to_array(name: str, value: object, dtype: Number | None, rules: RuleSet) -> Array:
    """Any data as an array. Python numbers go straight to ``dtype``; an array keeps its own."""
    if type(value) is list and (array := read_short_list(value, dtype, rules)) is not None:
        return array
    try:
        if isinstance(value, NESTING) or number_spec(value, numpy_is_weak=True):
            return _read_nested(value, dtype, rules)
        if is_array(value):
            return borrow(value)
    except DispatchError as error:
        raise reworded(error, before=f"cannot read {name}: ") from None
    except (MemoryError, OverflowError) as error:  # OverflowError: the `len` of a huge range.
        reraise_if_from_signal(error)
        raise DispatchMemoryError(f"{name} is too large for the memory that is free.") from None
    raise DispatchTypeError(
        f"{name} must be a tensor, an array, a number or a list of numbers, not {shown(value)}."
    )


def read_short_list(value: list[Any], dtype: Number | None, rules: RuleSet) -> Array | None:
    """A short list, or a list of them, of numbers that NumPy reads just as we do. Else None."""
    numbers = value
    if 0 < len(value) <= _SHORT and type(value[0]) is list and len(value[0]) <= _SHORT:
        numbers, length = [], len(value[0])
        for row in value:
            if type(row) is not list or len(row) != length:
                return None
            numbers += row
    if not 0 < len(numbers) <= _SHORT:
        return None
    kind = type(numbers[0])
    if kind is float:
        dtype = dtype or rules.default_float
        is_direct = dtype is float32 or dtype is float64
    else:
        dtype = dtype or int64
        is_direct = kind is int and dtype is int64
    if not is_direct:
        return None
    for number in numbers:
        if type(number) is not kind or not -1e18 < number < 1e18:
            return None
    return ignore_fp_errors().run(np.array, value, dtype.dtype)


def _read_nested(value: Any, dtype: Number | None, rules: RuleSet) -> Array:
    expected = _first_sizes(value)
    shape: list[int] = []
    level = [value]
    while (types := set(map(type, level))) and any(issubclass(each, NESTING) for each in types):
        if not all(issubclass(each, NESTING) for each in types):
            level = [_as_row(each) for each in level]
        if len(shape) == len(expected) or set(map(len, level)) != {expected[len(shape)]}:
            raise _ragged()
        shape.append(len(level[0]))
        level = level[0] if len(level) == 1 else list(itertools.chain.from_iterable(level))
        level = level if isinstance(level, list) else list(level)
    if types <= PYTHON_KINDS.keys():
        kind = max(map(PYTHON_KINDS.__getitem__, types), default=Kind.FLOAT)
        return _from_numbers(level, kind, dtype or rules.default_dtype(kind)).reshape(shape)
    flat = _from_mixture(level, dtype, rules)
    return flat.reshape(*shape, *flat.shape[1:]) if shape else flat.reshape(())


def _first_sizes(value: Any) -> list[int]:
    """Follow the first items down. Every other branch then has these sizes, or is ragged."""
    sizes: list[int] = []
    while isinstance(value, NESTING) and len(sizes) <= MAX_RANK:
        sizes.append(len(value))
        value = value[0] if value else None
    pointers = math.prod(filter(None, sizes))
    if type(value) not in PYTHON_KINDS and is_array(value):
        sizes += borrow(value).shape
    if len(sizes) > MAX_RANK:
        raise DispatchValueError(f"it contains itself, or is nested more than {MAX_RANK} deep.")
    # A few lists can stand for any number of items. Ask for their memory before walking them.
    if not fits_in_memory(8 * pointers + math.prod(sizes)):
        raise MemoryError
    return sizes


def _ragged() -> DispatchError:
    return DispatchValueError("it is ragged: its items at one depth differ in length.")


def _as_row(item: Any) -> Sequence[Any]:
    if isinstance(item, NESTING):
        return item
    if is_array(item) and (array := borrow(item)).ndim:
        return list(array)
    raise _ragged()


def _from_numbers(numbers: list[Any], kind: Kind, dtype: Number) -> Array:
    check_keeps_imaginary("it", weak_spec(kind).dtype, dtype)
    if kind is Kind.INT and dtype.category is Kind.INT:
        check_holds(dtype, min(numbers), "it")
        check_holds(dtype, max(numbers), "it")
        return np.array(numbers, dtype.dtype)
    try:
        wide = np.array(numbers, weak_spec(kind).dtype.dtype)
    except OverflowError as error:
        reraise_if_from_signal(error)
        check_holds(weak_spec(Kind.FLOAT).dtype, max(numbers, key=abs), "it")
        wide = np.array(numbers, np.float64)
    array = cast(wide, dtype)
    if kind is Kind.FLOAT and dtype.category is Kind.INT:
        # Ints among floats stay exact, or are refused.
        for i, number in enumerate(numbers):
            if isinstance(number, int):
                check_holds(dtype, number, "it")
                array[i] = number
    return array


def _from_mixture(items: list[Any], dtype: Number | None, rules: RuleSet) -> Array:
    """Items among which are arrays or NumPy scalars. Those keep their dtype, and promote."""
    specs, values = [], []
    for item in items:
        if is_array(item):
            item = borrow(item)
            spec = spec_of(item.shape, from_numpy(item.dtype))
        elif (found := number_spec(item, numpy_is_weak=False)) is not None:
            spec = found
        else:
            raise DispatchTypeError(f"it holds {shown(item)}, which is not a number.")
        specs.append(spec)
        values.append(item)
    if len({spec.shape for spec in specs}) > 1:
        raise _ragged()
    dtype = dtype or rules.promote(list(dict.fromkeys(specs)))
    stacked = np.empty((len(values), *np.shape(values[0])), dtype.dtype)
    for i, (spec, value) in enumerate(zip(specs, values, strict=True)):
        check_keeps_imaginary("it", spec.dtype, dtype)
        if spec.weak:
            value = _from_numbers([value], spec.dtype.category, dtype)[0]
        stacked[i] = value if spec.weak or spec.dtype is dtype else cast(value, dtype)
    return stacked
