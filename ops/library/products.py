"""Matrix products. They widen 16-bit floats, so that BLAS does the work."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ops import work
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
from ops.library import _direct
from ops.library._grad import Namespace, Spec, Tensor, adjoint, conj, unchanged
from ops.registry import Rules, builtin
from ops.spec import Shape, Size, TensorSpec, spec_of

CONTRACTION: Rules = {"dtypes": NUMERIC, "autocast": "low", "widen": True}
_SMALL, _MEDIUM = 2**10, 2**14  # Elements.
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


def _may_round_apart(x1: Any, x2: Any) -> bool:
    """On strided inputs, dot and matmul differ for one row or column, and for ``x @ x.T``."""
    a, b = x1.shape, x2.shape
    return 1 in a or 1 in b or set(a) == set(b)


def _is_quicker_by_dot(x1: Any, x2: Any) -> bool:
    """For two small matrices, dot reaches BLAS with less overhead than matmul.

    The matrices may be specs or arrays.
    """
    a, b = x1.size or 0, x2.size or 0
    if x1.ndim != 2 or x2.ndim != 2 or not (1 < a <= _MEDIUM and 1 < b <= _MEDIUM):
        return False
    return (a <= _SMALL and b <= _SMALL) or not _may_round_apart(x1, x2)


def _matmul_of_matrices(x1: Array, x2: Array) -> Array:
    """The choice of ``_variant_matmul``, made on each call, since the two may round apart."""
    return x1.dot(x2) if _is_quicker_by_dot(x1, x2) else np.matmul(x1, x2)


def _variant_matmul(x1: TensorSpec, x2: TensorSpec) -> Callable[..., Array]:
    if x1.size is None and x1.ndim == x2.ndim == 2:
        return _matmul_of_matrices
    return np.ndarray.dot if _is_quicker_by_dot(x1, x2) else np.matmul


def _as_rows(xp: Namespace, x: Tensor) -> Tensor:
    """One matrix of all the vectors along the last axis."""
    return x if x.ndim == 2 else xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _grad_matmul_x1(xp: Namespace, g: Tensor, x1_spec: Spec, x2: Tensor) -> Tensor:
    if x2.ndim == 1:
        g, x2 = g[..., None], x2[:, None]
    return (g[..., None, :] if x1_spec.ndim == 1 else g) @ adjoint(xp, x2)


def _grad_matmul_x2(xp: Namespace, g: Tensor, x1: Tensor, x2_spec: Spec) -> Tensor:
    if x2_spec.ndim == 1:
        return xp.reshape(g, (g.size,)) @ conj(xp, _as_rows(xp, x1))
    if x2_spec.ndim == 2:  # One large product, in place of a sum of many.
        return adjoint(xp, _as_rows(xp, x1)) @ _as_rows(xp, g)
    if x1.ndim == 1:
        g, x1 = g[..., None, :], x1[None]
    return adjoint(xp, x1) @ g


@builtin(
    CONTRACTION,
    infer=infer_matmul,
    variant=_variant_matmul,
    aliases=["MatMul", "BatchMatMul", "linalg.matmul"],
    product=True,
    multiply_adds=work.of_matmul,
    grad={"x1": _grad_matmul_x1, "x2": _grad_matmul_x2},
)
def matmul(x1: In, x2: In, /) -> Array:
    """x1 @ x2. Leading axes broadcast, and a vector counts as one row or one column."""
    return np.matmul(x1, x2)


def _grad_linear_weight(xp: Namespace, g: Tensor, x: Tensor) -> Tensor:
    if x.ndim != 2:
        g, x = _as_rows(xp, g), _as_rows(xp, x)
    return g.mT @ conj(xp, x)


def _linear_by_dot(x: Array, weight: Array, bias: Array | None) -> Array:
    result: Array = x.dot(weight.T)
    if bias is not None:
        result += bias
    return result


def _variant_linear(x: TensorSpec, weight: TensorSpec, bias: object) -> Callable[..., Array] | None:
    is_by_dot = _is_quicker_by_dot(x, weight) and not _may_round_apart(x, weight)
    return _linear_by_dot if is_by_dot else None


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


@builtin(
    CONTRACTION,
    infer=_infer_linear,
    variant=_variant_linear,
    aliases=["Dense"],
    product=True,
    multiply_adds=work.of_matmul,
    grad={
        "x": lambda xp, g, weight: g @ conj(xp, weight),
        "weight": _grad_linear_weight,
        "bias": unchanged,
    },
)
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


def paired_axes(axes: Pairs, rank1: int, rank2: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes of each side that ``tensordot`` sums over."""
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
    first, second = paired_axes(axes, len(a), len(b))
    for i, j in zip(first, second, strict=True):
        same_size(f"axis {i} of x1 and axis {j} of x2", a[i], b[j])
    kept = [n for i, n in enumerate(a) if i not in first]
    return x1.with_shape(kept + [n for i, n in enumerate(b) if i not in second])


def _other_axes(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


def _grad_tensordot_x1(xp: Namespace, g: Tensor, x1_spec: Spec, x2: Tensor, axes: Pairs) -> Tensor:
    first, second = paired_axes(axes, x1_spec.ndim, x2.ndim)
    kept = _other_axes(first, x1_spec.ndim)
    summed = tuple(range(len(kept), g.ndim)), _other_axes(second, x2.ndim)
    paired = [own for _, own in sorted(zip(second, first, strict=True))]
    product = xp.tensordot(g, conj(xp, x2), axes=summed)
    return xp.moveaxis(product, tuple(range(product.ndim)), (*kept, *paired))


def _grad_tensordot_x2(xp: Namespace, g: Tensor, x1: Tensor, x2_spec: Spec, axes: Pairs) -> Tensor:
    first, second = paired_axes(axes, x1.ndim, x2_spec.ndim)
    count = x1.ndim - len(first)  # Of the axes that g has from x1.
    swapped = xp.permute_dims(g, (*range(count, g.ndim), *range(count)))
    return _grad_tensordot_x1(xp, swapped, x2_spec, x1, (second, first))


@_direct.cached
def _as_matrix_product(a: work.Sizes, b: work.Sizes, axes: Pairs) -> tuple[Any, ...]:
    """For each input of ``tensordot``, an order of axes and a matrix's shape. Then the result's."""
    first, second = paired_axes(axes, len(a), len(b))
    rows, columns = _other_axes(first, len(a)), _other_axes(second, len(b))
    row_sizes, column_sizes = [a[i] for i in rows], [b[i] for i in columns]
    shape1 = math.prod(row_sizes), math.prod(a[i] for i in first)
    shape2 = math.prod(b[i] for i in second), math.prod(column_sizes)
    return (*rows, *first), shape1, (*second, *columns), shape2, (*row_sizes, *column_sizes)


def _multiply_adds_of_tensordot(
    inputs: Sequence[work.Sizes], output: work.Sizes, attributes: Mapping[str, Any]
) -> int:
    summed, _ = paired_axes(attributes["axes"], len(inputs[0]), len(inputs[1]))
    return math.prod(output) * math.prod(inputs[0][axis] for axis in summed)


@builtin(
    CONTRACTION,
    infer=_infer_tensordot,
    aliases=["linalg.tensordot"],
    product=True,
    multiply_adds=_multiply_adds_of_tensordot,
    grad={"x1": _grad_tensordot_x1, "x2": _grad_tensordot_x2},
)
def tensordot(x1: In, x2: In, /, *, axes: Pairs = 2) -> Array:
    """The sum of products over the last n axes of x1 and the first n of x2, or over two lists."""
    order1, shape1, order2, shape2, shape = _as_matrix_product(x1.shape, x2.shape, axes)
    product: Array = x1.transpose(order1).reshape(shape1).dot(x2.transpose(order2).reshape(shape2))
    return product.reshape(shape)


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


@builtin(
    CONTRACTION,
    infer=_infer_vecdot,
    autocast="follow",
    aliases=["linalg.vecdot"],
    grad={
        "x1": lambda xp, g, x2, axis: conj(xp, xp.expand_dims(g, axis)) * x2,
        "x2": lambda xp, g, x1, axis: xp.expand_dims(g, axis) * x1,
    },
)
def vecdot(x1: In, x2: In, /, *, axis: int = -1) -> Array:
    """The dot products of the vectors along an axis, with x1 conjugated."""
    return _vecdot(x1, x2, axis=axis if axis < 0 else axis - max(x1.ndim, x2.ndim))
