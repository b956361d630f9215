"""These ops sort elements. NaN counts as greater than every number."""

import math
from collections.abc import Callable

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import ORDERED, int64
from ops.errors import DispatchValueError, shown
from ops.infer import checked_axis, infer_along_axis, with_size
from ops.library._grad import Namespace, Tensor
from ops.library._rules import UNSIGNED
from ops.library.indexing import grad_take_along_axis, take_along_any_rank
from ops.registry import Rules, builtin
from ops.return_types import TopK
from ops.spec import TensorSpec, spec_of
from ops.whole_axes import along_axis

SORTING: Rules = {"dtypes": ORDERED, "whole_axes": along_axis, "widen": True}
_SHORT = 32  # A row of up to this length is sorted whole as quickly as it is partitioned.
_FEW_TO_SORT = 256  # Elements. For so few, a stable sort takes less time than mending a quick one.


def _on_rows(function: Callable[[Array], Array], x: Array, axis: int) -> Array:
    """Apply a function of a matrix's rows along an axis. NumPy sorts no rank above 32."""
    if x.ndim == 2 and axis in (1, -1):
        return np.ascontiguousarray(function(x))
    lanes = x.swapaxes(axis, -1)
    rows = function(lanes.reshape(math.prod(lanes.shape[:-1]), lanes.shape[-1]))
    return np.ascontiguousarray(rows.reshape(*lanes.shape[:-1], rows.shape[1]).swapaxes(axis, -1))


def _argsort_rows(rows: Array, descending: bool) -> Array:
    if not descending:
        return rows.argsort(kind="stable")
    return rows.shape[1] - 1 - rows[:, ::-1].argsort(kind="stable")[:, ::-1]


def _sort_rows(rows: Array, descending: bool) -> Array:
    """NumPy's quickest sort is not stable, which only zeros of both signs and NaNs can show."""
    if rows.size <= _FEW_TO_SORT:
        ordered = (rows[:, ::-1] if descending else rows).copy()
        ordered.sort(kind="stable")
        return ordered[:, ::-1] if descending else ordered
    ascending = np.sort(rows)
    result = ascending[:, ::-1] if descending else ascending
    if rows.dtype.kind == "f":
        bits = rows.view(UNSIGNED[rows.itemsize])
        negative_zero = 1 << (8 * rows.itemsize - 1)
        if (bits == negative_zero).any():
            result[result == 0] = rows[rows == 0]
        if np.isnan(ascending[:, -1:]).any():
            result[np.isnan(result)] = rows[np.isnan(rows)]
    return result


def _without_last_ties(rows: Array, places: Array, kth: Array, k: int) -> Array:
    """Bring each row's flat ``places`` down to k, by dropping the last that equal its k-th."""
    row, column = np.divmod(places, rows.shape[1])
    surplus = np.bincount(row) - k
    is_tied = rows[row, column] == kth[row]
    ties_up_to_end_of_row = np.cumsum(np.bincount(row[is_tied], minlength=len(rows)))
    later_ties_in_row = ties_up_to_end_of_row[row] - np.cumsum(is_tied)
    return places[~(is_tied & (later_ties_in_row < surplus[row]))]


def _top_k_of_rows(rows: Array, k: int, largest: bool) -> Array:
    """The indices of the first k in order. Only what lies beyond the k-th is sorted."""
    length = rows.shape[1]
    place = length - k if largest else k - 1
    is_worth_partitioning = 0 < 4 * k <= length and length > _SHORT
    kth = np.partition(rows, place)[:, place, None] if is_worth_partitioning else None
    if kth is None or np.isnan(kth).any():
        return _argsort_rows(rows, largest)[:, :k]
    is_chosen = ~(rows < kth) if largest else rows <= kth
    places = np.flatnonzero(is_chosen)
    if len(places) > len(rows) * k:
        places = _without_last_ties(rows, places, kth[:, 0], k)
    chosen = places.reshape(len(rows), k) % length
    order = _argsort_rows(take_along_any_rank(rows, chosen, 1), largest)
    return take_along_any_rank(chosen, order, 1)


def _infer_top_k(x: TensorSpec, k: int, axis: int) -> tuple[TensorSpec, TensorSpec]:
    shape = x.shape
    if k < 0:
        raise DispatchValueError(f"k must be 0 or more, not {shown(k)}.")
    if shape is not None:
        axis = checked_axis(axis, len(shape))
        if (size := shape[axis]) is not None and k > size:
            raise DispatchValueError(f"k is {shown(k)}, but x has {size} along axis {axis}.")
        shape = with_size(shape, axis, k)
    return spec_of(shape, x.dtype), spec_of(shape, int64)


@builtin(
    SORTING,
    infer=_infer_top_k,
    aliases=["TopK"],
    grad={
        "x": lambda xp, g, x_spec, out, axis: grad_take_along_axis(xp, g[0], x_spec, out[1], axis)
    },
)
def top_k(x: In, /, k: int, *, axis: int = -1, largest: bool = True) -> TopK[Array]:
    """The k largest (or smallest) elements along an axis, in order, and their indices."""
    if x.ndim == 1:
        indices = _top_k_of_rows(x[None], k, largest)[0].copy()
        return TopK(x[indices], indices)
    indices = _on_rows(lambda rows: _top_k_of_rows(rows, k, largest), x, axis)
    return TopK(take_along_any_rank(x, indices, axis), indices)


def _infer_argsort(x: TensorSpec, axis: int) -> TensorSpec:
    return infer_along_axis(x, axis).with_dtype(int64)


def _grad_sort(xp: Namespace, g: Tensor, x: Tensor, axis: int, descending: bool) -> Tensor:
    order = xp.argsort(x, axis=axis, descending=descending)
    return grad_take_along_axis(xp, g, x.spec, order, axis)


@builtin(SORTING, infer=infer_along_axis, grad={"x": _grad_sort})
def sort(x: In, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The elements in order along an axis. Equal elements always keep their order."""
    return _on_rows(lambda rows: _sort_rows(rows, descending), x, axis)


@builtin(SORTING, infer=_infer_argsort, aliases=["ArgSort"])
def argsort(x: In, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The indices that put x in order along an axis. Equal elements always keep their order."""
    return _on_rows(lambda rows: _argsort_rows(rows, descending), x, axis)
