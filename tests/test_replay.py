"""A plan is only a cache: a replay gives what the full pipeline gives."""

import copy
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from helpers import DTYPES, check, full_pipeline, numpy_dtype, ones
from samples import SAMPLES, split_sample

import pynative as pn
from pynative.replay import forget_plans

SCALARS = [True, False, 0, 1, -1, 300, 2**70, 0.0, -0.0, 1.0, 0.1, 1e10, np.nan, 1j, np.float64(2)]
VALUES = [0, 1, 2, 3, -1, 0.1, -2.5, 100, np.inf, np.nan]
SHAPES = [(), (0,), (1,), (3,), (2, 3), (3, 2), (2, 1, 3)]
LOWS = [name for name in ["float16", "bfloat16"] if name in DTYPES]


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


def bits(value):
    if isinstance(value, pn.Tensor | np.ndarray):
        data = np.asarray(value)
        return getattr(value, "spec", None), data.dtype, data.shape, data.tobytes()
    return [bits(item) for item in value] if isinstance(value, list | tuple) else None


def outcome(name, sample):
    """The call's result or error, and all that can be seen of it, on a copy of the sample."""
    args, kwargs = split_sample(copy.deepcopy(sample))
    before = bits(args)
    try:
        result = pn.run_op(name, *args, **kwargs)
    except pn.DispatchError as error:
        assert bits(args) == before
        return error, (type(error), str(error), error.run_info.stage)
    return result, (bits(result), bits(args))


def check_prediction(name, sample, result):
    args, kwargs = split_sample(sample)
    if isinstance(result, pn.DispatchError):
        if result.run_info.stage != "predict":  # After predict, only a value can be at fault.
            with pytest.raises(type(result)):
                pn.explain(name, *args, **kwargs)
        return
    info = pn.explain(name, *args, **kwargs)
    outputs = () if result is None else result if isinstance(result, tuple) else (result,)
    for spec, output in zip(info.out_specs or (), outputs, strict=True):
        data = output.numpy()
        assert (output.dtype, output.shape) == (spec.dtype, data.shape)
        assert data.dtype == numpy_dtype(spec.dtype.name)
        assert all(p in (None, n) for p, n in zip(spec.shape, data.shape, strict=True))


@pytest.mark.parametrize("name", SAMPLES)
def test_replay_equals_pipeline_and_prediction(name):
    rng = random.Random(name)
    forget_plans()  # Once only, so that each call may meet a plan that another one made.
    for _ in range(60):
        sample = vary(rng, rng.choice(SAMPLES[name]), rng.choice(DTYPES))
        scopes = random_scopes(rng)
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope)
            try:
                with full_pipeline():
                    result, expected = outcome(name, sample)
                assert outcome(name, sample)[1] == expected
                assert outcome(name, sample)[1] == expected
                check_prediction(name, sample, result)
            except BaseException as error:
                error.add_note(f"{name}{sample} under {scopes}")
                raise


def in_scope(i, x):
    with pn.scope(f"block.{i}"):
        return x + x


@pn.op
def scheduled(x, *, lr: float):
    return x * lr


def enters_the_pipeline(call):
    files = set()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, arg: files.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(previous)
    return any(file.endswith("predict.py") for file in files)


@pytest.mark.parametrize(
    "call",
    [
        lambda i, x: x * (i + 0.5),
        lambda i, x: x[i],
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
