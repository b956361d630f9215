"""The generator's ``random``, ``standard_normal``, ``choice`` and ``permutation`` are NumPy's."""

import numpy as np
import pytest
from helpers import check, f32, numpy_dtype, refused, tensor

import pynative as pn

TABLE = np.arange(24, dtype=np.int8).reshape(2, 3, 4)
SHARES = [0.1, 0.2, 0, 0.7]
CALLS = [
    "choice(7)",
    "choice(np.array(7), 2)",
    "choice(7, (2, 3))",
    "choice(7, 7, False)",
    "choice(50, 5, replace=False, shuffle=False)",
    "choice(2**40, 3, replace=False)",
    "choice(4, 9, p=SHARES)",
    "choice(4, p=SHARES)",
    "choice(4, replace=False)",
    "choice(4, 3, False, SHARES)",
    "choice(0, 0)",
    "choice([3, 5, 8], 4)",
    "choice(range(3, 9), 4)",
    "choice(TABLE)",
    "choice(TABLE, axis=1)",
    "choice(TABLE, (2, 5), p=SHARES, axis=2)",
    "permutation(9)",
    "permutation(0)",
    "permutation([3, 5, 8, 13])",
    "permutation(TABLE)",
    "permutation(TABLE, -1)",
    "random(dtype='float64')",
    "random((2, 3), np.float32)",
    "standard_normal(3, 'float64')",
    "standard_normal(3, dtype=np.float32)",
]


def generators():
    return pn.random.default_rng(3), np.random.default_rng(3)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_numpys_numbers_and_leaves_numpys_state(call):
    ours, numpys = generators()
    for code in (call, call, "integers(10**9)"):
        expected = np.asarray(eval(f"rng.{code}", globals(), {"rng": numpys}))
        check(eval(f"rng.{code}", globals(), {"rng": ours}), expected.dtype.name, expected)


@pytest.mark.parametrize("name", ["random", "standard_normal"])
def test_other_dtypes_round_numpys_float64(name):
    ours, numpys = (getattr(each, name) for each in generators())
    check(ours(5), "float32", numpys(5).astype("f4"))
    check(ours(5, pn.float16), "float16", numpys(5).astype("f2"))
    out = pn.zeros((2, 3))
    assert ours(out=out) is out
    check(out, "float32", numpys((2, 3), np.float32))


def test_random_stays_below_one():
    assert pn.random.default_rng(0).random(50_000, pn.float16).max().item() == 1 - 2**-11


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_rounded_probabilities_need_not_sum_to_exactly_one(dtype):
    numpy_dtype(dtype)
    ours, numpys = generators()
    p = tensor([1 / 3] * 3, dtype)
    check(ours.choice(3, 20, p=p), "int64", numpys.choice(3, 20, p=[1 / 3] * 3))
    with refused(ValueError, "choice", "sum to 1"):
        ours.choice(3, p=p * 2)


def test_items_carry_gradients_and_probabilities_do_not():
    ours, numpys = generators()
    x = f32([0.25, 0.25, 0.5])
    counts = np.bincount(numpys.choice(3, 20, p=x.numpy()))
    check(pn.grad(lambda x: pn.sum(ours.choice(x, 20, p=x)))(x), "float32", counts)
    places = np.argsort(numpys.permutation(3))
    check(pn.grad(lambda x: ours.permutation(x) @ pn.arange(3))(x), "float32", places)


def test_the_result_is_a_copy_on_the_device_of_the_items():
    ours, numpys = generators()
    on_meta, x = pn.ones((5, 2), dtype=pn.float16, device="meta"), f32([[1, 2]])
    assert ours.permutation(on_meta).spec == on_meta.spec
    assert ours.choice(on_meta, 5, p=on_meta[:, 0]).spec == on_meta.spec
    with pn.device("meta"):
        assert ours.permutation(10**12).shape == (10**12,)
        assert ours.choice(x).device == "cpu"
    ours.choice(x)[...] = 0
    check(x, "float32", [[1, 2]])
    check(ours.permutation(9), "int64", numpys.permutation(9))  # Meta has drawn nothing.


def test_chunks_do_not_change_a_selection():
    dask = pytest.importorskip("dask")
    ours, numpys = generators()
    with dask.config.set({"array.chunk-size": "32B", "scheduler": "sync"}), pn.device("dask"):
        results = ours.permutation(9), ours.choice(pn.arange(9), 9, replace=False)
        assert {each.device for each in results} == {"dask"}
        check(results[0], "int64", numpys.permutation(9))
        check(results[1], "int64", numpys.choice(9, 9, replace=False))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("choice(3, 4, replace=False)", ValueError, "4 of 3 items without replacement"),
        ("choice([])", ValueError, "1 of 0 items"),
        ("choice(2.5)", TypeError, "a single number for a"),
        ("choice(2**70)", OverflowError, "int64"),
        ("choice(3, replace='no')", TypeError, "replace"),
        ("choice(3, p=[0.5, 0.5])", ValueError, "same size"),
        ("choice(3, p=pn.ones(2))", ValueError, "p must be a vector of 3"),
        ("choice(2, p=[1.5, -0.5])", ValueError, "non-negative"),
        ("choice(2, p=f32([np.nan, 1]))", ValueError, "NaN"),
        ("choice(2, 2, False, [1, 0])", ValueError, "non-zero"),
        ("choice(TABLE, axis=3)", ValueError, "axis 3"),
        ("permutation(-1)", ValueError, "x must be 0 or more"),
        ("permutation(2**63)", ValueError, "too large"),
        ("permutation(3, axis=1)", ValueError, "axis 1"),
        ("random(2, pn.int32)", TypeError, "dtype"),
        ("random(3, out=pn.ones(2))", ValueError, "those of out"),
        ("random(dtype=pn.float64, out=pn.ones(2))", ValueError, "those of out"),
        ("standard_normal(out=[0.0])", TypeError, "out must be a Tensor"),
    ],
)
def test_a_bad_argument_is_named_and_draws_nothing(call, error, words):
    ours, numpys = generators()
    with refused(error, call.partition("(")[0], words):
        eval(f"rng.{call}", globals(), {"rng": ours})
    check(ours.permutation(9), "int64", numpys.permutation(9))
