"""Attention over blocks of keys, with one backward kernel for all three gradients.

The forward pass keeps a running softmax, so the whole matrix of scores never exists. It also
returns each row's log-sum-exp, from which the backward pass recomputes one block at a time.

    pip install ./examples/blockwise-attention
    pynative ops blockwise_attention
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

import ops
import pynative as pn
from ops import Array, In, Input

Statistic = Annotated[Any, Input(group="statistics", dtypes=pn.Float(), autocast="never")]


class Attended(NamedTuple):
    output: Array
    log_sum_exp: Array


def infer_attention(q, k, v, block):
    """q is (..., queries, width), k is (..., keys, width), and v is (..., keys, value width)."""
    if block < 1:
        raise ValueError(f"block must be at least 1, not {block}.")
    statistics_dtype = pn.result_type(q.dtype, pn.float32)
    if None in (q.shape, k.shape, v.shape):
        return q.with_shape(None), pn.TensorSpec(None, statistics_dtype)
    if not q.ndim == k.ndim == v.ndim >= 2:
        raise ValueError("q, k and v must have the same number of axes, and at least 2.")
    batch_sizes = zip(q.shape[:-2], k.shape[:-2], v.shape[:-2], strict=True)
    rows = [*(ops.same_size("the batch sizes", *sizes) for sizes in batch_sizes), q.shape[-2]]
    if ops.same_size("the widths of q and k", q.shape[-1], k.shape[-1]) == 0:
        raise ValueError("the width of q and k must be at least 1.")
    if ops.same_size("the lengths of k and v", k.shape[-2], v.shape[-2]) == 0:
        raise ValueError("there must be at least one key.")
    return q.with_shape([*rows, v.shape[-1]]), pn.TensorSpec(rows, statistics_dtype)


def score_blocks(q: Array, k: Array, causal: bool, block: int) -> Iterator[tuple[slice, Array]]:
    """Yield each block of keys, and the scores of all the queries for those keys."""
    queries, length = np.arange(q.shape[-2])[:, None], k.shape[-2]
    for start in range(0, length, block):
        keys = slice(start, min(start + block, length))
        scores = q @ k[..., keys, :].mT / q.shape[-1] ** 0.5
        if causal:
            scores[..., np.arange(keys.start, keys.stop) > queries] = -np.inf
        yield keys, scores


@pn.op(infer=lambda q, k, v: (q, k, v), dtypes=pn.Float(), widen=True)
def blockwise_attention_backward(
    g: In,
    q: In,
    k: In,
    v: In,
    log_sum_exp: Statistic,
    row_terms: Statistic,
    causal: bool,
    block: int,
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v. They share each block's probabilities."""
    g_q, g_k, g_v = np.zeros_like(q), np.empty_like(k), np.empty_like(v)
    for keys, scores in score_blocks(q, k, causal, block):
        probabilities = np.exp(scores - log_sum_exp[..., None])
        g_v[..., keys, :] = probabilities.mT @ g
        g_scores = probabilities * (g @ v[..., keys, :].mT - row_terms[..., None])
        g_scores /= q.shape[-1] ** 0.5
        g_q += g_scores @ k[..., keys, :]
        g_k[..., keys, :] = g_scores.mT @ q
    return g_q, g_k, g_v


def grad_attention(xp, g, q, k, v, out, causal, block):
    (g_output, g_log_sum_exp), (output, log_sum_exp) = g, out
    row_terms = xp.sum(g_output * output, axis=-1) - g_log_sum_exp
    return blockwise_attention_backward(g_output, q, k, v, log_sum_exp, row_terms, causal, block)


@pn.op(
    infer=infer_attention,
    dtypes=pn.Float(),
    autocast="low",
    widen=True,
    grad={("q", "k", "v"): grad_attention},
)
def blockwise_attention(q: In, k: In, v: In, *, causal: bool = False, block: int = 64) -> Attended:
    """softmax(q @ k.mT / sqrt(width)) @ v. With causal, query i attends only to keys 0 to i."""
    largest = np.full((*q.shape[:-1], 1), -np.inf, q.dtype)
    total = np.zeros_like(largest)
    output = np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    for keys, scores in score_blocks(q, k, causal, block):
        previous, largest = largest, np.maximum(largest, scores.max(axis=-1, keepdims=True))
        shrink, weights = np.exp(previous - largest), np.exp(scores - largest)
        total = total * shrink + weights.sum(axis=-1, keepdims=True)
        output = output * shrink + weights @ v[..., keys, :]
    return Attended(output / total, (largest + np.log(total))[..., 0])
