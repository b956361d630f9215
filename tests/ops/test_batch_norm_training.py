"""``batch_norm`` in training: its running statistics, and the tools around it."""

import numpy as np
import pytest
from helpers import HALVES, check, f32, refused, tensor
from network_cases import wave

import pynative as pn

X = wave(4, 3, 2)
MEAN, VARIANCE = X.mean((0, 2)), X.var((0, 2), ddof=1)
NORMALISED = (X - MEAN[:, None]) / np.sqrt(X.var((0, 2))[:, None] + 1e-5)


def statistics(**options):
    return pn.zeros(3, **options), pn.ones(3, **options)


def check_updated(running, dtype="float32", rtol=1e-6):
    check(running[0], dtype, 0.1 * MEAN, rtol=rtol)
    check(running[1], dtype, 0.9 + 0.1 * VARIANCE, rtol=rtol)


@pytest.mark.parametrize("x_dtype", ["float32", *HALVES])
@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_the_statistics_keep_their_dtype(x_dtype, dtype, twice):
    running = tensor([0] * 3, dtype), tensor([1] * 3, dtype)
    result = pn.batch_norm(tensor(X, x_dtype), *running, training=True)
    check(result, x_dtype, NORMALISED, rtol=pn.finfo(x_dtype).eps, atol=1e-6)
    check_updated(running, dtype, rtol=max(pn.finfo(dtype).eps / 2, 1e-6))


def test_the_arguments_are_in_pytorchs_order():
    running = statistics()
    pn.batch_norm(f32(X), *running, None, None, True, 1.0, 0.5)
    check(running[1], "float32", VARIANCE, rtol=1e-6)
    check(pn.batch_norm([[3.0]], [1.0], [0.0], [2.0], [1.0], False, 0.1, 4.0), "float32", [[3]])


@pytest.mark.parametrize(("level", "dtype"), [("auto", "float32"), ("all", "float16")])
def test_autocast_does_not_round_the_variance(level, dtype, twice):
    running = pn.zeros(1), pn.zeros(1)
    with pn.autocast(pn.float16, level=level):
        result = pn.batch_norm(tensor([[-512], [512]], "float16"), *running, training=True)
    check(result, dtype, [[-1], [1]])
    check(running[1], "float32", [0.1 * 2 * 512**2], rtol=1e-6)


def test_an_empty_batch_leaves_the_statistics():
    running = statistics()
    assert pn.batch_norm(pn.ones((0, 3)), *running, training=True).shape == (0, 3)
    assert [each.tolist() for each in running] == [[0] * 3, [1] * 3]


def test_inside_grad_the_statistics_are_updated_once(twice):
    running, weight = tuple(map(pn.Parameter, statistics())), pn.Parameter(pn.ones(3))

    def loss(x):
        before = pn.batch_norm(x, *running, weight, eps=0)  # Its rule needs the old statistics.
        return pn.sum(before) + pn.sum(pn.batch_norm(x, *running, weight, training=True))

    g_x, g_weight = pn.grad(loss, 0, weight)(f32(X))
    check(g_x, "float32", np.ones_like(X), atol=1e-6)
    check(g_weight, "float32", X.sum((0, 2)), atol=1e-5)
    check_updated(running)
    with refused(ValueError, "cannot differentiate the write into running_mean"):
        pn.grad(loss, None, running)(f32(X))
    check_updated(running)


def test_on_meta():
    x = pn.ones((10**6, 3, 10**6), device="meta")
    assert pn.batch_norm(x, *statistics(device="meta"), training=True).spec == x.spec


def test_on_dask_it_is_lazy_and_splits_the_channels():
    da = pytest.importorskip("dask.array")
    x = pn.asarray(da.from_array(X.astype("f4"), (2, 1, 1)), device="dask")
    running = statistics(device="dask")
    result = pn.batch_norm(x, *running, pn.ones(3, device="dask"), training=True)
    assert result.device_array().numblocks == (1, 3, 1)
    check(result, "float32", NORMALISED, atol=1e-6)
    check_updated(running)


def test_an_audit_updates_once_and_finds_a_running_variance_that_overflows():
    running = statistics()
    with pn.autocast(pn.float16):
        assert pn.audit(lambda: pn.batch_norm(f32(X), *running, training=True)).culprit is None
    check_updated(running)

    x, running = tensor(X * 2048, "float16"), statistics(dtype=pn.float16)

    def train_then_infer():
        pn.batch_norm(x, *running, training=True)
        return pn.batch_norm(x, *running)

    assert pn.audit(train_then_infer).culprit.op_name == "update_running_stats"


def test_the_tuner_restores_the_statistics():
    running = statistics()

    def model(x):
        with pn.scope("project"):
            x = x @ pn.eye(2) * 1e5
        return pn.batch_norm(x, *running, training=True)

    pn.tune_autocast(model, f32(X), dtype=pn.float16)
    assert [each.tolist() for each in running] == [[0] * 3, [1] * 3]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": pn.ones((1, 3))}, ValueError, "more than 1 value per channel"),
        ({"running_var": None}, ValueError, "both running_mean and running_var"),
        ({"running_mean": None}, ValueError, "both running_mean and running_var"),
        ({"running_mean": None, "running_var": None, "training": False}, ValueError, "training="),
        ({"running_var": pn.ones(2)}, ValueError, "length of running_var"),
        ({"running_var": pn.ones(3, dtype=pn.int32)}, TypeError, "running_var"),
        ({"running_var": [1.0] * 3}, TypeError, "running_var"),
        ({"running_var": pn.broadcast_to(pn.ones(1), (3,))}, ValueError, "running_var"),
        ({"weight": pn.ones(2)}, ValueError, "length of weight"),
        ({"training": 1e-5}, TypeError, "training"),
        ({"momentum": None}, TypeError, "momentum"),
    ],
)
def test_a_bad_call_updates_nothing(changes, error, words, twice):
    mean, variance = statistics()
    arguments = {"x": f32(X), "running_mean": mean, "running_var": variance, "training": True}
    with refused(error, words):
        pn.batch_norm(**arguments | changes)
    assert (mean.tolist(), variance.tolist()) == ([0] * 3, [1] * 3)


def test_the_function_stands_for_its_op():
    assert pn.explain(pn.batch_norm, pn.TensorSpec((None, 3), pn.float32), None, None).out_specs
    with refused(TypeError, "running statistics are None"):
        pn.run_op("batch_norm", f32(X), *statistics(), training=True)
