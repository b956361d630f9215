"""Elementwise roots, exponentials, logarithms and their kin."""

import numpy as np

from ops.casting import Array
from ops.library import _erf
from ops.library._rules import FLOATING, ON_REALS
from ops.library._ufuncs import binary, unary
from ops.registry import Rules

OVERFLOWING: Rules = {**FLOATING, "autocast": "float32"}
"""For the functions that MindSpore keeps in float32."""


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
    np.copyto(result.real, near, where=np.abs(x) < 0.5)
    return result


def _reciprocal(x: Array) -> Array:
    return 1 / x


def _rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


sqrt = unary("sqrt", np.sqrt, "The square root.", FLOATING, aliases=["Sqrt"])
exp = unary("exp", np.exp, "e ** x.", OVERFLOWING, aliases=["Exp"])
log = unary("log", np.log, "The natural logarithm.", OVERFLOWING, aliases=["Log"])
tanh = unary("tanh", np.tanh, "The hyperbolic tangent.", FLOATING, aliases=["Tanh"])
expm1 = unary("expm1", _expm1, "e ** x - 1, accurate near 0.", OVERFLOWING, aliases=["Expm1"])
log1p = unary("log1p", _log1p, "log(1 + x), accurate near 0.", OVERFLOWING, aliases=["Log1p"])
log2 = unary("log2", np.log2, "The logarithm to base 2.", OVERFLOWING, aliases=["Log2"])
log10 = unary("log10", np.log10, "The logarithm to base 10.", OVERFLOWING, aliases=["Log10"])
sin = unary("sin", np.sin, "The sine.", FLOATING, aliases=["Sin"])
cos = unary("cos", np.cos, "The cosine.", FLOATING, aliases=["Cos"])
tan = unary("tan", np.tan, "The tangent.", OVERFLOWING, aliases=["Tan"])
asin = unary("asin", np.arcsin, "The inverse sine.", OVERFLOWING, aliases=["Asin"])
acos = unary("acos", np.arccos, "The inverse cosine.", OVERFLOWING, aliases=["ACos"])
atan = unary("atan", np.arctan, "The inverse tangent.", FLOATING, aliases=["Atan"])
sinh = unary("sinh", np.sinh, "The hyperbolic sine.", OVERFLOWING, aliases=["Sinh"])
cosh = unary("cosh", np.cosh, "The hyperbolic cosine.", OVERFLOWING, aliases=["Cosh"])
asinh = unary("asinh", np.arcsinh, "The inverse hyperbolic sine.", FLOATING, aliases=["Asinh"])
acosh = unary("acosh", np.arccosh, "The inverse hyperbolic cosine.", FLOATING, aliases=["Acosh"])
atanh = unary("atanh", np.arctanh, "The inverse hyperbolic tangent.", FLOATING, aliases=["Atanh"])
reciprocal = unary("reciprocal", _reciprocal, "1 / x.", OVERFLOWING, aliases=["Reciprocal"])
rsqrt = unary("rsqrt", _rsqrt, "1 / sqrt(x).", OVERFLOWING, aliases=["Rsqrt"])
erf = unary("erf", _erf.erf, "The error function.", ON_REALS, aliases=["Erf"])
atan2 = binary("atan2", np.arctan2, "The angle of the point (x2, x1).", ON_REALS, aliases=["Atan2"])
hypot = binary("hypot", np.hypot, "sqrt(x1 ** 2 + x2 ** 2), with no overflow.", ON_REALS)
logaddexp = binary("logaddexp", np.logaddexp, "log(exp(x1) + exp(x2)), with no overflow.", ON_REALS)
