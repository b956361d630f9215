"""One plan serves every shape of a rank, with the bits and the errors of the pipeline."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import check, full_pipeline, functions_run, ones, refused
from replaying import ALL_SAMPLES, LOWS, bits, outcome, replays
from samples import split_sample

import pynative as pn
from ops import broadcast, get_op_def
from ops.blocks import BLOCK
from pynative.replay import forget_plans
from pynative.tree import tree_leaves, tree_map

SKIP_INFERENCE = [name for name in ALL_SAMPLES if get_op_def(name).tags.checks_sizes]
SIZES = [1, 2, 3, 4, 5, 7, 19]


def with_new_sizes(rng, name, sample, dtype, is_damaged):
    """A sample in which sizes that were equal still are, except one if it ``is_damaged``."""
    new = {size: size if size < 2 else rng.choice(SIZES) for size in range(100)}
    args, kwargs = split_sample(sample)
    arrays = list(tree_leaves([args, list(kwargs.values())], np.ndarray))
    damaged = rng.choice([x for x in arrays if x.ndim] or [None]) if is_damaged else None

    def resize(value):
        if not isinstance(value, np.ndarray):
            return value
        shape = [new.get(size, size) for size in value.shape]
        if value is damaged:
            shape[rng.randrange(value.ndim)] = rng.choice([0, 1, 1, 6, 6, 8])
        data = np.resize(value, shape)
        if value.dtype.kind != "f":
            return pn.Tensor(data)
        noise = np.random.default_rng(rng.randrange(2**32)).uniform(0.9, 1, shape)
        return pn.Tensor(np.asarray(data * noise), dtype)

    def new_size(size):
        is_wrong = is_damaged and rng.random() < 0.3
        return rng.choice([-2, -1, 0, 6, 2**61]) if is_wrong else new.get(size, size)

    names = [each.name for each in get_op_def(name).args]

    def changed(parameter, value):
        return tree_map(new_size if parameter == "shape" else resize, value)

    args = [changed(names[min(i, len(names) - 1)], each) for i, each in enumerate(args)]
    return (*args, {parameter: changed(parameter, each) for parameter, each in kwargs.items()})


def with_other_strides(call, seed):
    """A call whose tensors are first transposed or spread out in memory, alike each time."""

    def strided(*args, **kwargs):
        rng = random.Random(seed)

        def restride(x):
            if not isinstance(x, pn.Tensor) or x.ndim < 2 or rng.random() < 0.6:
                return x
            return x.mT.copy().mT if rng.random() < 0.5 else pn.stack([x, x], axis=-1)[..., 0]

        return call(*tree_map(restride, args), **kwargs)

    return strided


def differentiated(call):
    """A function that gives the gradients of the sum of a call's first output."""

    def gradients(*args, **kwargs):
        def is_float(x):
            return isinstance(x, pn.Tensor) and pn.isdtype(x.dtype, "real floating")

        def total(floats):
            copies = iter([each.copy() for each in floats])
            result = call(*tree_map(lambda x: next(copies) if is_float(x) else x, args), **kwargs)
            first = next(filter(is_float, tree_leaves(result)), pn.zeros(()))
            return pn.sum(first)

        floats = list(filter(is_float, tree_leaves(args)))
        return pn.grad(total)(floats) if floats else call(*args, **kwargs)

    return gradients


def compare_on_new_sizes(name, rounds):
    """Compare replays with the pipeline, and return for each call whether it was an error."""
    rng, errors = random.Random(name), []
    forget_plans()
    for _ in range(rounds):
        sample, dtype = rng.choice(ALL_SAMPLES[name]), rng.choice(["float32", "float64", *LOWS])
        mode = rng.choice(["plain", "plain", "strided", "strided", "autocast", "grad", "record"])
        scope = {"autocast": lambda: pn.autocast(LOWS[0]), "record": pn.record}.get(mode)
        seed = rng.random()
        calls = [with_other_strides(x, seed) if mode == "strided" else x for x in replays(name)]
        calls = [differentiated(each) if mode == "grad" else each for each in calls]
        for i in range(6):  # The first calls make the plan that the others find.
            resized = with_new_sizes(rng, name, sample, dtype, is_damaged=i >= 2)
            with scope() if scope else nullcontext():
                with full_pipeline():
                    result, expected = outcome(calls[0], resized)
                for call in rng.sample(calls, 2):
                    assert outcome(call, resized)[1] == expected, (mode, resized)
            errors.append(isinstance(result, pn.DispatchError))
    return errors


def test_a_third_of_the_calls_are_errors_and_all_match_the_pipeline():
    names = ["add", "assign_add", "concat", "linear", "matmul", "reshape", "where"]
    errors = [each for name in names for each in compare_on_new_sizes(name, 4)]
    assert 0.2 < np.mean(errors) < 0.5


@pytest.mark.parametrize("name", ALL_SAMPLES)
@pytest.mark.slow
def test_a_replay_on_new_sizes_equals_the_pipeline(name):
    compare_on_new_sizes(name, 6 if name in SKIP_INFERENCE else 1)


def test_a_product_on_new_sizes_rounds_as_its_first_call_would():
    """NumPy's dot and matmul round some products of strided matrices apart."""
    data = pn.Tensor(np.random.default_rng(0).standard_normal((60, 60), np.float32))
    x = data[:1, ::2]
    product = warmed(lambda x: x @ x.T)
    for call in (product, lambda x: x @ data[::2, ::-2]):
        with full_pipeline():
            expected = call(x).tolist()
        assert call(x).tolist() == expected


@pytest.mark.parametrize("reduce", [pn.max, pn.min, pn.sum])
@pytest.mark.parametrize(("shape", "axis"), [((64, 16), -1), ((70, 16), -1), ((7, 33, 5), (0, 2))])
def test_a_reduction_on_new_sizes_takes_the_route_of_its_first_call(reduce, shape, axis):
    """The routes differ in the signs of zeros, and in how they round a strided sum."""
    noise = np.random.default_rng(0).standard_normal(shape)
    forget_plans()
    for size in (2, 3):
        reduce(ones((size,) * len(shape), "float64"), axis=axis)
    for x in map(pn.asarray, (noise * 0, np.asfortranarray(noise))):
        with full_pipeline():
            expected = bits(reduce(x, axis=axis))
        assert bits(reduce(x, axis=axis)) == expected


def runs_inference(call, *args):
    return "infer_specs" in functions_run(lambda: call(*args))


def warmed(call, dtype="float32"):
    forget_plans()
    for size in (2, 3):
        call(ones((size, 2), dtype))
    return call


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + x,
        lambda x: x.__iadd__(1),
        lambda x: x @ x.T,
        lambda x: pn.concat([x, x]),
        lambda x: x.reshape(2, len(x)),
        lambda x: pn.zeros(len(x)),
        lambda x: x[:, -1],
    ],
)
def test_new_sizes_need_no_inference(call):
    assert not runs_inference(warmed(call), ones((5, 2)))


def test_a_users_op_runs_inference_but_no_other_stage():
    double = warmed(pn.op(lambda x: 2 * x, name="double", infer=broadcast))
    ran = functions_run(lambda: double(ones((5, 2))))
    assert "infer_specs" in ran and "signature_cast" not in ran


@pytest.mark.parametrize(
    ("dtype", "call", "rows"),
    [("float32", pn.exp, BLOCK // 2), ("float16", pn.exp, 512), ("float16", lambda x: x + x, 128)],
)
def test_a_large_input_gets_a_kernel_for_its_sizes(dtype, call, rows):
    warmed(call, dtype)
    assert not runs_inference(call, ones((rows, 2), dtype))
    assert runs_inference(call, ones((rows + 1, 2), dtype))


def test_a_frequent_shape_gets_an_executable_of_its_own():
    call, x, count = warmed(pn.exp), ones((5, 2)), 16 if pn.accelerated else 2
    ran = [runs_inference(call, x) for _ in range(3 * count)]
    assert np.flatnonzero(ran).tolist() == [count - 1]


@pytest.mark.parametrize("shape", [(7,), (10, 123), (1, 9, 1)])
def test_the_spec_of_a_new_shape_is_whole(shape):
    for size in (2, 3):
        pn.zeros((size,) * len(shape), dtype="uint16")
    spec = pn.zeros(shape, dtype="uint16").spec
    assert (spec.shape, spec.ndim, spec.size) == (shape, len(shape), np.prod(shape))
    assert spec.key == f"uint16{shape}"


@pytest.mark.parametrize("norm", [pn.layer_norm, pn.rms_norm])
def test_a_weight_of_one_element_does_not_pass_by_broadcasting(norm):
    for size in (2, 3):
        norm(ones((2, size)), ones(size))
    with refused(ValueError, "the last sizes of x and weight"):
        norm(ones((2, 4)), ones(1))


def test_an_empty_input_is_checked_as_by_the_pipeline():
    for size in (2, 3):
        check(ones((size, 2))[ones((size, 2), "bool")], "float32", [1] * 2 * size)
    with refused(IndexError, "mask of shape [0, 5]"):
        ones((4, 2))[ones((0, 5), "bool")]


@pytest.mark.parametrize(
    ("shape", "words"), [((-2, 2), "negative size"), ((2**30, 2**30), "too large for any memory")]
)
def test_a_shape_that_only_numpy_takes_is_refused(shape, words):
    call = pn.reshape if -2 in shape else pn.broadcast_to
    for size in (2, 3):
        call(ones((size, 1), "int8"), (size, 1))
    with refused(ValueError, words):
        call(ones((4 if -2 in shape else 1, 1), "int8"), shape)


def test_a_result_that_is_too_large_is_refused_as_by_the_pipeline():
    def outer(size):
        return pn.where(ones((size, 1, 1), "bool"), ones((1, size, 1)), ones((1, 1, size)))

    outer(2), outer(3)
    with refused(MemoryError, "not enough memory for the result, a float32[65536, 65536, 65536]"):
        outer(BLOCK)
