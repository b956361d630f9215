"""Convolutions take a batch of shape (N, C, ...), or one sample of shape (C, ...)."""

from typing import Any

from ops import work
from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError, shown
from ops.infer import checked_shape, same_size, shape_of_rank
from ops.library._convolution_kernels import Convolution
from ops.library._grad import Namespace, Spec, Tensor, conj, crop_or_pad
from ops.library.products import CONTRACTION
from ops.library.windows import (
    UNIT_WINDOW,
    Kernel,
    Padding,
    Steps,
    Window,
    Windows,
    as_attribute,
    from_attribute,
    output_sizes,
    per_axis,
    windows_for,
)
from ops.registry import Rules, builtin
from ops.spec import Size, TensorSpec, spec_of


def _infer_conv_of_rank(rank: int) -> Any:
    def infer_conv(
        x: TensorSpec,
        weight: TensorSpec,
        bias: TensorSpec | None,
        stride: Steps,
        padding: Padding,
        dilation: Steps,
        groups: int,
    ) -> TensorSpec:
        shape = shape_of_rank("x", x, rank + 2, rank + 1)
        outputs, per_group, *kernel = shape_of_rank("weight", weight, rank + 2)
        if groups < 1 or (outputs or 0) % groups:
            raise DispatchValueError(
                f"groups must divide the outputs of weight, not be {shown(groups)}."
            )
        if 0 in (outputs, *kernel):
            raise DispatchValueError("weight must have an output, and a window that is not empty.")
        inputs = None if per_group is None else per_group * groups
        same_size("the channels of x, and axis 1 of weight times groups,", shape[-rank - 1], inputs)
        if bias is not None:
            same_size(
                "the outputs of weight and the length of bias",
                outputs,
                *shape_of_rank("bias", bias, 1),
            )
        windows = windows_for(tuple(size or 1 for size in kernel), stride, padding, dilation)
        space = (None,) * rank if None in kernel else output_sizes(shape[-rank:], windows)
        if x.shape is None:
            return spec_of(None, x.dtype)
        return spec_of((*shape[: -rank - 1], outputs, *space), x.dtype)

    return infer_conv


def _shape_2d(shape: Any, rank: int) -> tuple[int, ...]:
    """With a batch axis, and two axes of space. A 1-d signal is an image with a height of 1."""
    batch = shape[0] if len(shape) == rank + 2 else 1
    return (batch, shape[-rank - 1], *[1] * (2 - rank), *shape[-rank:])


def _windows_2d(weight: Any, stride: Steps, padding: Padding, dilation: Steps) -> list[Window]:
    return [UNIT_WINDOW, *windows_for(weight.shape[2:], stride, padding, dilation)][-2:]


def _convolving(
    x: Any, weight: Any, bias: Any, stride: Steps, padding: Padding, dilation: Steps, groups: int
) -> Kernel:
    """The kernel for the shapes of x and weight, which are arrays or specs."""
    rank, windows = weight.ndim - 2, _windows_2d(weight, stride, padding, dilation)
    space: Any = output_sizes(x.shape[-rank:], windows[-rank:])
    shape = (*x.shape[: -rank - 1], weight.shape[0], *space)
    images, filters, outputs = (_shape_2d(each, rank) for each in (x.shape, weight.shape, shape))
    convolution = Convolution(images, filters, outputs, windows)

    def convolve(x: Array, weight: Array, bias: Array | None, *_: object) -> Array:
        result = convolution.output(x.reshape(images), weight.reshape(filters))
        if bias is not None:
            result += bias[:, None, None]
        return result.reshape(shape)

    return convolve


def _convolve(
    x: In,
    weight: In,
    bias: In = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Array:
    return _convolving(x, weight, bias, stride, padding, dilation, groups)(x, weight, bias)


def _reshaped(xp: Namespace, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else xp.reshape(x, shape)


def _as_images(xp: Namespace, x: Tensor, rank: int) -> Tensor:
    return _reshaped(xp, x, _shape_2d(x.shape, rank))


def _input_gradient(
    xp: Namespace, g: Tensor, weight: Tensor, windows: list[Window], shape: tuple[int, ...]
) -> Tensor:
    """The transposed convolution that gives images of this shape. All have four axes."""
    _, stride, dilation, padding, *_ = zip(*windows, strict=True)
    axes = zip(windows, shape[2:], g.shape[2:], strict=True)
    missed = tuple(max(w.unused(n, positions) + w.before - w.after, 0) for w, n, positions in axes)
    groups = shape[1] // weight.shape[1] if weight.shape[1] else 1
    images = xp.conv_transpose2d(g, weight, None, stride, padding, missed, groups, dilation)
    return crop_or_pad(xp, images, shape)  # The padding "same" may be longer at the end.


def _grad_conv(
    xp: Namespace,
    g: Tensor,
    x_spec: Spec,
    weight: Tensor,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
) -> Tensor:
    rank, windows = weight.ndim - 2, _windows_2d(weight, stride, padding, dilation)
    outputs, filters = _as_images(xp, g, rank), conj(xp, _as_images(xp, weight, rank))
    images = _input_gradient(xp, outputs, filters, windows, _shape_2d(x_spec.shape, rank))
    return _reshaped(xp, images, x_spec.shape)


def _weight_gradient(
    xp: Namespace, g: Tensor, x: Tensor, weight_spec: Spec, windows: list[Window], groups: int
) -> Tensor:
    outputs, images = (_as_images(xp, each, weight_spec.ndim - 2) for each in (g, x))
    filters = xp.run_op("conv2d_weight_backward", outputs, images, as_attribute(windows), groups)
    return _reshaped(xp, filters, weight_spec.shape)


def _grad_conv_weight(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    weight_spec: Spec,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    groups: int,
) -> Tensor:
    windows = _windows_2d(weight_spec, stride, padding, dilation)
    return _weight_gradient(xp, g, conj(xp, x), weight_spec, windows, groups)


def _grad_bias(xp: Namespace, g: Tensor, weight_spec: Spec) -> Tensor:
    return xp.moveaxis(g, 1 - weight_spec.ndim, -1)


def _conv_rules(rank: int) -> Rules:
    """The rules of the convolution over ``rank`` spatial axes."""
    return {
        **CONTRACTION,
        "name": f"conv{rank}d",
        "infer": _infer_conv_of_rank(rank),
        "whole_axes": lambda: {"x": tuple(range(-rank - 1, 0))},
        "grad": {"x": _grad_conv, "weight": _grad_conv_weight, "bias": _grad_bias},
    }


conv1d = builtin(
    _conv_rules(1),
    variant=_convolving,
    product=True,
    multiply_adds=work.of_convolution,
    doc="The cross-correlation of x (N, C, L) with weight (out, C / groups, size), plus bias.",
)(_convolve)
conv2d = builtin(
    _conv_rules(2),
    aliases=["Conv2D"],
    variant=_convolving,
    product=True,
    multiply_adds=work.of_convolution,
    doc="The cross-correlation of x (N, C, H, W) with weight (out, C / groups, h, w), plus bias.",
)(_convolve)


def _transposed_size(space: tuple[Size, ...], windows: list[Window], output_padding: Steps) -> Any:
    """The size of an image on which these windows have ``space`` positions."""
    sizes: list[Size] = []
    for n, w, extra in zip(
        space, windows, per_axis("output_padding", output_padding, 2, least=0), strict=True
    ):
        if extra >= max(w.stride, w.dilation):
            raise DispatchValueError("output_padding must be less than the stride or the dilation.")
        size = None if n is None else (n - 1) * w.stride + w.span - 2 * w.before + extra
        if n == 0 or (size is not None and size < 1):
            raise DispatchValueError(f"x has size {n}, too small for a padding of {w.before}.")
        sizes.append(size)
    checked_shape([size or 0 for size in sizes], "the result's shape")
    return tuple(sizes)


def _infer_conv_transpose2d(
    x: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    stride: Steps,
    padding: Steps,
    output_padding: Steps,
    groups: int,
    dilation: Steps,
) -> TensorSpec:
    shape = shape_of_rank("x", x, 4, 3)
    inputs, per_group, *kernel = shape_of_rank("weight", weight, 4)
    if groups < 1 or (inputs or 0) % groups:
        raise DispatchValueError(f"groups must divide axis 0 of weight, not be {shown(groups)}.")
    if 0 in (inputs, *kernel):
        raise DispatchValueError("weight must have an input, and a window that is not empty.")
    same_size("the channels of x and axis 0 of weight", shape[-3], inputs)
    outputs = None if per_group is None else per_group * groups
    if bias is not None:
        length = shape_of_rank("bias", bias, 1)
        same_size("axis 1 of weight times groups, and the length of bias,", outputs, *length)
    windows = windows_for(tuple(size or 1 for size in kernel), stride, padding, dilation)
    space = (
        (None, None) if None in kernel else _transposed_size(shape[-2:], windows, output_padding)
    )
    return spec_of(None if x.shape is None else (*shape[:-3], outputs, *space), x.dtype)


def _grad_conv_transpose2d(
    xp: Namespace,
    g: Tensor,
    x_spec: Spec,
    weight: Tensor,
    stride: Steps,
    padding: Steps,
    groups: int,
    dilation: Steps,
) -> Tensor:
    gradient = xp.conv2d(g, conj(xp, weight), None, stride, padding, dilation, groups)
    return crop_or_pad(xp, gradient, x_spec.shape)


def _grad_conv_transpose2d_weight(
    xp: Namespace,
    g: Tensor,
    x: Tensor,
    weight_spec: Spec,
    stride: Steps,
    padding: Steps,
    groups: int,
    dilation: Steps,
) -> Tensor:
    """x has the role of a convolution's outputs, and g that of its images."""
    windows = _windows_2d(weight_spec, stride, padding, dilation)
    return _weight_gradient(xp, conj(xp, x), g, weight_spec, windows, groups)


def _transposing(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Steps,
    padding: Steps,
    output_padding: Steps,
    groups: int,
    dilation: Steps,
) -> Kernel:
    """The kernel for the shapes of x and weight, which are arrays or specs."""
    windows = _windows_2d(weight, stride, padding, dilation)
    size = _transposed_size(x.shape[-2:], windows, output_padding)
    shape, outputs = (*x.shape[:-3], weight.shape[1] * groups, *size), _shape_2d(x.shape, 2)
    convolution = Convolution(_shape_2d(shape, 2), weight.shape, outputs, windows)

    def transpose(x: Array, weight: Array, bias: Array | None, *_: object) -> Array:
        result = convolution.input_gradient(x.reshape(outputs), weight)
        if bias is not None:
            result += bias[:, None, None]
        return result.reshape(shape)

    return transpose


@builtin(
    CONTRACTION,
    infer=_infer_conv_transpose2d,
    variant=_transposing,
    whole_axes=lambda: {"x": (-3, -2, -1)},
    product=True,
    multiply_adds=work.of_transposed_convolution,
    grad={"x": _grad_conv_transpose2d, "weight": _grad_conv_transpose2d_weight, "bias": _grad_bias},
)
def conv_transpose2d(
    x: In,
    weight: In,
    bias: In = None,
    stride: Steps = 1,
    padding: Steps = 0,
    output_padding: Steps = 0,
    groups: int = 1,
    dilation: Steps = 1,
) -> Array:
    """The transpose of conv2d, for x (N, C, H, W) and weight (C, out / groups, h, w), plus bias.

    A stride maps several sizes to one, and output_padding chooses among them.
    """
    kernel = _transposing(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return kernel(x, weight, bias)


def _infer_weight_backward(
    gradient: TensorSpec, x: TensorSpec, windows: Windows, groups: int
) -> TensorSpec:
    batch, outputs, *positions = shape_of_rank("gradient", gradient, 4)
    images, channels, *space = shape_of_rank("x", x, 4)
    same_size("the batches of gradient and x", batch, images)
    if groups < 1 or (outputs or 0) % groups or (channels or 0) % groups:
        raise DispatchValueError(f"groups must divide the channels, not be {shown(groups)}.")
    down, across = from_attribute(windows)
    for w, length, count in zip((down, across), space, positions, strict=True):
        unused = 0 if length is None or count is None else w.unused(length, count)
        # An output_padding of conv_transpose2d may leave as much unused as its dilation.
        if w.after < w.before or not 0 <= unused < max(w.stride, w.dilation):
            raise DispatchValueError("gradient must have the size that the windows give for x.")
    inputs = None if channels is None else channels // groups
    return spec_of((outputs, inputs, down.size, across.size), x.dtype)


def _weighing(gradient: Any, x: Any, windows: Windows, groups: int) -> Kernel:
    """The kernel for the shapes of gradient and x, which are arrays or specs."""
    down, across = from_attribute(windows)
    shape = (gradient.shape[1], x.shape[1] // groups, down.size, across.size)
    convolution = Convolution(x.shape, shape, gradient.shape, [down, across])
    return lambda gradient, x, *_: convolution.weight_gradient(gradient, x)


def _grad_weight_backward_gradient(
    xp: Namespace, g: Tensor, gradient_spec: Spec, x: Tensor, windows: Windows, groups: int
) -> Tensor:
    down, across = from_attribute(windows)
    _, stride, dilation, *_ = zip(down, across, strict=True)
    padded = xp.pad(conj(xp, x), (across.before, across.after, down.before, down.after))
    return crop_or_pad(
        xp, xp.conv2d(padded, g, None, stride, 0, dilation, groups), gradient_spec.shape
    )


def _grad_weight_backward_x(
    xp: Namespace, g: Tensor, gradient: Tensor, x_spec: Spec, windows: Windows
) -> Tensor:
    return _input_gradient(xp, conj(xp, gradient), g, from_attribute(windows), x_spec.shape)


@builtin(
    CONTRACTION,
    infer=_infer_weight_backward,
    variant=_weighing,
    product=True,
    multiply_adds=work.of_weight_gradient,
    grad={"gradient": _grad_weight_backward_gradient, "x": _grad_weight_backward_x},
)
def conv2d_weight_backward(gradient: In, x: In, windows: Windows, groups: int = 1) -> Array:
    """The gradient of the weight of conv2d, from x and the gradient of the result."""
    return _weighing(gradient, x, windows, groups)(gradient, x)
