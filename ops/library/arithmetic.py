"""Elementwise arithmetic."""

from typing import Annotated, Any

import numpy as np

from ops.args import In, Input
from ops.casting import Array
from ops.dtype import NUMERIC, ORDERED, REAL, bool_, int64
from ops.errors import DispatchValueError
from ops.infer import infer_real_valued
from ops.library._rules import EXACT, ROUNDED
from ops.library._ufuncs import binary, unary
from ops.registry import builtin
from ops.spec import TensorSpec

Bound = Annotated[Any, Input(reads="bound")]


def _floor_divide(x1: Array, x2: Array, **ufunc_options: Any) -> Array:
    """Python's ``//``, except that an infinite input gives floor(x1 / x2), as in the standard."""
    # A finite sum is a cheap proof that no element is infinite.
    if x2.dtype.kind != "f" or np.isfinite(x1.sum(dtype=x2.dtype) + x2.sum()):
        return np.floor_divide(x1, x2, **ufunc_options)
    infinite = np.isinf(x1) | np.isinf(x2)
    quotient = np.where(infinite, np.floor(x1 / x2), np.floor_divide(x1, x2))
    return np.positive(quotient, **ufunc_options)  # A copy that honours out=.


def _infer_square(x: TensorSpec) -> TensorSpec:
    return x.with_dtype(int64) if x.dtype is bool_ else x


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
    _floor_divide,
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


def _power(x1: Array, x2: Array, **ufunc_options: Any) -> Array:
    """``np.power``, with negative int exponents refused before any of ``out`` is written."""
    if x2.dtype.kind == "i" and x1.size and (x2 < 0).any():
        raise DispatchValueError(
            "x2 is negative, and an int to a negative power is no int. Make x1 or x2 a float."
        )
    if x2.dtype.kind == "f" and (x2.item() == 0.5 if x2.size == 1 else (x2 == 0.5).any()):
        # NumPy takes a square root for a repeated 0.5, which is wrong for -inf and -0.0.
        x1 = np.where((x2 == 0.5) & ((x1 == 0) | (x1 == -np.inf)), np.abs(x1), x1)
    return np.power(x1, x2, **ufunc_options)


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
    infer=infer_real_valued,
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


@builtin(EXACT, infer=_infer_square, aliases=["Square"])
def square(x: In, /) -> Array:
    """x * x. Bools give int64."""
    return x.astype(np.int64) if x.dtype.kind == "b" else np.multiply(x, x)
