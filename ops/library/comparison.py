"""Elementwise comparisons and tests."""

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import ORDERED
from ops.library._rules import EXACT, PREDICATE
from ops.registry import builtin


@builtin(EXACT, promote="compare", aliases=["Equal"])
def equal(x1: In, x2: In, /) -> Array:
    """x1 == x2."""
    return np.equal(x1, x2)


@builtin(EXACT, promote="compare", aliases=["NotEqual"])
def not_equal(x1: In, x2: In, /) -> Array:
    """x1 != x2."""
    return np.not_equal(x1, x2)


@builtin(EXACT, promote="compare", dtypes=ORDERED, aliases=["Less"])
def less(x1: In, x2: In, /) -> Array:
    """x1 < x2."""
    return np.less(x1, x2)


@builtin(EXACT, promote="compare", dtypes=ORDERED, aliases=["LessEqual"])
def less_equal(x1: In, x2: In, /) -> Array:
    """x1 <= x2."""
    return np.less_equal(x1, x2)


@builtin(EXACT, promote="compare", dtypes=ORDERED, aliases=["Greater"])
def greater(x1: In, x2: In, /) -> Array:
    """x1 > x2."""
    return np.greater(x1, x2)


@builtin(EXACT, promote="compare", dtypes=ORDERED, aliases=["GreaterEqual"])
def greater_equal(x1: In, x2: In, /) -> Array:
    """x1 >= x2."""
    return np.greater_equal(x1, x2)


@builtin(PREDICATE, aliases=["IsNan"])
def isnan(x: In, /) -> Array:
    """Whether x is NaN."""
    return np.isnan(x)


@builtin(PREDICATE, aliases=["IsFinite"])
def isfinite(x: In, /) -> Array:
    """Whether x is neither infinite nor NaN."""
    return np.isfinite(x)
