"""Cumulative sums, cumulative products and differences between neighbours."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.args import In
from ops.attributes import DType
from ops.casting import Array, cast, compute_dtype, upcast
from ops.dtype import HALVES, NUMERIC, Kind, Number, complex128, float32, float64, int64
from ops.errors import DispatchValueError, shown
from ops.infer import checked_axis, with_size
from ops.library import _direct
from ops.library._grad import Gradients, Namespace, Needed, Spec, Tensor, along, conj
from ops.library.joining import infer_concat
from ops.library.reductions import (
    ACCUMULATION,
    cast_unless_safe,
    infer_accumulation,
)
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of
from ops.whole_axes import along_axis


def _infer_cumulative(
    x: TensorSpec, axis: int | None, dtype: Number, include_initial: bool
) -> TensorSpec:
    shape = infer_accumulation(x, axis=(), dtype=dtype, keepdims=False).shape
    if shape is None:
        return spec_of(None, dtype)
    if axis is None and len(shape) > 1:
        raise DispatchValueError(f"axis must be given, since x has rank {len(shape)}, not 1.")
    shape = shape or (1,)
    axis = checked_axis(axis or 0, len(shape))
    size = shape[axis]
    return spec_of(with_size(shape, axis, None if size is None else size + include_initial), dtype)


CUMULATIVE: Rules = {**ACCUMULATION, "infer": _infer_cumulative}


def running_dtype(dtype: Number) -> Number:
    """Floats run in double precision, since each step's rounding is carried into all later ones."""
    return {Kind.FLOAT: float64, Kind.COMPLEX: complex128}.get(dtype.category, dtype)


def _scan(ufunc: Any, x: Array, axis: int | None, dtype: Number, include_initial: bool) -> Array:
    axis = axis or 0
    result = upcast(np.atleast_1d(cast_unless_safe(x, dtype))).astype(running_dtype(dtype).dtype)
    ufunc.accumulate(result, axis, result.dtype, out=result)
    if include_initial:
        edge: Any = with_size(result.shape, axis % result.ndim, 1)
        result = _direct.concatenate((np.full(edge, ufunc.identity, result.dtype), result), axis)
    result = result.astype(compute_dtype(dtype).dtype, copy=False)
    return cast(result, dtype) if dtype in HALVES else result


def _variant_scan(
    ufunc: np.ufunc, x: TensorSpec, axis: int | None, dtype: Number, include_initial: bool
) -> Callable[[Array], Array] | None:
    """``_scan`` for the usual dtypes, when nothing has to be cast or joined on first."""
    is_usual = dtype is x.dtype and dtype in (float32, float64, int64)
    if not is_usual or include_initial or not x.ndim:
        return None
    running, scanned_axis = running_dtype(dtype).dtype, axis or 0

    def scan(array: Array) -> Array:
        result = array.astype(running)
        ufunc.accumulate(result, scanned_axis, None, result)
        return result.astype(array.dtype, copy=False)

    return scan


def _grad_cumulative_sum(
    xp: Namespace, g: Tensor, axis: int | None, include_initial: bool
) -> Tensor:
    axis = axis or 0
    sums = xp.flip(xp.cumulative_sum(xp.flip(g, axis=axis), axis=axis), axis=axis)
    return sums[along(axis, g.ndim, slice(int(include_initial), None))]


@builtin(
    CUMULATIVE,
    variant=functools.partial(_variant_scan, np.add),
    aliases=["CumSum"],
    grad={"x": _grad_cumulative_sum},
)
def cumulative_sum(
    x: In, /, *, axis: int | None = None, dtype: DType = None, include_initial: bool = False
) -> Array:
    """The running sum along an axis. With include_initial, it starts with 0."""
    return _scan(np.add, x, axis, dtype, include_initial)


def _grad_cumulative_prod(
    xp: Namespace, g: Tensor, x: Tensor, axis: int | None, include_initial: bool
) -> Tensor:
    """The product before each element, times r[i] = g[i] + x[i + 1] * r[i + 1].

    That recurrence is solved in steps that double, with no division, so zeros do no harm.
    """
    axis = axis or 0
    x = xp.moveaxis(conj(xp, x if x.ndim else x[None]), axis, -1)
    after = xp.moveaxis(g, axis, -1)[..., int(include_initial) :]
    factors = xp.pad(x[..., 1:], (0, 1))
    distance = 1
    while distance < x.shape[-1]:
        after = after + factors * xp.pad(after, (-distance, distance))
        factors = factors * xp.pad(factors, (-distance, distance))
        distance *= 2
    before = xp.cumulative_prod(x, axis=-1, include_initial=True)[..., :-1]
    return xp.moveaxis(before * after, -1, axis)


@builtin(
    CUMULATIVE,
    variant=functools.partial(_variant_scan, np.multiply),
    aliases=["CumProd"],
    grad={"x": _grad_cumulative_prod},
)
def cumulative_prod(
    x: In, /, *, axis: int | None = None, dtype: DType = None, include_initial: bool = False
) -> Array:
    """The running product along an axis. With include_initial, it starts with 1."""
    return _scan(np.multiply, x, axis, dtype, include_initial)


def _infer_diff(
    x: TensorSpec, axis: int, n: int, prepend: TensorSpec | None, append: TensorSpec | None
) -> TensorSpec:
    if n < 0:
        raise DispatchValueError(f"n must be 0 or more, not {shown(n)}.")
    if x.shape is None:
        return x
    axis = checked_axis(axis, len(x.shape))
    edge = x.with_shape(with_size(x.shape, axis, 1))  # What a 0-d end is stretched to.
    given = [each for each in (prepend, x, append) if each is not None]
    parts = [edge if each.shape == () else each for each in given]
    shape = infer_concat(parts, axis).shape or ()
    if n == 0:
        return spec_of(x.shape, x.dtype)
    size = shape[axis]
    return spec_of(with_size(shape, axis, None if size is None else max(size - n, 0)), x.dtype)


def _grad_diff(
    xp: Namespace,
    g: Tensor,
    prepend_spec: Spec,
    x_spec: Spec,
    append_spec: Spec,
    axis: int,
    n: int,
    needed: Needed,
) -> Gradients:
    specs = (prepend_spec, x_spec, append_spec)
    if n == 0:
        g_prepend, g_append = (
            xp.zeros(specs[part].shape, dtype=g.dtype) if needed[part] else None for part in (0, 2)
        )
        return g_prepend, g, g_append
    lengths = [0 if each is None else each.shape[axis] if each.shape else 1 for each in specs]
    g = xp.moveaxis(g, axis, -1)
    for _ in range(min(n, sum(lengths))):
        g = -xp.diff(xp.pad(g, (1, 1)))
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(
        xp.moveaxis(g[..., start:stop], -1, axis) if is_needed else None
        for (start, stop), is_needed in zip(bounds, needed, strict=True)
    )


@builtin(
    infer=_infer_diff,
    dtypes=NUMERIC,
    widen=True,
    whole_axes=along_axis,
    grad={("prepend", "x", "append"): _grad_diff},
)
def diff(x: In, /, *, axis: int = -1, n: int = 1, prepend: In = None, append: In = None) -> Array:
    """The n-th differences of neighbours along an axis, after prepend and append are joined on.

    With an n of 0 it is x, with nothing joined on, as in NumPy and PyTorch.
    """
    if n == 0:
        return x.copy()
    axis %= x.ndim
    if prepend is not None or append is not None:
        edge: Any = with_size(x.shape, axis, 1)
        given = [each for each in (prepend, x, append) if each is not None]
        parts = [each if each.ndim else _direct.filled(edge, each) for each in given]
        x = _direct.concatenate(parts, axis)
    before = (slice(None),) * axis
    for _ in range(min(n, x.shape[axis] or 1)):
        x = x[(*before, slice(1, None))] - x[(*before, slice(-1))]
    return x
