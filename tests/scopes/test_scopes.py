"""Every scope behaves as a context variable does, as a block and as a decorator."""

import asyncio
import contextvars
import functools
import inspect
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ones

import pynative as pn
from ops.casting import ignore_fp_errors

SEEN = []


def is_observed():
    SEEN.clear()
    pn.exp(ones(1))
    return bool(SEEN)


# How to make each scope, and how to tell that it is in force.
SCOPES = {
    "autocast": (lambda: pn.autocast(pn.float16), lambda: (ones(1) @ ones(1)).dtype == pn.float16),
    "promotion": (lambda: pn.promotion("numpy"), lambda: pn.sqrt([1]).dtype == pn.float64),
    "scope": (lambda: pn.scope("block"), lambda: bool(pn.explain(pn.exp, ones(1)).scope)),
    "observe": (lambda: pn.observe(SEEN.append), is_observed),
}


@pytest.fixture(params=SCOPES)
def kind(request):
    return request.param


@pytest.fixture
def scope(kind):
    return SCOPES[kind][0]()


@pytest.fixture
def active(kind):
    return SCOPES[kind][1]


def test_one_object_nests_and_is_reused(scope, active, twice):
    with scope:
        with scope:
            assert active()
        assert active()
    assert not active()


def test_an_exception_restores_the_outer_state(scope, active, twice):
    with pytest.raises(KeyError), scope:
        raise KeyError
    assert not active()


def test_a_running_thread_is_untouched(scope, active):
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(active).result()
        with scope:
            assert not pool.submit(active).result()


def test_threads_share_one_object_and_leave_in_any_order(scope, active):
    entered, left = threading.Event(), threading.Event()

    def other():
        with scope:
            entered.set()
            assert left.wait(10)
            inside = active()
        return inside, active()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with scope:
            future = pool.submit(other)
            assert entered.wait(10)
        after = active()
        left.set()
        assert (after, future.result()) == (False, (True, False))


def test_a_task_inherits_the_scope_it_was_made_in(scope, active):
    async def probe():
        return active()

    async def main():
        before = asyncio.create_task(probe())
        with scope:
            inside = asyncio.create_task(probe())
            return await before, await inside

    assert asyncio.run(main()) == (False, True)


def test_decorating_a_function(scope, active, twice):
    @scope
    def countdown(n):
        """Kept."""
        return active() and (n == 0 or countdown(n - 1)) and active()

    assert countdown(2)
    assert not active()
    assert (countdown.__name__, countdown.__doc__) == ("countdown", "Kept.")


def test_decorating_a_coroutine(scope, active, twice):
    @scope
    async def covered():
        await asyncio.sleep(0)
        return active()

    async def bare():
        return active()

    async def main():
        return await asyncio.gather(covered(), bare(), covered()), await covered(), active()

    assert inspect.iscoroutinefunction(covered)
    assert asyncio.run(main()) == ([True, False, True], True, False)


def test_decorating_a_generator(scope, active, twice):
    @scope
    def steps():
        sent = yield active()
        try:
            yield sent, active()
        except KeyError:
            yield "caught", active()
        return "done"

    assert inspect.isgeneratorfunction(steps)
    run = steps()
    assert (next(run), active()) == (True, False)
    assert (run.send(7), active()) == ((7, True), False)
    assert (run.throw(KeyError()), active()) == (("caught", True), False)
    with pytest.raises(StopIteration, match="done"):
        next(run)


def test_a_generators_cleanup_is_covered(scope, active):
    cleanup = []

    @scope
    def steps():
        try:
            yield
        finally:
            cleanup.append(active())

    run = steps()
    next(run)
    run.close()
    assert (cleanup, active()) == ([True], False)


def test_a_block_inside_a_decorated_generator_stays_inside(scope, active):
    @pn.scope("outer")
    def steps():
        with scope:
            yield active()
            yield active()

    assert [(inside, active()) for inside in steps()] == [(True, False)] * 2


def test_decorating_an_async_generator(scope, active):
    @scope
    async def steps():
        yield active()
        await asyncio.sleep(0)
        yield active()

    async def main():
        return [(inside, active()) async for inside in steps()]

    assert asyncio.run(main()) == [(True, False)] * 2


def test_scope_names_join_with_dots():
    with pn.scope("encoder"), pn.scope("block.6"):
        assert pn.explain(pn.exp, ones(1)).scope == "encoder.block.6"


def test_different_scopes_combine(twice):
    with pn.autocast(pn.float16), pn.promotion("numpy"), pn.scope("a"):
        assert (ones(1) @ ones(1)).dtype == pn.float16
        assert (ones(1, "int32") + ones(1)).dtype == pn.float64


def test_a_closed_recording_takes_no_more():
    async def late():
        pn.exp(ones(1))

    async def main():
        with pn.record() as calls:
            task = asyncio.create_task(late())
        await task
        return len(calls)

    assert asyncio.run(main()) == 0


def suspended_in(scope):
    def steps():
        with scope:
            yield

    generator = steps()
    next(generator)
    return generator


def in_a_kernel(generator):
    """The garbage collector may run there, and a built-in's kernel has a context of its own."""
    ignore_fp_errors().run(generator.clear)


def in_an_observer(generator):
    with pn.observe(lambda info: generator.clear()):
        pn.ones(1)


def in_a_thread(generator):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(generator.clear).result()


def resumed_in_a_thread(generator):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, generator[0]).result()


def in_a_copy_of_the_context(generator):
    contextvars.copy_context().run(generator.clear)


@pytest.mark.parametrize(
    "end",
    [
        list.clear,
        in_a_kernel,
        in_an_observer,
        in_a_thread,
        resumed_in_a_thread,
        in_a_copy_of_the_context,
    ],
)
def test_a_suspended_generators_scope_ends_wherever_it_is_left(end, scope, active):
    generator = [suspended_in(scope)]
    assert active()
    with pn.device("meta"):
        end(generator)
        assert pn.ones(1).device == "meta"
        with pn.device("cpu"):
            assert not active()
    assert not active()


def test_a_generator_ends_its_own_entry_into_a_shared_scope(scope, active):
    with ThreadPoolExecutor(1) as pool:
        generator = pool.submit(suspended_in, scope).result()
        with scope:
            generator.close()
            assert active()
        assert (active(), pool.submit(active).result()) == (False, False)


def test_a_scope_can_be_left_before_a_generator_inside_it(scope, active):
    with scope:
        generator = suspended_in(pn.device("meta"))
    assert pn.ones(1).device == "meta"
    generator.close()
    assert (active(), pn.ones(1).device) == (False, "cpu")


def hidden(function):
    return functools.wraps(function)(lambda: function())


def as_object(function):
    return type("Callable", (), {"__call__": staticmethod(function)})()


@pytest.mark.parametrize("disguise", [hidden, as_object])
def test_a_body_that_runs_after_the_call_is_covered(disguise, scope, active):
    async def coroutine():
        await asyncio.sleep(0)
        return active()

    def generator():
        yield active()

    async def async_generator():
        yield active()

    async def main():
        steps = [(inside, active()) async for inside in scope(disguise(async_generator))()]
        return await scope(disguise(coroutine))(), steps

    assert asyncio.run(main()) == (True, [(True, False)])
    assert [(inside, active()) for inside in scope(disguise(generator))()] == [(True, False)]


def test_a_returned_coroutine_or_generator_keeps_its_ways(scope, active):
    @types.coroutine
    def old_style():
        yield
        return active()

    async def main():
        return await scope(hidden(old_style))()

    assert asyncio.run(main())
    scope(hidden(main))().close()  # With no warning that `main` was never awaited.
    generator = (each for each in [1])
    assert scope(lambda given: given)(generator) is generator


def test_a_scope_that_is_never_left_dies_with_its_context():
    def callback(info): ...

    reference = weakref.ref(callback)
    contextvars.copy_context().run(pn.observe(callback).__enter__)
    del callback
    assert reference() is None


def test_a_saved_exit_method_can_be_called_again():
    scope, x = pn.autocast(pn.float16), pn.ones((1, 1))
    enter, leave = scope.__enter__, scope.__exit__
    for _ in range(2):
        enter()
        assert (x @ x).dtype is pn.float16
        leave(None, None, None)
        assert (x @ x).dtype is pn.float32
