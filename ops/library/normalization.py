"""Normalisation ops, such as ``layer_norm`` and ``group_norm``."""

import math

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError, shown
from ops.infer import Axes, check_fits, check_min_rank, infer_along_axis, same_size, shape_of_rank
from ops.library._compiled import compiled_as
from ops.library._grad import (
    Gradients,
    Namespace,
    Needed,
    Tensor,
    check_is_gradient_of,
    fused,
    grad_of_formula,
    unchanged,
)
from ops.library._moments import is_in_range, recompute_scaled
from ops.library._rules import IN_FLOAT32
from ops.library._summation import accurate_sum, sum_of_squares
from ops.library.norms import grad_vector_norm, vector_norm
from ops.library.reductions import unrounded_mean
from ops.registry import builtin
from ops.spec import Size, TensorSpec, spec_of
from ops.whole_axes import along_axis, last_axis

_LARGE_MEAN = 4  # In standard deviations. The rounding error of a larger mean shows in the result.


def _infer_last_axis_norm(
    x: TensorSpec, weight: TensorSpec | None, bias: TensorSpec | None = None
) -> TensorSpec:
    check_min_rank("x", x, 1)
    for name, spec in (("weight", weight), ("bias", bias)):
        if spec is not None and x.shape is not None:
            check_fits(name, spec.shape, x.shape[-1:])
            # PyTorch takes the shape here, and (768,) must not pass as a weight that broadcasts.
            same_size(f"the last sizes of x and {name}", x.shape[-1], *(spec.shape or ()))
    return spec_of(x.shape, x.dtype)


def _centred(x: Array) -> tuple[Array, Array]:
    """A copy with a mean of 0 along the last axis, and its mean square."""
    count = x.shape[-1]
    mean = accurate_sum(x, -1, keepdims=True) / count
    centred = x - mean
    variance = sum_of_squares(centred) / count
    has_large_mean = np.abs(mean) > _LARGE_MEAN * np.sqrt(variance)
    if np.count_nonzero(has_large_mean):  # On a few rows, any() takes a microsecond longer.
        centred -= np.where(has_large_mean, accurate_sum(centred, -1, keepdims=True) / count, 0)
        variance = sum_of_squares(centred) / count
    return centred, variance


def _standardised_and_mean_square(x: Array, eps: float, is_centred: bool) -> tuple[Array, Array]:
    """A copy with a mean square of 1 along the last axis, and if ``is_centred`` a mean of 0.

    The second result is the mean square that x had, which may have overflowed or lost digits.
    """
    rows, mean_square = _centred(x) if is_centred else (x, sum_of_squares(x) / x.shape[-1])
    result = np.divide(rows, np.sqrt(mean_square + eps), out=rows if is_centred else None)
    is_accurate = is_in_range(mean_square)
    if x.size and eps >= 0 and not is_accurate.all():

        def finish(rows: Array, mean_squares: Array, scale: Array) -> Array:
            return (rows / np.hypot(np.sqrt(mean_squares), math.sqrt(eps) / scale)).astype(x.dtype)

        recomputed = recompute_scaled(finish, x, -1, ~is_accurate, is_centred)
        np.place(result, np.broadcast_to(~is_accurate, x.shape), recomputed)
    return result, mean_square


def per_channel(vector: Array, trailing: int) -> Array:
    """A vector, shaped to broadcast along the axis that ``trailing`` axes follow."""
    return vector.reshape(vector.shape + (1,) * trailing) if trailing else vector


def is_huge(vector: Array) -> bool:
    """Whether its squares overflow. Adding a smaller vector cannot cause or undo an overflow."""
    return not math.isfinite(np.vdot(vector, vector))


def scale_and_shift(x: Array, weight: Array | None, bias: Array | None, trailing: int = 0) -> Array:
    """Overwrite x with x * weight + bias, along the axis that ``trailing`` axes follow."""
    if weight is not None and bias is not None and is_huge(bias):
        # The bias may bring back a product that would overflow.
        x *= per_channel(weight, trailing) / 2
        x += per_channel(bias, trailing) / 2
        return np.multiply(x, 2, out=x)
    if weight is not None:
        x *= per_channel(weight, trailing)
    if bias is not None:
        x += per_channel(bias, trailing)
    return x


def times_weight(xp: Namespace, g: Tensor, weight: Tensor, trailing: int = 0) -> Tensor:
    """The gradient of ``scale_and_shift`` for x."""
    if weight is None:
        return g
    return g * (xp.reshape(weight, (*weight.shape, *[1] * trailing)) if trailing else weight)


def _project_out(xp: Namespace, g: Tensor, normalised: Tensor, axis: Axes) -> Tensor:
    """g without its component along x, since scaling x does not change the result."""
    return g - normalised * xp.mean(g * normalised, axis=axis, keepdims=True)


def _add_eps_under_root(xp: Namespace, root: Tensor, eps: float) -> Tensor:
    """sqrt(root ** 2 + eps), with no overflow."""
    return xp.hypot(root, math.sqrt(eps)) if eps >= 0 else xp.sqrt(root * root + eps)


def grad_standardised(
    xp: Namespace, g: Tensor, x: Tensor, normalised: Tensor, axis: Axes, eps: float
) -> Tensor:
    """The gradient of x, from that of ``normalised``: x at mean 0 and variance 1 along axes."""
    divisor = _add_eps_under_root(xp, xp.std(x, axis=axis, keepdims=True), eps)
    g = _project_out(xp, g, normalised, axis)
    g = g - xp.mean(g, axis=axis, keepdims=True)
    return g / divisor


def _norm_gradient(
    xp: Namespace, g: Tensor, x: Tensor, weight: Tensor, eps: float, is_centred: bool
) -> Tensor:
    """The gradient of x in layer_norm, or if not ``is_centred`` in rms_norm."""
    g = times_weight(xp, g, weight)
    if is_centred:
        return grad_standardised(xp, g, x, xp.layer_norm(x, eps=eps), -1, eps)
    rms = xp.linalg.vector_norm(x / math.sqrt(x.shape[-1]), axis=-1, keepdims=True)
    divisor = _add_eps_under_root(xp, rms, eps)
    return _project_out(xp, g, x / divisor, -1) / divisor


def _infer_norm_backward(grad: TensorSpec, x: TensorSpec, weight: TensorSpec | None) -> TensorSpec:
    check_is_gradient_of(grad, x)
    return _infer_last_axis_norm(x, weight)


def _grad_norm_backward(
    xp: Namespace, g: Tensor, grad: Tensor, x: Tensor, weight: Tensor, eps: float, is_centred: bool
) -> Gradients:
    return grad_of_formula(xp, g, _norm_gradient, (grad, x, weight), eps, is_centred)


@builtin(
    IN_FLOAT32,
    infer=_infer_norm_backward,
    whole_axes=last_axis,
    grad={("grad", "x", "weight"): _grad_norm_backward},
)
@compiled_as("norm_backward", row_inputs=2)
def norm_backward(grad: In, x: In, weight: In | None, eps: float, is_centred: bool, /) -> Array:
    """The gradient of x in layer_norm, or if not is_centred in rms_norm."""
    normalised, mean_square = _standardised_and_mean_square(x, eps, is_centred)
    divisor, is_accurate = np.sqrt(mean_square + eps), is_in_range(mean_square)
    if x.size and eps >= 0 and not is_accurate.all():

        def finish(rows: Array, mean_squares: Array, scale: Array) -> Array:
            return np.hypot(np.sqrt(mean_squares) * scale, math.sqrt(eps)).astype(x.dtype)

        np.place(divisor, ~is_accurate, recompute_scaled(finish, x, -1, ~is_accurate, is_centred))
    g = grad if weight is None else grad * weight
    g = g - normalised * unrounded_mean(g * normalised, -1, True)
    if is_centred:
        g -= unrounded_mean(g, -1, True)
    g /= divisor
    return g


def _grad_layer_norm(
    xp: Namespace, g: Tensor, x: Tensor, weight: Tensor, eps: float, needed: Needed
) -> Gradients:
    g_x = fused(xp, "norm_backward", _norm_gradient, g, x, weight, eps, True) if needed[0] else None
    return g_x, g * xp.layer_norm(x, None, None, eps) if needed[1] else None


def _grad_rms_norm(
    xp: Namespace, g: Tensor, x: Tensor, weight: Tensor, eps: float | None, needed: Needed
) -> Gradients:
    eps = xp.finfo(x.dtype).eps if eps is None else eps
    g_x = (
        fused(xp, "norm_backward", _norm_gradient, g, x, weight, eps, False) if needed[0] else None
    )
    return g_x, g * xp.rms_norm(x, None, eps) if needed[1] else None


@compiled_as("norm")
def _norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float, is_centred: bool
) -> Array:
    for vector in (weight, bias):  # A call with new sizes skips infer, and a size of 1 broadcasts.
        if vector is not None and vector.ndim and len(vector) != x.shape[-1]:
            raise DispatchValueError("weight and bias must match the last axis of x.")
    return scale_and_shift(_standardised_and_mean_square(x, eps, is_centred)[0], weight, bias)


def standardised(x: Array, eps: float) -> Array:
    """A copy with a mean of 0 and a variance of 1 along the last axis."""
    return _norm(x, None, None, eps, True)


@builtin(
    IN_FLOAT32,
    infer=_infer_last_axis_norm,
    whole_axes=last_axis,
    grad={("x", "weight"): _grad_layer_norm, "bias": unchanged},
)
def layer_norm(x: In, weight: In = None, bias: In = None, eps: float = 1e-5) -> Array:
    """x brought to mean 0 and variance 1 along its last axis, times weight, plus bias."""
    return _norm(x, weight, bias, eps, True)


@builtin(
    IN_FLOAT32,
    infer=_infer_last_axis_norm,
    whole_axes=last_axis,
    grad={("x", "weight"): _grad_rms_norm},
)
def rms_norm(x: In, weight: In = None, eps: float | None = None) -> Array:
    """x over its root mean square along the last axis, times weight.

    eps is by default the machine epsilon of float32, or of float64 for float64.
    """
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return _norm(x, weight, None, eps, False)


def checked_channels(x: TensorSpec, **vectors: TensorSpec | None) -> Size:
    """The size of axis 1, which each vector must have."""
    check_min_rank("x", x, 2)
    channels = x.shape[1] if x.shape else None
    for name, spec in vectors.items():
        if spec is not None:
            same_size(
                f"the channels of x and the length of {name}",
                channels,
                *shape_of_rank(name, spec, 1),
            )
    return channels


def channels_last(xp: Namespace, g: Tensor) -> Tensor:
    """A gradient for a vector of channels, which is then summed like any that was broadcast."""
    return xp.moveaxis(g, 1, -1)


def _infer_group_norm(
    x: TensorSpec, num_groups: int, weight: TensorSpec | None, bias: TensorSpec | None
) -> TensorSpec:
    channels = checked_channels(x, weight=weight, bias=bias)
    in_range = 1 <= num_groups <= (channels or 2**31)
    if not in_range or (channels is not None and channels % num_groups != 0):
        raise DispatchValueError(
            f"num_groups must divide the channels of x, not be {shown(num_groups)}."
        )
    return x


def _grad_group_norm(
    xp: Namespace, g: Tensor, x: Tensor, num_groups: int, weight: Tensor, eps: float, needed: Needed
) -> Gradients:
    g_x = None
    if needed[0]:
        groups = (len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
        g_groups = xp.reshape(times_weight(xp, g, weight, x.ndim - 2), groups)
        x_groups = xp.reshape(x, groups)
        g_x = fused(xp, "norm_backward", _norm_gradient, g_groups, x_groups, None, eps, True)
        g_x = xp.reshape(g_x, x.shape)
    return g_x, channels_last(xp, g * xp.group_norm(x, num_groups, eps=eps)) if needed[1] else None


@builtin(
    IN_FLOAT32,
    infer=_infer_group_norm,
    whole_axes=lambda x: {"x": tuple(range(1, x.ndim))},
    grad={("x", "weight"): _grad_group_norm, "bias": channels_last},
)
def group_norm(
    x: In, num_groups: int, weight: In = None, bias: In = None, eps: float = 1e-5
) -> Array:
    """x of shape (N, C, ...) normalised over each group of channels, times weight, plus bias."""
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    normalised = standardised(groups, eps)
    return scale_and_shift(normalised.reshape(x.shape), weight, bias, x.ndim - 2)


def _grad_normalize(xp: Namespace, g: Tensor, x: Tensor, p: float, axis: int, eps: float) -> Tensor:
    norm = xp.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    divisor = xp.clip(norm, min=eps)
    g_norm = xp.where(norm >= eps, -xp.sum(g * (x / divisor), axis=axis, keepdims=True), 0)
    return (g + grad_vector_norm(xp, g_norm, x, norm, axis, p)) / divisor


@builtin(
    IN_FLOAT32,
    infer=infer_along_axis,
    whole_axes=along_axis,
    grad={"x": _grad_normalize},
)
def normalize(x: In, p: float = 2.0, axis: int = 1, eps: float = 1e-12) -> Array:
    """x over its p-norm along an axis, or over eps where that is greater."""
    norm = vector_norm.kernel(x, axis=axis, keepdims=True, ord=p)
    if np.isinf(norm).any():  # A norm can be out of range where no element is.
        shrink = np.where(np.isinf(norm), 2.0**-64, 1).astype(x.dtype)
        x = x * shrink
        norm = vector_norm.kernel(x, axis=axis, keepdims=True, ord=p)
    return x / np.maximum(norm, eps)
