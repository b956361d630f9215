"""Sums that are as accurate along any axis as NumPy's are along the contiguous one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.casting import Array
from ops.infer import Axes

_BLOCK = 64
_SHORT = 2 * _BLOCK
_SLAB = 1 << 18  # Elements whose terms stay in the processor's cache.
_add_reduce: Callable[..., Array] = np.add.reduce  # Positional arguments are the quickest.


def axes_of(x: Array, axis: Axes) -> tuple[int, ...]:
    """The axes that ``axis`` names, counted from the front. Inference has checked them."""
    if axis is None:
        return tuple(range(x.ndim))
    return (axis % x.ndim,) if isinstance(axis, int) else tuple([each % x.ndim for each in axis])


def count_along(x: Array, axis: Axes) -> int:
    """How many elements go into each result of a reduction."""
    return math.prod([x.shape[each] for each in axes_of(x, axis)])


def accurate_sum(x: Array, axis: Axes, keepdims: bool = False, dtype: Any = None) -> Array:
    """The sum, accumulated in ``dtype``.

    NumPy sums pairwise along the axis that is contiguous, and one by one along the others, where
    the error grows with the length: float32 ones stall at 2**24.
    """
    if x.size <= _SHORT or (axis is None and x.flags.forc) or axis == ():
        return _add_reduce(x, axis, dtype, None, keepdims)
    axes = axes_of(x, axis)
    is_exact = np.dtype(x.dtype if dtype is None else dtype).kind in "iu"
    if is_exact or (x.flags.c_contiguous and min(axes) == x.ndim - len(axes)):
        return _add_reduce(x, axis, dtype, None, keepdims)
    for each in sorted(axes, key=lambda i: -x.shape[i]):  # The longest first leaves the least.
        x = _sum_in_blocks(x, each, dtype)
    return x if keepdims else x.squeeze(axes)


def _split_at(x: Array, axis: int, at: int) -> tuple[Array, Array]:
    before = (slice(None),) * axis
    return x[(*before, slice(at))], x[(*before, slice(at, None))]


def _sum_in_blocks(x: Array, axis: int, dtype: Any) -> Array:
    """Sum blocks of 64, then blocks of those sums, so that no chain of additions is long."""
    length = x.shape[axis]
    if length <= _SHORT or (x.strides[axis] == x.itemsize and x.flags.forc):
        return _add_reduce(x, axis, dtype, None, True)
    head, tail = _split_at(x, axis, length - length % _BLOCK)
    blocks = head.reshape(*x.shape[:axis], length // _BLOCK, _BLOCK, *x.shape[axis + 1 :])
    sums = _sum_in_blocks(_add_reduce(blocks, axis + 1, dtype), axis, dtype)
    sums += _add_reduce(tail, axis, dtype, None, True)
    return sums


def reduce_terms(
    terms: Callable[[Array, Array], Array],
    x: Array,
    operand: Array,
    axis: Axes,
    combine: np.ufunc = np.add,
    **initial: float,
) -> Array:
    """Reduce ``terms(x, beside)`` along axes, which are kept, without ever holding all the terms.

    ``beside`` has the result's shape, or is 0-d. 16-bit floats reach ``terms`` as float32.
    """
    if x.size <= _SLAB:
        own = np.asarray(terms(x.astype(np.float32) if x.itemsize == 2 else x, operand))
        reduce: Callable[..., Array] = combine.reduce
        folded = (
            accurate_sum(own, axis, True)
            if combine is np.add
            else reduce(own, axis, keepdims=True, **initial)
        )
        return np.asarray(folded)
    cut = max(range(x.ndim), key=lambda i: (x.shape[i] > 1, abs(x.strides[i])))
    is_reduced = cut in axes_of(x, axis)
    middle = x.shape[cut] // 2
    others = (
        (operand, operand) if is_reduced or not operand.ndim else _split_at(operand, cut, middle)
    )
    first, second = (
        reduce_terms(terms, half, other, axis, combine, **initial)
        for half, other in zip(_split_at(x, cut, middle), others, strict=True)
    )
    return combine(first, second) if is_reduced else np.concatenate([first, second], cut)


def drop_reduced_axes(result: Array, axis: Axes, keepdims: bool) -> Array:
    """A reduction's result without the axes that it kept, unless ``keepdims``."""
    return result if keepdims else np.squeeze(result, axis)
