"""Bad input gets an error that names the op and the argument, and nothing is written."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import check, f32, f64, i32, i64, ones, refused, u64

import pynative as pn

M, V = ones((2, 3)), ones(3)

# The op, its arguments and attributes, the error's kind and the words that it must hold.
BAD_CALLS = [
    ("add", (V,), {}, TypeError, ["x2"]),
    ("add", (V, V, V), {}, TypeError, []),
    ("sum", (V,), {"dim": 0}, TypeError, ["dim"]),
    ("add", (V, "1"), {}, TypeError, ["x2", "'1'"]),
    ("add", (None, V), {}, TypeError, ["x1", "None"]),
    ("add", (M, ones(4)), {}, ValueError, ["x1", "x2", "4"]),
    ("add", (u64([1]), i64([1])), {}, TypeError, ["x1", "x2", "uint64", "astype"]),
    ("bitwise_and", (V, V), {}, TypeError, ["x1", "float32"]),
    ("pow", (i32([2]), i32([-1])), {}, ValueError, ["negative"]),
    ("where", (V, V, V), {}, TypeError, ["condition", "float32", "bool"]),
    ("sum", (M,), {"axis": 2}, ValueError, ["axis", "2"]),
    ("sum", (M,), {"axis": (0, -2)}, ValueError, ["axis"]),
    ("sum", (M,), {"axis": 1.0}, TypeError, ["axis"]),
    ("sum", (M,), {"axis": (0, 1.0)}, TypeError, ["axis"]),
    ("sum", (M,), {"keepdims": "yes"}, TypeError, ["keepdims"]),
    ("argmax", (ones(0),), {}, ValueError, []),
    ("matmul", (M, M), {}, ValueError, ["x1", "x2", "3", "2"]),
    ("matmul", (V, 2.0), {}, (TypeError, ValueError), ["x2"]),
    ("reshape", (M, (4, 2)), {}, ValueError, ["shape", "4"]),
    ("reshape", (M, (-1, 0)), {}, ValueError, ["shape"]),
    ("reshape", (M.T, (6,)), {"copy": False}, ValueError, ["copy"]),
    ("permute_dims", (M, (0, 0)), {}, ValueError, ["axes"]),
    ("concat", ([],), {}, ValueError, ["arrays"]),
    ("concat", ([M, V],), {}, ValueError, ["arrays"]),
    ("concat", ([V, "a"],), {}, TypeError, ["arrays[1]"]),
    ("stack", ([V, ones(2)],), {}, ValueError, ["arrays"]),
    ("take", (V, V), {}, TypeError, ["indices", "float32"]),
    ("take", (M, i32([0])), {}, ValueError, ["axis"]),
    ("split", (V, 2), {}, ValueError, ["output_num"]),
    ("split", (V, 0), {}, ValueError, ["output_num"]),
    ("top_k", (V, 4), {}, ValueError, ["k", "4"]),
    ("top_k", (V, -1), {}, ValueError, ["k", "-1"]),
    ("softmax", (V, 1), {}, ValueError, ["axis"]),
    ("layer_norm", (M, ones(2)), {}, ValueError, ["weight"]),
    ("gelu", (V, "fast"), {}, (TypeError, ValueError), ["approximate", "tanh"]),
    ("linear", (M, ones((3, 2))), {}, ValueError, ["weight"]),
    ("linear", (M, M, V), {}, ValueError, ["bias"]),
    ("zeros", ((2, -1),), {}, ValueError, ["shape"]),
    ("zeros", (2.0,), {}, TypeError, ["shape"]),
    ("arange", (0, 1, 0), {}, ValueError, ["step"]),
    ("arange", (float("inf"),), {}, ValueError, []),
    ("assign", (V, M), {}, ValueError, []),
    ("assign", (1.0, 2.0), {}, TypeError, []),
    ("assign", ([1.0], 2.0), {}, TypeError, []),
    ("assign_add", (V, M), {}, ValueError, []),
    ("assign_add", (V, f64([1])), {}, TypeError, ["float32", "float64"]),
    ("assign_divide", (i32([1]), 2), {}, TypeError, ["int32"]),
    ("assign_matmul", (M, ones((3, 1))), {}, ValueError, []),
    ("setitem", (M, 0, ones(2)), {}, ValueError, ["value"]),
]


@pytest.mark.parametrize(("name", "args", "attrs", "kind", "words"), BAD_CALLS)
def test_a_bad_call(name, args, attrs, kind, words, twice):
    with refused(kind, *words) as caught:
        pn.run_op(name, *args, **attrs)
    assert str(caught.value).startswith(f"{name}: ")
    assert caught.value.run_info.op_name == name
    check(M, "float32", np.ones((2, 3)))
    check(V, "float32", np.ones(3))


def test_a_wrong_count_in_a_direct_call_names_the_op_and_the_argument():
    with pytest.raises(TypeError, match=r"add.*x2"):
        pn.add(V)


def test_a_write_that_fails_on_a_value_writes_nothing(twice):
    x = i32([2, 2])
    with refused(ValueError, "pow"):
        x **= i32([3, -1])
    check(x, "int32", [2, 2])


def test_the_run_info_shows_how_far_the_call_came(twice):
    with refused(ValueError) as caught:
        i32([1, 2]) + V
    info = caught.value.run_info
    assert (info.stage, len(info.casts), info.location.file) == ("signature_cast", 1, __file__)
    assert "int32" in str(info)


def test_an_error_can_cross_processes():
    with refused(ValueError) as caught:
        M @ M
    clone = pickle.loads(pickle.dumps(caught.value))
    assert (type(clone), str(clone)) == (type(caught.value), str(caught.value))


@pn.op
def temperamental(x):
    if x[0]:
        raise ValueError("my own words")
    return x


def test_a_users_kernel_keeps_its_exception(twice):
    temperamental(f32([0]))
    with pytest.raises(ValueError, match="my own words") as caught:
        temperamental(f32([1]))
    assert type(caught.value) is ValueError
    (note,) = caught.value.__notes__
    assert "temperamental" in note


def test_a_shadowing_ops_module_is_named(tmp_path):
    (tmp_path / "ops.py").touch()
    code = f"import sys; sys.path.append({str(Path(pn.__file__).parents[1])!r}); import pynative"
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert str(tmp_path / "ops.py") in run.stderr.split("ImportError: ")[-1]
