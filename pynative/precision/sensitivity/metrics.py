"""How far a quantised result is from the clean one: KL divergence for logits, and else L2.

Near the clean result, either metric is a quadratic form in the error. A *seed* is a random vector
whose dot product with an error has that form as its mean square, up to a constant factor.
"""

import math
from collections.abc import Iterator

import numpy as np

from ops.blocks import BLOCK
from ops.casting import Array
from pynative.precision.criteria import Criteria
from pynative.precision.measures import norm, ratio

_LEAST_FLOAT32_KL = 1e-2  # Float32 takes half the time, and errs by about 1e-7.
_SIGNS = 1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)
"""For each byte, a sign for each of its bits."""


def without_masks(clean: Array, quantized: Array) -> tuple[Array, Array]:
    """Zero the elements that both runs have masked, since their size would hide every error."""
    is_mask = (clean == quantized) & (clean <= -Criteria().mask_size)
    return np.where(is_mask, 0, clean), np.where(is_mask, 0, quantized)


def as_squares(metric: str, total: float, clean: list[Array]) -> float:
    """Return the sum of squared effects that would cause this total."""
    if metric == "l2":
        return (total * math.hypot(*map(norm, clean))) ** 2
    return 2 * total * sum(math.prod(each.shape[:-1]) for each in clean)


def relative_l2(clean: list[Array], quantized: list[Array]) -> float:
    """Return the L2 distance of all results together, over the norm of the clean ones."""
    distances = (norm(second - first) for first, second in zip(clean, quantized, strict=True))
    return ratio(math.hypot(*distances), math.hypot(*map(norm, clean)))


def kl_divergence(clean: Array, quantized: Array) -> float:
    """Return the mean over rows of KL(clean || quantized), in nats."""
    estimate = _kl_in(np.float32, clean, quantized)
    return estimate if estimate >= _LEAST_FLOAT32_KL else _kl_in(np.float64, clean, quantized)


def _kl_in(dtype: type, clean: Array, quantized: Array) -> float:
    total = 0.0
    for first, second in zip(_row_blocks(clean), _row_blocks(quantized), strict=True):
        # These are log(p) and log(q), but for the logarithms of their exponentials' sums.
        x, y = (np.subtract(z, z.max(-1, keepdims=True), dtype=dtype) for z in (first, second))
        exp_x = np.exp(x)
        sum_x, sum_y = (each.sum(-1, np.float64) for each in (exp_x, np.exp(y)))
        np.subtract(x, y, out=y)
        y[first == -np.inf] = 0  # Both runs may have masked a token.
        total += np.sum((exp_x * y).sum(-1, np.float64) / sum_x + np.log(sum_y / sum_x))
    return max(float(total), 0.0) / math.prod(clean.shape[:-1])


def random_signs(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return a seed for L2."""
    size = math.prod(shape)
    random_bytes = np.frombuffer(rng.bytes(-(-size // 8)), np.uint8)
    return _SIGNS.take(random_bytes, axis=0).ravel()[:size].reshape(shape)


def seed_for_kl(logits: Array, rng: np.random.Generator) -> Array:
    """Return ``u - p * sum(u)`` with ``u = sqrt(p) * z``. Its covariance is the KL's Hessian."""
    seed = random_signs(logits.shape, rng)
    for rows, u in zip(_row_blocks(logits), _row_blocks(seed), strict=True):
        p = _softmax(rows)
        u *= np.sqrt(p)
        u -= p * u.sum(-1, keepdims=True)
    return seed


def _row_blocks(logits: Array) -> Iterator[Array]:
    rows = logits.reshape(-1, logits.shape[-1])
    step = max(BLOCK // rows.shape[1], 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _softmax(rows: Array) -> Array:
    p: Array = np.exp(rows - rows.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    return p
