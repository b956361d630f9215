"""Elementwise roots, exponentials, logarithms, and trigonometric and hyperbolic functions."""

import math

import numpy as np

from ops.casting import Array
from ops.library import _erf
from ops.library._grad import (
    Gradients,
    Namespace,
    Needed,
    Tensor,
    conj,
    safe_divide,
    slope_from_out,
    slope_from_x,
)
from ops.library._rules import FLOATING, ON_REALS
from ops.library._ufuncs import binary, float_variant, unary
from ops.registry import Rules

OVERFLOWING: Rules = {**FLOATING, "autocast": "float32"}
"""For the functions that MindSpore keeps in float32."""
_ONE = np.ones((), np.float32)  # NumPy converts a Python number anew in each call.


def _expm1(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.expm1(x)
    # NumPy's complex expm1 makes NaN of infinities and -0 of -0, where exp has C99's answers.
    return np.where(np.isfinite(x) & (x.real < 1) & (x != 0), np.expm1(x), np.exp(x) - 1)


def _log1p(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy's complex log1p adds the 1 first. This is log(abs(1 + x) ** 2) / 2 with it left out.
    result = np.asarray(np.log1p(x))
    near = np.log1p(x.real * (2 + x.real) + x.imag * x.imag) / 2
    size = np.abs(x)
    np.copyto(result.real, near, where=size < 0.5)
    return np.log(x, out=result, where=size == np.inf)  # NumPy's log1p lets abs(x) overflow.


def _reciprocal(x: Array) -> Array:
    return _ONE / x


def _rsqrt(x: Array) -> Array:
    return _ONE / np.sqrt(x)


sqrt = unary(
    "sqrt",
    np.sqrt,
    "The square root.",
    FLOATING,
    aliases=["Sqrt"],
    grad={"x": lambda xp, g, out: g / conj(xp, 2 * out)},
)
exp = unary(
    "exp", np.exp, "e ** x.", OVERFLOWING, aliases=["Exp"], grad=slope_from_out(lambda xp, out: out)
)
log = unary(
    "log",
    np.log,
    "The natural logarithm.",
    OVERFLOWING,
    aliases=["Log"],
    grad={"x": lambda xp, g, x: g / conj(xp, x)},
)
tanh = unary(
    "tanh",
    np.tanh,
    "The hyperbolic tangent.",
    FLOATING,
    aliases=["Tanh"],
    grad={"x": lambda xp, g, out: g * conj(xp, xp.subtract(1, out * out))},
)
expm1 = unary(
    "expm1",
    _expm1,
    "e ** x - 1, accurate near 0.",
    OVERFLOWING,
    variant=float_variant(np.expm1),
    aliases=["Expm1"],
    grad=slope_from_x(lambda xp, x: xp.exp(x)),
)
log1p = unary(
    "log1p",
    _log1p,
    "log(1 + x), accurate near 0.",
    OVERFLOWING,
    variant=float_variant(np.log1p),
    aliases=["Log1p"],
    grad={"x": lambda xp, g, x: g / conj(xp, 1 + x)},
)
log2 = unary(
    "log2",
    np.log2,
    "The logarithm to base 2.",
    OVERFLOWING,
    aliases=["Log2"],
    grad={"x": lambda xp, g, x: g / conj(xp, x * math.log(2))},
)
log10 = unary(
    "log10",
    np.log10,
    "The logarithm to base 10.",
    OVERFLOWING,
    aliases=["Log10"],
    grad={"x": lambda xp, g, x: g / conj(xp, x * math.log(10))},
)
sin = unary(
    "sin",
    np.sin,
    "The sine.",
    FLOATING,
    aliases=["Sin"],
    grad=slope_from_x(lambda xp, x: xp.cos(x)),
)
cos = unary(
    "cos",
    np.cos,
    "The cosine.",
    FLOATING,
    aliases=["Cos"],
    grad=slope_from_x(lambda xp, x: -xp.sin(x)),
)
tan = unary(
    "tan",
    np.tan,
    "The tangent.",
    OVERFLOWING,
    aliases=["Tan"],
    grad=slope_from_out(lambda xp, out: 1 + out * out),
)
asin = unary(
    "asin",
    np.arcsin,
    "The inverse sine.",
    OVERFLOWING,
    aliases=["Asin"],
    grad=slope_from_x(lambda xp, x: xp.rsqrt(1 - x * x)),
)
acos = unary(
    "acos",
    np.arccos,
    "The inverse cosine.",
    OVERFLOWING,
    aliases=["ACos"],
    grad=slope_from_x(lambda xp, x: -xp.rsqrt(1 - x * x)),
)
atan = unary(
    "atan",
    np.arctan,
    "The inverse tangent.",
    FLOATING,
    aliases=["Atan"],
    grad={"x": lambda xp, g, x: g / conj(xp, 1 + x * x)},
)
sinh = unary(
    "sinh",
    np.sinh,
    "The hyperbolic sine.",
    OVERFLOWING,
    aliases=["Sinh"],
    grad=slope_from_x(lambda xp, x: xp.cosh(x)),
)
cosh = unary(
    "cosh",
    np.cosh,
    "The hyperbolic cosine.",
    OVERFLOWING,
    aliases=["Cosh"],
    grad=slope_from_x(lambda xp, x: xp.sinh(x)),
)
asinh = unary(
    "asinh",
    np.arcsinh,
    "The inverse hyperbolic sine.",
    FLOATING,
    aliases=["Asinh"],
    grad={"x": lambda xp, g, x: g / conj(xp, xp.cosh(xp.asinh(x)))},
)
acosh = unary(
    "acosh",
    np.arccosh,
    "The inverse hyperbolic cosine.",
    FLOATING,
    aliases=["Acosh"],
    grad=slope_from_x(lambda xp, x: xp.rsqrt(x - 1) * xp.rsqrt(x + 1)),
)
atanh = unary(
    "atanh",
    np.arctanh,
    "The inverse hyperbolic tangent.",
    FLOATING,
    aliases=["Atanh"],
    grad={"x": lambda xp, g, x: g / conj(xp, 1 - x * x)},
)
reciprocal = unary(
    "reciprocal",
    _reciprocal,
    "1 / x.",
    OVERFLOWING,
    aliases=["Reciprocal"],
    grad=slope_from_out(lambda xp, out: -out * out),
)
rsqrt = unary(
    "rsqrt",
    _rsqrt,
    "1 / sqrt(x).",
    OVERFLOWING,
    aliases=["Rsqrt"],
    grad=slope_from_out(lambda xp, out: -0.5 * out * out * out),
)
erf = unary(
    "erf",
    _erf.erf,
    "The error function.",
    ON_REALS,
    aliases=["Erf"],
    grad=slope_from_x(lambda xp, x: 2 / math.sqrt(math.pi) * xp.exp(-x * x)),
)


def _grad_atan2(xp: Namespace, g: Tensor, x1: Tensor, x2: Tensor, needed: Needed) -> Gradients:
    radius = xp.hypot(x1, x2)

    def over_squared_radius(x: Tensor) -> Tensor:
        return safe_divide(xp, safe_divide(xp, x, radius), radius)

    g_x1 = g * over_squared_radius(x2) if needed[0] else None
    return g_x1, -g * over_squared_radius(x1) if needed[1] else None


atan2 = binary(
    "atan2",
    np.arctan2,
    "The angle of the point (x2, x1).",
    ON_REALS,
    aliases=["Atan2"],
    grad={("x1", "x2"): _grad_atan2},
)
hypot = binary(
    "hypot",
    np.hypot,
    "sqrt(x1 ** 2 + x2 ** 2), with no overflow.",
    ON_REALS,
    grad={
        "x1": lambda xp, g, x1, out: g * safe_divide(xp, x1, out),
        "x2": lambda xp, g, x2, out: g * safe_divide(xp, x2, out),
    },
)


def _share_of_sum(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    """exp(a) / (exp(a) + exp(b)). Equal infinities share evenly."""
    return xp.sigmoid(xp.where(xp.isinf(a) & (a == b), 0, a - b))


logaddexp = binary(
    "logaddexp",
    np.logaddexp,
    "log(exp(x1) + exp(x2)), with no overflow.",
    ON_REALS,
    grad={
        "x1": lambda xp, g, x1, x2: g * _share_of_sum(xp, x1, x2),
        "x2": lambda xp, g, x1, x2: g * _share_of_sum(xp, x2, x1),
    },
)
