"""Small stand-ins for tensors, which keep the distances between them. Turn NumPy's warnings off.

Saved runs hold sketches, so the random numbers here must never change.
"""

import functools
import math

import numpy as np

from ops.blocks import block_keys
from ops.casting import Array
from pynative.precision.measures import CHUNK, all_finite, norm

DIRECTIONS = 8
_BLOCK = 2**14  # Random numbers are made for this many positions at once.

_MASK_LIMIT = -9_000.0
_ALWAYS_MASKED = -1e30
_MASK_SPREAD = 0.01  # A score may have been added to a mask, or the mask rounded to 16 bits.
_LONE_MASK_SPREAD = 2**-9  # One value alone is too likely to lie near a mask by chance.
_MASK_MARGIN = 0.1  # No value that is not masked is more than this share of the mask.
MASK, INF, NAN = 1, 2, 3


def _random_bits(start: int, count: int) -> Array:
    """The outputs of the generator SplitMix64, which needs no state."""
    bits = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


@functools.lru_cache(maxsize=8)
def _directions(block: int) -> Array:
    bits = _random_bits(block * _BLOCK * DIRECTIONS, _BLOCK * DIRECTIONS)
    return (bits / 2.0**63 - 1).reshape(_BLOCK, DIRECTIONS)


def as_reals(x: Array) -> Array:
    """Return floats. A complex number becomes two neighbours along the last axis."""
    if x.dtype.kind != "c":
        return x
    return np.stack([x.real, x.imag], -1).reshape(*x.shape[:-1], -1)


def has_no_mask(x: Array, size: float) -> bool:
    """Whether it is quick to see that ``without_masks`` would change nothing, given the norm."""
    return size < -_MASK_LIMIT or (size < math.inf and bool(x.min() > _MASK_LIMIT))


def without_masks(x: Array) -> tuple[Array, Array | None]:
    """Put 0 in place of each mask, inf and NaN, and say which of those each element was.

    A mask would drown all other differences, and one mask is as good as another. It is -inf, a huge
    negative number, or a usual value such as -1e4, -1e9 or float16's minimum, far from all other
    values.
    """
    if has_no_mask(x, norm(x)):
        return x, None
    is_mask = x <= _ALWAYS_MASKED
    is_large = (x <= _MASK_LIMIT) & ~is_mask
    if is_large.any() and not is_large.all() and _is_usual_mask(x[is_large]):
        near_mask = (x < _MASK_MARGIN * x[is_large].max()) & ~is_large & ~is_mask
        is_mask = is_mask if near_mask.any() else is_mask | is_large
    kinds = np.select([is_mask, x == np.inf, np.isnan(x)], [MASK, INF, NAN]).astype(np.int8)
    return (np.where(kinds, 0, x), kinds) if kinds.any() else (x, None)


def _is_usual_mask(values: Array) -> bool:
    sizes = -float(values.max()), -float(values.min())
    usual = 10.0 ** round(math.log10(sizes[0])), float(np.finfo(np.float16).max)
    spread = _MASK_SPREAD if values.size > 1 else _LONE_MASK_SPREAD
    return any(all(abs(size / each - 1) <= spread for size in sizes) for each in usual)


def distance(x: Array, y: Array) -> float:
    """Return the L2 distance of two arrays of one shape, with no large temporary array."""
    if x.size <= CHUNK:
        return norm(np.subtract(x, y, dtype=np.float64))
    parts = (np.subtract(x[key], y[key], dtype=np.float64) for key in block_keys(x.shape, CHUNK))
    return math.hypot(*map(norm, parts))


def sketch_rows(x: Array) -> Array:
    """Project each row, along the last axis that is longer than 1, onto fixed random directions.

    A row that is padded with zeros has the same sketch. A row with only one value besides 0,
    such as a mask or a one-hot row, is left out, since it says little about the op's inputs.
    """
    x = x.squeeze()
    if x.size < 2 or (x.flat[0] <= _MASK_LIMIT and x.max() < 0 and _is_usual_mask(x)):
        return np.empty((0, DIRECTIONS), np.float32)
    rows = x.reshape(-1, x.shape[-1])
    sketch = rows[:, :_BLOCK] @ _directions(0)[: rows.shape[1]]
    for block in range(1, -(-rows.shape[1] // _BLOCK)):
        part = rows[:, block * _BLOCK : (block + 1) * _BLOCK]
        sketch += part @ _directions(block)[: part.shape[1]]
    first, last = rows[:, 0], rows[:, -1]
    if not (is_kept := (first - last) * first * last != 0).all():
        some = rows[~is_kept]
        first_nonzero = np.take_along_axis(some, (some != 0).argmax(1, keepdims=True), 1)
        is_kept[~is_kept] = ((some != 0) & (some != first_nonzero)).any(1)
        sketch = sketch[is_kept]
    narrow: Array = sketch.astype(np.float32)
    return narrow if all_finite(narrow) else np.nan_to_num(narrow)


def with_random_signs(x: Array) -> Array:
    """Return a flat copy in which fixed random elements are negated, ready for ``folded``."""
    flat = x.flatten()
    for start in range(0, flat.size, 64 * _BLOCK):
        part = flat[start : start + 64 * _BLOCK]
        words = _random_bits(start // 64, -(-part.size // 64)).astype("<u8")
        part *= 1 - 2 * np.unpackbits(words.view(np.uint8), count=part.size).view(np.int8)
    return flat


def folded(signed: Array, length: int) -> Array:
    """Add up the elements that are ``length`` apart. This count sketch keeps L2 distances.

    ``length`` is a power of two, so that a sketch can be folded further.
    """
    if signed.size <= length:
        return signed
    whole = signed.size - signed.size % length
    sums: Array = signed[:whole].reshape(-1, length).sum(0, dtype=np.float64)
    sums[: signed.size - whole] += signed[whole:]
    return sums
