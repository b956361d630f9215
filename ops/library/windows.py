"""Sliding windows over the last axes. The gradients of convolution and pooling use these ops."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import INEXACT
from ops.errors import DispatchValueError, shown
from ops.infer import check_min_rank, checked_shape, same_size
from ops.registry import builtin
from ops.spec import Size, TensorSpec
from ops.whole_axes import last_two_axes

Steps = int | tuple[int, ...]
Padding = Steps | Literal["valid", "same"]


class Window(NamedTuple):
    """The window along one axis. ``before`` and ``after`` are the padding."""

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

    def padded_length(self, length: int, positions: int) -> int:
        """The length of an axis, with as much padding as these positions reach."""
        return max((positions - 1) * self.stride + self.span, self.before + length)


UNIT_WINDOW = Window(size=1, stride=1, dilation=1, before=0, after=0)
"""Leaves its axis as it is."""


def per_axis(name: str, steps: Steps, rank: int, least: int) -> tuple[int, ...]:
    """An attribute given once or for each axis, checked and as one int an axis."""
    values = (steps,) if isinstance(steps, int) else steps
    if len(values) not in (1, rank) or min(values) < least or max(values) >= 2**31:
        raise DispatchValueError(
            f"{name} must be 1 or {rank} ints of at least {least}, not {shown(steps)}."
        )
    return values * (rank // len(values))


def windows_for(
    sizes: tuple[int, ...], stride: Steps, padding: Padding, dilation: Steps, ceil: bool = False
) -> list[Window]:
    """A window for each axis, from the attributes of a convolution or a pooling."""
    rank = len(sizes)
    strides = per_axis("stride", stride, rank, least=1)
    dilations = per_axis("dilation", dilation, rank, least=1)
    if padding == "same":
        if max(strides) > 1:
            raise DispatchValueError(f"padding 'same' needs a stride of 1, not {stride}.")
        gaps = [(size - 1) * step for size, step in zip(sizes, dilations, strict=True)]
        ends = [(gap // 2, gap - gap // 2) for gap in gaps]
    else:
        widths = 0 if padding == "valid" else padding
        ends = [(n, n) for n in per_axis("padding", widths, rank, least=0)]
    return [
        Window(sizes[i], strides[i], dilations[i], before=before, after=after, ceil=ceil)
        for i, (before, after) in enumerate(ends)
    ]


def output_sizes(space: tuple[Size, ...], windows: list[Window]) -> tuple[Size, ...]:
    """The number of window positions along each spatial axis."""
    pairs = list(zip(space, windows, strict=True))
    if math.prod(w.before + (n or 1) + w.after for n, w in pairs) >= 2**48:
        raise DispatchValueError("x with its padding is too large for any memory.")
    return tuple(None if n is None else w.count(n) for n, w in pairs)


def taps_of(x: Array, windows: list[Window], fill: float) -> Iterator[Array]:
    """For each element of the window, a view of the inputs under it at every window position."""
    space = x.shape[-len(windows) :]
    positions = [w.count(n) for w, n in zip(windows, space, strict=True)]
    sizes = tuple(map(Window.padded_length, windows, space, positions))
    if sizes != space:
        padded = np.full((*x.shape[: -len(windows)], *sizes), fill, x.dtype)
        padded[_unpadded_key(windows, space)] = x
        x = padded
    return (x[key] for key in _tap_keys(windows, positions))


def _unpadded_key(windows: list[Window], space: Sequence[int]) -> Any:
    """The key that selects the image from its padded array."""
    return (..., *(slice(w.before, w.before + n) for w, n in zip(windows, space, strict=True)))


def _tap_keys(windows: list[Window], positions: Sequence[int]) -> Iterator[Any]:
    """For each element of the window, the key that selects it at every position."""
    slices = [
        [slice(i, i + (n - 1) * w.stride + 1, w.stride) for i in range(0, w.span, w.dilation)]
        for w, n in zip(windows, positions, strict=True)
    ]
    return itertools.product([...], *slices)


Windows = tuple[tuple[int, int, int, int, int, int], ...]
"""For each of two axes, the fields of a ``Window``."""


def as_attribute(windows: list[Window]) -> Any:
    """Windows as plain tuples of ints, which can be part of a plan's cache key."""
    return tuple(tuple(map(int, each)) for each in windows)


def _from_attribute(windows: Windows) -> list[Window]:
    is_valid = all(min(w[:3]) >= 1 and min(w) >= 0 and max(w) < 2**31 for w in windows)
    if len(windows) != 2 or not is_valid:
        raise DispatchValueError(f"windows must describe two axes, not be {shown(windows)}.")
    return [Window(*each[:5], ceil=bool(each[5])) for each in windows]


def _infer_unfold(x: TensorSpec, windows: Windows) -> TensorSpec:
    check_min_rank("x", x, 2)
    down, across = _from_attribute(windows)
    if x.shape is None:
        return x
    space = output_sizes(x.shape[-2:], [down, across])
    return x.with_shape((*x.shape[:-2], down.size * across.size, *space))


@builtin(
    infer=_infer_unfold,
    dtypes=INEXACT,
    autocast="never",
    whole_axes=last_two_axes,
    grad={
        "x": lambda xp, g, x_spec, windows: xp.run_op("fold_windows", g, windows, x_spec.shape[-2:])
    },
)
def unfold_windows(x: In, windows: Windows, fill: float = 0.0) -> Array:
    """From (..., H, W) to (..., elements of a window, its positions down, and across)."""
    return np.stack(list(taps_of(x, _from_attribute(windows), fill)), -3)


def fold(taps: Iterator[Array], windows: list[Window], size: tuple[int, ...]) -> Array:
    """The reverse of ``taps_of``: each element of each window, added to where it lies."""
    first = next(taps)
    positions = first.shape[-2:]
    sizes = map(Window.padded_length, windows, size, positions)
    padded = np.zeros((*first.shape[:-2], *sizes), first.dtype)
    for key, tap in zip(_tap_keys(windows, positions), itertools.chain([first], taps), strict=True):
        padded[key] += tap
    return padded[_unpadded_key(windows, size)].copy()


def _infer_fold(columns: TensorSpec, windows: Windows, size: tuple[int, int]) -> TensorSpec:
    check_min_rank("columns", columns, 3)
    down, across = _from_attribute(windows)
    positions = (
        down.size * across.size,
        *output_sizes(checked_shape(size, "size"), [down, across]),
    )
    if columns.shape is None:
        return columns
    for have, wanted in zip(columns.shape[-3:], positions, strict=True):
        same_size("the last sizes of columns, and those that the windows give,", have, wanted)
    return columns.with_shape((*columns.shape[:-3], *size))


@builtin(
    infer=_infer_fold,
    dtypes=INEXACT,
    widen=True,
    autocast="never",
    whole_axes=lambda: (-3, -2, -1),
    grad={"columns": lambda xp, g, windows: xp.run_op("unfold_windows", g, windows)},
)
def fold_windows(columns: In, windows: Windows, size: tuple[int, int]) -> Array:
    """The gradient of unfold_windows: each element, added to its place in an image of a size."""
    return fold(iter(np.moveaxis(columns, -3, 0)), _from_attribute(windows), size)
