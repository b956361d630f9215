"""Elementwise arithmetic."""

from typing import Annotated, Any

import numpy as np

from ops.args import In, Input
from ops.casting import Array
from ops.dtype import NUMERIC, ORDERED, REAL, bool_, int64
from ops.errors import DispatchValueError
from ops.infer import infer_real_valued
from ops.library._direct import FEW, count_nonzero
from ops.library._grad import Namespace, Tensor, conj, slope_from_x, unchanged
from ops.library._rules import EXACT, ROUNDED
from ops.library._ufuncs import binary, float_variant, unary
from ops.registry import Rules, builtin
from ops.spec import TensorSpec

ARITHMETIC: Rules = {**EXACT, "widen": "scalars"}
ORDERING: Rules = {**EXACT, "dtypes": ORDERED}
Bound = Annotated[Any, Input(reads="bound")]


def _floor_divide(x1: Array, x2: Array, **ufunc_options: Any) -> Array:
    """Python's ``//``, except that an infinite input gives floor(x1 / x2), as in the standard."""
    is_float = x2.dtype.kind == "f"
    if not (is_float and (count_nonzero(np.isinf(x1)) or count_nonzero(np.isinf(x2)))):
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
    ARITHMETIC,
    aliases=["Add"],
    grad={"x1": unchanged, "x2": unchanged},
)
subtract = binary(
    "subtract",
    np.subtract,
    "x1 - x2.",
    ARITHMETIC,
    dtypes=NUMERIC,
    aliases=["Sub"],
    grad={"x1": unchanged, "x2": lambda g: -g},
)
multiply = binary(
    "multiply",
    np.multiply,
    "x1 * x2.",
    ARITHMETIC,
    aliases=["Mul"],
    grad={"x1": lambda xp, g, x2: g * conj(xp, x2), "x2": lambda xp, g, x1: g * conj(xp, x1)},
)
divide = binary(
    "divide",
    np.divide,
    "x1 / x2. Ints give the default float.",
    ARITHMETIC,
    promote="to_float",
    aliases=["Div", "RealDiv"],
    grad={
        "x1": lambda xp, g, x2: g / conj(xp, x2),
        "x2": lambda xp, g, x1, x2: -g * conj(xp, x1 / x2 / x2),
    },
)
floor_divide = binary(
    "floor_divide",
    _floor_divide,
    "x1 // x2, rounded towards minus infinity. An int divided by zero gives 0.",
    ROUNDED,
    dtypes=REAL,
    aliases=["FloorDiv"],
    grad={"x1": None, "x2": None},
)
remainder = binary(
    "remainder",
    np.remainder,
    "x1 % x2, with the sign of x2.",
    ROUNDED,
    dtypes=REAL,
    aliases=["FloorMod"],
    grad={"x1": unchanged, "x2": lambda g, x1, x2: -g * (x1 // x2)},
)


def _power(x1: Array, x2: Array, **ufunc_options: Any) -> Array:
    """``np.power``, with negative int exponents refused before any of ``out`` is written."""
    kind = x2.dtype.kind
    few = x2.ravel().tolist() if x2.size <= FEW else None
    if kind == "i" and x1.size and (min(few) < 0 if few else (x2 < 0).any()):
        raise DispatchValueError(
            "x2 is negative, and an int to a negative power is no int. Make x1 or x2 a float."
        )
    if kind == "f" and (0.5 in few if few else (x2 == 0.5).any()):
        # NumPy takes a square root for a repeated 0.5, which is wrong for -inf and -0.0.
        x1 = np.where((x2 == 0.5) & ((x1 == 0) | (x1 == -np.inf)), np.abs(x1), x1)
    return np.power(x1, x2, **ufunc_options)


def _grad_pow_base(xp: Namespace, g: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    return g * conj(xp, x2 * x1 ** xp.where(x2 == 0, 0, x2 - 1))  # 0 ** -1 would make a NaN.


def _grad_pow_exponent(xp: Namespace, g: Tensor, x1: Tensor, out: Tensor) -> Tensor:
    return g * conj(xp, out * xp.log(xp.where(x1 == 0, 1, x1)))


pow = binary(
    "pow",
    _power,
    "x1 ** x2.",
    ROUNDED,
    dtypes=NUMERIC,
    autocast="float32",
    aliases=["Pow"],
    grad={"x1": _grad_pow_base, "x2": _grad_pow_exponent},
)
negative = unary(
    "negative", np.negative, "-x.", EXACT, dtypes=NUMERIC, aliases=["Neg"], grad={"x": lambda g: -g}
)
positive = unary(
    "positive", np.positive, "+x: a copy.", EXACT, dtypes=NUMERIC, grad={"x": unchanged}
)
abs = unary(
    "abs",
    np.absolute,
    "The absolute value. That of a complex number is real.",
    EXACT,
    infer=infer_real_valued,
    aliases=["Abs"],
    grad={"x": lambda xp, g, x: g * xp.sign(x)},
)


def _grad_if_x1_greater(xp: Namespace, g: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    """g where x1 is not less than x2. At a tie, each side gets half."""
    return xp.where(x1 < x2, 0, xp.where(x1 == x2, g / 2, g))


def _grad_if_x2_greater(xp: Namespace, g: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    return _grad_if_x1_greater(xp, g, x2, x1)


maximum = binary(
    "maximum",
    np.maximum,
    "The greater of x1 and x2. NaN wins.",
    ORDERING,
    same_when_widened=True,
    aliases=["Maximum"],
    grad={"x1": _grad_if_x1_greater, "x2": _grad_if_x2_greater},
)
minimum = binary(
    "minimum",
    np.minimum,
    "The lesser of x1 and x2. NaN wins.",
    ORDERING,
    same_when_widened=True,
    aliases=["Minimum"],
    grad={"x1": _grad_if_x2_greater, "x2": _grad_if_x1_greater},
)


def _grad_clip(xp: Namespace, g: Tensor, x: Tensor, min: Tensor, max: Tensor) -> Tensor:
    """At a bound, the gradient goes to x."""
    if min is not None:
        g = xp.where(x >= min, g, 0)
    return g if max is None else xp.where(x <= max, g, 0)


def _grad_clip_min(xp: Namespace, g: Tensor, x: Tensor, min: Tensor, max: Tensor) -> Tensor:
    return xp.where(x < min if max is None else (x < min) & (min < max), g, 0)


def _grad_clip_max(xp: Namespace, g: Tensor, x: Tensor, min: Tensor, max: Tensor) -> Tensor:
    return xp.where(x > max if min is None else (x > max) | (max < min), g, 0)


@builtin(
    ORDERING,
    same_when_widened=True,
    grad={"x": _grad_clip, "min": _grad_clip_min, "max": _grad_clip_max},
)
def clip(x: In, /, min: Bound = None, max: Bound = None) -> Array:
    """x held between min and max. An int bound beyond the dtype's range stops at its limit."""
    if min is None:
        return x.copy() if max is None else np.minimum(x, max)
    if max is None:
        return np.maximum(x, min)
    # np.clip has no bfloat16 loop, and answers in float32. Narrowing that again is exact.
    return x.clip(min, max).astype(x.dtype, copy=False)


@builtin(
    EXACT,
    infer=_infer_square,
    same_when_widened=True,
    variant=float_variant(np.square),
    aliases=["Square"],
    grad=slope_from_x(lambda xp, x: 2 * x),
)
def square(x: In, /) -> Array:
    """x * x. Bools give int64."""
    return x.astype(np.int64) if x.dtype.kind == "b" else np.multiply(x, x)
