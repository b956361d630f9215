"""What goes wrong in a call itself: the faults that begin in it, and the digits that it loses."""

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
from pynative.precision.outputs import Result
from pynative.precision.shadows import Memory
from pynative.precision.state import Ledger
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor

_OF_THE_CALL = ("op_name", "scope", "location", "serial", "op_grad_info")
_SUMS = ("add", "subtract", "assign_add", "assign_subtract")


def findings_in_casts(
    info: FrontendOpRunInfo, ledger: Ledger, real_inputs: dict[Operand, Tensor]
) -> list[Finding]:
    """What a call's casts take to inf or to 0."""
    casts, found = info.casts_by_operand(), []
    for operand in info.operands:
        dtypes = [each.target for each in casts.get(operand.name, ())]
        if operand.given.weak and not info.op_def.widen:
            dtypes = [operand.spec.dtype]
        value = real_inputs.get(operand, operand.value)
        for dtype in (each for each in NARROW if each in dtypes):
            found += _in_cast(info, ledger, operand.name, value, dtype)
    ledger.findings.update(dict.fromkeys(found))
    return found


def _in_cast(
    info: FrontendOpRunInfo, ledger: Ledger, name: str, value: object, dtype: Number
) -> list[Finding]:
    key = None
    if isinstance(value, Tensor) and value._master is not None:  # A weight is looked at once.
        data, version = value._data, value._master.casts  # Each write makes a new dict.
        key = (value._master, data.ctypes.data, data.shape, data.strides, dtype)
        known_version, known = ledger.weights.get(key, (None, []))
        if known_version is version:
            call = {name: getattr(info, name) for name in _OF_THE_CALL}
            return [attrs.evolve(each, arg=name, harmful=False, **call) for each in known]
    real = values_of(value) if isinstance(value, Tensor) else np.array(float(value))  # type: ignore[arg-type]
    found = []
    for kind, mask in out_of_range(real, dtype).items():
        true = ledger.memories.true_values(value) if isinstance(value, Tensor) else real
        finding = finding_in(info, kind, dtype, mask, actual=real, true=true, arg=name)
        finding.value = float(cast(np.asarray(real[finding.index]), dtype))
        found.append(finding)
    if key is not None:
        ledger.weights[key] = version, found
    return found


def inherited_inaccuracy(info: FrontendOpRunInfo, inputs: list[Memory]) -> Inaccuracy | None:
    """The worst among the inputs: by absolute error in a sum, and else by relative error."""
    inaccuracies = [each.inaccuracy for each in inputs if each.inaccuracy is not None]
    if info.op_def.answers_to(*_SUMS):
        return max(inaccuracies, key=lambda each: each.absolute, default=None)
    return max(inaccuracies, key=lambda each: each.relative, default=None)


def examine(
    info: FrontendOpRunInfo,
    ledger: Ledger,
    result: Result,
    low: Number | None,
    in_casts: list[Finding],
    inherited: Inaccuracy | None,
) -> None:
    """Start the faults that begin in a result, and note where most of its error comes from."""
    true = result.true
    own_error = _start_faults(info, ledger, result, low, in_casts) if low else None
    _note_inaccuracy(info, ledger, result, own_error, inherited)

    sizes = [each.magnitude for each in in_casts if 0 < each.magnitude < math.inf]
    if not is_exact(true):
        sizes += magnitudes(true) or ()
    if sizes:
        place = (info.op_name, info.scope, info.location, info.serial)
        ledger.ranges.append(Range(*place, min(sizes), max(sizes), is_low=low is not None))


def _start_faults(
    info: FrontendOpRunInfo, ledger: Ledger, result: Result, low: Number, in_casts: list[Finding]
) -> Array:
    """Start a fault for each cause of wrong elements. It returns the call's remaining error."""
    actual, true = result.actual, result.true
    rounding = finite_difference(actual, result.expected)
    for cause, mask in wrong_elements(actual, result.expected, low, in_casts):
        if isinstance(cause, Kind):
            mask = mask & ~_comes_from_inputs(cause, result, low)
            if not mask.any():
                continue
            cause = [finding_in(info, cause, low, mask, actual=actual, true=true)]
            ledger.findings[cause[0]] = None
        result.faulty[Fault(cause)] = np.where(mask, actual, true)
        rounding = np.where(mask, 0, rounding)
    return rounding


def _comes_from_inputs(kind: Kind, result: Result, dtype: Number) -> Array | np.bool_:
    """Where a result is out of range only because its inputs were wrong already."""
    limits, expected, true = FLOATS[dtype], np.abs(result.expected), np.abs(result.true)
    if kind is Kind.OVERFLOW:
        is_truly_large = np.isfinite(true) & (true >= limits.overflows / 2)
        return (expected >= limits.overflows) & ~is_truly_large
    if kind is Kind.UNDERFLOW:
        return ~((true > 0) & (true <= limits.smallest))
    return np.False_


def _note_inaccuracy(
    info: FrontendOpRunInfo,
    ledger: Ledger,
    result: Result,
    own_error: Array | None,
    inherited: Inaccuracy | None,
) -> None:
    actual, true, memory = result.actual, result.true, result.memory
    error = finite_difference(actual, true)
    absolute = norm(error)
    size = norm(finite_difference(true, np.zeros((), true.dtype)))
    relative = ratio(absolute, size)
    own = 0.0 if own_error is None else norm(own_error)

    if inherited is not None and own <= norm(finite_difference(result.expected, true)):
        inaccuracy = attrs.evolve(inherited, absolute=absolute, relative=relative)
        if relative > ledger.tolerance or (np.isfinite(actual) != np.isfinite(true)).any():
            inaccuracy = inaccuracy.magnified(info)
    else:
        wrong = np.asarray(actual != true) if own_error is None or not own else own_error != 0
        if not wrong.any():
            return
        finding = finding_in(info, Kind.INACCURATE, ledger.dtype, wrong, actual=actual, true=true)
        inaccuracy = Inaccuracy(finding, absolute, relative, is_large=relative > ledger.tolerance)
    is_part = result.index is not None or not memory.is_all(result.tensor)
    if not is_part or memory.inaccuracy is None or absolute >= memory.inaccuracy.absolute:
        memory.inaccuracy = inaccuracy
