"""All that an audit has learnt so far, and deciding which of its findings are harmful."""

from collections import Counter
from collections.abc import Iterable

import attrs
import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, NARROW, Number, float16
from pynative.backend.ownership import has_moved
from pynative.precision.faults import Fault, Inaccuracy, findings_of
from pynative.precision.findings import TOLERANCE, Finding, Gap, Kind, Range
from pynative.precision.measures import (
    far_from,
    is_exact,
    norm,
    relative_error,
    same,
    typical_size,
    values_of,
)
from pynative.precision.shadows import Memories, Memory, put
from pynative.run_info import Location
from pynative.tensor import Tensor

_FLOAT32_NOISE = 2.0**-20


@attrs.frozen
class Blame:
    """Why some values are wrong: faults, or else lost digits. It is false if they are right."""

    faults: list[Fault] = attrs.Factory(list)
    inaccuracy: Inaccuracy | None = None
    is_unexplained: bool = False

    def __bool__(self) -> bool:
        return bool(self.faults or self.inaccuracy or self.is_unexplained)


def likeliest_cause(
    error: float, errors: dict[Fault, float], inaccuracy: Inaccuracy | None
) -> Blame:
    """Where no fault explains an error alone: the one that does most, or else the rounding."""
    worst = max(errors, key=errors.__getitem__, default=None)
    if worst is not None and (inaccuracy is None or errors[worst] > error / 2):
        return Blame([worst])
    return Blame(inaccuracy=inaccuracy, is_unexplained=inaccuracy is None)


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
        """The line of the run as a whole."""
        self.memories = Memories()
        self.findings: dict[Finding, None] = {}
        self.gaps: dict[Gap, None] = {}
        self.ranges: list[Range] = []
        self.lows: dict[Number, None] = {}
        """The narrow dtypes that calls have rounded to."""
        self.lingering: set[Fault] = set()
        """The faults that left a trace, however small, where they were last seen."""
        self.unused: dict[Memory | None, Blame] = {}
        """By its memory, what is wrong with each tensor that no op has used yet."""
        self.weights: dict[object, tuple[object, list[Finding]]] = {}
        """For each cast of a Parameter: which version of it was looked at, and what was found."""
        self.repeats_passed: Counter[object] = Counter()
        """For a user's op on one line, how many repeats gave the same answer. -1 if one did not."""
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
        self, actual: Array, true: Array, faulty: dict[Fault, Array], inaccuracy: Inaccuracy | None
    ) -> Blame:
        """Why ``actual`` is wrong, given its values in each fault's run."""
        tolerance = self.tolerance
        error = relative_error(actual, true)
        far = far_from(actual, true, tolerance) if faulty else np.False_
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
        return likeliest_cause(error, errors, inaccuracy)

    def blame_in(self, tensor: Tensor, is_result: bool = False) -> Blame:
        """Why a tensor is wrong."""
        memory = self.memories.find(tensor)
        if memory is None or memory.wide is None:
            return Blame()
        true = values_of(memory.in_run(tensor))
        faulty = {each: values_of(memory.in_run(tensor, [each])) for each in memory.faulty}
        if is_result:
            self._note_lingering(faulty, true)
        return self.blame(values_of(tensor), true, faulty, memory.inaccuracy)

    def is_wrong(self, memory: Memory) -> bool:
        """Whether a whole block of memory is wrong."""
        owner = memory.owner()  # It must stay alive while it is read.
        if owner is None or memory.wide is None or has_moved(owner):
            return False
        return bool(self.blame(memory.real(), memory.wide, memory.faulty, memory.inaccuracy))

    def judge(self, tensor: Tensor) -> None:
        """Count a tensor as a result."""
        self.condemn(self.blame_in(tensor, is_result=True))

    def condemn(self, blame: Blame) -> None:
        """Mark findings as harmful."""
        if blame.is_unexplained:
            reason = "a value differs from float32's, and no op was seen to cause it"
            self.add_gap(self.location, reason)
        self.lingering.update(blame.faults)
        proven = [finding for fault in blame.faults for finding in fault.findings]
        # Faults that shared a run are presumed harmful, but never ahead of one that is proven so.
        first = min((each.serial for each in proven), default=-1)
        shared = list(findings_of((each for each in blame.faults if each.parts), self._condemned))
        presumed = [x for x in shared if x.serial > first and x.kind is not Kind.UNDERFLOW]
        lost = []
        if blame.inaccuracy is not None:
            lost = [blame.inaccuracy.finding]
            lost[0].magnified_by = lost[0].magnified_by or blame.inaccuracy.magnified_by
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
            memory.wide, memory.faulty, memory.seen, memory.inaccuracy = None, {}, None, None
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
        """Count each written memory that outlives the function as a result, and give them all."""
        for memory, before in self._written.items():
            if has_moved(before.tensor._data):
                self.add_gap(self.location, "a tensor that was written has since been resized")
            else:
                self.condemn(self._blame_for_write(memory, before))
        return self._written

    def _blame_for_write(self, memory: Memory, before: _Written) -> Blame:
        """First by the new values, and then by the change that the writes should have made."""
        real, wide = memory.real(), memory.mirror()
        changed = ~(same(real, before.real) & same(wide, before.wide))
        if memory.seen is not None:
            changed &= same(real, memory.seen)  # The rest was written with no op.
        if not is_exact(wide):  # As in a result, what is nothing beside the rest does not count.
            least = _FLOAT32_NOISE * typical_size(wide)
            changed &= ~(np.maximum(np.abs(real), np.abs(wide)) < least)
        actual, true = real[changed], wide[changed]
        faulty = {fault: mirror[changed] for fault, mirror in memory.faulty.items()}
        self._note_lingering(faulty, true)
        blame = self.blame(actual, true, faulty, memory.inaccuracy)
        if blame or true.dtype.kind not in "fc":
            return blame

        was, truly_was = before.real[changed], before.wide[changed]
        is_finite = np.isfinite(true - truly_was)
        true_change = np.where(is_finite, true - truly_was, 0)
        if norm(true_change) <= _FLOAT32_NOISE * norm(true[is_finite]):
            return blame
        changes = {fault: np.where(is_finite, x - truly_was, 0) for fault, x in faulty.items()}
        change = np.where(is_finite, actual - was, 0)
        return self.blame(change, true_change, changes, memory.inaccuracy)

    def _note_lingering(self, faulty: dict[Fault, Array], true: Array) -> None:
        self.lingering.update(fault for fault, x in faulty.items() if not same(x, true).all())

    def unabsorbed_overflows(self) -> list[Finding]:
        """The overflows without which the result would not be exactly the same."""
        return [each for each in findings_of(self.lingering, set()) if each.kind is Kind.OVERFLOW]

    def release(self) -> None:
        """Free the other runs' values."""
        self.memories.clear()
        self.weights.clear()
        self.unused.clear()
        self._written.clear()
