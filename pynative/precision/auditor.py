"""The scope that tracks a run. It sees each call and each read, and builds the report."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from ops.casting import without_fp_warnings
from ops.device import CPU
from ops.dtype import HALVES, NARROW, Number, float16, float32
from ops.errors import DispatchTypeError, DispatchValueError, shown
from ops.op_def import AnyOp
from ops.tags import Role
from pynative.backend.executable import RUNNING
from pynative.backend.writeback import updates_after_write
from pynative.call_site import caller, debugger_depth
from pynative.context import Call, Frame, Interceptor, Proceed, current_settings, untraced_with
from pynative.debug.torch_objects import torch_autocast_dtype, wrap_if_torch
from pynative.dispatch import explain
from pynative.events import (
    BackwardBegins,
    BackwardEnds,
    CallFailed,
    DataReplaced,
    Event,
    GradientsStored,
    KernelHasEffects,
    MemoryFreed,
    ScalerIsOff,
    StepChecked,
    TrackingLost,
)
from pynative.patterns import match_scope
from pynative.precision.criteria import Criteria
from pynative.precision.describing import add_source
from pynative.precision.dtype_notes import explain_mismatch
from pynative.precision.effects import EffectTracker
from pynative.precision.escapes import EscapeTracker
from pynative.precision.findings import Condition, Gap
from pynative.precision.gradients import GradientTracker
from pynative.precision.report import Report
from pynative.precision.shadow_call import ShadowCall, narrowest
from pynative.precision.state import AuditState
from pynative.precision.verdict import Coverage, check_conditions
from pynative.precision.writes import note_replacement
from pynative.run_info import FrontendOpRunInfo, Location
from pynative.scopes.base import Scope, intercepting
from pynative.settings import AutocastPolicy, Settings
from pynative.tensor import COPY, READ, Tensor

T = TypeVar("T")


def call_through(
    name: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return ``fn``'s result. A generator is run to its end, and gives a list."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise DispatchTypeError(
            f"{name}: fn must be a plain function or a generator, not {shown(fn)}."
        )
    result = wrap_if_torch(fn)(*args, **kwargs)
    return list(result) if inspect.isgenerator(result) else result


def check_on_cpu(tool: str, info: FrontendOpRunInfo) -> None:
    """Raise an error for a call on another device, where values cannot be tracked."""
    for device in (info.device, *(each.given.device for each in info.operands)):
        if device is not CPU:
            raise DispatchValueError(
                f"{tool}: it follows values on the CPU, but {info.op_name} at {info.location} "
                f"works on {device}."
            )


def has_16_bit_weights(info: FrontendOpRunInfo) -> bool:
    """Whether the call takes a Parameter that is stored in 16 bits."""
    return any(
        each.given.dtype in HALVES and getattr(each.value, "_storage", None) is not None
        for each in info.operands
    )


@functools.lru_cache(maxsize=256)
def _in_float32(settings: Settings) -> Settings:
    """Replace any autocast by one to float32, which still lets a write round."""
    return attrs.evolve(settings, autocast=settings.autocast and AutocastPolicy(float32))


class Tracking(Interceptor):
    """The base of the interceptors whose calls are not reported by ``OtherThreads``."""


class OtherThreads(Interceptor):
    """A process-wide interceptor, which lists a gap for each thread with untracked calls."""

    def __init__(self) -> None:
        self.gaps: dict[str, Gap] = {}
        self._own_thread = threading.current_thread()

    def intercepts(self, op: AnyOp) -> bool:
        return not op.tags.internal and op.tags.role is not Role.REARRANGEMENT

    def call(self, call: Call, proceed: Proceed) -> Any:
        is_tracked = any(isinstance(each, Tracking) for each in call.context.stack.interceptors)
        if not is_tracked and (name := threading.current_thread().name) not in self.gaps:
            reason = f"ops ran in the thread {name!r}, which did not inherit the scopes"
            self.gaps[name] = Gap(call.info.location, reason)
        return proceed(call)

    def event(self, event: Event) -> None:
        thread = threading.current_thread()
        if isinstance(event, TrackingLost) and thread is not self._own_thread:
            self.gaps.setdefault(thread.name, Gap(caller(), event.reason))


class Auditor(Scope[None], Tracking):
    """Audits the calls inside it. ``location`` is the line that started the run."""

    def __init__(self, location: Location, criteria: Criteria) -> None:
        self.state = AuditState(location, criteria)
        self._policy: AutocastPolicy | None = None
        """The first autocast that any call ran under."""
        self._is_matched: dict[str, bool] = {}
        """For each ``keep_float32`` pattern, whether it has covered a call."""
        self._scopes: dict[str, None] = {}
        self._running_calls: dict[int, ShadowCall] = {}
        """Each thread's latest call."""
        self._coverage = Coverage()
        self._is_over = False
        self._outer_call = RUNNING.get()
        self._debugger_depth = debugger_depth()
        self._has_16_bit_weights = False
        self._arithmetic: str | None = None
        self._gradients = GradientTracker(self.state)
        self._effects = EffectTracker(self.state, self._gradients)
        self._escapes = EscapeTracker(self.state)
        self._other_threads = OtherThreads()
        self.noting_other_threads = intercepting(self._other_threads, is_process_wide=True)
        """A scope to open around this one. It finds the ops in threads that inherit neither."""
        self._lock = threading.RLock()  # For the threads that inherit this scope.

    def _open(self, frame: Frame) -> None:
        frame.interceptor = self
        policy = current_settings().autocast
        self._note_asked(policy.dtype if policy else torch_autocast_dtype())
        self._note_recipes(policy)
        frame.cleanups.append(functools.partial(setattr, self, "_is_over", True))

    def _note_asked(self, dtype: Number | None) -> None:
        if dtype is not None and dtype in HALVES:
            self._coverage.asked[dtype] = None

    def _note_recipes(self, policy: AutocastPolicy | None) -> None:
        if policy is not None and policy.recipes is not None:
            self._coverage.asked_recipes[policy.recipes] = None

    def _untraced(self, function: Callable[..., T], *args: Any) -> T:
        """Do the audit's own work unseen, with no NumPy warnings and no casts to 16 bits."""
        with self._lock:
            settings = _in_float32(current_settings())
            return without_fp_warnings(lambda: untraced_with(settings, function, *args))

    def intercepts(self, op: AnyOp) -> bool:
        return op.tags.role is not Role.REARRANGEMENT  # The shadows are viewed in the same way.

    def call(self, call: Call, proceed: Proceed) -> Any:
        if debugger_depth() > self._debugger_depth and not call.op.writes:
            result = proceed(call)  # The program does not use what a debugger looks at.
        elif not self._is_tracking():
            result = proceed(call)
            if not self._is_over and not call.op.tags.internal:
                self._note_call_in_kernel(call.info)
        elif call.op is READ:
            result = proceed(call)
            if self.state.in_flight:
                self._untraced(self._effects.before_use, call.values[0])
            self._untraced(self._escapes.read, *call.values, result)
        elif call.op is COPY:
            result = proceed(call)
            self._untraced(self._escapes.copied, call.values[0], result)
        elif self.state.in_flight and self._effects.is_delivery(call.info):
            result = proceed(call)
        elif call.op.tags.has_effects:
            self._note_call(call.info)
            self._untraced(self._effects.before_call, call.info)
            sent = self._untraced(self._effects.check_inputs, call.info, {})
            result = proceed(call)
            self._untraced(self._effects.expect_results, call.info, sent)
        else:
            self._note_call(call.info)
            shadow_calls = self._untraced(self._begin, call.info)
            result = proceed(call)
            self._untraced(self._finish, shadow_calls)
        return result

    def _begin(self, info: FrontendOpRunInfo) -> list[ShadowCall]:
        """Start to track a call, and the copies that take its write to or from a tiled tensor."""
        if self.state.in_flight:
            self._effects.before_call(info)
        self._escapes.before_call(info)
        updates = updates_after_write([x.value for x in info.operands if x.input_rule.write])
        for target, source, is_writeback in reversed(updates):
            if is_writeback:  # So far, only the parts of the copy that were viewed have shadows.
                self._assignment(source, target).finish()
        shadow_call = self._running_calls[threading.get_ident()] = ShadowCall(info, self.state)
        return [shadow_call, *(self._assignment(each.target, each.source) for each in updates)]

    def _assignment(self, target: Tensor, source: Tensor) -> ShadowCall:
        info = explain("assign", target, source)
        info.outputs = (target,)
        return ShadowCall(info, self.state)

    def _finish(self, shadow_calls: list[ShadowCall]) -> None:
        self._running_calls.pop(threading.get_ident(), None)
        if (first := shadow_calls[0]).has_effects:
            sent = self._effects.check_inputs(first.info, first.real_inputs)
            self._effects.expect_results(first.info, sent)
            return
        for each in shadow_calls:
            each.finish()
        call = shadow_calls[0]
        self._gradients.track(call.info)
        if call.low_dtype and (device := call.op.tags.arithmetic):
            self._arithmetic = device if self._arithmetic in (None, device) else "mixed"
        if call.low_dtype and call.op.tags.autocasts_to_float16:
            self._coverage.has_float16_rnn = True
        elif call.low_dtype and call.op.tags.multiply_adds:
            self._coverage.has_other_products = True

    def _note_call_in_kernel(self, info: FrontendOpRunInfo) -> None:
        """A user's kernel is audited as a whole, but the ops in it show whether it rounds."""
        outer = self._running_calls.get(threading.get_ident())
        if outer is not None and info.op_def.tags.has_effects:
            outer.has_effects |= not info.op_name.startswith("profiler.")
        if outer is not None and outer.low_dtype is None:
            inputs = [each.spec.dtype for each in info.operands]
            outer.low_dtype = narrowest(inputs + [each.dtype for each in info.outputs])

    def event(self, event: Event) -> None:
        if not self._is_tracking():
            return
        match event:
            case BackwardBegins(seeds):
                self._untraced(self._gradients.begin_pass, seeds)
            case GradientsStored(layers):
                self._untraced(self._gradients.note_stored, layers)
            case BackwardEnds(layers):
                self._untraced(self._effects.after_pass)
                self._untraced(self._gradients.check_gradients, layers)
            case KernelHasEffects() if call := self._running_calls.get(threading.get_ident()):
                call.has_effects = True
            case MemoryFreed(tensor):
                self._untraced(self._note_freed, tensor)
            case DataReplaced(old, new) if new.dtype in NARROW and old.spec == new.spec:
                self._untraced(note_replacement, self.state, old, new)
            case StepChecked(is_skipped):
                self._gradients.note_step(is_skipped)
            case ScalerIsOff(reason) if float16 in self.state.low_dtypes:
                self.state.add_gap(caller(), reason, Condition.TESTED)
            case CallFailed(error, tensors):
                explain_mismatch(error, tensors, self.state)
            case TrackingLost(reason):
                self.state.add_gap(caller(), reason)

    def _note_freed(self, tensor: Tensor) -> None:
        """Values that the program throws away are no result."""
        self._effects.before_use(tensor)
        for storage in self.state.storages.all_over(tensor):
            self.state.reset_shadows(storage)

    def _note_call(self, info: FrontendOpRunInfo) -> None:
        """Note what a call adds to the coverage of the run."""
        try:
            check_on_cpu("audit", info)
        except DispatchValueError:
            self.state.add_gap(info.location, f"{info.op_name} does not run on the CPU")
            raise
        self._coverage.has_calls = True
        self._has_16_bit_weights = self._has_16_bit_weights or has_16_bit_weights(info)
        self._scopes[info.scope] = None
        for quantization in info.quantizations.values() if info.casts else ():
            self._coverage.recipes.setdefault(str(quantization), info.location)
        if policy := current_settings().autocast:
            self._note_recipes(policy)
            if self._policy is None:
                self._policy = attrs.evolve(policy, recipes=None, product=None)
                self._note_asked(policy.dtype)
            for pattern in policy.keep_float32:
                if not self._is_matched.get(pattern):
                    self._is_matched[pattern] = match_scope((pattern,), info.scope) is not None
            if info.op_def.tags.hides_casts and policy.dtype in HALVES:
                self.state.low_dtypes[policy.dtype] = None
            names = (info.op_name, info.op_def.tags.part_of)
            is_kept = any(self._is_matched.values()) or any(x in policy.rules for x in names)
            self._coverage.keeps_float32 |= is_kept or policy.dtype is float32

    def note_kept_modules(self, is_matched: dict[str, bool], has_overridden_autocast: bool) -> None:
        """Note what the patterns of ``--keep-float32`` did to torch's modules."""
        for pattern, has_matched in is_matched.items():
            self._is_matched[pattern] = has_matched or self._is_matched.get(pattern, False)
        self._coverage.keeps_float32 |= has_overridden_autocast

    def _is_tracking(self) -> bool:
        """False after the run, and inside a user's kernel, which is audited as a whole."""
        return not self._is_over and RUNNING.get() is self._outer_call

    def conclude(self, result: Any, has_returned: bool = True) -> Report:
        """Build the report. ``has_returned`` is False for a script, or if the function raised."""
        state, gradients = self.state, self._gradients
        state.gaps.update(dict.fromkeys(self._other_threads.gaps.values()))
        self._untraced(self._effects.finish)
        parts = state, self._coverage, self._escapes, gradients
        errors = self._untraced(check_conditions, *parts, result, has_returned)
        state.release()
        findings = tuple(sorted(state.findings, key=lambda each: each.serial))
        harmful = [each for each in findings if each.harmful]
        for each in harmful:
            add_source(each)
        # An input's cast, or a factor that a rule computes from saved values, does not scale.
        can_be_scaled = any(x.serial in gradients.scaled_calls and not x.arg for x in harmful[:1])
        return Report(
            findings=findings,
            gaps=tuple(state.gaps),
            result=result,
            errors=errors,
            dtype=state.dtype,
            ranges=tuple(state.range_log.ranges),
            policy=self._policy,
            unmatched=tuple(each for each, matched in self._is_matched.items() if not matched),
            scopes=tuple(self._scopes),
            is_low=bool(state.low_dtypes),
            arithmetic=self._arithmetic,
            gradient_error=gradients.worst_error,
            scales=gradients.scales if can_be_scaled else None,
            has_rectifiers=gradients.has_rectifiers,
            steps=len(gradients.is_skipped),
            skipped_steps=sum(gradients.is_skipped.values()),
            has_16_bit_weights=self._has_16_bit_weights,
        )
