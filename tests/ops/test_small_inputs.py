"""Kernels that take a quicker path for small inputs agree with NumPy on both sides of the limit."""

import gc
import tracemalloc

import numpy as np
import pytest

import pynative as pn

SHAPES = [(2, 3), (4, 8), (3, 11), (8, 16), (3, 43), (16, 16), (32, 32), (25, 41)]


def scattered(x, index, combine):
    result = x.copy()
    for (row, column), target in np.ndenumerate(index):
        result[target, column] = combine(result[target, column], x[row, column])
    return result


def padded(mode):
    return lambda x, i: np.pad(x, ((1, 0), (2, 1)), mode)


# For each op, our call and a reference. x holds whole numbers, and i holds rows of x.
CALLS = {
    "roll": (
        lambda x, i: pn.roll(x, (1, -4), axis=(0, 1)),
        lambda x, i: np.roll(x, (1, -4), (0, 1)),
    ),
    "reflect": (lambda x, i: pn.pad(x, (2, 1, 1, 0), "reflect"), padded("reflect")),
    "replicate": (lambda x, i: pn.pad(x, (2, 1, 1, 0), "replicate"), padded("edge")),
    "circular": (lambda x, i: pn.pad(x, (2, 1, 1, 0), "circular"), padded("wrap")),
    "fftshift": (lambda x, i: pn.fft.fftshift(x), lambda x, i: np.fft.fftshift(x)),
    "tril": (lambda x, i: pn.tril(x, k=1), lambda x, i: np.tril(x, 1)),
    "triu": (lambda x, i: pn.triu(x, k=-1), lambda x, i: np.triu(x, -1)),
    "sort": (lambda x, i: pn.sort(x, descending=True), lambda x, i: -np.sort(-x)),
    "isin": (lambda x, i: pn.isin(x, x[0, :2]), lambda x, i: np.isin(x, x[0, :2])),
    "one_hot": (lambda x, i: pn.one_hot(i, len(x) + 1), lambda x, i: np.eye(len(x) + 1)[i]),
    "take_along_axis": (
        lambda x, i: pn.take_along_axis(x, -i, axis=0),
        lambda x, i: np.take_along_axis(x, -i, 0),
    ),
    "scatter": (lambda x, i: pn.scatter(x, 0, i, x), lambda x, i: scattered(x, i, lambda a, b: b)),
    "scatter_add": (lambda x, i: pn.scatter_add(x, 0, i, x), lambda x, i: scattered(x, i, np.add)),
    "vector_norm": (
        lambda x, i: pn.linalg.vector_norm(x * 2.0**-100, axis=0) * 2.0**100,
        lambda x, i: np.sqrt((x * x).sum(0)),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_agree_with_numpy(name):
    ours, reference = CALLS[name]
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        x, i = rng.integers(-9, 9, shape).astype(np.float32), rng.integers(shape[0], size=shape)
        found = ours(pn.asarray(x), pn.asarray(i)).numpy()
        np.testing.assert_allclose(1.0 * found, reference(x, i), rtol=1e-6)


@pytest.mark.parametrize("size", [2, 32, 33])
def test_one_unusual_element_is_found(size):
    def ending_in(value):
        return pn.asarray([1] * (size - 1) + [value])

    for index in (2, -3):
        with pytest.raises(IndexError, match=f" {index}"):
            pn.take(pn.ones(2), ending_in(index))
    with pytest.raises(ValueError, match="x2 is negative"):
        ending_in(2) ** ending_in(-1)
    assert (ending_in(-np.inf) ** ending_in(0.5))[-1].item() == np.inf
    assert (ending_in(np.inf) // ending_in(2.0))[-1].item() == np.inf


def test_a_range_with_long_steps_has_its_exact_length():
    for arguments in [
        (0, 2**62 + 1, 2**61),
        (-(2**63), 2**63 - 1, 2**62),
        (7, -8, -3),
        (3, 4, 2**70),
    ]:
        assert pn.arange(*arguments).tolist() == list(range(*arguments))


def test_no_large_mask_or_index_is_cached():
    x, index = pn.ones((1, 50_001)), pn.zeros((1, 50_001), dtype=pn.int64)
    tracemalloc.start()
    try:
        pn.tril(x), pn.scatter(x, 0, index, x), pn.take_along_axis(x, index, axis=0)
        gc.collect(0)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < x.size
