"""The run-info, and the ways to see it."""

import gc
import inspect
import os
import subprocess
import sys
import weakref
from pathlib import Path

import attrs
import numpy as np
import pytest
from helpers import check, f16, f32, i32, ones, refused, this_line, u8

import ops
import pynative as pn

STAGES = ["implicit_cast", "mixed_precision", "signature_cast", "predict", "execute"]
INFOS = []


@pn.op
def introspective(x, *, depth: int = 0):
    if depth:
        introspective(x, depth=depth - 1)
    INFOS.append(pn.current_run_info())
    return x + 1


def test_explain_gives_every_decision():
    counts, w = ones((4, 8), "int32"), pn.Parameter(ones((8, 2)), name="w")
    with pn.autocast(pn.float16):
        info, line = pn.explain(pn.matmul, counts, w), this_line()
    assert attrs.has(type(info))
    assert not hasattr(info, "__dict__")
    assert (info.op_name, info.op_def, info.stage) == (
        "matmul",
        ops.get_op_def("matmul"),
        "predict",
    )
    assert info.args[1] is w
    assert [spec.dtype for spec in info.inputs] == [pn.float16, pn.float16]
    assert [(c.stage, c.arg, c.source, c.target) for c in info.casts] == [
        ("mixed_precision", "x2", pn.float32, pn.float16),
        ("signature_cast", "x1", pn.int32, pn.float16),
    ]
    assert info.out_specs == (pn.TensorSpec((4, 2), pn.float16),)
    assert not info.outputs
    assert (info.location.file, info.location.line) == (__file__, line)
    assert str(info).splitlines() == [
        f"matmul at test_run_info.py:{line}",
        "  x1  int32[4, 8]    -> float16  signature_cast: shares a dtype group with x2",
        "  x2  float32[8, 2]  -> float16  mixed_precision: Parameter 'w', matmul runs low under "
        "autocast",
        "  out Tensor float16[4, 2]",
    ]


def test_inputs_attrs_and_cast_names():
    info = pn.explain("concat", [f16([1]), f32([1])], axis=0)
    assert info.inputs == ((f32([1]).spec, f32([1]).spec),)
    assert (info.attrs, [cast.arg for cast in info.casts]) == ({"axis": 0}, ["arrays[0]"])
    assert pn.explain(pn.layer_norm, f32([1])).inputs[1:] == (None, None)
    assert not pn.explain(pn.add, f16([1]), 2.0).casts


def test_explain_writes_nothing_and_checks_a_scalars_range():
    x = u8([1])
    pn.explain("assign_add", x, 1)
    check(x, "uint8", [1])
    with refused(OverflowError, "256"):
        pn.explain(pn.add, x.spec, 256)


def test_observe_sees_every_stage_of_every_call(twice):
    x, y, seen = i32([1]), f32([1]), []
    x + y

    def callback(info):
        pn.exp(y)  # Not observed.
        seen.append((info.op_name, info.stage, info.inputs[0].dtype.name, bool(info.outputs)))

    with pn.observe(callback):
        x + y
    x + y
    dtypes = ["int32", "int32", "float32", "float32", "float32"]
    assert seen == [("add", s, d, s == "execute") for s, d in zip(STAGES, dtypes, strict=True)]


def test_nested_observers_all_see(twice):
    x, outer, inner = f32([1]), [], []
    with pn.observe(outer.append), pn.observe(inner.append):
        pn.exp(x)
    assert len(outer) == len(inner) == 5


def test_record_collects_finished_calls(twice):
    x = f32([1, 2])
    with pn.record() as calls, pn.scope("head"):
        _, line = pn.sum(x[x > 1]), this_line()
        with pytest.raises(pn.DispatchError):
            x @ x[:1, None]
    assert [call.op_name for call in calls] == ["greater", "getitem", "sum", "getitem"]
    assert {(call.stage, call.scope) for call in calls} == {("execute", "head")}
    assert (calls[1].location.file, calls[1].location.line) == (__file__, line)
    assert calls[1].out_specs[0].shape == (1,)


def test_a_recording_holds_no_data():
    data, rows = np.ones(4, np.float32), np.array([0, 1])
    alive = [weakref.ref(data), weakref.ref(rows)]
    with pn.record() as calls:
        pn.concat([pn.asarray(data)[rows], data])
        pn.clip(data, min=data)
    del data, rows
    gc.collect()
    assert len(calls) == 4
    assert [ref() for ref in alive] == [None, None]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("add", "predict"), ("exp", "predict")]),
        ({"op": "Add", "stage": "execute"}, [("add", "execute")]),
        ({"op": pn.exp}, [("exp", "predict")]),
        ({"when": lambda info: bool(info.casts)}, [("add", "predict")]),
    ],
)
def test_break_on_stops_where_info_is_a_local(options, expected, monkeypatch, twice):
    x, y, stops = f32([1]), i32([1]), []

    def hook():
        info = inspect.currentframe().f_back.f_locals["info"]
        stops.append((info.op_name, info.stage))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    with pn.break_on(**options):
        pn.exp(x + y)
    assert stops == expected


@pytest.mark.parametrize(("option", "hint"), [({"op": "ad"}, "add"), ({"stage": "x"}, "predict")])
def test_break_on_refuses_what_would_never_stop(option, hint):
    with pytest.raises((ValueError, LookupError), match=hint), pn.break_on(**option):
        pass


def test_current_run_info_belongs_to_the_running_kernel(twice):
    for name in ["first", "second"]:
        INFOS.clear()
        with pn.scope(name):
            _, line = introspective(f32([1]), depth=1), this_line()
        assert [(info.attrs["depth"], info.scope) for info in INFOS] == [(0, name), (1, name)]
        assert INFOS[1].location.line == line
    assert pn.current_run_info() is None


COUNT_STAGE_ENTRIES = """
import sys
import pynative as pn
x, hits = pn.ones(2), []
x + x
sys.setprofile(lambda frame, event, arg: hits.append(frame.f_code.co_filename))
x + x
sys.setprofile(None)
print(any(name.endswith("signature_cast.py") for name in hits))
"""


@pytest.mark.parametrize(("setting", "entered"), [("1", "True"), ("0", "False")])
def test_pynative_debug_turns_replay_off(setting, entered):
    output = subprocess.check_output(
        [sys.executable, "-c", COUNT_STAGE_ENTRIES],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYNATIVE_DEBUG": setting},
        text=True,
    )
    assert output.strip() == entered
