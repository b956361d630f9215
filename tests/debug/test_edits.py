"""Editing a run-info between stages, as docs/debugging.md describes it."""

import contextlib
import math
import sys

import numpy as np
import pytest

import ops
import pynative as pn
from pynative.replay import forget_plans

BEFORE_PREDICT = ["implicit_cast", "mixed_precision", "signature_cast"]


def editing(op, stage, edit):
    return pn.observe(lambda info: (info.op_name, info.stage) == (op, stage) and edit(info))


def cast_to(dtype, *positions):
    def edit(info):
        for position in positions or range(len(info.operands)):
            info.cast(info.operands[position], "debugger", dtype, "by hand")

    return edit


def set_attrs(**values):
    return lambda info: info.attrs.update(values)


def set_result(value):
    return lambda info: setattr(info, "result", value)


@pytest.mark.parametrize("stage", ["mixed_precision", "signature_cast"])
def test_a_cast_decides_the_dtype_of_the_result(stage, twice):
    x = pn.full((1, 1), 300.0)
    with pn.autocast(pn.float16):
        with pn.record() as calls, editing("matmul", stage, cast_to(pn.float32)):
            assert (x @ x).tolist() == [[90_000]]
        assert (x @ x).tolist() == [[math.inf]]
    assert [cast.stage for cast in calls[0].casts] == [*["mixed_precision"] * 2, *["debugger"] * 2]


@pytest.mark.parametrize("stage", BEFORE_PREDICT)
def test_numbers_and_default_dtypes_follow_a_cast(stage):
    x = pn.asarray([2049.0])
    with editing("add", stage, cast_to(pn.float16, 0)), editing("sum", stage, cast_to(pn.float64)):
        assert ((x + 0.5).dtype, (x + 0.5).tolist()) == (pn.float16, [2048])
        assert pn.sum(x).dtype is pn.float64


@pytest.mark.parametrize("stage", BEFORE_PREDICT)
def test_promotion_comes_after_a_cast(stage):
    x = pn.asarray([2049.0])
    with editing("add", stage, cast_to(pn.float16, 0)):
        assert ((x + x).dtype, (x + x).tolist()) == (pn.float32, [2048 + 2049])


def test_autocast_comes_after_a_cast_at_the_first_stage():
    with pn.autocast(pn.float16), editing("matmul", "implicit_cast", cast_to(pn.float64)):
        assert (pn.eye(2) @ pn.eye(2)).dtype is pn.float16


def test_a_cast_to_the_promoted_dtype_is_kept_when_the_other_input_changes():
    def edit(info):
        cast_to(pn.float32, 0)(info)
        cast_to(pn.float16, 1)(info)

    with editing("add", "signature_cast", edit):
        assert (pn.ones(1, dtype=pn.int8) + pn.ones(1)).dtype is pn.float32


@pytest.mark.parametrize(
    ("op", "stage", "edit", "message"),
    [
        ("add", "predict", cast_to(pn.float64, 0), 'after predict.*stage="signature_cast"'),
        ("add", "execute", cast_to(pn.float64, 0), "cannot cast x1 after execute"),
        ("add", "implicit_cast", cast_to(pn.float64, 1), "a Python number"),
        ("add", "implicit_cast", cast_to(pn.Float, 0), "generic"),
        ("add", "implicit_cast", lambda i: i.cast("x1", "", pn.int8, ""), "one of info.operands"),
        ("setitem", "implicit_cast", cast_to(pn.float64, 0), "writes or views"),
        ("reshape", "implicit_cast", cast_to(pn.float64), "writes or views"),
        ("getitem", "implicit_cast", cast_to(pn.bool, 1), "an index"),
        ("abs", "implicit_cast", cast_to(pn.float32), "lower kind"),
        ("sum", "implicit_cast", cast_to(pn.int32), "lower kind"),
        ("sum", "predict", set_attrs(axis="rows"), "sum: axis must be"),
        ("sum", "predict", set_attrs(axis=5), "sum: axis 5"),
        ("sum", "predict", set_attrs(axes=0), "'axes' cannot be added"),
        ("sum", "predict", lambda info: info.attrs.pop("axis"), "'axis' cannot be added or rem"),
        ("sum", "execute", set_attrs(axis=0), "already run"),
        ("sum", "predict", set_result(1), "not run yet"),
        ("setitem", "execute", set_result(1), "writes in place"),
        ("add", "predict", lambda info: setattr(info, "out_specs", ()), "read-only"),
        ("add", "predict", lambda info: setattr(info, "args", (1, 2)), "read-only"),
        ("add", "execute", lambda info: setattr(info, "outputs", ()), "read-only"),
        ("add", "predict", lambda info: setattr(info.operands[1], "value", 2), "read-only"),
        ("add", "predict", lambda info: info.casts.clear(), "read-only"),
        ("sum", "predict", lambda info: info.kwargs.update(axis=0), "read-only"),
        (
            "sum",
            "implicit_cast",
            lambda info: (info.kwargs.update(axis=0), cast_to(pn.float64)(info)),
            "read-only",
        ),
    ],
)
def test_an_edit_that_cannot_take_effect_is_an_error(op, stage, edit, message):
    def program():
        x = pn.ones(2, dtype=pn.int8) + 0.5
        x[0] = pn.abs(pn.asarray(3 + 4j))
        return pn.sum(x.reshape(2, 1)[pn.asarray([0, 1])]).item()

    forget_plans()
    with pytest.raises(pn.DispatchError, match=message), editing(op, stage, edit):
        program()
    assert program() == 5 + 1.5


def test_a_call_that_is_not_stopped_cannot_be_cast():
    seen = []
    with pn.observe(seen.append):
        pn.exp(pn.ones(1))
    for info in (seen[-1], pn.explain("exp", pn.ones(1))):
        with pytest.raises(ValueError, match="only while break_on or observe"):
            cast_to(pn.float64)(info)


@pytest.mark.parametrize("stage", [*BEFORE_PREDICT, "predict"])
def test_an_attribute_changes_this_call_alone(stage, twice):
    x = pn.asarray([[1.0, 2.0], [3.0, 4.0]])
    with editing("sum", stage, set_attrs(axis=-1, dtype=pn.float64)):
        total = pn.sum(x)
    assert (total.dtype, total.tolist(), pn.sum(x).tolist()) == (pn.float64, [3, 7], 10)
    with editing("leaky_relu", stage, set_attrs(negative_slope=0.5)):
        assert pn.leaky_relu(-x[0]).tolist() == [-0.5, -1]
    with editing("asarray", stage, set_attrs(dtype=pn.float64)):
        assert pn.asarray([0.1], dtype=pn.float16).tolist() == [0.1]


def test_a_later_edit_keeps_the_earlier_ones():
    with (
        editing("sum", "implicit_cast", cast_to(pn.float16)),
        editing("sum", "mixed_precision", set_attrs(keepdims=True)),
        editing("sum", "predict", set_attrs(axis=0)),
    ):
        assert pn.sum(pn.full((1, 2), 2049.0)).tolist() == [[2048, 2048]]


def test_the_caller_and_later_callbacks_get_a_new_result(twice):
    x, new, seen = pn.zeros(1), pn.ones(3), []
    with pn.record(), editing("exp", "execute", set_result(new)):  # noqa: SIM117
        with editing("exp", "execute", lambda info: seen.extend(info.out_specs)):
            assert pn.exp(x) is new
    assert (seen, pn.exp(x).tolist()) == ([new.spec], [1])


def test_a_gradient_follows_casts_and_attributes():
    gradient = pn.grad(lambda x: pn.sum(pn.leaky_relu(x) + pn.square(x)))
    with editing("leaky_relu", "predict", set_attrs(negative_slope=0.5)):
        assert gradient(pn.asarray([-1.0])).tolist() == [0.5 - 2]
    with editing("square", "signature_cast", cast_to(pn.float16)):
        np.testing.assert_array_equal(gradient(pn.asarray([128.0625])), np.float32([1 + 2 * 128]))


def test_a_result_cannot_be_replaced_where_its_gradient_would_be_lost():
    def set_member(info):
        info.result[0] = pn.ones(1)

    @pn.op(grad={"x": lambda g: g[0]})
    def in_a_list(x: ops.In) -> list[np.ndarray]:
        return [x + 1]

    gradient, x = pn.grad(lambda x: pn.sum(in_a_list(pn.sin(x))[0])), pn.zeros(1)
    for op, edit in [("sin", set_result(x)), (in_a_list.op_def.name, set_member)]:
        with pytest.raises(ValueError, match="a gradient"), editing(op, "execute", edit):
            gradient(x)
    with editing("cos", "execute", set_result(pn.full(1, 5.0))):  # In the backward pass.
        assert gradient(x).tolist() == [5]


def test_an_edit_at_a_breakpoint_inside_a_stage_is_not_cached():
    def trace(frame, event, arg):
        if frame.f_code is pn.pipeline.predict.__code__:
            info = frame.f_locals["info"]
            info.attrs["axis"] = 0
            with contextlib.suppress(ValueError):
                cast_to(pn.float16)(info)

    x, outer = pn.full((1, 2), 2049.0), sys.gettrace()
    forget_plans()
    sys.settrace(trace)
    try:
        edited = pn.sum(x)
    finally:
        sys.settrace(outer)
    assert (edited.tolist(), pn.sum(x).tolist()) == ([2049, 2049], 4098)
