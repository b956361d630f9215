"""Convolution and pooling: ops on a window that slides over (N, C, ...), or over (C, ...)."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import REAL
from ops.errors import DispatchValueError, shown
from ops.infer import same_size, shape_of_rank
from ops.library._rules import ON_REALS
from ops.library.products import CONTRACTION
from ops.registry import builtin
from ops.spec import Size, TensorSpec, spec_of

Steps = int | tuple[int, ...]
Padding = Steps | Literal["valid", "same"]


class _Window(NamedTuple):
    """The window along one axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil: bool = False

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """The number of positions. With ``ceil`` the last may overhang, but must start inside."""
        room = length + self.before + self.after - self.span
        if self.ceil:
            room += self.stride - 1
        count = room // self.stride + 1
        if self.ceil and (count - 1) * self.stride >= length + self.before:
            count -= 1
        if count < 1 or not length:
            raise DispatchValueError(
                f"x has size {length}, too small for a window that spans {self.span}."
            )
        return count


def _per_axis(name: str, steps: Steps, rank: int, least: int) -> tuple[int, ...]:
    values = (steps,) if isinstance(steps, int) else steps
    if len(values) not in (1, rank) or min(values) < least or max(values) >= 2**31:
        raise DispatchValueError(
            f"{name} must be 1 or {rank} ints of at least {least}, not {shown(steps)}."
        )
    return values * (rank // len(values))


def _windows(
    sizes: tuple[int, ...], stride: Steps, padding: Padding, dilation: Steps, ceil: bool = False
) -> list[_Window]:
    rank = len(sizes)
    strides = _per_axis("stride", stride, rank, least=1)
    dilations = _per_axis("dilation", dilation, rank, least=1)
    if padding == "same":
        if max(strides) > 1:
            raise DispatchValueError(f"padding 'same' needs a stride of 1, not {stride}.")
        gaps = [(size - 1) * step for size, step in zip(sizes, dilations, strict=True)]
        ends = [(gap // 2, gap - gap // 2) for gap in gaps]
    else:
        widths = 0 if padding == "valid" else padding
        ends = [(n, n) for n in _per_axis("padding", widths, rank, least=0)]
    return [
        _Window(sizes[i], strides[i], dilations[i], before=before, after=after, ceil=ceil)
        for i, (before, after) in enumerate(ends)
    ]


def _output_sizes(space: tuple[Size, ...], windows: list[_Window]) -> tuple[Size, ...]:
    pairs = list(zip(space, windows, strict=True))
    if math.prod(w.before + (n or 1) + w.after for n, w in pairs) >= 2**48:
        raise DispatchValueError("x with its padding is too large for any memory.")
    return tuple(None if n is None else w.count(n) for n, w in pairs)


def _taps(x: Array, windows: list[_Window], fill: float) -> Iterator[Array]:
    """For each element of the window, a view of the inputs under it at every window position."""
    space = x.shape[-len(windows) :]
    reach = [(w.count(n) - 1) * w.stride + 1 for n, w in zip(space, windows, strict=True)]
    sizes = [
        max(r + w.span - 1, w.before + n) for r, w, n in zip(reach, windows, space, strict=True)
    ]
    if tuple(sizes) != space:
        padded = np.full((*x.shape[: -len(windows)], *sizes), fill, x.dtype)
        inside: Any = (
            ...,
            *(slice(w.before, w.before + n) for w, n in zip(windows, space, strict=True)),
        )
        padded[inside] = x
        x = padded
    slices = [
        [slice(start, start + r, w.stride) for start in range(0, w.span, w.dilation)]
        for r, w in zip(reach, windows, strict=True)
    ]
    keys: Iterator[Any] = itertools.product([...], *slices)
    return (x[key] for key in keys)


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
        windows = _windows(tuple(size or 1 for size in kernel), stride, padding, dilation)
        space = (None,) * rank if None in kernel else _output_sizes(shape[-rank:], windows)
        if x.shape is None:
            return spec_of(None, x.dtype)
        return spec_of((*shape[: -rank - 1], outputs, *space), x.dtype)

    return infer_conv


def _convolve(
    x: Array, weight: Array, bias: Array | None, windows: list[_Window], groups: int
) -> Array:
    """Gather each window into a column, then multiply: one image at a time, to bound the memory."""
    rank, taps = len(windows), math.prod(weight.shape[2:])
    space: Any = _output_sizes(x.shape[-rank:], windows)
    images = x if x.ndim == rank + 2 else x[None]
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1] * taps)
    result = np.empty((len(images), *filters.shape[:2], math.prod(space)), x.dtype)
    columns = np.empty((images.shape[1], taps, *space), x.dtype)
    for image, out in zip(images, result, strict=True):
        for i, tap in enumerate(_taps(image, windows, fill=0)):
            columns[:, i] = tap
        np.matmul(filters, columns.reshape(groups, filters.shape[2], out.shape[2]), out=out)
    if bias is not None:
        result += bias.reshape(*filters.shape[:2], 1)
    return result.reshape(*x.shape[: -rank - 1], len(weight), *space)


@builtin(CONTRACTION, infer=_infer_conv_of_rank(1), aliases=["Conv1D"])
def conv1d(
    x: In,
    weight: In,
    bias: In = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Array:
    """The cross-correlation of x (N, C, L) with weight (out, C / groups, size), plus bias."""
    return _convolve(x, weight, bias, _windows(weight.shape[2:], stride, padding, dilation), groups)


@builtin(CONTRACTION, infer=_infer_conv_of_rank(2), aliases=["Conv2D"])
def conv2d(
    x: In,
    weight: In,
    bias: In = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Array:
    """The cross-correlation of x (N, C, H, W) with weight (out, C / groups, h, w), plus bias."""
    return _convolve(x, weight, bias, _windows(weight.shape[2:], stride, padding, dilation), groups)


def _pool_windows(
    kernel_size: Steps, stride: Steps | None, padding: Steps, dilation: Steps, ceil_mode: bool
) -> list[_Window]:
    sizes = _per_axis("kernel_size", kernel_size, rank=2, least=1)
    if stride is None or stride == ():
        stride = sizes
    windows = _windows(sizes, stride, padding, dilation, ceil_mode)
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
    space = _output_sizes(
        shape[-2:], _pool_windows(kernel_size, stride, padding, dilation, ceil_mode)
    )
    return spec_of(None if x.shape is None else (*shape[:-2], *space), x.dtype)


def _infer_avg_pool2d(
    x: TensorSpec,
    kernel_size: Steps,
    stride: Steps | None,
    padding: Steps,
    ceil_mode: bool,
    divisor_override: int | None,
) -> TensorSpec:
    if divisor_override is not None and not 0 < abs(divisor_override) < 2**63:
        raise DispatchValueError(
            f"divisor_override must be an int64 other than 0, not {shown(divisor_override)}."
        )
    return _infer_pool2d(x, kernel_size, stride, padding, ceil_mode)


def _reduce_windows(ufunc: np.ufunc, x: Array, windows: list[_Window], fill: float) -> Array:
    """Reduce each window down, then across: h + w passes, not h * w, and shorter sums."""
    down, across = windows
    identity = _Window(size=1, stride=1, dilation=1, before=0, after=0)
    for one_way in ([down, identity], [across]):
        taps = _taps(x, one_way, fill)
        x = next(taps).copy()
        for tap in taps:
            ufunc(x, tap, out=x)
    return x


@builtin(infer=_infer_pool2d, dtypes=REAL, widen=True, aliases=["MaxPool"])
def max_pool2d(
    x: In,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
) -> Array:
    """The greatest element of each window. The stride is by default the window's size."""
    windows = _pool_windows(kernel_size, stride, padding, dilation, ceil_mode)
    least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return _reduce_windows(np.maximum, x, windows, fill=least)


@builtin(ON_REALS, infer=_infer_avg_pool2d, elementwise=False, aliases=["AvgPool"])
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
    windows = _pool_windows(kernel_size, stride, padding, dilation=1, ceil_mode=ceil_mode)
    counts = []
    for w, length in zip(windows, x.shape[-2:], strict=True):
        starts = np.arange(w.count(length)) * w.stride - w.before
        margin = w.before if count_include_pad else 0
        counts.append(np.minimum(starts + w.size, length + margin) - np.maximum(starts, -margin))
    sums = _reduce_windows(np.add, x, windows, fill=0)
    sums /= divisor_override or np.outer(*counts).astype(x.dtype)
    return sums
