"""All that an audit has learnt so far, and deciding which of its findings are harmful."""

from collections import Counter
from collections.abc import Iterable

import attrs
import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, NARROW, Number, float16
from pynative.backend.ownership import has_moved
from pynative.debug.audit.faults import Fault, Loss, findings_of
from pynative.debug.audit.findings import TOLERANCE, Finding, Gap, Kind, Range
from pynative.debug.audit.measures import (
    far_from,
    is_exact,
    norm,
    relative_error,
    same,
    typical_size,
    values_of,
)
from pynative.debug.audit.memory import Memories, Memory, put
from pynative.run_info import Location
from pynative.tensor import Tensor

_FLOAT32_NOISE = 2.0**-20


@attrs.frozen
class Blame:
    """Why some values are wrong: faults, or else lost digits. It is false if they are right."""

    faults: list[Fault] = attrs.Factory(list)
    loss: Loss | None = None
    is_unexplained: bool = False

    def __bool__(self) -> bool:
        return bool(self.faults or self.loss or self.is_unexplained)


@attrs.frozen
class _Written:
    """Memory that outlives the function, as it was before the first write."""

    tensor: Tensor
    """It keeps the memory alive."""
    real: Array
    wide: Array


class Ledger:
    """The findings, gaps and ranges, and the other runs' values."""

    def __init__(self, location: Location) -> None:
        self.location = location
        """That of the run as a whole."""
        self.memories = Memories()
        self.findings: dict[Finding, None] = {}
        self.gaps: dict[Gap, None] = {}
        self.ranges: list[Range] = []
        self.lows: dict[Number, None] = {}
        self.lingering: set[Fault] = set()
        """The faults that left a trace, however small, where they were last seen."""
        self.unused: dict[Memory | None, Blame] = {}
        """By its memory, what is wrong with each tensor that no op has used yet."""
        self.weights: dict[object, tuple[object, list[Finding]]] = {}
        """For each cast of a Parameter: which version of it was looked at, and what was found."""
        self.repeats_passed: Counter[object] = Counter()
        """For a user's op on one line, how often it has given the same answer again. Else -1."""
        self._written: dict[Memory, _Written] = {}
        self._reasons: set[str] = set()
        self._condemned: set[Fault] = set()

    @property
    def dtype(self) -> Number:
        """The narrow dtype of the run. Of several, the one with the least range."""
        return min(self.lows, key=lambda each: FLOATS[each].max, default=float16)

    @property
    def tolerance(self) -> float:
        """The relative error that rounding may cause."""
        return max(TOLERANCE[each] for each in self.lows or [float16])

    def add_gap(self, location: Location, reason: str, once: bool = False) -> None:
        """Note that a value was lost from sight. With ``once``, a reason is noted at one place."""
        if not (once and reason in self._reasons):
            self._reasons.add(reason)
            self.gaps[Gap(location, reason)] = None

    def take_in_outside_writes(self, tensor: Tensor, location: Location) -> None:
        """Before a tensor is used, give every run what NumPy has written into it."""
        memory = self.memories.find(tensor)
        if memory and memory.take_in_outside_writes(tensor) and tensor.dtype in NARROW:
            self.add_gap(location, f"a {tensor.dtype} tensor had been written through NumPy")

    def blame(
        self, came: Array, true: Array, faulty: dict[Fault, Array], loss: Loss | None
    ) -> Blame:
        """Why ``came`` is wrong, given its values in each fault's run."""
        tolerance = self.tolerance
        error = relative_error(came, true)
        far = far_from(came, true, tolerance) if faulty else np.False_
        if error <= tolerance and not far.any():
            return Blame()
        errors = {fault: relative_error(values, true) for fault, values in faulty.items()}
        proven = [
            fault
            for fault, values in faulty.items()
            if min(error, errors[fault]) > tolerance
            or (far & far_from(values, true, tolerance)).any()
        ]
        if proven or error <= tolerance:
            return Blame(proven)
        # No fault does it alone, so the one that does most is blamed, or else the rounding.
        worst = max(errors, key=errors.__getitem__, default=None)
        if worst is not None and (loss is None or errors[worst] > error / 2):
            return Blame([worst])
        return Blame(loss=loss, is_unexplained=loss is None)

    def blame_in(self, tensor: Tensor, is_result: bool = False) -> Blame:
        """Why a tensor is wrong."""
        memory = self.memories.find(tensor)
        if memory is None or memory.wide is None:
            return Blame()
        true = values_of(memory.in_run(tensor))
        faulty = {each: values_of(memory.in_run(tensor, [each])) for each in memory.faulty}
        if is_result:
            self.lingering.update(f for f, x in faulty.items() if not same(x, true).all())
        return self.blame(values_of(tensor), true, faulty, memory.loss)

    def is_wrong(self, memory: Memory) -> bool:
        """Whether a whole block of memory is wrong."""
        owner = memory.owner()  # It must stay alive while it is read.
        if owner is None or memory.wide is None or has_moved(owner):
            return False
        return bool(self.blame(memory.real(), memory.wide, memory.faulty, memory.loss))

    def judge(self, tensor: Tensor) -> None:
        """Count a tensor as a result."""
        self.condemn(self.blame_in(tensor, is_result=True))

    def condemn(self, blame: Blame) -> None:
        """Mark findings as harmful."""
        if blame.is_unexplained:
            self.add_gap(
                self.location, "a value differs from float32's, and no op was seen to cause it"
            )
        self.lingering.update(blame.faults)
        proven = [finding for fault in blame.faults for finding in fault.findings]
        # Faults that shared a run are presumed harmful, but never ahead of one that is proven so.
        first = min((each.serial for each in proven), default=-1)
        shared = list(findings_of((each for each in blame.faults if each.parts), self._condemned))
        presumed = [x for x in shared if x.serial > first and x.kind is not Kind.UNDERFLOW]
        lost = []
        if blame.loss is not None:
            lost = [blame.loss.finding]
            lost[0].magnified_by = lost[0].magnified_by or blame.loss.magnified_by
        for finding in [*proven, *presumed, *lost] or shared:
            finding.harmful = True
            self.findings[finding] = None

    def accept(self, tensor: Tensor) -> None:
        """Have every run go on from a tensor's real values, which have been judged."""
        memory = self.memories.find(tensor)
        if memory is None or memory.wide is None:
            return
        self.unused.pop(memory, None)
        self._written.pop(memory, None)
        if memory.is_all(tensor):
            memory.wide, memory.faulty, memory.seen, memory.loss = None, {}, None, None
            return
        for mirror in (memory.wide, *memory.faulty.values()):
            put(memory.view(mirror, tensor), values_of(tensor))

    def before_write(self, tensor: Tensor) -> None:
        """Mirror a write's target. A Parameter, or memory from outside, is then a result."""
        memory = self.memories.of(tensor)
        wide = memory.mirror()
        outlives = memory.made_at is None or tensor._master is not None
        if outlives and memory not in self._written:
            self._written[memory] = _Written(tensor, memory.real(), wide.copy())

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Count a tensor as written, from the values of another that lies as it does."""
        was, now = self.memories.of(old), self.memories.of(new)
        if was.is_all(old) and now.is_all(new) and old._data.strides == new._data.strides:
            before = self._written.pop(was, None) or _Written(old, was.real(), was.mirror().copy())
            self._written[now] = attrs.evolve(before, tensor=new)

    def judge_writes(self) -> Iterable[Memory]:
        """Judge each by the change that it should have made, and give their memories."""
        for memory, before in self._written.items():
            if has_moved(before.tensor._data):
                self.add_gap(self.location, "a tensor that was written has since been resized")
                continue
            real, wide = memory.real(), memory.mirror()
            changed = ~(same(real, before.real) & same(wide, before.wide))
            if memory.seen is not None:
                changed &= same(real, memory.seen)  # The rest was written with no op.
            if not is_exact(
                wide
            ):  # As in a result, what is nothing beside the rest does not count.
                least = _FLOAT32_NOISE * typical_size(wide)
                changed &= ~(np.maximum(np.abs(real), np.abs(wide)) < least)
            came, true = real[changed], wide[changed]
            faulty = {fault: mirror[changed] for fault, mirror in memory.faulty.items()}
            self.lingering.update(f for f, x in faulty.items() if not same(x, true).all())
            blame = self.blame(came, true, faulty, memory.loss)
            was, truly_was = before.real[changed], before.wide[changed]
            if not blame and true.dtype.kind in "fc":
                is_finite = np.isfinite(true - truly_was)
                change = np.where(is_finite, true - truly_was, 0)
                if norm(change) > _FLOAT32_NOISE * norm(true[is_finite]):
                    faulty = {f: np.where(is_finite, x - truly_was, 0) for f, x in faulty.items()}
                    blame = self.blame(
                        np.where(is_finite, came - was, 0), change, faulty, memory.loss
                    )
            self.condemn(blame)
        return self._written

    def unabsorbed_overflows(self) -> list[Finding]:
        """The overflows without which the result would not be exactly the same."""
        return [each for each in findings_of(self.lingering, set()) if each.kind is Kind.OVERFLOW]

    def release(self) -> None:
        """Free the other runs' values."""
        self.memories.clear()
        self.weights.clear()
        self.unused.clear()
        self._written.clear()
