"""Attention in tiles: a band of queries at a time, so that no whole matrix of scores is held."""

from typing import Any

import numpy as np

from ops.blocks import block_keys
from ops.casting import Array, widen
from ops.infer import broadcast_shapes
from ops.library._summation import accurate_sum, extremum

_BAND = 96  # Queries. Under a causal mask, a band skips the keys after its last.
_TILE = 1 << 18  # Scores.


def attend(
    query: Array, key: Array, value: Array, mask: Array | None, is_causal: bool, scale: float
) -> Array:
    """The result of ``scaled_dot_product_attention``."""
    length, count = query.shape[-2], key.shape[-2]
    batch: Any = broadcast_shapes(
        broadcast_shapes(query.shape[:-2], key.shape[:-2]), value.shape[:-2]
    )
    result = np.empty((*batch, length, value.shape[-1]), query.dtype)
    query, key, value = (_over(batch, each) for each in (query, key, value))
    if mask is not None:
        mask = np.broadcast_to(mask, (*result.shape[:-1], count))
    band = _BAND if is_causal else max(_BAND, _TILE // max(count, 1))
    for start in range(0, length, band):
        stop = min(start + band, length)
        seen = min(stop, count) if is_causal else count
        is_later = ~np.tri(stop - start, max(seen - start, 0), dtype=bool) if is_causal else None
        for heads in block_keys(batch, _TILE // max((stop - start) * seen, 1)):
            result[heads][..., start:stop, :] = _tile(
                query[heads][..., start:stop, :] * scale,  # Scaled last, scores could overflow.
                key[heads][..., :seen, :],
                value[heads][..., :seen, :],
                None if mask is None else mask[heads][..., start:stop, :seen],
                is_later,
            )
    return result


def _over(batch: tuple[int, ...], x: Array) -> Array:
    return x if x.shape[:-2] == batch else np.broadcast_to(x, (*batch, *x.shape[-2:]))


def _tile(
    query: Array, key: Array, value: Array, mask: Array | None, is_later: Array | None
) -> Array:
    """A hidden key must count for nothing even if it is inf or NaN, which is rare and slower."""
    powers = _scores(query, key, mask, is_later)
    sums = _exponentiate(powers)
    result = powers @ value
    result /= sums
    is_finite = np.isfinite(result)
    if is_finite.all():
        return result

    powers = _scores(query, key, mask, is_later)
    if mask is not None and mask.dtype != np.bool_:
        np.copyto(powers, -np.inf, where=widen(mask) == -np.inf)
    is_seen = (powers != -np.inf).astype(value.dtype)
    powers /= _exponentiate(powers)
    careful = powers @ np.where(np.isfinite(value), value, 0)
    for special in (np.inf, -np.inf, np.nan):
        is_special = np.isnan(value) if np.isnan(special) else value == special
        careful[is_seen @ is_special.astype(value.dtype) > 0] += special
    return np.where(is_finite, result, careful)


def _scores(query: Array, key: Array, mask: Array | None, is_later: Array | None) -> Array:
    scores = query @ key.mT
    if mask is not None and mask.dtype == np.bool_:
        np.copyto(scores, -np.inf, where=~mask)
    elif mask is not None:
        scores += mask
    if is_later is not None:
        np.copyto(scores[..., scores.shape[-1] - is_later.shape[1] :], -np.inf, where=is_later)
    return scores


def _exponentiate(scores: Array) -> Array:
    """In place, less each row's peak. It gives the rows' sums, or 1 where a row sees nothing."""
    peaks = extremum(np.maximum, scores, -1, initial=-np.inf)
    scores -= np.maximum(peaks, np.finfo(scores.dtype).min)
    np.exp(scores, out=scores)
    return np.maximum(accurate_sum(scores, -1, keepdims=True), 1)
