"""Every built-in op keeps to its definition and gives the right values."""

import copy
import inspect
import math
import pickle

import numpy as np
import pytest
from helpers import check, f32, f64, i8, i32, u8
from samples import SAMPLES, elementwise, split_sample

import ops
import pynative as pn

BUILTINS = [name for name in ops.list_ops() if ops.get_op_def(name).builtin]
EXPORTED = [name for name in BUILTINS if name in pn.__all__]
LIKE_NUMPY = [
    *elementwise.SAMPLES,
    *["sum", "mean", "var", "max", "min", "argmax", "any", "all", "matmul", "take"],
    *["zeros", "ones", "full", "arange", "reshape", "permute_dims", "concat", "stack"],
]
X = np.random.default_rng(0).normal(size=(3, 4))


def test_samples_and_builtins_match():
    assert sorted(name for name, samples in SAMPLES.items() if samples) == BUILTINS


@pytest.mark.parametrize("name", BUILTINS)
def test_definition_holds(name):
    pn.check_op(name, *copy.deepcopy(SAMPLES[name]))


@pytest.mark.parametrize("name", EXPORTED)
def test_export_is_an_ordinary_function(name):
    function = getattr(pn, name)
    assert function.__name__ == name
    assert function.__doc__
    assert "kwargs" not in inspect.signature(function).parameters
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_values_equal_numpy(name, twice):
    for args, kwargs in map(split_sample, SAMPLES[name]):
        result = getattr(pn, name)(*args, **kwargs)
        if name == "clip":  # NumPy 2.0 takes its bounds by position only.
            args = args if len(args) == 3 else (args[0], -100, kwargs.get("max"))
            kwargs = {}
        if name == "reshape":  # It has no `copy` either.
            kwargs = {}
        check(result, result.dtype.name, getattr(np, name)(*args, **kwargs), rtol=1e-6)


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(axis, twice):
    expected = np.exp(X) / np.exp(X).sum(axis, keepdims=True)
    check(pn.softmax(X, axis=axis), "float64", expected, rtol=1e-12)
    check(pn.softmax(X + 1000, axis=axis), "float64", expected, rtol=1e-10)
    check(pn.softmax(f32([0, -np.inf])), "float32", [1, 0])


def test_layer_norm(twice):
    normal = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 0.1)
    check(pn.layer_norm(X, eps=0.1), "float64", normal, rtol=1e-12)
    check(pn.layer_norm(X, X[0], X[1], 0.1), "float64", normal * X[0] + X[1], rtol=1e-12)
    check(pn.layer_norm(X, bias=X[1], eps=0.1), "float64", normal + X[1], rtol=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-13)])
def test_gelu(dtype, tolerance, twice):
    x = np.linspace(-8, 8, 257)
    exact = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x]
    tanh = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    check(pn.gelu(x.astype(dtype)), dtype, exact, rtol=tolerance, atol=tolerance)
    check(pn.gelu(x.astype(dtype), "tanh"), dtype, tanh, rtol=tolerance, atol=tolerance)


def test_linear_takes_weight_as_out_by_in(twice):
    check(pn.linear(X, X[:2]), "float64", X @ X[:2].T, rtol=1e-12)
    check(pn.linear(X[0], X[:2], X[0, :2]), "float64", X[:2] @ X[0] + X[0, :2], rtol=1e-12)


def test_top_k(twice):
    best = pn.top_k(f32([[1, 5, 3], [9, 7, 8]]), 2)
    check(best.values, "float32", [[5, 3], [9, 8]])
    check(best.indices, "int64", [[1, 2], [0, 2]])
    values, indices = pn.top_k(f32([[1, 8], [9, 7]]), 1, axis=0, largest=False)
    check(values, "float32", [[1, 7]])
    check(indices, "int64", [[0, 1]])


def test_top_k_at_the_integer_limits(twice):
    check(pn.top_k(u8([0, 255, 1]), 3).values, "uint8", [255, 1, 0])
    check(pn.top_k(i8([-128, 127, 0]), 3).values, "int8", [127, 0, -128])


def test_split(twice):
    left, right = pn.split(X, 2, axis=1)
    check(left, "float64", X[:, :2])
    check(right, "float64", X[:, 2:])
    check(pn.split(X, 1), "float64", X)


def test_assign_broadcasts_into_its_target(twice):
    x = f64([[0, 0], [0, 0]])
    pn.assign(x, i32([1, 2]))
    check(x, "float64", [[1, 2], [1, 2]])


def test_creation_dtypes_follow_each_call(twice):
    for fill, dtype in [(True, "bool"), (1, "int64"), (1.0, "float32"), (1j, "complex64")]:
        check(pn.full(2, fill), dtype, [fill, fill])
    check(pn.zeros(2), "float32", [0, 0])
    check(pn.ones((), dtype=pn.int8), "int8", 1)
    check(pn.arange(2), "int64", [0, 1])
    check(pn.arange(2.0), "float32", [0, 1])
    check(pn.arange(3, 0, -1), "int64", [3, 2, 1])
