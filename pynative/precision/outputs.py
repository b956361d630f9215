"""One result of a call, with its values in each run."""

from typing import Any

import attrs
import numpy as np

from ops.casting import Array
from ops.dtype import Number
from pynative.dispatch import run_op
from pynative.precision.audited import AuditedStorage
from pynative.precision.faults import MAX_RUNS, Fault
from pynative.precision.measures import same, values_of
from pynative.precision.shadow import write_values
from pynative.run_info import Operand
from pynative.tensor import Tensor


@attrs.define(eq=False)
class ShadowOutput:
    """A tensor that a call created, or the part of a tensor that the call wrote."""

    tensor: Tensor
    storage: AuditedStorage
    source: int | Operand
    """The position among the call's outputs, or the operand that was written."""
    index: Any = None
    """The index in ``x[index] = value``, so that only the written part is processed."""

    low_dtype: Number | None = None
    """The narrow dtype that the call rounds to, if any."""
    actual: Array = attrs.field(init=False)
    """The values in the real run."""
    expected: Array = attrs.field(init=False)
    """The values computed from the real inputs, with nothing in 16 bits."""
    reference: Array = attrs.field(init=False)
    """The values in the reference run."""
    faulty: dict[Fault, Array] = attrs.Factory(dict)
    """The values in each fault's run."""
    moved: Array | None = None
    """The values in the moved run, if any input has one."""

    @property
    def is_written(self) -> bool:
        """Whether the storage existed before the call."""
        return isinstance(self.source, Operand)

    def part_of(self, whole: Tensor) -> Array:
        """Return this output's values from ``whole``, which is ``tensor`` in some run."""
        return values_of(whole if self.index is None else whole[self.index])

    def store(self, shadow: Array, values: Array) -> None:
        """Write this output's values into one of its storage's shadows."""
        target = self.storage.view(shadow, self.tensor)
        if self.index is None:
            write_values(target, values)
        else:
            run_op("setitem", target, self.index, values)

    def store_fault(self, fault: Fault, values: Array) -> None:
        """Store values in a fault's run. A new shadow is a full copy, so a write adds few."""
        storage, shadows = self.storage, self.storage.variants
        if fault not in shadows and self.is_written and len(shadows) >= MAX_RUNS:
            last, shadow = shadows.popitem()
            earlier = self.part_of(storage.view(shadow, self.tensor))
            values = np.where(same(values, self.reference), earlier, values)
            fault = Fault([], [last, fault])
            shadows[fault] = shadow
        elif fault not in shadows:
            shadows[fault] = storage.ensure_reference().copy()
        self.store(shadows[fault], values)
