"""What goes wrong in a call itself: the faults that begin in it, and the digits that it loses."""

import math

import attrs
import numpy as np

from ops.casting import Array, cast
from ops.dtype import FLOATS, NARROW, Number
from pynative.debug.audit.faults import Fault, Loss
from pynative.debug.audit.findings import (
    Finding,
    Kind,
    Range,
    finding_in,
    out_of_range,
    wrong_elements,
)
from pynative.debug.audit.ledger import Ledger
from pynative.debug.audit.measures import finite_difference, is_exact, magnitudes, norm, values_of
from pynative.debug.audit.memory import Memory
from pynative.debug.audit.result import Result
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
        for dtype in (each for each in NARROW if each in dtypes):
            found += _in_cast(
                info, ledger, operand.name, real_inputs.get(operand, operand.value), dtype
            )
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
        finding = finding_in(info, kind, dtype, mask, came=real, true=true, arg=name)
        finding.value = float(cast(np.asarray(real[finding.index]), dtype))
        found.append(finding)
    if key is not None:
        ledger.weights[key] = version, found
    return found


def inherited_loss(info: FrontendOpRunInfo, inputs: list[Memory]) -> Loss | None:
    """That of the input whose error counts most: by its size in a sum, and else by its share."""
    losses = [each.loss for each in inputs if each.loss is not None]
    if info.op_def.answers_to(*_SUMS):
        return max(losses, key=lambda each: each.absolute, default=None)
    return max(losses, key=lambda each: each.relative, default=None)


def examine(
    info: FrontendOpRunInfo,
    ledger: Ledger,
    result: Result,
    low: Number | None,
    in_casts: list[Finding],
    inherited: Loss | None,
) -> None:
    """Start the faults that begin in a result, and note where most of its error comes from."""
    true = result.true
    own_error = _start_faults(info, ledger, result, low, in_casts) if low else None
    _note_loss(info, ledger, result, own_error, inherited)

    sizes = [each.magnitude for each in in_casts if 0 < each.magnitude < math.inf]
    sizes += (not is_exact(true) and magnitudes(true)) or ()
    if sizes:
        place = (info.op_name, info.scope, info.location, info.serial)
        ledger.ranges.append(Range(*place, min(sizes), max(sizes), is_low=low is not None))


def _start_faults(
    info: FrontendOpRunInfo, ledger: Ledger, result: Result, low: Number, in_casts: list[Finding]
) -> Array:
    """Give each lot of wrong elements a run. What is returned is the call's other error."""
    came, true = result.came, result.true
    rounding = finite_difference(came, result.due)
    for cause, mask in wrong_elements(came, result.due, low, in_casts):
        if isinstance(cause, Kind):
            mask = mask & ~_comes_from_inputs(cause, result, low)
            if not mask.any():
                continue
            cause = [finding_in(info, cause, low, mask, came=came, true=true)]
            ledger.findings[cause[0]] = None
        result.faulty[Fault(cause)] = np.where(mask, came, true)
        rounding = np.where(mask, 0, rounding)
    return rounding


def _comes_from_inputs(kind: Kind, result: Result, dtype: Number) -> Array | np.bool_:
    """Where a result is out of range only because its inputs were wrong already."""
    limits, due, true = FLOATS[dtype], np.abs(result.due), np.abs(result.true)
    if kind is Kind.OVERFLOW:
        return (due >= limits.overflows) & ~(np.isfinite(true) & (true >= limits.overflows / 2))
    if kind is Kind.UNDERFLOW:
        return ~((true > 0) & (true <= limits.smallest))
    return np.False_


def _note_loss(
    info: FrontendOpRunInfo,
    ledger: Ledger,
    result: Result,
    own_error: Array | None,
    inherited: Loss | None,
) -> None:
    came, true, memory = result.came, result.true, result.memory
    error = finite_difference(came, true)
    absolute = norm(error)
    size = norm(finite_difference(true, np.zeros((), true.dtype)))
    relative = absolute / size if size else math.inf if absolute else 0.0
    own = 0.0 if own_error is None else norm(own_error)

    if inherited is not None and own <= norm(finite_difference(result.due, true)):
        loss = attrs.evolve(inherited, absolute=absolute, relative=relative)
        if relative > ledger.tolerance or not np.array_equal(np.isfinite(came), np.isfinite(true)):
            loss = loss.magnified(info)
    else:
        wrong = np.asarray(came != true) if own_error is None or not own else own_error != 0
        if not wrong.any():
            return
        finding = finding_in(info, Kind.INACCURATE, ledger.dtype, wrong, came=came, true=true)
        loss = Loss(finding, absolute, relative, is_large=relative > ledger.tolerance)
    is_part = result.index is not None or not memory.is_all(result.tensor)
    if not is_part or memory.loss is None or absolute >= memory.loss.absolute:
        memory.loss = loss
