"""The kernels of ops/c/ are held to float64 and to their NumPy references, in every layout."""

import math
import operator
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import HALVES, numpy_dtype

import pynative as pn
from ops import extensions, get_op_def
from ops.extensions import compiled, is_set

needs_compiled = pytest.mark.skipif(compiled is None, reason="the compiled kernels are off")
LENGTHS = [1, 7, 8, 45, 1100]  # Below and at a vector's length, with every tail, and in chunks.
EXTREMES = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-40, -0.0, 200, -200, -100, -14]


def vector(x):
    return pn.linspace(0.5, 1.5, x.shape[-1], dtype=pn.float32).astype(x.dtype)


def labels(x):
    return np.full(len(x), x.shape[1] // 2)


def op(name, *attributes):
    return lambda x, g: pn.run_op(name, g, x, *attributes)


# Each takes x and a gradient g, both of one shape.
CALLS = {
    "relu": lambda x, g: pn.relu(x),
    "sigmoid": lambda x, g: pn.sigmoid(x),
    "silu": lambda x, g: pn.silu(x),
    "erf": lambda x, g: pn.erf(x),
    "gelu": lambda x, g: pn.gelu(x),
    "gelu by tanh": lambda x, g: pn.gelu(x, "tanh"),
    "softmax": lambda x, g: pn.softmax(x),
    "log_softmax": lambda x, g: pn.log_softmax(x, 1),
    "logsumexp": lambda x, g: pn.logsumexp(x, -1, keepdims=True),
    "cross_entropy": lambda x, g: pn.cross_entropy(x, labels(x), reduction="none")[:, None],
    "label_residuals": lambda x, g: pn.run_op("label_residuals", x, labels(x), -100, False),
    "layer_norm": lambda x, g: pn.layer_norm(x, vector(x), vector(x)),
    "layer_norm with numbers": lambda x, g: pn.layer_norm(x, 2.0, 0.5),
    "rms_norm": lambda x, g: pn.rms_norm(x, vector(x), 1e-5),
    "var": lambda x, g: pn.var(pn.clip(x, -1e9, 1e9), axis=-1, keepdims=True, correction=1),
    "std": lambda x, g: pn.std(x, axis=1, keepdims=True),
    "relu_backward": op("relu_backward"),
    "sigmoid_backward": lambda x, g: pn.run_op("sigmoid_backward", g, pn.sigmoid(x)),
    "silu_backward": op("silu_backward"),
    "gelu_backward": op("gelu_backward", "none"),
    "gelu_backward by tanh": op("gelu_backward", "tanh"),
    "softmax_backward": lambda x, g: pn.run_op("softmax_backward", g, pn.softmax(x), -1),
    "log_softmax_backward": lambda x, g: op("log_softmax_backward", -1)(pn.log_softmax(x), g),
    "layer_norm's backward": lambda x, g: pn.run_op("norm_backward", g, x, vector(x), 0.1, True),
    "rms_norm's backward": op("norm_backward", None, 0.1, False),
}
LAYOUTS = {
    "transposed": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, -1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


def inputs(length):
    """Ordinary rows, a row with a large mean, a row of zeros, and a row for each extreme value."""
    x, g = np.random.default_rng(length).standard_normal((2, 5 + len(EXTREMES), length), np.float32)
    x[1] *= 4
    x[2] += 1000
    x[3] = 0
    x[4] = -np.inf
    x[5:, length // 3] = EXTREMES
    return x, g


def run(name, x, g):
    return CALLS[name](pn.asarray(x), pn.asarray(g)).numpy()


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (np.signbit(found) == np.signbit(expected))[found == found].all()


@pytest.fixture
def without_avx2():
    """A function that makes a call on the path for processors without AVX2."""

    def call(function, *args):
        compiled.use_avx2(False)
        try:
            return function(*args)
        finally:
            compiled.use_avx2(not is_set("PYNATIVE_NO_AVX2"))

    return call


@pytest.mark.parametrize("name", CALLS)
def test_float32_is_close_to_float64(name):
    for length in LENGTHS:
        x, g = inputs(length)
        found, exact = run(name, x, g), run(name, x.astype(np.float64), g.astype(np.float64))
        scale = np.abs(np.nan_to_num(exact, posinf=0, neginf=0)).max(-1, keepdims=True).clip(min=1)
        np.testing.assert_allclose(found / scale, exact / scale, rtol=0, atol=2e-6)


@needs_compiled
@pytest.mark.parametrize("name", CALLS)
def test_bits_depend_on_neither_the_layout_nor_other_rows_nor_avx2(name, without_avx2):
    for length in LENGTHS:
        x, g = inputs(length)
        expected = run(name, x, g)
        assert_same_bits(without_avx2(run, name, x, g), expected)
        for rows in (np.s_[:3], np.s_[1:2], np.s_[5:6], np.s_[8:]):
            assert_same_bits(run(name, x[rows], g[rows]), expected[rows])
        for layout in LAYOUTS.values():
            assert_same_bits(run(name, layout(x), g), expected)
            assert_same_bits(run(name, x, layout(g)), expected)


def test_redone_rows_keep_their_places_in_a_tensor_of_any_rank():
    x, _ = inputs(9)
    stacked = pn.asarray(x.reshape(2, 2, 4, 9))
    np.testing.assert_array_equal(pn.log_softmax(stacked, 3).reshape(16, 9), pn.log_softmax(x))
    by_pairs = pn.logsumexp(x.reshape(2, 4, 2, 9), (2, 3))
    np.testing.assert_allclose(by_pairs.reshape(8), pn.logsumexp(x.reshape(8, 18), 1), rtol=1e-6)


def test_a_kernel_takes_keywords_and_defaults():
    x, kernel = inputs(45)[0][:3], get_op_def("softmax").kernel
    assert_same_bits(kernel(x), kernel(x, -1))
    assert_same_bits(kernel(axis=1, x=x), kernel(x, -1))


def test_a_gradient_op_broadcasts():
    g, x = np.float32([1, 2, 3]), np.float32([[-1], [1]])
    assert pn.run_op("relu_backward", g, x).tolist() == [[0, 0, 0], [1, 2, 3]]
    with pytest.raises(pn.DispatchError, match="the sizes of grad and x"):
        pn.run_op("norm_backward", np.ones((1, 3)), np.ones((2, 3)), None, 0.1, True)


def test_log_softmax_backward_takes_any_y():
    y = np.float32([[60, 0], [-1, -2]])
    found = pn.run_op("log_softmax_backward", np.ones_like(y), y, -1)
    np.testing.assert_allclose(found, 1 - 2 * np.exp(y.astype(np.float64)), rtol=1e-6)


@needs_compiled
def test_gelu_is_accurate_in_its_tail():
    x = np.linspace(-12.5, -3, 2000, dtype=np.float32)
    exact = [each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()]
    np.testing.assert_allclose(pn.gelu(x), exact, rtol=6e-7)


def test_second_derivatives_pass_through_a_gradient_op():
    x = pn.asarray([-1.0, 0.5])
    second = pn.grad(lambda x: pn.grad(lambda x: pn.gelu(x).sum())(x).sum())(x)
    square = x.numpy() ** 2
    exact = (2 - square) * np.exp(-square / 2) / math.sqrt(2 * math.pi)
    np.testing.assert_allclose(second, exact, rtol=1e-5)


def test_a_tiny_sum_of_other_terms_is_not_lost():
    x = np.float32([[0, -15], [0, -30], [0, -80]])
    np.testing.assert_allclose(pn.logsumexp(x, 1), np.log1p(np.exp([-15, -30, -80])), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (2, 1), (0, 2)])
def test_sums_and_means(axis, dtype):
    x = np.random.default_rng(0).random((70, 2, 525), np.float32) / 4
    x = x.astype(numpy_dtype(dtype))
    wide = x.astype(np.float32)
    for function, reference in ((pn.sum, np.sum), (pn.mean, np.mean)):
        found = function(wide, axis=axis, keepdims=True).numpy()
        exact = reference(x.astype(np.float64), axis, keepdims=True)
        np.testing.assert_allclose(found, exact, rtol=1e-6)
        assert_same_bits(function(x, axis=axis, keepdims=True).numpy(), found.astype(x.dtype))


def test_a_sum_of_one_term_is_that_term():
    x = inputs(45)[1]
    assert_same_bits(pn.mean(x[..., None], axis=-1).numpy(), x)


@needs_compiled
def test_sums_have_the_same_bits_without_avx2(without_avx2):
    x = inputs(1100)[1]
    for axis in (0, 1, None):
        assert_same_bits(without_avx2(compiled.sum, x, axis, True), compiled.sum(x, axis, True))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
@np.errstate(all="ignore")
def test_16_bit_arithmetic_is_float32_rounded_once(name, dtype):
    function, dtype = getattr(operator, name), numpy_dtype(dtype)
    patterns = np.random.default_rng(0).integers(1 << 16, size=(2, 50, 61), dtype=np.uint16)
    anything = patterns.view(dtype)
    a, b = np.where(np.isfinite(anything) & (anything != 0), anything, np.ones((), dtype))
    pairs = [(a, b), (a, b[0]), (a[:, :1], b), (a.T, b.T), (a.T, b.T.copy()), (a, 0.3), (7, b)]
    for x1, x2 in [*pairs, anything, (a[:, ::2], b[:, ::2]), (a.reshape(-1, 5), b[0, :5])]:
        found = function(*(x if np.isscalar(x) else pn.asarray(x) for x in (x1, x2))).numpy()
        expected = function(np.float32(x1), np.float32(x2)).astype(dtype)
        assert_same_bits(found.astype(np.float32), expected.astype(np.float32))


@needs_compiled
def test_the_c_leaves_what_does_not_fit_to_the_reference():
    x = np.ones((2, 3), np.float32)
    for bad in (None, 1.0, x.astype(np.float64), x.astype(">f4"), x.view(np.int32)):
        assert compiled.relu(bad) is compiled.relu_backward(bad, x) is None
        assert compiled.softmax(bad, -1) is compiled.sum(bad, 0, False) is None
        assert compiled.half_arithmetic("+", bad, x.astype(np.float16)) is None
    for axis in (2, -3, (), (1, 1), "1", 2**70):
        assert compiled.softmax(x, axis) is compiled.sum(x, axis, False) is None
    assert compiled.softmax_backward(x[:1], x, -1) is None
    assert compiled.norm(x, x[0, :2], None, 0.1, False) is None
    assert compiled.norm(x, None, x, 0.1, False) is None
    for bad in ([0], [0.0, 0.0], [3, -1]):
        assert compiled.cross_entropy(x, np.array(bad)) is None


@needs_compiled
def test_a_build_of_other_sources_is_stale():
    assert not extensions._is_stale(compiled)
    for other in ({"checksum": compiled.checksum + 1}, {}):
        assert extensions._is_stale(SimpleNamespace(__file__=compiled.__file__, **other))
