"""Reductions accumulate 16-bit floats in float32, without making a float32 copy of the input."""

import cmath
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ops.args import In
from ops.attributes import DType
from ops.casting import (
    Array,
    cast,
    check_computes_in,
    check_keeps_imaginary,
    compute_dtype,
    is_narrow,
)
from ops.dtype import (
    HALVES,
    ORDERED,
    Bool,
    Kind,
    Number,
    UInt,
    bool_,
    float32,
    from_numpy,
    int64,
    real_part,
    uint64,
)
from ops.errors import DispatchTypeError, DispatchValueError
from ops.extensions import compiled
from ops.infer import Axes, checked_axes, reduced_shape
from ops.library._compiled import compiled_as
from ops.library._grad import (
    Namespace,
    Spec,
    Tensor,
    conj,
    shared_among_ties,
    with_reduced_axes,
)
from ops.library._moments import is_in_range, largest_part, recompute_scaled
from ops.library._summation import (
    HEADROOM,
    LONG_ROW,
    NO_OPERAND,
    SHORT_SUM,
    accurate_sum,
    add_reduce,
    count_along,
    drop_reduced_axes,
    extremum,
    reduce_terms,
    scaled_up,
)
from ops.promotion import RuleSet
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of
from ops.whole_axes import along_axis

Kernel = Callable[..., Array]
_SMALL = 1024
HUGE_MEAN = 512  # In standard deviations. A larger mean's rounding shows in the variance.


def infer_reduction(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    """The spec of a reduction that keeps the dtype."""
    return spec_of(reduced_shape(x.shape, axis, keepdims), x.dtype)


def infer_extremum(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    """The spec of a reduction that picks one element, and so needs one."""
    if x.shape is not None:
        for each in checked_axes(axis, len(x.shape)):
            if x.shape[each] == 0:
                raise DispatchValueError(f"x is empty along axis {each}: there is nothing to pick.")
    return infer_reduction(x, axis, keepdims)


def _infer_any_all(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    return infer_reduction(x, axis, keepdims).with_dtype(bool_)


def _infer_var_std(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    return infer_reduction(x, axis, keepdims).with_dtype(real_part(x.dtype))


def infer_accumulation(x: TensorSpec, axis: Axes, dtype: Number, keepdims: bool) -> TensorSpec:
    """The spec of a reduction that has a ``dtype``."""
    check_keeps_imaginary("x", x.dtype, dtype)
    check_computes_in(dtype)
    if isinstance(dtype, Bool):
        raise DispatchTypeError("dtype must be a number, not bool. Use pn.any or pn.all.")
    return spec_of(reduced_shape(x.shape, axis, keepdims), dtype)


def default_dtype_accumulation(rules: RuleSet, x: TensorSpec, **attributes: Any) -> Number:
    """The standard's default for sums and products: ints grow to 64 bits, floats stay."""
    if x.dtype.category >= Kind.FLOAT:
        return x.dtype
    return uint64 if isinstance(x.dtype, UInt) else int64


ACCUMULATION: Rules = {
    "infer": infer_accumulation,
    "default_dtype": default_dtype_accumulation,
    "autocast": "float32",
    "whole_axes": along_axis,
}
STATISTIC: Rules = {"promote": "to_float", "whole_axes": along_axis}
EXTREMUM: Rules = {
    "infer": infer_extremum,
    "dtypes": ORDERED,
    "whole_axes": along_axis,
    "grad": {"x": shared_among_ties},
}


def cast_unless_safe(x: Array, dtype: Number) -> Array:
    """Cast x to ``dtype``, unless the cast is safe: NumPy does that as it reads, with no copy."""
    return x if np.can_cast(x.dtype, dtype.dtype) else cast(x, dtype)


def round_to_dtype_of(result: Array, like: Array) -> Array:
    """Round a result that was accumulated in float32 back to 16 bits, if ``like`` has 16."""
    return cast(result, from_numpy(like.dtype)) if is_narrow(like) else result


def _variant_reduce(reduce: Kernel, x: TensorSpec, axis: Axes, keepdims: bool) -> Kernel | None:
    """A ufunc's own reduction, for the dtypes that need no wider accumulator."""
    if x.dtype in HALVES:
        return None
    if keepdims or axis is not None:
        return lambda array: reduce(array, axis, None, None, keepdims)
    return lambda array: reduce(array, None, out=...)  # A 0-d array, in place of a scalar.


def _variant_extremum(pick: np.ufunc, x: TensorSpec, axis: Axes, keepdims: bool) -> Kernel | None:
    """The ufunc's own reduction, unless there may be many rows."""
    own = _variant_reduce(pick.reduce, x, axis, keepdims)
    if own is None or axis is None:
        return own
    if x.size is not None:
        return own if x.size <= _SMALL else None
    # The same choice on each call, since the two may pick zeros of different signs.
    return lambda x: own(x) if x.size <= _SMALL else _reduce_extremum(pick, x, axis, keepdims)


def _variant_sum(x: TensorSpec, axis: Axes, dtype: Number, keepdims: bool) -> Kernel | None:
    """A float32 sum goes straight to the C. Another short sum that needs no cast is NumPy's own."""
    if compiled and dtype is x.dtype is float32:

        def sum_float32(array: Array) -> Array:
            sums = compiled.sum(array, axis, keepdims)
            return accurate_sum(array, axis, keepdims) if sums is None else sums

        return sum_float32
    is_numpys_dtype = dtype is x.dtype and (dtype.category >= Kind.FLOAT or dtype.nbits == 64)
    short_sum = _variant_reduce(add_reduce, x, axis, keepdims) if is_numpys_dtype else None
    if short_sum is None:
        return None
    max_terms = LONG_ROW - 1 if axis in (-1, (x.ndim or 0) - 1) else SHORT_SUM

    def is_short(array: Any) -> bool:
        return 0 < array.size <= max_terms or count_along(array, axis) <= max_terms

    def sum_of_any_sizes(array: Array) -> Array:
        """The same choice on each call, since the two sums may round a strided input apart."""
        if is_short(array):
            return short_sum(array)
        return accurate_sum(array, axis, keepdims, dtype.dtype)

    if x.size is None:
        return sum_of_any_sizes
    return short_sum if is_short(x) else None


def _grad_sum(xp: Namespace, g: Tensor, x_spec: Spec, axis: Axes) -> Tensor:
    if axis is not None:
        g = with_reduced_axes(xp, g, x_spec.shape, axis)
    return xp.broadcast_to(g, x_spec.shape)


@builtin(ACCUMULATION, variant=_variant_sum, aliases=["ReduceSum", "SumExt"], grad={"x": _grad_sum})
def sum(x: In, /, *, axis: Axes = None, dtype: DType = None, keepdims: bool = False) -> Array:
    """The sum. x is first cast to dtype, which by default is 64 bits wide for ints."""
    target = dtype.dtype
    if x.dtype is not target:
        x = cast_unless_safe(x, dtype)
    if dtype in HALVES:
        return cast(accurate_sum(x, axis, keepdims, np.float32), dtype)
    return accurate_sum(x, axis, keepdims, target)


@compiled_as("mean")
def unrounded_mean(x: Array, axis: Axes, keepdims: bool) -> Array:
    """The mean of a float array, not yet rounded."""
    count = count_along(x, axis)
    means = accurate_sum(x, axis, keepdims, np.float32 if is_narrow(x) else None) / count
    if not x.size or cmath.isfinite(add_reduce(means, None)):
        return means
    # The sum may have overflowed where the mean would not.
    small = reduce_terms(lambda part, _: part / HEADROOM, x, NO_OPERAND, axis) / count
    # A second pass takes out the rounding, so that the mean of a mask's fill value is that value.
    error = reduce_terms(lambda part, mean: part / HEADROOM - mean, x, small, axis) / count
    recomputed = scaled_up(np.where(np.isfinite(small), small + error, small), HEADROOM)
    return np.where(np.isfinite(means), means, drop_reduced_axes(recomputed, axis, keepdims))


def _grad_mean(xp: Namespace, g: Tensor, x_spec: Spec, axis: Axes) -> Tensor:
    return _grad_sum(xp, g / count_along(x_spec, axis), x_spec, axis)


@builtin(STATISTIC, infer=infer_reduction, aliases=["ReduceMean"], grad={"x": _grad_mean})
def mean(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The arithmetic mean. That of no elements is NaN."""
    return round_to_dtype_of(unrounded_mean(x, axis, keepdims), x)


@compiled_as("variance")
def _var_or_std(x: Array, axis: Axes, correction: float, keepdims: bool, take_root: bool) -> Array:
    """The unrounded variance or its root. Two passes keep all but a huge mean harmless."""
    count = count_along(x, axis)
    degrees_of_freedom = count - correction if count > correction else np.nan
    centre = np.asarray(unrounded_mean(x, axis, True))
    squares = reduce_terms(_squared_deviation, x, centre, axis)
    result = np.asarray(squares / degrees_of_freedom)
    if take_root:
        np.sqrt(result, out=result)
    mean_square = squares / count
    is_accurate = is_in_range(mean_square) & (np.abs(centre / HUGE_MEAN) ** 2 <= mean_square)
    if x.size and not is_accurate.all():  # Zeros, an inf or a NaN have given the right answer.
        peak = reduce_terms(lambda part, _: largest_part(part), x, NO_OPERAND, axis, np.maximum)
        is_accurate |= (peak == 0) | ~np.isfinite(peak)
    if x.size and not is_accurate.all():

        def finish(rows: Array, mean_squares: Array, scale: Array) -> Array:
            variances = mean_squares * (count / degrees_of_freedom)
            return np.sqrt(variances) * scale if take_root else variances * scale * scale

        recomputed = recompute_scaled(finish, x, axis, ~is_accurate, is_centred=True)
        np.place(result, ~is_accurate, recomputed.astype(result.dtype))
    return drop_reduced_axes(result, axis, keepdims)


def _squared_deviation(x: Array, centre: Array) -> Array:
    deviations = x - centre
    if deviations.dtype.kind == "c":
        return deviations.real**2 + deviations.imag**2
    deviations *= deviations
    return deviations


def _grad_var(xp: Namespace, g: Tensor, x: Tensor, axis: Axes, correction: float) -> Tensor:
    degrees_of_freedom = count_along(x, axis) - correction
    scale = 2 / degrees_of_freedom if degrees_of_freedom > 0 else np.nan
    deviations = x - xp.mean(x, axis=axis, keepdims=True)
    deviations = deviations - xp.mean(deviations, axis=axis, keepdims=True)  # The mean's rounding.
    return deviations * with_reduced_axes(xp, g * scale, x.shape, axis)


@builtin(STATISTIC, infer=_infer_var_std, grad={"x": _grad_var})
def var(x: In, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The variance, divided by the count less correction. NaN if that is not above 0."""
    return round_to_dtype_of(_var_or_std(x, axis, correction, keepdims, False), x)


def _reduce_extremum(ufunc: Any, x: Array, axis: Axes, keepdims: bool) -> Array:
    return round_to_dtype_of(drop_reduced_axes(extremum(ufunc, x, axis), axis, keepdims), x)


@builtin(EXTREMUM, variant=partial(_variant_extremum, np.maximum), aliases=["ReduceMax"])
def max(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The greatest element. NaN wins."""
    return _reduce_extremum(np.maximum, x, axis, keepdims)


@builtin(EXTREMUM, variant=partial(_variant_extremum, np.minimum), aliases=["ReduceMin"])
def min(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The least element. NaN wins."""
    return _reduce_extremum(np.minimum, x, axis, keepdims)


@builtin(infer=_infer_any_all, autocast="never", whole_axes=along_axis, aliases=["ReduceAny"])
def any(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether any element is nonzero."""
    return x.any(axis, keepdims=keepdims)


@builtin(infer=_infer_any_all, autocast="never", whole_axes=along_axis, aliases=["ReduceAll"])
def all(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether every element is nonzero."""
    return x.all(axis, keepdims=keepdims)


def _grad_std(
    xp: Namespace, g: Tensor, x: Tensor, out: Tensor, axis: Axes, correction: float
) -> Tensor:
    g_variance = xp.where(out == 0, 0, g / 2 / xp.where(out == 0, 1, out))
    return _grad_var(xp, g_variance, x, axis, correction)


@builtin(STATISTIC, infer=_infer_var_std, grad={"x": _grad_std})
def std(x: In, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The square root of the variance."""
    return round_to_dtype_of(_var_or_std(x, axis, correction, keepdims, True), x)


def product_of_others(xp: Namespace, x: Tensor) -> Tensor:
    """For each element, the product of the others in its row. A division would fail at 0."""
    before = xp.cumulative_prod(x, axis=-1, include_initial=True)[..., :-1]
    after = xp.cumulative_prod(x[..., ::-1], axis=-1, include_initial=True)[..., -2::-1]
    return before * after


def _grad_prod(xp: Namespace, g: Tensor, x: Tensor, axis: Axes) -> Tensor:
    axes = checked_axes(axis, x.ndim)
    last = tuple(range(x.ndim - len(axes), x.ndim))
    moved = xp.moveaxis(x, axes, last)
    lanes = xp.reshape(moved, (*moved.shape[: x.ndim - len(axes)], count_along(x, axis)))
    others = xp.moveaxis(xp.reshape(product_of_others(xp, lanes), moved.shape), last, axes)
    return with_reduced_axes(xp, g, x.shape, axis) * conj(xp, others)


@builtin(ACCUMULATION, aliases=["ReduceProd"], grad={"x": _grad_prod})
def prod(x: In, /, *, axis: Axes = None, dtype: DType = None, keepdims: bool = False) -> Array:
    """The product. x is first cast to dtype, which by default is 64 bits wide for ints."""
    product = cast_unless_safe(x, dtype).prod(axis, compute_dtype(dtype).dtype, keepdims=keepdims)
    return product.astype(dtype.dtype, copy=False)
