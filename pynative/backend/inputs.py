"""Unwrapping inputs: for each argument, a function from the caller's value to the kernel's."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ops.args import Arg, Input
from ops.casting import check_holds
from ops.device import Device
from ops.dtype import Kind
from pynative.devices import BACKENDS
from pynative.plan import InputCasts, OperandCasts, Plan, index_parts, overflow_rule
from pynative.tensor import Tensor

Unwrap = Callable[[Any], Any]
ForOperand = Callable[[OperandCasts], Unwrap]


def unchanged(value: Any) -> Any:
    """The value itself."""
    return value


def unwrap_data(tensor: Tensor) -> Any:
    """For a tensor that needs no cast."""
    return tensor._data


def unwrap_each_data(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """For a sequence of tensors that need no cast."""
    arrays = []
    for tensor in tensors:
        arrays.append(tensor._data)
    return tuple(arrays)


def unwrap_index(index: Any) -> tuple[Any, ...]:
    """For an index whose tensors need no cast."""
    return tuple([x._data if isinstance(x, Tensor) else x for x in index_parts(index)])


def unwrappers(plan: Plan, for_operand: ForOperand) -> tuple[tuple[int, Unwrap], ...]:
    """An executable's ``unwrap_inputs``, given how its backend unwraps one tensor or number."""
    casts = iter(plan.casts)
    found = []
    for position, arg in enumerate(plan.op.args):
        if arg.input:
            found.append((position, _for_input(arg.input, next(casts), for_operand)))
        elif arg.name not in plan.attributes:
            found.append((position, _for_attribute(arg)))
    return tuple(found)


def _for_attribute(arg: Arg) -> Unwrap:
    name, check, exact = arg.name, arg.check, arg.check.exact
    return lambda value: value if type(value) in exact else check(name, value)


def _for_input(rule: Input, casts: InputCasts, for_operand: ForOperand) -> Unwrap:
    if not isinstance(casts, tuple):
        return unchanged if casts is None else for_operand(casts)
    members = [unchanged if each is None else for_operand(each) for each in casts]
    if rule.reads == "index":
        if not any(casts):
            return index_parts
        if all(each is unwrap_data or not cast for each, cast in zip(members, casts, strict=True)):
            return unwrap_index
        return lambda index: tuple(map(operator.call, members, index_parts(index)))
    if all(each is unwrap_data for each in members):
        return unwrap_each_data
    return lambda values: tuple(map(operator.call, members, values))


def uncast_unwrappers(plan: Plan) -> tuple[tuple[int, Unwrap], ...]:
    """``unwrap_inputs`` for a kernel that makes the casts itself, as it does off the CPU."""
    return unwrappers(plan, functools.partial(_uncast, plan))


def _uncast(plan: Plan, casts: OperandCasts) -> Unwrap:
    if casts.kind == "tensor":
        return unwrap_data if casts.device is plan.device else moving_to(plan.device, casts)
    dtype = casts.dtypes[-1]
    is_int = casts.kind == "number" and casts.dtypes[0].category is Kind.INT
    if not is_int or overflow_rule(plan.op, casts.input_rule, dtype) != "raise":
        return unchanged

    def check_range(value: int) -> int:
        check_holds(dtype, int(value), casts.name)
        return value

    return check_range


def moving_to(device: Device, casts: OperandCasts) -> Unwrap:
    """For a tensor that is on another device."""
    source, target = BACKENDS[casts.device], BACKENDS[device]
    if casts.input_rule.reads != "shape":
        return lambda tensor: target.from_numpy(source.to_numpy(tensor._data))

    def zeros_of_its_shape(tensor: Tensor) -> Any:
        shape: Any = tensor._spec.device_shape
        return target.from_numpy(np.broadcast_to(np.zeros((), tensor.dtype.dtype), shape))

    return zeros_of_its_shape
