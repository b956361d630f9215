"""Values whose float32 counterpart the audit never sees: stored 16-bit state, and random draws.

The shadow runs use a stand-in for the unknown value. If the stand-in changes no result, then the
true value would not either.
"""

import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, NARROW, float32
from pynative.precision.audited import AuditedStorage
from pynative.precision.describing import finding_in, state_name
from pynative.precision.faults import Fault
from pynative.precision.findings import Finding, Kind, Origin
from pynative.precision.measures import values_of
from pynative.precision.outputs import ShadowOutput
from pynative.precision.state import AuditState
from pynative.run_info import FrontendOpRunInfo, Operand


def prepare_stored_state(info: FrontendOpRunInfo, state: AuditState, operand: Operand) -> None:
    """At the first use of a 16-bit weight or buffer, allow for the cast that made it."""
    tensor = operand.value
    if tensor.dtype not in NARROW or (storage := state.storages.of(tensor)).has_been_used:
        return
    storage.has_been_used = True
    is_weight = tensor._storage is not None
    is_state = is_weight or state_name(tensor) is not None
    if not is_state or storage.created_at is not None:
        return
    if storage.reference is None and tensor.size:
        stored = storage.read_real()
        if not is_weight:
            _move_buffer(info, state, operand, storage, stored)
        if np.isinf(stored).any():
            _replace_infinities(info, state, operand, storage, stored)


def _move_buffer(
    info: FrontendOpRunInfo,
    state: AuditState,
    operand: Operand,
    storage: AuditedStorage,
    stored: Array,
) -> None:
    """In the moved run, move each element that may have been rounded by up to half an ulp."""
    facts, is_finite = FLOATS[storage.dtype], np.isfinite(stored)
    ulps = np.ldexp(np.float32(facts.eps), np.frexp(stored)[1] - 1)
    ulps = np.where(stored == 0, facts.smallest, np.maximum(ulps, facts.smallest))
    is_coarse = is_finite & (ulps > 1) & (stored > -state.criteria.mask_size)
    is_rounded, is_certain = _rounded_elements(stored, is_finite, is_coarse)
    if facts.smallest_normal == FLOATS[float32].smallest_normal:  # Then nothing has underflowed.
        is_rounded &= stored != 0
    if not is_rounded.any():
        return
    steps = state.random.uniform(-0.5, 0.5, stored.shape).astype(np.float32)
    # A 0 was more likely just above 0, and a 1 just below 1, where the steps are half as large.
    steps = np.select([stored == 0, stored == 1], [np.abs(steps), -np.abs(steps) / 2], steps)
    storage.ensure_reference()
    storage.moved = np.where(is_rounded, stored + steps * ulps, stored).astype(np.float32)
    storage.moved_by = finding = _finding(info, operand, storage, Kind.INACCURATE, storage.moved)
    storage.tolerance = state.criteria.tolerances[storage.dtype]
    if not is_certain:
        state.maybe_exact.add(finding)


def _rounded_elements(stored: Array, is_finite: Array, is_coarse: Array) -> tuple[Array, bool]:
    """Return where the cast may have rounded a buffer, and whether it surely rounded some element.

    Whole numbers are mostly exact, as in a mask or a table of positions. But 0.9999 rounds to 1 and
    1e-8 to 0, and where the format is coarse, so that it has no fractions, any number may be wrong.
    """
    is_whole = is_finite & (stored == np.round(stored))
    values, counts = np.unique(stored[is_whole], return_counts=True)
    is_repeated = np.isin(stored, values[counts > 1])
    sizes = np.unique(np.abs(stored[is_finite & (stored != 0)]))
    if len(sizes) > 2 and (np.frexp(sizes)[0] == 0.5).all():  # Powers of two are no accident.
        return np.zeros_like(is_whole), False
    if (is_fraction := is_finite & ~is_whole).any():
        return is_fraction | is_coarse | is_repeated | (stored == 0), True
    if len(values) == 1 and is_whole.all():
        return is_coarse | is_repeated | (np.abs(stored) <= 1), False
    return is_coarse.copy(), bool((is_coarse & is_repeated).any()) and len(values) > 2


def _replace_infinities(
    info: FrontendOpRunInfo,
    state: AuditState,
    operand: Operand,
    storage: AuditedStorage,
    stored: Array,
) -> None:
    """Make the infinite elements a fault. In the reference run they are large, but finite."""
    mask = state.criteria.finite_mask
    large = min(2 * FLOATS[storage.dtype].max, -mask)
    storage.ensure_reference()
    for shadow in storage.shadows():
        np.nan_to_num(shadow, copy=False, nan=np.nan, posinf=large, neginf=mask)
    finding = _finding(info, operand, storage, Kind.OVERFLOW, storage.ensure_reference())
    storage.variants[Fault([finding])] = stored
    storage.tolerance = state.criteria.tolerances[storage.dtype]
    state.has_stored_infinities = True


def _finding(
    info: FrontendOpRunInfo, operand: Operand, storage: AuditedStorage, kind: Kind, shadow: Array
) -> Finding:
    """Describe where a shadow differs from the operand, or from the rest of its storage."""
    actual, reference = values_of(operand.value), values_of(storage.view(shadow, operand.value))
    if np.array_equal(actual, reference, equal_nan=True):
        actual, reference = storage.read_real(), shadow
    described = {"actual": actual, "reference": reference, "operand": operand}
    mask = np.asarray((actual != reference) & ~np.isnan(actual))
    return finding_in(info, kind, storage.dtype, mask, origin=Origin.STORED, **described)


def replace_zero_draws(info: FrontendOpRunInfo, state: AuditState, result: ShadowOutput) -> None:
    """Make each 16-bit draw that is exactly 0 a fault, since a float32 draw all but never is."""
    actual, dtype = result.actual, result.tensor.dtype
    is_zero = np.asarray(actual == 0)
    if dtype not in NARROW or not is_zero.any():
        return
    # This is about half of the step between two uniform draws.
    small = FLOATS[dtype].eps / 2 * (state.criteria.typical_size(actual) or 1)
    result.reference = np.where(is_zero, np.float32(small), actual)
    described = {"actual": actual, "reference": result.reference}
    finding = finding_in(info, Kind.UNDERFLOW, dtype, is_zero, origin=Origin.DRAW, **described)
    result.storage.ensure_reference()
    for shadow in result.storage.shadows():
        result.store(shadow, result.reference)
    result.store_fault(Fault([finding]), actual)
    result.storage.tolerance = state.criteria.tolerances[dtype]
