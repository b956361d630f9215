"""Elementwise arithmetic."""

from typing import Annotated, Any

import numpy as np

from ops.args import In, Input
from ops.casting import Array
from ops.dtype import NUMERIC, ORDERED, REAL
from ops.errors import DispatchValueError
from ops.infer import real_valued
from ops.library._rules import EXACT, ROUNDED
from ops.library._ufuncs import binary, unary
from ops.registry import builtin

Bound = Annotated[Any, Input(reads="bound")]


add = binary(
    "add",
    np.add,
    "x1 + x2. For two bools, their logical or.",
    EXACT,
    widen="scalars",
    aliases=["Add"],
)
subtract = binary(
    "subtract", np.subtract, "x1 - x2.", EXACT, widen="scalars", dtypes=NUMERIC, aliases=["Sub"]
)
multiply = binary("multiply", np.multiply, "x1 * x2.", EXACT, widen="scalars", aliases=["Mul"])
divide = binary(
    "divide",
    np.divide,
    "x1 / x2. Ints give the default float.",
    EXACT,
    widen="scalars",
    promote="to_float",
    aliases=["Div", "RealDiv"],
)
floor_divide = binary(
    "floor_divide",
    np.floor_divide,
    "x1 // x2, rounded towards minus infinity. An int divided by zero gives 0.",
    ROUNDED,
    dtypes=REAL,
    aliases=["FloorDiv"],
)
remainder = binary(
    "remainder",
    np.remainder,
    "x1 % x2, with the sign of x2.",
    ROUNDED,
    dtypes=REAL,
    aliases=["FloorMod"],
)


def _power(x1: Array, x2: Array, **where_to: Any) -> Array:
    """``np.power``, refusing before it writes what NumPy refuses halfway."""
    if x2.dtype.kind == "i" and x1.size and (x2 < 0).any():
        raise DispatchValueError(
            "x2 is negative, and an int to a negative power is no int. Make x1 or x2 a float."
        )
    return np.power(x1, x2, **where_to)


pow = binary(
    "pow", _power, "x1 ** x2.", ROUNDED, dtypes=NUMERIC, autocast="float32", aliases=["Pow"]
)
negative = unary("negative", np.negative, "-x.", EXACT, dtypes=NUMERIC, aliases=["Neg"])
positive = unary("positive", np.positive, "+x: a copy.", EXACT, dtypes=NUMERIC)
abs = unary(
    "abs",
    np.absolute,
    "The absolute value. That of a complex number is real.",
    EXACT,
    infer=real_valued,
    aliases=["Abs"],
)
maximum = binary(
    "maximum",
    np.maximum,
    "The greater of x1 and x2. NaN wins.",
    EXACT,
    dtypes=ORDERED,
    aliases=["Maximum"],
)
minimum = binary(
    "minimum",
    np.minimum,
    "The lesser of x1 and x2. NaN wins.",
    EXACT,
    dtypes=ORDERED,
    aliases=["Minimum"],
)


@builtin(EXACT, dtypes=ORDERED, aliases=["ClipByValue"])
def clip(x: In, /, min: Bound = None, max: Bound = None) -> Array:
    """x held between min and max. An int bound beyond the dtype's range stops at its limit."""
    if min is None:
        return x.copy() if max is None else np.minimum(x, max)
    if max is None:
        return np.maximum(x, min)
    # np.clip has no bfloat16 loop, and answers in float32. Narrowing that again is exact.
    return np.clip(x, min, max).astype(x.dtype, copy=False)
