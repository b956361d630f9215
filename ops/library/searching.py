"""Ops that choose elements, or say where they are."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import ORDERED, int64
from ops.infer import Axes, check_min_rank, same_size, shape_of_rank
from ops.library._rules import EXACT, UNSIGNED, Indices, Mask, bfloat16_as_float32
from ops.library.indexing import check_bounds
from ops.library.reductions import infer_extremum, infer_reduction
from ops.registry import builtin
from ops.spec import TensorSpec, spec_of

_FEW = 1024

# This skips NumPy's __array_function__ dispatcher, which costs as much as a small call.
_numpy_where = np.where.__wrapped__  # type: ignore[attr-defined]


def _where_by_bits(keep: Array, x: Array, other: Array) -> Array:
    """With one value for the rest. np.where branches, and so is slow on an irregular mask."""
    if not (x.flags.c_contiguous and keep.flags.c_contiguous):  # It would lie in another order.
        return _numpy_where(keep, x, other)
    unsigned = UNSIGNED[x.itemsize]
    bits, fill = x.view(unsigned), other.view(unsigned)
    return ((bits ^ fill) * keep ^ fill if fill else bits * keep).view(x.dtype)


def _variant_where(condition: TensorSpec, x1: TensorSpec, x2: TensorSpec) -> Callable[..., Array]:
    is_large = (condition.size or 0) > _FEW and x1.dtype.nbits <= 64
    if is_large and x2.shape == () and x1.shape == condition.shape:
        return _where_by_bits
    if is_large and x1.shape == () and x2.shape == condition.shape:
        return lambda condition, x1, x2: _where_by_bits(~condition, x2, x1)
    return _numpy_where


@builtin(
    EXACT,
    variant=_variant_where,
    aliases=["Select"],
    grad={
        "x1": lambda xp, g, condition: xp.where(condition, g, 0),
        "x2": lambda xp, g, condition: xp.where(condition, 0, g),
    },
)
def where(condition: Mask, x1: In, x2: In, /) -> Array:
    """x1 where condition holds, and x2 elsewhere."""
    return _numpy_where(condition, x1, x2)


def _infer_arg_extremum(x: TensorSpec, axis: int | None, keepdims: bool) -> TensorSpec:
    return infer_extremum(x, axis, keepdims).with_dtype(int64)


@builtin(infer=_infer_arg_extremum, dtypes=ORDERED, aliases=["Argmax"])
def argmax(x: In, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first greatest element, or of the first NaN. With no axis, a flat index."""
    return x.argmax(axis, keepdims=keepdims)


@builtin(infer=_infer_arg_extremum, dtypes=ORDERED, aliases=["Argmin"])
def argmin(x: In, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first least element, or of the first NaN. With no axis, a flat index."""
    return x.argmin(axis, keepdims=keepdims)


def _infer_count_nonzero(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    return infer_reduction(x, axis, keepdims).with_dtype(int64)


@builtin(infer=_infer_count_nonzero, autocast="never", aliases=["CountNonZero"])
def count_nonzero(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return x.astype(bool, copy=False).sum(axis, np.int64, keepdims=keepdims)


def _infer_nonzero(x: TensorSpec) -> list[TensorSpec] | None:
    check_min_rank("x", x, 1)
    return None if x.shape is None else [spec_of((None,), int64)] * len(x.shape)


@builtin(infer=_infer_nonzero, autocast="never", aliases=["NonZero"])
def nonzero(x: In, /) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero, in row-major order."""
    return tuple(each.astype(np.int64) for each in x.astype(bool, copy=False).nonzero())


def _infer_searchsorted(x1: TensorSpec, x2: TensorSpec, sorter: TensorSpec | None) -> TensorSpec:
    (length,) = shape_of_rank("x1", x1, 1)
    if sorter is not None:
        same_size("the lengths of x1 and sorter", length, *shape_of_rank("sorter", sorter, 1))
    return spec_of(x2.shape, int64)


@builtin(infer=_infer_searchsorted, promote="compare", dtypes=ORDERED, aliases=["SearchSorted"])
def searchsorted(
    x1: In, x2: In, /, *, side: Literal["left", "right"] = "left", sorter: Indices = None
) -> Array:
    """Where each element of x2 would go in the sorted vector x1, or in x1[sorter]."""
    if sorter is not None:
        check_bounds("sorter", sorter, 0, len(x1))
        x1 = x1[sorter]
    if isinstance(x2, int):  # One that the dtype of x1 cannot hold. NumPy would compare as floats.
        return np.asarray((x1 < x2).sum(dtype=np.int64))
    return np.searchsorted(bfloat16_as_float32(x1), bfloat16_as_float32(x2), side)
