"""Pooling takes a batch of shape (N, C, H, W), or one image of shape (C, H, W)."""

import math
from typing import Any

from ops.args import In
from ops.casting import Array
from ops.dtype import REAL, Float
from ops.errors import DispatchValueError, shown
from ops.infer import checked_shape, shape_of_rank
from ops.library._grad import Namespace, Spec, Tensor, check_is_gradient_of
from ops.library._pooling_kernels import WindowPooling
from ops.library._rules import ON_REALS
from ops.library.windows import (
    Kernel,
    Steps,
    Window,
    Windows,
    as_attribute,
    from_attribute,
    output_sizes,
    per_axis,
    windows_for,
)
from ops.registry import builtin
from ops.spec import TensorSpec, spec_of
from ops.whole_axes import last_two_axes


def _pool_windows(
    kernel_size: Steps, stride: Steps | None, padding: Steps, dilation: Steps, ceil_mode: bool
) -> list[Window]:
    sizes = per_axis("kernel_size", kernel_size, rank=2, least=1)
    if stride is None or stride == ():
        stride = sizes
    windows = windows_for(sizes, stride, padding, dilation, ceil_mode)
    if any(each.before > each.span // 2 for each in windows):
        raise DispatchValueError(f"padding {shown(padding)} must be at most half the window.")
    return windows


def _infer_pool2d(
    x: TensorSpec,
    kernel_size: Steps,
    stride: Steps | None,
    padding: Steps,
    ceil_mode: bool,
    dilation: Steps = 1,
) -> TensorSpec:
    shape = shape_of_rank("x", x, 4, 3)
    space = output_sizes(
        shape[-2:], _pool_windows(kernel_size, stride, padding, dilation, ceil_mode)
    )
    return spec_of(None if x.shape is None else (*shape[:-2], *space), x.dtype)


def _infer_avg_pool2d(
    x: TensorSpec,
    kernel_size: Steps,
    stride: Steps | None,
    padding: Steps,
    ceil_mode: bool,
    count_include_pad: bool,  # Naming it here makes it known to the variant.
    divisor_override: int | None,
) -> TensorSpec:
    if divisor_override is not None and not 0 < abs(divisor_override) < 2**63:
        raise DispatchValueError(
            f"divisor_override must be an int64 other than 0, not {shown(divisor_override)}."
        )
    return _infer_pool2d(x, kernel_size, stride, padding, ceil_mode)


def _max_pooling(
    x: Any,
    kernel_size: Steps,
    stride: Steps | None,
    padding: Steps,
    dilation: Steps,
    ceil_mode: bool,
) -> Kernel:
    """The kernel for the shape of x, which is an array or a spec."""
    windows = _pool_windows(kernel_size, stride, padding, dilation, ceil_mode)
    return WindowPooling(x.shape, windows).maximum


def _grad_max_pool2d(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    kernel_size: Steps,
    stride: Steps | None,
    padding: Steps,
    dilation: Steps,
    ceil_mode: bool,
) -> Tensor:
    windows = as_attribute(_pool_windows(kernel_size, stride, padding, dilation, ceil_mode))
    return xp.run_op("max_pool2d_backward", g, x, windows)


@builtin(
    infer=_infer_pool2d,
    variant=_max_pooling,
    dtypes=REAL,
    widen=True,
    whole_axes=last_two_axes,
    grad={"x": _grad_max_pool2d},
)
def max_pool2d(
    x: In,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
) -> Array:
    """The greatest element of each window. The stride is by default the window's size."""
    return _max_pooling(x, kernel_size, stride, padding, dilation, ceil_mode)(x)


def _check_gradient(gradient: TensorSpec, pooled: TensorSpec) -> None:
    """Refuse a gradient that does not have the shape of the pooling's result."""
    what = "the sizes of gradient, and those that the windows give,"
    check_is_gradient_of(gradient, pooled, "gradient", what)


def _infer_max_pool2d_backward(gradient: TensorSpec, x: TensorSpec, windows: Windows) -> TensorSpec:
    shape = shape_of_rank("x", x, 4, 3)
    space = output_sizes(shape[-2:], from_attribute(windows))
    if x.shape is not None:
        _check_gradient(gradient, x.with_shape((*shape[:-2], *space)))
    return spec_of(x.shape, x.dtype)


def _max_unpooling(gradient: Any, x: Any, windows: Windows) -> Kernel:
    return WindowPooling(x.shape, from_attribute(windows)).maximum_backward


def _grad_max_pool2d_backward(xp: Namespace, g: Tensor, x: Tensor, windows: Windows) -> Tensor:
    values = xp.run_op("unfold_windows", x, windows, -math.inf)
    is_inside = xp.run_op("unfold_windows", xp.ones_like(x), windows)
    ties_with_padding = xp.all(values == -math.inf, axis=-3, keepdims=True)
    chosen = xp.argmax(xp.where(ties_with_padding, is_inside, values), axis=-3, keepdims=True)
    return xp.take_along_axis(xp.run_op("unfold_windows", g, windows), chosen, axis=-3)[
        ..., 0, :, :
    ]


@builtin(
    infer=_infer_max_pool2d_backward,
    variant=_max_unpooling,
    dtypes=Float(),
    widen=True,
    autocast="never",
    whole_axes=last_two_axes,
    grad={"gradient": _grad_max_pool2d_backward, "x": None},
)
def max_pool2d_backward(gradient: In, x: In, windows: Windows) -> Array:
    """The gradient of max_pool2d. It goes to the first greatest element of each window of x."""
    return _max_unpooling(gradient, x, windows)(gradient, x)


def _average_pooling(
    shape: tuple[int, ...],
    kernel_size: Steps,
    stride: Steps | None,
    padding: Steps,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> WindowPooling:
    windows = _pool_windows(kernel_size, stride, padding, dilation=1, ceil_mode=ceil_mode)
    return WindowPooling(shape, windows, count_include_pad, divisor_override)


def _grad_avg_pool2d(
    xp: Namespace,
    g: Tensor,
    x_spec: Spec,
    kernel_size: Steps,
    stride: Steps | None,
    padding: Steps,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return xp.run_op("avg_pool2d_backward", g, x_spec.shape[-2:], *options)


@builtin(
    ON_REALS,
    infer=_infer_avg_pool2d,
    variant=lambda x, **options: _average_pooling(x.shape, **options).average,
    elementwise=False,
    whole_axes=last_two_axes,
    grad={"x": _grad_avg_pool2d},
)
def avg_pool2d(
    x: In,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window. Padding counts as zeros unless count_include_pad is False."""
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _average_pooling(x.shape, *options).average(x)


def _infer_avg_pool2d_backward(
    gradient: TensorSpec, size: tuple[int, int], **options: Any
) -> TensorSpec:
    shape = (*shape_of_rank("gradient", gradient, 4, 3)[:-2], *checked_shape(size, "size"))
    images = spec_of(None if gradient.shape is None else shape, gradient.dtype)
    _check_gradient(gradient, _infer_avg_pool2d(images, **options))
    return images


def _average_unpooling(gradient: Any, size: tuple[int, int], *options: Any, **named: Any) -> Kernel:
    return _average_pooling((*gradient.shape[:-2], *size), *options, **named).average_backward


def _grad_avg_pool2d_backward(
    xp: Namespace,
    g: Tensor,
    kernel_size: Steps,
    stride: Steps | None,
    padding: Steps,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return xp.avg_pool2d(g, *options)


@builtin(
    infer=_infer_avg_pool2d_backward,
    variant=_average_unpooling,
    dtypes=Float(),
    widen=True,
    autocast="never",
    whole_axes=last_two_axes,
    grad={"gradient": _grad_avg_pool2d_backward},
)
def avg_pool2d_backward(
    gradient: In,
    size: tuple[int, int],
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The gradient of avg_pool2d, for images of a size."""
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _average_unpooling(gradient, size, *options)(gradient)
