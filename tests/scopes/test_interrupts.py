"""Ctrl-C at any function entry leaves no state behind."""

import contextlib
import sys

import numpy as np
import pytest
from interrupts import dispatcher_state, interrupted_at_each_entry

import pynative as pn

w, x = pn.Parameter([[1.0], [2.0]], name="w"), pn.ones((1, 2))
counter = pn.zeros(1)


def bare_autocast():
    with pn.autocast(pn.float16):
        x @ w


def nested_scopes():
    with pn.scope("a"), pn.promotion("torch"), pn.device("meta"), pn.record():
        pn.ones(1)


def a_failing_block():
    with contextlib.suppress(ValueError), pn.autocast(pn.float16), pn.observe(repr):
        raise ValueError


@pn.autocast(pn.float16)
def decorated():
    return x @ w


@pn.scope("steps")
def steps():
    with pn.promotion("torch"):
        yield
        yield


def loss():
    return pn.sum(decorated())


def with_constants_and_writes(y):
    y = y * (pn.ones(2) + 1)
    y *= y[0]
    return y.sum()


def overflowing_step():
    counter.__iadd__(1)
    return (x * 1e5) @ w


def tune():
    pn.tune_autocast(lambda: counter.__iadd__(1) * 0 + x @ w)


def slow(call):
    return pytest.param(call, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "call",
    [
        bare_autocast,
        nested_scopes,
        a_failing_block,
        decorated,
        lambda: list(steps()),
        pn.grad(loss, None, w),
        lambda: pn.vjp(pn.exp, x)[1](x),
        lambda: pn.grad(pn.grad(lambda y: y**3))(2.0),
        lambda: pn.grad(with_constants_and_writes)(x),
        lambda: pn.audit(lambda: x),
        slow(lambda: pn.audit(pn.autocast(pn.float16)(overflowing_step))),
        slow(lambda: pn.audit(pn.grad(loss, None, w))),
    ],
)
def test_no_state_is_left(call):
    before, count = dispatcher_state(), 0
    for _ in interrupted_at_each_entry(call):
        count += 1
        assert dispatcher_state() == before, f"after entry {count}"
        assert (x @ w).dtype is pn.float32
        np.asarray(x * w.T)  # A tape that was left open would refuse this.
    assert count > 15


def test_the_casts_of_an_interrupted_autocast_are_dropped():
    for _ in interrupted_at_each_entry(bare_autocast):
        assert w._storage.cache == {}


def test_an_interrupt_on_the_return_from_any_c_call_leaves_no_scope_of_a_generator():
    """Python delivers signals there too."""
    before, target, count = dispatcher_state(), 0, 1

    def profile(frame, event, arg):
        nonlocal count
        if event == "c_return" and frame.f_code.co_name in ("generator", "suspend"):
            count += 1
            if count == target:
                raise KeyboardInterrupt

    while count >= target:
        target, count = target + 1, 0
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(profile)
            list(steps())
        sys.setprofile(None)
        assert dispatcher_state() == before, f"after call {target}"
    assert target > 5


@pytest.mark.slow
def test_an_interrupted_tuner_undoes_its_writes():
    counter[...] = 0
    before = dispatcher_state()
    for count, _ in enumerate(interrupted_at_each_entry(tune)):
        assert (dispatcher_state(), counter.item()) == (before, 0), f"after entry {count}"
    assert count > 500
