"""The state of a running audit, and the rules that decide which findings are harmful."""

import copy
import math
import sys
from collections import Counter
from typing import Any

import attrs
import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, NARROW, Number, float16, float32
from pynative.call_site import users_frame
from pynative.precision.audited import AuditedStorage
from pynative.precision.criteria import Criteria
from pynative.precision.describing import effect_on
from pynative.precision.faults import Fault, findings_of
from pynative.precision.findings import Condition, Effect, Finding, Gap, Kind
from pynative.precision.measures import are_whole, has_nan, is_exact, norm, same, values_of
from pynative.precision.ranges import Extent, RangeLog
from pynative.precision.read_numbers import ReadNumbers
from pynative.precision.rounding import Inaccuracy
from pynative.precision.shadow import ShadowTable
from pynative.run_info import Location, Operand
from pynative.storage import Storage, storage_of
from pynative.tensor import Tensor


@attrs.frozen
class ErrorCause:
    """Why some values are wrong: faults, or else lost digits. False if the values are right."""

    faults: list[Fault] = attrs.Factory(list)
    inaccuracy: Inaccuracy | None = None
    is_unexplained: bool = False
    other: Finding | Gap | None = None
    """A NaN that the reference run has too, or else what the moved run has shown."""
    effect: Effect | None = None

    def __bool__(self) -> bool:
        return bool(self.faults or self.inaccuracy or self.is_unexplained or self.other)


def likeliest_cause(
    error: float, errors: dict[Fault, float], inaccuracy: Inaccuracy | None
) -> ErrorCause:
    """When no single fault explains an error, pick the fault that adds most, or else rounding."""
    worst = max(errors, key=errors.__getitem__, default=None)
    if worst is not None and (inaccuracy is None or errors[worst] > error / 2):
        return ErrorCause([worst])
    return ErrorCause(inaccuracy=inaccuracy, is_unexplained=inaccuracy is None)


@attrs.frozen
class Runs:
    """Some elements of one storage, in each run."""

    storage: AuditedStorage
    actual: Array
    reference: Array
    faulty: dict[Fault, Array] = attrs.Factory(dict)
    moved: Array | None = None

    def snapshot(self) -> "Runs":
        """Return a copy that later writes to the storage do not change."""
        faulty = {fault: each.copy() for fault, each in self.faulty.items()}
        moved = None if self.moved is None else self.moved.copy()
        actual, reference = self.actual.copy(), self.reference.copy()
        return Runs(copy.copy(self.storage), actual, reference, faulty, moved)


@attrs.frozen
class Written:
    """The values, before the first write, of a storage that outlives the function."""

    tensor: Tensor
    """Keeps the storage alive."""
    real: Array
    reference: Array


class AuditState:
    """The findings, gaps and ranges so far, and the shadow values."""

    def __init__(self, location: Location, criteria: Criteria) -> None:
        self.criteria = criteria
        self.location = location
        """The line that started the run."""
        self.storages = ShadowTable(AuditedStorage, float32)
        self.findings: dict[Finding, None] = {}
        self.gaps: dict[Gap, None] = {}
        self.errors: dict[str, float] = {}
        """The largest error of each value that has been checked as a result, by its description."""
        self.range_log = RangeLog(criteria)
        self.low_dtypes: dict[Number, None] = {}
        """The narrow dtypes that calls on real values have rounded to."""
        self.has_stored_infinities = self.has_backward_pass = False
        self.maybe_exact: set[Finding] = set()
        """The moved buffers that hold only whole numbers."""
        self.numbers = ReadNumbers()
        self.random = np.random.default_rng(0)
        self.unabsorbed: set[Fault] = set()
        """The faults that still changed a value, however slightly, when they were last seen."""
        self.unused: dict[AuditedStorage | None, ErrorCause] = {}
        """For each wrong tensor that no op has used yet, the cause, by the tensor's storage."""
        self.unless_skipped: list[ErrorCause] = []
        """The causes of non-finite gradients, which are harmless if a scaler discards them."""
        self.weights: dict[object, tuple[object, list[Finding], Extent]] = {}
        """For each cast of a Parameter, the version that was checked, its findings and extent."""
        self.repeats_passed: Counter[object] = Counter()
        """For a user's op on one line, how many repeats agreed, or -1 if a repeat differed."""
        self.written: dict[AuditedStorage, Written] = {}
        self.in_flight: dict[Storage, list[Any]] = {}
        """The memory that collectives may still be writing. See ``effects.py``."""
        self._marked_faults: set[Fault] = set()
        self._blamed_lines: dict[object, Finding] = {}
        self._first_harmful = math.inf

    @property
    def dtype(self) -> Number:
        """The narrow dtype of the run. If there are several, the one with the smallest range."""
        return min(self.low_dtypes, key=lambda each: FLOATS[each].max, default=float16)

    def tolerance_of(self, storage: AuditedStorage) -> float:
        """Return the relative error that rounding may cause in a storage's floats."""
        if self.criteria.rtol is not None:
            return self.criteria.rtol
        return storage.tolerance or self.criteria.tolerances[float16]

    def gradient_allowance(self, storage: AuditedStorage) -> float:
        """Return the relative error that rounding may cause in a gradient or a weight's update."""
        allowance = self.criteria.gradient_rounding if self.criteria.rtol is None else 0
        return max(self.tolerance_of(storage), allowance)

    def add_gap(
        self, location: Location, reason: str, condition: Condition = Condition.FOLLOWED
    ) -> None:
        """Note something that could not be checked."""
        self.gaps[Gap(location, reason, condition)] = None

    def sync_external_writes(self, tensor: Tensor, location: Location) -> None:
        """Before a tensor is used, copy what other code has written into it to every shadow."""
        storage = self.storages.find(tensor)
        if storage and storage.sync_external_writes(tensor) and tensor.dtype in NARROW:
            writer = "through NumPy or by a C extension"
            self.add_gap(location, f"a {tensor.dtype} tensor had been written {writer}")

    def reference_of(self, operand: Operand) -> Array:
        """Return the reference run's values of a tensor or a number that a call takes."""
        value = operand.value
        if isinstance(value, Tensor):
            return self.storages.reference_values(value)
        return np.asarray(value)

    def runs_of(self, tensor: Tensor, actual: Array | None = None) -> Runs:
        """Return a tensor's values in each run. ``actual`` stands for overwritten real values."""
        storage = self.storages.of(tensor)
        actual = values_of(tensor) if actual is None else actual
        if storage.reference is None:
            return Runs(storage, actual, actual)
        faulty = {each: values_of(storage.in_run(tensor, [each])) for each in storage.variants}
        moved = None if storage.moved is None else values_of(storage.view(storage.moved, tensor))
        return Runs(storage, actual, values_of(storage.in_run(tensor)), faulty, moved)

    def find_cause(self, runs: Runs, result: str, tolerance: float | None = None) -> ErrorCause:
        """Find why some values are wrong, if they are. ``result`` says what the values are."""
        storage, actual, reference = runs.storage, runs.actual, runs.reference
        if tolerance is None:
            tolerance = 0 if is_exact(reference) else self.tolerance_of(storage)
        runs = self._with_stored_masks(runs)
        error = self.error_of(runs)
        cause = self._cause_of_error(runs, error, tolerance)
        if not cause and runs.moved is not None:
            change = self.criteria.relative_error(runs.reference, runs.moved)
            if change > tolerance and (source := self.verdict_of_moved_run(runs, result)):
                return ErrorCause(
                    other=source, effect=effect_on(result, change, actual, runs.moved)
                )
        is_from_nan = storage.nan_origin is not None if is_exact(actual) else has_nan(actual)
        if not cause and not storage.may_be_skipped and is_from_nan:
            reason = f"{result} holds a NaN that no op was seen to make"
            unexplained = Gap(self.location, reason, Condition.NO_NAN)
            cause, error = ErrorCause(other=storage.nan_origin or unexplained), math.inf
        if not cause:
            return cause
        effect = effect_on(result, error, actual, runs.reference, storage.decision)
        return attrs.evolve(cause, effect=effect)

    def error_of(self, runs: Runs) -> float:
        """Return the relative error of the real run."""
        if runs.actual is runs.reference:
            return 0.0
        return self.criteria.relative_error(runs.actual, self._with_stored_masks(runs).reference)

    def measured_error(self, runs: Runs) -> float:
        """Return the error that a report gives for a result.

        A gradient that should be 0, like a bias's before a batch norm, has no error relative to
        itself. It gets the error by which it was judged, among the other gradients.
        """
        error, storage = self.error_of(runs), runs.storage
        if storage.is_checked_gradient and self.criteria.gradient_noise_ratio < error < math.inf:
            return storage.gradient_error
        return max(error, storage.gradient_error)

    def _with_stored_masks(self, runs: Runs) -> Runs:
        """A stored -inf that still acts as a mask is right, although its stand-in is finite."""
        if not self.has_stored_infinities or runs.reference.dtype.kind != "f":
            return runs
        is_mask = np.isneginf(runs.actual) & (runs.reference <= -self.criteria.mask_size)
        if not is_mask.any():
            return runs
        faulty = {fault: np.where(is_mask, -np.inf, x) for fault, x in runs.faulty.items()}
        reference = np.where(is_mask, -np.inf, runs.reference)
        moved = None if runs.moved is None else np.where(is_mask, -np.inf, runs.moved)
        return Runs(runs.storage, runs.actual, reference, faulty, moved)

    def _cause_of_error(self, runs: Runs, error: float, tolerance: float) -> ErrorCause:
        criteria, reference = self.criteria, runs.reference
        far = criteria.far_from(runs.actual, reference, tolerance) if runs.faulty else np.False_
        if error <= tolerance and not far.any():
            return ErrorCause()
        errors = {fault: criteria.relative_error(x, reference) for fault, x in runs.faulty.items()}
        proven = [
            fault
            for fault, values in runs.faulty.items()
            if min(error, errors[fault]) > tolerance
            or (far & criteria.far_from(values, reference, tolerance)).any()
        ]
        if proven or error <= tolerance:
            return ErrorCause(proven)
        return likeliest_cause(error, errors, runs.storage.inaccuracy)

    def verdict_of_moved_run(self, runs: Runs, result: str) -> Finding | Gap | None:
        """Return what to report for a result that the moved run changes, if anything.

        The moved values are a guess. So a changed int or bool shows only a close call, a buffer of
        whole numbers may have been exact, and a new NaN may come from a move the wrong way.
        """
        source, reference = runs.storage.moved_by, runs.reference
        assert runs.moved is not None
        if not isinstance(source, Finding):
            return source
        if not is_exact(reference):
            if (np.abs(runs.moved - reference) <= FLOATS[source.dtype].smallest).all():
                return None  # A stored 0 is still as good as 0.
            is_rescued = (np.isfinite(runs.moved) & ~np.isfinite(reference)).any()
            has_left_a_domain = (np.isnan(runs.moved) & ~np.isnan(reference)).any()
            if is_rescued or not (has_left_a_domain or source in self.maybe_exact):
                return source
        reason = f"{result} may depend on how {source.operand} was rounded to {source.dtype}"
        return Gap(source.location, reason, Condition.STORED_STATE)

    def is_compensation(self, runs: Runs) -> bool:
        """Whether state holds only another tensor's rounding error, as in Kahan summation."""
        inaccuracy, actual = runs.storage.inaccuracy, runs.actual
        if inaccuracy is None or runs.faulty or is_exact(actual) or not actual.size:
            return False
        rounded = inaccuracy.lines[0].finding
        is_within_an_ulp = np.abs(actual).max() <= FLOATS[rounded.dtype].eps * rounded.magnitude
        is_noise = norm(runs.reference) <= self.criteria.compensation_share * norm(actual)
        return bool(is_within_an_ulp and is_noise)

    def is_wrong(self, storage: AuditedStorage) -> bool:
        """Whether a storage, taken as a whole, differs from the reference run's."""
        owner = storage.owner()  # This reference keeps the memory alive while it is read.
        if owner is None or storage.reference is None or storage_of(owner).has_moved:
            return False
        runs = Runs(storage, storage.read_real(), storage.reference, storage.variants)
        runs = self._with_stored_masks(runs)
        cause = self._cause_of_error(runs, self.error_of(runs), self.tolerance_of(storage))
        return bool(cause) and not self.is_compensation(runs)

    def check_output(self, tensor: Tensor, result: str) -> Runs:
        """Treat a tensor as a result: if it is wrong, the cause is harmful."""
        return self.check_runs(self.runs_of(tensor), result)

    def check_runs(self, runs: Runs, result: str) -> Runs:
        """Like ``check_output``, for values that have been read."""
        if runs.storage.reference is not None:
            self.note_error(result, self.measured_error(runs))
        if runs.storage.is_checked_gradient:  # Its own rule has judged the error.
            return runs
        self.note_unabsorbed(runs)
        self.mark_harmful(self.find_cause(runs, result))
        return runs

    def check_read(self, tensor: Tensor, location: Location, is_address: bool = False) -> None:
        """Check values that leave the ops as a result. A whole number among them must be exact."""
        result = f"a value that is read at {location}"
        runs = self.check_output(tensor, result)
        actual, reference, inaccuracy = runs.actual, runs.reference, runs.storage.inaccuracy
        reader = users_frame(sys._getframe())
        # What Python does next with an address, such as a test of its alignment, uses no value.
        if not is_address and (doubt := self.numbers.note(reader, actual, reference)):
            reason = f"Python reads floats here, whose rounding errors may change {doubt}"
            self.add_gap(location, reason, Condition.ACCURATE)
        is_count = inaccuracy is not None and inaccuracy.lines[0].is_of_whole_numbers
        is_checked = runs.storage.is_checked_gradient or not np.isfinite(actual).all()
        if is_count and not is_checked and are_whole(reference):
            self.mark_harmful(self.find_cause(Runs(runs.storage, actual, reference), result, 0))

    def note_error(self, result: str, error: float) -> None:
        """Note the measured error of a result."""
        self.errors[result] = max(error, self.errors.get(result, 0.0))

    def mark_harmful(self, cause: ErrorCause) -> None:
        """Mark the findings behind a cause as harmful."""
        if cause.is_unexplained:
            reason = "a value differs from float32's, and no op was seen to cause it"
            self.add_gap(self.location, reason, Condition.ACCURATE)
        self.unabsorbed.update(cause.faults)
        proven = [finding for fault in cause.faults for finding in fault.findings]
        # Faults that shared a run are presumed harmful, unless they precede a proven fault.
        first = min((each.serial for each in proven), default=-1)
        groups = [each for each in cause.faults if each.parts]
        shared = list(findings_of(groups, self._marked_faults))
        presumed = [x for x in shared if x.serial > first and x.kind is not Kind.UNDERFLOW]
        others = [*self._blamed_rounding(cause), *self._blamed_other(cause.other)]
        for finding in [*proven, *presumed, *others] or shared:
            finding.harmful, finding.effect = True, finding.effect or cause.effect
            self.findings[finding] = None
            self._first_harmful = min(self._first_harmful, finding.serial)

    def _blamed_rounding(self, cause: ErrorCause) -> list[Finding]:
        """A line that is blamed again, as in a loop, keeps the finding with the largest effect."""
        if cause.inaccuracy is None:
            return []
        finding, share = cause.inaccuracy.lines[0][:2]
        line = finding.location, finding.op_name, finding.scope, finding.op_grad_info is None
        if (earlier := self._blamed_lines.get(line)) is not None:
            if not (cause.effect and earlier.effect and cause.effect.error > earlier.effect.error):
                return []
            del self.findings[earlier]
            finding = attrs.evolve(finding, serial=min(finding.serial, earlier.serial), effect=None)
        self._blamed_lines[line] = finding
        finding.magnified_by = cause.inaccuracy.magnified_by
        finding.is_spread = share < self.criteria.spread_share
        return [finding]

    def _blamed_other(self, other: Finding | Gap | None) -> list[Finding]:
        # The reference run continues from the real gradients, so it inherits their NaNs.
        is_nan = other is not None and other.condition is Condition.NO_NAN
        if other is None or (is_nan and self._first_harmful < getattr(other, "serial", math.inf)):
            return []
        if isinstance(other, Gap):
            self.gaps[other] = None
            return []
        return [other]

    def check_used_gradients(self, runs: Runs) -> None:
        """An inf or a NaN from the gradients is harmful if it reaches the result or a weight."""
        if runs.storage.may_be_skipped and not np.isfinite(runs.actual).all():
            while self.unless_skipped:
                self.mark_harmful(self.unless_skipped.pop(0))

    def reset_shadows(self, storage: AuditedStorage) -> None:
        """Make every run continue from a storage's real values, which have been checked."""
        self.unused.pop(storage, None)
        self.written.pop(storage, None)
        storage.forget_errors()

    def note_unabsorbed(self, runs: Runs) -> None:
        """Note the faults that change these values, however slightly."""
        faulty = runs.faulty.items()
        self.unabsorbed.update(fault for fault, x in faulty if not same(x, runs.reference).all())

    def unabsorbed_overflows(self) -> list[Finding]:
        """Return the overflows that change the result, however slightly."""
        return [each for each in findings_of(self.unabsorbed, set()) if each.kind is Kind.OVERFLOW]

    def release(self) -> None:
        """Free the shadow values."""
        self.storages.clear()
        self.weights.clear()
        self.unused.clear()
        self.unless_skipped.clear()
        self.written.clear()
