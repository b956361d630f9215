"""Recordings: printing, filtering, `why`, the summary of casts, and `compare_rules`."""

import contextlib
import gc
import inspect
import weakref

import numpy as np
import pytest
from helpers import f16, f32, i8, i32, i64, ones, refused, u8
from scope_patterns import SCOPE_PATTERNS, in_scopes

import pynative as pn
from pynative.debug.cast_summary import holds_every


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_why_finds_the_first_promotion_and_not_the_later_ones():
    x, w = ones((2, 3)), pn.Parameter(ones((3, 3)))
    with pn.record() as calls:
        scale = pn.asarray(np.ones(3))
        line = next_line()
        h = pn.exp(x) * scale
        y = pn.tanh(h @ w)[0]
        y += 1
    why = calls.why(y)
    assert (why.dtype, why.call.op_name, why.argument) == (pn.float64, "multiply", "x2")
    assert why.location == (__file__, line)
    assert f"test_recordings.py:{line}" in str(why)
    assert "x2 comes from asarray" in str(why)
    assert "then matmul" in str(why)


@pytest.mark.parametrize(
    ("compute", "op", "words"),
    [
        (lambda: pn.astype(f32([1]), pn.float64) + f32([1]), "astype", "dtype=float64"),
        (lambda: pn.zeros(2, dtype=pn.float16)[0], "zeros", "dtype=float16"),
        (lambda: i32([1]) * 2.5 + 1, "multiply", "x2 is a Python float"),
        (lambda: -(i8([1]) + u8([1])), "add", "x1 from int8 and x2 from uint8"),
        (lambda: pn.exp(i32([1])) * 2, "exp", "default float"),
        (lambda: pn.sum(i8([1])) + 1, "sum", "gives int64 for int8"),
        (lambda: pn.ones(2) * 2, "ones", "default"),
        (lambda: pn.top_k(f32([1]), 1).indices, "top_k", "gives int64"),
        (pn.autocast(pn.float16)(lambda: f32([1]) @ f32([1]) + 1), "matmul", "autocast"),
    ],
)
def test_why_names_each_kind_of_rule(compute, op, words):
    with pn.record() as calls:
        y = compute()
    assert calls.why(y).call.op_name == op
    assert words in calls.why(y).rule


def test_why_works_in_nested_and_filtered_recordings():
    with pn.record() as outer:
        x = f32([1]) + np.ones(1)
        with pn.record() as inner:
            y = -x
    assert outer.filter(op="negative").why(y).call.op_name == "add"
    assert inner.why(y).call.op_name == "negative"
    with refused(ValueError, "no call in this recording"):
        inner.why(x)
    with refused(TypeError, "why", "Tensor"):
        inner.why(np.ones(1))


def test_filters_take_aliases_patterns_and_the_scopes_below():
    x = f32([1])
    with pn.record() as calls:
        for name in ("enc", "enc.0", "encoder"):
            with pn.scope(name):
                -(x + x)
    assert [call.scope for call in calls.filter(op="Add", scope="enc")] == ["enc", "enc.0"]
    assert len(calls.filter(scope="*.0")) == 2
    with refused(ValueError, "filter", "'add'"):
        calls.filter(op="ad")


def test_a_short_recording_lists_its_calls_and_a_long_one_is_summarised():
    with pn.record() as calls:
        for _ in range(1200):
            i8([1]) + f16([1])
    assert "int8[1] -> float16, float16[1]" in str(calls[:2])
    assert len(str(calls[:2]).splitlines()) == 4
    assert len(str(calls).splitlines()) == 4
    assert "1,200" in str(calls)


def test_casts_are_counted_by_line_costliest_first():
    with pn.record() as calls:
        for _ in range(3):
            i64([1, 2]) + f16([1])
        ones(100) * np.ones(1)
        i8([1]) + f16([1])
    assert [(row.count, row.bytes, row.note) for row in calls.casts()] == [
        (1, 800, "upcast to float64"),
        (3, 12, "can lose values"),
        (1, 2, ""),
    ]


@pytest.mark.parametrize("source", ["bool", "int8", "uint8", "int16", "uint16", "float16"])
@pytest.mark.parametrize("target", ["int16", "int32", "float16", "float32", "complex64"])
def test_a_cast_is_marked_lossy_if_some_value_does_not_survive(source, target):
    bits = np.arange(2 if source == "bool" else 2 ** (8 * np.dtype(source).itemsize))
    values = bits.astype(f"u{np.dtype(source).itemsize}").view(source)
    values = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        survive = (values.astype(target).astype(complex) == values.astype(complex)).all()
    assert holds_every(getattr(pn, target), getattr(pn, source)) == survive


def test_past_its_limit_a_recording_says_what_it_dropped():
    with pn.record(limit=2) as calls:
        for _ in range(5):
            -f32([1])
    assert (len(calls), calls.dropped) == (2, 3)
    assert "3 negative" in str(calls)
    with refused(ValueError, "record", "limit"):
        pn.record(limit=-1)


def test_a_recording_keeps_no_array_alive():
    data = np.ones(4)
    alive = weakref.ref(data)
    with pn.record() as calls:
        pn.asarray(data)[data > 0]
        pn.concat([data, pn.asarray(data)])
    del data
    gc.collect()
    assert (alive(), len(calls)) == (None, 4)


def test_a_run_info_is_text_in_a_notebook():
    with pn.scope("<script>"):
        assert "&lt;script&gt;" in pn.explain("exp", 1.0)._repr_html_()


def test_compare_rules_lists_first_partings_and_errors_once():
    def model(x, scale):
        for _ in range(3):
            y = x * scale
        x += 1
        return (y + 1) * 1j

    x, first = f16([1]), model.__code__.co_firstlineno
    parting, error = pn.compare_rules(model, x, f32(2))
    assert (parting.location.line, error.location.line) == (first + 2, first + 4)
    assert parting.outcomes == {"torch": "float16", "mindspore": "float32"}
    assert error.outcomes["torch"] == "complex64"
    assert error.outcomes["mindspore"].startswith("refuses")
    assert x.item() == 1


def test_compare_rules_is_empty_where_they_agree_and_checks_its_arguments():
    assert not pn.compare_rules(pn.exp, f32([1]), rules=("numpy", "torch", "strict"))
    with refused(ValueError, "compare_rules", "'torch'"):
        pn.compare_rules(pn.exp, 1.0, rules=("troch", "numpy"))
    with refused(ValueError, "two rule sets"):
        pn.compare_rules(pn.exp, 1.0, rules=["torch"])
    with pytest.raises(ZeroDivisionError):
        pn.compare_rules(lambda: 1 / 0)


def test_why_prefers_the_path_that_holds_a_promotion():
    w, b = pn.Parameter(np.eye(2)), pn.Parameter(np.zeros(2))
    with pn.record() as calls:
        h = ones((2, 2)) @ w
        y = b + pn.Parameter(pn.astype(pn.tanh(b + h), pn.float64)) @ w
    assert calls.why(y).call is calls[0]


def test_a_recording_keeps_no_nested_tuple():
    with pn.record() as calls:
        pn.asarray((((1.0,) * 30,) * 30,) * 30)
    assert len(repr(calls[0].args)) < 1000


def test_compare_rules_sees_numpy_scalars_and_not_what_follows_from_them():
    def model(x):
        y = x / np.sqrt(64)
        return pn.astype(x, y.dtype) + y

    (only,) = pn.compare_rules(model, f16([1]), rules=("torch", "numpy"))
    assert only.outcomes == {"torch": "float16", "numpy": "float64"}


def test_compare_rules_sees_a_caught_error_and_survives_a_failed_check():
    def model(a, b):
        with contextlib.suppress(TypeError):
            a = a + b
        assert a.dtype is pn.int32

    (only,) = pn.compare_rules(model, ones(1, "uint16"), i32([1]), rules=("torch", "numpy"))
    assert only.outcomes["torch"].startswith("refuses")
    with refused(ValueError, "no op"):
        pn.compare_rules(lambda: None)


def test_nested_recordings_agree_on_an_array_that_came_from_outside():
    with pn.record() as outer, pn.record() as inner:
        y = f32([1]) + pn.asarray(np.ones(1))
    assert str(outer.why(y)) == str(inner.why(y))
    assert "x2 comes from asarray" in str(inner.why(y))


def test_why_knows_the_argument_of_a_later_gradient():
    with pn.record() as calls:
        half = pn.ones(2).astype(pn.float16)
    _, why = pn.grad(lambda x: (x.sum(), calls.why(x)), has_aux=True)(half)
    assert why.call.op_name == "astype"


@pytest.mark.parametrize(
    ("op", "dtype", "decides"),
    [
        (pn.argmax, "int64", True),
        (pn.argsort, "int64", True),
        (lambda x: x == x, "bool", True),
        (pn.max, "int64", False),
        (pn.sum, "int64", False),
        (lambda x: x & x, "bool", False),
        (lambda x: x[x], "int64", False),
        (lambda x: pn.take(x, x), "int64", False),
        (lambda x: pn.where(x, x, x), "bool", False),
        (lambda x: pn.concat([x, x]), "float32", False),
    ],
)
def test_why_stops_at_an_op_whose_dtype_does_not_depend_on_its_input(op, dtype, decides):
    with pn.record() as calls:
        y = op(pn.zeros(2, dtype=dtype))
    assert calls.why(y).call is calls[-1 if decides else 0]


@pytest.mark.parametrize(("pattern", "expected"), SCOPE_PATTERNS.items())
def test_a_scope_starts_at_the_top_or_else_further_down(pattern, expected):
    assert [call.scope for call in in_scopes().filter(scope=pattern)] == expected


def test_a_part_of_a_recording_reads_a_scope_as_the_whole_does():
    assert len(in_scopes().filter(scope="model").filter(scope="norm")) == 0
