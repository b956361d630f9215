"""Every built-in op keeps to its definition and gives the right values."""

import copy
import inspect
import math
import pickle
from operator import attrgetter

import numpy as np
import pytest
from helpers import check, f32, f64, i8, i32, u8
from samples import FAMILIES, SAMPLES, formats, nn, split_sample, writing

import ops
import pynative as pn

BUILTINS = [name for name in ops.list_ops() if ops.get_op_def(name).builtin]
# The others are reached through operators.
UNEXPORTED = ("assign_", "getitem", "setitem", "add_at", "label_residuals", "fold_", "unfold_")
UNEXPORTED += ("update_running_stats",)
EXPORTED = [name for name in BUILTINS if not name.startswith(UNEXPORTED)]
EXPORTED = [name for name in EXPORTED if not name.endswith("_backward")]
# NumPy's answer, for the ops that it spells in another way.
SPELLED = {
    "astype": lambda x, dtype: x.astype(dtype),
    "asarray": lambda x, dtype=None, copy=None: np.array(x, dtype),
    "empty": np.zeros,
    "empty_like": np.zeros_like,
    "clip": lambda x, min=-100, max=None: np.clip(x, min, max),
    "reshape": lambda x, shape, copy=None: x.reshape(shape),
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: 1 / x,
    "erf": np.vectorize(math.erf),
    "nextafter": lambda x1, x2: np.nextafter(np.float32(x1), np.float32(x2)),
    "sort": lambda x, axis=-1, descending=False: -np.sort(-x, axis) if descending else np.sort(x),
    "argsort": lambda x, axis=-1, descending=False: np.argsort(
        -x if descending else x, axis, stable=True
    ),
    "unique_values": np.unique,
    "unique_counts": lambda x: np.unique(x, return_counts=True),
    "unique_inverse": lambda x: (np.unique(x), np.unique(x).searchsorted(x)),
    "take_along_axis": lambda x, indices, axis=-1: np.take_along_axis(x, indices, axis),
    "linalg.pinv": lambda x, rtol=1e-6: np.linalg.pinv(x, rtol),
}
# Tested by themselves.
UNLIKE_NUMPY = {"pad", "split", "top_k", "getitem", "setitem", "cumulative_sum", "cumulative_prod"}
UNLIKE_NUMPY |= {"add_at", "stop_gradient"}
LIKE_NUMPY = [
    name
    for family in FAMILIES
    if family not in (formats, nn, writing)
    for name in family.SAMPLES
    if name not in UNLIKE_NUMPY
]
X = np.random.default_rng(0).normal(size=(3, 4))


def test_samples_and_builtins_match():
    assert sorted(name for name, samples in SAMPLES.items() if samples) == BUILTINS


@pytest.mark.parametrize("name", BUILTINS)
@pytest.mark.slow
def test_definition_holds(name):
    pn.check_op(name, *copy.deepcopy(SAMPLES[name]))


@pytest.mark.parametrize("name", EXPORTED)
def test_export_is_an_ordinary_function(name):
    extension, _, short = name.rpartition(".")
    module = getattr(pn, extension) if extension else pn
    assert short in module.__all__
    function = getattr(module, short)
    assert function.__name__ == short
    assert ops.get_op_def(function).name == name
    assert function.__doc__
    assert "kwargs" not in inspect.signature(function).parameters
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_values_equal_numpy(name, twice):
    for args, kwargs in map(split_sample, SAMPLES[name]):
        results = attrgetter(name)(pn)(*args, **kwargs)
        expected = (SPELLED.get(name) or attrgetter(name)(np))(*args, **kwargs)
        if not isinstance(results, tuple):
            results, expected = [results], [expected]
        # Transforms and decompositions leave rounding noise where the answer is 0.
        atol = 1e-5 if "." in name else 0
        for result, values in zip(results, expected, strict=True):
            check(result, result.dtype.name, values, rtol=1e-6, atol=atol)


def test_running_sums_and_products(twice):
    x = i8([[100, 100], [2, 3]])
    check(pn.cumulative_sum(x, axis=1), "int64", [[100, 200], [2, 5]])
    check(pn.cumulative_sum(x[1], include_initial=True), "int64", [0, 2, 5])
    check(
        pn.cumulative_prod(x, axis=0, include_initial=True),
        "int64",
        [[1, 1], [100, 100], [200, 300]],
    )


@pytest.mark.parametrize(
    ("mode", "numpys"),
    {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}.items(),
)
def test_pad_starts_at_the_last_axis(mode, numpys, twice):
    check(pn.pad(X, (1, 2, 0, 1), mode), "float64", np.pad(X, [(0, 1), (1, 2)], numpys))
    check(pn.pad(X, (-1, -2), mode), "float64", X[:, 1:2])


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


@pytest.mark.parametrize("rows", [1, 2, 128, 129])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_products_of_matrices_have_the_bits_of_numpys_matmul(twice, rows, step):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 128 * abs(step)), np.float32)[:, ::step]
    weight = rng.standard_normal((32, 128 * abs(step)), np.float32)[:, ::step]
    expected = np.matmul(x, weight.T)
    np.testing.assert_array_equal(pn.matmul(x, weight.T).numpy(), expected)
    np.testing.assert_array_equal(pn.linear(x, weight).numpy(), expected)


def test_a_slice_times_its_transpose_is_symmetric(twice):
    x = pn.Tensor(np.random.default_rng(0).standard_normal((128, 128), np.float32))[:64, :48]
    for product in (x @ x.T, pn.linear(x, x)):
        np.testing.assert_array_equal(product.numpy(), product.numpy().T)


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
    (whole,) = pn.split(X, 1)
    check(whole, "float64", X)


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
