"""Loaders: for each argument, the function from the caller's value to what the kernel gets."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from ops.args import Arg, Input
from ops.casting import Array, check_holds, is_silent_cast
from ops.device import CPU, Device
from ops.dtype import Kind, Number, uint64
from ops.errors import DispatchValueError
from ops.op_def import AnyOp
from pynative.backend import BACKENDS, converting
from pynative.backend.converting import Convert, Overflow, unchanged
from pynative.backend.relayout import WriteTarget, needs_relayout, relayout
from pynative.mode import current_mode
from pynative.plan.inputs import InputCasts, OperandCasts, index_parts
from pynative.tensor import Tensor

if TYPE_CHECKING:
    from pynative.plan.plan import Plan

Loader = Callable[[Any], Any]


def load_data(tensor: Tensor) -> Any:
    """For a tensor that needs no cast."""
    return tensor._data


def load_each_data(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """For a sequence of tensors that need no cast."""
    arrays = []
    for tensor in tensors:
        arrays.append(tensor._data)
    return tuple(arrays)


def loaders(plan: "Plan") -> tuple[tuple[int, Loader], ...]:
    """A loader, with its position, for each argument but the planned attributes."""
    casts = iter(plan.casts)
    found = []
    for position, arg in enumerate(plan.op.args):
        if arg.input:
            found.append((position, _input_loader(plan, arg.input, next(casts))))
        elif arg.name not in plan.attributes:
            found.append((position, _attribute_loader(arg)))
    return tuple(found)


def _attribute_loader(arg: Arg) -> Loader:
    name, check, exact = arg.name, arg.check, arg.check.exact
    return lambda value: value if type(value) in exact else check(name, value)


def _input_loader(plan: "Plan", rule: Input, casts: InputCasts) -> Loader:
    if not isinstance(casts, tuple):
        return _operand_loader(plan, casts)
    members = [_operand_loader(plan, each) for each in casts]
    if rule.reads == "index":
        if not any(casts):
            return index_parts
        return lambda index: tuple(map(operator.call, members, index_parts(index)))
    if all(each is load_data for each in members):
        return load_each_data
    return lambda values: tuple(map(operator.call, members, values))


def _operand_loader(plan: "Plan", casts: OperandCasts | None) -> Loader:
    if casts is None:
        return unchanged
    if casts.input_rule.write:
        return _target_loader(plan, casts)
    if plan.is_backends_kernel:
        return _uncast_loader(plan, casts)
    if plan.casts_in_kernel and casts.kind == "tensor":
        return load_data
    load = casting_loader(plan.op, casts)
    if casts.layouts and not plan.op.any_format and needs_relayout(*casts.layouts):
        given, wanted = casts.layouts
        load = _then(load, functools.partial(relayout, source=given, target=wanted))
    if plan.op.trusted:
        return load
    return _load_read_only if load is load_data else _then(load, converting.read_only)


def _load_read_only(tensor: Tensor) -> Any:
    view = tensor._data.view()
    view.setflags(False)  # The flag is `write`. By keyword, it costs three times as much.
    return view


def _then(load: Loader, convert: Callable[[Any], Any]) -> Loader:
    return lambda value: convert(load(value))


def casting_loader(op: AnyOp, casts: OperandCasts) -> Loader:
    """For the op's own kernel, which gets ndarrays in their final dtypes."""
    dtypes = casts.dtypes
    if casts.kind == "number":
        overflow = overflow_rule(op, casts.input_rule, dtypes[-1])
        may_share = op.trusted and op.elementwise
        return converting.number_converter(
            casts.name, dtypes[0].category, dtypes[-1], overflow, may_share
        )
    if casts.kind == "numpy scalar":
        return converting.numpy_scalar_converter(*dtypes)
    convert = converting.cast_through(*dtypes)
    if casts.input_rule.reads == "index" and dtypes[-1] is uint64:
        convert = converting.as_signed_index
    if casts.device is not CPU:
        return _then(_moving_loader(casts, CPU), convert)
    if convert is unchanged:
        return load_data
    is_silent = len(dtypes) == 2 and is_silent_cast(*dtypes)
    return CastLoader(convert, dtypes[-1].dtype if is_silent else None).load


@attrs.frozen
class CastLoader:
    """Casts a tensor on the CPU. Inside autocast, a Parameter's cast is made once.

    MindSpore's ``DoAutoCast``.
    """

    convert: Convert
    astype: Any
    """The NumPy dtype, if ``convert`` is a plain ``astype``. The compiled replay reads it."""

    def load(self, tensor: Tensor) -> Array:
        """The tensor's data, cast."""
        convert, master = self.convert, tensor._master
        if master is None or (keeper := current_mode().keeper) is None:
            return convert(tensor._data)
        if tensor._data is master.data and (kept := master.casts.get(convert)) is not None:
            return kept
        return master.cast(tensor._data, convert, keeper)


def _uncast_loader(plan: "Plan", casts: OperandCasts) -> Loader:
    """For a backend's kernel, which makes the casts itself."""
    if casts.kind == "tensor":
        return load_data if casts.device is plan.device else _moving_loader(casts, plan.device)
    dtype = casts.dtypes[-1]
    is_int = casts.kind == "number" and casts.dtypes[0].category is Kind.INT
    if not is_int or overflow_rule(plan.op, casts.input_rule, dtype) != "refuse":
        return unchanged

    def check_range(value: int) -> int:
        check_holds(dtype, int(value), casts.name)
        return value

    return check_range


def _moving_loader(casts: OperandCasts, device: Device) -> Loader:
    source, target = BACKENDS[casts.device], BACKENDS[device]
    if casts.input_rule.reads == "shape":
        return lambda tensor: target.from_numpy(converting.placeholder(tensor._spec))
    return lambda tensor: target.from_numpy(source.to_numpy(tensor._data))


def _target_loader(plan: "Plan", casts: OperandCasts) -> Loader:
    """For a tensor that the kernel writes, which is never cast or moved."""
    if plan.is_backends_kernel:
        return load_data

    def load(tensor: Tensor) -> Array:
        if not tensor._data.flags.writeable:
            raise DispatchValueError(
                f"{casts.name} is read-only, as the array under it is. "
                "Write to a copy: pn.Tensor(...)."
            )
        if tensor._master is not None:  # Now too, in case an interrupt cuts the call short.
            tensor._master.note_write()
        return tensor._data  # type: ignore[no-any-return]

    if casts.layouts and needs_relayout(*casts.layouts):
        given, wanted = casts.layouts
        return lambda tensor: WriteTarget(load(tensor), given, wanted)
    return load


def overflow_rule(op: AnyOp, rule: Input, dtype: Number) -> Overflow:
    """What becomes of a Python int that an input's dtype cannot hold."""
    if dtype.category is not Kind.INT:
        return "refuse"
    if rule.reads == "bound":
        return "saturate"
    return "exact" if op.promote == "compare" else "refuse"
