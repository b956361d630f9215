"""Empty and 0-d tensors, ties, repeated indices, and inputs that overlap an output."""

from math import inf, nan

import numpy as np
import pytest
from helpers import check, f32, i32, ones, refused

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")


def test_0d_does_not_decay():
    check(pn.exp(f32(0)), "float32", 1)
    check(f32([1, 2]) @ f32([3, 4]), "float32", 11)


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


def test_an_empty_spectrum_is_padded_with_zeros():
    empty = f32([[], []])
    for length in range(1, 9):
        for transform in (pn.fft.irfft, pn.fft.hfft):
            pn.fft.irfft(f32([[7] * 5] * 2), n=length)  # Leaves numbers in the freed memory.
            check(transform(empty, n=length), "float32", np.zeros((2, length)))
        check(pn.fft.irfftn(empty, s=(2, length)), "float32", np.zeros((2, length)))


def test_an_empty_axis_tuple_reduces_nothing():
    check(pn.sum(f32([[1, 2]]), axis=()), "float32", [[1, 2]])


def test_an_empty_tensor():
    check(pn.max(ones((0, 4)), axis=1), "float32", [])
    with refused(ValueError, "max"):
        pn.max(ones((0, 4)), axis=0)


def test_no_differences_joins_nothing_on():
    check(pn.diff([1, 2], n=0, prepend=[0]), "int64", [1, 2])
    gradients = pn.grad(lambda x, y: pn.diff(x, n=0, append=y).sum(), (0, 1))(f32([1]), f32([2]))
    assert [each.tolist() for each in gradients] == [[1], [0]]


def test_circular_padding_wraps_what_a_crop_leaves():
    assert pn.pad([[1.0, 2, 3]], (-1, 1), "circular").tolist() == [[2, 3, 2]]  # As PyTorch gives.


def test_a_split_by_sizes():
    x = pn.arange(5)
    assert [each.tolist() for each in pn.split(x, [2, 0, 3])] == [[0, 1], [], [2, 3, 4]]
    (whole,) = pn.split(x, [5])
    whole[0] = 7
    assert x[0] == 7
    with refused(ValueError, "split", "5 and 4"):
        pn.split(x, [2, 2])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool", "float16"])
@pytest.mark.parametrize("largest", [True, False])
def test_sort_and_top_k_keep_the_order_of_ties(largest, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (7, 200)).astype(dtype)
    if "float" in dtype:
        x[:, ::9], x[1, 5:8], x[2, 3], x[3, ::4] = -0.0, [nan, -nan, nan], inf, -inf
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
    x[0, 3, -1] = nan
    check(pn.max(x, axis=-1), "float32", x.max(-1))
    check(pn.min(x, axis=2, keepdims=True), "float32", x.min(2, keepdims=True))


def test_in_a_scatter_the_last_write_wins():
    check(pn.scatter(f32([0, 0]), 0, [1, 1], f32([3, 4])), "float32", [0, 4])
    gradient = pn.grad(lambda src: pn.scatter(f32([0, 0]), 0, [1, 1], src).sum())(f32([3, 4]))
    check(gradient, "float32", [0, 1])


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
