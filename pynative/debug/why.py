"""Following a tensor back through a recording, to the call that decided its dtype."""

from collections.abc import Iterator, Mapping

import attrs

from ops.dtype import Number, real_part
from pynative.debug.calls import RecordedCall
from pynative.location import Location
from pynative.run_info import Operand

_SHOWN_STEPS = 4


@attrs.frozen(repr=False)
class Step:
    """What one call did to give a dtype."""

    call: RecordedCall
    rule: str
    operand: Operand | None = None
    """The input that forced it."""
    decides: bool = True
    """False if the call only passed an input's dtype on."""

    def __repr__(self) -> str:
        scope = f" in {self.call.scope}" if self.call.scope else ""
        return f"{self.call.op_name} at {self.call.location}{scope}: {self.rule}"


@attrs.frozen(repr=False)
class Why:
    """The answer of ``calls.why``. It prints as a few lines."""

    dtype: Number
    step: Step
    """The first call that chose the dtype, else the first that passed it on."""
    earlier: Step | None
    """Where the argument that forced it came from, if that was recorded."""
    later: tuple[Step, ...]
    """The calls after it that promoted more arguments to this dtype."""

    @property
    def call(self) -> RecordedCall:
        """The run-info of the call that decided."""
        return self.step.call

    @property
    def location(self) -> Location:
        """The line that made that call."""
        return self.call.location

    @property
    def rule(self) -> str:
        """What decided, in words."""
        return self.step.rule

    @property
    def argument(self) -> str | None:
        """The name of the input that forced the dtype, if one did."""
        return self.step.operand.name if self.step.operand else None

    def __repr__(self) -> str:
        lines = [f"{self.dtype} was decided by {self.step}"]
        if self.earlier:
            lines.append(f"  {self.argument} comes from {self.earlier}")
        elif (
            (operand := self.step.operand)
            and self.step.decides
            and operand.given.dtype is self.dtype
            and not operand.given.weak
        ):
            lines.append(f"  {self.argument} was not made by a recorded call")
        lines += [f"  then {step}" for step in self.later[:_SHOWN_STEPS]]
        if len(self.later) > _SHOWN_STEPS:
            lines.append(f"  and {len(self.later) - _SHOWN_STEPS:,} more calls promoted to it")
        return "\n".join(lines)


def trace_back(dtype: Number, last: RecordedCall, by_serial: Mapping[int, RecordedCall]) -> Why:
    """Why an output of ``last`` has ``dtype``."""
    chain = list(_chain(dtype, last, by_serial))[::-1]
    source, promotions = chain[0], [step for step in chain[1:] if step.decides]
    if source.decides or not promotions:
        return Why(dtype, source, None, tuple(promotions))
    # Data that merely has the dtype decides where it first meets other data.
    return Why(dtype, promotions[0], source, tuple(promotions[1:]))


def _chain(
    dtype: Number, call: RecordedCall | None, by_serial: Mapping[int, RecordedCall]
) -> Iterator[Step]:
    while call is not None:
        step = _step(dtype, call)
        yield step
        operand = step.operand
        if (
            operand is None
            or operand.given.weak
            or real_part(operand.given.dtype) is not real_part(dtype)
        ):
            return
        dtype, earlier = operand.given.dtype, by_serial.get(operand.value)
        call = earlier if earlier is not call else None


def _step(dtype: Number, call: RecordedCall) -> Step:
    op = call.op_def
    position = list(op.by_name).index("dtype") if "dtype" in op.by_name else len(call.args)
    if call.kwargs.get("dtype") is not None or call.args[position : position + 1] not in (
        (),
        (None,),
    ):
        return Step(call, f"it was asked for dtype={dtype}")
    by_name = {each.name: each for each in call.operands}
    casts = [each for each in call.casts if each.target is dtype]
    for cast in casts:
        if cast.stage == "mixed_precision":
            return Step(
                call,
                f"autocast cast {cast.arg} from {cast.source}: {cast.reason}",
                by_name[cast.arg],
            )

    tensors = [each for each in call.operands if not each.given.weak]
    having = [each for each in tensors if each.given.dtype is dtype is each.spec.dtype]
    having.sort(key=lambda each: (each.mark.group is None, each.value or 0))  # The oldest first.
    if casts:
        moved = " and ".join(f"{each.arg} from {each.source}" for each in casts[:3])
        peers = [
            each for each in call.operands if each.mark.group == by_name[casts[0].arg].mark.group
        ]
        weak = [each for each in peers if each.given.weak and each.given.dtype.kind is dtype.kind]
        forcing = next(iter([each for each in having if each in peers] or weak), None)
        if forcing is None:
            reason = f"promoted {moved}: {casts[0].reason}"
            return Step(call, f"the {call.rules} rules {reason}", by_name[casts[-1].arg])
        what = f"a {forcing.given}" if forcing.given.weak else forcing.given.dtype
        return Step(
            call, f"{forcing.name} is {what}, so the {call.rules} rules promoted {moved}", forcing
        )
    parts = [each for each in tensors if real_part(each.given.dtype) is real_part(dtype)]
    if kept := next(iter(having or parts), None):
        return Step(call, f"{kept.name} is already {kept.given.dtype}", kept, decides=False)
    if not tensors:
        return Step(call, f"{dtype} is the default of the {call.rules} rules here")
    return Step(call, f"{op.name} gives {dtype} for {tensors[0].spec.dtype}", tensors[0])
