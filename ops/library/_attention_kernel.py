"""Attention in tiles: a band of queries at a time, so that no whole matrix of scores is held."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ops import extensions
from ops.blocks import block_keys
from ops.casting import Array, upcast
from ops.infer import broadcast_shapes
from ops.library._compiled import is_compiled_for
from ops.library._summation import accurate_sum, add_reduce, extremum, scaled_up

_BAND = 96  # Queries in a band. Under a causal mask, it skips the keys after its last query.
_TILE = 1 << 18  # Scores held at once.


class _Band(NamedTuple):
    """A band of queries, and the keys that any of them may see."""

    rows: slice
    keys: slice
    diagonal: int | None
    """Under a causal mask, the last key that the first query sees."""


def _bands(queries: int, keys: int, is_causal: bool) -> list[_Band]:
    size = _BAND if is_causal else max(_BAND, _TILE // max(keys, 1))
    rows = (slice(start, min(start + size, queries)) for start in range(0, queries, size))
    if is_causal:
        return [_Band(each, slice(min(each.stop, keys)), each.start) for each in rows]
    return [_Band(each, slice(keys), None) for each in rows]


def _blocks_of_heads(batch: tuple[int, ...], bands: list[_Band]) -> Iterator[Any]:
    """Keys that select as many matrices as fit a tile."""
    size = bands[0].rows.stop * bands[-1].keys.stop if bands else 0
    return block_keys(batch, _TILE // max(size, 1))


def _broadcast(query: Array, key: Array, value: Array, mask: Array | None) -> Any:
    """The inputs with their common batch axes, and the mask in the shape of the scores."""
    batch: Any = query.shape[:-2]
    if not batch == key.shape[:-2] == value.shape[:-2]:
        batch = broadcast_shapes(broadcast_shapes(batch, key.shape[:-2]), value.shape[:-2])
        query, key, value = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (query, key, value))
    if mask is not None:
        mask = np.broadcast_to(mask, (*query.shape[:-1], key.shape[-2]))
    return query, key, value, mask


def attend(
    query: Array, key: Array, value: Array, mask: Array | None, is_causal: bool, scale: float
) -> Array:
    """The result of ``scaled_dot_product_attention``."""
    queries, keys = query.shape[-2], key.shape[-2]
    is_one_tile = queries <= _BAND and math.prod(query.shape[:-1]) * keys <= _TILE
    if is_one_tile and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:  # A shortcut.
        if is_causal and keys > queries:
            key, value = key[..., :queries, :], value[..., :queries, :]
            mask = mask if mask is None or not mask.ndim else mask[..., :queries]
        return _attend_tile(query * scale, key, value, mask, 0 if is_causal else None)
    query, key, value, mask = _broadcast(query, key, value, mask)
    result = np.empty((*query.shape[:-1], value.shape[-1]), query.dtype)
    bands = _bands(queries, keys, is_causal)
    for heads in _blocks_of_heads(query.shape[:-2], bands):
        for rows, visible, diagonal in bands:
            result[heads][..., rows, :] = _attend_tile(
                query[heads][..., rows, :] * scale,  # Unscaled scores could overflow.
                key[heads][..., visible, :],
                value[heads][..., visible, :],
                None if mask is None else mask[heads][..., rows, visible],
                diagonal,
            )
    return result


def _attend_tile(
    query: Array, key: Array, value: Array, mask: Array | None, diagonal: int | None
) -> Array:
    """One tile's output. If it is not finite, a second pass leaves out masked inf and NaN."""
    weights = _scores(query, key, mask)
    sums = _exponentiate(weights, diagonal)
    result = weights @ value
    result /= sums
    if math.isfinite(add_reduce(result, None)):
        return result

    weights = _scores(query, key, mask, may_hide_nan=True)
    _hide_future(weights, diagonal)
    is_visible = (weights != -np.inf).astype(value.dtype)
    weights /= _exponentiate(weights, diagonal)
    recomputed = scaled_up(weights @ np.where(np.isfinite(value), value / 2, 0), 2)
    for special in (np.inf, -np.inf, np.nan):
        is_special = np.isnan(value) if np.isnan(special) else value == special
        recomputed[is_visible @ is_special.astype(value.dtype) > 0] += special
    return np.where(np.isfinite(result), result, recomputed)


def _scores(query: Array, key: Array, mask: Array | None, may_hide_nan: bool = False) -> Array:
    """Adding a float mask does not hide a score of inf or NaN. ``may_hide_nan`` sees to that."""
    scores = np.matmul(query, key.mT, order="C")
    if mask is not None and mask.dtype == np.bool_:
        np.copyto(scores, -np.inf, where=~mask)
    elif mask is not None:
        scores += mask
        if may_hide_nan:
            np.copyto(scores, -np.inf, where=upcast(mask) == -np.inf)
    return scores


def _hide_future(scores: Array, diagonal: int | None) -> None:
    if diagonal is not None:
        last = scores[..., diagonal:]
        np.copyto(last, -np.inf, where=~np.tri(last.shape[-2], last.shape[-1], dtype=bool))


def _exponentiate(scores: Array, diagonal: int | None) -> Array:
    """Overwrite scores with exp(scores - row max). Return the row sums, 1 for a masked-out row."""
    if is_compiled_for(scores):
        sums: Array = extensions.compiled.exponentiate_scores(scores, diagonal)
        return sums
    _hide_future(scores, diagonal)
    peaks = extremum(np.maximum, scores, -1, initial=-np.inf)
    scores -= np.maximum(peaks, np.finfo(scores.dtype).min)
    np.exp(scores, out=scores)
    return np.maximum(accurate_sum(scores, -1, keepdims=True), 1)


def attend_backward(
    g: Array,
    inputs: tuple[Array, Array, Array, Any],
    is_causal: bool,
    scale: float,
    needed: tuple[bool, ...],
) -> tuple[Array, ...]:
    """The needed gradients of query, key, value and mask. The first three have the batch of g."""
    query, key, value, mask = _broadcast(*inputs)
    mask_shape = np.shape(inputs[3])
    shapes = query.shape, key.shape, value.shape, (1,) * (g.ndim - len(mask_shape)) + mask_shape
    gradients: Any = [
        np.zeros(shape, g.dtype) if is_needed else None
        for shape, is_needed in zip(shapes, needed, strict=True)
    ]
    g_query, g_key, g_value, g_mask = gradients

    def add_tile(heads: Any, band: _Band, queries: Array, finite: tuple[Array, Array]) -> None:
        rows, visible, diagonal = band
        own, seen = (*heads, ..., rows, slice(None)), (*heads, ..., visible, slice(None))
        hiding = None if mask is None else mask[heads][..., rows, visible]
        weights = _scores(queries[..., rows, :], key[seen], hiding)
        sums = _exponentiate(weights, diagonal)
        if hiding is not None and not math.isfinite(add_reduce(sums, None)):
            weights = _scores(queries[..., rows, :], key[seen], hiding, may_hide_nan=True)
            sums = _exponentiate(weights, diagonal)
        if g_query is None and g_key is None and g_mask is None:
            weights /= sums
        else:
            g_scores = np.matmul(g[own], value[seen].mT, order="C")
            _differentiate_softmax(weights, sums, g_scores)
        if g_query is not None:
            np.matmul(g_scores, finite[1][..., visible, :], g_query[own])
        if g_key is not None:
            g_key[seen] += g_scores.mT @ finite[0][..., rows, :]
        if g_value is not None:
            g_value[seen] += weights.mT @ g[own]
        if g_mask is not None:
            whole = [slice(None)] * (g.ndim - 2 - len(heads))
            _add_unbroadcast(g_mask, (*heads, *whole, rows, visible), g_scores)

    bands = _bands(query.shape[-2], key.shape[-2], is_causal)
    for heads in _blocks_of_heads(query.shape[:-2], bands):
        queries = query[heads] * scale
        finite = _finite_part(queries, query[heads]), _finite_part(key[heads] * scale, key[heads])
        for band in bands:
            add_tile(heads, band, queries, finite)
    if g_mask is not None:
        gradients[3] = g_mask.reshape(mask_shape)
    return tuple(each for each in gradients if each is not None)


def _finite_part(scaled: Array, x: Array) -> Array:
    """What no query sees may be inf or NaN, which a gradient of 0 would not cancel."""
    return scaled if math.isfinite(add_reduce(x, None)) else np.where(np.isfinite(x), scaled, 0)


def _differentiate_softmax(weights: Array, sums: Array, g: Array) -> None:
    """Divide weights by their sums, and overwrite their gradient g with that of the scores."""
    if is_compiled_for(weights):
        extensions.compiled.differentiate_softmax(weights, sums, g)
        return
    weights /= sums
    means = np.vecdot(g, weights)
    if not math.isfinite(add_reduce(means, None)):
        np.copyto(g, 0, where=weights == 0)  # A hidden value may be inf or NaN.
        means = np.vecdot(g, weights)
    g -= means[..., None]
    g *= weights


def _add_unbroadcast(total: Array, key: tuple[Any, ...], part: Array) -> None:
    """``total[key] += part``, for a key that indexes the shape that total is broadcast to."""
    pairs = zip(key, total.shape, strict=True)
    target = total[tuple(i if n != 1 else 0 if isinstance(i, int) else slice(1) for i, n in pairs)]
    axes = tuple(axis for axis in range(part.ndim) if target.shape[axis] != part.shape[axis])
    target += accurate_sum(part, axes, keepdims=True) if axes else part
