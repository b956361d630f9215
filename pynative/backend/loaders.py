"""Loaders: from each input's value to the array that the kernel gets."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from ops.casting import Array, cast, check_holds, converter, quiet, widened
from ops.dtype import Kind, Number, int64, int_range, uint64
from ops.errors import DispatchValueError
from ops.op_def import AnyOp
from pynative.backend.relayout import then_relayout
from pynative.kept_casts import Convert
from pynative.mode import current_mode
from pynative.plan import Loader
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor

_data = operator.attrgetter("_data")


def for_inputs(info: FrontendOpRunInfo, widen: bool) -> tuple[Loader | None, ...]:
    """One loader for each tensor parameter."""
    loaders = []
    for each in info.bound:
        loaders.append((_for_operand if type(each) is Operand else _for_many)(info, each, widen))
    return tuple(loaders)


def _for_many(info: FrontendOpRunInfo, members: tuple[Any, ...] | None, widen: bool) -> Loader:
    if members is None:
        return _unchanged
    if not any(isinstance(each, Operand) for each in members):
        return tuple
    loaders = [
        _for_operand(info, each, widen) if isinstance(each, Operand) else _unchanged
        for each in members
    ]
    if not any(loaders) and not info.op_def.indexes:
        return _all_data
    filled = [load or _data for load in loaders]
    return lambda values: tuple(map(operator.call, filled, values))


def _all_data(tensors: Sequence[Tensor]) -> list[Array]:
    arrays = []
    for each in tensors:  # A comprehension is a call of its own before Python 3.12.
        arrays.append(each._data)
    return arrays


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
    steps = [operand.given.dtype]
    if info.casts:
        targets = [each.target for each in info.casts if each.arg == operand.name]
        steps += [each for each in targets if isinstance(each, Number)]
    dtype = widened(operand.spec.dtype) if widen else operand.spec.dtype
    load: Loader | None
    if operand.given.weak:
        load = _number(operand.name, steps[0].category, dtype, overflow_rule(info.op_def, operand))
    else:
        if dtype is not steps[-1]:
            steps.append(dtype)
        load = _tensor(*steps) if is_tensor else _numpy_scalar(*steps)
        if is_index and dtype is uint64:
            load = _signed_index
    if (operand.given.layout or operand.spec.layout) and not info.op_def.any_format:
        load = then_relayout(load or _data, operand.given, operand.spec)
    return load if info.op_def.builtin else _read_only(load or _data)


@functools.lru_cache(maxsize=1024)
def _chain(*dtypes: Number) -> Convert:
    """A conversion through each dtype in turn. Kept casts are filed under the function itself."""
    steps = list(itertools.starmap(converter, itertools.pairwise(dtypes)))
    if len(steps) == 1:
        return steps[0]
    return lambda array: functools.reduce(lambda so_far, step: step(so_far), steps, array)


@functools.lru_cache(maxsize=1024)
def _tensor(*dtypes: Number) -> Loader | None:
    if len(dtypes) == 1:
        return None
    convert = _chain(*dtypes)

    def load(tensor: Tensor) -> Array:
        master = tensor._master
        if master is not None and (keeper := current_mode().keeper) is not None:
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
def _number(name: str, kind: Kind, dtype: Number, overflow: str) -> Loader:
    """A Python number as a 0-d array, rounded once. An int's range is checked on every call."""
    array, numpy_dtype = np.array, dtype.dtype
    as_python: Callable[[Any], Any] = (bool, int, float, complex)[kind]
    if kind is Kind.FLOAT and dtype.category is Kind.INT:
        return lambda value: cast(np.array(float(value)), dtype)
    if kind is not Kind.INT or dtype.category is Kind.BOOL:
        return lambda value: quiet().run(array, as_python(value), numpy_dtype)
    low, high = int_range(dtype) if dtype.category is Kind.INT else (-60000, 60000)

    def load(value: Any) -> Any:
        value = int(value)
        if low <= value <= high:
            return array(value, numpy_dtype)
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
