"""Backward passes: judging the gradients that they store, and finding a safe scale for the loss."""

import math
import weakref
from typing import NamedTuple

import numpy as np

from ops.dtype import FLOATS, float16
from pynative.precision.faults import Fault, findings_of
from pynative.precision.findings import Finding, Kind
from pynative.precision.measures import magnitudes, norm, ratio, same, values_of
from pynative.precision.shadows import Memory
from pynative.precision.state import Blame, Ledger, likeliest_cause
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor

_ROUNDING = 0.1  # The few ReLUs that flip cost a sound network several per cent, at any scale.
_NOISE = 10  # A gradient that comes this many times too large was 0 but for rounding.
_SUBNORMAL_ERROR = 2.0**-24 / math.sqrt(12)  # The root mean square of rounding to a fixed step.
_SAFE_ERROR = 0.002


class Scales(NamedTuple):
    """The powers of two that the loss can safely be multiplied by."""

    least: int
    most: int

    @property
    def best(self) -> int:
        """The middle one, which leaves room for other batches on both sides."""
        return min(math.ceil((self.least + self.most) / 2), self.most)

    @property
    def needs_scaling(self) -> bool:
        """Whether the loss as it is lies outside them, and a better one exists."""
        return not self.least <= 0 <= self.most and self.best != 0


class Gradients:
    """Follows which tensors are gradients, and so would grow with the loss."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._memories: weakref.WeakSet[Memory] = weakref.WeakSet()
        self.worst_error: float | None = None
        """The error of the worst layer's gradient, once there has been a backward pass."""
        self._greatest, self._least_typical = 0.0, math.inf

    @property
    def scales(self) -> Scales | None:
        """From the true sizes of the float16 gradients so far, if there were any."""
        if not self._greatest:
            return None
        most = math.ceil(math.log2(FLOATS[float16].overflows / self._greatest)) - 1
        typical = min(self._least_typical, self._greatest)
        return Scales(math.ceil(math.log2(_SUBNORMAL_ERROR / _SAFE_ERROR / typical)), most)

    @property
    def _are_too_small(self) -> bool:
        scales = self.scales
        return scales is not None and scales.needs_scaling and scales.best > 0

    def note_gradients(self, tensors: list[Tensor]) -> None:
        """Note that these are gradients."""
        self._memories.update(map(self._ledger.memories.of, tensors))

    def follow(self, info: FrontendOpRunInfo) -> None:
        """After a call. A backward rule also computes factors, which no scale would change."""
        if info.op_def.answers_to("ones_like"):  # As a backward pass begins.
            self.note_gradients(list(info.outputs))
        if info.op_grad_info is None:
            return
        memories = self._ledger.memories
        tensors = [each for each in info.operands if isinstance(each.value, Tensor)]
        read = [each.value for each in tensors if each.input_rule.reads != "shape"]
        if not any(memories.find(each) in self._memories for each in read):
            return
        results = [each for each in info.outputs if memories.find(each) not in self._memories]
        results += [each.value for each in tensors if each.input_rule.write]
        self.note_gradients(results)
        for true in (memories.true_values(each) for each in results if each.dtype is float16):
            if sizes := magnitudes(true):
                self._greatest = max(self._greatest, sizes[1])
                if true.squeeze().ndim > 1:  # Not a bias's, which may be 0 but for rounding.
                    typical = norm(true) / math.sqrt(np.count_nonzero(true))
                    self._least_typical = min(self._least_typical, typical)

    def judge(self, layers: list[list[Tensor]]) -> None:
        """Count each layer's gradients as a result. Then every run goes on from the real ones.

        So an optimizer is judged on its own arithmetic. Adam divides a gradient by its size, and
        would make a whole step of the rounding in one that is about 0.
        """
        memories, self.worst_error = self._ledger.memories, self.worst_error or 0.0
        sizes = [math.hypot(*(norm(memories.true_values(x)) for x in layer)) for layer in layers]
        greatest = max(filter(math.isfinite, sizes), default=0.0)
        underflows: list[Finding] = []
        blames = []
        for layer, size in zip(layers, sizes, strict=True):
            for tensor in layer:
                memory = memories.find(tensor)
                if memory is None or memory.wide is None:
                    continue
                if blame := self._blame(tensor, memory, size, greatest):
                    blames.append(blame)
                    underflows += filter(_is_underflow, findings_of(memory.faulty, set()))
        if underflows and self._are_too_small:  # Then digits are lost too, for the same reason.
            others = [x for blame in blames for x in blame.faults if _survives_scaling(x)]
            blames = [Blame([Fault(underflows), *others])]
        for blame in blames:
            self._ledger.condemn(blame)
        for tensor in (each for layer in layers for each in layer):
            self._ledger.accept(tensor)

    def _blame(self, tensor: Tensor, memory: Memory, size: float, greatest: float) -> Blame:
        """Judge a gradient by its L2 error beside ``size``, the norm of its layer's gradients."""
        tolerance, true = self._ledger.tolerance, values_of(memory.in_run(tensor))

        def distance_of(other: Tensor) -> float:
            values = values_of(other)
            difference = values - true
            if not np.isfinite(difference).all():
                difference = np.where(same(values, true), 0, difference)
            return norm(difference) if np.isfinite(difference).all() else math.inf

        size = size if math.isfinite(size) else norm(true[np.isfinite(true)])
        distance = distance_of(tensor)
        if not distance or _NOISE * size < distance < tolerance * greatest:
            return Blame()
        error = ratio(distance, size)
        self.worst_error = max(self.worst_error or 0.0, error)
        if error <= tolerance:
            return Blame()
        distances = {x: distance_of(memory.in_run(tensor, [x])) for x in memory.faulty}
        if proven := [fault for fault, each in distances.items() if each > tolerance * size]:
            return Blame(proven)
        if error <= _ROUNDING and not self._are_too_small:
            return Blame()
        return likeliest_cause(distance, distances, memory.inaccuracy)


def _is_underflow(finding: Finding) -> bool:
    return finding.kind is Kind.UNDERFLOW and finding.op_grad_info is not None and not finding.arg


def _survives_scaling(fault: Fault) -> bool:
    """Whether a greater scale would leave it as it is."""
    kinds = (Kind.OVERFLOW, Kind.NAN)
    return any(each.kind in kinds or each.op_grad_info is None for each in fault.findings)
