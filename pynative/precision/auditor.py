"""The scope that tracks a run. It sees each call and each read, and builds the report."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ops.device import CPU
from ops.dtype import HALVES, float32
from ops.errors import DispatchValueError, a_or_an
from pynative.backend.ownership import Borrowed
from pynative.debug.torch_objects import as_ours, held_by_python, is_untracked_half
from pynative.mode import MODE, Layer, Mode, Policy, covering, current_mode
from pynative.plan.running import RUNNING
from pynative.precision import threads
from pynative.precision.escapes import EscapeTracker
from pynative.precision.gradients import GradientTracker
from pynative.precision.opening import is_opaque, leaves
from pynative.precision.report import Report
from pynative.precision.shadow_call import ShadowCall, narrowest
from pynative.precision.shadows import ShadowStorage
from pynative.precision.state import AuditState
from pynative.run_info import FrontendOpRunInfo, Location
from pynative.scopes import autocast
from pynative.scopes.base import Scope
from pynative.tensor import Tensor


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
        each.given.dtype in HALVES and getattr(each.value, "_master", None) is not None
        for each in info.operands
    )


class Auditor(Scope[None]):
    """Audits the calls inside it. ``location`` is the line that started the run."""

    def __init__(self, location: Location) -> None:
        self.state = AuditState(location)
        self._policy: Policy | None = None
        """The first autocast that any call ran under."""
        self._is_matched: dict[str, bool] = {}
        """For each ``keep_float32`` pattern, whether it has covered a call."""
        self._scopes: dict[str, None] = {}
        self._running_calls: dict[int, list[ShadowCall]] = {}
        """Each thread's running calls. Calls can nest, because the tape may copy an input."""
        self._has_seen_a_call = self._is_over = False
        self._outer_call = RUNNING.get()
        self._has_16_bit_weights = False
        self._gradients = GradientTracker(self.state)
        self._escapes = EscapeTracker(
            self.state, self._gradients, self._untraced, self._is_watching
        )
        self._lock = threading.RLock()  # For the threads that inherit this scope.

    def _open(self) -> Layer:
        follow = threads.following(self._watch)

        def apply(mode: Mode) -> None:
            follow(mode)
            mode.watchers += (self._escapes,)

        threads.start_watching(self.state)
        return Layer(self, apply, self._close)

    def _close(self) -> None:
        self._is_over = True
        threads.stop_watching(self.state)

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        """Run the audit's own ops unobserved, with no NumPy warnings and no casts to 16 bits."""
        mode = current_mode()
        no_narrowing = autocast(float32 if mode.policy else None)  # A policy lets writes round.
        token = MODE.set(mode.unobserved())
        try:
            with self._lock, no_narrowing, np.errstate(all="ignore"):
                yield
        finally:
            MODE.reset(token)

    def _watch(self, info: FrontendOpRunInfo) -> None:
        calls = self._running_calls.setdefault(threading.get_ident(), [])
        if self._is_over:
            return
        if RUNNING.get() is not self._outer_call:  # A user's kernel is audited as a whole.
            if calls and calls[-1].low_dtype is None:
                inputs = [each.spec.dtype for each in info.operands]
                calls[-1].low_dtype = narrowest(inputs + [each.dtype for each in info.outputs])
        elif info.stage == "predict":
            self._before(info)
            with self._untraced():
                self._escapes.before_call(info)
                # An unfinished earlier call has failed, unless it is a write whose input is copied.
                calls[:] = [*(x for x in calls[-1:] if x.op.writes), ShadowCall(info, self.state)]
        elif calls and calls[-1].info is info:
            with self._untraced():
                calls.pop().finish()
                self._gradients.follow(info)

    def _before(self, info: FrontendOpRunInfo) -> None:
        try:
            check_on_cpu("audit", info)
        except DispatchValueError:
            self.state.add_gap(info.location, f"{info.op_name} does not run on the CPU")
            raise
        self._has_seen_a_call = True
        self._has_16_bit_weights = self._has_16_bit_weights or has_16_bit_weights(info)
        self._scopes[info.scope] = None
        if policy := current_mode().policy:
            self._policy = self._policy or policy
            for pattern in policy.keep_float32:
                if not self._is_matched.get(pattern):
                    self._is_matched[pattern] = covering((pattern,), info.scope) is not None

    def _is_watching(self) -> bool:
        """False after the run, and inside a user's kernel, which is audited as a whole."""
        return not self._is_over and RUNNING.get() is self._outer_call

    def conclude(self, result: Any, has_returned: bool = True) -> Report:
        """Build the report. ``has_returned`` is False for a script, or if the function raised."""
        state, found = self.state, list(leaves(result))
        if any(map(is_untracked_half, found)):
            reason = "the result holds a 16-bit torch tensor that no wrapped function made"
            state.add_gap(state.location, reason)
        found = list(map(as_ours, found))
        tensors = [each for each in found if isinstance(each, Tensor) and each.device is CPU]
        with self._untraced():
            self._escapes.finish()
            for tensor in tensors:
                state.sync_external_writes(tensor, state.location)
                state.check_output(tensor)
            checked = {*state.check_writes(), *map(state.storages.find, tensors)}
            if not tensors:  # Then the tensors that no op has used count as the result.
                for cause in state.unused.values():
                    state.mark_harmful(cause)
            if has_returned:
                self._check_surviving_tensors(checked)
        for leaf in filter(is_opaque, found):
            reason = f"the result holds {a_or_an(type(leaf).__name__)}, which cannot be opened"
            state.add_gap(state.location, reason)
        self._escapes.check_numpy_results(found, state.location, is_result=True)
        if not self._has_seen_a_call and not state.gaps:
            reason = "no op of pynative was called, so nothing was followed"
            hint = ". Torch's are seen inside pn.torch.wrap, or with --torch"
            state.add_gap(state.location, reason + (hint if "torch" in sys.modules else ""))
        state.release()
        return Report(
            findings=tuple(sorted(state.findings, key=lambda each: each.serial)),
            gaps=tuple(state.gaps),
            result=result,
            dtype=state.dtype,
            ranges=tuple(state.ranges),
            policy=self._policy,
            unmatched=tuple(each for each, matched in self._is_matched.items() if not matched),
            scopes=tuple(self._scopes),
            is_low=bool(state.low_dtypes),
            gradient_error=self._gradients.worst_error,
            scales=self._gradients.scales,
            has_16_bit_weights=self._has_16_bit_weights,
        )

    def _check_surviving_tensors(self, checked: set[ShadowStorage | None]) -> None:
        """Add a gap for each wrong tensor that is still alive, as on an object or in a global."""
        state = self.state
        wrong = [each for each in state.storages if each not in checked and state.is_wrong(each)]
        if wrong:
            gc.collect()
        owners = {each: each.owner() for each in wrong}
        held = held_by_python([each for each in owners.values() if isinstance(each, Borrowed)])
        reason = "a wrong tensor that was made here outlives the function, outside its result"
        for storage, owner in owners.items():
            is_kept = id(owner) in held if isinstance(owner, Borrowed) else owner is not None
            if is_kept and storage.created_at is not None:
                state.add_gap(storage.created_at, reason)
