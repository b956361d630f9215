"""Large tensors are cast and widened in blocks: the same bits, and no full-size float32 copy."""

import tracemalloc

import numpy as np
import pytest
from helpers import HALVES, numpy_dtype

import pynative as pn

X = np.random.default_rng(0).normal(size=(3, 700, 500)).astype("f4")
ELEMENTWISE = {
    "scalar": (lambda x: x * 0.1, lambda x: x * np.float32(0.1)),
    "exp": (pn.exp, np.exp),
    "strided": (lambda x: pn.tanh(x.T[::-1]), lambda x: np.tanh(x.T[::-1])),
    "broadcast": (lambda x: pn.hypot(x, x[0, :, :1]), lambda x: np.hypot(x, x[0, :, :1])),
    "two tensors": (lambda x: x + x[::-1], lambda x: x + x[::-1]),
    "transposed": (lambda x: pn.maximum(x.T, x.T[0]), lambda x: np.maximum(x.T, x.T[0])),
    "relu": (pn.relu, lambda x: np.maximum(x, 0)),
    "attribute": (lambda x: pn.leaky_relu(x, 0.3), lambda x: np.where(x > 0, x, 0.3 * x)),
}
REDUCTIONS = {
    pn.sum: np.sum,
    pn.mean: np.mean,
    pn.var: np.var,
    pn.std: np.std,
    pn.max: np.max,
    pn.linalg.vector_norm: lambda x, axis: np.sqrt(np.sum(x * x, axis)),
    pn.logsumexp: lambda x, axis: np.log(np.sum(np.exp(x), axis)),
}


def with_peak(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_op_rounds_once(name, dtype, twice):
    ours, theirs = ELEMENTWISE[name]
    x = X.astype(numpy_dtype(dtype))
    ours(pn.asarray(x[:1, :2]))  # A small call's casts must not serve the large one.
    result, peak = with_peak(lambda: ours(pn.asarray(x)))
    assert result.numpy().tobytes() == theirs(x.astype("f4")).astype(x.dtype).tobytes()
    assert peak < X.nbytes


def test_a_cast_is_made_block_by_block(twice):
    ints = (X * 1e6).astype("i4")
    result, peak = with_peak(lambda: pn.clip(ints, None, pn.asarray(X)))
    np.testing.assert_array_equal(result.numpy(), np.minimum(ints.astype("f4"), X), strict=True)
    assert peak < 1.5 * X.nbytes


@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
@pytest.mark.parametrize("ours", REDUCTIONS, ids=lambda op: op.__name__)
def test_a_reduction_is_accurate_and_small(ours, axis):
    x = np.tile(X.astype("f2"), (1, 2, 2))  # Many slabs, so that one is a small part.
    result, peak = with_peak(lambda: ours(pn.asarray(x), axis=axis))
    expected = REDUCTIONS[ours](x.astype("f8"), axis=axis)
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-3, atol=1e-4)
    assert peak < x.nbytes  # Half of a float32 copy.


def test_a_large_result_of_small_inputs_is_made_in_blocks(twice):
    column = pn.asarray(np.full((1000, 1), 3, "f2"))
    pn.hypot(column, column)
    result, peak = with_peak(lambda: pn.hypot(column, column.T + 1))
    assert np.all(result.numpy() == 5)
    assert peak < 4 * result.size


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", [pn.softmax, pn.log_softmax, pn.layer_norm, pn.rms_norm, pn.sort])
def test_an_op_on_rows_rounds_once(op, dtype, twice):
    x = X.astype(numpy_dtype(dtype))
    result, peak = with_peak(lambda: op(x))
    assert result.numpy().tobytes() == op(x.astype("f4")).numpy().astype(x.dtype).tobytes()
    assert peak < X.nbytes


@pytest.mark.parametrize("dtype", HALVES)
def test_an_update_in_place_reads_before_it_writes(dtype, twice):
    data = X.astype(numpy_dtype(dtype))
    x = pn.Parameter(data)
    with pn.autocast(dtype):
        x += x[::-1]
        x *= pn.asarray(X[0])
    expected = ((data + data[::-1]).astype("f4") * X[0]).astype(data.dtype)
    assert x.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", [pn.gelu, pn.erf, pn.silu, pn.exp, pn.relu, pn.square])
def test_a_table_gives_the_bits_of_a_small_call(op, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(dtype))
    small = np.concatenate([op(each).numpy() for each in np.split(x, 256)])
    np.testing.assert_array_equal(op(x).numpy().astype("f4"), small.astype("f4"))
