"""The kernels of pooling and of its gradients, in NumPy, and in float32 by ops/c/pooling.h.

Each reduces one axis and then the other, so a window costs its height plus its width. The methods
are the variants of their ops, and so they ignore any further arguments.
"""

import functools
import math
from typing import Any

import numpy as np

from ops import extensions
from ops.blocks import BLOCK, block_keys
from ops.casting import Array
from ops.library._compiled import is_compiled_for
from ops.library._direct import packed
from ops.library._summation import accurate_sum, without_overflow
from ops.library.windows import Window

Shape = tuple[int, ...]


def _bins(first: Array, count: Array, step: int, divisor: Array | int) -> Array:
    """A row for each position along an axis, with the fields of ``Bin`` in ops/c/pooling.h."""
    bins = np.empty((len(first), 4), np.int64)
    bins[:, 0], bins[:, 1], bins[:, 2], bins[:, 3] = first, count, step, divisor
    return bins


def _along(axis: int, part: slice) -> Any:
    return (..., part, slice(None)) if axis == -2 else (..., part)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:-2], size, shape[-1]) if axis == -2 else (*shape[:-1], size)


class _Pooling:
    """The shape arithmetic of one pooling."""

    def __init__(self, shape: Shape, down: Array, across: Array) -> None:
        self.shape, self.pooled_shape = shape, (*shape[:-2], len(down), len(across))
        self.bins = down, across
        self.is_global = all(
            each.tolist() == [[0, n, 1, n]] if len(each) == 1 else False
            for each, n in zip(self.bins, shape[-2:], strict=True)
        )
        """Whether an average is the mean of the whole image."""

    def average(self, x: Array, *_: object) -> Array:
        """The mean of each window."""
        if not is_compiled_for(x):
            average = self._mean_of_images if self.is_global else self._average_in_numpy
            return without_overflow(average, packed(x))
        result = np.empty(self.pooled_shape, x.dtype)
        extensions.compiled.average_pool(packed(x), result, *self.bins)
        return result

    def _mean_of_images(self, x: Array) -> Array:
        size = math.prod(self.shape[-2:])
        return (accurate_sum(x.reshape(-1, size), -1) / size).reshape(self.pooled_shape)

    def average_backward(self, g: Array, *_: object) -> Array:
        """The gradient of ``average``."""
        if self.is_global:
            size = math.prod(self.shape[-2:])
            return (g / size).repeat(size).reshape(self.shape)
        if not is_compiled_for(g):
            return self._average_backward_in_numpy(g)
        result = np.zeros(self.shape, g.dtype)
        extensions.compiled.average_pool_backward(result, packed(g), *self.bins)
        return result

    def _average_in_numpy(self, x: Array) -> Array:
        raise NotImplementedError

    def _average_backward_in_numpy(self, g: Array) -> Array:
        raise NotImplementedError


class AdaptivePooling(_Pooling):
    """Pooling over bins that cover each axis evenly. Neighbouring bins may overlap."""

    def __init__(self, shape: Shape, sizes: Shape) -> None:
        super().__init__(shape, *map(self._even_bins, shape[-2:], sizes))

    @staticmethod
    def _even_bins(length: int, count: int) -> Array:
        edges = np.arange(count + 1) * length
        first = edges[:-1] // count
        sizes = -(edges[1:] // -count) - first
        return _bins(first, sizes, 1, sizes)

    def _average_in_numpy(self, x: Array) -> Array:
        for axis, bins in zip((-2, -1), self.bins, strict=True):
            lanes = x.swapaxes(axis, -1)
            means = np.empty((*lanes.shape[:-1], len(bins)), x.dtype)
            for i, (first, count, _, _) in enumerate(bins.tolist()):
                means[..., i] = accurate_sum(lanes[..., first : first + count], -1) / count
            x = means.swapaxes(axis, -1)
        return x

    def _average_backward_in_numpy(self, g: Array) -> Array:
        for axis in (-1, -2):
            spread = np.zeros(_resized(g.shape, axis, self.shape[axis]), g.dtype)
            for i, (first, count, _, _) in enumerate(self.bins[axis].tolist()):
                share = g[_along(axis, slice(i, i + 1))] / count
                spread[_along(axis, slice(first, first + count))] += share
            g = spread
        return g


class WindowPooling(_Pooling):
    """Pooling over sliding windows."""

    def __init__(
        self,
        shape: Shape,
        windows: list[Window],
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.windows, bins = windows, []
        for w, length in zip(windows, shape[-2:], strict=True):
            starts = np.arange(w.count(length)) * w.stride - w.before
            first = np.maximum(starts, starts % w.dilation)
            count = np.maximum(-((np.minimum(starts + w.span, length) - first) // -w.dilation), 0)
            with_padding = np.minimum(starts + w.size, length + w.before) - starts
            divisor = with_padding if count_include_pad else count
            bins.append(_bins(np.minimum(first, length - 1), count, w.dilation, divisor))
        if divisor_override:
            bins[0][:, 3], bins[1][:, 3] = divisor_override, 1
        super().__init__(shape, *bins)

    @functools.cached_property
    def _taps(self) -> dict[int, list[tuple[Any, Any]]]:
        """For each axis and each tap, the keys of the positions and of the inputs that it pairs."""
        return {
            axis: [
                (_along(axis, positions), _along(axis, inputs))
                for _, positions, inputs in w.overlaps(self.shape[axis], self.pooled_shape[axis])
            ]
            for axis, w in zip((-2, -1), self.windows, strict=True)
        }

    def _reduce(self, ufunc: np.ufunc, x: Array, identity: float) -> Array:
        for axis, taps in self._taps.items():
            result = np.full(_resized(x.shape, axis, self.pooled_shape[axis]), identity, x.dtype)
            for i, (positions, inputs) in enumerate(taps):
                part = result[positions]
                if i == 0:
                    part[...] = x[inputs]
                else:
                    ufunc(part, x[inputs], out=part)
            x = result
        return x

    def _divisors(self, dtype: Any) -> Array:
        down, across = self.bins
        return (down[:, 3, None] * across[:, 3]).astype(dtype)

    def _average_in_numpy(self, x: Array) -> Array:
        sums = self._reduce(np.add, x, 0)
        sums /= self._divisors(x.dtype)
        return sums

    def _average_backward_in_numpy(self, g: Array) -> Array:
        g = g / self._divisors(g.dtype)
        for axis in (-1, -2):
            spread = np.zeros(_resized(g.shape, axis, self.shape[axis]), g.dtype)
            for positions, inputs in self._taps[axis]:
                spread[inputs] += g[positions]
            g = spread
        return g

    def maximum(self, x: Array, *_: object) -> Array:
        """The greatest element of each window."""
        if not is_compiled_for(x):
            least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
            return self._reduce(np.maximum, x, least)
        result = np.empty(self.pooled_shape, x.dtype)
        extensions.compiled.max_pool(packed(x), result, *self.bins)
        return result

    def maximum_backward(self, g: Array, x: Array, *_: object) -> Array:
        """The gradient of ``maximum``."""
        result = np.zeros(self.shape, g.dtype)
        if is_compiled_for(g):
            extensions.compiled.max_pool_backward(result, packed(g), *self.bins, packed(x))
            return result
        for key in block_keys(self.shape[:-2], BLOCK // math.prod(self.shape[-2:])):
            places = self._places_of_maxima(x[key]).ravel()
            is_inside = places >= 0  # A dilated window may cover nothing but padding.
            np.add.at(result[key].reshape(-1), places[is_inside], g[key].ravel()[is_inside])
        return result

    def _places_of_maxima(self, x: Array) -> Array:
        """The flat index in x of the first greatest element of each window, or -1."""
        places: Array = np.arange(x.size).reshape(x.shape)
        for axis in (-1, -2):
            shape = _resized(x.shape, axis, self.pooled_shape[axis])
            greatest, chosen = np.full(shape, -np.inf, x.dtype), np.full(shape, -1)
            for positions, inputs in reversed(self._taps[axis]):  # So the first of a tie wins.
                values, best, place = x[inputs], greatest[positions], chosen[positions]
                place += (places[inputs] - place) * ((values >= best) | (values != values))
                np.maximum(best, values, out=best)
            x, places = greatest, chosen
        return places
