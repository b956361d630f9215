"""Traces a tensor back through a recording, to the call that decided its dtype."""

from collections.abc import Iterable, Mapping

import attrs

from ops.dtype import Number, accepts, float32, float64
from ops.spec import TensorSpec
from pynative.debug.calls import RecordedCall
from pynative.pipeline.predict import infer_specs
from pynative.run_info import FrontendOpRunInfo, Location, Operand, map_operands

_SHOWN_STEPS = 4


@attrs.frozen(repr=False)
class DtypeStep:
    """How one call arrived at a dtype."""

    call: RecordedCall
    rule: str
    operand: Operand | None = None
    """The input that forced the dtype."""
    carriers: tuple[Operand, ...] = ()
    """The inputs that already had the dtype."""
    decides: bool = True
    """False if the call only passed an input's dtype on."""

    def __repr__(self) -> str:
        scope = f" in {self.call.scope}" if self.call.scope else ""
        return f"{self.call.op_name} at {self.call.location}{scope}: {self.rule}"


@attrs.frozen(repr=False)
class Why:
    """The result of ``calls.why``, which prints as a few lines."""

    dtype: Number
    step: DtypeStep
    """The first call that chose the dtype, or else the first call that passed the dtype on."""
    earlier: DtypeStep | None
    """The source of the argument that forced the dtype, if that was recorded."""
    later: tuple[DtypeStep, ...]
    """The later calls that promoted more arguments to this dtype."""

    @property
    def call(self) -> RecordedCall:
        """The run-info of the call that decided the dtype."""
        return self.step.call

    @property
    def location(self) -> Location:
        """The line of the call that decided the dtype."""
        return self.call.location

    @property
    def rule(self) -> str:
        """The rule that decided the dtype, in words."""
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
    """Find why an output of ``last`` has ``dtype``: the earliest choice on any path to it."""
    steps, waiting = {last.serial: _step(dtype, last)}, [last]
    while waiting:
        for operand in steps[waiting.pop().serial].carriers:
            maker = by_serial.get(operand.value)
            if maker is not None and maker.serial not in steps:
                steps[maker.serial] = _step(dtype, maker)
                waiting.append(maker)
    ordered = [steps[serial] for serial in sorted(steps)]
    # A tensor that already had the dtype decides at the first call that promotes others to it.
    first, *later = [step for step in ordered if step.decides] or ordered[:1]
    source = first
    while source.carriers and source.carriers[0].value in steps:
        source = steps[source.carriers[0].value]
    promotions = tuple(step for step in later if step.call.casts)
    return Why(dtype, first, None if source is first else source, promotions)


def deciding_steps(dtype: Number, calls: Iterable[RecordedCall]) -> dict[int, DtypeStep]:
    """``trace_back(...).step`` for each call that gives ``dtype`` or casts to it, by serial.

    It takes one pass. A call is left out if the dtype was only passed on to it and by it.
    """
    found: dict[int, DtypeStep] = {}
    for call in calls:
        made = [spec.dtype for spec in call.out_specs or ()]
        if dtype in made or any(cast.target is dtype for cast in call.casts):
            step = _step(dtype, call)
            steps = [found[each.value] for each in step.carriers if each.value in found]
            if steps or step.decides:
                found[call.serial] = min(steps, key=lambda each: each.call.serial, default=step)
    return found


def _step(dtype: Number, call: RecordedCall) -> DtypeStep:
    """Describe how one call arrived at an output of ``dtype``."""
    operands = call.operands
    main = [
        each for each in operands if each.input_rule.group or each.input_rule.reads == "data"
    ] or operands
    carriers = tuple(
        each
        for each in main
        if each.given.dtype is dtype is each.spec.dtype and not each.given.weak
    )
    if not carriers and call.attrs.get("dtype") is dtype and names_dtype(call):
        return DtypeStep(call, f"it was asked for dtype={dtype}")
    casts = [each for each in call.casts if each.target is dtype]
    for cast in casts:
        if cast.stage == "mixed_precision":
            rule = f"autocast cast {cast.arg} from {cast.source}: {cast.reason}"
            return DtypeStep(call, rule, next(each for each in operands if each.name == cast.arg))
    if casts:
        moved = " and ".join(f"{each.arg} from {each.source}" for each in casts[:3])
        weak = [
            each for each in main if each.given.weak and each.given.dtype.category is dtype.category
        ]
        if forcing := next(iter((*carriers, *weak)), None):
            what = f"a {forcing.given}" if forcing.given.weak else dtype
            rule = f"{forcing.name} is {what}, so the {call.rules} rules promoted {moved}"
            return DtypeStep(call, rule, forcing, carriers)
        rule = f"the {call.rules} rules promoted {moved}: {casts[0].reason}"
        return DtypeStep(call, rule, next(each for each in operands if each.name == casts[-1].arg))
    if carriers:
        fixed = _outputs_of_fixed_dtype(call, dtype)
        if fixed == [i for i, each in enumerate(call.out_specs or ()) if each.dtype is dtype]:
            return DtypeStep(call, f"{call.op_name} gives {dtype} for inputs of any dtype")
        rule = f"{carriers[0].name} is already {dtype}"
        if fixed:  # The recording does not know which output was used.
            rule += f", and output {fixed[0]} is {dtype} for inputs of any dtype"
        return DtypeStep(call, rule, carriers[0], carriers, decides=False)
    if first := next((each for each in main if not each.given.weak), None):
        return DtypeStep(call, f"{call.op_name} gives {dtype} for {first.spec.dtype}", first)
    return DtypeStep(call, f"{dtype} is the default of the {call.rules} rules here")


def _outputs_of_fixed_dtype(call: RecordedCall, dtype: Number) -> list[int]:
    """The outputs, such as indices, that keep ``dtype`` if the inputs are given another dtype."""
    op, other = call.op_def, float64 if dtype is float32 else float32
    if op.infer is None or "dtype" in call.attrs or not accepts(op.dtypes, other):
        return []

    def changed(operand: Operand) -> TensorSpec:
        spec, rule = operand.spec, operand.input_rule
        return (
            spec.with_dtype(other) if spec.dtype is dtype and accepts(rule.dtypes, other) else spec
        )

    result_dtype = (
        other if call.result_dtype is dtype and op.promote != "compare" else call.result_dtype
    )
    inputs = map_operands(call.bound, changed)
    try:
        specs = infer_specs(op, inputs, call.attrs, result_dtype, call.device)[1]
    except (TypeError, ValueError):  # The op takes no such inputs, or needs a large attribute.
        return []
    return [i for i, each in enumerate(specs or ()) if each.dtype is dtype]


def names_dtype(call: FrontendOpRunInfo) -> bool:
    """Whether the caller gave a ``dtype``."""
    given = dict(zip(call.op_def.by_name, call.args, strict=False)) | call.kwargs
    return isinstance(call.attrs.get("dtype"), Number) and given.get("dtype") is not None
