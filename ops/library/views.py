"""These ops return a view of the same memory, in another shape or order."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError, shown
from ops.infer import (
    Axes,
    check_fits,
    check_min_rank,
    checked_axes,
    checked_axis,
    checked_shape,
    infer_along_axis,
    same_size,
)
from ops.library import _direct
from ops.library._grad import unchanged
from ops.library._rules import VIEW
from ops.registry import builtin
from ops.spec import TensorSpec, element_count, spec_of


def _infer_reshape(x: TensorSpec, shape: int | tuple[int, ...]) -> TensorSpec:
    sizes = (shape,) if isinstance(shape, int) else shape
    if sizes.count(-1) > 1:
        raise DispatchValueError(f"shape {shown(shape)} may leave one size open as -1, not more.")
    if min(sizes, default=0) < -1:
        raise DispatchValueError(f"shape {shown(shape)} has a negative size other than -1.")
    given = element_count(checked_shape([1 if size == -1 else size for size in sizes])) or 0
    count = x.size
    if -1 in sizes:
        fits = given != 0 and (count is None or count % given == 0)
    else:
        fits = count is None or count == given
    if not fits:
        elements = "an unknown number of" if count is None else count
        raise DispatchValueError(f"shape {shown(shape)} does not fit the {elements} elements of x.")
    rest = None if count is None else count // (given or 1)
    return spec_of(tuple([rest if size == -1 else size for size in sizes]), x.dtype)


def _variant_reshape(x: TensorSpec, shape: Any, copy: bool | None) -> Callable[..., Array] | None:
    return np.ndarray.reshape if copy is None else None


_RESHAPED = {"x": lambda xp, g, x_spec: xp.reshape(g, x_spec.shape)}


@builtin(VIEW, infer=_infer_reshape, variant=_variant_reshape, aliases=["Reshape"], grad=_RESHAPED)
def reshape(x: In, /, shape: int | tuple[int, ...], *, copy: bool | None = None) -> Array:
    """The same elements in another shape, where one size may be -1. A view if one is possible."""
    if copy is None:
        return x.reshape(shape)
    if copy:
        return x.copy().reshape(shape)
    result = x.reshape(shape)
    if x.size and not np.may_share_memory(result, x):
        raise DispatchValueError(f"copy is False, but the strides of x allow no view as {shape}.")
    return result


def _infer_permute_dims(x: TensorSpec, axes: tuple[int, ...]) -> TensorSpec:
    shape = (None,) * len(axes) if x.shape is None else x.shape
    if len(axes) != len(shape):
        raise DispatchValueError(
            f"axes {shown(axes)} must name each of the {len(shape)} axes of x."
        )
    return spec_of(tuple([shape[i] for i in checked_axes(axes, len(shape), "axes")]), x.dtype)


@builtin(
    VIEW,
    infer=_infer_permute_dims,
    aliases=["Transpose"],
    grad={"x": lambda xp, g, axes: xp.moveaxis(g, tuple(range(g.ndim)), axes)},
)
def permute_dims(x: In, /, axes: tuple[int, ...]) -> Array:
    """A view with the axes in another order."""
    return x.transpose(axes)


def _infer_matrix_transpose(x: TensorSpec) -> TensorSpec:
    check_min_rank("x", x, 2)
    if x.shape is None:
        return spec_of(None, x.dtype)
    return spec_of((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype)


@builtin(
    VIEW,
    infer=_infer_matrix_transpose,
    aliases=["linalg.matrix_transpose"],
    grad={"x": lambda g: g.mT},
)
def matrix_transpose(x: In, /) -> Array:
    """A view with the last two axes swapped."""
    return x.swapaxes(-1, -2)


def _infer_swapaxes(x: TensorSpec, axis1: int, axis2: int) -> TensorSpec:
    if x.shape is None:
        return x
    sizes = list(x.shape)
    i, j = checked_axis(axis1, len(sizes), "axis1"), checked_axis(axis2, len(sizes), "axis2")
    sizes[i], sizes[j] = sizes[j], sizes[i]
    return spec_of(tuple(sizes), x.dtype)


@builtin(
    VIEW,
    infer=_infer_swapaxes,
    grad={"x": lambda xp, g, axis1, axis2: xp.swapaxes(g, axis1, axis2)},
)
def swapaxes(x: In, /, axis1: int, axis2: int) -> Array:
    """A view with two axes swapped, as PyTorch's transpose gives."""
    return x.swapaxes(axis1, axis2)


IntOrInts = int | tuple[int, ...]


@_direct.cached
def moved_order(rank: int, source: IntOrInts, destination: IntOrInts) -> tuple[int, ...]:
    """The permutation of the axes that ``moveaxis`` makes."""
    moved = checked_axes(source, rank, "source")
    places = checked_axes(destination, rank, "destination")
    same_size("the lengths of source and destination", len(moved), len(places))
    order = [axis for axis in range(rank) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return tuple(order)


def _infer_moveaxis(x: TensorSpec, source: IntOrInts, destination: IntOrInts) -> TensorSpec:
    if x.shape is None:
        return x
    return _infer_permute_dims(x, moved_order(len(x.shape), source, destination))


@builtin(
    VIEW,
    infer=_infer_moveaxis,
    grad={"x": lambda xp, g, source, destination: xp.moveaxis(g, destination, source)},
)
def moveaxis(x: In, source: IntOrInts, destination: IntOrInts, /) -> Array:
    """A view with some axes moved, and the others in their order."""
    return x.transpose(moved_order(x.ndim, source, destination))


def _infer_expand_dims(x: TensorSpec, axis: IntOrInts) -> TensorSpec:
    if x.shape is None:
        return x
    rank = len(x.shape) + (1 if isinstance(axis, int) else len(axis))
    new, sizes = checked_axes(axis, rank), iter(x.shape)
    return x.with_shape([1 if i in new else next(sizes) for i in range(rank)])


@builtin(VIEW, infer=_infer_expand_dims, aliases=["ExpandDims"], grad=_RESHAPED)
def expand_dims(x: In, /, axis: IntOrInts = 0) -> Array:
    """A view with new axes of size 1, at these positions of the result."""
    if isinstance(axis, tuple):
        return np.expand_dims(x, axis)
    shape = list(x.shape)
    shape.insert(normalize_axis_index(axis, x.ndim + 1), 1)
    return x.reshape(shape)


def _infer_squeeze(x: TensorSpec, axis: IntOrInts) -> TensorSpec:
    if x.shape is None:
        return x
    gone = checked_axes(axis, len(x.shape))
    for i in gone:
        if x.shape[i] not in (1, None):
            raise DispatchValueError(f"axis {i} of x has size {x.shape[i]}, and only 1 can go.")
    return spec_of(tuple([size for i, size in enumerate(x.shape) if i not in gone]), x.dtype)


@builtin(VIEW, infer=_infer_squeeze, grad=_RESHAPED)
def squeeze(x: In, /, axis: IntOrInts) -> Array:
    """A view without some axes of size 1."""
    return x.squeeze(axis)


@builtin(
    VIEW,
    infer=infer_along_axis,
    aliases=["ReverseV2"],
    grad={"x": lambda xp, g, axis: xp.flip(g, axis=axis)},
)
def flip(x: In, /, *, axis: Axes = None) -> Array:
    """A view in reverse order along some axes, or along all."""
    return np.flip(x, axis) if x.ndim else x[...]


def _infer_broadcast_to(x: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    check_fits("x", x.shape, checked_shape(shape))
    return spec_of(shape, x.dtype)


@builtin(VIEW, infer=_infer_broadcast_to, aliases=["BroadcastTo"], grad={"x": unchanged})
def broadcast_to(x: In, /, shape: tuple[int, ...]) -> Array:
    """A read-only view that repeats x to fill a shape."""
    if not shape or min(shape) < 0:  # An iterator would infer such a shape from x.
        return np.broadcast_to(x, shape)
    flags: Any = ("multi_index", "zerosize_ok")
    return np.nditer(x, flags, None, None, "C", "safe", None, shape).itviews[0]
