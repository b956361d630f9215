"""Each activation, norm and loss is held to float64 over its whole range, in ulps.

``PYTHONPATH=tests/support python tests/ops/test_accuracy.py`` prints the worst errors, which
docs/tensors.md gives. The bounds leave room for other processors' exp and log.
"""

import numpy as np
import pytest
from helpers import HALVES, numpy_dtype

import pynative as pn

special = pytest.importorskip("scipy.special")


def gated(x, gate):
    return np.where(gate == 0, 0, x * gate)


def tanh_gelu(x):
    return gated(x, special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def binary_loss(x):
    return pn.binary_cross_entropy_with_logits(x, pn.full_like(x, 0.25), reduction="none")


# Ours, the float64 formula, and the bound in float32: from -5 up, and anywhere.
ACTIVATIONS = {
    "relu": (pn.relu, lambda x: np.maximum(x, 0), 0, 0),
    "leaky_relu": (pn.leaky_relu, lambda x: np.where(x > 0, x, x / 100), 1, 1),
    "elu": (pn.elu, lambda x: np.where(x > 0, x, np.expm1(x)), 4, 4),
    "exp": (pn.exp, np.exp, 4, 4),
    "tanh": (pn.tanh, np.tanh, 4, 4),
    "erf": (pn.erf, special.erf, 4, 4),
    "sigmoid": (pn.sigmoid, special.expit, 4, 4),
    "silu": (pn.silu, lambda x: gated(x, special.expit(x)), 4, 8),
    "softplus": (pn.softplus, lambda x: np.logaddexp(x, 0), 5, 5),
    "gelu": (pn.gelu, lambda x: gated(x, special.ndtr(x)), 16, 100),
    "gelu by tanh": (lambda x: pn.gelu(x, "tanh"), tanh_gelu, 48, 300),
    "binary_cross_entropy_with_logits": (
        binary_loss,
        lambda x: 0.25 * np.logaddexp(-x, 0) + 0.75 * np.logaddexp(x, 0),
        5,
        5,
    ),
}


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    others = np.sort(np.exp(shifted), -1)[..., :-1]
    return shifted - np.log1p(others.sum(-1, keepdims=True))


def standardised(x, is_centred=True):
    x = x - x.mean(-1, keepdims=True) if is_centred else x
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5)


def glu(x):
    first, second = np.split(x, 2, -1)
    return first * special.expit(second)


def first_labels(x):
    return np.zeros(len(x), np.int64)


# Ours, the float64 formula, and the bound in float32.
ON_LOGITS = {
    "softmax": (pn.softmax, lambda x: np.exp(log_softmax(x)), 80),
    "log_softmax": (pn.log_softmax, log_softmax, 80),
    "cross_entropy": (
        lambda x: pn.cross_entropy(x, first_labels(x), reduction="none"),
        lambda x: -log_softmax(x)[:, 0],
        80,
    ),
    "nll_loss": (
        lambda x: pn.nll_loss(x, first_labels(x), reduction="none"),
        lambda x: -x[:, 0],
        0,
    ),
    "mse_loss": (lambda x: pn.mse_loss(x, 0.5, reduction="none"), lambda x: (x - 0.5) ** 2, 2),
    "glu": (lambda x: pn.glu(pn.clip(x, -1024, 1024)), lambda x: glu(np.clip(x, -1024, 1024)), 8),
}
# These are in ulps of each row's greatest result, since a difference may be near 0.
NORMS = {
    "layer_norm": (pn.layer_norm, standardised, 16),
    "group_norm": (lambda x: pn.group_norm(x, 1), standardised, 16),
    "batch_norm": (
        lambda x: pn.batch_norm(x, pn.zeros_like(x[0]), pn.full_like(x[0], 3)),
        lambda x: x / np.sqrt(3 + 1e-5),
        4,
    ),
    "batch_norm in training": (
        lambda x: pn.batch_norm(x.T.copy(), None, None, training=True).T,
        standardised,
        16,
    ),
    "rms_norm": (lambda x: pn.rms_norm(x, eps=1e-5), lambda x: standardised(x, False), 8),
    "normalize": (
        pn.normalize,
        lambda x: x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12),
        8,
    ),
    "std": (lambda x: pn.std(x, axis=1, keepdims=True), lambda x: x.std(1, keepdims=True), 4),
    "var": (lambda x: pn.var(x, axis=1, keepdims=True), lambda x: x.var(1, keepdims=True), 8),
}


def whole_range(dtype):
    if dtype in HALVES:
        return np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(dtype))
    every_size = np.arange(0, 1 << 32, 40_009, dtype=np.uint32).view(np.float32)
    dense = [np.linspace(-110, 30, 50_001), np.linspace(-16, 8, 100_001), [-np.inf, np.inf, -0.0]]
    return np.concatenate([every_size, *dense], dtype=np.float32)


def logits(length):
    x = (
        np.random.default_rng(0).standard_normal((600, length))
        * np.geomspace(0.01, 1e4, 600)[:, None]
    )
    x[::7, 1::2] = -np.inf
    x[::5] += 1000
    return x


def rows(length, dtype):
    """Of every size that the dtype has, with means from none to nearly all of it."""
    info, rng = pn.finfo(dtype), np.random.default_rng(0)
    sizes = np.geomspace(info.smallest_normal, info.max / 8, 300)[:, None]
    spreads = rng.permutation(np.geomspace(1e-8, 1, 300))[:, None]
    noise = rng.standard_normal((300, length))
    return np.concatenate([noise * sizes, (1 + noise * spreads) * sizes, sizes + 0 * noise])


@np.errstate(all="ignore")
def ulps(ours, formula, x, by_row=False):
    """Each element's error. A NaN or an infinity must be where float64 has it."""
    result = ours(pn.asarray(x))
    found, exact = result.numpy().astype(np.float64), formula(x.astype(np.float64))
    info = pn.finfo(result.dtype)
    sizes = np.abs(exact).max(-1, keepdims=True) if by_row else np.abs(exact)
    ulp = info.eps * 2 ** np.floor(np.log2(np.clip(sizes, info.smallest_normal, info.max)))
    is_same = (found == exact) | (np.isnan(found) & np.isnan(exact))
    is_same |= np.isinf(found) & (found == exact.astype(x.dtype).astype(np.float64))
    return np.where(is_same, 0, np.nan_to_num(np.abs(found - exact) / ulp, nan=np.inf))


def worst_of_activation(name, dtype):
    x = whole_range(dtype)
    errors = ulps(*ACTIVATIONS[name][:2], x)
    with np.errstate(invalid="ignore"):
        return errors[x >= -5].max(), errors.max()


@np.errstate(all="ignore")
def worst_on_rows(name, dtype):
    errors = []
    for length in (2, 10, 768):
        x = rows(length, dtype) if name in NORMS else logits(length)
        ours, formula, _ = (NORMS | ON_LOGITS)[name]
        errors.append(ulps(ours, formula, x.astype(numpy_dtype(dtype)), name in NORMS).max())
    return max(errors)


HALF_BOUND = 0.52  # Half an ulp for the one rounding, and the rest for float32's own error.


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, dtype):
    bounds = ACTIVATIONS[name][2:] if dtype == "float32" else (HALF_BOUND, HALF_BOUND)
    usual, anywhere = worst_of_activation(name, dtype)
    assert usual <= bounds[0] and anywhere <= bounds[1]


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize("name", [*ON_LOGITS, *NORMS])
def test_norms_and_losses(name, dtype):
    bound = (NORMS | ON_LOGITS)[name][2] if dtype == "float32" else HALF_BOUND
    assert worst_on_rows(name, dtype) <= bound


if __name__ == "__main__":
    for name in [*ACTIVATIONS, *ON_LOGITS, *NORMS]:
        worst = worst_of_activation if name in ACTIVATIONS else worst_on_rows
        print(name, *(np.round(worst(name, each), 2) for each in ["float32", *HALVES]))
