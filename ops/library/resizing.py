"""These ops resize an image, by interpolation or by adaptive pooling."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import REAL, Float, Kind
from ops.errors import DispatchTypeError, DispatchValueError, shown
from ops.infer import checked_shape, shape_of_rank
from ops.library._grad import Namespace, Spec, Tensor, add_at, along
from ops.library._pooling_kernels import AdaptivePooling
from ops.library.windows import Kernel, Steps, per_axis
from ops.registry import builtin
from ops.spec import Size, TensorSpec, spec_of
from ops.whole_axes import last_two_axes

Mode = Literal["nearest", "bilinear"]
Factors = float | tuple[float, ...] | None


def _factors(scale_factor: Factors, rank: int) -> tuple[float | None, ...]:
    if scale_factor is None:
        return (None,) * rank
    factors = scale_factor if isinstance(scale_factor, tuple) else (scale_factor,) * rank
    if len(factors) != rank or not all(0 < each < 2**31 for each in factors):
        raise DispatchValueError(
            f"scale_factor must be 1 or {rank} finite numbers above 0, not {shown(scale_factor)}."
        )
    return factors


def _new_sizes(space: tuple[Size, ...], size: Steps | None, scale_factor: Factors) -> Any:
    if size is not None:
        return per_axis("size", size, len(space), least=1)
    pairs = zip(space, _factors(scale_factor, len(space)), strict=True)
    return tuple(math.floor(n * factor) if n and factor else n for n, factor in pairs)


def _infer_interpolate(
    x: TensorSpec, size: Steps | None, scale_factor: Factors, mode: Mode, align_corners: bool | None
) -> TensorSpec:
    if (size is None) == (scale_factor is None):
        raise DispatchValueError("give one of size and scale_factor.")
    if mode == "nearest" and align_corners is not None:
        raise DispatchValueError("align_corners is for the mode 'bilinear', not 'nearest'.")
    if mode == "bilinear" and x.dtype.category is not Kind.FLOAT:
        raise DispatchTypeError(f"x is {x.dtype}, but 'bilinear' needs a float. Use pn.astype.")
    if x.shape is None:
        return x
    shape = shape_of_rank("x", x, *((4,) if mode == "bilinear" else (3, 4, 5)))
    sizes = _new_sizes(shape[2:], size, scale_factor)
    if 0 in (*shape[2:], *sizes):
        raise DispatchValueError(f"an image cannot be empty, as from {shape[2:]} to {sizes}.")
    checked_shape([each or 0 for each in (*shape[:2], *sizes)], "the result's shape")
    return spec_of((*shape[:2], *sizes), x.dtype)


class _Sources(NamedTuple):
    """Along one axis, where each element of the result comes from."""

    lower: Array
    upper: Array
    weights: Array | None
    """The weights of the upper elements. None if the lower ones are taken as they are."""


def _sources(
    old: int, new: int, factor: float | None, mode: Mode, align_corners: bool | None
) -> _Sources:
    step = old / new if factor is None else 1 / factor
    places = np.arange(new)
    if mode == "nearest":  # In float32, so that a place on a border falls as it does in PyTorch.
        lower = (places.astype(np.float32) * np.float32(step)).astype(np.intp).clip(max=old - 1)
        return _Sources(lower, lower, None)
    if old == new:
        return _Sources(places, places, None)
    exact = places * (old - 1) / max(new - 1, 1) if align_corners else (places + 0.5) * step - 0.5
    exact = exact.clip(0, old - 1)
    lower = exact.astype(np.intp)
    return _Sources(lower, np.ceil(exact).astype(np.intp), exact - lower)


def _sources_by_axis(
    shape: Any, size: Steps | None, scale_factor: Factors, mode: Mode, align_corners: bool | None
) -> dict[int, _Sources]:
    space = shape[2:]
    axes = zip(
        space,
        _new_sizes(space, size, scale_factor),
        _factors(scale_factor, len(space)),
        strict=True,
    )
    return {axis: _sources(*each, mode, align_corners) for axis, each in enumerate(axes, 2)}


def _on_axis(vector: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis of an array of this rank."""
    return vector.reshape(len(vector), *[1] * (rank - 1 - axis))


def _grad_interpolate(
    xp: Namespace,
    g: Tensor,
    x_spec: Spec,
    size: Steps | None,
    scale_factor: Factors,
    mode: Mode,
    align_corners: bool | None,
) -> Tensor:
    sources = _sources_by_axis(x_spec.shape, size, scale_factor, mode, align_corners)
    for axis, (lower, upper, weights) in sources.items():
        shape = (*g.shape[:axis], x_spec.shape[axis], *g.shape[axis + 1 :])
        if weights is not None:
            g_upper = g * xp.asarray(_on_axis(weights, axis, g.ndim), dtype=g.dtype)
            g = xp.concat([g - g_upper, g_upper], axis=axis)
            lower = np.concat([lower, upper])
        g = add_at(xp, g, along(axis, g.ndim, lower), shape)
    return g


def _interpolating(
    x: Any, size: Steps | None, scale_factor: Factors, mode: Mode, align_corners: bool | None
) -> Kernel:
    """The kernel for the shape and the dtype of x, which is an array or a spec."""
    dtype = np.float64 if str(x.dtype) == "float64" else np.float32
    sources, steps = _sources_by_axis(x.shape, size, scale_factor, mode, align_corners), []
    for axis, (lower, upper, weights) in reversed(sources.items()):
        shares = None
        if weights is not None:
            # Where both are one element, each gets half: 0 times inf would be NaN.
            weights = _on_axis(np.where(lower == upper, 0.5, weights), axis, x.ndim)
            shares = (1 - weights).astype(dtype), weights.astype(dtype)
        steps.append((axis, lower, upper, shares))

    def resize(x: Array, *_: object) -> Array:
        for axis, lower, upper, shares in steps:
            result = x.take(lower, axis)
            if shares is not None:
                result *= shares[0]
                result += x.take(upper, axis) * shares[1]
            x = result
        return x

    return resize


@builtin(
    infer=_infer_interpolate,
    variant=_interpolating,
    dtypes=REAL,
    widen=True,
    whole_axes=lambda x: tuple(range(2, x.ndim)),
    grad={"x": _grad_interpolate},
)
def interpolate(
    x: In,
    size: Steps | None = None,
    scale_factor: Factors = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
) -> Array:
    """x of shape (N, C, ...) at another size, or scaled by a factor.

    "bilinear" is for (N, C, H, W). With align_corners, it keeps the corners' values.
    """
    return _interpolating(x, size, scale_factor, mode, align_corners)(x)


OutputSize = int | tuple[int | None, ...]


def _pooled_sizes(space: tuple[Size, ...], output_size: OutputSize) -> Any:
    sizes = (output_size,) * 2 if isinstance(output_size, int) else output_size
    if len(sizes) != 2:
        raise DispatchValueError(f"output_size must be 1 or 2 sizes, not {shown(output_size)}.")
    checked_shape([each or 0 for each in sizes], "output_size")
    return tuple(old if new is None else new for old, new in zip(space, sizes, strict=True))


def _infer_adaptive_avg_pool2d(x: TensorSpec, output_size: OutputSize) -> TensorSpec:
    shape = shape_of_rank("x", x, 4, 3)
    if 0 in shape[-2:]:
        raise DispatchValueError("x has an empty image, which has no mean.")
    sizes = _pooled_sizes(shape[-2:], output_size)
    return spec_of(None if x.shape is None else (*shape[:-2], *sizes), x.dtype)


def _adaptive_pooling(x: Any, output_size: OutputSize) -> Kernel:
    """The kernel for the shape of x, which is an array or a spec."""
    return AdaptivePooling(x.shape, _pooled_sizes(x.shape[-2:], output_size)).average


def _grad_adaptive_avg_pool2d(xp: Namespace, g: Tensor, x_spec: Spec) -> Tensor:
    return xp.run_op("adaptive_avg_pool2d_backward", g, x_spec.shape[-2:])


@builtin(
    infer=_infer_adaptive_avg_pool2d,
    variant=_adaptive_pooling,
    promote="to_float",
    dtypes=Float(),
    widen=True,
    whole_axes=last_two_axes,
    aliases=["AdaptiveAvgPool2D"],
    grad={"x": _grad_adaptive_avg_pool2d},
)
def adaptive_avg_pool2d(x: In, output_size: OutputSize) -> Array:
    """The means of a grid of output_size windows that covers each image. None keeps a size."""
    return _adaptive_pooling(x, output_size)(x)


def _infer_adaptive_backward(gradient: TensorSpec, size: tuple[int, int]) -> TensorSpec:
    shape = shape_of_rank("gradient", gradient, 4, 3)
    if 0 in checked_shape(size, "size"):
        raise DispatchValueError("size is that of an empty image, which has no mean.")
    return spec_of(None if gradient.shape is None else (*shape[:-2], *size), gradient.dtype)


def _adaptive_unpooling(gradient: Any, size: tuple[int, int]) -> Kernel:
    return AdaptivePooling((*gradient.shape[:-2], *size), gradient.shape[-2:]).average_backward


@builtin(
    infer=_infer_adaptive_backward,
    variant=_adaptive_unpooling,
    dtypes=Float(),
    widen=True,
    autocast="never",
    whole_axes=last_two_axes,
    grad={
        "gradient": lambda xp, g, gradient_spec: xp.adaptive_avg_pool2d(g, gradient_spec.shape[-2:])
    },
)
def adaptive_avg_pool2d_backward(gradient: In, size: tuple[int, int]) -> Array:
    """The gradient of adaptive_avg_pool2d, for images of a size."""
    return _adaptive_unpooling(gradient, size)(gradient)
