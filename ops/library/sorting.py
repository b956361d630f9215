"""Ops that put elements in order. NaN counts as the greatest."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import ORDERED, int64
from ops.errors import DispatchValueError, shown
from ops.infer import checked_axis, infer_along_axis, with_size
from ops.library._grad import Namespace, Tensor
from ops.library.indexing import grad_take_along_axis, take_along_any_rank
from ops.registry import builtin
from ops.spec import TensorSpec, spec_of


class TopK(NamedTuple):
    """The result of ``top_k``."""

    values: Array
    indices: Array


def _sort_any_rank(routine: Callable[..., Array], x: Array, axis: int, kind: str | None) -> Array:
    """Call ``np.sort`` or ``np.argsort``, working around their limit of rank 32."""
    if x.ndim <= 32:
        return routine(x, axis, kind)
    lanes = np.moveaxis(x, axis, -1)
    rows = lanes.reshape(math.prod(lanes.shape[:-1]), lanes.shape[-1])
    return np.moveaxis(routine(rows, -1, kind).reshape(lanes.shape), -1, axis).copy()


def stable_argsort(x: Array, axis: int, descending: bool) -> Array:
    """The indices that sort x, with equal elements in their original order."""
    if not descending:
        return _sort_any_rank(np.argsort, x, axis, "stable")
    backwards = _sort_any_rank(np.argsort, np.flip(x, axis), axis, "stable")
    return x.shape[axis] - 1 - np.flip(backwards, axis)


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
    infer=_infer_top_k,
    dtypes=ORDERED,
    widen=True,
    aliases=["TopK"],
    grad={
        "x": lambda xp, g, x_spec, out, axis: grad_take_along_axis(xp, g[0], x_spec, out[1], axis)
    },
)
def top_k(x: In, /, k: int, *, axis: int = -1, largest: bool = True) -> TopK:
    """The k largest (or smallest) elements along an axis, in order, and their indices."""
    indices = stable_argsort(x, axis, largest).take(np.arange(k), axis)
    return TopK(take_along_any_rank(x, indices, axis), indices)


def _infer_argsort(x: TensorSpec, axis: int) -> TensorSpec:
    return infer_along_axis(x, axis).with_dtype(int64)


def _grad_sort(xp: Namespace, g: Tensor, x: Tensor, axis: int, descending: bool) -> Tensor:
    order = xp.argsort(x, axis=axis, descending=descending)
    return grad_take_along_axis(xp, g, x.spec, order, axis)


@builtin(
    infer=infer_along_axis, dtypes=ORDERED, widen=True, aliases=["Sort"], grad={"x": _grad_sort}
)
def sort(x: In, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The elements in order along an axis."""
    kind = "stable" if stable else None  # -0.0 equals 0.0, but differs.
    if descending:
        return np.flip(_sort_any_rank(np.sort, np.flip(x, axis), axis, kind), axis).copy()
    return _sort_any_rank(np.sort, x, axis, kind)


@builtin(infer=_infer_argsort, dtypes=ORDERED, widen=True, aliases=["ArgSort"])
def argsort(x: In, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The indices that put x in order along an axis. Equal elements always keep their order."""
    return stable_argsort(x, axis, descending)
