"""The gradients of attention, which are computed in tiles, against the formulas in float64."""

from math import inf, nan

import numpy as np
import pytest
from helpers import check, peak_of, refused

import pynative as pn

attention = pn.scaled_dot_product_attention
FLOATS = ["float32", "float64"]


def summed_to(shape, x):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("length", "count", "mask_shape", "tile"),
    [(11, 11, (3, 11, 11), 1), (13, 6, (2, 1, 1, 6), 50), (6, 13, (6, 13), 160), (5, 5, (), 1)],
)
def test_gradients_in_tiles(dtype, is_causal, length, count, mask_shape, tile, monkeypatch):
    monkeypatch.setattr("ops.library._attention_kernel._BAND", 4)
    monkeypatch.setattr("ops.library._attention_kernel._TILE", tile)
    rng = np.random.default_rng(0)
    shapes = (2, 3, length, 4), (3, count, 4), (2, 1, count, 5), mask_shape, (2, 3, length, 5)
    q, k, v, mask, g = map(rng.standard_normal, shapes)
    p = np.exp(q @ k.mT / 2 + mask) * (np.tri(length, count) if is_causal else 1)
    p /= p.sum(-1, keepdims=True)
    g_scores = p * (g @ v.mT - (g * (p @ v)).sum(-1, keepdims=True))
    expected = g_scores @ k / 2, g_scores.mT @ q / 2, p.mT @ g, g_scores

    inputs = [pn.Tensor(each, dtype) for each in (q, k, v, mask)]
    out, pullback = pn.vjp(lambda *inputs: attention(*inputs, is_causal=is_causal), *inputs)
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    check(out, dtype, p @ v, atol=tolerance)
    for found, wanted in zip(pullback(pn.Tensor(g, dtype)), expected, strict=True):
        check(found, dtype, summed_to(found.shape, wanted), atol=tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize(
    "hiding",
    [
        {"is_causal": True},
        {"attn_mask": [[True, False, False], [True, True, False]]},
        {"attn_mask": [[0, -inf, -inf], [0, 0, -inf]]},
    ],
)
def test_a_hidden_key_and_value_reach_no_gradient(dtype, bad, hiding):
    q, k, v = (pn.Tensor(x, dtype) for x in ([[1], [2]], [[1], [1], [bad]], [[0], [4], [bad]]))
    found = pn.grad(lambda *inputs: pn.sum(attention(*inputs, **hiding)), (0, 1, 2))(q, k, v)
    expected = [[0], [0]], [[-2], [2], [0]], [[1.5], [0.5], [0]]
    for ours, theirs in zip(found, expected, strict=True):
        check(ours, dtype, theirs)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 1536, 8), {"is_causal": True}),
        pytest.param((2, 4, 1024, 8), {"enable_gqa": True}, marks=pytest.mark.slow),
        pytest.param((4096, 8), {"attn_mask": np.ones(4096, bool)}, marks=pytest.mark.slow),
    ],
)
def test_the_gradient_takes_about_the_memory_of_the_forward_call(shape, options):
    x = pn.ones(shape)

    def loss(x):
        return pn.sum(attention(x, x, x, **options))

    limit = 2.5 * peak_of(lambda: loss(x)) + 8 * x.numpy().nbytes
    assert peak_of(lambda: pn.grad(loss)(x)) < limit < 4 * x.size // 8 * shape[-2]


def test_the_backward_op_checks_its_arguments():
    x = pn.ones((2, 3))
    with refused(ValueError, "sizes of gradient"):
        pn.run_op("attention_backward", x.T, x, x, x)
    for output_mask in [(False,) * 4, (True,) * 4]:
        with refused(ValueError, "output_mask must choose"):
            pn.run_op("attention_backward", x, x, x, x, output_mask=output_mask)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(2, 2, 3), (2, 4, 3), (2, 5, 3), (2, 4)], "lengths of key and value"),
        ([(2, 2, 3), (2, 4, 3), (2, 4, 3), (2, 5)], "attn_mask"),
        ([(1, 2, 3), (2, 4, 3), (2, 4, 3), (2, 4)], "must divide"),
    ],
)
def test_wrong_sizes_are_refused_when_inference_is_skipped(shapes, words):
    for size in (2, 3):  # These calls make the plan for any sizes.
        x = pn.ones((2, size, size))
        attention(x, x, x, x[0], is_causal=True, enable_gqa=True)
    with refused(ValueError, words):
        attention(*map(pn.ones, shapes), is_causal=True, enable_gqa=True)
