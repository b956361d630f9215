"""A smooth function of float32 as 65,536 straight pieces, which is quicker than any formula."""

import functools
from collections.abc import Callable

import numpy as np

from ops.casting import Array
from ops.halves import look_up

_STEPS = 2048  # To each unit, so that the steps from -16 to 16 are numbered by an int16.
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
        return value.astype(np.float32), (after - before).astype(np.float32)

    def __call__(self, x: Array) -> Array:
        """For a vector of float32 from ``-END`` to ``END``. NaN stays."""
        values, slopes = self._values_and_slopes
        offsets = x * _STEPS
        nearest = np.rint(offsets)
        nearest += 0  # -0.0 becomes 0.0, so that an x of -0.0 keeps its sign.
        offsets -= nearest
        steps = nearest.astype(np.int16)
        offsets *= look_up(slopes, steps)
        offsets += look_up(values, steps)
        return offsets
