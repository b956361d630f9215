"""Elementwise bitwise and logical operations."""

import numpy as np

from ops.dtype import INTEGRAL, Bool
from ops.library._rules import EXACT, PREDICATE
from ops.library._ufuncs import binary, logical, unary
from ops.registry import Rules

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
logical_and = logical("logical_and", np.logical_and, "Whether both are nonzero.", "LogicalAnd")
logical_or = logical("logical_or", np.logical_or, "Whether either is nonzero.", "LogicalOr")
logical_xor = logical(
    "logical_xor", np.logical_xor, "Whether exactly one is nonzero.", "LogicalXor"
)
logical_not = unary(
    "logical_not", np.logical_not, "Whether x is zero.", PREDICATE, aliases=["LogicalNot"]
)
