"""Batch normalisation. ``pn.batch_norm`` calls both ops when it trains with running statistics."""

import math
from typing import Annotated, Any

import numpy as np

from ops.args import In, Input
from ops.casting import Array, cast, upcast
from ops.dtype import Float, from_numpy
from ops.errors import DispatchValueError
from ops.infer import Axes
from ops.library import reductions
from ops.library._grad import Gradients, Namespace, Needed, Tensor
from ops.library._rules import IN_FLOAT32
from ops.library.normalization import (
    channels_last,
    checked_channels,
    grad_standardised,
    is_huge,
    per_channel,
    scale_and_shift,
    standardised,
    times_weight,
)
from ops.registry import builtin
from ops.spec import TensorSpec

Statistic = Annotated[Any, Input(group=None, dtypes=Float(), write=True)]


def _batch_axes(x: Any) -> tuple[int, ...]:
    """The axes that the statistics of a channel are taken over."""
    return (0, *range(2, x.ndim))


def _check_has_variance(x: TensorSpec) -> None:
    if x.shape is not None and all(x.shape[axis] == 1 for axis in _batch_axes(x)):
        raise DispatchValueError("training needs more than 1 value per channel.")


def _infer_batch_norm(
    x: TensorSpec,
    running_mean: TensorSpec | None,
    running_var: TensorSpec | None,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    eps: float,
) -> TensorSpec:
    checked_channels(
        x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if (running_mean is None) != (running_var is None):
        raise DispatchValueError("give both running_mean and running_var, or neither.")
    if running_mean is None:
        _check_has_variance(x)
        if not eps > 0:
            raise DispatchValueError(f"in training, eps must be above 0, not {eps}.")
    return x


def _grad_batch_norm(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    eps: float,
    needed: Needed,
) -> Gradients:
    needs_x, needs_mean, needs_var, needs_weight = needed
    g_x = g_mean = g_var = g_weight = None
    is_training = running_mean is None
    if is_training or needs_weight or needs_var:
        normalised = xp.batch_norm(x, running_mean, running_var, training=is_training, eps=eps)
    if is_training and needs_x:
        g_normalised = times_weight(xp, g, weight, x.ndim - 2)
        g_x = grad_standardised(xp, g_normalised, x, normalised, _batch_axes(x), eps)
    elif needs_x or needs_mean:
        g_x = xp.batch_norm(g, xp.zeros_like(running_var), running_var, weight, eps=eps)
        g_mean = channels_last(xp, -g_x) if needs_mean else None
    if needs_weight or needs_var:
        g_weight = channels_last(xp, g * normalised)
        if needs_var:
            g_var = g_weight * times_weight(xp, -0.5 / (running_var + eps), weight)
    return g_x, g_mean, g_var, g_weight


def _whole_axes(x: TensorSpec, running_mean: TensorSpec | None) -> dict[str, Axes]:
    if running_mean is None:
        return {"x": _batch_axes(x), "weight": (), "bias": ()}
    return {"x": 1}


@builtin(
    IN_FLOAT32,
    infer=_infer_batch_norm,
    whole_axes=_whole_axes,
    grad={("x", "running_mean", "running_var", "weight"): _grad_batch_norm, "bias": channels_last},
)
def batch_norm(
    x: In,
    running_mean: In | None,
    running_var: In | None,
    weight: In = None,
    bias: In = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """x of shape (N, C, ...) normalised by each channel's statistics, times weight, plus bias.

    If running_mean and running_var are None, the op uses the statistics of x, as in training. The
    function pn.batch_norm also takes training and momentum.
    """
    trailing = x.ndim - 2
    if running_mean is None or running_var is None:
        by_channel = x.swapaxes(0, 1)
        rows = by_channel.reshape(len(by_channel), math.prod(by_channel.shape[1:]))
        normalised = standardised(rows, eps).reshape(by_channel.shape)
        normalised = np.ascontiguousarray(normalised.swapaxes(0, 1))
        return scale_and_shift(normalised, weight, bias, trailing)
    scale = (1 if weight is None else weight) / np.sqrt(running_var + eps)
    result = x - per_channel(running_mean, trailing)
    result *= per_channel(scale, trailing)
    if bias is not None:
        result += per_channel(bias, trailing)
    # Only a huge mean, scale or bias can make a step overflow where the result would not.
    vectors = (running_mean, scale) if bias is None else (running_mean, scale, bias)
    if not is_huge(np.concatenate(vectors)):
        return result
    # Compute half of the result, with the scale's power of two applied last.
    fraction, exponent = np.frexp(np.ones_like(scale) if weight is None else weight)
    root_fraction, root_exponent = np.frexp(np.sqrt(running_var + eps))
    half = x / 2 - per_channel(running_mean, trailing) / 2
    half *= per_channel(fraction / root_fraction / 2, trailing)
    half = np.ldexp(half, per_channel(exponent - root_exponent + 1, trailing))
    if bias is not None:
        half += per_channel(bias, trailing) / 2
    return np.where(np.isfinite(result), result, 2 * half)


def _infer_update(running_mean: TensorSpec, running_var: TensorSpec, x: TensorSpec) -> None:
    checked_channels(x, running_mean=running_mean, running_var=running_var)
    _check_has_variance(x)


@builtin(
    infer=_infer_update,
    promote="to_float",
    dtypes=Float(),
    widen=True,
    whole_axes=lambda x: {"running_mean": (), "running_var": (), "x": _batch_axes(x)},
    grad={"x": None},
)
def update_running_stats(
    running_mean: Statistic, running_var: Statistic, x: In, /, *, momentum: float = 0.1
) -> None:
    """Move each statistic by momentum towards the mean or the unbiased variance of x's channels.

    An empty batch changes nothing. No gradient flows from the statistics to x.
    """
    if not x.size:
        return
    mean = reductions.mean.kernel(x, axis=_batch_axes(x))
    variance = reductions.var.kernel(x, axis=_batch_axes(x), correction=1)
    for running, of_batch in ((running_mean, mean), (running_var, variance)):
        updated = (1 - momentum) * upcast(running) + momentum * of_batch
        running[...] = cast(updated, from_numpy(running.dtype))
