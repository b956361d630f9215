"""These ops write or add elements at the positions that an index tensor gives along an axis."""

import math
from typing import Any

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError
from ops.infer import Axes, checked_axis, same_size
from ops.library import _direct
from ops.library._grad import Namespace, Spec, Tensor, crop_or_pad, unchanged
from ops.library._rules import MOVING, Fill, Indices, as_fill
from ops.library._summation import SHORT_SUM
from ops.library.indexing import check_bounds
from ops.registry import builtin
from ops.spec import TensorSpec


def _infer_scatter_add(x: TensorSpec, axis: int, index: TensorSpec, src: TensorSpec) -> TensorSpec:
    ranks = [each.ndim for each in (x, index, src)]
    if (rank := same_size("the ranks of x, index and src", *ranks)) is not None:
        axis = checked_axis(axis, rank)
    for name, spec in (("src", src), ("x", x)):
        for i, (n, limit) in enumerate(zip(index.shape or (), spec.shape or (), strict=False)):
            is_scatter_axis = name == "x" and i == axis
            if n is not None and limit is not None and n > limit and not is_scatter_axis:
                raise DispatchValueError(f"index is longer than {name} along axis {i}.")
    return x


def _gather(xp: Namespace, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """For each element of index, the one of x that it names."""
    lanes = [slice(None if i == axis % x.ndim else size) for i, size in enumerate(index.shape)]
    return xp.take_along_axis(x[tuple(lanes)], index, axis=axis)


def _grad_scatter_add_src(
    xp: Namespace, g: Tensor, axis: int, index: Tensor, src_spec: Spec
) -> Tensor:
    return crop_or_pad(xp, _gather(xp, g, axis, index), src_spec.shape)


def _lane_starts(shape: tuple[int, ...], lanes: tuple[int, ...], axis: int) -> Array:
    """The flat position, in an array of a shape, at which each lane along an axis starts."""
    starts = np.zeros((), np.intp)
    for other, size in enumerate(lanes):
        if other != axis:
            steps = np.arange(size) * math.prod(shape[other + 1 :])
            starts = starts + steps.reshape(size, *(1,) * (len(shape) - 1 - other))
    return starts


@_direct.cached
def _few_lane_starts(shape: tuple[int, ...], lanes: tuple[int, ...], axis: int) -> Array:
    """``_lane_starts`` for each element, so that adding them needs no broadcast."""
    return _direct.filled(lanes, _lane_starts(shape, lanes, axis))


def _flat_indices_and_values(x: Array, axis: int, index: Array, src: Array) -> tuple[Array, Array]:
    """The flat positions in x, and the elements of src that go there."""
    axis %= x.ndim
    check_bounds("index", index, axis, x.shape[axis], allow_negative=False)
    starts = _few_lane_starts if index.size <= _direct.SMALL else _lane_starts
    places = index.astype(np.intp)
    if axis < x.ndim - 1:
        places *= math.prod(x.shape[axis + 1 :])
    places += starts(x.shape, index.shape, axis)
    if src.ndim and src.shape != index.shape:
        src = src[tuple(map(slice, index.shape))]
    return places.ravel(), src.ravel() if src.ndim else src


def _whole_axes(x: Any, axis: int, index: Any, src: Any) -> Axes:
    """The axis, and those along which the inputs' sizes differ."""
    shapes = [each.shape for each in (x, index, src) if each.shape]
    differing = (i for i, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1)
    return tuple({axis % x.ndim, *differing})


@builtin(
    infer=_infer_scatter_add,
    widen=True,
    whole_axes=_whole_axes,
    aliases=["ScatterAddExt"],
    grad={"x": unchanged, "src": _grad_scatter_add_src},
)
def scatter_add(x: In, axis: int, index: Indices, src: In) -> Array:
    """A copy of x, with each element of src added where index says along an axis."""
    places, terms = _flat_indices_and_values(x, axis, index, src)
    is_long = x.dtype == np.float32 and index.shape[axis] > SHORT_SUM  # np.add.at sums naively.
    result = x.astype(np.float64 if is_long else x.dtype, "C")
    np.add.at(result.ravel(), places, terms.astype(result.dtype, copy=False))
    return result.astype(x.dtype, copy=False)


def _infer_scatter(x: TensorSpec, axis: int, index: TensorSpec, src: TensorSpec) -> TensorSpec:
    return _infer_scatter_add(x, axis, index, index if src.shape == () else src)


def _grad_scatter_src(xp: Namespace, g: Tensor, axis: int, index: Tensor, src_spec: Spec) -> Tensor:
    """Where an index repeats, the last element wins."""
    order = xp.reshape(xp.arange(index.size), index.shape)
    winners = _gather(xp, xp.scatter(xp.full(g.shape, -1), axis, index, order), axis, index)
    gradient = xp.where(winners == order, _gather(xp, g, axis, index), 0)
    return crop_or_pad(xp, gradient, src_spec.shape) if src_spec.shape else gradient


@builtin(
    MOVING,
    infer=_infer_scatter,
    whole_axes=_whole_axes,
    aliases=["Scatter"],
    grad={"x": lambda xp, g, axis, index: xp.scatter(g, axis, index, 0), "src": _grad_scatter_src},
)
def scatter(x: In, axis: int, index: Indices, src: Fill) -> Array:
    """A copy of x, with each element of src, or one number, put where index says along an axis."""
    places, values = _flat_indices_and_values(x, axis, index, src)
    result = x.copy()
    result.ravel()[places] = as_fill("src", values, x)
    return result
