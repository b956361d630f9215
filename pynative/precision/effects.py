"""Tracks the calls that run only once, such as collectives.

No shadow run can repeat such a call. So its inputs are checked as results, and every run goes on
from its real results. Other ranks check their own inputs, in their own audits.
"""

from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, NARROW
from ops.tags import Role
from pynative.precision import writes
from pynative.precision.adapters import written_tensors
from pynative.precision.audited import AuditedStorage
from pynative.precision.findings import Condition, Gap
from pynative.precision.gradients import GradientTracker
from pynative.precision.measures import all_finite, has_nan, values_of
from pynative.precision.shadow import write_values
from pynative.precision.state import AuditState, ErrorCause
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.storage import Storage, storage_of
from pynative.tensor import Tensor


@attrs.define
class Sent:
    """What a call's inputs say about its results."""

    has_gradients: bool = False
    nonfinite: list[Array] = attrs.Factory(list)
    """Masks of this rank's own infs and NaNs, which its audit has accounted for."""


@attrs.define(eq=False)
class _Receipt:
    """A tensor that a call fills, perhaps only when the program waits for the call."""

    info: FrontendOpRunInfo
    tensor: Tensor
    sent: Sent
    has_outlived_a_pass: bool = False


class EffectTracker:
    """The audit's handling of the calls with effects. Call its methods untraced."""

    def __init__(self, state: AuditState, gradients: GradientTracker) -> None:
        self._state, self._gradients = state, gradients
        self.pending: dict[Storage, list[_Receipt]] = state.in_flight
        """A program waits before it uses a result, so a result is read only at its first use."""

    def check_inputs(self, info: FrontendOpRunInfo, before: Mapping[Operand, Tensor]) -> Sent:
        """Check a call's inputs. If the call has run, ``before`` has those that it overwrote."""
        state, sent = self._state, Sent()
        operands = [each for each in info.operands if isinstance(each.value, Tensor)]
        only_receives = all(each.input_rule.write for each in operands)
        for operand in operands:
            tensor, storage = operand.value, state.storages.of(operand.value)
            if operand.input_rule.reads == "shape":
                # DDP broadcasts buffers, whose infs each rank has from the start.
                if only_receives and not storage.is_uninitialized:
                    sent.nonfinite.append(~np.isfinite(state.storages.reference_values(tensor)))
            elif not storage.is_uninitialized or storage.reference is not None:
                if operand not in before:
                    state.sync_external_writes(tensor, info.location)
                self._check_input(info, tensor, values_of(before.get(operand, tensor)), sent)
        for each in written_tensors(info):
            if not before and state.storages.of(each).is_covered_by(each):
                writes.check_before_overwrite(state, state.storages.of(each))
        return sent

    def _check_input(
        self, info: FrontendOpRunInfo, tensor: Tensor, actual: Array, sent: Sent
    ) -> None:
        state, gradients = self._state, self._gradients
        runs = state.runs_of(tensor, actual)
        state.unused.pop(runs.storage, None)
        is_gradient = gradients.is_gradient(tensor)
        sent.has_gradients |= is_gradient
        if not all_finite(actual):
            # Without a cause of its own, a gradient's inf must not be excused for good.
            is_known = not is_gradient or runs.storage.may_be_skipped
            has_cause = np.isfinite(runs.reference) | is_known
            sent.nonfinite.append(~np.isfinite(actual) & has_cause)
        name = f"a value that {info.op_name} takes at {info.location}"
        if is_gradient and gradients.is_in_pass:
            gradients.note_sent(f"the gradient that {info.op_name} takes", runs)
        else:
            state.check_runs(runs, name)

    def expect_results(self, info: FrontendOpRunInfo, sent: Sent) -> None:
        """Note the tensors that a call fills, once the call has started."""
        state = self._state
        results = [*written_tensors(info), *info.outputs]
        for tensor in info.outputs:
            state.storages.of(tensor).mark_created(info.location)
        for tensor in results:
            state.storages.of(tensor).is_uninitialized = False
            receipt = _Receipt(info, tensor, sent)
            self.pending.setdefault(storage_of(tensor._data), []).append(receipt)
        if sent.has_gradients:
            self._gradients.note_received(results)
        tensors = [*(each.spec for each in info.operands), *info.outputs]
        low = next((each.dtype for each in tensors if each.dtype in NARROW), None)
        if low and results and info.op_def.tags.hides_casts:
            state.low_dtypes[low] = None
            state.add_gap(info.location, f"{info.op_name} has effects, and computes in {low}")

    def before_call(self, info: FrontendOpRunInfo) -> None:
        """Take in the results that a call is about to use."""
        # A DDP hook's callback uses its result in another thread, before the scaler's check.
        if info.op_def.tags.role is Role.OVERFLOW_CHECK:
            self._take([each for each in self._receipts() if each.sent.has_gradients])
        for each in info.operands:
            is_used = each.input_rule.write or each.input_rule.reads != "shape"
            if is_used and isinstance(each.value, Tensor) and not _is_view(info, each):
                self.before_use(each.value)

    def before_use(self, tensor: Tensor) -> None:
        """Take in the results that a tensor overlaps. The rest of its storage may be in flight."""
        self._take(self._overlapping(tensor))

    def is_delivery(self, info: FrontendOpRunInfo) -> bool:
        """Whether a call copies a result out of the backend's own buffer, as gloo's waits do."""
        tensors = [each.value for each in info.operands if isinstance(each.value, Tensor)]
        if info.op_name != "aten.copy_" or len(tensors) != 2 or tensors[0].spec != tensors[1].spec:
            return False
        source = self._state.storages.of(tensors[1])
        is_unseen = source.created_at is None and source.reference is None
        return is_unseen and bool(self._overlapping(tensors[0]))

    def after_pass(self) -> None:
        """Take in the gradients that no op has used for a whole pass, so that they are freed."""
        gradients = [each for each in self._receipts() if each.sent.has_gradients]
        self._take([each for each in gradients if each.has_outlived_a_pass])
        for each in gradients:
            each.has_outlived_a_pass = True

    def finish(self) -> None:
        """Take in the results that no op has used."""
        self._take(self._receipts())

    def _receipts(self) -> list[_Receipt]:
        return [each for found in self.pending.values() for each in found]

    def _overlapping(self, tensor: Tensor) -> list[_Receipt]:
        receipts = self.pending.get(storage_of(tensor._data), ())
        return [each for each in receipts if np.may_share_memory(each.tensor._data, tensor._data)]

    def _take(self, receipts: Iterable[_Receipt]) -> None:
        for receipt in receipts:
            memory = storage_of(receipt.tensor._data)
            others = [each for each in self.pending.pop(memory) if each is not receipt]
            if others:
                self.pending[memory] = others
            if not memory.has_moved:
                self._receive(receipt)

    def _receive(self, receipt: _Receipt) -> None:
        """Make every run continue from a result's real values."""
        state, tensor = self._state, receipt.tensor
        storage, actual = state.storages.of(tensor), values_of(tensor)
        if storage.is_covered_by(tensor):
            state.reset_shadows(storage)
            storage.nan_origin, storage.may_be_skipped = None, False
        for shadow in [*storage.shadows(), storage.last_seen]:
            if shadow is not None:
                write_values(storage.view(shadow, tensor), actual)
        if tensor.dtype in NARROW:
            storage.tolerance = max(storage.tolerance, state.criteria.tolerances[tensor.dtype])
            if receipt.info.op_def.tags.role is Role.SUM_OVER_RANKS:
                self._move_sum(receipt, storage, actual)
        if not all_finite(actual):
            self._check_nonfinite(receipt, storage, actual)

    def _move_sum(self, receipt: _Receipt, storage: AuditedStorage, actual: Array) -> None:
        """The other ranks' terms are unknown, so the moved run moves a sum by its rounding."""
        dtype, name = receipt.tensor.dtype, receipt.info.op_name
        self._state.low_dtypes[dtype] = None
        if receipt.sent.has_gradients:  # One more rounding is far within a gradient's tolerance.
            return
        eps = FLOATS[dtype].eps
        steps = self._state.random.uniform(-eps / 2, eps / 2, actual.shape)
        is_small_integer = (actual == np.round(actual)) & (np.abs(actual) < 2 / eps)
        reason = f"the result may depend on how {name} rounded its sum to {dtype}"
        moved = np.where(is_small_integer, actual, actual * (1 + steps))
        self._move(receipt, storage, moved, reason)

    def _check_nonfinite(self, receipt: _Receipt, storage: AuditedStorage, actual: Array) -> None:
        """An inf or a NaN that this rank did not send is another rank's, or the sum's."""
        state, info, sent, dtype = self._state, receipt.info, receipt.sent, receipt.tensor.dtype
        is_new = ~np.isfinite(actual)
        for own in sent.nonfinite:
            is_new &= ~(own if own.shape == actual.shape else own.any())
        is_sum = info.op_def.tags.role is Role.SUM_OVER_RANKS
        reason = f"{info.op_name} gave an inf or a NaN that this rank did not send"
        if is_sum and dtype in NARROW:
            reason += f". Unless another rank's report has the cause, the sum overflowed {dtype}"
        else:
            reason += ". See the other ranks' reports"
        gap = Gap(info.location, reason, Condition.ACCURATE)
        storage.may_be_skipped |= sent.has_gradients or has_nan(actual)
        if not is_new.any():
            return
        if sent.has_gradients:
            state.unless_skipped.append(ErrorCause(other=gap))
        elif not is_sum and np.isneginf(actual[is_new]).all():  # It may act as a mask.
            finite = np.where(is_new, state.criteria.finite_mask, actual)
            self._move(receipt, storage, finite, reason)
        else:
            state.gaps[gap], storage.may_be_skipped = None, True

    def _move(self, receipt: _Receipt, storage: AuditedStorage, values: Array, reason: str) -> None:
        """Give a result other values in the moved run. If they change a result, that is a gap."""
        write_values(storage.view(storage.ensure_moved(), receipt.tensor), values)
        storage.moved_by = Gap(receipt.info.location, reason, Condition.ACCURATE)


def _is_view(info: FrontendOpRunInfo, operand: Operand) -> bool:
    """Whether the call only takes a view of an operand, as a program may before it waits."""
    return info.op_def.view and info.op_def.tags.external and operand is info.operands[0]
