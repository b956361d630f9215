"""Detects what goes wrong in one call: the faults that begin there, and the digits it loses."""

import math

import attrs
import numpy as np

from ops.casting import Array, cast
from ops.dtype import FLOATS, NARROW, Number
from pynative.precision.elements import finding_in, out_of_range, wrong_elements
from pynative.precision.faults import Fault, Inaccuracy
from pynative.precision.findings import Finding, Kind, Range
from pynative.precision.measures import (
    finite_difference,
    is_exact,
    magnitudes,
    norm,
    ratio,
    values_of,
)
from pynative.precision.outputs import ShadowOutput
from pynative.precision.shadows import ShadowStorage
from pynative.precision.state import AuditState
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.storage import view_of
from pynative.tensor import Tensor

_CALL_FIELDS = ("op_name", "scope", "location", "serial", "op_grad_info")
_SUMS = ("add", "subtract", "assign_add", "assign_subtract")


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
            found += _in_cast(info, state, operand.name, value, dtype)
    state.findings.update(dict.fromkeys(found))
    return found


def _in_cast(
    info: FrontendOpRunInfo, state: AuditState, name: str, value: object, dtype: Number
) -> list[Finding]:
    key = None
    if isinstance(value, Tensor) and value._storage is not None:  # A weight is checked only once.
        key, version = (value._storage, view_of(value._data), dtype), value._storage.version
        known_version, known = state.weights.get(key, (None, []))
        if known_version == version:
            call = {name: getattr(info, name) for name in _CALL_FIELDS}
            return [attrs.evolve(each, arg=name, harmful=False, **call) for each in known]
    real = values_of(value) if isinstance(value, Tensor) else np.array(float(value))  # type: ignore[arg-type]
    found = []
    for kind, mask in out_of_range(real, dtype).items():
        reference = state.storages.reference_values(value) if isinstance(value, Tensor) else real
        finding = finding_in(info, kind, dtype, mask, actual=real, reference=reference, arg=name)
        finding.value = float(cast(np.asarray(real[finding.index]), dtype))
        found.append(finding)
    if key is not None:
        state.weights[key] = version, found
    return found


def inherited_inaccuracy(info: FrontendOpRunInfo, inputs: list[ShadowStorage]) -> Inaccuracy | None:
    """Return the inputs' worst inaccuracy: by absolute error for a sum, else by relative error."""
    inaccuracies = [each.inaccuracy for each in inputs if each.inaccuracy is not None]
    if info.op_def.answers_to(*_SUMS):
        return max(inaccuracies, key=lambda each: each.absolute, default=None)
    return max(inaccuracies, key=lambda each: each.relative, default=None)


def examine(
    info: FrontendOpRunInfo,
    state: AuditState,
    result: ShadowOutput,
    low_dtype: Number | None,
    in_casts: list[Finding],
    inherited: Inaccuracy | None,
) -> None:
    """Start the faults that begin in a result, and note where most of its error comes from."""
    reference = result.reference
    own_error = _start_faults(info, state, result, low_dtype, in_casts) if low_dtype else None
    _note_inaccuracy(info, state, result, own_error, inherited)

    sizes = [each.magnitude for each in in_casts if 0 < each.magnitude < math.inf]
    if not is_exact(reference):
        sizes += magnitudes(reference) or ()
    if sizes:
        call_site = (info.op_name, info.scope, info.location, info.serial)
        state.ranges.append(Range(*call_site, min(sizes), max(sizes), is_low=low_dtype is not None))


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
    for cause, mask in wrong_elements(actual, result.expected, low_dtype, in_casts):
        if isinstance(cause, Kind):
            mask = mask & ~_comes_from_inputs(cause, result, low_dtype)
            if not mask.any():
                continue
            cause = [finding_in(info, cause, low_dtype, mask, actual=actual, reference=reference)]
            state.findings[cause[0]] = None
        result.faulty[Fault(cause)] = np.where(mask, actual, reference)
        rounding = np.where(mask, 0, rounding)
    return rounding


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
    actual, reference, storage = result.actual, result.reference, result.storage
    error = finite_difference(actual, reference)
    absolute = norm(error)
    size = norm(finite_difference(reference, np.zeros((), reference.dtype)))
    relative = ratio(absolute, size)
    own = 0.0 if own_error is None else norm(own_error)

    if inherited is not None and own <= norm(finite_difference(result.expected, reference)):
        inaccuracy = attrs.evolve(inherited, absolute=absolute, relative=relative)
        if relative > state.tolerance or (np.isfinite(actual) != np.isfinite(reference)).any():
            inaccuracy = inaccuracy.magnified(info)
    else:
        wrong = np.asarray(actual != reference) if own_error is None or not own else own_error != 0
        if not wrong.any():
            return
        finding = finding_in(
            info, Kind.INACCURATE, state.dtype, wrong, actual=actual, reference=reference
        )
        inaccuracy = Inaccuracy(finding, absolute, relative, is_large=relative > state.tolerance)
    is_part = result.index is not None or not storage.is_covered_by(result.tensor)
    if not is_part or storage.inaccuracy is None or absolute >= storage.inaccuracy.absolute:
        storage.inaccuracy = inaccuracy
