"""The scope that follows a run: it sees each call and each read, and concludes at the end."""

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
from pynative.debug.torch_objects import as_ours, held_by_python, is_unseen
from pynative.mode import MODE, Layer, Mode, Policy, covering, current_mode
from pynative.plan.running import RUNNING
from pynative.precision import threads
from pynative.precision.escapes import Outside
from pynative.precision.gradients import Gradients
from pynative.precision.opening import is_opaque, leaves
from pynative.precision.report import Report
from pynative.precision.shadow_call import Step, narrowest
from pynative.precision.shadows import Memory
from pynative.precision.state import Ledger
from pynative.run_info import FrontendOpRunInfo, Location
from pynative.scopes import autocast
from pynative.scopes.base import Scope
from pynative.tensor import Tensor


def check_on_cpu(tool: str, info: FrontendOpRunInfo) -> None:
    """Refuse a call whose values cannot be followed."""
    for device in (info.device, *(each.given.device for each in info.operands)):
        if device is not CPU:
            raise DispatchValueError(
                f"{tool}: it follows values on the CPU, but {info.op_name} at {info.location} "
                f"works on {device}."
            )


def has_16_bit_weights(info: FrontendOpRunInfo) -> bool:
    """Whether a Parameter that a call takes is stored in 16 bits."""
    return any(
        each.given.dtype in HALVES and getattr(each.value, "_master", None) is not None
        for each in info.operands
    )


class Auditor(Scope[None]):
    """The scope that audits the calls inside it. ``location`` is that of the run as a whole."""

    def __init__(self, location: Location) -> None:
        self.ledger = Ledger(location)
        self._policy: Policy | None = None
        """The first autocast that any call ran under."""
        self._is_matched: dict[str, bool] = {}
        """For each ``keep_float32`` pattern, whether it has covered a call."""
        self._scopes: dict[str, None] = {}
        self._steps: dict[int, list[Step]] = {}
        """By thread, the call that is running. A tape may make a copy inside it."""
        self._has_seen_a_call = self._is_over = False
        self._outer_call = RUNNING.get()
        self._has_16_bit_weights = False
        self._gradients = Gradients(self.ledger)
        self._outside = Outside(self.ledger, self._gradients, self._aside, self._is_watching)
        self._lock = threading.RLock()  # For the threads that inherit this scope.

    def _open(self) -> Layer:
        follow = threads.following(self._watch)

        def apply(mode: Mode) -> None:
            follow(mode)
            mode.watchers += (self._outside,)

        threads.start_watching(self.ledger)
        return Layer(self, apply, self._close)

    def _close(self) -> None:
        self._is_over = True
        threads.stop_watching(self.ledger)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """For our own work: unobserved, quiet, and with nothing cast to 16 bits."""
        mode = current_mode()
        wide = autocast(float32 if mode.policy else None)  # Under autocast, a write may round.
        token = MODE.set(mode.unobserved())
        try:
            with self._lock, wide, np.errstate(all="ignore"):
                yield
        finally:
            MODE.reset(token)

    def _watch(self, info: FrontendOpRunInfo) -> None:
        steps = self._steps.setdefault(threading.get_ident(), [])
        if self._is_over:
            return
        if RUNNING.get() is not self._outer_call:  # A user's kernel is audited as a whole.
            if steps and steps[-1].low is None:
                inputs = [each.spec.dtype for each in info.operands]
                steps[-1].low = narrowest(inputs + [each.dtype for each in info.outputs])
        elif info.stage == "predict":
            self._before(info)
            with self._aside():
                self._outside.before_call(info)
                # An earlier one that writes nothing can only have failed.
                steps[:] = [*(x for x in steps[-1:] if x.op.writes), Step(info, self.ledger)]
        elif steps and steps[-1].info is info:
            with self._aside():
                steps.pop().finish()
                self._gradients.follow(info)

    def _before(self, info: FrontendOpRunInfo) -> None:
        try:
            check_on_cpu("audit", info)
        except DispatchValueError:
            self.ledger.add_gap(info.location, f"{info.op_name} does not run on the CPU")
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
        """Not once the run is over, nor inside a user's kernel, which is audited as a whole."""
        return not self._is_over and RUNNING.get() is self._outer_call

    def conclude(self, result: Any, has_returned: bool = True) -> Report:
        """The report on a run that has ended. A script has not returned, nor has what raised."""
        ledger, found = self.ledger, list(leaves(result))
        if any(map(is_unseen, found)):
            reason = "the result holds a 16-bit torch tensor that no wrapped function made"
            ledger.add_gap(ledger.location, reason)
        found = list(map(as_ours, found))
        tensors = [each for each in found if isinstance(each, Tensor) and each.device is CPU]
        with self._aside():
            self._outside.finish()
            for tensor in tensors:
                ledger.take_in_outside_writes(tensor, ledger.location)
                ledger.judge(tensor)
            judged = {*ledger.judge_writes(), *map(ledger.memories.find, tensors)}
            if not tensors:  # Then whatever no op has used stands for the result.
                for blame in ledger.unused.values():
                    ledger.condemn(blame)
            if has_returned:
                self._look_for_survivors(judged)
        for leaf in filter(is_opaque, found):
            reason = f"the result holds {a_or_an(type(leaf).__name__)}, which cannot be opened"
            ledger.add_gap(ledger.location, reason)
        self._outside.look_for_numpys_results(found, ledger.location, is_result=True)
        if not self._has_seen_a_call and not ledger.gaps:
            reason = "no op of pynative was called, so nothing was followed"
            hint = ". Torch's are seen inside pn.torch.wrap, or with --torch"
            ledger.add_gap(ledger.location, reason + (hint if "torch" in sys.modules else ""))
        ledger.release()
        return Report(
            findings=tuple(sorted(ledger.findings, key=lambda each: each.serial)),
            gaps=tuple(ledger.gaps),
            result=result,
            dtype=ledger.dtype,
            ranges=tuple(ledger.ranges),
            policy=self._policy,
            unmatched=tuple(each for each, matched in self._is_matched.items() if not matched),
            scopes=tuple(self._scopes),
            is_low=bool(ledger.lows),
            gradient_error=self._gradients.worst_error,
            scales=self._gradients.scales,
            has_16_bit_weights=self._has_16_bit_weights,
        )

    def _look_for_survivors(self, judged: set[Memory | None]) -> None:
        """A wrong tensor that is kept, as on an object or in a global, may be a result too."""
        ledger = self.ledger
        wrong = [each for each in ledger.memories if each not in judged and ledger.is_wrong(each)]
        if wrong:
            gc.collect()
        owners = {each: each.owner() for each in wrong}
        held = held_by_python([each for each in owners.values() if isinstance(each, Borrowed)])
        reason = "a wrong tensor that was made here outlives the function, outside its result"
        for memory, owner in owners.items():
            is_kept = id(owner) in held if isinstance(owner, Borrowed) else owner is not None
            if is_kept and memory.made_at is not None:
                ledger.add_gap(memory.made_at, reason)
