"""Infinities, NaNs and signed zeros, which a plain formula turns into a wrong result."""

import math
from math import inf, nan

import numpy as np
import pytest
from helpers import HALVES, check, f16, f32, f64, i32, i64, refused, tensor

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")
attention = pn.scaled_dot_product_attention
FLOATS = [*HALVES, "float32", "float64"]


def check_signed(result, dtype, values):
    """As ``check``, but a zero's sign counts."""
    check(result, dtype, values)
    found, expected = result.numpy().astype("f8"), np.array(values, "f8")
    assert np.signbit(found[found == 0]).tolist() == np.signbit(expected[expected == 0]).tolist()


@pytest.mark.parametrize("bad", [nan, inf, -inf])
@pytest.mark.parametrize("which", ["key", "value"])
@pytest.mark.parametrize(
    "hiding",
    [
        {"is_causal": True},
        {"attn_mask": [[True, False], [True, True]]},
        {"attn_mask": [[0, -inf], [0, 0]]},
    ],
)
def test_what_is_hidden_from_a_query_does_not_reach_it(hiding, which, bad):
    q = f32([[1], [1]])
    k, v = f32([[1], [bad if which == "key" else 1]]), f32([[3], [bad if which == "value" else 5]])
    seen = bad if which == "value" else 3 if bad == -inf else nan
    check(attention(q, k, v, **hiding), "float32", [[3], [seen]])


def test_a_key_that_no_query_sees_leaves_the_gradients_finite():
    q, k, v = f32([[1]]), f32([[1], [nan]]), f32([[3], [inf]])
    gradients = pn.grad(lambda *xs: attention(*xs, is_causal=True).sum(), (0, 1, 2))(q, k, v)
    assert [each.tolist() for each in gradients] == [[[0]], [[0], [0]], [[1], [0]]]


def test_a_share_of_0_cancels_an_infinite_cost():
    x = f32([[0, 0, -inf]])
    check(pn.cross_entropy(x, f32([[0.5, 0.5, 0]])), "float32", math.log(2), rtol=1e-6)
    smoothed = pn.cross_entropy(x, [0], f32([1, 1, 0]), label_smoothing=0.3)
    check(smoothed, "float32", 0.9 * math.log(2), rtol=1e-6)
    check(pn.nll_loss(x, [2], f32([1, 1, 0]), reduction="sum"), "float32", 0)
    check(pn.binary_cross_entropy_with_logits(f32([inf, -inf]), f32([1, 0])), "float32", 0)


def test_an_infinite_gradient_stays_in_its_window():
    (gradient,) = pn.vjp(lambda x: pn.adaptive_avg_pool2d(x, 2), pn.ones((1, 2, 4)))[1](
        f32([[[inf, 2], [2, 2]]])
    )
    check(gradient, "float32", [[[inf, inf, 1, 1], [1, 1, 1, 1]]])


@pytest.mark.parametrize("dtype", ["float64", "float32", *HALVES])
def test_a_gate_closes_at_minus_infinity(dtype):
    x = tensor([-inf, inf, nan], dtype)
    for result in (pn.silu(x), pn.gelu(x), pn.gelu(x, "tanh"), pn.leaky_relu(x, 0), pn.relu(x)):
        check(result, dtype, [0, inf, nan])


def test_isclose_and_allclose():
    x1, x2 = f32([1, inf, inf, nan, 3e38, 0]), f32([1 + 1e-6, inf, -inf, nan, inf, 1e-7])
    check(pn.isclose(x1, x2), "bool", [True, True, False, False, False, False])
    check(pn.isclose(x1, x2, atol=1, equal_nan=True), "bool", [1, 1, 0, 1, 0, 1])
    check(pn.isclose(i64([2**60, -(2**63)]), i64([2**60 + 1, 2**63 - 1]), 0, 0.5), "bool", [0, 0])
    check(pn.isclose(f16([0, 0.1]), f16([6e-8, 0.1])), "bool", [False, True])
    assert pn.allclose(x1[:2], x2[:2]) and not pn.allclose(x1, x2)
    with refused(ValueError, "rtol"):
        pn.allclose(x1, x2, rtol=-1)


def test_nan_to_num_uses_the_dtypes_own_limits():
    check(pn.nan_to_num(f16([nan, inf, -inf, 1])), "float16", [0, 65504, -65504, 1])
    check(pn.nan_to_num(f32([nan, inf, -inf]), 1, 2, 3), "float32", [1, 2, 3])
    check(pn.nan_to_num(f32(nan)), "float32", 0)
    with refused(OverflowError, "posinf", "float16"):
        pn.nan_to_num(f16([1]), posinf=1e6)
    check(pn.grad(lambda x: pn.nan_to_num(x).sum())(f32([nan, 1])), "float32", [0, 1])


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


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_sorts_last_and_wins_every_choice(dtype):
    x = tensor([2, nan, -1, inf, nan, 0], dtype)
    check(pn.sort(x), dtype, [-1, 0, 2, inf, nan, nan])
    check(pn.sort(x, descending=True), dtype, [nan, nan, inf, 2, 0, -1])
    check(pn.argsort(x), "int64", [2, 5, 0, 3, 1, 4])
    check(pn.argsort(x, descending=True), "int64", [1, 4, 3, 0, 5, 2])
    check(pn.searchsorted(pn.sort(x), x), "int64", [2, 4, 0, 3, 4, 1])
    check(pn.unique_values(x), dtype, [-1, 0, 2, inf, nan, nan])
    check(pn.isin(x, x), "bool", [True, False, True, True, False, True])
    for position in (pn.argmin, pn.argmax):
        check(position(x), "int64", 1)
    for extreme in (pn.min, pn.max):
        check(extreme(x), dtype, nan)
    check(pn.clip(x, 0, 1), dtype, [1, nan, 0, 1, nan, 0])
    check(pn.clip(tensor(np.ones(6), dtype), x, inf), dtype, [2, nan, 1, inf, nan, 1])


@pytest.mark.parametrize("dtype", FLOATS)
def test_floor_divide_with_infinities(dtype):
    x1 = tensor([inf, inf, -inf, 1, -1, 1, inf, 7], dtype)
    x2 = tensor([2, -2, 2, inf, inf, -inf, inf, -2], dtype)
    expected = [inf, -inf, -inf, 0.0, -0.0, -0.0, nan, -4]
    check_signed(x1 // x2, dtype, expected)
    x1 //= x2
    check_signed(x1, dtype, expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_power_of_one_half_is_no_square_root(dtype):
    x = tensor([-inf, -0.0, 4, -4], dtype)
    for half in (0.5, tensor(0.5, dtype), tensor([0.5], dtype), tensor([0.5] * 4, dtype)):
        check_signed(x**half, dtype, [inf, 0.0, 2, nan])
    x **= 0.5
    check_signed(x, dtype, [inf, 0.0, 2, nan])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_expm1_at_the_edges(dtype):
    x = tensor([complex(inf, 0), complex(-inf, 1), complex(nan, 0), 1000, 1e-20], dtype)
    result = pn.expm1(x)
    real = "float32" if dtype == "complex64" else "float64"
    check(pn.real(result), real, [inf, -1, nan, inf, 1e-20], rtol=1e-6)
    check(pn.imag(result), real, [0] * 5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pn.linalg.inv(f64([[1, 2], [2, 4]])), "singular"),
        (lambda: pn.linalg.solve(f64([[0]]), f64([1])), "singular"),
        (lambda: pn.linalg.cholesky(f64([[-1]])), "positive definite"),
        (lambda: pn.linalg.svd(f64([[inf, 1], [1, 1]])), "inf"),
        (lambda: pn.linalg.eigh(f64([[nan, 1], [1, 1]])), "NaN"),
        (lambda: pn.linalg.eigvalsh(f64([[nan, 1], [1, 1]])), "NaN"),
    ],
)
def test_a_matrix_that_does_not_allow_it_is_refused(call, words):
    with refused(np.linalg.LinAlgError, words):
        call()
