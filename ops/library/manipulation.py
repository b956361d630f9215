"""Ops that rearrange, join and split. Those that can, return views."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError, shown
from ops.infer import checked_axes, checked_axis, checked_shape, same_size, with_size
from ops.library._rules import direct
from ops.registry import builtin
from ops.spec import Shape, Size, TensorSpec, element_count, spec_of

_MOST_OUTPUTS = 1 << 20
_concatenate = direct(np.concatenate)


def _reshaped(x: TensorSpec, shape: int | tuple[int, ...]) -> TensorSpec:
    sizes = (shape,) if isinstance(shape, int) else shape
    if sizes.count(-1) > 1:
        raise DispatchValueError(f"shape {shown(shape)} may leave one size open as -1, not more.")
    if min(sizes, default=0) < -1:
        raise DispatchValueError(f"shape {shown(shape)} has a negative size other than -1.")
    given = element_count(checked_shape([1 if size == -1 else size for size in sizes])) or 0
    count = x.size
    fits = count in (None, given) if -1 not in sizes else given and (count or 0) % given == 0
    if not fits:
        elements = "an unknown number of" if count is None else count
        raise DispatchValueError(f"shape {shown(shape)} does not fit the {elements} elements of x.")
    rest = None if count is None else count // (given or 1)
    return spec_of(tuple([rest if size == -1 else size for size in sizes]), x.dtype)


@builtin(infer=_reshaped, view=True, aliases=["Reshape"])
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


def _permuted(x: TensorSpec, axes: tuple[int, ...]) -> TensorSpec:
    shape = (None,) * len(axes) if x.shape is None else x.shape
    if len(axes) != len(shape):
        raise DispatchValueError(
            f"axes {shown(axes)} must name each of the {len(shape)} axes of x."
        )
    return spec_of(tuple([shape[i] for i in checked_axes(axes, len(shape), "axes")]), x.dtype)


@builtin(infer=_permuted, view=True, aliases=["Transpose"])
def permute_dims(x: In, /, axes: tuple[int, ...]) -> Array:
    """A view with the axes in another order."""
    return x.transpose(axes)


def _known_shapes(arrays: Sequence[TensorSpec]) -> list[Shape]:
    if not arrays:
        raise DispatchValueError("arrays must hold at least one tensor.")
    shapes = [each.shape for each in arrays if each.shape is not None]
    same_size("the ranks of arrays", *map(len, shapes))
    return shapes


def _common_sizes(shapes: list[Shape], but: int | None = None) -> Shape:
    return tuple(
        None if axis == but else same_size(f"the sizes of arrays along axis {axis}", *sizes)
        for axis, sizes in enumerate(zip(*shapes, strict=True))
    )


def _added(sizes: list[Size]) -> Size:
    return None if None in sizes else sum(filter(None, sizes))


def _joined(arrays: Sequence[TensorSpec], axis: int | None) -> TensorSpec:
    if arrays and axis is None:
        return spec_of((_added([each.size for each in arrays]),), arrays[0].dtype)
    shapes = _known_shapes(arrays)
    if not shapes or axis is None:
        return spec_of(None, arrays[0].dtype)
    axis = checked_axis(axis, len(shapes[0]))
    length = _added([each.shape[axis] if each.shape else None for each in arrays])
    return spec_of(with_size(_common_sizes(shapes, but=axis), axis, length), arrays[0].dtype)


@builtin(infer=_joined, aliases=["Concat"])
def concat(arrays: Sequence[In], /, *, axis: int | None = 0) -> Array:
    """Tensors joined along an axis that they have. With axis=None, they are flattened first."""
    return _concatenate(arrays, axis)


def _stacked(arrays: Sequence[TensorSpec], axis: int) -> TensorSpec:
    shapes = _known_shapes(arrays)
    if not shapes:
        return spec_of(None, arrays[0].dtype)
    shape = _common_sizes(shapes)
    axis = checked_axis(axis, len(shape) + 1)
    return arrays[0].with_shape((*shape[:axis], len(arrays), *shape[axis:]))


@builtin(infer=_stacked, aliases=["Stack"])
def stack(arrays: Sequence[In], /, *, axis: int = 0) -> Array:
    """Tensors of one shape, joined along a new axis."""
    return np.stack(arrays, axis)


def _parts(x: TensorSpec, output_num: int, axis: int) -> list[TensorSpec]:
    if not 1 <= output_num <= _MOST_OUTPUTS:
        raise DispatchValueError(
            f"output_num must be from 1 to {_MOST_OUTPUTS}, not {shown(output_num)}."
        )
    shape = x.shape
    if shape is not None:
        axis = checked_axis(axis, len(shape))
        size = shape[axis]
        if size and size % output_num:
            raise DispatchValueError(
                f"output_num {output_num} does not divide the size {size} of x along axis {axis}."
            )
        shape = with_size(shape, axis, size and size // output_num)
    return [spec_of(shape, x.dtype)] * output_num


@builtin(infer=_parts, view=True, aliases=["Split"])
def split(x: In, /, output_num: int, *, axis: int = 0) -> Any:
    """A tuple of output_num equal views along an axis. With an output_num of 1, one Tensor."""
    step, before = x.shape[axis] // output_num, (slice(None),) * (axis % x.ndim)
    parts = [x[(*before, slice(i * step, (i + 1) * step))] for i in range(output_num)]
    return parts if output_num > 1 else parts[0]
