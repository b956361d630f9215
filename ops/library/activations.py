"""Activation functions."""

import math
from typing import Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import REAL
from ops.infer import Axes, infer_along_axis
from ops.library._erf import erfc
from ops.library._grad import (
    Namespace,
    Tensor,
    safe_divide,
    slope_from_out,
    slope_from_x,
    with_reduced_axes,
)
from ops.library._rules import EXACT, FLOATING, IN_FLOAT32, ON_REALS
from ops.library._summation import accurate_sum, drop_reduced_axes, reduce_terms
from ops.library.reductions import accumulator_dtype, infer_reduction, round_to_dtype_of
from ops.registry import builtin


def _grad_gelu(xp: Namespace, g: Tensor, x: Tensor, approximate: str) -> Tensor:
    x = xp.clip(x, -40, 40)  # The slope is 0 or 1 well before that, and x * x stays finite.
    square = x * x
    if approximate == "none":
        density = xp.exp(square * -0.5) / math.sqrt(2 * math.pi)
        return g * (0.5 + 0.5 * xp.erf(x * math.sqrt(0.5)) + x * density)
    c = math.sqrt(2 / math.pi)
    tanh = xp.tanh(x * (c + c * 0.044715 * square))
    inner_slope = c + 3 * c * 0.044715 * square
    return g * (0.5 + 0.5 * tanh) * (1 + x * (1 - tanh) * inner_slope)


@builtin(ON_REALS, aliases=["GeLU"], grad={"x": _grad_gelu})
def gelu(x: In, approximate: Literal["none", "tanh"] = "none") -> Array:
    """x times the normal distribution's probability below x, exactly or by a tanh."""
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


def _less_peak(x: Array, axis: int) -> Array:
    return x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)


def grad_softmax(xp: Namespace, g: Tensor, out: Tensor, axis: int) -> Tensor:
    """From the gradient of the probabilities to that of the scores."""
    return out * (g - xp.sum(g * out, axis=axis, keepdims=True))


@builtin(IN_FLOAT32, infer=infer_along_axis, aliases=["Softmax"], grad={"x": grad_softmax})
def softmax(x: In, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along an axis."""
    powers = _less_peak(x, axis)
    np.exp(powers, out=powers)
    powers /= accurate_sum(powers, axis, keepdims=True)
    return powers


def _log_sum_exp(exponents: Array, axis: Axes) -> Array:
    return np.log(accurate_sum(np.asarray(np.exp(exponents)), axis, keepdims=True))


def _grad_log_softmax(xp: Namespace, g: Tensor, out: Tensor, axis: int) -> Tensor:
    return g - xp.exp(out) * xp.sum(g, axis=axis, keepdims=True)


@builtin(IN_FLOAT32, infer=infer_along_axis, aliases=["LogSoftmax"], grad={"x": _grad_log_softmax})
def log_softmax(x: In, axis: int = -1) -> Array:
    """log(softmax(x)), with no underflow."""
    shifted = _less_peak(x, axis)
    shifted -= _log_sum_exp(shifted, axis)
    return shifted


def _grad_logsumexp(xp: Namespace, g: Tensor, x: Tensor, out: Tensor, axis: Axes) -> Tensor:
    g, out = (with_reduced_axes(xp, each, x.shape, axis) for each in (g, out))
    shares = xp.exp(x - xp.where(out == -math.inf, 0, out))
    # They would sum to 1 but for the rounding of out, which counts when it is large.
    return g * safe_divide(xp, shares, xp.sum(shares, axis=axis, keepdims=True))


@builtin(
    IN_FLOAT32,
    infer=infer_reduction,
    widen=False,
    autocast="follow",
    aliases=["LogSumExp"],
    grad={"x": _grad_logsumexp},
)
def logsumexp(x: In, axis: Axes = None, keepdims: bool = False) -> Array:
    """log(sum(exp(x))), with no overflow."""
    peak = np.maximum.reduce(x, axis, accumulator_dtype(x), keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)  # inf - inf would turn an infinite sum into NaN.
    sums = reduce_terms(lambda part, peak: np.exp(part - peak), x, peak, axis)
    return round_to_dtype_of(drop_reduced_axes(np.asarray(peak + np.log(sums)), axis, keepdims), x)


@builtin(
    EXACT, dtypes=REAL, aliases=["ReLU"], grad={"x": lambda xp, g, out: xp.where(out <= 0, 0, g)}
)
def relu(x: In) -> Array:
    """x where it is above 0, and 0 elsewhere. NaN stays."""
    return np.maximum(x, x.dtype.type(0))


@builtin(
    ON_REALS,
    aliases=["LeakyReLU"],
    grad={"x": lambda xp, g, x, negative_slope: xp.where(x > 0, g, g * negative_slope)},
)
def leaky_relu(x: In, negative_slope: float = 0.01) -> Array:
    """x where it is above 0, and negative_slope * x elsewhere."""
    return np.where(x > 0, x, negative_slope * x)


@builtin(FLOATING, aliases=["Sigmoid"], grad=slope_from_out(lambda xp, out: out * (1 - out)))
def sigmoid(x: In) -> Array:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + np.exp(-x))


def _slope_of_silu(xp: Namespace, x: Tensor) -> Tensor:
    gate = xp.sigmoid(x)
    return gate * (1 + xp.clip(x, -800, 800) * (1 - gate))  # Past that, inf * 0 must be 0.


@builtin(ON_REALS, aliases=["SiLU"], grad=slope_from_x(_slope_of_silu))
def silu(x: In) -> Array:
    """x * sigmoid(x)."""
    return x / (1 + np.exp(-x))


def _grad_softplus(xp: Namespace, g: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return xp.where(beta * x > threshold, g, g * xp.sigmoid(beta * x))


@builtin(ON_REALS, autocast="float32", aliases=["Softplus"], grad={"x": _grad_softplus})
def softplus(x: In, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above threshold."""
    scaled = beta * x
    return np.where(scaled > threshold, x, np.logaddexp(scaled, 0) / beta)
