"""Tracks one call, by repeating it in the reference run and in each fault's run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ops.casting import Array, cast, compute_dtype
from ops.dtype import NARROW, Number
from ops.dtype import Kind as DTypeKind
from ops.tags import Role
from pynative.precision import detect, writes
from pynative.precision.adapters import RerunError, only_moves_data, reads_numbers, rerun
from pynative.precision.audited import AuditedStorage
from pynative.precision.describing import decision_in
from pynative.precision.dtype_notes import note_dtype_origin
from pynative.precision.faults import Fault, FaultRun, runs_for, runs_for_write
from pynative.precision.measures import are_same, is_exact, shapes_of, values_of
from pynative.precision.moved_run import track_moved
from pynative.precision.nans import follow_nans
from pynative.precision.outputs import ShadowOutput
from pynative.precision.recipe_errors import recipe_error
from pynative.precision.replaced_numbers import float32_epsilons, unclamped_bounds
from pynative.precision.rounding import merged
from pynative.precision.stand_ins import prepare_stored_state, replace_zero_draws
from pynative.precision.state import AuditState, ErrorCause, Runs
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.storage import same_storage, storage_of
from pynative.tensor import Tensor, wrap

_UNUSED = "a tensor that no later op uses"
_REPEATS = 8  # How often a user's kernel with a doubtful result is rerun, to see if it is random.


class ShadowCall:
    """One call in the shadow runs. Create it before the kernel runs, and call ``finish`` after."""

    def __init__(self, info: FrontendOpRunInfo, state: AuditState) -> None:
        self.info, self.op, self.state = info, info.op_def, state
        self.low_dtype = narrowest([each.spec.dtype for each in info.operands])
        """The narrow dtype that the call or an op in its kernel rounds to, if any."""
        self._storages = state.storages
        self._tensors = [each for each in info.operands if isinstance(each.value, Tensor)]
        self._targets = [each for each in self._tensors if each.input_rule.write]
        self._valued = [each for each in self._tensors if each.input_rule.reads != "shape"]
        """The tensors of which the call uses more than the shape."""
        self._is_setitem = self.op.tags.role is Role.OVERWRITE and self.op.indexes
        # `x[i] = v` reads nothing of x, so tracking it must not touch all of x.
        self._read = self._tensors[1:] if self._is_setitem else self._tensors
        self.has_effects = False
        """Whether the kernel was seen to call an op with effects, so that it must not be rerun."""
        self.real_inputs: dict[Operand, Tensor] = {}
        """Copies of the inputs that the call is about to overwrite."""
        self._widened: dict[Operand, Tensor] = {}
        """The real inputs in float32, so that a 16-bit weight is converted once for all runs."""
        self._unclamped: dict[Operand, float] = {}
        """For a clamp to float16's range, the bounds that the shadow runs use instead."""

        for each in self._valued:
            prepare_stored_state(info, state, each)
        if self.op.writes or not self.op.view:
            self._restart_from_gradients()
            self._sync_external_writes()
        if self._targets and (self.low_dtype or self._inputs() or not self.op.tags.reproducible):
            for each in self._targets:
                writes.before_write(state, each.value)
            written = {storage_of(each.value._data) for each in self._targets}
            for each in self._read:
                if storage_of(each.value._data) in written:
                    self.real_inputs[each] = self._storages.widened(each.value, copy=True)

    def finish(self) -> None:
        """Compute the call's results in the shadow runs, and detect what goes wrong in the call."""
        self.low_dtype = narrowest([self.low_dtype, *(each.dtype for each in self.info.outputs)])
        results, views = self._results()
        if views and not results:
            self._track_views(views)
            return
        if self.op.view and not self.op.writes:  # The op made a copy this time.
            self._restart_from_gradients()
            self._sync_external_writes()
        for each in self._read if self.state.unused else ():
            self.state.unused.pop(self._storages.find(each.value), None)
        role = self.op.tags.role
        for result in results:
            result.low_dtype = self.low_dtype
            result.actual = result.reference = result.part_of(result.tensor)
            result.storage.is_uninitialized = role is Role.UNINITIALIZED

        is_full_precision = self.low_dtype is None and not self.op.tags.hides_casts
        if role is Role.UNINITIALIZED:
            for result in results:
                _expect_external_writes(result)
            return
        inputs = self._inputs()
        if inputs or not (is_full_precision or only_moves_data(self.info)) or self._epsilons():
            self._compare(results, inputs)
        else:
            for result in results:
                self.state.range_log.note_untracked(self.info, result)
        self._follow_nans(results)

    def _compare(self, results: list[ShadowOutput], inputs: list[AuditedStorage]) -> None:
        """Compute the results in the shadow runs, or report why that is not possible."""
        if self.low_dtype and any(each.tensor.size for each in results):
            self.state.low_dtypes[self.low_dtype] = None
        if not results or self.op.random:
            what = "is random" if results else "returns no tensor"
            # A built-in that is random or returns no tensor only samples or reads.
            is_gap = self.low_dtype and not self.op.tags.reproducible
            reason = f"{what}, and computes in {self.low_dtype}" if is_gap else None
            self._report_gap(results, reason)
            for result in results if self.op.tags.role is Role.DRAW else ():
                replace_zero_draws(self.info, self.state, result)
        else:
            try:
                self._track(results, inputs)
            except RerunError as error:
                self._report_gap(results, str(error))
        for result in results:
            if result.is_written and result.storage.last_seen is not None:
                result.store(result.storage.last_seen, result.actual)

    def _follow_nans(self, results: list[ShadowOutput]) -> None:
        state, overwrites = self.state, self.op.tags.role is Role.OVERWRITE
        inputs = {
            each: self.real_inputs.get(each, each.value)
            for each in self._valued
            if not (overwrites and each.input_rule.write)
        }
        if not results and not self.low_dtype and not self._inputs():  # It reads the inputs.
            for tensor in inputs.values():
                state.check_read(tensor, self.info.location)
        for result in results:
            follow_nans(self.info, state, inputs, result)
            storage = result.storage
            if result.is_written and (storage.nan_origin or storage.may_be_skipped):
                writes.note_nonfinite_write(state, result.tensor)
            if storage.nan_origin and not self._is_auxiliary(result, results):
                state.unused.setdefault(storage, state.find_cause(_runs_of(result), _UNUSED))

    def _restart_from_gradients(self) -> None:
        """Outside a backward pass, every run takes the real gradients, which have been checked."""
        may_use_one = self.state.has_backward_pass and self.info.op_grad_info is None
        for each in self._valued if may_use_one else ():
            storage = self._storages.find(each.value)
            if storage and storage.is_checked_gradient:
                self.state.reset_shadows(storage)

    def _epsilons(self) -> dict[Operand, float]:
        return float32_epsilons(self.info, filter(None, [*self.state.low_dtypes, self.low_dtype]))

    def _inputs(self) -> list[AuditedStorage]:
        """Return the storages of the inputs whose values differ between runs."""
        found = dict.fromkeys([self._storages.find(each.value) for each in self._valued])
        return [each for each in found if each is not None and each.reference is not None]

    def _sync_external_writes(self) -> None:
        for each in self._read:
            self.state.sync_external_writes(each.value, self.info.location)

    def _results(self) -> tuple[list[ShadowOutput], list[Tensor]]:
        """Return what the call wrote or created, and the outputs that are only views."""
        info, results, views = self.info, [], []
        for each in {id(each.value): each for each in self._targets}.values():
            index = info.values[1] if self._is_setitem else None
            results.append(ShadowOutput(each.value, self._storages.of(each.value), each, index))
        first: Any = info.operands[0].value if self.op.view else None
        may_view = isinstance(first, Tensor) and not reads_numbers(info)
        for position, tensor in enumerate(info.outputs):
            if may_view and same_storage(tensor._data, first._data):
                views.append(tensor)
            else:
                storage = self._storages.of(tensor)
                storage.mark_created(info.location)
                note_dtype_origin(info, self.state, tensor)
                results.append(ShadowOutput(tensor, storage, position))
        return results, views

    def _track_views(self, views: list[Tensor]) -> None:
        """Track views. They apply to each shadow, unless a user's kernel chose them by value."""
        state, storage = self.state, self._storages.find(views[0])
        if state.unused.pop(storage, None):  # The views are now the unused tensors.
            for cause in filter(None, (state.find_cause(state.runs_of(x), _UNUSED) for x in views)):
                state.unused[storage] = cause
        if views[0].dtype is not self._tensors[0].value.dtype and self.op.tags.external:
            if self.low_dtype and self._inputs():
                self._report_gap([], "takes a tensor's bits as another dtype")
            return
        if self.op.tags.reproducible or not self._inputs():
            return
        try:
            tensors = {each: self._in_run(each) for each in self._tensors}
            found = list(map(values_of, rerun(self.info, tensors, self._storages.widen)))
        except RerunError:
            found = []
        expected = list(map(self._storages.reference_values, views))
        if len(found) != len(expected) or not all(map(are_same, found, expected)):
            self._add_gap("gives another view of the float32 run's values")

    def _track(self, results: list[ShadowOutput], inputs: list[AuditedStorage]) -> None:
        faults = list(dict.fromkeys(fault for each in inputs for fault in each.variants))
        has_faults = any(each.is_serious or each.parts for each in faults)
        if self.low_dtype or has_faults:
            self._unclamped = unclamped_bounds(self.info, has_faults, self.state.criteria)
        may_round = self.low_dtype is not None or not self.op.tags.reproducible
        rounds = may_round and not only_moves_data(self.info)
        actuals = [each.actual for each in results]
        expected = self._from_real_inputs(results) if rounds else actuals

        self._pass_on_history(results, inputs)
        run = functools.partial(self._run, results)
        track_moved(self.info, self.state, results, inputs, self._epsilons(), run, self._in_run)
        in_runs = {}
        for name, members in self._runs(results, faults):
            try:
                in_runs[name] = self._run(results, functools.partial(self._in_run, faults=members))
            except RerunError:  # For example, the fault alone makes an index too large.
                in_runs[name] = actuals
        # If no input differs between runs, the reference values are already known.
        references = expected if rounds and not inputs else self._run(results, self._in_run)
        if not self.op.tags.reproducible:
            self._check_repeats(results, expected, references)

        inherited = merged(self.info, [each.inaccuracy for each in inputs if each.inaccuracy])
        if shapes_of(references) != shapes_of(actuals):
            reshaping = [
                name for name in in_runs if shapes_of(in_runs[name]) != shapes_of(references)
            ]
            if reshaping:
                self.state.mark_harmful(ErrorCause(reshaping))
            elif inherited is not None:
                self.state.mark_harmful(ErrorCause(inaccuracy=inherited.magnified(self.info)))
            else:
                raise RerunError("gives another shape in float32")
            self._report_gap(results, None)
            return

        in_casts = detect.findings_in_casts(self.info, self.state, self.real_inputs)
        for i, result in enumerate(results):
            result.reference = references[i]
            result.expected = expected[i] if expected[i].shape == actuals[i].shape else actuals[i]
            for name, found in in_runs.items():
                result.faulty[name] = found[i] if found[i].shape == actuals[i].shape else actuals[i]
            self._drop_absorbed(result)
            detect.examine(self.info, self.state, result, in_casts, inherited)
            self._note_decision(result)
        self._store(results)

    def _pass_on_history(self, results: list[ShadowOutput], inputs: list[AuditedStorage]) -> None:
        """Give the results the loosest tolerance and the earliest decision that flow into them."""
        tolerances = self.state.criteria.tolerances
        specs = [*(each.spec for each in self.info.operands), *self.info.outputs]
        formats = [self.low_dtype, *(each.dtype for each in specs)]
        formats += self.state.low_dtypes if self.op.tags.hides_casts else ()
        loosest = max(tolerances.get(each, 0.0) for each in formats)  # type: ignore[arg-type]
        tolerance = max([loosest, *(each.tolerance for each in inputs)])
        decision = min((each.decision for each in inputs if each.decision), default=None)
        for result in results:
            result.storage.tolerance, result.storage.decision = tolerance, decision

    def _note_decision(self, result: ShadowOutput) -> None:
        storage, actual, reference = result.storage, result.actual, result.reference
        role, first = self.op.tags.role, self.info.operands[0] if self.info.operands else None
        decides = role in (Role.ORDERING, Role.SELECTION) and is_exact(reference)
        if not decides or storage.decision or first is None or np.array_equal(actual, reference):
            return
        if role is Role.ORDERING or first.spec.dtype.category is DTypeKind.FLOAT:
            inputs = list(map(self.state.reference_of, self.info.operands))
            storage.decision = decision_in(self.info, inputs, actual, reference)

    def _runs(self, results: list[ShadowOutput], faults: list[Fault]) -> list[FaultRun]:
        written = list(dict.fromkeys(each.storage for each in results if each.is_written))
        if not written:
            return runs_for(faults)
        present = list(dict.fromkeys(fault for each in written for fault in each.variants))
        runs = runs_for_write(present, [each for each in faults if each not in present])
        for storage in written:
            for name, members in runs:
                storage.join_variants(name, members)
        return runs

    def _in_run(self, operand: Operand, faults: Sequence[Fault] = ()) -> Tensor:
        storage = self._storages.find(operand.value)
        if storage is not None and storage.reference is not None:
            return storage.in_run(operand.value, faults)
        # A gather must not pay for widening its whole table.
        return operand.value if only_moves_data(self.info) else self._real_in_float32(operand)

    def _real_in_float32(self, operand: Operand) -> Tensor:
        tensor, is_written = self.real_inputs.get(operand, operand.value), operand.input_rule.write
        if is_written or operand not in self._widened:
            self._widened[operand] = self._storages.widened(tensor, copy=is_written)
        return self._widened[operand]

    def _from_real_inputs(self, results: list[ShadowOutput]) -> list[Array]:
        def real(operand: Operand) -> Tensor:
            if self._is_setitem and operand in self._targets:  # Only written parts are read.
                return wrap(np.empty(operand.value.shape, compute_dtype(operand.value.dtype).dtype))
            return self._real_in_float32(operand)

        return self._run(results, real)

    def _run(
        self,
        results: list[ShadowOutput],
        tensor_for: Callable[[Operand], Tensor],
        numbers: dict[Operand, float] | None = None,
    ) -> list[Array]:
        """Return the results' values when ``tensor_for`` supplies the call's tensors."""
        tensors = {each: tensor_for(each) for each in self._tensors}
        outputs = rerun(
            self.info, {**tensors, **self._unclamped, **(numbers or {})}, self._storages.widen
        )
        if len(outputs) != len(self.info.outputs):
            raise RerunError("gives another number of tensors in float32")
        found = []
        for result in results:
            source, actual = result.source, result.actual
            whole = tensors[source] if isinstance(source, Operand) else outputs[source]
            values = result.part_of(whole)
            if values.dtype != actual.dtype:
                values = cast(values, compute_dtype(result.tensor.dtype))
            if self.info.casts and self.info.quantizations:
                values = values + self._recipe_error
            if self._unclamped:  # Masks stay clamped, as do values that are inf in this run too.
                is_mask = values <= -self.state.criteria.sure_mask_size
                values = np.where(np.isinf(values) | is_mask, actual, values)
            found.append(values)
        return found

    @functools.cached_property
    def _recipe_error(self) -> Array:
        return recipe_error(self.info, self._storages.widen)

    def _check_repeats(
        self, results: list[ShadowOutput], expected: list[Array], references: list[Array]
    ) -> None:
        """Check that a user's kernel is not random: once for each line, and more if in doubt."""
        passed, call_site = self.state.repeats_passed, (self.op, self.info.location)
        tolerance = self.state.tolerance_of(results[0].storage) / 4
        is_in_doubt = any(
            self.state.criteria.relative_error(result.actual, other) > tolerance
            for others in (expected, references)
            for result, other in zip(results, others, strict=True)
        )
        while 0 <= passed[call_site] < (_REPEATS if is_in_doubt else 1):
            is_same = all(map(are_same, self._from_real_inputs(results), expected))
            passed[call_site] = passed[call_site] + 1 if is_same else -1
        if passed[call_site] < 0:
            raise RerunError("gives different answers to the same inputs")

    def _drop_absorbed(self, result: ShadowOutput) -> None:
        for fault, values in list(result.faulty.items()):
            is_gone = are_same(values, result.reference)
            if is_gone or self.state.criteria.is_negligible(values, result.reference):
                del result.faulty[fault]
                if not is_gone:
                    self.state.unabsorbed.add(fault)
                if result.index is None and result.storage.is_covered_by(result.tensor):
                    result.storage.variants.pop(fault, None)

    def _store(self, results: list[ShadowOutput]) -> None:
        """Store the results' values in their storages' shadows."""
        for result in results:
            is_unmoved = result.moved is None or are_same(result.moved, result.reference)
            if is_unmoved and not result.is_written:
                result.moved = None
        differing = [
            each
            for each in results
            if each.is_written
            or each.faulty
            or each.moved is not None
            or not are_same(each.actual, each.reference)
        ]
        for result in differing:  # This comes first, as outputs may share a storage.
            storage, is_new = result.storage, not result.is_written
            shadow = storage.reference_for(result.tensor) if is_new else storage.ensure_reference()
            result.store(shadow, result.reference)
        for result in differing:
            storage = result.storage
            for fault, values in result.faulty.items():
                result.store_fault(fault, values)
            if result.moved is not None:
                result.store(storage.ensure_moved(), result.moved)
            if self._is_auxiliary(result, results):
                continue
            cause = self.state.find_cause(runs := _runs_of(result), _UNUSED)
            storage.is_moved_far = result.moved is not None and cause.other is not None
            if cause and not (result.is_written and self.state.is_compensation(runs)):
                self.state.unused[storage] = cause

    def _is_auxiliary(self, result: ShadowOutput, results: list[ShadowOutput]) -> bool:
        """Whether a result need not be right if no op uses it."""
        is_first = result is results[0] and self.info.op_grad_info is None
        return self.op.tags.has_auxiliary_outputs and not is_first

    def _report_gap(self, results: list[ShadowOutput], reason: str | None) -> None:
        """Stop tracking a call: check its inputs as results, and continue from its real outputs."""
        if reason is not None:
            self._add_gap(reason)
        for each in self._read:
            if each.input_rule.reads == "shape":
                continue
            if each not in self.real_inputs:
                self.state.check_read(each.value, self.info.location)
            elif self._storages.of(each.value).variants:  # The call has overwritten it.
                self._add_gap("wrote over a tensor that held a fault")
        for result in results:
            if result.is_written:
                result.storage.ensure_reference()
                for shadow in result.storage.shadows():
                    result.store(shadow, result.actual)

    def _add_gap(self, reason: str) -> None:
        self.state.add_gap(self.info.location, f"{self.info.op_name} {reason}")


def _expect_external_writes(result: ShadowOutput) -> None:
    """A C extension that is no op fills a tensor from ``empty``, which then shows as a write."""
    if result.tensor.dtype in NARROW and result.tensor.size:
        result.storage.is_exported = True
        result.storage.ensure_reference()


def _runs_of(result: ShadowOutput) -> Runs:
    return Runs(result.storage, result.actual, result.reference, result.faulty, result.moved)


def narrowest(dtypes: Sequence[Number | None]) -> Number | None:
    """Return the narrow float with the smallest range among some dtypes, if there is one."""
    return next((each for each in NARROW if each in dtypes), None)
