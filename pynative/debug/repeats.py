"""Records a call that repeats an earlier one cheaply. Its run-info is built when it is read."""

from threading import get_ident
from time import perf_counter_ns
from typing import Any, NamedTuple

import attrs

from ops.spec import TensorSpec
from pynative.call_site import caller
from pynative.context import Call, Proceed
from pynative.debug.calls import (
    RecordedCall,
    note_outputs,
    origin_of,
    values_without_data,
    without_data,
)
from pynative.pipeline import new_serial
from pynative.pipeline.execute import tensors_in
from pynative.replay.dispatcher import ReplayedCall
from pynative.replay.keys import NO_KEY, attribute_key
from pynative.run_info import Location, map_operands
from pynative.tensor import Tensor


class Repeat(NamedTuple):
    """What a call does not share with the earlier call, for which the stages decided the same."""

    earlier: RecordedCall
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    scope: str
    location: Location
    serial: int
    started: int
    duration: int
    thread: int
    out_specs: tuple[TensorSpec, ...]
    origins: tuple[int | None, ...]
    """For each of the op's inputs, the serial of the call that made it."""

    def build(self) -> RecordedCall:
        """Return the call as it would be if the stages had run."""
        own, earlier = self._asdict(), self.earlier
        del own["earlier"], own["origins"]
        own |= {"kwargs": self.kwargs or {}, "outputs": self.out_specs}
        origins = dict(zip(earlier.bound, self.origins, strict=True))
        bound = map_operands(earlier.bound, lambda x: attrs.evolve(x, value=origins[x]))
        operands = tuple(filter(None, bound)) if None in bound else bound
        return attrs.evolve(earlier, operands=operands, bound=bound, **own)


def key_of(call: Call) -> object:
    """All that the stages read of a call. None unless it is a forward call on plain values."""
    op, context = call.op, call.context
    if type(call) is not ReplayedCall or context.forward_call or op.indexes:
        return None
    policy = context.settings.autocast
    key: list[object] = [op, context.key, policy and context.settings.keep_float32_match]
    for arg, value in zip(op.args, call.values, strict=True):
        if arg.input is None:
            key.append(part := attribute_key(value))
            if part is NO_KEY:
                return None
        elif arg.many:
            return None
        elif not isinstance(value, Tensor):
            key.append(type(value))
        elif value._storage is None:
            key.append(value._spec.key)
        else:  # The reason for a cast names a Parameter.
            key.append((value._spec.key, type(value), value._storage.name))
    return tuple(key)


def run_repeat(call: Any, proceed: Proceed, earlier: RecordedCall) -> tuple[Any, Repeat]:
    """Run a call that has the key of an earlier call. Return its result and its record."""
    op, values, serial, started = call.op, call.values, new_serial(), perf_counter_ns()
    result = proceed(call)
    duration, origins = perf_counter_ns() - started, []
    for position in op.input_positions:
        value = values[position]
        origins.append(origin_of(value) if isinstance(value, Tensor) else None)
    outputs = () if earlier.out_type is None else tensors_in(result)
    note_outputs(op, serial, outputs, values[op.input_positions[0]] if op.view else None)
    return result, Repeat(
        earlier,
        tuple(map(without_data, call.args)),
        call.kwargs and values_without_data(call.kwargs),
        call.context.settings.scope,
        caller(call.frame),
        serial,
        started,
        duration,
        get_ident(),
        tuple([each._spec for each in outputs]),
        tuple(origins),
    )
