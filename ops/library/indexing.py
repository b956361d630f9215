"""Reading and writing elements by index: ``x[key]``, ``x[key] = value`` and ``take``."""

from typing import Annotated, Any

import numpy as np
from numpy import ndarray

from ops.args import In, Input
from ops.casting import Array
from ops.errors import DispatchError, DispatchIndexError, DispatchValueError
from ops.infer import check_fits, checked_axis
from ops.library._index_shape import out_of_bounds, selected_shape
from ops.library._rules import Indices, Written
from ops.registry import builtin
from ops.spec import TensorSpec, shape_text, spec_of

Key = Annotated[Any, Input(group=None, reads="index")]


def _selected(x: TensorSpec, key: tuple[Any, ...]) -> TensorSpec:
    return spec_of(selected_shape(x.shape, key), x.dtype)


@builtin(infer=_selected, view=True)
def getitem(x: In, key: Key, /) -> Array:
    """x[key], by NumPy's rules. Ints and slices give a view; arrays and masks give a copy."""
    try:
        result = x[key]
    except IndexError:
        raise _bad_index(x, key) from None
    # For one element NumPy gives a scalar, unless the key ends in an ellipsis.
    return result if type(result) is ndarray else x[(*key, ...)]


def _stored(x: TensorSpec, key: tuple[Any, ...], value: TensorSpec) -> None:
    target, shape = selected_shape(x.shape, key), value.shape
    if target is not None and shape is not None:
        while len(shape) > len(target) and shape[0] in (1, None):
            shape = shape[1:]
        check_fits("value", shape, target)


@builtin(infer=_stored, narrows=True)
def setitem(x: Written, key: Key, value: In, /) -> None:
    """x[key] = value. A wider float is rounded to the dtype of x."""
    while value.ndim and len(value) == 1:  # NumPy takes leading ones with some keys only.
        value = value[0, ...]
    try:
        x[key] = value
    except IndexError:
        raise _bad_index(x, key) from None
    except (TypeError, ValueError):  # How much a mask selects is known only now.
        raise DispatchValueError(
            f"value has shape {shape_text(value.shape)}, which does not broadcast to the "
            f"{shape_text(x[key].shape)} that key selects."
        ) from None


def _bad_index(x: Array, key: tuple[Any, ...]) -> DispatchError:
    """Why NumPy refused a key whose specs were right."""
    widths = [
        part.ndim if getattr(part, "dtype", None) == np.bool_ else part is not None for part in key
    ]
    axis = 0
    for part, width in zip(key, widths, strict=True):
        if isinstance(part, ndarray) and part.dtype != np.bool_ and axis < x.ndim:
            check_bounds("key", part, axis, x.shape[axis])
        axis += x.ndim - sum(widths) + 1 if part is ... else width
    return DispatchIndexError("the masks and arrays in key select different numbers of elements.")


def check_bounds(name: str, indices: Array, axis: int, size: int) -> None:
    """Refuse indices outside ``-size`` to ``size - 1``."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -size <= index < size:
            raise out_of_bounds(name, index, axis, size)


def _taken(x: TensorSpec, indices: TensorSpec, axis: int | None) -> TensorSpec:
    if x.shape is None:
        return spec_of(None, x.dtype)
    if axis is None and len(x.shape) != 1:
        raise DispatchValueError(f"axis must be given, since x has rank {len(x.shape)}, not 1.")
    axis = checked_axis(axis or 0, len(x.shape))
    if indices.shape is None:
        return spec_of(None, x.dtype)
    return x.with_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@builtin(infer=_taken, autocast="never", aliases=["Gather"])
def take(x: In, indices: Indices, /, *, axis: int | None = None) -> Array:
    """The elements at indices along an axis, which the axes of indices replace."""
    axis = (axis or 0) % x.ndim
    check_bounds("indices", indices, axis, x.shape[axis])
    return x.take(indices.astype(np.intp, copy=False), axis)
