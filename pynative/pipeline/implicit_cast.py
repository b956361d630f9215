"""Stage 1: bind the arguments to the op's definition, and read each as an operand or attribute."""

import inspect
import operator
from typing import Any

import numpy as np

from ops.args import REQUIRED, Arg, Input
from ops.dtype import Kind, int64
from ops.errors import (
    DispatchError,
    DispatchIndexError,
    DispatchTypeError,
    DispatchValueError,
    reworded,
    shown,
    suggest,
)
from ops.op_def import AnyOp
from ops.spec import TensorSpec
from pynative.mode import Mode
from pynative.reading import NESTING, is_array, number_spec, read
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor, wrap

_POSITIONAL_ONLY = inspect.Parameter.POSITIONAL_ONLY
_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY


def implicit_cast(info: FrontendOpRunInfo, mode: Mode) -> None:
    """Arrays and lists become tensors, numbers become weak scalars, attributes are checked."""
    op = info.op_def
    given = _bind(op, info.args, info.kwargs)
    for arg in op.attributes:
        value = given[arg.name]
        info.attrs[arg.name] = (
            value if type(value) in arg.check.exact else arg.check(arg.name, value)
        )

    bound: list[Any] = []
    operands: list[Operand] = []
    for arg, mark in zip(op.inputs, op.marks, strict=True):
        value = given[arg.name]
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
    info.bound, info.operands = tuple(bound), tuple(operands)


def _bind(op: AnyOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name in kwargs:
        if name not in op.signature.parameters:
            hint = suggest(name, op.signature.parameters)
            raise _misfit(op, f"there is no argument named {name}.{hint}")
    taken = 0
    for arg in op.args:
        if taken < len(args) and arg.kind is not _KEYWORD_ONLY:
            given[arg.name] = args[taken:] if arg.variadic else args[taken]
            taken = len(args) if arg.variadic else taken + 1
            if arg.name in kwargs:
                raise _misfit(op, f"{arg.name} is given twice.")
        else:
            given[arg.name] = _by_keyword(op, arg, kwargs)
    if taken < len(args):
        raise _misfit(op, f"it takes at most {taken} positional arguments, and {len(args)} came.")
    return given


def _by_keyword(op: AnyOp, arg: Arg, kwargs: dict[str, Any]) -> Any:
    if arg.name in kwargs:
        if arg.kind is _POSITIONAL_ONLY or arg.variadic:
            raise _misfit(op, f"{arg.name} must be given by position.")
        return kwargs[arg.name]
    if arg.default is REQUIRED and not arg.variadic:
        raise _misfit(op, f"the argument {arg.name} is missing.")
    return () if arg.variadic else arg.default


def _misfit(op: AnyOp, problem: str) -> DispatchError:
    return DispatchTypeError(f"{problem}\nThe signature is {op.name}{op.signature}.")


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
        dtype = info.attrs.get("dtype") if is_data else None
        value = wrap(read(name, value, dtype, mode.rules))
        spec = value._spec
    return Operand(name, mark, value, spec, spec)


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
        if operand.spec.dtype.kind <= Kind.INT:
            return operand
        part = operand.spec
    raise DispatchIndexError(
        f"{name} must be an int, a slice, None, ..., or a tensor of ints or bools, "
        f"not {part if isinstance(part, TensorSpec) else shown(part)}."
    )
