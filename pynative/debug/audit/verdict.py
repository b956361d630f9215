"""Deciding which faults are harmful."""

import numpy as np

from pynative.debug.audit.findings import Kind
from pynative.debug.audit.measures import far_from, relative_error, values_of
from pynative.debug.audit.shadows import Fault, Shadow
from pynative.tensor import Tensor


def harmful_in(shadow: Shadow | None, tolerance: float) -> list[Fault]:
    """The faults that make a tensor wrong."""
    if shadow is None or shadow.wide is None or not shadow.faults:
        return []
    wide = values_of(shadow.wide)

    def error(tensor: Tensor) -> float:
        return relative_error(values_of(tensor), wide)

    def is_wrong(tensor: Tensor) -> bool:
        return error(tensor) > tolerance or bool(far_from(values_of(tensor), wide, tolerance).any())

    followed = {fault: tensor for fault, tensor in shadow.faults.items() if tensor is not None}
    others = [fault for fault in shadow.faults if fault not in followed]
    with np.errstate(all="ignore"):
        if not is_wrong(shadow.actual):
            return []
        proven = [
            fault
            for fault, tensor in followed.items()
            if (error(tensor) > tolerance if fault.is_drift else is_wrong(tensor))
        ]
        if proven:  # One that was not followed is presumed harmful, but never ahead of these.
            first = min(fault.number for fault in proven)
            later = [fault for fault in others if fault.number > first]
            return proven + [each for each in later if each.findings[0].kind is not Kind.UNDERFLOW]
        if error(shadow.actual) <= tolerance:
            return []
        # No fault does it alone, so the one that does most is blamed.
        return others or [max(followed, key=lambda fault: error(followed[fault]))]
