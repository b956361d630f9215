"""Elementwise roots, exponentials, logarithms and their kin."""

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.library._rules import FLOATING
from ops.registry import builtin


@builtin(FLOATING, aliases=["Sqrt"])
def sqrt(x: In, /) -> Array:
    """The square root."""
    return np.sqrt(x)


@builtin(FLOATING, autocast="float32", aliases=["Exp"])
def exp(x: In, /) -> Array:
    """e ** x."""
    return np.exp(x)


@builtin(FLOATING, autocast="float32", aliases=["Log"])
def log(x: In, /) -> Array:
    """The natural logarithm."""
    return np.log(x)


@builtin(FLOATING, aliases=["Tanh"])
def tanh(x: In, /) -> Array:
    """The hyperbolic tangent."""
    return np.tanh(x)
