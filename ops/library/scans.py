"""Running sums, running products and differences."""

from typing import Any

import numpy as np

from ops.args import In
from ops.attributes import DType
from ops.casting import Array, widened
from ops.dtype import NUMERIC, Number
from ops.errors import DispatchValueError, shown
from ops.infer import checked_axis, with_size
from ops.library.joining import infer_concat
from ops.library.reductions import cast_unless_safe, default_dtype_accumulation, infer_accumulation
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of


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


CUMULATIVE: Rules = {
    "infer": _infer_cumulative,
    "default_dtype": default_dtype_accumulation,
    "autocast": "float32",
}


def _scan(ufunc: Any, x: Array, axis: int | None, dtype: Number, include_initial: bool) -> Array:
    axis = axis or 0
    result: Array = ufunc.accumulate(
        np.atleast_1d(cast_unless_safe(x, dtype)), axis, widened(dtype).dtype
    )
    if include_initial:
        result = np.insert(result, 0, ufunc.identity, axis)
    return result.astype(dtype.dtype, copy=False)


@builtin(CUMULATIVE, aliases=["CumSum"])
def cumulative_sum(
    x: In, /, *, axis: int | None = None, dtype: DType = None, include_initial: bool = False
) -> Array:
    """The running sum along an axis. With include_initial, it starts with 0."""
    return _scan(np.add, x, axis, dtype, include_initial)


@builtin(CUMULATIVE, aliases=["CumProd"])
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
    size = shape[axis]
    return spec_of(with_size(shape, axis, None if size is None else max(size - n, 0)), x.dtype)


@builtin(infer=_infer_diff, dtypes=NUMERIC, widen=True)
def diff(x: In, /, *, axis: int = -1, n: int = 1, prepend: In = None, append: In = None) -> Array:
    """The n-th differences of neighbours along an axis, after prepend and append are joined on."""
    edge: Any = with_size(x.shape, axis % x.ndim, 1)
    given = [each for each in (prepend, x, append) if each is not None]
    parts = [each if each.ndim else np.broadcast_to(each, edge) for each in given]
    whole = np.concatenate(parts, axis)
    return np.diff(whole, min(n, whole.shape[axis]), axis)
