"""Sums that are as accurate along any axis as NumPy's are along the contiguous one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.casting import Array, is_narrow, upcast
from ops.extensions import compiled
from ops.infer import Axes, checked_axes

_BLOCK = 64
SHORT_SUM = 2 * _BLOCK  # Up to this many terms are summed directly.
LONG_ROW = 32  # From this length, float32 rows are summed by einsum.
_ROW = 512  # Terms that einsum sums in one go. It keeps 16 or more partial sums.
_MANY_ROWS = 64
_SLAB = 1 << 17  # Elements whose terms stay in the processor's cache.
_FLOAT32 = np.dtype(np.float32)
_ROUNDING_ULPS = SHORT_SUM  # No chain of additions is longer, so no mean is further off.
HEADROOM = 2.0**64
"""No array has this many elements, so a sum of finite terms that are divided by it is finite."""
NO_OPERAND = np.zeros(())
"""For ``reduce_terms``, where the terms depend on x alone."""
add_reduce: Callable[..., Array] = np.add.reduce
"""Called as ``(x, axis, dtype, out, keepdims)``, since positional arguments are the quickest."""


def count_along(x: Any, axis: Axes) -> int:
    """How many elements go into each result of a reduction of an array, a tensor or a spec."""
    return math.prod([x.shape[each] for each in checked_axes(axis, x.ndim)])


def accurate_sum(x: Array, axis: Axes, keepdims: bool = False, dtype: Any = None) -> Array:
    """The sum, accumulated in ``dtype``.

    NumPy sums pairwise along the axis that is contiguous, and one by one along the others, where
    the error grows with the length: float32 ones stall at 2**24.
    """
    is_in_float32 = x.itemsize == 4 if dtype is None else dtype == _FLOAT32
    if compiled and is_in_float32 and (sums := compiled.sum(x, axis, keepdims)) is not None:
        return sums
    is_along_rows = axis in (-1, x.ndim - 1) and x.flags.c_contiguous
    has_long_rows = is_along_rows and x.size and x.shape[-1] >= LONG_ROW
    if has_long_rows and x.dtype == _FLOAT32 and (dtype is None or dtype == _FLOAT32):
        return _sum_rows(x)[..., None] if keepdims else _sum_rows(x)
    if x.size <= SHORT_SUM or axis == () or (is_along_rows and dtype is None):
        return add_reduce(x, axis, dtype, None, keepdims)
    if is_narrow(x) and dtype == _FLOAT32:
        sums = reduce_terms(lambda part, _: part, x, NO_OPERAND, axis)
        return drop_reduced_axes(sums, axis, keepdims)
    if is_along_rows or (axis is None and x.flags.forc):  # A shortcut for the usual cases.
        return add_reduce(x, axis, dtype, None, keepdims)
    axes = checked_axes(axis, x.ndim)
    is_exact = np.dtype(x.dtype if dtype is None else dtype).kind in "iu"
    # NumPy is already accurate for ints, and along the trailing axes of a C-contiguous array.
    if is_exact or (x.flags.c_contiguous and min(axes) == x.ndim - len(axes)):
        return add_reduce(x, axis, dtype, None, keepdims)
    for each in sorted(axes, key=lambda i: -x.shape[i]):  # The longest first leaves the least.
        x = _sum_in_blocks(x, each, dtype)
    return x if keepdims else x.squeeze(axes)


def _sum_rows(x: Array) -> Array:
    """einsum is twice as quick as a reduction. Unlike BLAS, it sums each row in the same order."""
    length = x.shape[-1]
    rows = x.reshape(-1, length)
    if length <= _ROW:
        return np.einsum("ij->i", rows).reshape(x.shape[:-1])
    head, tail = _split_at(rows, 1, length - length % _ROW)
    parts = np.einsum("ijk->ij", head.reshape(len(rows), -1, _ROW))
    return (add_reduce(parts, -1) + np.einsum("ij->i", tail)).reshape(x.shape[:-1])


def sum_of_squares(x: Array) -> Array:
    """Along the last axis, which is kept. BLAS needs no array of the squares."""
    if x.shape[-1] > 16 * _ROW or x.strides[-1] != x.itemsize:
        return accurate_sum(x * x, -1, keepdims=True)
    return np.vecdot(x, x)[..., None]


def _split_at(x: Array, axis: int, at: int) -> tuple[Array, Array]:
    before = (slice(None),) * axis
    return x[(*before, slice(at))], x[(*before, slice(at, None))]


def _sum_in_blocks(x: Array, axis: int, dtype: Any) -> Array:
    """Sum blocks of 64, then blocks of those sums, so that no chain of additions is long."""
    length = x.shape[axis]
    if length <= SHORT_SUM or (x.strides[axis] == x.itemsize and x.flags.forc):
        return add_reduce(x, axis, dtype, None, True)
    head, tail = _split_at(x, axis, length - length % _BLOCK)
    blocks = head.reshape(*x.shape[:axis], length // _BLOCK, _BLOCK, *x.shape[axis + 1 :])
    sums = _sum_in_blocks(add_reduce(blocks, axis + 1, dtype), axis, dtype)
    sums += add_reduce(tail, axis, dtype, None, True)
    return sums


def reduce_terms(
    terms: Callable[[Array, Array], Array],
    x: Array,
    operand: Array,
    axis: Axes,
    combine: np.ufunc = np.add,
    **initial: float,
) -> Array:
    """Reduce ``terms(x, operand)`` along axes, which are kept, without holding all the terms.

    ``operand`` has the result's shape, or is 0-d. 16-bit floats reach ``terms`` as float32.
    """
    if x.size <= _SLAB:
        values = np.asarray(terms(upcast(x), operand))
        if combine is np.add:
            return np.asarray(accurate_sum(values, axis, keepdims=True))
        return _max_or_min(combine, values, axis, **initial)
    # Halve x along the axis with the largest stride, so that each half is compact in memory.
    split_axis = max(range(x.ndim), key=lambda i: (x.shape[i] > 1, abs(x.strides[i])))
    is_reduced = split_axis in checked_axes(axis, x.ndim)
    middle = x.shape[split_axis] // 2
    x1, x2 = _split_at(x, split_axis, middle)
    if is_reduced or operand.ndim == 0:
        operand1 = operand2 = operand
    else:
        operand1, operand2 = _split_at(operand, split_axis, middle)
    first = reduce_terms(terms, x1, operand1, axis, combine, **initial)
    second = reduce_terms(terms, x2, operand2, axis, combine, **initial)
    return combine(first, second) if is_reduced else np.concatenate([first, second], split_axis)


def _max_or_min(pick: np.ufunc, x: Array, axis: Axes, **initial: float) -> Array:
    """``pick.reduce``, with a faster route for many short rows, where NumPy's set-up dominates."""
    reduce: Callable[..., Array] = pick.reduce
    has_many_short_rows = x.ndim > 1 and 0 < x.shape[-1] <= min(_ROW, x.size // _MANY_ROWS)
    if not (has_many_short_rows and axis in (-1, x.ndim - 1) and x.flags.c_contiguous):
        return np.asarray(reduce(x, axis, None, None, True, **initial))
    rows = x.reshape(-1, x.shape[-1])
    if rows.shape[1] < LONG_ROW:
        picked = reduce(rows.T.copy(), 0)
    else:
        places = rows.argmax(1) if pick is np.maximum else rows.argmin(1)
        picked = rows.take(places + np.arange(0, x.size, rows.shape[1]))
    return picked.reshape(*x.shape[:-1], 1)


def extremum(pick: np.ufunc, x: Array, axis: Axes, **initial: float) -> Array:
    """The greatest or least along axes, which are kept, or ``initial`` where those are empty.

    16-bit floats give float32.
    """
    if x.size > _SLAB and is_narrow(x):
        return reduce_terms(lambda part, _: part, x, NO_OPERAND, axis, pick, **initial)
    return _max_or_min(pick, upcast(x), axis, **initial)


def scaled_up(x: Array, factor: float) -> Array:
    """x times a power of two. A product that is beyond the limit only by rounding is the limit."""
    result = np.array(x)
    limits = np.finfo(result.dtype)
    greatest = limits.max / factor
    for part in (result.real, result.imag) if result.dtype.kind == "c" else (result,):
        is_near = np.abs(part) <= greatest * (1 + _ROUNDING_ULPS * limits.eps)
        np.clip(part, -greatest, greatest, out=part, where=is_near)
        part *= factor
    return result


def without_overflow(average: Callable[[Array], Array], x: Array) -> Array:
    """``average(x)``, for a linear function whose sums may overflow where its results do not."""
    result = average(x)
    if math.isfinite(add_reduce(result, None)):
        return result
    return np.where(np.isfinite(result), result, scaled_up(average(x / HEADROOM), HEADROOM))


def drop_reduced_axes(result: Array, axis: Axes, keepdims: bool) -> Array:
    """Remove the reduced axes, which have size 1 in ``result``, unless ``keepdims``."""
    return result if keepdims else np.squeeze(result, axis)
