"""Scaled dot-product attention."""

import math
from typing import Annotated, Any

import numpy as np

from ops import work
from ops.args import In, Input
from ops.casting import Array
from ops.dtype import Bool, Float
from ops.errors import DispatchValueError
from ops.infer import broadcast_shapes, check_fits, check_min_rank, same_size, with_size
from ops.library._attention_kernel import attend
from ops.library._grad import Gradients, Namespace, Needed, Tensor
from ops.library.activations import grad_softmax
from ops.library.linalg import batched_spec, matrix_dims
from ops.registry import builtin
from ops.spec import TensorSpec

AttentionMask = Annotated[Any, Input(group=None, dtypes=(Bool(), Float()), autocast="never")]


def _with_heads_of(query: TensorSpec, name: str, x: TensorSpec) -> TensorSpec:
    """The spec of key or value, once each of its heads is repeated for its group of queries."""
    check_min_rank("with enable_gqa, query", query, 3)
    check_min_rank(f"with enable_gqa, {name}", x, 3)
    if x.shape is None:
        return x
    heads = query.shape[-3] if query.shape else None
    own = x.shape[-3]
    if heads is not None and own is not None and heads != own and (not own or heads % own):
        raise DispatchValueError(f"the {own} heads of {name} must divide the {heads} of query.")
    return x.with_shape(with_size(x.shape, len(x.shape) - 3, heads))


def _infer_attention(
    query: TensorSpec,
    key: TensorSpec,
    value: TensorSpec,
    attn_mask: TensorSpec | None,
    enable_gqa: bool,
) -> TensorSpec:
    if enable_gqa:
        key, value = _with_heads_of(query, "key", key), _with_heads_of(query, "value", value)
    query_batch, length, width = matrix_dims(query, name="query")
    key_batch, count, key_width = matrix_dims(key, name="key")
    value_batch, value_count, value_width = matrix_dims(value, name="value")
    same_size("the last sizes of query and key", width, key_width)
    count = same_size("the lengths of key and value", count, value_count)
    batch = broadcast_shapes(query_batch, key_batch)
    if attn_mask is not None:
        scores = batched_spec(batch, query.dtype, length, count)
        check_fits("attn_mask", attn_mask.shape, scores.shape)
    return batched_spec(broadcast_shapes(batch, value_batch), query.dtype, length, value_width)


def _scale_or_default(query: Any, scale: float | None) -> float:
    return max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def _repeat_heads(xp: Namespace, x: Any, heads: int) -> Any:
    """Each head of x, once for every query head of its group."""
    return x if x.shape[-3] == heads else xp.repeat(x, heads // x.shape[-3], axis=-3)


def _sum_over_groups(xp: Namespace, g: Tensor, heads: int) -> Tensor:
    """The gradient of ``_repeat_heads``."""
    if g.shape[-3] == heads:
        return g
    groups = (*g.shape[:-3], heads, g.shape[-3] // heads, *g.shape[-2:])
    return xp.sum(xp.reshape(g, groups), axis=-3, dtype=g.dtype)


def _probabilities(
    xp: Namespace, query: Tensor, key: Tensor, mask: Tensor, is_causal: bool
) -> Tensor:
    """The attention weights, recomputed: saving them would take memory quadratic in the length."""
    scores = query @ key.mT
    if mask is None and not is_causal:
        return xp.softmax(scores)
    if mask is not None and mask.dtype is not xp.bool:
        scores = xp.astype(scores + mask, scores.dtype, copy=False)
        mask = mask != -math.inf
    if is_causal:
        is_earlier = xp.tril(xp.ones(scores.shape[-2:], dtype=xp.bool))
        mask = is_earlier if mask is None else mask & is_earlier
    scores = xp.where(mask, scores, -math.inf)
    sees_nothing = xp.all(scores == -math.inf, axis=-1, keepdims=True)
    return xp.where(sees_nothing, 0, xp.softmax(xp.where(sees_nothing, 0, scores)))


def _grad_attention(
    xp: Namespace,
    g: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    needed: Needed,
) -> Gradients:
    needs_query, needs_key, needs_value, needs_mask = needed
    g_query = g_key = g_value = g_scores = None
    scale = _scale_or_default(query, scale)
    scaled_query = query * scale
    keys = _repeat_heads(xp, key, query.shape[-3]) if enable_gqa else key
    probabilities = _probabilities(xp, scaled_query, keys, attn_mask, is_causal)
    if needs_value:
        g_value = probabilities.mT @ g
        g_value = _sum_over_groups(xp, g_value, value.shape[-3]) if enable_gqa else g_value
    # What no query sees may be inf or NaN, which 0 would not cancel.
    if needs_query or needs_key or needs_mask:
        values = _repeat_heads(xp, value, query.shape[-3]) if enable_gqa else value
        g_probabilities = xp.where(probabilities == 0, 0, g @ values.mT)
        g_scores = grad_softmax(xp, g_probabilities, probabilities, axis=-1)
        if needs_query:
            g_query = g_scores @ xp.where(xp.isfinite(keys), keys * scale, 0)
        if needs_key:
            g_key = g_scores.mT @ xp.where(xp.isfinite(query), scaled_query, 0)
            g_key = _sum_over_groups(xp, g_key, key.shape[-3]) if enable_gqa else g_key
    return g_query, g_key, g_value, g_scores


def _whole_axes(attn_mask: Any, enable_gqa: bool) -> dict[str, tuple[int, ...]]:
    axes = (-3, -2, -1) if enable_gqa else (-2, -1)
    mask_axes = () if attn_mask is None else tuple(x for x in axes if -x <= attn_mask.ndim)
    return {"query": axes, "key": axes, "value": axes, "attn_mask": mask_axes}


@builtin(
    infer=_infer_attention,
    promote="to_float",
    dtypes=Float(),
    autocast="low",
    widen=True,
    multiply_adds=work.of_attention,
    whole_axes=_whole_axes,
    grad={("query", "key", "value", "attn_mask"): _grad_attention},
)
def scaled_dot_product_attention(
    query: In,
    key: In,
    value: In,
    attn_mask: AttentionMask = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """softmax(query @ key.mT * scale) @ value, with scale by default 1 / sqrt(width).

    A bool mask is True where a query may attend, and a float mask is added to the scores. Either
    may go with is_causal. A query that may attend nowhere gives zeros. With enable_gqa, each head
    of key and value serves a group of query's heads.
    """
    if enable_gqa:
        key, value = (_repeat_heads(np, each, query.shape[-3]) for each in (key, value))
    return attend(query, key, value, attn_mask, is_causal, _scale_or_default(query, scale))
