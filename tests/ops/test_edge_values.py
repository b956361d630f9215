"""Inputs at which a plain formula goes wrong: infinities, extreme sizes, long sums, overlap."""

import math

import numpy as np
import pytest
from helpers import HALVES, check, f16, f32, f64, i8, i64, numpy_dtype, peak_of, refused, tensor

import pynative as pn

INF, NAN = math.inf, math.nan
attention = pn.scaled_dot_product_attention
pytestmark = pytest.mark.usefixtures("twice")


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("which", ["key", "value"])
@pytest.mark.parametrize(
    "hiding",
    [
        {"is_causal": True},
        {"attn_mask": [[True, False], [True, True]]},
        {"attn_mask": [[0, -INF], [0, 0]]},
    ],
)
def test_what_is_hidden_from_a_query_does_not_reach_it(hiding, which, bad):
    q = f32([[1], [1]])
    k, v = f32([[1], [bad if which == "key" else 1]]), f32([[3], [bad if which == "value" else 5]])
    seen = bad if which == "value" else 3 if bad == -INF else NAN
    check(attention(q, k, v, **hiding), "float32", [[3], [seen]])


def test_a_key_that_no_query_sees_leaves_the_gradients_finite():
    q, k, v = f32([[1]]), f32([[1], [NAN]]), f32([[3], [INF]])
    gradients = pn.grad(lambda *xs: attention(*xs, is_causal=True).sum(), (0, 1, 2))(q, k, v)
    assert [each.tolist() for each in gradients] == [[[0]], [[0], [0]], [[1], [0]]]


def test_attention_to_huge_values_does_not_overflow():
    check(attention(f32([[0]]), f32([[0]] * 4), f32([[3e38]] * 4)), "float32", [[3e38]], rtol=1e-6)


@pytest.mark.parametrize(("length", "count"), [(300, 300), (300, 130), (130, 300)])
def test_attention_in_bands(length, count):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, 3, n, 4)) for n in (length, count, count))
    mask = (rng.random((2, 1, length, count)) > 0.3) | (np.arange(count) == 0)
    powers = np.exp(q @ k.mT / 2) * (mask & np.tri(length, count, dtype=bool))
    expected = powers / powers.sum(-1, keepdims=True) @ v
    check(attention(q, k, v, mask, is_causal=True), "float64", expected, atol=1e-12)


def test_long_running_sums_keep_their_digits():
    tenths = pn.full(10**6, 0.1)
    check(pn.cumulative_sum(tenths)[-1], "float32", 100_000)
    first = np.zeros(10**6, np.int64)
    check(pn.scatter_add(f32([0]), 0, first, tenths), "float32", [100_000])
    check(pn.grad(lambda x: pn.sum(x[first] * tenths))(f32([1])), "float32", [100_000])
    table = pn.grad(lambda w: pn.sum(pn.embedding(first, w) * 0.1))(pn.ones((10**5, 1)))
    check(table[0], "float32", [100_000])
    check(pn.sum(tenths.reshape(2, -1), axis=1), "float32", [50_000] * 2, rtol=1e-6)


def test_a_share_of_0_cancels_an_infinite_cost():
    x = f32([[0, 0, -INF]])
    check(pn.cross_entropy(x, f32([[0.5, 0.5, 0]])), "float32", math.log(2), rtol=1e-6)
    smoothed = pn.cross_entropy(x, [0], f32([1, 1, 0]), label_smoothing=0.3)
    check(smoothed, "float32", 0.9 * math.log(2), rtol=1e-6)
    check(pn.nll_loss(x, [2], f32([1, 1, 0]), reduction="sum"), "float32", 0)
    check(pn.binary_cross_entropy_with_logits(f32([INF, -INF]), f32([1, 0])), "float32", 0)


def test_a_confident_prediction_keeps_its_small_loss():
    x, small = f32([0, -18]), math.exp(-18)
    check(pn.log_softmax(x)[0], "float32", -small, rtol=1e-6)
    check(pn.logsumexp(x), "float32", small, rtol=1e-6)
    check(pn.cross_entropy(x[None], [0]), "float32", small, rtol=1e-6)
    check(pn.cross_entropy(x, 0), "float32", small, rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        ("float32", 1e20),
        ("float32", 3e38),
        ("float32", 1e-24),
        ("float64", 1e300),
        ("float64", 1e-300),
    ],
)
def test_squares_may_leave_the_range(dtype, size):
    x = tensor([[size, -size], [1, -1]], dtype)
    signs = [[1, -1], [1, -1]]
    check(pn.std(x, axis=1), dtype, [size, 1], rtol=1e-6)
    check(pn.std(x.T, axis=0), dtype, [size, 1], rtol=1e-6)
    check(pn.layer_norm(x, eps=0), dtype, signs, rtol=1e-6)
    check(pn.rms_norm(x, eps=0), dtype, signs, rtol=1e-6)
    check(pn.group_norm(x, 1, eps=0), dtype, signs, rtol=1e-6)
    check(pn.normalize(x, eps=0), dtype, np.divide(signs, math.sqrt(2)), rtol=1e-6)


def test_a_norms_gradient_at_a_huge_input():
    x, across = f32([1e20, -1e20, 0]), f32([0, 0, 1])
    size = 1e20 * math.sqrt(2 / 3)
    for norm, expected in [(pn.layer_norm, [-1 / 3, -1 / 3, 2 / 3]), (pn.rms_norm, [0, 0, 1])]:
        (gradient,) = pn.vjp(norm, x)[1](across)
        check(gradient, "float32", np.divide(expected, size), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_elements_have_no_spread(dtype):
    x = pn.full((2, 768), 10000.1, dtype=dtype)
    check(pn.layer_norm(x), dtype, np.zeros((2, 768)))
    check(pn.group_norm(x, 1), dtype, np.zeros((2, 768)))
    check(pn.var(x, axis=1), dtype, [0, 0])
    check(pn.std(x), dtype, 0)
    check(pn.grad(pn.var)(x), dtype, np.zeros((2, 768)))


def test_a_mean_may_fit_where_its_sum_does_not():
    check(pn.mean(f32([[3e38, 3e38], [1, INF]]), axis=1), "float32", [3e38, INF], rtol=1e-6)
    check(pn.mse_loss(f32([2e19, 0, 0, 0]), 0), "float32", 1e38, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 2.0**127), ("float64", 2.0**1023)])
def test_a_pooled_mean_may_fit_where_its_sum_does_not(dtype, size):
    x = tensor([[[size, size, 1, 2, size, size], [size, size, 3, 6, -INF, 0]]], dtype)
    check(pn.avg_pool2d(x, 2), dtype, [[[size, 3, -INF]]])
    check(pn.adaptive_avg_pool2d(x, (1, 3)), dtype, [[[size, 3, -INF]]])


def test_batch_norm_may_fit_where_a_step_does_not():
    big, zero, one = 2.0**127, f32([0]), f32([1])
    centred = pn.batch_norm(f32([[big], [INF]]), f32([-big]), f32([16]), eps=0)
    check(centred, "float32", [[big / 2], [INF]])
    shifted = pn.batch_norm(f32([[big]]), zero, one, f32([2]), f32([-big]), eps=0)
    check(shifted, "float32", [[big]])
    scaled = pn.batch_norm(f32([[0], [0.25]]), zero, f32([0.25]), f32([big]), eps=0)
    check(scaled, "float32", [[0], [big / 2]])


def test_softplus_with_no_threshold_may_fit_where_beta_times_x_does_not():
    big = 2.0**127
    check(pn.softplus(f32([big, -big]), beta=2, threshold=INF), "float32", [big, 0])
    check(pn.softplus(f32([big, -big]), beta=-2, threshold=INF), "float32", [0, -big])


def test_an_infinite_gradient_stays_in_its_window():
    (gradient,) = pn.vjp(lambda x: pn.adaptive_avg_pool2d(x, 2), pn.ones((1, 2, 4)))[1](
        f32([[[INF, 2], [2, 2]]])
    )
    check(gradient, "float32", [[[INF, INF, 1, 1], [1, 1, 1, 1]]])


def test_care_for_rare_inputs_takes_little_memory():
    x = pn.zeros((1000, 1000))
    far, huge = x + 10000.1, x + pn.linspace(-1e30, 1e30, 1000)
    assert max(peak_of(lambda: pn.std(x)), peak_of(lambda: pn.std(far, axis=1))) < 4e6
    assert max(peak_of(lambda: pn.layer_norm(far)), peak_of(lambda: pn.layer_norm(huge))) < 16e6


@pytest.mark.parametrize("dtype", ["float64", "float32", *HALVES])
def test_a_gate_closes_at_minus_infinity(dtype):
    x = tensor([-INF, INF, NAN], dtype)
    for result in (pn.silu(x), pn.gelu(x), pn.gelu(x, "tanh"), pn.leaky_relu(x, 0), pn.relu(x)):
        check(result, dtype, [0, INF, NAN])


def test_tails():
    check(pn.gelu(f32([-5]), "tanh"), "float32", [-2.2917962e-7], rtol=1e-5)
    check(pn.silu(f64([-712])), "float64", [-712 * math.exp(-356) * math.exp(-356)], rtol=1e-13)
    slope = math.erfc(5.5 / 2**0.5) / 2 - 5.5 * math.exp(-(5.5**2) / 2) / (2 * math.pi) ** 0.5
    check(pn.grad(pn.gelu)(f32(-5.5)), "float32", slope, rtol=1e-5)
    assert np.signbit(pn.erf(f32([-0.0, 0.0])).numpy()).tolist() == [True, False]


def test_a_fill_value_has_no_say_in_the_dtype():
    big = 2**24 + 1
    check(pn.pad(i64([big]), (1, 0), value=0.0), "int64", [0, big])
    check(pn.masked_fill(i64([1, big]), [True, False], 2.0), "int64", [2, big])
    check(pn.scatter(i64([1, big]), 0, [0], f32([2])), "int64", [2, big])
    check(pn.pad(f16([1]), (1, 0), value=f32(0.5)), "float16", [0.5, 1])
    check(pn.pad(f64([1]), (1, 0), value=0.1), "float64", [0.1, 1])
    check(pn.pad([True], (1, 0), value=0), "bool", [False, True])


@pytest.mark.parametrize("value", [0.5, -INF, NAN, 128.0, i64(128)], ids=str)
def test_ints_refuse_a_fill_value_that_they_cannot_hold(value):
    with refused(ValueError, "masked_fill", "int8 cannot hold"):
        pn.masked_fill(i8([1]), [True], value)
    with refused(ValueError, "pad", "int8 cannot hold"):
        pn.pad(i8([1]), (1, 0), value=value)


def test_no_differences_joins_nothing_on():
    check(pn.diff([1, 2], n=0, prepend=[0]), "int64", [1, 2])
    gradients = pn.grad(lambda x, y: pn.diff(x, n=0, append=y).sum(), (0, 1))(f32([1]), f32([2]))
    assert [each.tolist() for each in gradients] == [[1], [0]]


def test_a_linspace_of_ints_is_exact():
    top = 2**53 + 1
    check(pn.linspace(0, top, 3, dtype=pn.int64), "int64", [0, top // 2, top])
    assert pn.linspace(0, 2**64 - 1, 2, dtype=pn.uint64).tolist() == [0, 2**64 - 1]
    check(pn.linspace(-5, 0, 3, dtype=pn.int8), "int8", [-5, -2, 0])
    check(pn.linspace(0, 256, 2, dtype=pn.uint8, endpoint=False), "uint8", [0, 128])
    for endpoint in (True, False):
        with refused(ValueError, "stop is inf", "int32"):
            pn.linspace(0, INF, 3, dtype=pn.int32, endpoint=endpoint)
    with refused(OverflowError, "the last value"):
        pn.linspace(0, 1000, 2, dtype=pn.uint8, endpoint=False)


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize(("low", "high"), [(0.7, 0.8), (-0.8, -0.7), (0, 1), (-1e-7, 1e-7)])
def test_uniform_stays_in_its_range(low, high, dtype):
    numpy_dtype(dtype)
    x = pn.random.default_rng(0).uniform(low, high, 10_000, dtype=dtype).numpy().astype(float)
    assert low <= x.min() < x.max() < high


def test_a_range_that_a_dtype_lacks_is_refused():
    rng = pn.random.default_rng(0)
    with refused(OverflowError, "low is -100000.0", "float16"):
        rng.uniform(-1e5, 0, dtype=pn.float16)
    with refused(OverflowError, "loc"):
        rng.normal(1e5, dtype=pn.float16)
    with refused(ValueError, "float16 has no value"):
        rng.uniform(1.0001, 1.0002, dtype=pn.float16)


def test_a_write_reads_its_value_first():
    a = pn.arange(1, 7)
    a[::2] = a[:3]
    check(a, "int64", [1, 2, 2, 4, 3, 6])
    a = pn.arange(1, 7)
    pn.assign(a[::2], a[:3])
    check(a, "int64", [1, 2, 2, 4, 3, 6])
    a = pn.arange(1, 7)
    a[a > 3] = a[2:5]
    check(a, "int64", [1, 2, 3, 3, 4, 5])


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


def test_convolutions_in_parts_give_the_same(monkeypatch):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 4, 15, 13)), rng.standard_normal((6, 2, 3, 4))

    def everything():
        out, pullback = pn.vjp(lambda x, w: pn.conv2d(x, w, None, (2, 1), 1, (1, 2), 2), x, w)
        return [out, *pullback(out)]

    whole = everything()
    for scratch in (1, 4000):
        with monkeypatch.context() as patch:
            patch.setattr("ops.library.convolution._SCRATCH", scratch)
            for ours, theirs in zip(everything(), whole, strict=True):
                check(ours, "float64", theirs.numpy(), atol=1e-11)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool", "float16"])
@pytest.mark.parametrize("largest", [True, False])
def test_sort_and_top_k_keep_the_order_of_ties(largest, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (7, 200)).astype(dtype)
    if "float" in dtype:
        x[:, ::9], x[1, 5:8], x[2, 3], x[3, ::4] = -0.0, [NAN, -NAN, NAN], INF, -INF
    keys = np.where(np.isnan(x), 1e99, np.nan_to_num(x.astype(float), posinf=1e98, neginf=-1e98))
    order = np.argsort(-keys if largest else keys, 1, kind="stable")
    ordered = np.take_along_axis(x, order, 1)
    assert pn.sort(x, descending=largest).numpy().tobytes() == ordered.tobytes()
    assert pn.sort(x.T, axis=0, descending=largest).numpy().T.tobytes() == ordered.tobytes()
    for k in (0, 1, 3, 17, 50, 200):
        values, indices = pn.top_k(x, k, largest=largest)
        check(indices, "int64", order[:, :k])
        assert values.numpy().tobytes() == ordered[:, :k].tobytes()


@pytest.mark.parametrize("length", [1, 5, 40])
def test_the_extremes_of_many_short_rows(length):
    x = np.random.default_rng(0).standard_normal((2, 600, length)).astype("f4")
    x[0, 3, -1] = NAN
    check(pn.max(x, axis=-1), "float32", x.max(-1))
    check(pn.min(x, axis=2, keepdims=True), "float32", x.min(2, keepdims=True))


def test_isclose_and_allclose():
    x1, x2 = f32([1, INF, INF, NAN, 3e38, 0]), f32([1 + 1e-6, INF, -INF, NAN, INF, 1e-7])
    check(pn.isclose(x1, x2), "bool", [True, True, False, False, False, False])
    check(pn.isclose(x1, x2, atol=1, equal_nan=True), "bool", [1, 1, 0, 1, 0, 1])
    check(pn.isclose(i64([2**60, -(2**63)]), i64([2**60 + 1, 2**63 - 1]), 0, 0.5), "bool", [0, 0])
    check(pn.isclose(f16([0, 0.1]), f16([6e-8, 0.1])), "bool", [False, True])
    assert pn.allclose(x1[:2], x2[:2]) and not pn.allclose(x1, x2)
    with refused(ValueError, "rtol"):
        pn.allclose(x1, x2, rtol=-1)


def test_nan_to_num_uses_the_dtypes_own_limits():
    check(pn.nan_to_num(f16([NAN, INF, -INF, 1])), "float16", [0, 65504, -65504, 1])
    check(pn.nan_to_num(f32([NAN, INF, -INF]), 1, 2, 3), "float32", [1, 2, 3])
    check(pn.nan_to_num(f32(NAN)), "float32", 0)
    with refused(OverflowError, "posinf", "float16"):
        pn.nan_to_num(f16([1]), posinf=1e6)
    check(pn.grad(lambda x: pn.nan_to_num(x).sum())(f32([NAN, 1])), "float32", [0, 1])


def test_a_split_by_sizes():
    x = pn.arange(5)
    assert [each.tolist() for each in pn.split(x, [2, 0, 3])] == [[0, 1], [], [2, 3, 4]]
    (whole,) = pn.split(x, [5])
    whole[0] = 7
    assert x[0] == 7
    with refused(ValueError, "split", "5 and 4"):
        pn.split(x, [2, 2])


def test_in_a_scatter_the_last_write_wins():
    check(pn.scatter(f32([0, 0]), 0, [1, 1], f32([3, 4])), "float32", [0, 4])
    gradient = pn.grad(lambda src: pn.scatter(f32([0, 0]), 0, [1, 1], src).sum())(f32([3, 4]))
    check(gradient, "float32", [0, 1])
