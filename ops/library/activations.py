"""Activation functions, such as ``relu``, ``gelu`` and ``softmax``."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ops.args import In
from ops.casting import Array, is_narrow
from ops.dtype import REAL
from ops.errors import DispatchValueError
from ops.infer import Axes, checked_axis, infer_along_axis, with_size
from ops.library._compiled import compiled_as
from ops.library._erf import times_normal_cdf
from ops.library._grad import (
    Namespace,
    Tensor,
    conj,
    fused,
    is_complex,
    with_reduced_axes,
)
from ops.library._rules import EXACT, FLOATING, IN_FLOAT32, ON_REALS
from ops.library._summation import accurate_sum, drop_reduced_axes, extremum, reduce_terms
from ops.library.reductions import infer_reduction, round_to_dtype_of
from ops.registry import builtin
from ops.spec import TensorSpec
from ops.whole_axes import along_axis

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
_FEW = 512


def gelu_gradient(xp: Namespace, g: Tensor, x: Tensor, approximate: str) -> Tensor:
    """g times the slope of gelu."""
    x = xp.clip(x, -40, 40)  # The slope is 0 or 1 well before that, and x * x stays finite.
    square = x * x
    if approximate == "none":
        density = xp.exp(square * -0.5) / math.sqrt(2 * math.pi)
        low = xp.clip(x, max=-1)  # There, 1 + erf would cancel.
        cdf = xp.where(x < -1, xp.gelu(low) / low, 0.5 + 0.5 * xp.erf(x * math.sqrt(0.5)))
        return g * (cdf + x * density)
    z = x * (2 * _TANH_SCALE + 2 * _TANH_SCALE * _TANH_CUBIC * square)
    slope_of_z = 2 * _TANH_SCALE + 6 * _TANH_SCALE * _TANH_CUBIC * square
    gate = xp.sigmoid(z)
    return g * gate * (1 + x * (1 - gate) * slope_of_z)


def _times_sigmoid(factor: Any, z: Array) -> Array:
    """factor * sigmoid(z), also where exp(-z) overflows. Where z is -inf it is 0."""
    result = np.negative(z, out=...)
    np.exp(result, out=result)
    has_tail = z.dtype.kind == "f" and not np.maximum.reduce(result, None, initial=0) < np.inf
    is_tail = result == np.inf if has_tail else None
    result += 1
    np.divide(factor, result, out=result)
    if is_tail is not None:  # There sigmoid is exp(z), applied in halves to avoid subnormals.
        half = np.exp(0.5 * z)
        tail = np.where(z == -np.inf, np.sign(factor), factor) * half * half
        np.copyto(result, tail, where=is_tail)
    return result


def _grad_gelu(xp: Namespace, g: Tensor, x: Tensor, approximate: str) -> Tensor:
    return fused(xp, "gelu_backward", gelu_gradient, g, x, approximate)


@builtin(ON_REALS, grad={"x": _grad_gelu})
@compiled_as("gelu")
def gelu(x: In, approximate: Literal["none", "tanh"] = "none") -> Array:
    """x times the normal distribution's probability below x, exactly or by a tanh."""
    if approximate == "none":
        return times_normal_cdf(x)
    z = np.multiply(x, x, out=...)  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel.
    z *= 2 * _TANH_SCALE * _TANH_CUBIC
    z += 2 * _TANH_SCALE
    z *= x
    return _times_sigmoid(x, z)


def _subtract_max(x: Array, axis: int) -> Array:
    return x - extremum(np.maximum, x, axis, initial=-np.inf)


def softmax_gradient(xp: Namespace, g: Tensor, out: Tensor, axis: int) -> Tensor:
    """From the gradient of the probabilities to that of the scores."""
    return out * (g - xp.sum(g * out, axis=axis, keepdims=True))


def grad_softmax(xp: Namespace, g: Tensor, out: Tensor, axis: int) -> Tensor:
    """The rule of softmax, which other rules call too."""
    return fused(xp, "softmax_backward", softmax_gradient, g, out, axis)


@builtin(
    IN_FLOAT32,
    infer=infer_along_axis,
    whole_axes=along_axis,
    aliases=["Softmax"],
    grad={"x": grad_softmax},
)
@compiled_as("softmax")
def softmax(x: In, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along an axis."""
    exps = _subtract_max(x, axis)
    np.exp(exps, out=exps)
    exps /= accurate_sum(exps, axis, keepdims=True)
    return exps


def _without_ones(exps: Array) -> Array:
    return exps * (exps != 1)


def _log_of_sums(sums: Array, sum_others: Callable[[], Array]) -> Array:
    """log(sum(exp(x - max))). For a sum below 2, log1p of the terms other than 1 is more exact."""
    if np.minimum.reduce(sums, None, initial=2) >= 2:
        return np.log(sums)
    return np.where((sums >= 1) & (sums < 2), np.log1p(sum_others()), np.log(sums))


def log_softmax_gradient(xp: Namespace, g: Tensor, out: Tensor, axis: int) -> Tensor:
    """From the gradient of the log-probabilities to that of the scores."""
    return g - xp.exp(out) * xp.sum(g, axis=axis, keepdims=True)


def _grad_log_softmax(xp: Namespace, g: Tensor, out: Tensor, axis: int) -> Tensor:
    return fused(xp, "log_softmax_backward", log_softmax_gradient, g, out, axis)


@builtin(
    IN_FLOAT32,
    infer=infer_along_axis,
    whole_axes=along_axis,
    aliases=["LogSoftmax"],
    grad={"x": _grad_log_softmax},
)
@compiled_as("log_softmax")
def log_softmax(x: In, axis: int = -1) -> Array:
    """log(softmax(x)), with no underflow."""
    shifted = _subtract_max(x, axis)
    exps = np.exp(shifted)
    sums = accurate_sum(exps, axis, keepdims=True)
    shifted -= _log_of_sums(sums, lambda: accurate_sum(_without_ones(exps), axis, keepdims=True))
    return shifted


def _grad_logsumexp(xp: Namespace, g: Tensor, x: Tensor, out: Tensor, axis: Axes) -> Tensor:
    g, out = (with_reduced_axes(xp, each, x.shape, axis) for each in (g, out))
    shares = xp.exp(x - xp.where(out == -math.inf, 0, out))
    # Normalised again, since the rounding error of a large out would keep them from summing to 1.
    totals = xp.sum(shares, axis=axis, keepdims=True)
    return shares * (g / xp.where(totals == 0, 1, totals))


@builtin(
    IN_FLOAT32,
    infer=infer_reduction,
    widen=False,
    autocast="follow",
    whole_axes=along_axis,
    aliases=["LogSumExp"],
    grad={"x": _grad_logsumexp},
)
def logsumexp(x: In, axis: Axes = None, keepdims: bool = False) -> Array:
    """log(sum(exp(x))), with no overflow."""
    return round_to_dtype_of(_unrounded_logsumexp(x, axis, keepdims), x)


@compiled_as("logsumexp")
def _unrounded_logsumexp(x: Array, axis: Axes, keepdims: bool) -> Array:
    peak = extremum(np.maximum, x, axis, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)  # inf - inf would turn an infinite sum into NaN.

    def sum_others() -> Array:
        return reduce_terms(lambda part, peak: _without_ones(np.exp(part - peak)), x, peak, axis)

    sums = reduce_terms(lambda part, peak: np.exp(part - peak), x, peak, axis)
    result = np.asarray(peak + _log_of_sums(sums, sum_others))
    return drop_reduced_axes(result, axis, keepdims)


def relu_gradient(xp: Namespace, g: Tensor, out: Tensor) -> Tensor:
    """g, except where the result is 0."""
    return xp.where(out <= 0, 0, g)


def _grad_relu(xp: Namespace, g: Tensor, out: Tensor) -> Tensor:
    return fused(xp, "relu_backward", relu_gradient, g, out)


@builtin(EXACT, dtypes=REAL, aliases=["ReLU"], grad={"x": _grad_relu})
@compiled_as("relu")
def relu(x: In) -> Array:
    """x where it is above 0, and 0 elsewhere. NaN stays."""
    if is_narrow(x):  # As ints, the negative floats are negative too, and so is a NaN with a sign.
        bits = x.view(np.uint16)
        minus_inf = np.array(-np.inf, x.dtype).view(np.uint16)
        result = relu.kernel(x.view(np.int16)).view(x.dtype)
        if np.maximum.reduce(bits, None, initial=0) > minus_inf:
            return np.where(bits > minus_inf, x, result)
        return result
    if x.size <= _FEW:
        return np.maximum(x, x.dtype.type(0))
    zeros = np.zeros(x.shape[-1:] if x.shape[-1] > _FEW // 2 else x.shape, x.dtype)
    return np.maximum(x, zeros)  # Against a scalar, NumPy uses no vector instructions.


@builtin(
    ON_REALS,
    grad={"x": lambda xp, g, x, negative_slope: xp.where(x > 0, g, g * negative_slope)},
)
def leaky_relu(x: In, negative_slope: float = 0.01) -> Array:
    """x where it is above 0, and negative_slope * x elsewhere."""
    if negative_slope == 0:  # -inf times 0 must be 0.
        return relu.kernel(x)
    if 1e-30 < negative_slope <= 1:  # Choosing by a mask would take several times as long.
        return np.maximum(x, negative_slope * x)
    return np.where(x > 0, x, negative_slope * x)


def sigmoid_gradient(xp: Namespace, g: Tensor, out: Tensor) -> Tensor:
    """g times the slope of sigmoid, which follows from its result."""
    return g * (out * (1 - out))


def _grad_sigmoid(xp: Namespace, g: Tensor, out: Tensor) -> Tensor:
    if is_complex(out):
        return sigmoid_gradient(xp, g, conj(xp, out))
    return fused(xp, "sigmoid_backward", sigmoid_gradient, g, out)


@builtin(FLOATING, aliases=["Sigmoid"], grad={"x": _grad_sigmoid})
@compiled_as("sigmoid")
def sigmoid(x: In) -> Array:
    """1 / (1 + exp(-x))."""
    return _times_sigmoid(1, x)


def silu_gradient(xp: Namespace, g: Tensor, x: Tensor) -> Tensor:
    """g times the slope of silu."""
    gate = xp.sigmoid(x)
    return g * (gate * (1 + xp.clip(x, -800, 800) * (1 - gate)))  # Past that, inf * 0 must be 0.


def _grad_silu(xp: Namespace, g: Tensor, x: Tensor) -> Tensor:
    return fused(xp, "silu_backward", silu_gradient, g, x)


@builtin(ON_REALS, aliases=["SiLU"], grad={"x": _grad_silu})
@compiled_as("silu")
def silu(x: In) -> Array:
    """x * sigmoid(x)."""
    return _times_sigmoid(x, x)


def _grad_softplus(xp: Namespace, g: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return xp.where(beta * x > threshold, g, g * xp.sigmoid(beta * x))


@builtin(ON_REALS, autocast="float32", aliases=["Softplus"], grad={"x": _grad_softplus})
def softplus(x: In, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above threshold."""
    scaled = beta * x
    smooth = (np.maximum(scaled, 0) + np.log1p(np.exp(-np.abs(scaled)))) / beta
    threshold = min(threshold, float(np.finfo(x.dtype).max))  # beta * x may have overflowed.
    return np.where(scaled > threshold, x, smooth)


def _grad_elu(xp: Namespace, g: Tensor, x: Tensor, alpha: float) -> Tensor:
    return xp.where(x > 0, g, g * alpha * xp.exp(xp.clip(x, max=0)))


@builtin(ON_REALS, aliases=["Elu"], grad={"x": _grad_elu})
def elu(x: In, alpha: float = 1.0) -> Array:
    """x where it is above 0, and alpha * (exp(x) - 1) elsewhere."""
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _infer_glu(x: TensorSpec, axis: int) -> TensorSpec:
    if x.shape is None:
        return x
    axis = checked_axis(axis, len(x.shape))
    size = x.shape[axis]
    if size and size % 2:
        raise DispatchValueError(f"x has size {size} along axis {axis}, which cannot be halved.")
    return x.with_shape(with_size(x.shape, axis, size and size // 2))


def _grad_glu(xp: Namespace, g: Tensor, x: Tensor, axis: int) -> Tensor:
    first, second = xp.split(x, 2, axis=axis)
    g_first = g * xp.sigmoid(second)
    return xp.concat([g_first, g_first * first * xp.sigmoid(-second)], axis=axis)


@builtin(
    ON_REALS,
    infer=_infer_glu,
    elementwise=False,
    whole_axes=along_axis,
    aliases=["GLU"],
    grad={"x": _grad_glu},
)
def glu(x: In, axis: int = -1) -> Array:
    """The first half of x along an axis, times the sigmoid of the second half."""
    before, half = (slice(None),) * (axis % x.ndim), x.shape[axis] // 2
    first, second = x[(*before, slice(half))], x[(*before, slice(half, None))]
    return _times_sigmoid(first, second)
