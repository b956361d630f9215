"""A repeated call is recorded without its stages, and reads as if they had run."""

import contextlib
import copy

import attrs
import numpy as np
import pytest
from samples import SAMPLES, split_sample

import pynative as pn
from pynative.debug.repeats import Repeat


def described(calls):
    """Every field but the clock, with positions in place of serials."""
    positions = {call.serial: i for i, call in enumerate(calls)}
    left_out = {"serial", "started", "duration", "operands", "bound"}
    return [
        (
            {
                name: repr(getattr(call, name))
                for name in attrs.fields_dict(type(call)).keys() - left_out
            },
            [(x.name, x.given, x.spec, positions.get(x.value)) for x in call.operands],
            call.inputs,
        )
        for call in calls
    ]


def count_of_repeats(program):
    """Run a program with and without the stages, and check that the recordings agree."""
    found = []
    for scope in (pn.observe(lambda info: None), contextlib.nullcontext()):
        with scope, pn.record() as calls:
            program()
        count = sum(isinstance(each, Repeat) for each in calls._calls)
        found.append(described(calls))
    assert found[0] == found[1]
    return count


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_every_op(name):
    def program():
        for sample in SAMPLES[name]:
            for _ in range(3):
                args, kwargs = split_sample(copy.deepcopy(sample))
                with pn.autocast(pn.float16):
                    pn.run_op(name, *args, **kwargs)

    count_of_repeats(program)


def test_calls_that_differ_only_in_what_a_plan_ignores():
    a, b, plain = pn.Parameter(np.eye(2), name="a"), pn.Parameter(np.eye(2), name="b"), pn.eye(2)

    def program():
        for step in range(3):
            for pattern in ("one", "o*", "two"):
                with pn.autocast(pn.float16, keep_float32=[pattern]), pn.scope("one"):
                    for weight in (a, b, a.T, plain.astype(pn.float64)):
                        weight @ weight
            with pn.scope(f"step{step}"):
                x = pn.ones(2 + step % 2) * step
                x += 0.5
                pn.leaky_relu(x, negative_slope=step % 2 / 4)
                pn.clip(x, max=1).astype(pn.float32, copy=False)
                pn.nonzero(x > 1)
                pn.grad(lambda x: pn.sum(x * x))(x)
                pn.concat([x, x])[step]

    assert count_of_repeats(program) > 30


def test_a_call_is_built_once_and_why_goes_through_repeats():
    with pn.record() as calls:
        x = pn.ones(2) + np.ones(2)
        for _ in range(5):
            x = x + x
    assert isinstance(calls._calls[-1], Repeat)
    assert calls[-1] is calls[-1] is list(calls)[-1] is calls[2:][-1]
    assert calls.why(x).step.call is calls[1]


def test_two_open_recordings_both_know_a_repeated_call():
    with pn.record() as outer, pn.record() as inner:
        for _ in range(4):
            x = pn.ones(2) + 1
    assert outer.why(x).step.call.serial == inner.why(x).step.call.serial


def test_a_recording_is_indexed_like_a_list():
    x = pn.ones(2)
    with pn.record() as calls:
        for _ in range(3):
            pn.negative(x)
    assert calls[-1] is calls[2] is calls[1:][1]
    with pytest.raises(IndexError, match="list index"):
        calls[3]
    with pytest.raises(TypeError, match="list indices"):
        calls["negative"]
