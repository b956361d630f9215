"""Losses over a class axis: ``cross_entropy`` and ``nll_loss``."""

from typing import Annotated, Any

import numpy as np

from ops.args import In, Input
from ops.blocks import BLOCK, block_keys
from ops.casting import Array
from ops.device import CPU
from ops.dtype import REAL, Kind
from ops.errors import DispatchValueError
from ops.extensions import compiled
from ops.infer import Axes, check_min_rank, same_size, shape_of_rank
from ops.library._compiled import compiled_as
from ops.library._grad import Namespace, Spec, Tensor
from ops.library._reducing_losses import Reduction, reduce_losses, weighted
from ops.library._rules import IN_FLOAT32, UNSIGNED, Indices
from ops.library._summation import accurate_sum, without_overflow
from ops.library.activations import grad_softmax, log_softmax
from ops.library.indexing import check_bounds
from ops.registry import builtin
from ops.spec import TensorSpec, shape_text, spec_of


def _class_axis(x: Any) -> int:
    """Logits are (N, C, ...), or (C,) for one item."""
    return min(x.ndim - 1, 1)


def _infer_cross_entropy(
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    ignore_index: int,
    reduction: Reduction,
    label_smoothing: float,
) -> TensorSpec:
    if not 0 <= label_smoothing <= 1:
        raise DispatchValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    if ignore_index >= 0 and target.dtype.category is Kind.FLOAT:
        raise DispatchValueError("ignore_index is for a target of int classes, not probabilities.")
    check_min_rank("x", x, 1)
    if x.shape is None:
        return spec_of(None if reduction == "none" else (), x.dtype)
    axis = _class_axis(x)
    items = x.shape[:axis] + x.shape[axis + 1 :]
    needed = x.shape if target.dtype.category is Kind.FLOAT else items
    have = needed if target.shape is None else target.shape
    if len(have) != len(needed) or any(
        None not in (n, m) and n != m for n, m in zip(have, needed, strict=True)
    ):
        raise DispatchValueError(
            f"a target of {target.dtype} must have shape {shape_text(needed)}."
        )
    if weight is not None:
        same_size(
            "the classes of x and the length of weight",
            x.shape[axis],
            *shape_of_rank("weight", weight, 1),
        )
    return spec_of(items if reduction == "none" else (), x.dtype)


@compiled_as("are_all_counted")
def _are_all_counted(target: Array, classes: int, ignore_index: int) -> bool:
    """Whether each label is a class, and none is ignored. As unsigned, a negative label is huge."""
    unsigned = target.view(UNSIGNED[target.itemsize])
    greatest = unsigned.item(unsigned.argmax())  # On a small batch, max() takes twice as long.
    sign_bit = 2 ** (8 * target.itemsize - 1)
    return not 0 <= ignore_index < classes and greatest < min(classes, sign_bit)


def _subtract_row_max(x: Array) -> tuple[Array, Array, Array]:
    """x minus each row's maximum, and the flat indices of each row's start and of its maximum."""
    starts = np.arange(0, x.size, x.shape[1])
    maxima = starts + x.argmax(1)
    return np.subtract(x, x.take(maxima)[:, None], order="C"), starts, maxima


@compiled_as("softmax")
def _softmax_of_rows(x: Array, axis: int) -> Array:
    """The softmax of a matrix's rows, in C order. On a small batch it is quicker than the op's."""
    exps, _, _ = _subtract_row_max(x)
    np.exp(exps, out=exps)
    exps /= accurate_sum(exps, axis, keepdims=True)
    return exps


def _infer_label_residuals(x: TensorSpec, target: TensorSpec) -> TensorSpec:
    rows, _ = shape_of_rank("x", x, 2)
    same_size("the lengths of x and target", rows, *shape_of_rank("target", target, 1))
    return x


def _grad_label_residuals(
    xp: Namespace, g: Tensor, x: Tensor, target: Tensor, ignore_index: int, is_mean: bool
) -> Tensor:
    is_counted = (target != ignore_index)[:, None]
    g = g / xp.sum(is_counted) if is_mean else g
    return xp.where(is_counted, grad_softmax(xp, g, xp.softmax(x), axis=-1), 0)


@builtin(IN_FLOAT32, infer=_infer_label_residuals, grad={"x": _grad_label_residuals})
def label_residuals(x: In, target: Indices, ignore_index: int, is_mean: bool, /) -> Array:
    """softmax(x) less 1 at each row's label: the gradient of the usual cross_entropy."""
    if not x.size:
        return x.copy()
    residuals, starts = _softmax_of_rows(x, -1), np.arange(0, x.size, x.shape[1])
    if not _are_all_counted(target, x.shape[1], ignore_index):
        is_counted = target != ignore_index
        residuals[~is_counted] = 0
        starts, target = starts[is_counted], target[is_counted]
        check_bounds("target", target, 1, x.shape[1], allow_negative=False)
    residuals.ravel()[starts + target.astype(np.intp, copy=False)] -= 1
    if is_mean and len(starts):
        residuals /= len(starts)
    return residuals


def _on_class_axis(xp: Namespace, vector: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the class axis of x."""
    return vector if x.ndim <= 2 else xp.reshape(vector, (-1, *[1] * (x.ndim - 2)))


def _targets_and_grads(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    ignore_index: int,
    reduction: Reduction,
) -> tuple[Tensor, Tensor]:
    """Each item's target as probabilities, and the gradient of its loss. Both broadcast to x."""
    axis = _class_axis(x)
    new_axis = (*[slice(None)] * axis, None)
    g = g[new_axis] if reduction == "none" else g
    if target.dtype.category is Kind.FLOAT:
        count = x.size // max(x.shape[axis], 1)
        return target, (g / count if reduction == "mean" else g)
    labels = target[new_axis]
    is_label = labels == _on_class_axis(xp, xp.arange(x.shape[axis]), x)
    is_counted = labels != ignore_index
    if reduction == "mean" and weight is None:
        g = g / xp.sum(is_counted, dtype=g.dtype)
    elif reduction == "mean":
        g = g / xp.sum((is_label & is_counted) * _on_class_axis(xp, weight, x))
    return is_label.astype(g.dtype), xp.where(is_counted, g, 0)


def _smoothed(x: Tensor, probabilities: Tensor, label_smoothing: float) -> Tensor:
    if not label_smoothing:
        return probabilities
    return (1 - label_smoothing) * probabilities + label_smoothing / x.shape[_class_axis(x)]


def _grad_cross_entropy(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    ignore_index: int,
    reduction: Reduction,
    label_smoothing: float,
) -> Tensor:
    has_labels = x.ndim == 2 and target.dtype.category is Kind.INT
    if has_labels and weight is None and not label_smoothing and x.device is CPU:
        residuals = xp.run_op("label_residuals", x, target, ignore_index, reduction == "mean")
        return residuals * (g[:, None] if reduction == "none" else g)
    axis = _class_axis(x)
    target_probs, g = _targets_and_grads(xp, g, x, target, weight, ignore_index, reduction)
    target_probs = _smoothed(x, target_probs, label_smoothing)
    predicted = xp.softmax(x, axis)
    if weight is not None:
        target_probs = target_probs * _on_class_axis(xp, weight, x)
    if weight is not None or target.dtype.category is Kind.FLOAT:  # Else they sum to 1.
        predicted = predicted * xp.sum(target_probs, axis=axis, keepdims=True)
    return (predicted - target_probs) * g


def _grad_cross_entropy_target(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    reduction: Reduction,
    label_smoothing: float,
) -> Tensor:
    _, g = _targets_and_grads(xp, g, x, target, weight, -1, reduction)
    costs = xp.log_softmax(x, _class_axis(x)) * g * (label_smoothing - 1)
    return costs if weight is None else costs * _on_class_axis(xp, weight, x)


def _grad_cross_entropy_weight(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    out: Tensor,
    ignore_index: int,
    reduction: Reduction,
    label_smoothing: float,
) -> Tensor:
    axis = _class_axis(x)
    target_probs, g = _targets_and_grads(xp, g, x, target, weight, ignore_index, reduction)
    smoothed = _smoothed(x, target_probs, label_smoothing)
    costs = -smoothed * xp.where(smoothed == 0, 0, xp.log_softmax(x, axis))
    if reduction == "mean" and target.dtype.category is not Kind.FLOAT:
        costs = costs - target_probs * out  # The weights are in the mean's divisor too.
    return xp.moveaxis(costs * g, axis, -1)


@compiled_as("cross_entropy", row_inputs=2)
def _cross_entropy_of_rows(x: Array, labels: Array) -> Array:
    """The maximum's term of 1 is left out of each sum, where it would round the others away."""
    if x.size > 4 * BLOCK and len(x) > 1:
        keys = block_keys(labels.shape, 4 * BLOCK // x.shape[1])
        return np.concatenate([_cross_entropy_of_rows(x[key], labels[key]) for key in keys])
    shifted, starts, maxima = _subtract_row_max(x)
    picked = shifted.take(starts + labels)
    exps = np.exp(shifted, out=shifted)
    exps.ravel()[maxima] -= 1
    return np.log1p(accurate_sum(exps, -1)) - picked


def _negative_log_likelihoods(
    logs: Array, target: Array, weight: Array, ignore_index: int, axis: int
) -> tuple[Array, Array]:
    """Each item's loss, from log-probabilities with the classes last, and the weights' sum."""
    is_counted = target != ignore_index
    check_bounds("target", target[is_counted], axis, len(weight), allow_negative=False)
    labels = target[is_counted].astype(np.intp)
    picked = logs[(*np.nonzero(is_counted), labels) if target.ndim else labels]
    losses = np.zeros(target.shape, logs.dtype)
    losses[is_counted] = weighted(picked, -weight[labels])
    return losses, weight[labels].sum()


def _whole_class_axis(x: Any, target: TensorSpec, reduction: Reduction) -> dict[str, Axes] | None:
    axis = _class_axis(x)
    target_axes = axis if target.dtype.category is Kind.FLOAT else ()
    return {"x": axis, "target": target_axes} if reduction == "none" else None


@builtin(
    IN_FLOAT32,
    infer=_infer_cross_entropy,
    whole_axes=_whole_class_axis,
    grad={
        "x": _grad_cross_entropy,
        "target": _grad_cross_entropy_target,
        "weight": _grad_cross_entropy_weight,
    },
)
def cross_entropy(
    x: In,
    target: Annotated[Any, Input(group=None, dtypes=REAL)],
    weight: In = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The cross entropy of logits (N, C, ...) with int classes (N, ...) or float probabilities.

    weight is by class. The mean over classes is weighted, and leaves out those at ignore_index.
    """
    axis = _class_axis(x)
    classes = x.shape[axis]
    is_plain = x.ndim == 2 and weight is None and not label_smoothing and target.dtype.kind == "i"
    if is_plain and x.size and _are_all_counted(target, classes, ignore_index):
        losses = _cross_entropy_of_rows(x, target)
        mean = compiled.mean(losses, None, False) if compiled and reduction == "mean" else None
        return reduce_losses(losses, reduction, len(x)) if mean is None else mean
    logs = np.moveaxis(log_softmax.kernel(x, axis), axis, -1)
    weight = np.ones(classes, x.dtype) if weight is None else weight
    if target.dtype.kind not in "iu":
        probabilities = np.moveaxis(target, axis, -1).astype(x.dtype)
        probabilities = (1 - label_smoothing) * probabilities + label_smoothing / max(classes, 1)
        losses = accurate_sum(weighted(logs, -probabilities * weight), -1)
        return reduce_losses(losses, reduction, losses.size)
    losses, total_weight = _negative_log_likelihoods(logs, target, weight, ignore_index, axis)
    if label_smoothing:
        costs = weighted(logs, -weight)
        uniform = without_overflow(lambda terms: accurate_sum(terms, -1) / classes, costs)
        uniform = np.where(target != ignore_index, uniform, 0)
        losses = weighted(losses, 1 - label_smoothing) + label_smoothing * uniform
    return reduce_losses(losses, reduction, total_weight)


def _infer_nll_loss(
    x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: Reduction
) -> TensorSpec:
    return _infer_cross_entropy(x, target, weight, -1, reduction, label_smoothing=0)


def _grad_nll_loss(
    xp: Namespace,
    g: Tensor,
    x_spec: Spec,
    target: Tensor,
    weight: Tensor,
    ignore_index: int,
    reduction: Reduction,
) -> Tensor:
    target_probs, g = _targets_and_grads(xp, g, x_spec, target, weight, ignore_index, reduction)
    if weight is not None:
        target_probs = target_probs * _on_class_axis(xp, weight, x_spec)
    return -g * target_probs


def _grad_nll_weight(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    out: Tensor,
    ignore_index: int,
    reduction: Reduction,
) -> Tensor:
    target_probs, g = _targets_and_grads(xp, g, x, target, weight, ignore_index, reduction)
    costs = -x - out if reduction == "mean" else -x  # The weights are in the mean's divisor too.
    return xp.moveaxis(xp.where(target_probs == 0, 0, costs) * g, _class_axis(x), -1)


@builtin(
    IN_FLOAT32,
    infer=_infer_nll_loss,
    whole_axes=_whole_class_axis,
    grad={"x": _grad_nll_loss, "weight": _grad_nll_weight},
)
def nll_loss(
    x: In,
    target: Indices,
    weight: In = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Array:
    """cross_entropy with int classes, for an x that holds log-probabilities already."""
    axis = _class_axis(x)
    is_plain = x.ndim == 2 and weight is None and target.dtype.kind == "i"
    if is_plain and x.size and _are_all_counted(target, x.shape[axis], ignore_index):
        return reduce_losses(-1 * x[np.arange(len(x)), target], reduction, len(x))
    weight = np.ones(x.shape[axis], x.dtype) if weight is None else weight
    logs = np.moveaxis(x, axis, -1)
    losses, total_weight = _negative_log_likelihoods(logs, target, weight, ignore_index, axis)
    return reduce_losses(losses, reduction, total_weight)
