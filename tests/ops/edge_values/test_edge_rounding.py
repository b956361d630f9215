"""Results are rounded once, and long sums and small values keep their digits."""

import math
from math import inf, nan

import numpy as np
import pytest
from helpers import HALVES, bf16, check, f16, f32, f64, numpy_dtype, ones, tensor

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")

# Our call, and NumPy's for float32.
ROUNDED_ONCE = {
    "add": (lambda x, y: x + y,) * 2,
    "divide": (lambda x, y: x / y,) * 2,
    "pow": (lambda x, y: x**y,) * 2,
    "floor_divide": (lambda x, y: x * 512 // y,) * 2,
    "scalar": (lambda x, y: x * 0.1,) * 2,
    "reflected": (lambda x, y: 0.3 - x,) * 2,
    "matmul": (lambda x, y: x @ y.T,) * 2,
    "linear": (lambda x, y: pn.linear(x, y, y[:, 0]), lambda x, y: x @ y.T + y[:, 0]),
    "exp": (lambda x, y: pn.exp(x), lambda x, y: np.exp(x)),
    "tanh": (lambda x, y: pn.tanh(x), lambda x, y: np.tanh(x)),
    "mean": (lambda x, y: pn.mean(x, axis=0), lambda x, y: x.mean(axis=0)),
    "var": (lambda x, y: pn.var(x, axis=1), lambda x, y: x.var(axis=1)),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ROUNDED_ONCE)
def test_16_bit_floats_are_computed_in_float32_and_rounded_once(name, dtype):
    ours, numpys = ROUNDED_ONCE[name]
    x, y = np.random.default_rng(0).uniform(0.5, 3, (2, 8, 32)).astype(numpy_dtype(dtype))
    expected = numpys(x.astype(np.float32), y.astype(np.float32)).astype(x.dtype)
    check(ours(pn.asarray(x), pn.asarray(y)), dtype, expected)


def test_an_in_place_scalar_is_not_narrowed_early():
    x = f16([0.01])
    x *= 65536
    check(x, "float16", [655.5])


def test_a_scalar_is_not_narrowed_early():
    check(f16([0.01]) * 65536, "float16", [655.5])


@pytest.mark.parametrize(("dtype", "ulp"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_casts_round_to_nearest_even(dtype, ulp):
    numpy_dtype(dtype)
    values = [1 + ulp / 2, 1 + 3 * ulp / 2, 1 + ulp / 2 + 2**-40]
    rounded = [1, 1 + 2 * ulp, 1 + ulp]
    check(pn.astype(f64(values), dtype), dtype, rounded)
    check(pn.asarray(values, dtype=dtype), dtype, rounded)
    check(pn.full(1, values[2], dtype=dtype), dtype, rounded[2:])


def test_a_cast_rounds_once():
    pytest.importorskip("ml_dtypes")
    check(pn.astype(f64([1 + 2**-8 + 2**-30]), pn.bfloat16), "bfloat16", [1.0078125])


@pytest.mark.parametrize(
    ("shape", "axis"), [((200_000, 2), 0), ((2, 200_000), 1), ((500, 2, 400, 2), (0, 2))]
)
@pytest.mark.parametrize("order", "CF")
def test_long_reductions_are_accurate_along_any_axis(shape, axis, order):
    data = np.full(shape, 0.1, np.float32, order=order)
    count = 200_000
    like = np.ones(data.sum(axis=axis).shape)
    check(pn.sum(data, axis=axis), "float32", like * 0.1 * count, rtol=2e-6)
    check(pn.mean(data, axis=axis), "float32", like * 0.1, rtol=2e-6)
    check(pn.var(data, axis=axis), "float32", like * 0, atol=1e-12)


def test_a_long_softmax_is_accurate_along_a_strided_axis():
    data = np.full((100_000, 2), -2.3, np.float32)
    data[0] = 0
    total = pn.softmax(data, axis=0).numpy().sum(axis=0, dtype=np.float64)
    np.testing.assert_allclose(total, 1, rtol=3e-6)


def test_long_running_sums_keep_their_digits():
    tenths = pn.full(10**6, 0.1)
    check(pn.cumulative_sum(tenths)[-1], "float32", 100_000)
    first = np.zeros(10**6, np.int64)
    check(pn.scatter_add(f32([0]), 0, first, tenths), "float32", [100_000])
    check(pn.grad(lambda x: pn.sum(x[first] * tenths))(f32([1])), "float32", [100_000])
    table = pn.grad(lambda w: pn.sum(pn.embedding(first, w) * 0.1))(pn.ones((10**5, 1)))
    check(table[0], "float32", [100_000])
    check(pn.sum(tenths.reshape(2, -1), axis=1), "float32", [50_000] * 2, rtol=1e-6)


@pytest.mark.parametrize("dtype", HALVES)
def test_running_sums_and_products_do_not_stall(dtype):
    x = tensor(np.ones(4096), dtype)
    check(pn.cumulative_sum(x)[-1], dtype, 4096)
    check(pn.vecdot(x, x), dtype, 4096)
    check(pn.linalg.vector_norm(x * 256), dtype, 64 * 256)
    check(pn.prod(tensor([1024, 1024, 1 / 1024], dtype)), dtype, 1024)


def test_a_bfloat16_sum_does_not_stall():
    check(pn.sum(ones(1000, "bfloat16")), "bfloat16", 1000)


def test_a_strided_float16_sum_does_not_stall():
    check(pn.sum(ones((4096, 2), "float16"), axis=0), "float16", [4096, 4096])


def test_a_softmax_does_not_stall():
    check(pn.softmax(bf16([0] * 512)), "bfloat16", [1 / 512] * 512)


def test_a_product_keeps_its_dtype():
    check(bf16([[1, 2]]) @ bf16([[3], [4]]), "bfloat16", [[11]])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_elements_have_no_spread(dtype):
    x = pn.full((2, 768), 10000.1, dtype=dtype)
    check(pn.layer_norm(x), dtype, np.zeros((2, 768)))
    check(pn.group_norm(x, 1), dtype, np.zeros((2, 768)))
    check(pn.var(x, axis=1), dtype, [0, 0])
    check(pn.std(x), dtype, 0)
    check(pn.grad(pn.var)(x), dtype, np.zeros((2, 768)))


def test_a_confident_prediction_keeps_its_small_loss():
    x, small = f32([0, -18]), math.exp(-18)
    check(pn.log_softmax(x)[0], "float32", -small, rtol=1e-6)
    check(pn.logsumexp(x), "float32", small, rtol=1e-6)
    check(pn.cross_entropy(x[None], [0]), "float32", small, rtol=1e-6)
    check(pn.cross_entropy(x, 0), "float32", small, rtol=1e-6)


def test_tails():
    check(pn.gelu(f32([-5]), "tanh"), "float32", [-2.2917962e-7], rtol=1e-5)
    check(pn.silu(f64([-712])), "float64", [-712 * math.exp(-356) * math.exp(-356)], rtol=1e-13)
    slope = math.erfc(5.5 / 2**0.5) / 2 - 5.5 * math.exp(-(5.5**2) / 2) / (2 * math.pi) ** 0.5
    check(pn.grad(pn.gelu)(f32(-5.5)), "float32", slope, rtol=1e-5)
    assert np.signbit(pn.erf(f32([-0.0, 0.0])).numpy()).tolist() == [True, False]


@pytest.mark.parametrize(("dtype", "rtol"), [("complex64", 1e-6), ("complex128", 1e-14)])
def test_complex_log1p_keeps_small_numbers(dtype, rtol):
    z = np.array([1e-20, -1e-18 + 1e-20j, 1e-6 - 1e-6j])
    check(pn.log1p(tensor(z, dtype)), dtype, z - z**2 / 2 + z**3 / 3, rtol=rtol)
    far = np.array([-1, 1e30j, -2, 0.25 - 0.25j, inf])
    with np.errstate(all="ignore"):
        expected = np.log(1 + far)
    check(pn.log1p(tensor(far, dtype)), dtype, expected, rtol=rtol)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 5e-7), ("float64", 1e-14)])
def test_erf(dtype, rtol):
    x = np.array([*np.linspace(-6, 6, 193), 1e-30, 1e30, inf, -inf, nan], dtype)
    check(pn.erf(x), dtype, [math.erf(each) for each in x], rtol=rtol)


@pytest.mark.parametrize(("dtype", "digits"), [("float16", 10), ("bfloat16", 7)])
def test_nextafter_steps_in_its_own_dtype(dtype, digits):
    result = pn.nextafter(tensor([1, 1, 1], dtype), tensor([2, 0, 1], dtype))
    check(result, dtype, [1 + 2**-digits, 1 - 2 ** -(digits + 1), 1])
