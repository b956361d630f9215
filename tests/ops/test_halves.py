"""The conversions in C give the bits of NumPy's and ml_dtypes', on each path."""

import numpy as np
import pytest
from helpers import HALVES, numpy_dtype

from ops import halves
from ops.extensions import is_set

PATTERNS = np.arange(1 << 16, dtype=np.uint16)
LAYOUTS = {
    "contiguous": lambda x: x,
    "odd length": lambda x: x[3:1002],
    "strided": lambda x: x[::3],
    "reversed": lambda x: x[::-1],
    "transposed": lambda x: x[:6000].reshape(60, 100).T,
    "short rows": lambda x: x[:6000].reshape(-1, 10)[:, :7],
    "broadcast": lambda x: np.broadcast_to(x[-300:, None], (300, 9)),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1),
}


@pytest.fixture(params=["vector", "plain", "NumPy"], autouse=True)
def path(request, monkeypatch):
    compiled = halves.compiled
    monkeypatch.setattr(halves, "FEW", 0)
    if request.param == "NumPy":
        monkeypatch.setattr(halves, "compiled", None)
    elif compiled is None or compiled.use_avx2(request.param == "vector") != (
        request.param == "vector"
    ):
        pytest.skip("this path is off, or not for this processor")
    with np.errstate(all="ignore"):
        yield
    if compiled is not None:
        compiled.use_avx2(not is_set("PYNATIVE_NO_AVX2"))


def hard_floats(dtype):
    """Each 16-bit value, each tie between two, their neighbours, and random bits."""
    values = PATTERNS.view(dtype).astype(np.float32)
    ties = values + (np.roll(values, -1) - values) / 2
    edges = np.array([65520, 2.0**-25, 3.4e38, 1e-45], np.float32)
    bits = np.concatenate([values, ties, edges, -edges]).view(np.uint32)
    random = np.random.default_rng(0).integers(1 << 32, size=100_000, dtype=np.uint32)
    return np.concatenate([random, bits, bits + 1, bits - 1]).view(np.float32)


def assert_same_bits(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("name", HALVES)
def test_conversions(name):
    dtype = numpy_dtype(name)
    floats = hard_floats(dtype)
    for lay_out in LAYOUTS.values():
        x = lay_out(PATTERNS.view(dtype))
        assert_same_bits(halves.to_float32(x), x.astype(np.float32))
        x = lay_out(floats)
        assert_same_bits(halves.narrow(x, dtype), x.astype(dtype))
        assert_same_bits(halves.round_through(x, dtype), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", HALVES)
def test_a_signalling_nan_at_each_place_of_each_short_length(name):
    dtype = numpy_dtype(name)
    for length in range(1, 20):
        for place in range(length):
            x = np.linspace(-3, 3, length, dtype=np.float32)
            half = x.astype(dtype)
            x.view(np.uint32)[place] = 0xFF800001
            half.view(np.uint16)[place] = np.array(np.inf, dtype).view(np.uint16) + 1
            assert_same_bits(halves.to_float32(half), half.astype(np.float32))
            assert_same_bits(halves.narrow(x, dtype), x.astype(dtype))
            assert_same_bits(halves.round_through(x, dtype), x.astype(dtype).astype(np.float32))


def test_a_strided_target_is_written_and_no_more():
    target, x = np.zeros(4000, np.float16), np.arange(2000, dtype=np.float32)
    halves.narrow_into(target[::2], x)
    assert target[::2].tolist() == x.tolist() and not target[1::2].any()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_look_up(dtype):
    table = np.random.default_rng(0).standard_normal(1 << 16).astype(dtype)
    for lay_out in LAYOUTS.values():
        x = lay_out(PATTERNS)
        assert_same_bits(halves.look_up(table, x), table[x])
