"""Loaders: from each input's value to the array that the kernel gets."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from ops.casting import Array, cast, check_holds, converter, quiet, widened
from ops.dtype import HALVES, Kind, Number, float16, int64, int_range, uint64
from ops.errors import DispatchValueError
from ops.op_def import AnyOp
from pynative.backend.kept_casts import Convert
from pynative.mode import current_mode
from pynative.plan.plan import Loader
from pynative.plan.relayout import then_relayout
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor

_data = operator.attrgetter("_data")


def for_inputs(info: FrontendOpRunInfo, widen: bool) -> tuple[Loader | None, ...]:
    """One loader for each tensor parameter."""
    loaders = []
    for each in info.bound:
        loaders.append((_for_operand if type(each) is Operand else _for_many)(info, each, widen))
    return tuple(loaders)


def bare(value: Any) -> Any:
    """What a kernel gets for an input with no loader: a tensor's data, or an index as it is."""
    if isinstance(value, Tensor):
        return value._data
    if not value or not isinstance(value[0], Tensor):
        return value
    return [each._data for each in value]


def _for_many(
    info: FrontendOpRunInfo, members: tuple[Any, ...] | None, widen: bool
) -> Loader | None:
    if members is None:
        return _unchanged
    loaders = [
        _for_operand(info, each, widen) if isinstance(each, Operand) else None for each in members
    ]
    has_arrays = any(isinstance(each, Operand) and each.mark.reads == "index" for each in members)
    if not any(loaders) and not has_arrays and info.op_def.builtin:
        return None
    filled = [
        load or (_data if isinstance(each, Operand) else _unchanged)
        for each, load in zip(members, loaders, strict=True)
    ]
    return lambda values: tuple(map(operator.call, filled, values))


def _unchanged(value: Any) -> Any:
    return value


def _for_operand(info: FrontendOpRunInfo, operand: Operand, widen: bool) -> Loader | None:
    if operand.mark.write:
        return _writable(operand.name)
    is_tensor = isinstance(operand.value, Tensor)
    is_index = operand.mark.reads == "index"
    is_plain = operand.spec is operand.given and operand.given.layout is None
    if is_tensor and is_plain and info.op_def.builtin and not (widen or is_index):
        return None
    steps = _steps(info, operand, widen)
    load: Loader | None
    if operand.given.weak:
        dtype = widened(operand.spec.dtype) if widen else operand.spec.dtype
        op = info.op_def
        rule, shares = overflow_rule(op, operand), op.builtin and op.elementwise
        load = _number(operand.name, steps[0].category, dtype, rule, shares)
    elif is_index and steps[-1] is uint64:
        load = _signed_index
    else:
        load = _tensor(*steps) if is_tensor else _numpy_scalar(*steps)
    if (operand.given.layout or operand.spec.layout) and not info.op_def.any_format:
        load = then_relayout(load or _data, operand.given, operand.spec)
    return load if info.op_def.builtin else _read_only(load or _data)


def _steps(info: FrontendOpRunInfo, operand: Operand, widen: bool) -> list[Number]:
    """The dtypes that a tensor passes through, from its own to the one that the kernel gets."""
    steps = [operand.given.dtype]
    for each in info.casts:
        if each.arg == operand.name and isinstance(each.target, Number):
            steps.append(each.target)
    if widen and steps[-1] in HALVES:
        steps.append(widened(steps[-1]))
    return steps


def converters(info: FrontendOpRunInfo, widen: bool) -> list[Convert | None]:
    """For each input that is a tensor, what its loader does to its data, if anything."""
    tensors = [each if each and isinstance(each.value, Tensor) else None for each in info.bound]
    chains = [_steps(info, each, widen) if each else [] for each in tensors]
    return [_chain(*steps) if len(steps) > 1 else None for steps in chains]


@functools.lru_cache(maxsize=1024)
def _chain(*dtypes: Number) -> Convert:
    """A conversion through each dtype in turn. Kept casts are filed under the function itself."""
    if len(dtypes) == 1:
        return _unchanged
    if len(dtypes) == 2:
        return converter(*dtypes)
    before, last = _chain(*dtypes[:-1]), converter(*dtypes[-2:])
    return lambda array: last(before(array))


@functools.lru_cache(maxsize=1024)
def _tensor(*dtypes: Number) -> Loader | None:
    if len(dtypes) == 1:
        return None
    convert = _chain(*dtypes)

    def load(tensor: Tensor) -> Array:
        master = tensor._master
        if master is not None and (keeper := current_mode().keeper) is not None:
            if tensor._data is master.data and (kept := master.casts.get(convert)) is not None:
                return kept
            return master.cast(tensor._data, convert, keeper)
        return convert(tensor._data)

    return load


def _numpy_scalar(*dtypes: Number) -> Loader:
    convert = _chain(*dtypes)
    return lambda scalar: convert(np.array(scalar))


def _signed_index(tensor: Tensor) -> Array:
    """NumPy would wrap a huge unsigned index round to a valid negative one."""
    return cast(np.asarray(np.minimum(tensor._data, int_range(int64)[1])), int64)


def overflow_rule(op: AnyOp, operand: Operand) -> str:
    """What becomes of a Python int that the operand's integer dtype cannot hold."""
    if operand.spec.dtype.category is not Kind.INT:
        return "refuse"
    if operand.mark.reads == "bound":
        return "saturate"
    return "exact" if op.promote == "compare" else "refuse"


@functools.lru_cache(maxsize=1024)
def _number(name: str, kind: Kind, dtype: Number, overflow: str, shares: bool) -> Loader:
    """A Python number as a 0-d array, rounded once. An int's range is checked on every call.

    With ``shares``, for a kernel that neither writes nor returns it, constants are converted once.
    """
    array, numpy_dtype = np.array, dtype.dtype

    @functools.lru_cache(maxsize=32 if shares else 0)
    def in_range(value: float) -> Array:
        return array(value, numpy_dtype)

    as_python: Callable[[Any], Any] = (bool, int, float, complex)[kind]
    if kind is Kind.FLOAT and dtype.category is Kind.INT:
        return lambda value: cast(np.array(float(value)), dtype)
    if kind is Kind.FLOAT:
        most = 6e4 if dtype is float16 else 3e38

        def load_float(value: Any) -> Any:
            if type(value) is float and (1e-4 < value < most or -most < value < -1e-4):
                return in_range(value)  # No warning to silence, and no zero whose sign counts.
            return quiet().run(array, float(value), numpy_dtype)

        return load_float
    if kind is not Kind.INT or dtype.category is Kind.BOOL:
        return lambda value: quiet().run(array, as_python(value), numpy_dtype)
    low, high = int_range(dtype) if dtype.category is Kind.INT else (-60000, 60000)

    def load(value: Any) -> Any:
        value = int(value)
        if low <= value <= high:
            return in_range(value)
        if overflow == "exact":  # NumPy compares an array with any Python int exactly.
            return value
        if overflow == "saturate":
            return np.array(min(max(value, low), high), numpy_dtype)
        check_holds(dtype, value, name)
        return cast(np.array(value if abs(value) < 2**63 else float(value)), dtype)

    return load


@functools.lru_cache(maxsize=1024)
def _writable(name: str) -> Loader:
    def load(tensor: Tensor) -> Array:
        if not tensor._data.flags.writeable:
            raise DispatchValueError(
                f"{name} is read-only, as the array under it is. Write to a copy: pn.Tensor(...)."
            )
        return tensor._data

    return load


def _read_only(load: Loader) -> Loader:
    def load_read_only(value: Any) -> Any:
        loaded = load(value)
        array: Any = loaded.view() if type(loaded) is ndarray else np.array(loaded)
        array.setflags(False)  # The flag is `write`. By keyword, it costs three times as much.
        return array

    return load_read_only
