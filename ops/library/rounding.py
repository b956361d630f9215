"""Elementwise rounding, signs, and the parts of a complex number."""

from collections.abc import Callable

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import NUMERIC, REAL, Float
from ops.infer import infer_real_valued
from ops.library._rules import EXACT, ROUNDED
from ops.library._ufuncs import binary, unary
from ops.registry import Rules, builtin

BITWISE_FLOAT: Rules = {**EXACT, "promote": "to_float", "dtypes": Float()}
"""For ops on the bits of a float, which widening would change."""


def _copy_for_kinds(kinds: str, ufunc: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """``ufunc``, but a plain copy for some kinds of dtype, which NumPy would refuse or convert."""
    return lambda x: x.copy() if x.dtype.kind in kinds else ufunc(x)


ceil = unary("ceil", np.ceil, "x rounded up.", ROUNDED, dtypes=REAL, aliases=["Ceil"])
floor = unary("floor", np.floor, "x rounded down.", ROUNDED, dtypes=REAL, aliases=["Floor"])
trunc = unary(
    "trunc",
    np.trunc,
    "x rounded towards 0.",
    ROUNDED,
    dtypes=REAL,
    aliases=["Trunc"],
)
round = unary(
    "round",
    _copy_for_kinds("iu", np.rint),
    "x rounded to nearest, and halves to even.",
    ROUNDED,
    dtypes=NUMERIC,
    aliases=["Round"],
)
sign = unary(
    "sign", _copy_for_kinds("b", np.sign), "x / abs(x), and 0 for 0.", ROUNDED, aliases=["Sign"]
)
conj = unary(
    "conj",
    _copy_for_kinds("biufV", np.conjugate),
    "The complex conjugate.",
    EXACT,
    aliases=["Conj"],
)
copysign = binary("copysign", np.copysign, "The size of x1 with the sign of x2.", BITWISE_FLOAT)
nextafter = binary(
    "nextafter",
    np.nextafter,
    "The float next to x1, towards x2.",
    BITWISE_FLOAT,
    aliases=["NextAfter"],
)


@builtin(infer=infer_real_valued, view=True, aliases=["Real"])
def real(x: In, /) -> Array:
    """A view of the real part."""
    return x.real


@builtin(infer=infer_real_valued, view=True, aliases=["Imag"])
def imag(x: In, /) -> Array:
    """A view of the imaginary part. That of a real tensor is zeros."""
    return x.imag if x.dtype.kind == "c" else np.zeros_like(x)
