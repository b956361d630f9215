"""Elementwise bitwise and logical operations."""

import numpy as np

from ops.casting import Array
from ops.dtype import INTEGRAL, Bool
from ops.library._rules import EXACT, PREDICATE, Unpromoted
from ops.library._ufuncs import binary, unary
from ops.registry import Rules, builtin

BITWISE: Rules = {**EXACT, "dtypes": (Bool(), *INTEGRAL)}
SHIFT: Rules = {**EXACT, "dtypes": INTEGRAL}

bitwise_and = binary("bitwise_and", np.bitwise_and, "x1 & x2.", BITWISE, aliases=["BitwiseAnd"])
bitwise_or = binary("bitwise_or", np.bitwise_or, "x1 | x2.", BITWISE, aliases=["BitwiseOr"])
bitwise_xor = binary("bitwise_xor", np.bitwise_xor, "x1 ^ x2.", BITWISE, aliases=["BitwiseXor"])
bitwise_invert = unary("bitwise_invert", np.invert, "~x.", BITWISE, aliases=["Invert"])
bitwise_left_shift = binary(
    "bitwise_left_shift", np.left_shift, "x1 << x2.", SHIFT, aliases=["LeftShift"]
)
bitwise_right_shift = binary(
    "bitwise_right_shift",
    np.right_shift,
    "x1 >> x2, keeping the sign.",
    SHIFT,
    aliases=["RightShift"],
)


@builtin(PREDICATE, aliases=["LogicalAnd"])
def logical_and(x1: Unpromoted, x2: Unpromoted, /) -> Array:
    """Whether both are nonzero."""
    return np.logical_and(x1, x2)


@builtin(PREDICATE, aliases=["LogicalOr"])
def logical_or(x1: Unpromoted, x2: Unpromoted, /) -> Array:
    """Whether either is nonzero."""
    return np.logical_or(x1, x2)


@builtin(PREDICATE, aliases=["LogicalXor"])
def logical_xor(x1: Unpromoted, x2: Unpromoted, /) -> Array:
    """Whether exactly one is nonzero."""
    return np.logical_xor(x1, x2)


logical_not = unary(
    "logical_not", np.logical_not, "Whether x is zero.", PREDICATE, aliases=["LogicalNot"]
)
