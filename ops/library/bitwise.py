"""Elementwise operations on bits and on truth values."""

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import INTEGRAL, Bool
from ops.library._rules import EXACT, PREDICATE, Alone
from ops.registry import builtin

BITS = (Bool(), *INTEGRAL)


@builtin(EXACT, dtypes=BITS, aliases=["BitwiseAnd"])
def bitwise_and(x1: In, x2: In, /) -> Array:
    """x1 & x2."""
    return np.bitwise_and(x1, x2)


@builtin(EXACT, dtypes=BITS, aliases=["BitwiseOr"])
def bitwise_or(x1: In, x2: In, /) -> Array:
    """x1 | x2."""
    return np.bitwise_or(x1, x2)


@builtin(EXACT, dtypes=BITS, aliases=["BitwiseXor"])
def bitwise_xor(x1: In, x2: In, /) -> Array:
    """x1 ^ x2."""
    return np.bitwise_xor(x1, x2)


@builtin(EXACT, dtypes=BITS, aliases=["Invert"])
def bitwise_invert(x: In, /) -> Array:
    """~x."""
    return np.invert(x)


@builtin(EXACT, dtypes=INTEGRAL, aliases=["LeftShift"])
def bitwise_left_shift(x1: In, x2: In, /) -> Array:
    """x1 << x2."""
    return np.left_shift(x1, x2)


@builtin(EXACT, dtypes=INTEGRAL, aliases=["RightShift"])
def bitwise_right_shift(x1: In, x2: In, /) -> Array:
    """x1 >> x2, keeping the sign."""
    return np.right_shift(x1, x2)


@builtin(PREDICATE, aliases=["LogicalAnd"])
def logical_and(x1: Alone, x2: Alone, /) -> Array:
    """Whether both are nonzero."""
    return np.logical_and(x1, x2)


@builtin(PREDICATE, aliases=["LogicalOr"])
def logical_or(x1: Alone, x2: Alone, /) -> Array:
    """Whether either is nonzero."""
    return np.logical_or(x1, x2)


@builtin(PREDICATE, aliases=["LogicalXor"])
def logical_xor(x1: Alone, x2: Alone, /) -> Array:
    """Whether exactly one is nonzero."""
    return np.logical_xor(x1, x2)


@builtin(PREDICATE, aliases=["LogicalNot"])
def logical_not(x: In, /) -> Array:
    """Whether x is zero."""
    return np.logical_not(x)
