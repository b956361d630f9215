"""Scaled dot-product attention."""

import math
from typing import Annotated, Any

import numpy as np

from ops.args import In, Input
from ops.casting import Array
from ops.dtype import Bool, Float
from ops.errors import DispatchValueError
from ops.infer import broadcast_shapes, check_fits, same_size
from ops.library._grad import Namespace, Tensor
from ops.library._summation import accurate_sum
from ops.library.activations import grad_softmax
from ops.library.linalg import batched_spec, matrix_dims
from ops.registry import builtin
from ops.spec import TensorSpec

AttentionMask = Annotated[Any, Input(group=None, dtypes=(Bool(), Float()), autocast="never")]


def _infer_attention(
    query: TensorSpec,
    key: TensorSpec,
    value: TensorSpec,
    attn_mask: TensorSpec | None,
    is_causal: bool,
) -> TensorSpec:
    query_batch, length, width = matrix_dims(query, name="query")
    key_batch, count, key_width = matrix_dims(key, name="key")
    value_batch, value_count, value_width = matrix_dims(value, name="value")
    same_size("the last sizes of query and key", width, key_width)
    count = same_size("the lengths of key and value", count, value_count)
    batch = broadcast_shapes(query_batch, key_batch)
    if attn_mask is not None:
        if is_causal:
            raise DispatchValueError("attn_mask and is_causal exclude each other. Give one.")
        scores = batched_spec(batch, query.dtype, length, count)
        check_fits("attn_mask", attn_mask.shape, scores.shape)
    return batched_spec(broadcast_shapes(batch, value_batch), query.dtype, length, value_width)


def _scale_or_default(query: Any, scale: float | None) -> float:
    return max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def _probabilities(
    xp: Namespace, query: Tensor, key: Tensor, mask: Tensor, is_causal: bool, scale: float | None
) -> Tensor:
    """Those of the forward call, made again: to save them would take length squared of memory."""
    scores = (query * _scale_or_default(query, scale)) @ key.mT
    if is_causal:
        mask = xp.tril(xp.ones(scores.shape[-2:], dtype=xp.bool))
    if mask is None:
        return xp.softmax(scores)
    if mask.dtype is xp.bool:
        scores = xp.where(mask, scores, -math.inf)
    else:
        scores = xp.astype(scores + mask, scores.dtype, copy=False)
    sees_nothing = xp.all(scores == -math.inf, axis=-1, keepdims=True)
    return xp.where(sees_nothing, 0, xp.softmax(xp.where(sees_nothing, 0, scores)))


def _grad_mask(
    xp: Namespace,
    g: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """That of the scores."""
    probabilities = _probabilities(xp, query, key, attn_mask, is_causal, scale)
    return grad_softmax(xp, g @ value.mT, probabilities, axis=-1)


def _grad_query(
    xp: Namespace,
    g: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    of_scores = _grad_mask(xp, g, query, key, value, attn_mask, is_causal, scale)
    return of_scores @ (key * _scale_or_default(query, scale))


def _grad_key(
    xp: Namespace,
    g: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    of_scores = _grad_mask(xp, g, query, key, value, attn_mask, is_causal, scale)
    return of_scores.mT @ (query * _scale_or_default(query, scale))


def _grad_value(
    xp: Namespace,
    g: Tensor,
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    return _probabilities(xp, query, key, attn_mask, is_causal, scale).mT @ g


@builtin(
    infer=_infer_attention,
    promote="to_float",
    dtypes=Float(),
    autocast="low",
    widen=True,
    grad={"query": _grad_query, "key": _grad_key, "value": _grad_value, "attn_mask": _grad_mask},
)
def scaled_dot_product_attention(
    query: In,
    key: In,
    value: In,
    attn_mask: AttentionMask = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    """softmax(query @ key.mT * scale) @ value, with scale by default 1 / sqrt(width).

    A bool mask is True where a query may attend, and a float mask is added to the scores. A query
    that may attend nowhere gives zeros.
    """
    scale = _scale_or_default(query, scale)
    scores = (query * scale) @ key.swapaxes(-1, -2)  # Scaled last, the product could overflow.
    if is_causal:
        attn_mask = np.tri(*scores.shape[-2:], dtype=bool)
    if attn_mask is not None:
        scores += np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    scores -= np.where(peak == -np.inf, 0, peak)
    np.exp(scores, out=scores)
    sums = accurate_sum(scores, -1, keepdims=True)
    scores /= np.where(sums == 0, 1, sums)
    return scores @ value
