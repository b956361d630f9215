"""Stage 1: bind the arguments to the op's definition, and read each as an operand or attribute."""

import operator
from typing import Any

import numpy as np

from ops.args import Input
from ops.binding import bind
from ops.casting import Array
from ops.dtype import (
    Kind,
    Number,
    accepts,
    complex128,
    float32,
    float64,
    from_numpy,
    int64,
    real_part,
)
from ops.errors import (
    DispatchError,
    DispatchIndexError,
    DispatchTypeError,
    DispatchValueError,
    reworded,
    shown,
)
from ops.spec import TensorSpec
from pynative.backend.reading import NATIVE, NESTING, is_array, number_spec, read
from pynative.mode import Mode
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor, wrap


def implicit_cast(info: FrontendOpRunInfo, mode: Mode) -> None:
    """Arrays and lists become tensors, numbers become weak scalars, attributes are checked."""
    op = info.op_def
    is_plain = not info.kwargs and len(info.args) == op.positional == len(op.args)
    given = info.args if is_plain else bind(op, info.args, info.kwargs)
    for i, arg in enumerate(op.args if op.attributes else ()):
        if arg.input is None:
            is_exact = type(given[i]) in arg.check.exact
            info.attrs[arg.name] = given[i] if is_exact else arg.check(arg.name, given[i])

    bound: list[Any] = []
    operands: list[Operand] = []
    for i, arg in enumerate(op.args):
        if (mark := arg.input) is None:
            continue
        value = given[i]
        if mark.reads == "index":
            members = _index(info, mode, arg.name, mark, value)
        elif value is None and arg.optional:
            members = None
        elif arg.many:
            members = _sequence(info, mode, arg.name, mark, value)
        else:
            operands.append(_operand(info, mode, arg.name, mark, value))
            bound.append(operands[-1])
            continue
        bound.append(members)
        operands += [each for each in members or () if isinstance(each, Operand)]
    info.operands = tuple(operands)
    info.bound = info.operands if bound == operands else tuple(bound)


def _operand(info: FrontendOpRunInfo, mode: Mode, name: str, mark: Input, value: Any) -> Operand:
    if isinstance(value, Tensor):
        return Operand(name, mark, value, value._spec, value._spec)
    if isinstance(value, TensorSpec):
        return Operand(name, mark, value, value, value)
    if mark.write and not _can_share(value):
        raise DispatchTypeError(
            f"{name} is written, so it must be a tensor or an array of native byte order, "
            f"not {shown(value)}."
        )
    is_data = mark.reads == "data"
    if is_data and info.attrs.get("copy") is False and not _can_share(value):
        raise DispatchValueError(f"copy is False, but {name} has no memory that can be shared.")
    try:
        spec = number_spec(value, numpy_is_weak=mode.rules.numpy_scalars_are_weak and not is_data)
    except DispatchError as error:
        raise reworded(error, before=f"cannot read {name}: ") from None
    if spec is None:
        array = read(name, value, info.attrs.get("dtype") if is_data else None, mode.rules)
        if isinstance(value, NESTING) and (dtype := _dtype_for_list(info, mark, array)):
            array = read(name, value, dtype, mode.rules)
        value = wrap(array)
        spec = value._spec
    return Operand(name, mark, value, spec, spec)


def _dtype_for_list(info: FrontendOpRunInfo, mark: Input, as_read: Array) -> Number | None:
    """The dtype to read a list at, where the default for its kind would do harm.

    Beside float64 it would lose digits, and beside a written tensor it would not fit.
    """
    kind = from_numpy(as_read.dtype).category
    if not as_read.size and not accepts(mark.dtypes, float32):
        return int64
    op = info.op_def
    for arg, value in zip(op.args, bind(op, info.args, info.kwargs), strict=True):
        if mark.group and arg.input and arg.input.group == mark.group:
            for each in value if arg.many and isinstance(value, list | tuple) else [value]:
                dtype = _dtype_of(each)
                if dtype and arg.input.write and dtype.category is kind is Kind.INT:
                    return dtype
                if dtype and real_part(dtype) is float64 and kind >= Kind.FLOAT:
                    return float64 if kind is Kind.FLOAT else complex128
    return None


def _dtype_of(value: Any) -> Number | None:
    if isinstance(value, np.ndarray) and value.dtype in NATIVE:
        return from_numpy(value.dtype)
    return value.dtype if isinstance(value, Tensor | TensorSpec) else None


def _can_share(value: Any) -> bool:
    native = getattr(getattr(value, "dtype", None), "isnative", True)
    return is_array(value) and native and not isinstance(value, np.generic)


def _sequence(
    info: FrontendOpRunInfo, mode: Mode, name: str, mark: Input, values: Any
) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple):
        raise DispatchTypeError(f"{name} must be a list or tuple of tensors, not {shown(values)}.")
    return tuple(
        [_operand(info, mode, f"{name}[{i}]", mark, each) for i, each in enumerate(values)]
    )


def _index(
    info: FrontendOpRunInfo, mode: Mode, name: str, mark: Input, key: Any
) -> tuple[Any, ...]:
    """The parts of an index. Its arrays become operands, and the rest stays as it is."""
    parts = []
    for i, part in enumerate(key if isinstance(key, tuple) else (key,)):
        label = f"{name}[{i}]" if isinstance(key, tuple) else name
        if isinstance(part, slice):
            part = _slice(label, part)
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            part = int(part)
        elif part is not None and part is not ...:
            part = _index_array(info, mode, label, mark, part)
        parts.append(part)
    return tuple(parts)


def _slice(name: str, part: slice) -> slice:
    given = (part.start, part.stop, part.step)
    try:
        ends = [each if each is None else operator.index(each) for each in given]
    except TypeError:
        raise DispatchTypeError(
            f"{name} is {shown(part)}, but slices take ints and None."
        ) from None
    if ends[2] == 0:
        raise DispatchValueError(f"{name} is a slice whose step is 0.")
    return slice(*ends)


def _index_array(info: FrontendOpRunInfo, mode: Mode, name: str, mark: Input, part: Any) -> Operand:
    if isinstance(part, (bool, np.bool_, *NESTING)):
        array = read(name, part, None, mode.rules)
        part = array if array.size else array.astype(int64.dtype)
    if is_array(part) or isinstance(part, TensorSpec):
        operand = _operand(info, mode, name, mark, part)
        if operand.spec.dtype.category <= Kind.INT:
            return operand
        part = operand.spec
    raise DispatchIndexError(
        f"{name} must be an int, a slice, None, ..., or a tensor of ints or bools, "
        f"not {part if isinstance(part, TensorSpec) else shown(part)}."
    )
