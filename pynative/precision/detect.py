"""Detects what goes wrong in one call: the faults that begin there, and the digits it loses."""

import math
from collections import defaultdict
from typing import Any

import attrs
import numpy as np

from ops.blocks import block_keys
from ops.casting import Array, cast
from ops.dtype import FLOATS, NARROW, Number
from ops.tags import Role
from pynative.precision.describing import finding_at, finding_in, index_at, worst_index
from pynative.precision.faults import Fault
from pynative.precision.findings import Finding, Kind, Origin
from pynative.precision.measures import (
    CHUNK,
    all_finite,
    are_whole,
    finite_difference,
    finite_part,
    is_exact,
    joint_extent,
    magnitudes,
    norm,
    ratio,
    same,
    values_of,
)
from pynative.precision.outputs import ShadowOutput
from pynative.precision.ranges import Extent
from pynative.precision.rounding import Inaccuracy, Rounding, by_line, focused, new_rounding
from pynative.precision.state import AuditState
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.storage import view_of
from pynative.tensor import Tensor

_CALL_FIELDS = ("op_name", "scope", "location", "serial", "op_grad_info")
_CPU_ONLY_FACTOR = 4
"""How many times CUDA's error the CPU's must be, for the CPU's kernel to get the blame."""
_UNJUDGED: dict[str, Any] = {"harmful": False, "effect": None}


def findings_in_casts(
    info: FrontendOpRunInfo, state: AuditState, real_inputs: dict[Operand, Tensor]
) -> list[Finding]:
    """Find the elements that a call's input casts turn into inf or 0."""
    casts, found = info.casts_by_operand(), []
    for operand in info.operands:
        dtypes = [each.target for each in casts.get(operand.name, ())]
        if operand.given.weak and not info.op_def.widen:
            dtypes = [operand.spec.dtype]
        value = real_inputs.get(operand, operand.value)
        for dtype in (each for each in NARROW if each in dtypes):
            found += _in_cast(info, state, operand, value, dtype)
    state.findings.update(dict.fromkeys(found))
    return found


def _in_cast(
    info: FrontendOpRunInfo, state: AuditState, operand: Operand, value: object, dtype: Number
) -> list[Finding]:
    key = None
    if isinstance(value, Tensor) and value._storage is not None:  # A weight is checked only once.
        key, version = (value._storage, view_of(value._data), dtype), value._storage.version
        known_version, known, extent = state.weights.get(key, (None, [], None))
        if known_version == version:
            state.range_log.note_cast(info, operand.name, dtype, extent)
            call = {name: getattr(info, name) for name in _CALL_FIELDS}
            return [attrs.evolve(each, arg=operand.name, **_UNJUDGED, **call) for each in known]
    real = values_of(value) if isinstance(value, Tensor) else np.array(float(value))  # type: ignore[arg-type]
    floats = real.astype(np.float64) if is_exact(real) else real.real
    real_extent, out_of_range = _scan_for_cast(floats, dtype)
    reference, extent, found = real, None, []
    if isinstance(value, Tensor):
        storage = state.storages.find(value)
        if storage is not None and storage.reference is not None:
            reference = state.storages.reference_values(value)
        extent = state.range_log.extent_of(reference, real_extent if reference is real else None)
        state.range_log.note_cast(info, operand.name, dtype, extent)
    for kind, mask in out_of_range.items():
        finding = finding_in(
            info, kind, dtype, mask, actual=real, reference=reference, operand=operand
        )
        finding.value = float(cast(np.asarray(real[finding.index]), dtype))
        found.append(finding)
    if key is not None:
        state.weights[key] = version, found, extent
    return found


def examine(
    info: FrontendOpRunInfo,
    state: AuditState,
    result: ShadowOutput,
    in_casts: list[Finding],
    inherited: Inaccuracy | None,
) -> None:
    """Start the faults that begin in a result, and note where most of its error comes from."""
    low_dtype = result.low_dtype
    own_error = _start_faults(info, state, result, low_dtype, in_casts) if low_dtype else None
    _note_inaccuracy(info, state, result, own_error, inherited)
    state.range_log.note_result(info, result.tensor, result.reference, in_casts, bool(low_dtype))


def _start_faults(
    info: FrontendOpRunInfo,
    state: AuditState,
    result: ShadowOutput,
    low_dtype: Number,
    in_casts: list[Finding],
) -> Array:
    """Start a fault for each cause of wrong elements, and return the call's remaining error."""
    actual, reference = result.actual, result.reference
    rounding = finite_difference(actual, result.expected)
    for cause, mask in _wrong_elements(state, actual, result.expected, low_dtype, in_casts):
        if isinstance(cause, Kind):
            mask = mask & ~_comes_from_inputs(cause, result, low_dtype)
            if not mask.any():
                continue
            cause = [finding_in(info, cause, low_dtype, mask, actual=actual, reference=reference)]
            cause[0].is_cpu_only = _is_cpu_only(info, result, low_dtype, mask)
            state.findings[cause[0]] = None
        result.faulty[Fault(cause)] = np.where(mask, actual, reference)
        rounding = np.where(mask, 0, rounding)
    return rounding


def _is_cpu_only(info: FrontendOpRunInfo, result: ShadowOutput, dtype: Number, where: Any) -> bool:
    """Whether CUDA's kernel would have only a small part of the CPU's error in some elements."""
    tags = info.op_def.tags
    # The reference run may lift a clamp's bound, and both devices cast an op's inputs alike.
    if not tags.rounds_once_on_cuda or tags.role is Role.CLIP or is_exact(result.expected):
        return False
    if any(not x.given.weak and x.given.dtype is not x.spec.dtype for x in info.operands):
        return False
    if _is_float32_on_cuda(info, result):
        return True
    expected = np.asarray(result.expected[where])
    on_cuda = cast(expected, dtype).astype(expected.dtype)
    if (np.isfinite(expected) & ~np.isfinite(on_cuda)).any():
        return False
    actual = np.asarray(result.actual[where])
    if (np.isfinite(expected) & ~np.isfinite(actual)).any():
        return True
    cpu_error, cuda_error = (norm(finite_difference(x, expected)) for x in (actual, on_cuda))
    return cpu_error > _CPU_ONLY_FACTOR * cuda_error


def _is_float32_on_cuda(info: FrontendOpRunInfo, result: ShadowOutput) -> bool:
    return info.op_def.tags.has_float32_statistics_on_cuda and result.source in (1, 2)


def _comes_from_inputs(kind: Kind, result: ShadowOutput, dtype: Number) -> Array | np.bool_:
    """Return where a result is out of range only because its inputs were already wrong."""
    limits, expected, reference = FLOATS[dtype], np.abs(result.expected), np.abs(result.reference)
    if kind is Kind.OVERFLOW:
        is_reference_large = np.isfinite(reference) & (reference >= limits.overflows / 2)
        return (expected >= limits.overflows) & ~is_reference_large
    if kind is Kind.UNDERFLOW:
        return ~((reference > 0) & (reference <= limits.smallest))
    return np.False_


def _note_inaccuracy(
    info: FrontendOpRunInfo,
    state: AuditState,
    result: ShadowOutput,
    own_error: Array | None,
    inherited: Inaccuracy | None,
) -> None:
    """Share the result's error between the inputs' lines and the call's own rounding."""
    actual, reference, storage = result.actual, result.reference, result.storage
    error = finite_difference(actual, reference)
    absolute = norm(error)
    size = norm(reference.astype(float) if is_exact(reference) else finite_part(reference))
    relative = ratio(absolute, size)
    is_lost = not all_finite(actual) and _has_lost_finite_values(state, actual, reference)
    share = 1.0
    if is_lost and inherited is not None:  # No later rounding matters as much.
        share, absolute, relative = 0, math.inf, math.inf
    elif inherited is not None:
        has_rounded = own_error is not None and bool(own_error.any())
        before = norm(finite_difference(result.expected, reference)) if has_rounded else absolute
        share = max(1 - (before / absolute) ** 2, 0) if absolute else 0

    lines = [each.scaled(1 - share, actual.shape) for each in inherited.lines] if inherited else []
    if share and (own := _own_rounding(info, state, result, error, own_error, share)):
        lines = by_line([*lines, own])
        # One rounding adds at most half of eps, so most calls need no closer look.
        dtype, own_part = result.low_dtype, relative * math.sqrt(share)
        if dtype and (own_part > FLOATS[dtype].eps or _is_float32_on_cuda(info, result)):
            own.finding.is_cpu_only = _is_cpu_only(info, result, dtype, ...)
    if not lines:
        return
    if inherited is None or (share > 0.5 and lines[0].finding.serial == info.serial):
        inaccuracy = Inaccuracy(lines, absolute, relative, is_large=False)
    else:
        inaccuracy = attrs.evolve(inherited, lines=lines, absolute=absolute, relative=relative)

    if is_lost or relative > (0 if is_exact(reference) else state.tolerance_of(storage)):
        inaccuracy = inaccuracy.magnified(info)
        if inherited is not None and (is_lost or relative > 2 * inherited.relative):
            index = worst_index(actual, reference)  # The error that this call magnifies most.
            inaccuracy = attrs.evolve(inaccuracy, lines=focused(lines, index, is_lost))
    is_part = result.index is not None or not storage.is_covered_by(result.tensor)
    if not is_part or storage.inaccuracy is None or absolute >= storage.inaccuracy.absolute:
        storage.inaccuracy = inaccuracy


def _has_lost_finite_values(state: AuditState, actual: Array, reference: Array) -> bool:
    is_ordinary = np.isfinite(reference) & (reference.real > -state.criteria.sure_mask_size)
    return bool((is_ordinary & ~np.isfinite(actual)).any())


def _own_rounding(
    info: FrontendOpRunInfo,
    state: AuditState,
    result: ShadowOutput,
    error: Array,
    own_error: Array | None,
    share: float,
) -> Rounding | None:
    actual, reference = result.actual, result.reference
    count = int(np.count_nonzero(error))
    if not count and same(actual, reference).all():
        return None
    index = index_at(np.argmax(np.abs(error)), error.shape) if count else None
    is_summed = result.is_written and result.storage.is_checked_gradient
    finding = finding_at(
        info,
        Kind.INACCURATE,
        result.low_dtype or state.dtype,
        index=worst_index(actual, reference) if index is None else index,
        count=count or 1,
        actual=actual,
        reference=reference,
        origin=Origin.ACCUMULATION if is_summed else Origin.OP,
    )
    is_whole = are_whole(np.asarray(finding.true_value)) and all(
        are_whole(state.reference_of(each)) for each in info.operands
    )
    values = actual, reference, error if own_error is None else own_error
    return new_rounding(finding, share, values, is_whole)


def _scan_for_cast(values: Array, dtype: Number) -> tuple[Extent, dict[Kind, Array]]:
    """Return the values' extent, and masks of those that overflow or become 0 in a narrow float.

    One pass goes through a large weight in chunks, and looks closer only at the few that need it.
    """
    if values.flags.f_contiguous and not values.flags.c_contiguous:  # Such as a transposed weight.
        extent, transposed = _scan_for_cast(values.T, dtype)
        return extent, {kind: mask.T for kind, mask in transposed.items()}
    limit, tiny = FLOATS[dtype].overflows, FLOATS[dtype].smallest / 2
    flat, extents = values.ravel(), []
    masks: dict[Kind, Array] = defaultdict(lambda: np.zeros(flat.size, bool))
    for part in block_keys(flat.shape, CHUNK):
        if extent := magnitudes(chunk := flat[part]):
            extents.append(extent)
            if extent[1] >= limit:
                masks[Kind.OVERFLOW][part] = np.isfinite(chunk) & (np.abs(chunk) >= limit)
            if extent[0] <= tiny:
                masks[Kind.UNDERFLOW][part] = (np.abs(chunk) <= tiny) & (chunk != 0)
    kinds = (kind for kind in (Kind.OVERFLOW, Kind.UNDERFLOW) if kind in masks)
    return joint_extent(extents), {kind: masks[kind].reshape(values.shape) for kind in kinds}


ElementCause = Kind | list[Finding]
"""The kind of error in some elements, or the findings in the input casts that caused it."""


def _wrong_elements(
    state: AuditState, actual: Array, expected: Array, dtype: Number, in_casts: list[Finding]
) -> list[tuple[ElementCause, Array]]:
    """Return a mask for each reason why a result differs from what its own inputs should give."""
    far = state.criteria.far_from(actual, expected, state.criteria.tolerances[dtype])
    zeroed = (actual == 0) & (expected != 0)
    if not far.any() and not zeroed.any():
        return []
    limits, finite, sizes = FLOATS[dtype], np.isfinite(expected), np.abs(expected)
    zeroed &= finite
    masks: list[tuple[ElementCause, Array]]
    if overflowed := [each for each in in_casts if each.kind is Kind.OVERFLOW]:
        masks = [(overflowed, far | zeroed)]
    else:
        infinite = (np.isinf(actual) if limits.has_inf else np.isnan(actual)) & finite
        too_large = infinite & (sizes >= limits.overflows) if in_casts else infinite
        too_small = zeroed & (sizes <= limits.smallest / 2)
        rest = (far | zeroed if in_casts else far) & ~too_large & ~too_small
        masks = [(Kind.OVERFLOW, too_large), (Kind.UNDERFLOW, too_small)]
        if in_casts:
            masks.append((in_casts, rest))
        elif not is_exact(expected):  # For ints and bools, only the share that differs counts.
            is_nan = np.isnan(actual)
            masks += [(Kind.NAN, rest & is_nan), (Kind.INACCURATE, rest & ~is_nan)]
    return [(cause, np.asarray(mask)) for cause, mask in masks if mask.any()]
