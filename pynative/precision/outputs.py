"""One result of a call, with its values in each run."""

from typing import Any

import attrs
import numpy as np

from ops.casting import Array
from pynative.dispatch import run_op
from pynative.precision.faults import MOST_RUNS, Fault
from pynative.precision.measures import same, values_of
from pynative.precision.shadows import Memory, put
from pynative.run_info import Operand
from pynative.tensor import Tensor


@attrs.define(eq=False)
class Result:
    """A tensor that a call made, or the part of one that it wrote."""

    tensor: Tensor
    memory: Memory
    source: int | Operand
    """Its position among the outputs, or the operand that was written."""
    index: Any = None
    """For ``x[index] = value``, so that following a write costs the part, not the whole."""

    actual: Array = attrs.field(init=False)
    """Its values in the real run."""
    expected: Array = attrs.field(init=False)
    """From the real inputs, with nothing in 16 bits."""
    true: Array = attrs.field(init=False)
    """In the wide run."""
    faulty: dict[Fault, Array] = attrs.Factory(dict)
    """In each fault's run."""

    @property
    def is_written(self) -> bool:
        """Whether its memory was there before the call."""
        return isinstance(self.source, Operand)

    def part_of(self, whole: Tensor) -> Array:
        """Its values, from a tensor that stands for ``tensor`` in some run."""
        return values_of(whole if self.index is None else whole[self.index])

    def store(self, mirror: Array, values: Array) -> None:
        """Put its values into one of its memory's mirrors."""
        target = self.memory.view(mirror, self.tensor)
        if self.index is None:
            put(target, values)
        else:
            run_op("setitem", target, self.index, values)

    def store_fault(self, fault: Fault, values: Array) -> None:
        """Put its values in a fault's run. A new mirror is a whole copy, so a write makes few."""
        memory, mirrors = self.memory, self.memory.faulty
        if fault not in mirrors and self.is_written and len(mirrors) >= MOST_RUNS:
            last, mirror = mirrors.popitem()
            earlier = self.part_of(memory.view(mirror, self.tensor))
            values = np.where(same(values, self.true), earlier, values)
            fault = Fault([], [last, fault])
            mirrors[fault] = mirror
        elif fault not in mirrors:
            mirrors[fault] = memory.mirror().copy()
        self.store(mirrors[fault], values)
