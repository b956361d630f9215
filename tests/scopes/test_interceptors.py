"""The stack of interceptors: its order, what each interceptor sees, and what stays fast."""

import contextvars
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import lines_run, ones, refused
from users_ops import lerp

import ops
import pynative as pn
from ops.errors import DispatchValueError
from pynative.context import Interceptor, current_context, emit
from pynative.events import TrackingLost
from pynative.scopes.base import intercepting

pytestmark = pytest.mark.usefixtures("twice")


class Logging(Interceptor):
    def __init__(self, name, log, extra=lambda: None):
        self.name, self.log, self.extra = name, log, extra

    def call(self, call, proceed):
        self.log.append((self.name, call.op.name))
        self.extra()
        return proceed(call)

    def event(self, event):
        self.log.append((self.name, event))
        self.extra()


def test_a_call_goes_from_the_newest_to_the_oldest_and_only_older_ones_see_an_interceptors_ops():
    x, log = ones(2), []
    old, new = Logging("old", log, lambda: -x), Logging("new", log, lambda: abs(x))
    with intercepting(old), intercepting(new):
        assert (x + x).tolist() == [2, 2]
    assert log == [("new", "add"), ("old", "abs"), ("old", "add")]


def test_nobody_sees_the_ops_of_an_event():
    x, log, event = ones(2), [], TrackingLost("why")
    with intercepting(Logging("old", log)), intercepting(Logging("new", log, lambda: -x)):
        emit(event)
    assert log == [("old", event), ("new", event)]


def test_the_ops_in_a_users_kernel_are_seen():
    @pn.op(replace=True)
    def twice_negated(x):
        return (-pn.asarray(x)).numpy() * -2

    x, log = ones(2), []
    with intercepting(Logging("only", log)):
        twice_negated(x)
    assert [name.rpartition(".")[2] for _, name in log] == ["twice_negated", "asarray", "negative"]


@pytest.mark.parametrize("asks_first", [True, False])
def test_a_call_has_its_plan_its_values_and_its_run_info(asks_first):
    x, seen = ones(2, "int32"), []

    class Asking(Interceptor):
        def call(self, call, proceed):
            if asks_first:
                assert call.info.outputs == ()
            result = proceed(call)
            seen.append((call.plan.out_specs, call.values[0], call.info, result))
            return result

    with intercepting(Asking()), pn.scope("here"):
        y = x * 0.5
    ((specs, first, info, result),) = seen
    assert (specs, info.scope, info.location.file) == ((y.spec,), "here", __file__)
    assert first is x and result is y and info.outputs[0] is y
    assert [cast.target for cast in info.casts] == [pn.float32]


def test_errors_are_the_same_through_an_interceptor():
    class Refusing(Interceptor):
        def call(self, call, proceed):
            if call.op.name == "negative":
                raise DispatchValueError("not today.")
            return proceed(call)

    x = ones(2)
    x[0], -x
    with intercepting(Refusing()):
        with refused(IndexError, "getitem") as caught:
            x[5]
        assert caught.value.run_info.op_name == "getitem"
        with refused(ValueError, "negative: not today."):
            -x
        assert lerp(x, x, weight=1).tolist() == [1, 1]


def test_a_process_wide_interceptor_sees_every_context_once_and_ends_with_its_scope():
    x, log = ones(2), []
    with pn.scope("older"):
        older = contextvars.copy_context()
    with ThreadPoolExecutor(1) as pool:
        with intercepting(Logging("all", log), is_process_wide=True):
            -x
            pool.submit(pn.exp, x).result()
            older.run(pn.sin, x)
            pool.submit(contextvars.copy_context().run, pn.cos, x).result()
        pool.submit(pn.tan, x).result()
        older.run(pn.tan, x)
    assert [name for _, name in log] == ["negative", "exp", "sin", "cos"]


def test_a_breakpoint_on_one_op_leaves_the_others_replayed():
    x = ones(2)
    x + x
    usual = lines_run(lambda: x + x)
    with pn.break_on("conv2d"), pn.scope("inner"):
        x + x
        assert lines_run(lambda: x + x) <= usual + (0 if pn.accelerated else 20)


def test_a_gradient_is_replayed():
    infers = []

    @pn.op(infer=lambda x: infers.append(x) or x, grad={"x": lambda g: -g}, replace=True)
    def negated(x):
        return -x

    assert [pn.grad(negated)(1.0).item() for _ in range(3)] == [-1] * 3
    assert len(infers) == 1


def test_a_recording_inside_an_audit_holds_neither_shadows_nor_reads():
    def step(x):
        with pn.record() as calls:
            y = x @ x
            y.tolist(), np.asarray(y), pn.Tensor(y)
        names.extend(call.op_name for call in calls)
        return y

    names, x = [], pn.full((1, 1), 300.0)
    with pn.record() as outer, pn.autocast(pn.float16):
        report = pn.audit(step, x)
    assert names == [call.op_name for call in outer] == ["matmul"]
    assert report.culprit.op_name == "matmul"
    assert not {"read", "copy"} & set(ops.list_ops())


def test_an_observers_ops_are_not_differentiated_or_refused():
    seen = []

    def loss(x):
        with pn.observe(lambda info: seen.extend(np.asarray(y * 1) for y in info.outputs)):
            return x * x

    assert (pn.grad(loss)(3.0).item(), seen) == (6, [9])


def test_gradients_in_several_threads_at_once():
    w, barrier = pn.Parameter(2.0), threading.Barrier(3)

    def loss(x):
        barrier.wait(10)
        y = pn.grad(lambda z: z**3 * w)(x)
        barrier.wait(10)
        return y

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(pn.grad(loss, 0, w), [1.0, 2.0, 3.0]))
    assert [(x.item(), w.item()) for x, w in found] == [(12, 3), (24, 12), (36, 27)]


def test_a_tape_may_end_at_any_point_of_another_threads_write():
    w = pn.Parameter([1.0, 2.0])

    def write(tape, target):
        entries = itertools.count()
        sys.settrace(lambda *_: tape.tracker.clear() if next(entries) == target else None)
        try:
            y = w * 2 + pn.ones(2)
            y *= w
            y[0] += 1
        finally:
            sys.settrace(None)
        assert y.tolist() == [4, 10]
        return next(entries) > target

    def loss(target):
        (tape,) = current_context().stack.interceptors
        return w.sum(), pool.submit(write, tape, target).result()

    with ThreadPoolExecutor(1) as pool:
        target = 0
        while pn.grad(loss, None, w, has_aux=True)(target)[1]:
            target += 1
    assert target > 50
