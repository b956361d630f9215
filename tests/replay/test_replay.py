"""A plan is only a cache: a replay gives what the full pipeline gives."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import attrs
import numpy as np
import pytest
from helpers import (
    DTYPES,
    check,
    full_pipeline,
    functions_run,
    lines_run,
    numpy_dtype,
    ones,
    refused,
)
from replaying import ALL_SAMPLES, LOWS, bits, outcome, replays
from samples import split_sample
from users_ops import quantize

import pynative as pn
from ops import In, OpDef, broadcast, get_op_def
from ops.attributes import DType
from pynative.replay import forget_plans, function_of

SCALARS = [True, False, 0, 1, -1, 300, 2**70, 0.0, -0.0, 1.0, 0.1, 1e10, np.nan, 1j, np.float64(2)]
VALUES = [0, 1, 2, 3, -1, 0.1, -2.5, 100, np.inf, np.nan]
SHAPES = [(), (0,), (1,), (3,), (2, 3), (3, 2), (2, 1, 3)]
FORMATS = [["NCHW"], ["NCHW", "NHWC"], ["NCHW", "NHWC", "FRACTAL_NZ", "NC1HWC0"]]  # By rank.


def random_operand(rng, like, dtype):
    """Something near a sample's array: another dtype, shape or layout, or a scalar."""
    if rng.random() < 0.1:
        return rng.choice(SCALARS)
    shape = like.shape if rng.random() < 0.85 else rng.choice(SHAPES)
    # An integer or boolean sample is often an index or a condition, which few dtypes suit.
    usual = dtype if like.dtype.kind == "f" else like.dtype.name
    dtype = usual if rng.random() < 0.7 else rng.choice(DTYPES)
    values = VALUES if "float" in dtype or "complex" in dtype else VALUES[:4]
    data = np.array(rng.choices(values, k=int(np.prod(shape))), numpy_dtype(dtype)).reshape(shape)
    if shape and rng.random() < 0.2:
        data = np.asfortranarray(data)
    if rng.random() < 0.1:
        return pn.to_format(data, rng.choice(FORMATS[min(len(shape), 2)]))
    if rng.random() < 0.05 and dtype != "bfloat16":
        return data.tolist()
    return rng.choice([pn.Tensor, pn.Tensor, pn.asarray, pn.Parameter, np.asarray])(data)


def vary(rng, value, dtype):
    if isinstance(value, np.ndarray):
        return random_operand(rng, value, dtype)
    if isinstance(value, list | tuple):
        return type(value)(vary(rng, item, dtype) for item in value)
    if isinstance(value, dict):
        return {key: vary(rng, item, dtype) for key, item in value.items()}
    if isinstance(value, int | float) and np.isfinite(value) and rng.random() < 0.3:
        # Above all, values that equal it as a dict key.
        return rng.choice([int(value), float(value), bool(value), -value, 0, 1, 2])
    return value


def random_scopes(rng):
    scopes = [pn.scope(rng.choice(["kept", "other"]))]
    if rng.random() < 0.3:
        scopes.append(pn.promotion(rng.choice(["mindspore", "strict", "torch", "numpy"])))
    if rng.random() < 0.4:
        level, kept = rng.choice(["auto", "all"]), rng.choice([[], ["kept"]])
        scopes.append(pn.autocast(rng.choice(LOWS), level=level, keep_float32=kept))
    return scopes


def check_prediction(name, sample, result):
    args, kwargs = split_sample(sample)
    if isinstance(result, pn.DispatchError):
        if result.run_info.stage != "predict":  # After predict, only a value can be at fault.
            with pytest.raises(type(result)):
                pn.explain(name, *args, **kwargs)
        return
    info = pn.explain(name, *args, **kwargs)
    outputs = () if result is None else result if isinstance(result, tuple) else (result,)
    if info.op_def.infer is None:
        return
    for spec, output in zip(info.out_specs or (), outputs, strict=True):
        data = output.numpy()
        assert (output.dtype, output.shape, output.format) == (spec.dtype, data.shape, spec.format)
        assert data.dtype == numpy_dtype(spec.dtype.name)
        assert all(p in (None, n) for p, n in zip(spec.shape, data.shape, strict=True))


@pytest.mark.parametrize("name", ALL_SAMPLES)
@pytest.mark.slow
def test_replay_equals_pipeline_and_prediction(name):
    rng = random.Random(name)
    forget_plans()  # Once only, so that each call may meet a plan that another one made.
    compiled, in_python = replays(name)
    for _ in range(50):
        sample = vary(rng, rng.choice(ALL_SAMPLES[name]), rng.choice(DTYPES))
        scopes = random_scopes(rng)
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope)
            try:
                with full_pipeline():
                    result, expected = outcome(compiled, sample)
                # The first of these may make the plan, and each of the others replays it.
                for call in (rng.choice([compiled, in_python]), compiled, in_python):
                    assert outcome(call, sample)[1] == expected
                check_prediction(name, sample, result)
            except BaseException as error:
                error.add_note(f"{name}{sample} under {scopes}")
                raise


STEPS = {  # Each takes two tensors of the program, and a small int.
    "add": lambda a, b, n: ("add", a, b),
    "scale": lambda a, b, n: ("multiply", a, n / 3),
    "product": lambda a, b, n: ("matmul", a, b),
    "transpose": lambda a, b, n: ("matrix_transpose", a),
    "row": lambda a, b, n: ("getitem", a, n),
    "rows": lambda a, b, n: ("getitem", a, slice(n, None)),
    "join": lambda a, b, n: ("concat", [a, b]),
    "tile": lambda a, b, n: ("to_format", a, ["NCHW", "FRACTAL_NZ", "DefaultFormat"][n % 3]),
    "real": lambda a, b, n: ("real", a),
    "narrow": lambda a, b, n: ("astype", a, ["float16", "int32", "float64"][n % 3]),
    "update": lambda a, b, n: ("assign_add", a, b),
    "store": lambda a, b, n: ("setitem", a, n, n + 0.5),
    "lerp": lambda a, b, n: ("users_ops.lerp", a, b),
    "decay": lambda a, b, n: ("users_ops.decay", a),
    "head": lambda a, b, n: ("users_ops.head", a),
}


def run_program(seed, twin):
    """All that can be seen after each of 40 calls on the results of earlier ones."""
    rng = random.Random(seed)
    data = np.random.default_rng(seed).normal(size=(3, 4, 4)).astype(np.float32)
    tensors = [pn.Parameter(data[0]), pn.Tensor(data[1]), pn.Parameter(data[2], "float16")]
    seen = []
    with pn.autocast(rng.choice([None, *LOWS]), level=rng.choice(["auto", "all"])):
        for _ in range(40):
            step = STEPS[rng.choice(list(STEPS))]
            name, *args = step(rng.choice(tensors), rng.choice(tensors), rng.randrange(5))
            try:
                result = replays(name)[twin](*args)
            except pn.DispatchError as error:
                seen.append(str(error))
                continue
            if result is not None and result.size < 100:
                tensors.append(result)
            seen.append(bits(tensors))
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_a_sequence_of_calls_replays_as_it_first_ran(seed):
    with full_pipeline():
        expected = run_program(seed, 0)
    for twin in (seed % 2, 0, 1):
        assert run_program(seed, twin) == expected


def in_scope(i, x):
    with pn.scope(f"block.{i}"):
        return x + x


@pn.op
def scheduled(x, *, lr: float):
    return x * lr


def enters_the_pipeline(call):
    return "predict" in functions_run(call)


@pytest.mark.parametrize(
    "call",
    [
        lambda i, x: x * (i + 0.5),
        lambda i, x: x[i],
        lambda i, x: x[np.int64(i)],
        lambda i, x: x + np.full(8, i),
        lambda i, x: pn.asarray([i, 2.5]),
        lambda i, x: x[i : i + 2],
        lambda i, x: x.__setitem__(i, 0.0),
        lambda i, x: scheduled(x, lr=0.1 * i),
        in_scope,
    ],
)
def test_what_changes_from_call_to_call_makes_no_new_plan(call):
    x = ones(8)
    forget_plans()
    assert enters_the_pipeline(lambda: call(1, x))
    assert not enters_the_pipeline(lambda: call(2, x))


@pytest.mark.slow
def test_threads_may_churn_the_caches():
    def churn(start):
        for size in range(start, 6000, 4):
            x = pn.asarray(np.empty((size, 0), np.float32))
            assert (x + 1).shape == (size, 0)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(4)))
    finally:
        sys.setswitchinterval(interval)
    check(ones(1) + 1, "float32", [2])


def test_a_plan_does_not_serve_a_call_that_forbids_its_copy():
    tiled = pn.to_format(ones((16, 16)), "FRACTAL_NZ")
    for call in (partial(pn.astype, 2.5, pn.float32), partial(pn.reshape, tiled, (256,))):
        call()
        with pytest.raises(ValueError, match="copy is False"):
            call(copy=False)


@pytest.mark.parametrize("order", [(8, 16), (16, 8)])
def test_a_default_dtype_may_go_by_an_attributes_value(order, twice):
    for bits_wanted in order:
        dtype = f"int{bits_wanted}"
        assert pn.explain(quantize, ones(2), bits=bits_wanted).out_specs[0].dtype.name == dtype
        check(quantize(ones(2), bits=bits_wanted), dtype, [2 ** (bits_wanted - 1) - 1] * 2)


@pytest.mark.parametrize("format", ["NCHW", "ND", "NHWC"])
@pytest.mark.parametrize("view", [pn.real, lambda x: x[...], lambda x: pn.squeeze(x, ())])
def test_a_view_of_a_formatted_tensor_is_plain(view, format, twice):
    x = pn.to_format(ones((1, 2, 3, 4)), format)
    assert view(x).spec == pn.TensorSpec((1, 2, 3, 4), pn.float32)


@pytest.mark.parametrize("kind", [float, np.float64, np.float32, complex, np.complex128])
def test_the_sign_of_an_attributes_zero_counts(kind, twice):
    for zero in (0.0, -0.0):
        last = pn.linspace(1, kind(zero), 2).numpy()[-1].real
        assert np.signbit(last) == np.signbit(zero)


@pytest.mark.parametrize("how", ["by hand", "from a built-in"])
def test_a_definition_from_outside_the_library_is_never_trusted(how):
    results = iter([np.ones(2, np.float32), np.ones(3, np.float32)])
    definition = attrs.evolve(get_op_def("negative"), kernel=lambda x: next(results))
    if how == "by hand":
        args = definition.args
        definition = OpDef("odd", args, definition.kernel, infer=broadcast, builtin=True)
    call = function_of(definition)
    check(call(ones(2)), "float32", [1, 1])
    with refused(TypeError, "float32[2]", "float32[3]"):
        call(ones(2))


@pn.op
def pieces(x) -> list[np.ndarray]:
    return list(x[:, None] + 1)


def mixed(count):
    return [ones(1 + i, ["int8", "uint8", "float16", "float32"][i % 4]) for i in range(count)]


MANY_TENSORS = {
    "mixed dtypes": lambda n: partial(pn.concat, mixed(n)),
    "no member has the common dtype": lambda n: partial(
        pn.concat, [ones(1 + i, ["int8", "uint8"][i % 2]) for i in range(n)]
    ),
    "lists": lambda n: partial(pn.concat, [[1.0]] * n),
    "printed": lambda n: pn.explain(pn.concat, mixed(n)).render,
    "outputs": lambda n: partial(pieces, ones(n)),
}


@pytest.mark.parametrize("name", MANY_TENSORS)
def test_a_first_calls_work_is_in_proportion_to_its_tensors(name):
    with full_pipeline():
        few, many = (lines_run(MANY_TENSORS[name](count)) for count in (40, 400))
    assert many < 11 * few


def test_a_default_dtype_gets_an_attribute_that_only_it_names():
    def by_bits(rules, *specs, dtype, bits=8):
        return pn.Int(bits)

    @pn.op(infer=lambda a, dtype: a.with_dtype(dtype), default_dtype=by_bits)
    def first(a: In, b: In, *, bits: int = 8, dtype: DType = None):
        return a.astype(dtype.dtype)

    dtypes = [first(ones(1), ones(1), bits=bits).dtype for bits in (8, 16, 8)]
    assert dtypes == [pn.int8, pn.int16, pn.int8]


def test_the_sign_of_an_attributes_nan_counts():
    @pn.op(infer=lambda x, sign: x)
    def signed(x, *, sign: float):
        return np.copysign(x, sign)

    assert [signed(ones(1), sign=sign).item() for sign in (np.nan, -np.nan)] == [1, -1]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: x[[3, 0]], [3, 0]),
        (lambda x: x[None, [[1], [2]]], [[[1], [2]]]),
        (lambda x: x[[True, False, False, True]], [0, 3]),
        (lambda x: x[[1] * 100], [1] * 100),
        (lambda x: x + [0.5] * 4, [0.5, 1.5, 2.5, 3.5]),
        (lambda x: pn.take(x, [2, 1]), [2, 1]),
    ],
)
def test_a_call_with_a_list_is_replayed(call, expected):
    x = pn.arange(4.0)
    call(x)
    assert not enters_the_pipeline(lambda: call(x))
    assert call(x).tolist() == expected


def test_a_replay_reads_a_list_at_the_dtype_that_its_group_needs(twice):
    ones(1, "float64") * ones(1, "float32")  # The plan that a list read as float32 would find.
    assert (ones(1, "float64") * [0.1]).tolist() == [0.1]
    small = ones(1, "int8")
    small[:] = [5]
    assert small.tolist() == [5]


@pytest.mark.parametrize("second", [lambda y: y, lambda y: y[:], np.copy])
def test_the_outputs_of_a_users_op_never_share_memory(second):
    @pn.op(infer=lambda x: (x, x), replace=True)
    def pair(x) -> tuple[np.ndarray, np.ndarray]:
        return (y := x + 1), second(y)

    for _ in range(3):
        a, b = pair(ones(2))
        a += 1
        assert (a.tolist(), b.tolist()) == ([3, 3], [2, 2])
