"""A kernel of a user's may not write an input that is not marked `write`."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import numpy as np
import pytest
from helpers import check, f32, full_pipeline, peak_of, refused
from random_writes import KINDS

import pynative as pn
from ops import Array, In, Input
from pynative.backend.cpu import guarding


def bump_first(array):
    """Writes through the address, as native code does."""
    ctypes.c_float.from_address(array.ctypes.data).value += 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_kernel_that_gets_past_the_read_only_flag_is_refused_and_undone(kind):
    @pn.op(infer=lambda x: x, replace=True)
    def bump(x: In) -> Array:
        bump_first(x)
        return x

    x = KINDS[kind][0](np.zeros((1, 2), np.float32))
    for _ in range(2):
        with refused(TypeError, "wrote to x"):
            bump(x).tolist()
        assert x.tolist() == [[0, 0]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.frombuffer(bytes(bytearray(8)), np.float32),
        lambda: pn.zeros((2, 4))[:, ::-2],
        lambda: pn.broadcast_to(pn.zeros(2, dtype=pn.complex128), (3, 2)),
    ],
)
def test_every_input_is_guarded_even_if_the_kernel_then_fails(make):
    @pn.op(replace=True)
    def bump_last(*xs: In, fails: bool) -> Array:
        bump_first(xs[-1])
        return 1 / 0 if fails else xs[0]

    x = pn.asarray(make())
    with pytest.raises(ZeroDivisionError):
        bump_last(x.copy(), x, fails=True)
    with refused(TypeError, "wrote to xs"):
        bump_last(x.copy(), x, fails=False)
    assert not pn.any(x)


def test_an_input_may_change_if_it_is_also_a_written_input(twice):
    @pn.op(replace=True)
    def add_into(x: Annotated[Any, Input(write=True)], y: In) -> None:
        x += y

    x = f32([1, 2])
    add_into(x, x)
    check(x, "float32", [2, 4])


def test_another_threads_write_to_a_parameter_is_not_blamed_on_the_kernel():
    w = pn.Parameter([0.0])
    started, may_finish, finished = (threading.Event() for _ in range(3))

    @pn.op(replace=True)
    def slow_write(x: Annotated[Any, Input(write=True)]) -> None:
        started.set()
        may_finish.wait()
        x += 1
        started.set()
        finished.wait()

    @pn.op(replace=True)
    def during(x: In, *, work: Any) -> Array:
        work()
        return x

    def let_it_write():
        started.clear()
        may_finish.set()
        started.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(slow_write, w)
        started.wait()
        during(w, work=let_it_write)
        finished.set()
    with ThreadPoolExecutor(1) as pool, full_pipeline():
        during(w, work=lambda: pool.submit(pn.assign, w, 5).result())
    assert w.tolist() == [5]


def test_an_input_past_the_limit_is_not_copied(monkeypatch):
    monkeypatch.setattr(guarding, "LARGEST_CHECKED", 2**20)

    @pn.op(replace=True)
    def first(x: In) -> Array:
        return x[0]

    large, broadcast = pn.zeros(2**18 + 1), pn.broadcast_to(pn.zeros(()), (2**18,))
    assert peak_of(lambda: (first(large), first(broadcast))) < 2**19


def test_each_new_shape_is_checked_too_but_only_its_small_inputs_are_copied():
    @pn.op(infer=lambda x, where: where, replace=True)
    def bump_at(x: In, where: Annotated[Any, Input(group=None)]) -> Array:
        if where.size:
            bump_first(x)
        return where

    x, large, nowhere = pn.zeros(2), pn.zeros(2**18 + 1), pn.arange(0)
    bump_at(x, nowhere)
    with refused(TypeError, "wrote to x"):
        bump_at(x, pn.arange(1))
    assert peak_of(lambda: bump_at(large, nowhere)) < 2**19
