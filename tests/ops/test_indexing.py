"""Indexing and item assignment, against NumPy."""

import random

import numpy as np
import pytest
from helpers import check, f32, i32, refused

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")


def random_key(rng, shape):
    def bound():
        return rng.choice([None, None, *range(-5, 6)])

    def index():
        return rng.randint(-3, 2)

    def item(axis):
        makers = [
            index,
            lambda: np.int64(index()),
            lambda: slice(bound(), bound(), rng.choice([None, 1, 2, -1, -2])),
            lambda: slice(None),
            lambda: None,
            lambda: ...,
            lambda: [index(), index()],
            lambda: np.full(rng.choice([(), (1,), (2,), (2, 1)]), index(), np.int32),
            lambda: np.random.default_rng(rng.getrandbits(8)).random(mask_shape(axis)) < 0.6,
        ]
        return np.array(made) if isinstance(made := rng.choice(makers)(), np.bool_) else made

    def mask_shape(axis):
        return shape[axis : axis + rng.randint(1, 2)]

    key = tuple(item(axis) for axis in range(rng.randint(0, len(shape) + 1)))
    return key[0] if len(key) == 1 and rng.random() < 0.5 else key


def with_tensors(key):
    if isinstance(key, tuple):
        return tuple(map(with_tensors, key))
    return pn.asarray(key) if isinstance(key, np.ndarray) else key


@pytest.mark.parametrize("shape", [(), (4,), (3, 4), (3, 0), (3, 4, 3), (3, 3, 1, 4)])
def test_random_keys_agree_with_numpy(shape):
    rng = random.Random(str(shape))
    for _ in range(250):
        data = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        x, key = pn.Tensor(data), random_key(rng, shape)
        ours = with_tensors(key) if rng.random() < 0.5 else key
        try:
            expected = data[key]
        except DeprecationWarning:  # Older NumPy only warns of a bad index when nothing is read.
            continue
        except IndexError:
            with refused((IndexError, ValueError), "getitem"):
                x[ours]
            with refused((IndexError, ValueError), "setitem"):
                x[ours] = -1
        else:
            check(x[ours], "float32", expected)
            predicted = pn.explain("getitem", x, ours).out_specs[0].shape
            assert all(p in (None, n) for p, n in zip(predicted, expected.shape, strict=True)), key
            value = rng.choice([-1, np.array(-expected - 1)])
            x[ours] = value
            data[key] = value
        check(x, "float32", data)


def test_basic_keys_give_views_and_arrays_give_copies():
    x = f32([[1, 2], [3, 4]])
    row, gathered = x[0], x[[1]]
    row += 10
    gathered += 10
    x[1, 1:] *= 2
    x[x == 3] -= 3
    check(x, "float32", [[11, 12], [0, 8]])


def test_keys_that_are_equal_in_python_share_no_plan():
    x = f32([5, 6])
    check(x[1], "float32", 6)
    check(x[True], "float32", [[5, 6]])
    with refused((TypeError, IndexError), "getitem"):
        x[1.0]


def test_bounds_are_checked_on_every_call():
    x = f32([1, 2, 3])
    for good, bad in [(2, 3), (-3, -4), (i32([0, 1]), i32([0, 3]))]:
        x[good] = x[good]
        with refused(IndexError, "getitem", "3"):
            x[bad]
        with refused(IndexError, "setitem", "3"):
            x[bad] = 0
    check(pn.take(x, i32([-1])), "float32", [3])
    with refused(IndexError, "take", "7"):
        pn.take(x, i32([7]))
    check(x, "float32", [1, 2, 3])


def test_a_huge_index_does_not_wrap():
    for index in [2**64 - 1, np.array([2**64 - 1], np.uint64)]:
        with refused((IndexError, OverflowError), "getitem"):
            f32([1, 2])[index]


def test_a_masks_count_is_checked_on_every_call():
    x = f32([1, 2, 3])
    x[np.array([True, True, False])] = f32([7, 8])
    with refused(ValueError, "setitem"):
        x[np.array([True, True, True])] = f32([0, 0])
    check(x, "float32", [7, 8, 3])


@pytest.mark.parametrize(
    "key", ["a", 0.5, np.array([0.0]), slice(0.5), slice(None, None, 0), {0}, [[0], [0, 1]]]
)
def test_what_is_no_key_is_refused(key):
    with refused((TypeError, ValueError, IndexError), "getitem"):
        f32([1, 2])[key]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "complex64", "complex128"])
@pytest.mark.parametrize("fill", [0.0, -0.0, 3.0])
def test_where_with_one_value_and_a_large_mask_has_numpys_bits(dtype, fill):
    rng = np.random.default_rng(0)
    mask, x = rng.random((30, 50)) < 0.5, rng.normal(size=(30, 50)).astype(dtype)
    other = np.array(fill).astype(dtype)
    for pair in ((x, other), (other, x)):
        assert pn.where(mask, *pair).numpy().tobytes() == np.where(mask, *pair).tobytes()
