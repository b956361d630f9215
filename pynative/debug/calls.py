"""A finished call as a recording keeps it: a run-info with no data, and with its timing."""

import enum
from collections.abc import Iterator, Sequence
from threading import get_ident
from time import perf_counter_ns
from typing import Any, Protocol

import attrs
import numpy as np

from ops.dtype import Number
from ops.spec import TensorSpec
from pynative.backend.reading import NATIVE, NESTING
from pynative.run_info import FrontendOpRunInfo, Operand, map_operands
from pynative.tensor import Tensor, wrap

_SMALL = (
    *(int, float, complex, str, type(None), type(...), type, enum.Enum),
    *(np.generic, np.dtype, Number, TensorSpec),
)


@attrs.define(eq=False, repr=False, weakref_slot=False)
class RecordedCall(FrontendOpRunInfo):
    """Specs stand where the tensors were. An operand's ``value`` is its maker's serial."""

    duration: int = 0
    """In nanoseconds, from ``started``, the pipeline's own time included."""
    thread: int = 0


class Calls(Protocol):
    """What reports read of a recording."""

    @property
    def dropped_note(self) -> str: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[RecordedCall]: ...
    def casts(self) -> Sequence[Any]: ...


def recorded(info: FrontendOpRunInfo) -> RecordedCall:
    """Copy a finished run-info, and mark its new tensors as coming from it."""
    duration = perf_counter_ns() - info.started
    copies = []
    for each in info.operands:
        value, origin = each.value, None
        if isinstance(value, Tensor):
            origin = value._origin = getattr(value, "_origin", None)  # Unset, it is slow to ask.
            if origin == info.serial:  # A second recording finds a converted input marked already.
                origin = None
        copies.append(Operand(each.name, each.input_rule, origin, each.given, each.spec))
    bound = operands = tuple(copies)
    if info.bound is not info.operands:
        bound = map_operands(info.bound, dict(zip(info.operands, copies, strict=True)).__getitem__)
    for tensor in info.outputs:
        is_given_back = info.op_def.view and tensor is info.operands[0].value
        if not (is_given_back and _was_decided(info, tensor)):
            tensor._origin = info.serial
    return RecordedCall(
        op_def=info.op_def,
        args=tuple(map(_light, info.args)),
        kwargs=_light_values(info.kwargs),
        scope=info.scope,
        rules=info.rules,
        location=info.location,
        serial=info.serial,
        started=info.started,
        stage=info.stage,
        operands=operands,
        bound=bound,
        attrs=_light_values(info.attrs),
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


def _was_decided(info: FrontendOpRunInfo, given_back: Tensor) -> bool:
    """Whether an input that is also the output got its dtype from anything but this call."""
    return info.op_def.writes or given_back._origin is not None


def _light_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _light(value) for name, value in values.items()} if values else values


def _light(value: Any, room: int = 64) -> Any:
    """A spec for a tensor or an array, and a few words for anything else that may hold data."""
    if isinstance(value, Tensor):
        return value._spec
    if isinstance(value, _SMALL):
        return value
    if isinstance(value, NESTING):
        if len(value) > room:
            return f"<{type(value).__name__} of {len(value)}>"
        return tuple([_light(each, room // (len(value) + 1)) for each in value])
    if isinstance(value, slice):
        return slice(*map(_light, (value.start, value.stop, value.step)))
    if isinstance(value, np.ndarray) and value.dtype in NATIVE:
        return wrap(value).spec
    return f"<{type(value).__name__}>"
