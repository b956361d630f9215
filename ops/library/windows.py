"""Sliding windows over the last axes. Convolution and pooling are built on them."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ops import extensions
from ops.args import In
from ops.casting import Array
from ops.dtype import INEXACT
from ops.errors import DispatchValueError, shown
from ops.infer import check_min_rank, checked_shape, same_size
from ops.library._compiled import is_compiled_for
from ops.library._direct import packed
from ops.registry import builtin
from ops.spec import Size, TensorSpec
from ops.whole_axes import last_two_axes

Steps = int | tuple[int, ...]
Padding = Steps | Literal["valid", "same"]
Kernel = Callable[..., Array]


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

    def unused(self, length: int, positions: int) -> int:
        """How many elements of the padded axis come after the last of these positions."""
        return self.before + length + self.after - (positions - 1) * self.stride - self.span

    def overlaps(self, length: int, positions: int) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that is inside the axis at some positions: its number, those, and its indices.

        A tap is one element of the window.
        """
        first_tap = max(-(((positions - 1) * self.stride - self.before) // self.dilation), 0)
        for tap in range(first_tap, min(self.size, -((length + self.before) // -self.dilation))):
            index = tap * self.dilation - self.before
            start = max(-(index // self.stride), 0)
            stop = min(-((index - length) // self.stride), positions)
            if start < stop:
                first, last = index + start * self.stride, index + (stop - 1) * self.stride
                yield tap, slice(start, stop), slice(first, last + 1, self.stride)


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


def gather(images: Array, columns: Array, windows: tuple[Window, ...], fill: float = 0) -> None:
    """Copy windows of images (N, C, H, W) to columns (N, C, taps, down, across). This is im2col.

    Each plane of both must be contiguous. ``before`` may be negative, to start inside the image.
    """
    if is_compiled_for(images) and fill == 0:
        extensions.compiled.gather_windows(images, columns, windows)
        return
    positions = columns.shape[3:]
    reach = [(n - 1) * w.stride + w.span for n, w in zip(positions, windows, strict=True)]
    down, across = windows
    covered = images[..., max(-down.before, 0) :, max(-across.before, 0) :]
    top, left = max(down.before, 0), max(across.before, 0)
    covered = covered[..., : max(reach[0] - top, 0), : max(reach[1] - left, 0)]
    if [*covered.shape[2:]] != reach:
        padded = np.full((*images.shape[:2], *reach), fill, images.dtype)
        padded[..., top : top + covered.shape[2], left : left + covered.shape[3]] = covered
        covered = padded
    *outer, row, column = covered.strides
    steps = row * down.dilation, column * across.dilation, row * down.stride, column * across.stride
    shape = (*images.shape[:2], down.size, across.size, *positions)
    columns.reshape(shape)[...] = as_strided(covered, shape, (*outer, *steps), writeable=False)


def scatter(images: Array, columns: Array, windows: tuple[Window, ...]) -> None:
    """The reverse of ``gather``: add each element of columns to its place in images."""
    if is_compiled_for(images):
        extensions.compiled.scatter_windows(images, columns, windows)
        return
    overlaps = map(Window.overlaps, windows, images.shape[2:], columns.shape[3:])
    for (i, down, rows), (j, across, places) in itertools.product(*overlaps):
        target = images[..., rows, places]
        target += columns[:, :, i * windows[1].size + j, down, across]


Windows = tuple[tuple[int, int, int, int, int, int], ...]
"""For each of two axes, the fields of a ``Window``."""


def as_attribute(windows: list[Window]) -> Any:
    """Windows as plain tuples of ints, which can be part of a plan's cache key."""
    return tuple(tuple(map(int, each)) for each in windows)


def from_attribute(windows: Windows) -> list[Window]:
    """The reverse of ``as_attribute``, which checks the windows."""
    is_valid = all(min(w[:3]) >= 1 and min(w) >= 0 and max(w) < 2**31 for w in windows)
    if len(windows) != 2 or not is_valid:
        raise DispatchValueError(f"windows must describe two axes, not be {shown(windows)}.")
    return [Window(*each[:5], ceil=bool(each[5])) for each in windows]


def _infer_unfold(x: TensorSpec, windows: Windows) -> TensorSpec:
    check_min_rank("x", x, 2)
    down, across = from_attribute(windows)
    if x.shape is None:
        return x
    space = output_sizes(x.shape[-2:], [down, across])
    return x.with_shape((*x.shape[:-2], down.size * across.size, *space))


def _unfolding(x: Any, windows: Windows) -> Kernel:
    """The kernel for the shape of x, which is an array or a spec."""
    down, across = from_attribute(windows)
    space = x.shape[-2:]
    shape: Any = (down.size * across.size, *output_sizes(space, [down, across]))
    planes, result_shape = (1, math.prod(x.shape[:-2])), (*x.shape[:-2], *shape)

    def unfold(x: Array, _: Windows, fill: float) -> Array:
        columns = np.empty(planes + shape, x.dtype)
        gather(packed(x).reshape(planes + space), columns, (down, across), fill)
        return columns.reshape(result_shape)

    return unfold


@builtin(
    infer=_infer_unfold,
    variant=_unfolding,
    dtypes=INEXACT,
    autocast="never",
    whole_axes=last_two_axes,
    grad={
        "x": lambda xp, g, x_spec, windows: xp.run_op("fold_windows", g, windows, x_spec.shape[-2:])
    },
)
def unfold_windows(x: In, windows: Windows, fill: float = 0.0) -> Array:
    """From (..., H, W) to (..., elements of a window, its positions down, and across)."""
    return _unfolding(x, windows)(x, windows, fill)


def _infer_fold(columns: TensorSpec, windows: Windows, size: tuple[int, int]) -> TensorSpec:
    check_min_rank("columns", columns, 3)
    down, across = from_attribute(windows)
    positions = (
        down.size * across.size,
        *output_sizes(checked_shape(size, "size"), [down, across]),
    )
    if columns.shape is None:
        return columns
    for have, wanted in zip(columns.shape[-3:], positions, strict=True):
        same_size("the last sizes of columns, and those that the windows give,", have, wanted)
    return columns.with_shape((*columns.shape[:-3], *size))


def _folding(columns: Any, windows: Windows, size: tuple[int, int]) -> Kernel:
    """The kernel for the shape of columns, which is an array or a spec."""
    pair, batch = tuple(from_attribute(windows)), columns.shape[:-3]
    planes = (1, math.prod(batch))

    def fold(columns: Array, *_: object) -> Array:
        images = np.zeros(planes + size, columns.dtype)
        scatter(images, packed(columns).reshape(planes + columns.shape[-3:]), pair)
        return images.reshape(batch + size)

    return fold


@builtin(
    infer=_infer_fold,
    variant=_folding,
    dtypes=INEXACT,
    widen=True,
    autocast="never",
    whole_axes=lambda: (-3, -2, -1),
    grad={"columns": lambda xp, g, windows: xp.run_op("unfold_windows", g, windows)},
)
def fold_windows(columns: In, windows: Windows, size: tuple[int, int]) -> Array:
    """The gradient of unfold_windows: each element, added to its place in an image of a size."""
    return _folding(columns, windows, size)(columns)
