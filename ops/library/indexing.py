"""These ops read or write elements by index, as ``x[key]``, ``x[key] = y`` and ``take`` do."""

import operator
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numpy import ndarray

from ops.args import In, Input
from ops.casting import Array, cast
from ops.dtype import STORED, from_numpy, int64
from ops.errors import DispatchError, DispatchIndexError, DispatchValueError, reraise_if_from_signal
from ops.infer import (
    Axes,
    broadcast_shapes,
    check_fits,
    checked_axis,
    checked_shape,
    same_size,
    shape_of_rank,
    with_size,
)
from ops.library import _direct
from ops.library._grad import Namespace, Spec, Tensor, add_at, along, grad_of_copy
from ops.library._index_shape import axes_indexed, out_of_bounds, selected_shape
from ops.library._rules import MOVING, VIEW, Indices, Written
from ops.library._summation import SHORT_SUM
from ops.registry import builtin
from ops.spec import MAX_RANK, TensorSpec, shape_text, spec_of
from ops.whole_axes import along_axis

Key = Annotated[Any, Input(group=None, reads="index")]


def _infer_getitem(x: TensorSpec, key: tuple[Any, ...]) -> TensorSpec:
    return spec_of(selected_shape(x.shape, key), x.dtype)


def _variant_getitem(x: TensorSpec, key: tuple[Any, ...]) -> Callable[..., Array] | None:
    """Plain ``x[key]``, unless the key holds an array or may select a single element."""
    kinds = list(map(type, key))
    may_be_scalar = kinds.count(int) == x.ndim
    return None if may_be_scalar or TensorSpec in kinds else operator.getitem


def _whole_axes_getitem(x: Any, key: tuple[Any, ...]) -> dict[str, Axes]:
    """Every axis but those that the key takes in full, with ``:`` or ``...``."""
    whole: list[int] = []
    axis = 0
    for part in key:
        width = x.ndim - sum(map(axes_indexed, key)) if part is ... else axes_indexed(part)
        if part is not ... and part != slice(None):
            whole += range(axis, axis + width)
        axis += width
    return {"x": tuple(whole)}


@builtin(
    VIEW,
    infer=_infer_getitem,
    variant=_variant_getitem,
    whole_axes=_whole_axes_getitem,
    grad={"x": lambda xp, g, x_spec, key: add_at(xp, g, key, x_spec.shape)},
)
def getitem(x: In, key: Key, /) -> Array:
    """x[key], by NumPy's rules. Ints and slices give a view; arrays and masks give a copy."""
    try:
        result = x[key]
    except IndexError as error:
        reraise_if_from_signal(error)
        raise _index_error(x, key) from None
    # For one element NumPy gives a scalar, unless the key ends in an ellipsis.
    return result if type(result) is ndarray else x[(*key, ...)]


def _infer_setitem(x: TensorSpec, key: tuple[Any, ...], value: TensorSpec) -> None:
    target, shape = selected_shape(x.shape, key), value.shape
    if target is not None and shape is not None:
        while len(shape) > len(target) and shape[0] in (1, None):
            shape = shape[1:]
        check_fits("value", shape, target)


def _add_rows(zeros: Array, indices: Array, rows: Array) -> None:
    """Add rows at indices. ``np.add.at`` sums naively, so long float32 sums are made in float64."""
    count, width = zeros.shape
    if rows.dtype == np.float32 and len(indices) > SHORT_SUM:
        chosen, inverse, repeats = np.unique(
            indices % count, return_inverse=True, return_counts=True
        )
        if repeats.max() > SHORT_SUM:
            sums = np.zeros((len(chosen), width))
            _add_rows(sums, inverse, rows.astype(np.float64))
            zeros[chosen] = sums
            return
    places = indices[:, None] * width + np.arange(width)
    np.add.at(zeros.ravel(), places.ravel(), rows.ravel())


def _infer_add_at(values: TensorSpec, key: tuple[Any, ...], shape: tuple[int, ...]) -> TensorSpec:
    check_fits("values", values.shape, selected_shape(checked_shape(shape), key))
    return spec_of(shape, values.dtype)


@builtin(
    infer=_infer_add_at,
    widen=True,
    autocast="never",
    grad={"values": lambda g, key: g[key]},
    name="add_at",
)
def add_at_key(values: In, key: Key, shape: tuple[int, ...], /) -> Array:
    """Zeros of a shape, with values added where key selects: the gradient of x[key]."""
    result = np.zeros(shape, values.dtype)
    indices = [each for each in key if isinstance(each, ndarray) and each.dtype != np.bool_]
    try:
        if not indices:  # Then no element is selected twice.
            result[key] = values
        elif len(key) == 1 and result.size:  # Whole rows. NumPy is far quicker on a flat array.
            width = result.size // len(result)
            check_bounds("key", indices[0], 0, len(result))
            selected = (*indices[0].shape, *shape[1:])
            rows = values if values.shape == selected else np.broadcast_to(values, selected)
            _add_rows(result.reshape(-1, width), indices[0].astype(np.intp).ravel(), rows)
        elif values.dtype == np.float32 and max(each.size for each in indices) > SHORT_SUM:
            wide = np.zeros(shape)  # np.add.at sums naively, and the sums may be long.
            np.add.at(wide, key, values.astype(np.float64))
            result[...] = wide
        else:
            np.add.at(result, key, values)
    except IndexError as error:
        reraise_if_from_signal(error)
        raise _index_error(result, key) from None
    except ValueError as error:  # How much a mask selects is known only now.
        reraise_if_from_signal(error)
        raise DispatchValueError("values does not broadcast to what key selects.") from None
    return result


def _grad_setitem(g: Tensor, key: tuple[Any, ...]) -> Tensor:
    rest = g.copy()
    rest[key] = 0
    return rest


def _grad_setitem_value(xp: Namespace, g: Tensor, key: tuple[Any, ...]) -> Tensor:
    """Where an index repeats, the last write wins."""
    selected = g[key]
    if all(getattr(each, "dtype", xp.bool) is xp.bool for each in key):
        return selected
    order = xp.reshape(xp.arange(selected.size), selected.shape)
    winners = xp.full(g.shape, -1)
    winners[key] = order
    return xp.where(winners[key] == order, selected, 0)


@builtin(
    infer=_infer_setitem,
    dtypes=STORED,
    narrows=True,
    grad={"x": _grad_setitem, "value": _grad_setitem_value},
)
def setitem(x: Written, key: Key, value: In, /) -> None:
    """x[key] = value. A wider float is rounded to the dtype of x."""
    while value.ndim and len(value) == 1:  # NumPy takes leading ones with some keys only.
        value = value[0, ...]
    try:
        write(x, key, value)
    except IndexError as error:
        reraise_if_from_signal(error)
        raise _index_error(x, key) from None
    except (TypeError, ValueError) as error:  # How much a mask selects is known only now.
        reraise_if_from_signal(error)
        raise DispatchValueError(
            f"value has shape {shape_text(value.shape)}, which does not broadcast to the "
            f"{shape_text(x[key].shape)} that key selects."
        ) from None


def write(x: Array, key: Any, value: Array) -> None:
    """``x[key] = value``, as if value were read first. NumPy misses overlaps of vectors."""
    if value.dtype != x.dtype:
        value = cast(value, from_numpy(x.dtype))
    elif value.ndim == 1 and _direct.may_share_memory(x, value):
        value = value.copy()
    x[key] = value


def _index_error(x: Array, key: tuple[Any, ...]) -> DispatchError:
    """Explain NumPy's IndexError for a key that passed inference: its values must be wrong."""
    widths = [axes_indexed(part) for part in key]
    axis = 0
    for part, width in zip(key, widths, strict=True):
        if isinstance(part, ndarray) and part.dtype != np.bool_ and axis < x.ndim:
            check_bounds("key", part, axis, x.shape[axis])
        axis += x.ndim - sum(widths) if part is ... else width
    return DispatchIndexError("the masks and arrays in key select different numbers of elements.")


def _least_and_greatest(indices: Array) -> tuple[int, int]:
    if indices.size > _direct.FEW:
        return int(indices.min()), int(indices.max())
    ordered = indices.ravel().tolist()
    ordered.sort()
    return ordered[0], ordered[-1]


def check_bounds(
    name: str, indices: Array, axis: int, size: int, allow_negative: bool = True
) -> None:
    """Refuse indices that are out of bounds for an axis. Negative ones count from its end."""
    if not indices.size:
        return
    lowest = -size if allow_negative else 0
    for index in _least_and_greatest(indices):
        if not lowest <= index < size:
            raise out_of_bounds(name, index, axis, size)


def _infer_take(x: TensorSpec, indices: TensorSpec, axis: int | None) -> TensorSpec:
    if x.shape is None:
        return spec_of(None, x.dtype)
    if axis is None and len(x.shape) != 1:
        raise DispatchValueError(f"axis must be given, since x has rank {len(x.shape)}, not 1.")
    axis = checked_axis(axis or 0, len(x.shape))
    if indices.shape is None:
        return spec_of(None, x.dtype)
    return x.with_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _grad_take(xp: Namespace, g: Tensor, x_spec: Spec, indices: Tensor, axis: int | None) -> Tensor:
    return add_at(xp, g, along(axis or 0, x_spec.ndim, indices), x_spec.shape)


def _whole_axes_take(x: Any, indices: Any, axis: int | None) -> dict[str, Axes]:
    """Either input could be cut, but not both. The larger one is."""
    return {"indices": ()} if indices.size > x.size else {"x": axis or 0}


@builtin(
    MOVING,
    infer=_infer_take,
    whole_axes=_whole_axes_take,
    aliases=["Gather"],
    grad={"x": _grad_take},
)
def take(x: In, indices: Indices, /, *, axis: int | None = None) -> Array:
    """The elements at indices along an axis, which the axes of indices replace."""
    axis = (axis or 0) % x.ndim
    check_bounds("indices", indices, axis, x.shape[axis])
    return x.take(indices.astype(np.intp, copy=False), axis)


def _infer_take_along_axis(x: TensorSpec, indices: TensorSpec, axis: int) -> TensorSpec:
    if x.shape is None or indices.shape is None:
        return spec_of(None, x.dtype)
    same_size("the ranks of x and indices", len(x.shape), len(indices.shape))
    axis = checked_axis(axis, len(x.shape))
    return spec_of(broadcast_shapes(with_size(x.shape, axis, 1), indices.shape), x.dtype)


def grad_take_along_axis(
    xp: Namespace, g: Tensor, x_spec: Spec, indices: Tensor, axis: int
) -> Tensor:
    """Each element of g, added where its index says."""
    axis %= x_spec.ndim
    if indices.shape == g.shape == with_size(x_spec.shape, axis, g.shape[axis]) and g.size:
        places = xp.astype(indices, xp.int64) % x_spec.shape[axis]  # Nothing was broadcast.
        return xp.scatter_add(xp.zeros(x_spec.shape, dtype=g.dtype), axis, places, g)
    return grad_of_copy(xp, g, x_spec, lambda x: xp.take_along_axis(x, indices, axis=axis))


@builtin(
    MOVING,
    infer=_infer_take_along_axis,
    whole_axes=along_axis,
    grad={"x": grad_take_along_axis},
)
def take_along_axis(x: In, indices: Indices, /, *, axis: int = -1) -> Array:
    """For each lane of x along an axis, the elements at that lane's indices."""
    check_bounds("indices", indices, axis % x.ndim, x.shape[axis])
    return take_along_any_rank(x, indices.astype(np.intp, copy=False), axis)


@_direct.cached
def _lane_indices(shape: tuple[int, ...], axis: int) -> tuple[Any, Any]:
    """The index arrays that select each lane along an axis: those before the axis, and after."""
    grids = np.indices(shape, sparse=True)
    return grids[:axis], grids[axis + 1 :]


def take_along_any_rank(x: Array, indices: Array, axis: int) -> Array:
    """``np.take_along_axis``, which fails at the maximum rank unless axes of size 1 are removed."""
    axis %= x.ndim
    if x.ndim < MAX_RANK and 0 < x.size <= _direct.SMALL:
        before, after = _lane_indices(x.shape, axis)
        return x[(*before, indices, *after)]
    if x.ndim < MAX_RANK:
        return np.take_along_axis(x, indices, axis)
    shape: Any = broadcast_shapes(with_size(x.shape, axis, 1), indices.shape)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    ones = tuple(i for i, size in enumerate(shape) if size == 1 and i != axis)
    axis -= sum(i < axis for i in ones)
    return np.take_along_axis(x.squeeze(ones), indices.squeeze(ones), axis).reshape(shape)


def _infer_embedding(indices: TensorSpec, weight: TensorSpec) -> TensorSpec:
    width = shape_of_rank("weight", weight, 2)[1]
    return weight.with_shape(None if indices.shape is None else (*indices.shape, width))


@builtin(
    MOVING,
    infer=_infer_embedding,
    whole_axes=lambda: {"indices": ()},
    aliases=["Embedding"],
    grad={"weight": lambda xp, g, indices, weight_spec: add_at(xp, g, indices, weight_spec.shape)},
)
def embedding(indices: Indices, weight: In) -> Array:
    """The rows of weight at indices, which may not be negative."""
    check_bounds("indices", indices, 0, len(weight), allow_negative=False)
    return weight.take(indices.astype(np.intp, copy=False), 0)


_IDENTITY = np.eye(_direct.FEW, dtype=np.int64)


def _infer_one_hot(x: TensorSpec, num_classes: int) -> TensorSpec:
    if num_classes != -1:
        checked_shape(num_classes, "num_classes")
    return TensorSpec(None if x.shape is None else (*x.shape, num_classes), int64)


@builtin(
    infer=_infer_one_hot,
    autocast="never",
    whole_axes=lambda num_classes: None if num_classes == -1 else (),
)
def one_hot(x: Indices, num_classes: int = -1) -> Array:
    """A new last axis with 1 at each class, as int64. By default the greatest class is the last."""
    if num_classes == -1:
        if not x.size:
            raise DispatchValueError("num_classes must be given, since x is empty.")
        num_classes = max(_least_and_greatest(x)[1] + 1, 0)
    check_bounds("x", x, x.ndim, num_classes, allow_negative=False)
    if num_classes <= len(_IDENTITY) and 0 < x.size <= _direct.SMALL:
        return _IDENTITY[:num_classes, :num_classes].take(x.astype(np.intp, copy=False), 0)
    hot = np.zeros(checked_shape((*x.shape, num_classes), "the result's shape"), np.int64)
    hot.reshape(x.size, num_classes)[np.arange(x.size), x.astype(np.intp).ravel()] = 1
    return hot
