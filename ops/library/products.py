"""Matrix products. They widen 16-bit floats, so that BLAS does the work."""

import math
from collections.abc import Callable

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import NUMERIC
from ops.errors import DispatchValueError, shown
from ops.infer import (
    broadcast_shapes,
    check_fits,
    check_min_rank,
    checked_axes,
    checked_axis,
    reduced_shape,
    same_size,
    shape_of_rank,
)
from ops.registry import Rules, builtin
from ops.spec import Shape, Size, TensorSpec, spec_of

CONTRACTION: Rules = {"dtypes": NUMERIC, "autocast": "low", "widen": True}
_SMALL = 1024
_vecdot: Callable[..., Array] = np.vecdot  # NumPy's stubs leave out its axis.
Pairs = int | tuple[int | tuple[int, ...], int | tuple[int, ...]]


def infer_matmul(x1: TensorSpec, x2: TensorSpec) -> TensorSpec:
    """The spec of ``x1 @ x2``."""
    check_min_rank("x1", x1, 1)
    check_min_rank("x2", x2, 1)
    a, b = x1.shape, x2.shape
    if a is None or b is None:
        return spec_of(None, x1.dtype)
    same_size("the columns of x1 and the rows of x2", a[-1], b[-2] if len(b) > 1 else b[0])
    batch = broadcast_shapes(a[:-2], b[:-2]) or ()
    rows = (a[-2],) if len(a) > 1 else ()  # A vector adds no axis to the result.
    columns = (b[-1],) if len(b) > 1 else ()
    return spec_of((*batch, *rows, *columns), x1.dtype)


def _is_small_matrix(x: TensorSpec) -> bool:
    return x.ndim == 2 and 1 < (x.size or 0) <= _SMALL


def _variant_matmul(x1: TensorSpec, x2: TensorSpec) -> Callable[..., Array] | None:
    """For two small matrices, dot reaches the same BLAS routine in half the time."""
    return np.ndarray.dot if _is_small_matrix(x1) and _is_small_matrix(x2) else None


@builtin(
    CONTRACTION,
    infer=infer_matmul,
    variant=_variant_matmul,
    aliases=["MatMul", "BatchMatMul", "linalg.matmul"],
)
def matmul(x1: In, x2: In, /) -> Array:
    """x1 @ x2. Leading axes broadcast, and a vector counts as one row or one column."""
    return np.matmul(x1, x2)


def _infer_linear(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> TensorSpec:
    check_min_rank("x", x, 1)
    outputs, inputs = shape_of_rank("weight", weight, 2)
    if x.shape is None:
        return spec_of(None, x.dtype)
    same_size("the last sizes of x and of weight, which is (out, in),", x.shape[-1], inputs)
    shape = (*x.shape[:-1], outputs)
    if bias is not None:
        check_fits("bias", bias.shape, shape)
    return spec_of(shape, x.dtype)


@builtin(CONTRACTION, infer=_infer_linear, aliases=["Dense"])
def linear(x: In, weight: In, bias: In = None) -> Array:
    """x @ weight.T + bias, with weight as (out, in)."""
    if x.ndim > 2:  # One large product is faster than a stack of small ones.
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        result = np.matmul(rows, weight.T).reshape(*x.shape[:-1], len(weight))
    else:
        result = np.matmul(x, weight.T)
    if bias is not None:
        result += bias
    return result


def _paired_axes(axes: Pairs, rank1: int, rank2: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(axes, int):
        if not 0 <= axes <= min(rank1, rank2):
            raise DispatchValueError(
                f"axes must be from 0 to {min(rank1, rank2)}, not {shown(axes)}."
            )
        return tuple(range(rank1 - axes, rank1)), tuple(range(axes))
    first = checked_axes(axes[0], rank1, "axes[0]")
    second = checked_axes(axes[1], rank2, "axes[1]")
    same_size("the lengths of axes[0] and axes[1]", len(first), len(second))
    return first, second


def _infer_tensordot(x1: TensorSpec, x2: TensorSpec, axes: Pairs) -> TensorSpec:
    a, b = x1.shape, x2.shape
    if a is None or b is None:
        return spec_of(None, x1.dtype)
    first, second = _paired_axes(axes, len(a), len(b))
    for i, j in zip(first, second, strict=True):
        same_size(f"axis {i} of x1 and axis {j} of x2", a[i], b[j])
    kept = [n for i, n in enumerate(a) if i not in first]
    return x1.with_shape(kept + [n for i, n in enumerate(b) if i not in second])


@builtin(CONTRACTION, infer=_infer_tensordot, aliases=["linalg.tensordot"])
def tensordot(x1: In, x2: In, /, *, axes: Pairs = 2) -> Array:
    """The sum of products over the last n axes of x1 and the first n of x2, or over two lists."""
    return np.tensordot(x1, x2, _paired_axes(axes, x1.ndim, x2.ndim))


def align_vectors(x1: TensorSpec, x2: TensorSpec, axis: int) -> tuple[Shape | None, int, Size]:
    """For vectors along a shared axis: the broadcast shape, that axis in it, and their length."""
    a, b = x1.shape, x2.shape
    if a is None or b is None:
        return None, 0, None
    rank = max(len(a), len(b))
    back = checked_axis(axis, rank) - rank
    checked_axis(back, min(len(a), len(b)))
    length = same_size(f"the sizes of x1 and x2 along axis {back}", a[back], b[back])
    return broadcast_shapes(a, b), rank + back, length


def _infer_vecdot(x1: TensorSpec, x2: TensorSpec, axis: int) -> TensorSpec:
    shape, axis, _ = align_vectors(x1, x2, axis)
    return spec_of(reduced_shape(shape, axis, keepdims=False), x1.dtype)


@builtin(CONTRACTION, infer=_infer_vecdot, autocast="follow", aliases=["linalg.vecdot"])
def vecdot(x1: In, x2: In, /, *, axis: int = -1) -> Array:
    """The dot products of the vectors along an axis, with x1 conjugated."""
    return _vecdot(x1, x2, axis=axis if axis < 0 else axis - max(x1.ndim, x2.ndim))
