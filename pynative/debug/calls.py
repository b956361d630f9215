"""A finished call as a recording stores it: a run-info with timing, and without data."""

import enum
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import attrs
import numpy as np

from ops.dtype import Number
from ops.op_def import AnyOp
from ops.spec import TensorSpec
from pynative.host_arrays import NATIVE, NESTING
from pynative.run_info import FrontendOpRunInfo, Operand, map_operands
from pynative.storage import find_storage, storage_of
from pynative.tensor import Tensor, wrap
from pynative.weak import WeakTable

_SMALL = (
    *(int, float, complex, str, type(None), type(...), type, enum.Enum),
    *(np.generic, np.dtype, Number, TensorSpec),
)


@attrs.define(eq=False, repr=False, weakref_slot=False)
class RecordedCall(FrontendOpRunInfo):
    """Specs replace the tensors. An operand's ``value`` is the serial of the call that made it."""

    duration: int = 0
    """Nanoseconds since ``started``, including the pipeline's own time."""
    thread: int = 0


_origins: WeakTable[object, int] = WeakTable()
"""The serial number of the recorded call that made each live array. Another framework's tensor gets
a new array in each call, so its key is its storage."""


def origin_of(tensor: Tensor, is_external: bool = False) -> int | None:
    """The serial number of the call that made a tensor, if a recording saw that call."""
    return _origins.get(find_storage(tensor._data) if is_external else tensor._data)


def set_origin(tensor: Tensor, serial: int, is_external: bool = False) -> None:
    """Note the call that made a tensor."""
    _origins[storage_of(tensor._data) if is_external else tensor._data] = serial


def recorded(info: FrontendOpRunInfo) -> RecordedCall:
    """Copy a finished run-info, and mark its new tensors as created by this call."""
    duration = perf_counter_ns() - info.started
    copies, is_external = [], info.op_def.tags.external
    for each in info.operands:
        value, origin = each.value, None
        if isinstance(value, Tensor):
            origin = origin_of(value, is_external)
            if origin == info.serial:  # Another recording has already marked this input.
                origin = None
        copies.append(Operand(each.name, each.input_rule, origin, each.given, each.spec))
    bound = operands = tuple(copies)
    if info.bound is not info.operands:
        bound = map_operands(info.bound, dict(zip(info.operands, copies, strict=True)).__getitem__)
    viewed = info.operands[0].value if info.op_def.view and info.operands else None
    note_outputs(info.op_def, info.serial, info.outputs, viewed)
    return RecordedCall(
        op_def=info.op_def,
        args=tuple(map(without_data, info.args)),
        kwargs=values_without_data(info.kwargs),
        scope=info.scope,
        rules=info.rules,
        location=info.location,
        serial=info.serial,
        started=info.started,
        stage=info.stage,
        operands=operands,
        bound=bound,
        attrs=values_without_data(info.attrs),
        casts=info.casts,
        result_dtype=info.result_dtype,
        device=info.device,
        out_type=info.out_type,
        out_specs=info.out_specs,
        outputs=info.out_specs or (),
        op_grad_info=info.op_grad_info,
        duration=duration,
        thread=get_ident(),
    )


def note_outputs(op: AnyOp, serial: int, outputs: tuple[Tensor, ...], viewed: Any) -> None:
    """Mark a call's outputs as made by it, except an input whose dtype was decided before."""
    is_external = op.tags.external
    for tensor in () if is_external and op.view else outputs:
        if tensor is not viewed or not (op.writes or origin_of(tensor) is not None):
            set_origin(tensor, serial, is_external)


def values_without_data(values: dict[str, Any]) -> dict[str, Any]:
    """``without_data`` for each value."""
    return {name: without_data(value) for name, value in values.items()} if values else values


def without_data(value: Any, max_items: int = 64) -> Any:
    """Replace a tensor or an array by its spec, and other large values by a short description."""
    if isinstance(value, Tensor):
        return value._spec
    if isinstance(value, _SMALL):
        return value
    if isinstance(value, NESTING):
        if len(value) > max_items:
            return f"<{type(value).__name__} of {len(value)}>"
        return tuple([without_data(each, max_items // (len(value) + 1)) for each in value])
    if isinstance(value, slice):
        return slice(*map(without_data, (value.start, value.stop, value.step)))
    if isinstance(value, np.ndarray) and value.dtype in NATIVE:
        return wrap(value).spec
    return f"<{type(value).__name__}>"
