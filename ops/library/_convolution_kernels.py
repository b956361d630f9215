"""The kernels of y = conv2d(x, weight), which compute any one of the three from the other two.

Each gathers windows into the columns of a matrix, and multiplies. It works in tiles, which bounds
its memory. In float32, groups with few channels go to the direct loops of ops/c/depthwise.h.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ops import extensions
from ops.blocks import block_keys
from ops.casting import Array
from ops.library._compiled import is_compiled_for
from ops.library._direct import packed
from ops.library._summation import add_reduce
from ops.library.windows import UNIT_WINDOW, Window, gather, scatter

_SCRATCH = 1 << 18  # Elements of columns in a tile, so that it stays in the processor's cache.
_MAX_SCRATCH = 1 << 21  # A tile may grow to this size, to give BLAS a matrix that is not thin.
_WIDE = 256  # BLAS is slower on a matrix with fewer rows or columns.
_POSITIONS = 1 << 13  # The most in a tile that may hold only a part of each window.
_FEW_FILTERS = 16  # The most pairs of an input and an output in a group, for the direct loops.
_LONG_FILTER = 256  # Taps. From here, a dot product for each window is quicker than copying it.
_X, _WEIGHT, _Y = range(3)

Shape = tuple[int, ...]


class _Tile(NamedTuple):
    """A part of the matrices of columns of one image. Each group has one such matrix."""

    groups: slice
    channels: slice
    depth: slice
    """Its rows, each of which is one tap of one channel."""
    positions: slice
    """Its columns, each of which is one position of the window."""
    windows: tuple[Window, Window]
    """They select its taps and its positions from the whole image."""
    shape: Shape
    """The numbers of its channels, its taps, and its positions down and across."""


def _blocks(shape: Shape, max_size: int) -> Iterator[list[range]]:
    """Like ``block_keys``, with a range for each axis. Each block is contiguous in C order."""
    for key in block_keys(shape, max_size):
        parts = (slice(each, each + 1) if isinstance(each, int) else each for each in key)
        yield [*(range(n)[part] for part, n in zip(parts, shape, strict=False))] + [
            range(n) for n in shape[len(key) :]
        ]


def _flattened(block: list[range], shape: Shape) -> slice:
    """Where a contiguous block lies in the flattened array."""
    start = sum(part.start * math.prod(shape[i + 1 :]) for i, part in enumerate(block))
    return slice(start, start + math.prod(map(len, block)))


def _part_of_window(window: Window, taps: range, positions: range) -> Window:
    """A smaller window, moved so that it starts at these taps and these positions."""
    shift = taps.start * window.dilation + positions.start * window.stride
    return window._replace(size=len(taps), before=window.before - shift)


class Convolution:
    """The shape arithmetic of one convolution. All the shapes have four axes."""

    def __init__(self, x: Shape, weight: Shape, y: Shape, windows: list[Window]) -> None:
        self.shapes = x, weight, y
        self.windows = tuple(windows)
        self.is_empty = 0 in (*x, *weight, *y)
        self.groups = 1 if self.is_empty else x[1] // weight[1]
        self.filters = self.groups, weight[0] // self.groups, math.prod(weight[1:])
        """The shape of the weight as a matrix for each group."""
        self.outputs = y[0], *self.filters[:2], y[2] * y[3]
        """The shape of y as a matrix for each image and each group."""
        self.is_pointwise = x[2:] == y[2:] and all(
            w[:2] == (1, 1) and not w.before for w in windows
        )
        """Whether x is its own matrix of columns."""
        # The direct loops also run over the margin that the last window covers, and copy a phase of
        # the image for each step of the stride. Neither may be most of their work.
        with_margin = math.prod(
            n + (w.span - 1) // w.stride for n, w in zip(y[2:], windows, strict=True)
        )
        self.is_direct = (
            self.filters[1] * weight[1] <= _FEW_FILTERS
            and with_margin <= 4 * self.outputs[3] + _WIDE
            and all(w.stride <= w.size for w in windows)
        )
        self.has_long_filters = (
            self.filters[1] * weight[1] <= 2
            and x[2] == y[2] == 1
            and windows[0] == UNIT_WINDOW
            and windows[1].size >= _LONG_FILTER
            and windows[1].dilation == 1
        )

    def _tiles(self, max_rows: int, max_positions: int) -> list[_Tile]:
        _, weight, y = self.shapes
        rows_shape, tiles = (self.groups, *weight[1:]), []
        for positions in _blocks(y[2:], max_positions):
            for groups, inputs, *taps in _blocks(rows_shape, max_rows):
                windows: Any = tuple(map(_part_of_window, self.windows, taps, positions))
                counts = len(groups) * len(inputs), math.prod(map(len, taps)), *map(len, positions)
                tile = _Tile(
                    groups=slice(groups.start, groups.stop),
                    channels=_flattened([groups, inputs], rows_shape[:2]),
                    depth=_flattened([inputs, *taps], weight[1:]),
                    positions=_flattened(positions, y[2:]),
                    windows=windows,
                    shape=counts,
                )
                tiles.append(tile)
        return tiles

    def _other_side(self, side: int) -> int:
        """The most columns of a tile with this many rows, or the most rows for its columns."""
        wanted = min(_WIDE, 8 * self.filters[1])  # With few outputs, the product is quick anyway.
        return max(_SCRATCH // side, min(wanted, _MAX_SCRATCH // side))

    def _batches(self, step: int) -> Iterator[slice]:
        return (slice(start, start + step) for start in range(0, self.outputs[0], step))

    @functools.cached_property
    def _images_at_once(self) -> int:
        """Small images share a tile, but each has its own product, as it would have alone."""
        return max(_SCRATCH // (self.groups * self.filters[2] * self.outputs[3]), 1)

    @functools.cached_property
    def _tiles_of_whole_windows(self) -> list[_Tile]:
        depth = self.filters[2]
        positions = min(max(self._other_side(depth), 16), self.outputs[3])
        return self._tiles(max(_SCRATCH // positions, depth), positions)

    @functools.cached_property
    def _tiles_for_input(self) -> list[_Tile]:
        return self._tiles(self._other_side(min(self.outputs[3], _POSITIONS)), _POSITIONS)

    @functools.cached_property
    def _tiles_for_weight(self) -> tuple[int, list[_Tile]]:
        """How many images share a product, which sums over them, and the tiles."""
        batch, _, _, positions = self.outputs
        images = min(max(_POSITIONS // (8 * positions), 1), batch)
        return images, self._tiles(
            self._other_side(min(images * positions, _POSITIONS)), _POSITIONS
        )

    def _directly(self, x: Array, weight: Array, y: Array, result: int) -> bool:
        """Run the direct loop that writes one of the arrays. Return whether weight is finite."""
        return bool(extensions.compiled.convolve_directly(x, weight, y, self.windows, result))

    def output(self, x: Array, weight: Array) -> Array:
        """The convolution of x with weight."""
        if self.is_empty:
            return np.zeros(self.shapes[_Y], x.dtype)
        x, weight, y = packed(x), packed(weight), np.empty(self.shapes[_Y], x.dtype)
        if self.is_direct and is_compiled_for(x):
            self._directly(x, weight, y, _Y)
            return y
        if self.has_long_filters:
            return self._output_by_dot_products(x, weight)
        filters, outputs = weight.reshape(self.filters), y.reshape(self.outputs)
        if self.is_pointwise:
            np.matmul(filters, x.reshape(len(x), self.groups, -1, self.outputs[3]), outputs)
            return y
        for batch in self._batches(self._images_at_once):
            for tile in self._tiles_of_whole_windows:
                images, out = (
                    x[batch, tile.channels],
                    outputs[batch, tile.groups, :, tile.positions],
                )
                columns = np.empty((len(images), *tile.shape), x.dtype)
                gather(images, columns, tile.windows)
                columns = columns.reshape(*out.shape[:2], -1, out.shape[3])
                np.matmul(filters[tile.groups], columns, out)
                del columns  # The next tile then reuses this memory.
        return y

    def _output_by_dot_products(self, x: Array, weight: Array) -> Array:
        """As in np.correlate, each window of a signal is read where it lies."""
        w, (batch, groups, outputs, _) = self.windows[1], self.outputs
        signals = np.pad(x, [(0, 0), (0, 0), (0, 0), (w.before, w.after)])
        signals = signals.reshape(batch, groups, 1, -1, signals.shape[3])
        windows = sliding_window_view(signals, w.size, -1)[..., :: w.stride, :]
        filters = weight.reshape(groups, outputs, -1, 1, w.size)
        products: Array = np.vecdot(filters.conj(), windows)  # vecdot conjugates them again.
        return add_reduce(products, 3, x.dtype).reshape(self.shapes[_Y])

    def input_gradient(self, g: Array, weight: Array) -> Array:
        """The gradient of x from that of y, which is the transposed convolution of g."""
        x = np.zeros(self.shapes[_X], g.dtype)
        if self.is_empty:
            return x
        g, weight = packed(g), packed(weight)
        if not (self.is_direct and is_compiled_for(g)):
            return self._input_by_products(x, weight, g)
        if self._directly(x, weight, g, _X):
            return x
        return np.where(np.isnan(x), self._input_by_products(np.zeros_like(x), weight, g), x)

    def _input_by_products(self, x: Array, weight: Array, g: Array) -> Array:
        filters, outputs = weight.reshape(self.filters).mT, g.reshape(self.outputs)
        if self.is_pointwise:
            np.matmul(filters, outputs, x.reshape(len(x), self.groups, -1, self.outputs[3]))
            return x
        for batch in self._batches(self._images_at_once):
            for tile in self._tiles_for_input:
                left = filters[tile.groups, tile.depth]
                right = outputs[batch, tile.groups, :, tile.positions]
                # NumPy's matmul is slow where its sums have one term.
                columns = left * right if left.shape[2] == 1 else left @ right
                scatter(x[batch, tile.channels], columns.reshape(-1, *tile.shape), tile.windows)
                del columns
        return x

    def weight_gradient(self, g: Array, x: Array) -> Array:
        """The gradient of weight from that of y: g times each window, summed over the batch."""
        weight = np.zeros(self.shapes[_WEIGHT], g.dtype)
        if self.is_empty:
            return weight
        g, x = packed(g), packed(x)
        if not (self.is_direct and is_compiled_for(g)):
            return self._weight_by_products(x, weight, g)
        if self._directly(x, weight, g, _WEIGHT):
            return weight
        by_products = self._weight_by_products(x, np.zeros_like(weight), g)
        return np.where(np.isfinite(weight), weight, by_products)

    def _weight_by_products(self, x: Array, weight: Array, g: Array) -> Array:
        filters, outputs = weight.reshape(self.filters), g.reshape(self.outputs)
        step, tiles = self._tiles_for_weight
        for batch in self._batches(step):
            # The batch goes next to the positions, so that one product sums over both.
            rows = outputs[batch].transpose(1, 2, 0, 3).reshape(*self.filters[:2], -1)
            for tile in tiles:
                images, part = x[batch, tile.channels], filters[tile.groups, :, tile.depth]
                if self.is_pointwise and step == 1:
                    columns = images.reshape(-1, self.outputs[3])[:, tile.positions]
                else:
                    columns = np.empty((*tile.shape[:2], len(images), *tile.shape[2:]), x.dtype)
                    gather(images, columns.transpose(2, 0, 1, 3, 4), tile.windows)
                left = rows[tile.groups, :, tile.positions] if step == 1 else rows[tile.groups]
                part += left @ columns.reshape(len(part), part.shape[2], -1).mT
                del columns
        return weight
