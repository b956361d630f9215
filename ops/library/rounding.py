"""Rounding, signs, and the parts of a complex number."""

from collections.abc import Callable

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import NUMERIC, REAL, Float
from ops.infer import infer_along_axis, infer_real_valued
from ops.library._grad import Namespace, Tensor, is_complex, unchanged
from ops.library._rules import EXACT, ROUNDED
from ops.library._ufuncs import binary, float_variant, unary
from ops.recipes import Quantization, get_recipe
from ops.registry import Rules, builtin
from ops.spec import TensorSpec
from ops.whole_axes import no_axes

BITWISE_FLOAT: Rules = {**EXACT, "promote": "to_float", "dtypes": Float()}
"""For ops on the bits of a float, which widening would change."""

ROUNDING: Rules = {**ROUNDED, "dtypes": REAL, "grad": {"x": None}}
COMPLEX_PART: Rules = {"infer": infer_real_valued, "view": True, "whole_axes": no_axes}


def _copy_for_kinds(kinds: str, ufunc: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """``ufunc``, but a plain copy for some kinds of dtype, which NumPy would refuse or convert."""
    return lambda x: x.copy() if x.dtype.kind in kinds else ufunc(x)


ceil = unary("ceil", np.ceil, "x rounded up.", ROUNDING, aliases=["Ceil"])
floor = unary("floor", np.floor, "x rounded down.", ROUNDING, aliases=["Floor"])
trunc = unary("trunc", np.trunc, "x rounded towards 0.", ROUNDING, aliases=["Trunc"])
round = unary(
    "round",
    _copy_for_kinds("iu", np.rint),
    "x rounded to nearest, and halves to even.",
    ROUNDING,
    dtypes=NUMERIC,
    variant=float_variant(np.rint),
    aliases=["Round"],
)


def _infer_quantize(x: TensorSpec, recipe: str, axis: int) -> TensorSpec:
    get_recipe(recipe)
    return infer_along_axis(x, axis)


@builtin(infer=_infer_quantize, dtypes=Float(), widen=True, autocast="never", grad={"x": unchanged})
def quantize(x: In, recipe: str, axis: int = -1) -> Array:
    """x rounded as a recipe, such as "mxfp4", rounds an activation. Blocks run along the axis.

    The result keeps the dtype of x, and the gradient passes straight through.
    """
    rounded = Quantization(get_recipe(recipe), "input", axis)(x.astype(np.float32, copy=False))
    return rounded.astype(x.dtype, copy=False)


def _grad_sign(xp: Namespace, g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """A complex sign turns with x, so only the part of g across it counts."""
    if not is_complex(x):
        return xp.zeros_like(g)
    across = (g - out * out * xp.conj(g)) / 2
    return xp.where(x == 0, 0, across / xp.where(x == 0, 1, xp.abs(x)))


sign = unary(
    "sign",
    _copy_for_kinds("b", np.sign),
    "x / abs(x), and 0 for 0.",
    ROUNDED,
    variant=float_variant(np.sign),
    aliases=["Sign"],
    grad={"x": _grad_sign},
)
conj = unary(
    "conj",
    _copy_for_kinds("biufV", np.conjugate),
    "The complex conjugate.",
    EXACT,
    variant=float_variant(np.ndarray.copy),
    aliases=["Conj"],
    grad={"x": lambda xp, g: xp.conj(g)},
)
copysign = binary(
    "copysign",
    np.copysign,
    "The size of x1 with the sign of x2.",
    BITWISE_FLOAT,
    grad={"x1": lambda xp, g, x1, out: g * xp.sign(x1) * xp.sign(out), "x2": None},
)
nextafter = binary(
    "nextafter",
    np.nextafter,
    "The float next to x1, towards x2.",
    BITWISE_FLOAT,
    grad={"x1": unchanged, "x2": None},
)


@builtin(COMPLEX_PART, aliases=["Real"], grad={"x": unchanged})
def real(x: In, /) -> Array:
    """A view of the real part."""
    return x.real


@builtin(COMPLEX_PART, aliases=["Imag"], grad={"x": lambda g: g * 1j})
def imag(x: In, /) -> Array:
    """A view of the imaginary part. That of a real tensor is zeros."""
    return x.imag if x.dtype.kind == "c" else np.zeros(x.shape, x.dtype)
