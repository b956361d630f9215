"""Kernels that work on a large input in parts give the same values, in bounded memory."""

import numpy as np
import pytest
from helpers import check, peak_of

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")
attention = pn.scaled_dot_product_attention


@pytest.mark.parametrize(("length", "count"), [(300, 300), (300, 130), (130, 300)])
def test_attention_in_bands(length, count):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, 3, n, 4)) for n in (length, count, count))
    mask = (rng.random((2, 1, length, count)) > 0.3) | (np.arange(count) == 0)
    powers = np.exp(q @ k.mT / 2) * (mask & np.tri(length, count, dtype=bool))
    expected = powers / powers.sum(-1, keepdims=True) @ v
    check(attention(q, k, v, mask, is_causal=True), "float64", expected, atol=1e-12)


@pytest.mark.slow
def test_scratch_memory_is_bounded():
    x, thin = pn.ones((4000, 8)), pn.ones((5000, 4))
    signal, taps = pn.ones((1, 40_000)), pn.ones((1, 1, 2000))
    calls = [
        lambda: attention(x, x, x, is_causal=True),
        lambda: pn.einsum("ab,bc,cd->ad", thin, thin.T, thin),
        lambda: pn.conv1d(signal, taps),
        lambda: pn.grad(lambda x, w: pn.conv1d(x, w).sum(), (0, 1))(signal, taps[..., :300]),
    ]
    assert max(map(peak_of, calls)) < 30e6


def test_care_for_rare_inputs_takes_little_memory():
    x = pn.zeros((1000, 1000))
    far, huge = x + 10000.1, x + pn.linspace(-1e30, 1e30, 1000)
    assert max(peak_of(lambda: pn.std(x)), peak_of(lambda: pn.std(far, axis=1))) < 4e6
    assert max(peak_of(lambda: pn.layer_norm(far)), peak_of(lambda: pn.layer_norm(huge))) < 16e6
