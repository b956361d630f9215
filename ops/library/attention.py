"""Scaled dot-product attention."""

import itertools
import math
from typing import Annotated, Any

import numpy as np

from ops import work
from ops.args import In, Input
from ops.casting import Array
from ops.dtype import Bool, Float
from ops.errors import DispatchValueError
from ops.infer import (
    broadcast_shapes,
    check_fits,
    check_min_rank,
    same_size,
    with_size,
)
from ops.library._attention_kernel import attend, attend_backward
from ops.library._grad import Gradients, Namespace, Needed, Tensor, check_is_gradient_of
from ops.library.linalg import batched_spec, matrix_dims
from ops.registry import builtin
from ops.spec import TensorSpec, spec_of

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


def _sum_over_groups(xp: Namespace, g: Tensor | None, x: Tensor) -> Tensor:
    """The gradient of ``_repeat_heads``."""
    heads = x.shape[-3]
    if g is None or g.shape[-3] == heads:
        return g
    groups = (*g.shape[:-3], heads, g.shape[-3] // heads, *g.shape[-2:])
    return xp.sum(xp.reshape(g, groups), axis=-3, dtype=g.dtype)


def _probabilities(
    xp: Namespace, query: Tensor, key: Tensor, mask: Tensor, is_causal: bool
) -> Tensor:
    """The whole matrix of attention weights, which only a second derivative needs."""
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
    inputs = query, key, value, attn_mask
    results = iter(
        xp.run_op("attention_backward", g, *inputs, is_causal, scale, enable_gqa, needed)
    )
    g_query, g_key, g_value, g_mask = (next(results) if each else None for each in needed)
    if enable_gqa:
        g_key, g_value = _sum_over_groups(xp, g_key, key), _sum_over_groups(xp, g_value, value)
    return g_query, g_key, g_value, g_mask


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
    # A call with new sizes skips inference, so refuse what repeating or slicing would hide.
    if key.shape[-2] != value.shape[-2]:
        raise DispatchValueError("key and value must have the same length.")
    if enable_gqa:
        heads = query.shape[-3]
        key, value = _repeat_heads(np, key, heads), _repeat_heads(np, value, heads)
        same_size("the repeated heads", heads, key.shape[-3], value.shape[-3])
    if attn_mask is not None:
        batch: Any = broadcast_shapes(query.shape[:-2], key.shape[:-2])
        check_fits("attn_mask", attn_mask.shape, (*batch, query.shape[-2], key.shape[-2]))
    return attend(query, key, value, attn_mask, is_causal, _scale_or_default(query, scale))


Flags = tuple[bool, bool, bool, bool]


def _infer_attention_backward(
    gradient: TensorSpec,
    query: TensorSpec,
    key: TensorSpec,
    value: TensorSpec,
    attn_mask: TensorSpec | None,
    enable_gqa: bool,
    output_mask: Flags,
) -> list[TensorSpec]:
    if not any(output_mask) or (output_mask[3] and attn_mask is None):
        raise DispatchValueError(
            "output_mask must choose one or more of the inputs that are given."
        )
    out = _infer_attention(query, key, value, attn_mask, enable_gqa)
    what = "the sizes of gradient and of the attention's result"
    check_is_gradient_of(gradient, out, "gradient", what)
    batch = None if out.shape is None else out.shape[:-2]
    specs = [batched_spec(batch, out.dtype, *matrix_dims(x)[1:]) for x in (query, key, value)]
    specs.append(spec_of(None if attn_mask is None else attn_mask.shape, out.dtype))
    return list(itertools.compress(specs, output_mask))


def _whole_axes_backward(
    gradient: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    enable_gqa: bool,
    output_mask: Flags,
) -> dict[str, tuple[int, ...]]:
    """The gradient of a mask is a sum over the axes along which the mask is broadcast."""
    axes = {-3, -2, -1} if enable_gqa else {-2, -1}
    if output_mask[3]:
        sizes = (1,) * gradient.ndim + attn_mask.shape
        axes |= {axis for axis in range(-gradient.ndim, 0) if sizes[axis] == 1}
    inputs = {
        "gradient": gradient,
        "query": query,
        "key": key,
        "value": value,
        "attn_mask": attn_mask,
    }
    return {
        name: tuple(axis for axis in sorted(axes) if -axis <= x.ndim)
        for name, x in inputs.items()
        if x is not None
    }


def _grad_attention_backward(
    xp: Namespace,
    g: tuple[Tensor, ...],
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    output_mask: Flags,
) -> Gradients:
    """With P = softmax(S), the op computes these, where a d marks a first gradient:

        dP = gradient @ value.mT    dquery = dS @ key * scale         dvalue = P.mT @ gradient
        dS = P * centred(dP)        dkey = dS.mT @ query * scale      dmask = dS

    Each name below that starts with g_ is the gradient of the quantity that it names.
    """
    given = iter(g)
    g_dquery, g_dkey, g_dvalue, g_dmask = (next(given) if each else None for each in output_mask)
    scale = _scale_or_default(query, scale)
    keys, values = (
        _repeat_heads(xp, x, query.shape[-3]) if enable_gqa else x for x in (key, value)
    )
    p = _probabilities(xp, query * scale, keys, attn_mask, is_causal)

    def centred(x: Tensor) -> Tensor:
        return x - xp.sum(x * p, axis=-1, keepdims=True)

    # What no query sees may be inf or NaN, which 0 would not cancel.
    queries, keys, values = (xp.where(xp.isfinite(x), x, 0) for x in (query, keys, values))
    queries, keys = queries * scale, keys * scale
    centred_dp = centred(gradient @ values.mT)
    g_ds = xp.zeros_like(centred_dp)
    if g_dquery is not None:
        g_ds = g_ds + g_dquery @ keys.mT
    if g_dkey is not None:
        g_ds = g_ds + queries @ g_dkey.mT
    if g_dmask is not None:
        g_ds = g_ds + g_dmask
    g_ds = centred(g_ds)
    g_dp, g_p = p * g_ds, g_ds * centred_dp
    g_gradient = g_dp @ values
    if g_dvalue is not None:
        g_p, g_gradient = g_p + gradient @ g_dvalue.mT, g_gradient + p @ g_dvalue
    g_scores, scaled_ds = p * centred(g_p), p * centred_dp * scale
    g_query, g_key, g_value = g_scores @ keys, g_scores.mT @ queries, g_dp.mT @ gradient
    if g_dkey is not None:
        g_query = g_query + scaled_ds @ g_dkey
    if g_dquery is not None:
        g_key = g_key + scaled_ds.mT @ g_dquery
    if enable_gqa:
        g_key, g_value = _sum_over_groups(xp, g_key, key), _sum_over_groups(xp, g_value, value)
    return g_gradient, g_query, g_key, g_value, g_scores


@builtin(
    infer=_infer_attention_backward,
    dtypes=Float(),
    autocast="never",
    widen=True,
    whole_axes=_whole_axes_backward,
    grad={("gradient", "query", "key", "value", "attn_mask"): _grad_attention_backward},
)
def attention_backward(
    gradient: In,
    query: In,
    key: In,
    value: In,
    attn_mask: AttentionMask = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    output_mask: Flags = (True, True, True, False),
) -> tuple[Array, ...]:
    """The gradients of those of query, key, value and attn_mask that output_mask chooses.

    It computes the attention weights again, a tile at a time. The first three gradients have the
    batch axes of gradient, which is that of scaled_dot_product_attention's result.
    """
    if enable_gqa:
        key, value = (_repeat_heads(np, each, query.shape[-3]) for each in (key, value))
    inputs = query, key, value, attn_mask
    return attend_backward(
        gradient, inputs, is_causal, _scale_or_default(query, scale), output_mask
    )
