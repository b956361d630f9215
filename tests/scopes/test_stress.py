"""Long runs, threads, tasks, processes and interruptions. benchmarks/soak.py runs for longer."""

import asyncio
import gc
import itertools
import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Annotated, Any

import numpy as np
import pytest
from helpers import check, f16, f32, i32, ones, refused
from subprocesses import ROOT, run_python
from users_ops import lerp

import pynative as pn
from ops import In, Input, broadcast
from pynative.context import current_context
from pynative.replay import forget_plans

SOAK = """
import functools, gc, re, sys, ops.spec, pynative.replay.cache, soak

# Caches that have a bound would take thousands of steps to fill, so they are small or emptied.
ops.spec._SPECS_PER_DTYPE = pynative.replay.cache.PLANS_PER_OP = 4
caches = [each for each in gc.get_objects() if type(each) is type(functools.cache(len))]
for _ in soak.soak(getattr(soak, sys.argv[1]), 400):
    for cache in caches:
        if cache.cache_info().maxsize:
            cache.cache_clear()
    re.purge()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    print(sys.getallocatedblocks())
"""


@pytest.mark.parametrize("step", ["new_calls", "new_definition"])
@pytest.mark.slow
def test_memory_stays_flat(step, tmp_path):
    done = run_python("-c", SOAK, step, cwd=tmp_path, path=[ROOT / "benchmarks"])
    assert done.returncode == 0, done.stderr
    _, middle, end = map(int, done.stdout.split())
    assert end - middle < 100  # One object lost in each of those 200 steps would be twice this.


@pytest.fixture
def turmoil(monkeypatch):
    """Caches that evict all the time, and threads that switch often."""
    monkeypatch.setattr("pynative.replay.cache.PLANS_PER_OP", 8)
    monkeypatch.setattr("ops.spec._SPECS_PER_DTYPE", 8)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


# A scope, and in it the dtypes of float32 @ float32 and of int32 + float16.
SCOPES = [
    (nullcontext(), "float32", "float16"),
    (pn.autocast(pn.float16), "float16", "float16"),
    (pn.autocast(pn.float16, level="all"), "float16", "float16"),
    (pn.autocast(pn.float16, rules={"matmul": "float32"}), "float32", "float16"),
    (pn.autocast(pn.float16, keep_float32=["worker*"]), "float32", "float32"),
    (pn.promotion("numpy"), "float32", "float64"),
    (pn.promotion("torch"), "float32", "float16"),
    (pn.observe(lambda info: None), "float32", "float16"),
]


def twice_by_sum(x):
    return x + x


def twice_by_factor(x: In, *, factor: int = 2):
    return x * factor


def twice_by_shift(x: In, unused: In = None, *, shift: int = 1):
    return np.ldexp(x, shift)


DEFINITIONS = [
    (twice_by_sum, broadcast),
    (twice_by_factor, lambda x, factor: x),
    (twice_by_shift, None),
]


class Workshop:
    """A Parameter that counts up, and an op that is defined again and again."""

    def __init__(self):
        self.weight = pn.Parameter(np.zeros((2, 2), np.float32))
        self.written = 0
        self.serials = itertools.count()
        self.define()

    def define(self):
        serial = next(self.serials)
        kernel, infer = DEFINITIONS[serial % len(DEFINITIONS)]
        self.twice = pn.op(kernel, name="stress.twice", infer=infer, replace=True)
        check(
            pn.op(twice_by_sum, name=f"stress.op{serial}", replace=True)(f32([1])), "float32", [2]
        )

    def write(self):
        if self.written < 2000:  # float16 counts exactly to 2048.
            target = self.weight.T if self.written % 2 else self.weight
            target += 1
            self.written += 1

    def work(self, worker, step):
        _, product, mixed = SCOPES[worker]
        rows, least = 1 + (step // 3 + worker) % 12, self.written
        x = f32([[1, 0]] * rows)
        y = x @ (self.weight.T if step % 2 else self.weight)
        assert (y.dtype.name, y.numpy().dtype, y.shape) == (product, product, (rows, 2))
        assert least <= y.numpy().min() <= y.numpy().max() <= self.written + 1
        check(i32([1] * rows) + f16([2]), mixed, [3] * rows)
        assert self.twice(x).tolist() == pn.run_op("stress.twice", x).tolist() == [[2, 0]] * rows
        assert pn.explain(pn.negative, x).scope == f"worker{worker}"


def run_beside(chores, workers):
    """Run each worker once in a thread, while other threads repeat the chores."""
    done = threading.Event()

    def repeat(chore):
        while not done.wait(1e-4):
            chore()

    with ThreadPoolExecutor(len(chores) + len(workers)) as pool:
        repeating = [pool.submit(repeat, chore) for chore in chores]
        try:
            for future in [pool.submit(worker) for worker in workers]:
                future.result()
        finally:
            done.set()
        for future in repeating:
            future.result()


@pytest.mark.usefixtures("turmoil")
@pytest.mark.slow
def test_eight_threads_keep_their_own_scopes():
    shop = Workshop()

    def work(worker):
        with SCOPES[worker][0], pn.scope(f"worker{worker}"):
            for step in range(100):
                shop.work(worker, step)

    run_beside([shop.define, shop.write], [lambda i=i: work(i) for i in range(8)])
    assert shop.written > 0


@pytest.mark.usefixtures("turmoil")
@pytest.mark.slow
def test_eight_tasks_keep_their_own_scopes():
    shop = Workshop()

    async def work(worker):
        with SCOPES[worker][0], pn.scope(f"worker{worker}"):
            for step in range(40):
                shop.work(worker, step)
                await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*map(work, range(8)))

    run_beside([shop.define, shop.write], [lambda: asyncio.run(main())])
    assert shop.written > 0


def at_each_line(call, action):
    """Run `call` once for each line of ours that it passes, with `action` just before that line."""
    for target in itertools.count():
        lines = itertools.count()

        def trace(frame, event, arg, lines=lines, target=target):
            if not frame.f_globals.get("__name__", "").startswith(("pynative", "ops")):
                return None
            if event == "line" and next(lines) == target:
                action()
            return trace

        def traced(trace=trace):
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                return call()
            finally:
                sys.settrace(before)

        yield traced
        if next(lines) <= target:
            return


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(DEFINITIONS, 2)))
def test_an_op_can_be_defined_again_at_any_moment_of_a_replay(old, new):
    x = f32([1, 2])

    def define(kernel, infer):
        twice = pn.op(kernel, name="stress.twice", infer=infer, replace=True)
        twice(x)
        return twice

    twice = define(*old)
    for call in at_each_line(lambda: twice(x), lambda: define(*new)):
        define(*old)
        check(call(), "float32", [2, 4])
        check(twice(x), "float32", [2, 4])


def test_a_write_at_any_moment_of_a_cast_is_seen_by_the_next_call():
    weight, x = pn.Parameter([[0.0]]), f32([[1]])

    def write():
        weight[...] = weight + 1

    with pn.autocast(pn.float16):
        x @ weight
        for call in at_each_line(lambda: x @ weight, write):
            write()
            call()
            check(x @ weight, "float16", weight.tolist())


def test_an_interrupt_at_any_line_of_a_write_leaves_no_stale_cast():
    weight, x = pn.Parameter([[0.0]]), f32([[1]])

    def interrupt():
        raise KeyboardInterrupt

    with pn.autocast(pn.float16):
        weight += 1
        for call in at_each_line(lambda: weight.__iadd__(1), interrupt):
            x @ weight
            with suppress(KeyboardInterrupt):
                call()
            check(x @ weight, "float16", weight.tolist())


def test_an_interrupt_at_any_line_of_a_first_call_leaves_the_caches_sound():
    weight, x = pn.Parameter([[3.0]]), i32([[2]])

    def interrupt():
        raise KeyboardInterrupt

    stopped = 0
    with pn.autocast(pn.float16):
        x @ weight
        mode = current_context()
        for call in at_each_line(lambda: x @ weight, interrupt):
            forget_plans()
            weight[...] = 3.0
            try:
                call()
            except KeyboardInterrupt:
                stopped += 1
            assert current_context() is mode
            check(x @ weight, "float16", [[6]])
    assert stopped > 100


CALLS_TO_INTERRUPT = {
    "an update": lambda x: x.__iadd__(1),
    "a join": lambda x: pn.concat([x, np.ones(2)], axis=np.int8(0)),
    "an index": lambda x: x[1, ...],
    "a store": lambda x: x.__setitem__(slice(1), 2),
    "a shape": lambda x: pn.reshape(x, (-1, 1)),
    "a list": lambda x: pn.asarray([1, 2.5], dtype=np.float32),
    "a user's op": lambda x: lerp(x, x, weight=1),
}
HANDLERS_ERRORS = [RuntimeError, KeyError, AttributeError, TypeError, ValueError, IndexError]


@pytest.mark.parametrize("state", ["first call", "new shape", "replay"])
@pytest.mark.parametrize("name", CALLS_TO_INTERRUPT)
@pytest.mark.slow
def test_a_handlers_exception_arrives_as_it_is_from_any_line(name, state):
    """Python calls a trace function as it does a signal handler, with the frame that it stops."""

    class Everything(*HANDLERS_ERRORS, OverflowError):
        """What every `except` on the way would catch."""

    raised, x = [], ones(4)

    def handler():
        raised.append(Everything())
        raise raised[-1]

    make_call = CALLS_TO_INTERRUPT[name]
    make_call(x)
    for call in at_each_line(lambda: make_call(x), handler):
        if state != "replay":
            forget_plans()
        if state == "new shape":
            make_call(ones(5))
        raised.clear()
        x[...] = 1
        try:
            call()
        except Everything as error:
            assert [error] == raised
            assert not hasattr(error, "__notes__")
        else:
            assert not raised
        assert x.tolist()[1] in (1, 2)
        assert pn.current_run_info() is None


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize("kind", [TimeoutError, *HANDLERS_ERRORS])
def test_a_real_signal_is_never_lost_and_no_write_is_repeated(kind):
    def handler(number, frame):
        raise kind("from the handler")

    def until_interrupted(step, seconds):
        with pytest.raises(kind, match="^.?from the handler.?$") as caught:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            for _ in range(1_000_000):
                step()
        assert type(caught.value) is kind

    small, large, done = ones(3), ones(3_000_000), []
    previous = signal.signal(signal.SIGALRM, handler)
    gc.disable()  # Python itself drops what is raised inside a finalizer.
    try:
        for i in range(30):
            until_interrupted(lambda: pn.concat([small, small])[1], 1e-4 + i * 1e-6)
        until_interrupted(lambda: done.append(large.__iadd__(1)), 0.01)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()
    assert np.unique(large.numpy()).tolist() in ([1 + len(done)], [2 + len(done)])


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ZeroDivisionError, KeyError])
@pytest.mark.parametrize("place", ["infer", "kernel", "observer"])
@pytest.mark.parametrize("calls_before", [0, 2])
def test_an_exception_leaves_scopes_and_caches_sound(error, place, calls_before):
    armed = []

    def trip(here):
        if here in armed:
            raise error

    def infer(target):
        trip("infer")

    @pn.op(infer=infer, replace=True)
    def bump(target: Annotated[Any, Input(write=True)]) -> None:
        target += 1
        trip("kernel")

    weight, x, outside = pn.Parameter([[0.0], [0.0]]), f32([[1, 0]]), current_context()
    watch = pn.observe(lambda info: info.stage == "execute" and trip("observer"))
    with pn.autocast(pn.float16):
        for _ in range(calls_before):
            bump(weight)
        check(x @ weight, "float16", [[calls_before]])
        inside = current_context()
        armed.append(place)
        with pytest.raises(error), pn.scope("a"), watch if place == "observer" else nullcontext():
            bump(weight[:1] if place == "infer" else weight)  # Only a new shape reaches infer.
        armed.clear()
        assert current_context() is inside
        assert pn.current_run_info() is None
        count = calls_before + (place != "infer")
        check(x @ weight, "float16", [[count]])
        bump(weight)
        check(x @ weight, "float16", [[count + 1]])
    assert current_context() is outside


@pn.op
def cube(x):
    return x**3


def test_ops_tensors_and_errors_cross_a_process_pool():
    weight = pn.Parameter([[1.0, 2.0]], name="w")
    tiled = pn.to_format(ones((2, 3), "float16"), "FRACTAL_NZ")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def there(function, *args, **kwargs):
            return pool.submit(function, *args, **kwargs).result(timeout=60)

        check(there(cube, i32([2, 3])), "int32", [8, 27])
        check(there(pn.sum, weight, dtype=pn.float64), "float64", 3)
        check(there(pn.linalg.slogdet, f32([[-1]])).sign, "float32", -1)
        check(there(pn.run_op, "Add", f16([1]), 2), "float16", [3])
        assert there(getattr, weight, "name") == "w"
        assert there(getattr, tiled, "spec") == tiled.spec
        with pn.autocast(pn.float16):  # A scope stays in its process.
            check(there(pn.matmul, weight, weight.T), "float32", [[5]])
        with refused(ValueError, "add", "[2]", "[3]") as caught:
            there(pn.add, ones(2), ones(3))
        assert caught.value.run_info is None
        with refused(np.linalg.LinAlgError, "singular"):
            there(pn.linalg.inv, ones((2, 2)))
        with refused(LookupError, "no op named"):
            there(pn.run_op, "no_such_op")
