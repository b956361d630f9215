"""Losses that compare each element with its target."""

import math
from typing import Any, Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError
from ops.infer import Axes, broadcast, check_fits, same_size
from ops.library import _direct
from ops.library._grad import Gradients, Namespace, Needed, Tensor
from ops.library._reducing_losses import Reduction, reduce_losses, weighted
from ops.library._rules import IN_FLOAT32
from ops.library._summation import accurate_sum
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of

DivergenceReduction = Literal["none", "mean", "sum", "batchmean"]


def _infer_loss(x: TensorSpec, target: TensorSpec, reduction: str) -> TensorSpec:
    unreduced = broadcast(x, target)
    return unreduced if reduction == "none" else spec_of((), x.dtype)


def _check_same_shape(x: TensorSpec, name: str, other: TensorSpec | None) -> None:
    """For an input whose broadcasting would hide a mistake."""
    if other is not None and x.shape is not None and other.shape is not None:
        same_size(f"the ranks of x and {name}", len(x.shape), len(other.shape))
        for axis, sizes in enumerate(zip(x.shape, other.shape, strict=True)):
            same_size(f"the sizes of x and {name} along axis {axis}", *sizes)


def _whole_if_reduced(reduction: str) -> Axes:
    return () if reduction == "none" else None


LOSS: Rules = {**IN_FLOAT32, "whole_axes": _whole_if_reduced}


def _over_count(xp: Namespace, g: Tensor, x: Tensor, target: Tensor) -> Tensor:
    """The gradient of each loss, from the gradient of their mean."""
    return g / max(math.prod(xp.broadcast_shapes(x.shape, target.shape)), 1)


def _grad_mse_loss(
    g: Tensor, x: Tensor, target: Tensor, reduction: Reduction, needed: Needed
) -> Gradients:
    difference = x - target
    g_x = difference * (g * (2 / max(difference.size, 1) if reduction == "mean" else 2))
    return g_x, -g_x if needed[1] else None


@builtin(LOSS, infer=_infer_loss, aliases=["MSELoss"], grad={("x", "target"): _grad_mse_loss})
def mse_loss(x: In, target: In, *, reduction: Reduction = "mean") -> Array:
    """(x - target) ** 2: for each element, or its mean or sum."""
    losses = np.square(x - target)
    result = reduce_losses(losses, reduction, losses.size)
    if reduction == "mean" and result == np.inf:  # A square may overflow where the mean does not.
        return accurate_sum(np.asarray(np.square((x - target) / losses.size**0.5)), None)
    return result


def _infer_l1_loss(
    x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: Reduction
) -> TensorSpec:
    _check_same_shape(x, "weight", weight)
    return _infer_loss(x, target, reduction)


def _grad_l1_loss(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    reduction: Reduction,
    needed: Needed,
) -> Gradients:
    needs_x, needs_target, needs_weight = needed
    difference = x - target
    if reduction == "mean":
        g = g / (max(difference.size, 1) if weight is None else xp.sum(weight))
    g_x = g_target = g_weight = None
    if needs_x or needs_target:
        g_x = xp.sign(difference) * (g if weight is None else g * weight)
        g_target = -g_x if needs_target else None
    if needs_weight:
        losses = xp.abs(difference)
        if reduction == "mean":  # Each weight is in the divisor once, however often it broadcasts.
            repeats = max(losses.size, 1) / max(weight.size, 1)
            losses = losses - xp.l1_loss(x, target, weight=weight) / repeats
        g_weight = g * losses
    return g_x, g_target, g_weight


@builtin(LOSS, infer=_infer_l1_loss, grad={("x", "target", "weight"): _grad_l1_loss})
def l1_loss(x: In, target: In, *, reduction: Reduction = "mean", weight: In = None) -> Array:
    """abs(x - target): for each element, or its mean or sum.

    weight has the shape of x and scales each loss. The mean then divides by the sum of weight.
    """
    losses = np.abs(x - target)
    if weight is None:
        return reduce_losses(losses, reduction, losses.size)
    return reduce_losses(weighted(losses, weight), reduction, accurate_sum(weight, None))


def _infer_huber_loss(
    x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: Reduction, delta: float
) -> TensorSpec:
    if not delta > 0:
        raise DispatchValueError(f"delta must be above 0, not {delta}.")
    return _infer_l1_loss(x, target, weight, reduction)


def _grad_huber_loss(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    reduction: Reduction,
    delta: float,
    weight: Tensor,
    needed: Needed,
) -> Gradients:
    needs_x, needs_target, needs_weight = needed
    g = _over_count(xp, g, x, target) if reduction == "mean" else g
    g_x = g_target = None
    if needs_x or needs_target:
        g_x = xp.clip(x - target, -delta, delta) * (g if weight is None else g * weight)
        g_target = -g_x if needs_target else None
    return g_x, g_target, g * xp.huber_loss(x, target, "none", delta) if needs_weight else None


@builtin(LOSS, infer=_infer_huber_loss, grad={("x", "target", "weight"): _grad_huber_loss})
def huber_loss(
    x: In, target: In, reduction: Reduction = "mean", delta: float = 1.0, weight: In = None
) -> Array:
    """d ** 2 / 2 where d = abs(x - target) is below delta, and else delta * (d - delta / 2).

    weight has the shape of x and scales each loss. The mean divides by the number of losses.
    """
    distances = np.abs(x - target)
    losses = _direct.where(
        distances < delta, distances / 2 * distances, delta * (distances - delta / 2)
    )
    losses = losses if weight is None else weighted(losses, weight)
    return reduce_losses(losses, reduction, losses.size)


def batch_size(x: Any) -> int:
    """The divisor of the reduction "batchmean"."""
    return int(x.shape[0]) if x.shape else 1


def _grad_kl_div(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    reduction: DivergenceReduction,
    log_target: bool,
    needed: Needed,
) -> Gradients:
    if reduction == "mean":
        g = _over_count(xp, g, x, target)
    elif reduction == "batchmean":
        g = g / max(batch_size(x), 1)
    probabilities = xp.exp(target) if log_target else target
    g_x = g_target = None
    if needed[0]:
        shape = xp.broadcast_shapes(x.shape, target.shape)
        g_x = xp.broadcast_to(-g * probabilities, shape)
    if needed[1] and log_target:
        is_masked = target == -math.inf
        g_target = g * probabilities * xp.where(is_masked, 0, target - x + 1)
    elif needed[1]:  # There is no derivative at a target of 0, and PyTorch gives NaN there too.
        g_target = g * xp.where(target == 0, math.nan, xp.log(target) - x + 1)
    return g_x, g_target


@builtin(LOSS, infer=_infer_loss, grad={("x", "target"): _grad_kl_div})
def kl_div(
    x: In, target: In, *, reduction: DivergenceReduction = "mean", log_target: bool = False
) -> Array:
    """target * (log(target) - x), for log-probabilities x. It is 0 where target is 0.

    With log_target, target holds log-probabilities too. The reduction "batchmean" divides the sum
    by len(x), which gives the mean KL divergence of the rows. "mean" is over all elements.
    """
    probabilities = np.exp(target) if log_target else target
    logs = _direct.where(probabilities == 0, 0, target if log_target else np.log(target))
    losses = weighted(logs - x, probabilities)
    count = batch_size(x) if reduction == "batchmean" else losses.size
    return reduce_losses(losses, reduction, count)


def _infer_binary_cross_entropy(
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    pos_weight: TensorSpec | None,
    reduction: Reduction,
) -> TensorSpec:
    _check_same_shape(x, "target", target)
    for name, spec in (("weight", weight), ("pos_weight", pos_weight)):
        if spec is not None:
            check_fits(name, spec.shape, x.shape)
    return spec_of(x.shape if reduction == "none" else (), x.dtype)


def _grad_binary_cross_entropy(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    pos_weight: Tensor,
    reduction: Reduction,
    needed: Needed,
) -> Gradients:
    needs_x, needs_target, needs_weight, needs_pos_weight = needed
    g_x = g_target = g_weight = g_pos_weight = None
    g = g / max(x.size, 1) if reduction == "mean" else g
    if needs_weight:
        g_weight = g * xp.binary_cross_entropy_with_logits(
            x, target, pos_weight=pos_weight, reduction="none"
        )
    if not (needs_x or needs_target or needs_pos_weight):
        return None, None, g_weight, None
    g = g if weight is None else g * weight
    pos_weight, negated = 1 if pos_weight is None else pos_weight, -x
    if needs_x:
        g_x = g * ((1 - target) * xp.sigmoid(x) - pos_weight * target * xp.sigmoid(negated))
    if needs_target or needs_pos_weight:
        positive_costs = xp.logaddexp(negated, 0)
    if needs_target:
        g_target = g * (pos_weight * positive_costs - xp.logaddexp(x, 0))
    if needs_pos_weight:
        g_pos_weight = g * target * xp.where(target == 0, 0, positive_costs)
    return g_x, g_target, g_weight, g_pos_weight


@builtin(
    LOSS,
    infer=_infer_binary_cross_entropy,
    aliases=["BCEWithLogitsLoss"],
    grad={("x", "target", "weight", "pos_weight"): _grad_binary_cross_entropy},
)
def binary_cross_entropy_with_logits(
    x: In, target: In, weight: In = None, *, reduction: Reduction = "mean", pos_weight: In = None
) -> Array:
    """The cross entropy of sigmoid(x) with probabilities of the same shape.

    weight scales each loss, and pos_weight the part of it for the positive class.
    """
    shared = np.log1p(np.exp(-np.abs(x)))
    positive = target if pos_weight is None else target * pos_weight
    losses = weighted(shared - np.minimum(x, 0), positive)
    losses = losses + weighted(shared + np.maximum(x, 0), 1 - target)
    return reduce_losses(losses if weight is None else weighted(losses, weight), reduction, x.size)
