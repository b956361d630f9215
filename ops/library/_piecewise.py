"""A smooth function of float32 as 65,536 straight pieces, which is quicker than any formula."""

import functools
from collections.abc import Callable

import numpy as np

from ops.casting import Array
from ops.halves import look_up

_STEPS = 2048  # To each unit, so that the steps from -16 to 16 are numbered by an int16.
_ROUNDER = np.array(1.5 * 2**23 / _STEPS, np.float32)
"""Adding this rounds to a step, and leaves the step's number in the low 16 bits."""
END = 15.0
"""The function must be constant from here out, on both sides."""


class Piecewise:
    """The tangents of a function, which is given in float64 and is called on first need."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self._function = function

    @functools.cached_property
    def _values_and_slopes(self) -> tuple[Array, Array]:
        steps = np.arange(1 << 16, dtype=np.uint16).view(np.int16)
        before, value, after = (self._function((steps + x) / _STEPS) for x in (-0.5, 0.0, 0.5))
        value[value == 0] = -0.0  # Adding this changes no sign.
        return value.astype(np.float32), ((after - before) * _STEPS).astype(np.float32)

    def write(self, x: Array, out: Array) -> None:
        """For vectors of float32, with x from ``-END`` to ``END``. NaN stays."""
        values, slopes = self._values_and_slopes
        nearest = np.add(x, _ROUNDER, out=out)
        steps = nearest.view(np.int32).astype(np.int16)
        nearest -= _ROUNDER
        np.subtract(x, nearest, out=out)
        out *= look_up(slopes, steps)
        out += look_up(values, steps)
