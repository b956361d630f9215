"""Activation functions."""

import math
from typing import Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import REAL
from ops.infer import Axes, infer_along_axis
from ops.library._erf import erfc
from ops.library._rules import EXACT, FLOATING, IN_FLOAT32, ON_REALS
from ops.library._summation import accurate_sum, drop_reduced_axes, reduce_terms
from ops.library.reductions import accumulator_dtype, infer_reduction, round_to_dtype_of
from ops.registry import builtin


@builtin(ON_REALS, aliases=["GeLU"])
def gelu(x: In, approximate: Literal["none", "tanh"] = "none") -> Array:
    """x times the normal distribution's probability below x, exactly or by a tanh."""
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


@builtin(IN_FLOAT32, infer=infer_along_axis, aliases=["Softmax"])
def softmax(x: In, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along an axis."""
    powers = x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)
    np.exp(powers, out=powers)
    powers /= accurate_sum(powers, axis, keepdims=True)
    return powers


def _log_sum_exp(exponents: Array, axis: Axes) -> Array:
    return np.log(accurate_sum(np.asarray(np.exp(exponents)), axis, keepdims=True))


@builtin(IN_FLOAT32, infer=infer_along_axis, aliases=["LogSoftmax"])
def log_softmax(x: In, axis: int = -1) -> Array:
    """log(softmax(x)), with no underflow."""
    shifted = x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)
    shifted -= _log_sum_exp(shifted, axis)
    return shifted


@builtin(IN_FLOAT32, infer=infer_reduction, widen=False, autocast="follow", aliases=["LogSumExp"])
def logsumexp(x: In, axis: Axes = None, keepdims: bool = False) -> Array:
    """log(sum(exp(x))), with no overflow."""
    peak = np.maximum.reduce(x, axis, accumulator_dtype(x), keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)  # inf - inf would turn an infinite sum into NaN.
    sums = reduce_terms(lambda part, peak: np.exp(part - peak), x, peak, axis)
    return round_to_dtype_of(drop_reduced_axes(np.asarray(peak + np.log(sums)), axis, keepdims), x)


@builtin(EXACT, dtypes=REAL, aliases=["ReLU"])
def relu(x: In) -> Array:
    """x where it is above 0, and 0 elsewhere. NaN stays."""
    return np.maximum(x, x.dtype.type(0))


@builtin(ON_REALS, aliases=["LeakyReLU"])
def leaky_relu(x: In, negative_slope: float = 0.01) -> Array:
    """x where it is above 0, and negative_slope * x elsewhere."""
    return np.where(x > 0, x, negative_slope * x)


@builtin(FLOATING, aliases=["Sigmoid"])
def sigmoid(x: In) -> Array:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + np.exp(-x))


@builtin(ON_REALS, aliases=["SiLU"])
def silu(x: In) -> Array:
    """x * sigmoid(x)."""
    return x / (1 + np.exp(-x))


@builtin(ON_REALS, autocast="float32", aliases=["Softplus"])
def softplus(x: In, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above threshold."""
    scaled = beta * x
    return np.where(scaled > threshold, x, np.logaddexp(scaled, 0) / beta)
