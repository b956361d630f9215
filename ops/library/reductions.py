"""Reductions. They accumulate 16-bit floats in float32 as they read, with no widened copy."""

from typing import Any

import numpy as np

from ops.args import In
from ops.attributes import DType
from ops.casting import Array, cast, check_keeps_imaginary, widened
from ops.dtype import (
    ORDERED,
    Bool,
    Kind,
    Number,
    UInt,
    bfloat16,
    bool_,
    float16,
    int64,
    real_part,
    uint64,
)
from ops.errors import DispatchTypeError, DispatchValueError
from ops.infer import Axes, checked_axes, reduced_shape
from ops.library._summation import count_along, dropped, fold_terms, total
from ops.promotion import RuleSet
from ops.registry import builtin
from ops.spec import TensorSpec, spec_of


def reduced(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    """The spec of a reduction that keeps the dtype."""
    return spec_of(reduced_shape(x.shape, axis, keepdims), x.dtype)


def chosen(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    """The spec of a reduction that picks one element, and so needs one."""
    if x.shape is not None:
        for each in checked_axes(axis, len(x.shape)):
            if x.shape[each] == 0:
                raise DispatchValueError(f"x is empty along axis {each}: there is nothing to pick.")
    return reduced(x, axis, keepdims)


def _truth(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    return reduced(x, axis, keepdims).with_dtype(bool_)


def _spread(x: TensorSpec, axis: Axes, keepdims: bool) -> TensorSpec:
    return reduced(x, axis, keepdims).with_dtype(real_part(x.dtype))


def accumulated(x: TensorSpec, axis: Axes, dtype: Number, keepdims: bool) -> TensorSpec:
    """The spec of a reduction that has a ``dtype``."""
    check_keeps_imaginary("x", x.dtype, dtype)
    if isinstance(dtype, Bool):
        raise DispatchTypeError("dtype must be a number, not bool. Use pn.any or pn.all.")
    return spec_of(reduced_shape(x.shape, axis, keepdims), dtype)


def accumulator(rules: RuleSet, x: TensorSpec, **attributes: Any) -> Number:
    """The standard's default for sums and products: ints grow to 64 bits, floats stay."""
    if x.dtype.category >= Kind.FLOAT:
        return x.dtype
    return uint64 if isinstance(x.dtype, UInt) else int64


def wide(x: Array) -> Any:
    """The dtype to accumulate a float array in."""
    return np.float32 if x.itemsize == 2 else None


def held_in(x: Array, dtype: Number) -> Array:
    """x with values that ``dtype`` holds. A safe cast is left to NumPy, which needs no copy."""
    return x if np.can_cast(x.dtype, dtype.dtype) else cast(x, dtype)


def rounded(result: Array, like: Array) -> Array:
    """A result that was accumulated in ``wide(like)``, back in the dtype of ``like``."""
    return result.astype(like.dtype) if like.itemsize == 2 else result


@builtin(
    infer=accumulated,
    default_dtype=accumulator,
    autocast="float32",
    aliases=["ReduceSum", "SumExt"],
)
def sum(x: In, /, *, axis: Axes = None, dtype: DType = None, keepdims: bool = False) -> Array:
    """The sum. x is first cast to dtype, which by default is 64 bits wide for ints."""
    target = dtype.dtype
    if x.dtype is not target:
        x = held_in(x, dtype)
    if dtype is float16 or dtype is bfloat16:
        return total(x, axis, keepdims, np.float32).astype(target)
    return total(x, axis, keepdims, target)


def average(x: Array, axis: Axes, keepdims: bool) -> Array:
    """The mean of a float array, not yet rounded."""
    return total(x, axis, keepdims, wide(x)) / count_along(x, axis)


@builtin(infer=reduced, promote="to_float", aliases=["ReduceMean"])
def mean(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The arithmetic mean. That of no elements is NaN."""
    return rounded(average(x, axis, keepdims), x)


def variance(x: Array, axis: Axes, correction: float, keepdims: bool) -> Array:
    """The variance of a float array, not yet rounded. Two passes keep a large mean harmless."""
    squares = fold_terms(_squared_gap, x, np.asarray(average(x, axis, True)), axis)
    freedom = count_along(x, axis) - correction
    return dropped(squares, axis, keepdims) / (freedom if freedom > 0 else np.nan)


def _squared_gap(x: Array, centre: Array) -> Array:
    gaps = x - centre
    if gaps.dtype.kind == "c":
        return gaps.real**2 + gaps.imag**2
    gaps *= gaps
    return gaps


@builtin(infer=_spread, promote="to_float", aliases=["Var"])
def var(x: In, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The variance, divided by the count less correction. NaN if that is not above 0."""
    return rounded(variance(x, axis, correction, keepdims), x)


def _extreme(ufunc: Any, x: Array, axis: Axes, keepdims: bool) -> Array:
    if x.dtype.kind in "iu":
        return ufunc.reduce(x, axis, None, None, keepdims)
    return rounded(ufunc.reduce(x, axis, wide(x), None, keepdims), x)


@builtin(infer=chosen, dtypes=ORDERED, aliases=["ReduceMax"])
def max(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The greatest element. NaN wins."""
    return _extreme(np.maximum, x, axis, keepdims)


@builtin(infer=chosen, dtypes=ORDERED, aliases=["ReduceMin"])
def min(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The least element. NaN wins."""
    return _extreme(np.minimum, x, axis, keepdims)


@builtin(infer=_truth, autocast="never", aliases=["ReduceAny"])
def any(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether any element is nonzero."""
    return x.any(axis, keepdims=keepdims)


@builtin(infer=_truth, autocast="never", aliases=["ReduceAll"])
def all(x: In, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether every element is nonzero."""
    return x.all(axis, keepdims=keepdims)


@builtin(infer=_spread, promote="to_float", aliases=["Std"])
def std(x: In, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The square root of the variance."""
    return rounded(np.sqrt(variance(x, axis, correction, keepdims)), x)


@builtin(infer=accumulated, default_dtype=accumulator, autocast="float32", aliases=["ReduceProd"])
def prod(x: In, /, *, axis: Axes = None, dtype: DType = None, keepdims: bool = False) -> Array:
    """The product. x is first cast to dtype, which by default is 64 bits wide for ints."""
    product = held_in(x, dtype).prod(axis, widened(dtype).dtype, keepdims=keepdims)
    return product.astype(dtype.dtype, copy=False)
