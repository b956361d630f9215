"""What the built-in kernels promise."""

import math

import numpy as np
import pytest
from helpers import HALVES, INTEGERS, check, f16, f32, f64, i32, numpy_dtype, tensor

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


@pytest.mark.parametrize(("dtype", "ulp"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_casts_round_to_nearest_even(dtype, ulp):
    numpy_dtype(dtype)
    values = [1 + ulp / 2, 1 + 3 * ulp / 2, 1 + ulp / 2 + 2**-40]
    rounded = [1, 1 + 2 * ulp, 1 + ulp]
    check(pn.astype(f64(values), dtype), dtype, rounded)
    check(pn.asarray(values, dtype=dtype), dtype, rounded)
    check(pn.full(1, values[2], dtype=dtype), dtype, rounded[2:])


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


@pytest.mark.parametrize("target", INTEGERS)
@pytest.mark.parametrize("source", [*HALVES, "float32", "float64"])
def test_float_to_int_truncates_and_saturates(source, target):
    low, high = np.iinfo(target).min, np.iinfo(target).max
    with np.errstate(over="ignore"):
        x = tensor(
            [1.75, -1.75, np.nan, np.inf, -np.inf, high + 1.0, low - 1.0, high * 0.5], source
        )
    floats = x.numpy().astype(np.float64).tolist()
    expected = [0 if math.isnan(v) else int(min(max(v, low), high)) for v in floats]
    assert pn.astype(x, target).tolist() == expected
    assert pn.asarray(x, dtype=target).tolist() == expected
    assert pn.Tensor(x.numpy(), dtype=target).tolist() == expected


@pytest.mark.parametrize("state", ["raise", "warn"])
def test_inf_and_nan_come_quietly(state):
    with np.errstate(all=state):
        check(f32([1, 0]) / 0, "float32", [np.inf, np.nan])
        check(pn.log(f32([0, -1])), "float32", [-np.inf, np.nan])
        check(pn.exp(f16([100, -100])), "float16", [np.inf, 0])
        check(pn.astype(f64([1e300]), pn.float16), "float16", [np.inf])
        check(pn.asarray([1e300]), "float32", [np.inf])
        check(pn.Tensor([1e300]), "float32", [np.inf])
        check(f32([1]) * 1e300, "float32", [np.inf])
        check(f16([1]) < 1e10, "bool", [True])
        check(pn.mean(f32([])), "float32", np.nan)
        check(pn.var(f32([1]), correction=1), "float32", np.nan)
        check(pn.max(f32([1, np.nan])), "float32", np.nan)
        check(i32([1]) // 0, "int32", [0])
        with pn.autocast(pn.float16):
            check(f32([1e10]) @ pn.Parameter([1e10]), "float16", np.inf)
        assert set(np.geterr().values()) == {state}


def test_a_0d_result_is_a_tensor_like_any_other():
    for x in [
        pn.sum(f32([1, 1])),
        f32(1) + f32(1),
        f32([1, 2])[1],
        pn.take(f32([1, 2]), i32([1]))[0],
    ]:
        assert isinstance(x.numpy(), np.ndarray)
        x += 1
        check(x, "float32", 3)


@pytest.mark.parametrize(
    "call",
    [
        pn.positive,
        pn.clip,
        lambda x: pn.astype(x, pn.float32),
        lambda x: pn.sum(x, axis=()),
        lambda x: pn.concat([x]),
        lambda x: pn.reshape(x, (2,), copy=True),
        lambda x: pn.asarray(x, copy=True),
    ],
)
def test_a_result_that_is_no_view_has_its_own_memory(call):
    x = f32([1, 2])
    assert not np.shares_memory(call(x).numpy(), x.numpy())
