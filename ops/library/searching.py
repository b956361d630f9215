"""Ops that choose elements, or say where they are."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from ops.args import In
from ops.casting import Array, upcast
from ops.dtype import FLOATS, ORDERED, STORED, from_numpy, int64
from ops.errors import DispatchOverflowError
from ops.infer import Axes, broadcast, check_min_rank, same_size, shape_of_rank
from ops.library import _direct
from ops.library._rules import EXACT, MOVING, UNSIGNED, Fill, Indices, Mask, as_fill
from ops.library._summation import add_reduce
from ops.library.indexing import check_bounds
from ops.library.reductions import infer_extremum, infer_reduction
from ops.registry import builtin
from ops.spec import TensorSpec, spec_of
from ops.whole_axes import along_axis


def _where_by_bits(keep: Array, x: Array, other: Array) -> Array:
    """``where`` for a 0-d ``other``, with no branches: np.where is slow on an irregular mask."""
    if not (x.flags.c_contiguous and keep.flags.c_contiguous):  # Keep np.where's layout.
        return _direct.where(keep, x, other)
    unsigned = UNSIGNED[x.itemsize]
    bits, fill = x.view(unsigned), other.view(unsigned)
    chosen = ((bits ^ fill) * keep) ^ fill if fill else bits * keep
    return chosen.view(x.dtype)


def _variant_where(condition: TensorSpec, x1: TensorSpec, x2: TensorSpec) -> Callable[..., Array]:
    is_large = (condition.size or 0) > _direct.SMALL and x1.dtype.nbits <= 64
    if is_large and x2.shape == () and x1.shape == condition.shape:
        return _where_by_bits
    if is_large and x1.shape == () and x2.shape == condition.shape:
        return lambda condition, x1, x2: _where_by_bits(~condition, x2, x1)
    return _direct.where


@builtin(
    EXACT,
    dtypes=STORED,
    variant=_variant_where,
    aliases=["Select"],
    grad={
        "x1": lambda xp, g, condition: xp.where(condition, g, 0),
        "x2": lambda xp, g, condition: xp.where(condition, 0, g),
    },
)
def where(condition: Mask, x1: In, x2: In, /) -> Array:
    """x1 where condition holds, and x2 elsewhere."""
    return _direct.where(condition, x1, x2)


def _infer_masked_fill(x: TensorSpec, mask: TensorSpec, value: TensorSpec) -> TensorSpec:
    shape_of_rank("value", value, 0)
    return broadcast(x, mask)


@builtin(
    MOVING,
    infer=_infer_masked_fill,
    elementwise=True,
    aliases=["MaskedFill"],
    grad={
        "x": lambda xp, g, mask: xp.where(mask, 0, g),
        "value": lambda xp, g, mask: xp.where(mask, g, 0),
    },
)
def masked_fill(x: In, mask: Mask, value: Fill) -> Array:
    """x with one value where mask holds. The dtype stays that of x."""
    return _direct.where(mask, as_fill("value", value, x), x)


def _infer_nan_to_num(
    x: TensorSpec, nan: float, posinf: float | None, neginf: float | None
) -> TensorSpec:
    for name, value in (("nan", nan), ("posinf", posinf), ("neginf", neginf)):
        if value and x.dtype in FLOATS and FLOATS[x.dtype].overflows <= abs(value) < np.inf:
            raise DispatchOverflowError(f"{name} is {value}, which {x.dtype} cannot hold.")
    return broadcast(x)


@builtin(
    EXACT,
    infer=_infer_nan_to_num,
    dtypes=ORDERED,
    autocast="never",
    aliases=["NanToNum"],
    grad={"x": lambda xp, g, x: xp.where(xp.isfinite(x), g, 0)},
)
def nan_to_num(
    x: In, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """x with numbers for NaN and the infinities, which by default become the dtype's limits."""
    result, dtype = x.copy(), from_numpy(x.dtype)
    if dtype in FLOATS and not _direct.is_all_finite(wide := upcast(x)):
        result[np.isnan(wide)] = np.float64(nan)
        result[wide == np.inf] = np.float64(FLOATS[dtype].max if posinf is None else posinf)
        result[wide == -np.inf] = np.float64(-FLOATS[dtype].max if neginf is None else neginf)
    return result


def _infer_arg_extremum(x: TensorSpec, axis: int | None, keepdims: bool) -> TensorSpec:
    return infer_extremum(x, axis, keepdims).with_dtype(int64)


@builtin(infer=_infer_arg_extremum, dtypes=ORDERED, whole_axes=along_axis)
def argmax(x: In, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first greatest element, or of the first NaN. With no axis, a flat index."""
    return upcast(x).argmax(axis, keepdims=keepdims)  # type: ignore[arg-type]


@builtin(infer=_infer_arg_extremum, dtypes=ORDERED, whole_axes=along_axis)
def argmin(x: In, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first least element, or of the first NaN. With no axis, a flat index."""
    return upcast(x).argmin(axis, keepdims=keepdims)  # type: ignore[arg-type]


def _infer_count_nonzero(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    return infer_reduction(x, axis, keepdims).with_dtype(int64)


@builtin(
    infer=_infer_count_nonzero, autocast="never", whole_axes=along_axis, aliases=["CountNonZero"]
)
def count_nonzero(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    is_nonzero = x.astype(bool, copy=False)
    if axis is None and not keepdims:
        return np.asarray(_direct.count_nonzero(is_nonzero), np.int64)
    return add_reduce(is_nonzero, axis, np.int64, None, keepdims)


def _infer_nonzero(x: TensorSpec) -> list[TensorSpec] | None:
    check_min_rank("x", x, 1)
    return None if x.shape is None else [spec_of((None,), int64)] * len(x.shape)


@builtin(infer=_infer_nonzero, autocast="never")
def nonzero(x: In, /) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero, in row-major order."""
    return tuple([each.astype(np.int64) for each in x.astype(bool, copy=False).nonzero()])


def _infer_searchsorted(x1: TensorSpec, x2: TensorSpec, sorter: TensorSpec | None) -> TensorSpec:
    (length,) = shape_of_rank("x1", x1, 1)
    if sorter is not None:
        same_size("the lengths of x1 and sorter", length, *shape_of_rank("sorter", sorter, 1))
    return spec_of(x2.shape, int64)


@builtin(
    infer=_infer_searchsorted,
    promote="compare",
    dtypes=ORDERED,
    whole_axes=lambda: {"x2": ()},
    aliases=["SearchSorted"],
)
def searchsorted(
    x1: In, x2: In, /, *, side: Literal["left", "right"] = "left", sorter: Indices = None
) -> Array:
    """Where each element of x2 would go in the sorted vector x1, or in x1[sorter]."""
    if sorter is not None:
        check_bounds("sorter", sorter, 0, len(x1))
        x1 = x1[sorter]
    if isinstance(x2, int):  # One that the dtype of x1 cannot hold. NumPy would compare as floats.
        return np.asarray((x1 < x2).sum(dtype=np.int64))
    return upcast(x1).searchsorted(upcast(x2), side)
