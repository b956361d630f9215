"""These ops join several tensors into one, or split one tensor into several."""

import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from numpy.lib.array_utils import normalize_axis_index

from ops.args import In, Input
from ops.casting import Array
from ops.dtype import STORED
from ops.errors import DispatchValueError, shown
from ops.infer import broadcast_shapes, checked_axis, same_size, shape_of_rank, with_size
from ops.library import _direct
from ops.library._grad import Namespace, Spec, Tensor, along, unchanged
from ops.library._rules import VIEW
from ops.library.views import moved_order
from ops.registry import builtin
from ops.spec import Shape, Size, TensorSpec, spec_of

_MAX_OUTPUTS = 1 << 20


def _known_shapes(arrays: Sequence[TensorSpec]) -> list[Shape]:
    if not arrays:
        raise DispatchValueError("arrays must hold at least one tensor.")
    shapes = [each.shape for each in arrays if each.shape is not None]
    same_size("the ranks of arrays", *map(len, shapes))
    return shapes


def _common_sizes(shapes: list[Shape], skip_axis: int | None = None) -> Shape:
    return tuple(
        None if axis == skip_axis else same_size(f"the sizes of arrays along axis {axis}", *sizes)
        for axis, sizes in enumerate(zip(*shapes, strict=True))
    )


def _sum_sizes(sizes: list[Size]) -> Size:
    known = [size for size in sizes if size is not None]
    return sum(known) if len(known) == len(sizes) else None


def infer_concat(arrays: Sequence[TensorSpec], axis: int | None) -> TensorSpec:
    """The spec of tensors joined along an axis."""
    if arrays and axis is None:
        return spec_of((_sum_sizes([each.size for each in arrays]),), arrays[0].dtype)
    shapes = _known_shapes(arrays)
    if not shapes or axis is None:
        return spec_of(None, arrays[0].dtype)
    axis = checked_axis(axis, len(shapes[0]))
    length = _sum_sizes([each.shape[axis] if each.shape else None for each in arrays])
    return spec_of(with_size(_common_sizes(shapes, skip_axis=axis), axis, length), arrays[0].dtype)


def _variant_concat(arrays: Sequence[TensorSpec], axis: int | None) -> Callable[..., Array] | None:
    return _direct.concatenate if axis == 0 else None


def _grad_concat(
    xp: Namespace, g: Tensor, arrays_spec: Sequence[Spec], axis: int | None
) -> list[Tensor]:
    parts, start = [], 0
    for spec in arrays_spec:
        stop = start + (spec.size if axis is None else spec.shape[axis])
        parts.append(xp.reshape(g[along(axis or 0, g.ndim, slice(start, stop))], spec.shape))
        start = stop
    return parts


@builtin(
    infer=infer_concat,
    dtypes=STORED,
    variant=_variant_concat,
    aliases=["Concat"],
    grad={"arrays": _grad_concat},
)
def concat(arrays: Sequence[In], /, *, axis: int | None = 0) -> Array:
    """Tensors joined along an axis that they have. With axis=None, they are flattened first."""
    return _direct.concatenate(arrays, axis)


def _infer_stack(arrays: Sequence[TensorSpec], axis: int) -> TensorSpec:
    shapes = _known_shapes(arrays)
    if not shapes:
        return spec_of(None, arrays[0].dtype)
    shape = _common_sizes(shapes)
    axis = checked_axis(axis, len(shape) + 1)
    return arrays[0].with_shape((*shape[:axis], len(arrays), *shape[axis:]))


@builtin(
    infer=_infer_stack,
    dtypes=STORED,
    aliases=["Stack"],
    grad={"arrays": lambda xp, g, axis: xp.unstack(g, axis=axis)},
)
def stack(arrays: Sequence[In], /, *, axis: int = 0) -> Array:
    """Tensors of one shape, joined along a new axis."""
    axis = normalize_axis_index(axis, arrays[0].ndim + 1)
    with_new_axis = (slice(None),) * axis + (None,)
    return _direct.concatenate([each[with_new_axis] for each in arrays], axis)


def _infer_split_by_sizes(x: TensorSpec, sizes: tuple[int, ...], axis: int) -> list[TensorSpec]:
    if not sizes or min(sizes) < 0:
        raise DispatchValueError(f"sizes must be one or more ints from 0 up, not {shown(sizes)}.")
    if x.shape is None:
        return [x] * len(sizes)
    axis = checked_axis(axis, len(x.shape))
    same_size(
        f"the size of x along axis {axis} and the sum of the sizes", x.shape[axis], sum(sizes)
    )
    return [spec_of(with_size(x.shape, axis, size), x.dtype) for size in sizes]


def _infer_split(x: TensorSpec, output_num: int | tuple[int, ...], axis: int) -> list[TensorSpec]:
    if isinstance(output_num, tuple):
        return _infer_split_by_sizes(x, output_num, axis)
    if not 1 <= output_num <= _MAX_OUTPUTS:
        raise DispatchValueError(
            f"output_num must be from 1 to {_MAX_OUTPUTS}, not {shown(output_num)}."
        )
    shape = x.shape
    if shape is not None:
        axis = checked_axis(axis, len(shape))
        size = shape[axis]
        if size and size % output_num:
            raise DispatchValueError(
                f"output_num {output_num} does not divide the size {size} of x along axis {axis}."
            )
        shape = with_size(shape, axis, None if size is None else size // output_num)
    return [spec_of(shape, x.dtype)] * output_num


def _split_keys(shape: Any, output_num: int | tuple[int, ...], axis: int) -> list[Any]:
    """The index of each part of a split."""
    sizes = output_num
    if isinstance(sizes, int):
        sizes = (shape[axis] // sizes,) * sizes
    before = (slice(None),) * (axis % len(shape))
    keys, start = [], 0
    for size in sizes:
        keys.append((*before, slice(start, start + size)))
        start += size
    return keys


def _variant_split(x: TensorSpec, output_num: int | tuple[int, ...], axis: int) -> Any:
    keys = _split_keys(x.shape, output_num, axis)
    if len(keys) == 1:  # For one key, itemgetter gives no tuple.
        return None
    take_parts = operator.itemgetter(*keys)
    return lambda x, output_num: take_parts(x)


@builtin(
    VIEW,
    infer=_infer_split,
    variant=_variant_split,
    grad={"x": lambda xp, g, axis: xp.concat(g, axis=axis)},
)
def split(x: In, /, output_num: int | tuple[int, ...], *, axis: int = 0) -> tuple[Array, ...]:
    """A tuple of views along an axis: output_num equal ones, or one for each of a list of sizes."""
    return tuple([x[key] for key in _split_keys(x.shape, output_num, axis)])


def _infer_unstack(x: TensorSpec, axis: int) -> list[TensorSpec] | None:
    if x.shape is None:
        return None
    axis = checked_axis(axis, len(x.shape))
    count = x.shape[axis]
    if count is None:
        return None
    if count > _MAX_OUTPUTS:
        raise DispatchValueError(f"x would give {count} tensors, and the limit is {_MAX_OUTPUTS}.")
    return [spec_of(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)] * count


@builtin(
    VIEW,
    infer=_infer_unstack,
    aliases=["Unstack"],
    grad={"x": lambda xp, g, axis: xp.stack(g, axis=axis)},
)
def unstack(x: In, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view for each index along an axis."""
    front = x.transpose(moved_order(x.ndim, axis, 0)) if axis else x
    return tuple([front[i, ...] for i in range(len(front))])


@_direct.cached
def _common_shape(*shapes: Shape | None) -> Any:
    """NumPy's own ``broadcast_shapes`` stops at rank 32."""
    common: Shape | None = ()
    for shape in shapes:
        common = broadcast_shapes(common, shape)
    return common


def _infer_broadcast_arrays(arrays: Sequence[TensorSpec]) -> list[TensorSpec]:
    shape = _common_shape(*[each.shape for each in arrays])
    return [spec_of(shape, each.dtype) for each in arrays]


@builtin(infer=_infer_broadcast_arrays, autocast="never", grad={"arrays": unchanged})
def broadcast_arrays(
    *arrays: Annotated[Any, Input(group=None, dtypes=STORED)],
) -> tuple[Array, ...]:
    """A copy of each tensor in their common shape, and in its own dtype."""
    shape = _common_shape(*[each.shape for each in arrays])
    return tuple([_direct.filled(shape, each) for each in arrays])


def _infer_meshgrid(arrays: Sequence[TensorSpec], indexing: str) -> list[TensorSpec]:
    sizes = [shape_of_rank(f"arrays[{i}]", each, 1)[0] for i, each in enumerate(arrays)]
    if indexing == "xy" and len(sizes) >= 2:
        sizes[0], sizes[1] = sizes[1], sizes[0]
    return [each.with_shape(sizes) for each in arrays]


def _grid_axes(count: int, indexing: str) -> Sequence[int]:
    """For each vector of ``meshgrid``, the axis along which it lies."""
    return (1, 0, *range(2, count)) if indexing == "xy" and count > 1 else range(count)


def _grad_meshgrid(xp: Namespace, g: Sequence[Tensor], indexing: str) -> list[Tensor]:
    axes = _grid_axes(len(g), indexing)
    others = [tuple(axis for axis in axes if axis != own) for own in axes]
    return [xp.sum(each, axis=axis) for each, axis in zip(g, others, strict=True)]


@builtin(infer=_infer_meshgrid, autocast="never", grad={"arrays": _grad_meshgrid})
def meshgrid(*arrays: In, indexing: Literal["xy", "ij"] = "xy") -> tuple[Array, ...]:
    """A grid of coordinates for each vector. "xy" swaps the first two axes, as plots do."""
    axes = _grid_axes(len(arrays), indexing)
    shape = tuple([len(arrays[axis]) for axis in axes])
    grids = []
    for vector, axis in zip(arrays, axes, strict=True):
        later_axes = (1,) * (len(axes) - 1 - axis)
        grids.append(_direct.filled(shape, vector.reshape(len(vector), *later_axes)))
    return tuple(grids)
