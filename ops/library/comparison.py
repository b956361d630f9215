"""Elementwise comparisons and tests."""

import numpy as np

from ops.dtype import ORDERED
from ops.library._rules import EXACT, PREDICATE
from ops.library._ufuncs import binary, unary
from ops.registry import Rules

EQUALITY: Rules = {**EXACT, "promote": "compare"}
ORDER: Rules = {**EQUALITY, "dtypes": ORDERED}


equal = binary("equal", np.equal, "x1 == x2.", EQUALITY, aliases=["Equal"])
not_equal = binary("not_equal", np.not_equal, "x1 != x2.", EQUALITY, aliases=["NotEqual"])
less = binary("less", np.less, "x1 < x2.", ORDER, aliases=["Less"])
less_equal = binary("less_equal", np.less_equal, "x1 <= x2.", ORDER, aliases=["LessEqual"])
greater = binary("greater", np.greater, "x1 > x2.", ORDER, aliases=["Greater"])
greater_equal = binary(
    "greater_equal", np.greater_equal, "x1 >= x2.", ORDER, aliases=["GreaterEqual"]
)
isnan = unary("isnan", np.isnan, "Whether x is NaN.", PREDICATE, aliases=["IsNan"])
isfinite = unary(
    "isfinite",
    np.isfinite,
    "Whether x is neither infinite nor NaN.",
    PREDICATE,
    aliases=["IsFinite"],
)
isinf = unary("isinf", np.isinf, "Whether x is infinite.", PREDICATE, aliases=["IsInf"])
signbit = unary(
    "signbit",
    np.signbit,
    "Whether the sign is minus, as that of -0.0 is.",
    PREDICATE,
    dtypes=ORDERED,
)
