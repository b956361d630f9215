"""The vector and matrix norms of the ``linalg`` extension."""

import math
from typing import Any, Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import FLOATS, float32, float64, real_part
from ops.errors import DispatchValueError, shown
from ops.infer import Axes, reduced_shape
from ops.library import reductions
from ops.library._grad import (
    Namespace,
    Tensor,
    safe_divide,
    shared_among_ties,
    with_reduced_axes,
)
from ops.library._moments import is_in_range
from ops.library._summation import (
    NO_OPERAND,
    SHORT_SUM,
    accurate_sum,
    drop_reduced_axes,
    reduce_terms,
)
from ops.library.linalg import batched_spec, matrix_dims, singular_values
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of
from ops.whole_axes import along_axis, last_two_axes

NORM: Rules = {"promote": "to_float", "autocast": "float32"}
_SAFE_SUMS = {
    each.dtype: (FLOATS[each].smallest_normal / FLOATS[each].eps, FLOATS[each].max)
    for each in (float32, float64)
}
"""The least and the greatest sum of squares that ``is_in_range`` accepts."""


def _infer_vector_norm(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    return spec_of(reduced_shape(x.shape, axis, keepdims), real_part(x.dtype))


def grad_vector_norm(
    xp: Namespace, g: Tensor, x: Tensor, out: Tensor, axis: Axes, ord: float
) -> Tensor:
    """The gradient of ``vector_norm``. It is 0 wherever the norm or the element is 0."""
    if ord == 0:
        return xp.zeros_like(x)
    if math.isinf(ord):
        magnitudes = xp.abs(x)
        pick = xp.max if ord > 0 else xp.min
        return xp.sign(x) * shared_among_ties(xp, g, magnitudes, pick(magnitudes, axis=axis), axis)
    g, out = (with_reduced_axes(xp, each, x.shape, axis) for each in (g, out))
    if ord == 2:
        return g * safe_divide(xp, x, out)
    is_zero = (x == 0) | (out == 0)
    ratios = xp.where(is_zero, 1, xp.abs(x)) / xp.where(is_zero, 1, out)
    return xp.where(is_zero, 0, g * xp.sign(x) * ratios ** (ord - 1))


@builtin(
    NORM,
    name="linalg.vector_norm",
    infer=_infer_vector_norm,
    whole_axes=along_axis,
    aliases=["LinalgVectorNorm"],
    grad={"x": grad_vector_norm},
)
def vector_norm(x: In, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """sum(abs(x) ** ord) ** (1 / ord). inf gives the greatest size, and 0 counts the nonzeros."""
    return reductions.round_to_dtype_of(_norm(x, axis, keepdims, ord), x)


def _norm(x: Array, axis: Axes, keepdims: bool, ord: float) -> Array:
    if ord == 2 and x.size <= SHORT_SUM and x.ndim and x.dtype in _SAFE_SUMS:
        least, greatest = _SAFE_SUMS[x.dtype]
        sums = accurate_sum(x * x, axis, keepdims)
        if all([least <= each <= greatest for each in sums.ravel().tolist()]):  # noqa: C419
            return np.sqrt(sums)
    if math.isinf(ord):
        return drop_reduced_axes(_dominant_magnitude(x, axis, ord), axis, keepdims)
    if ord == 0:
        counts = reduce_terms(
            lambda part, _: (part != 0).astype(part.real.dtype), x, NO_OPERAND, axis
        )
        return drop_reduced_axes(counts, axis, keepdims)
    sums = reduce_terms(lambda part, _: np.abs(part) ** ord, x, NO_OPERAND, axis)
    scale = np.ones((), np.float32)
    out_of_range = ~is_in_range(sums)
    if -1 < ord < 0:  # The root of a sum that is in range may still be rounded past the limit.
        out_of_range |= np.isinf(sums ** (1 / ord))
    if out_of_range.any():  # A power may overflow or vanish where the norm would not.
        scale = _dominant_magnitude(x, axis, ord)
        scale = np.where(out_of_range & (scale > 0) & (scale < np.inf), scale, 1)
        sums = reduce_terms(lambda part, scale: (np.abs(part) / scale) ** ord, x, scale, axis)
    return drop_reduced_axes(sums ** (1 / ord) * scale, axis, keepdims)


def _dominant_magnitude(x: Array, axis: Axes, ord: float) -> Array:
    """The greatest absolute value along the axes, or the least for a negative ord."""
    pick, initial = (np.maximum, 0) if ord > 0 else (np.minimum, np.inf)
    return reduce_terms(lambda part, _: np.abs(part), x, NO_OPERAND, axis, pick, initial=initial)


def _infer_matrix_norm(x: TensorSpec, keepdims: bool, ord: float | str) -> TensorSpec:
    if ord not in ("fro", "nuc", 1, 2, math.inf, -1, -2, -math.inf):
        raise DispatchValueError(
            f"ord must be 'fro', 'nuc', 1, 2, inf or a negative of those, not {shown(ord)}."
        )
    return batched_spec(matrix_dims(x)[0], real_part(x.dtype), *((1, 1) if keepdims else ()))


def _grad_matrix_norm(xp: Namespace, g: Tensor, x: Tensor, out: Tensor, ord: Any) -> Tensor:
    if ord == "fro":
        return grad_vector_norm(xp, g, x, out, (-2, -1), 2)
    g = xp.reshape(g, x.shape[:-2])
    pick = xp.min if ord in (-1, -2, -math.inf) else xp.max
    if ord in ("nuc", 2, -2):
        u, s, vh = xp.linalg.svd(x, full_matrices=False)
        g_s = g[..., None] if ord == "nuc" else shared_among_ties(xp, g, s, pick(s, axis=-1), -1)
        return (u * g_s[..., None, :]) @ vh
    axis = -2 if abs(ord) == 1 else -1
    sums = xp.sum(xp.abs(x), axis=axis)
    return xp.sign(x) * xp.expand_dims(
        shared_among_ties(xp, g, sums, pick(sums, axis=-1), -1), axis
    )


@builtin(
    NORM,
    name="linalg.matrix_norm",
    infer=_infer_matrix_norm,
    widen=True,
    whole_axes=last_two_axes,
    grad={"x": _grad_matrix_norm},
)
def matrix_norm(
    x: In, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Array:
    """A norm of each matrix: Frobenius, nuclear, or by its columns (1), SVD (2) or rows (inf)."""
    if ord == "fro":
        norms = _norm(x, axis=(-2, -1), keepdims=False, ord=2)
    elif ord == "nuc":
        norms = singular_values(x).sum(-1)
    else:
        if abs(ord) == 2:
            candidates = singular_values(x)
        else:
            candidates = _norm(x, axis=-2 if abs(ord) == 1 else -1, keepdims=False, ord=1)
        # The greatest candidate, or the least for a negative ord.
        norms = _norm(candidates, axis=-1, keepdims=False, ord=math.copysign(math.inf, ord))
    return norms[..., None, None] if keepdims else norms
