"""What every scope shares: it is a context manager, and a decorator of any kind of function."""

import abc
import functools
import inspect
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from ops.errors import DispatchTypeError, shown
from pynative.context import CONTEXT, Context, Frame, Interceptor
from pynative.scopes.frames import newest_frame_of, pop, push, unwind_to

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class _NextEntry(threading.local):
    frame: "Callable[[], Frame | None] | None" = None
    """A weak reference to the frame of the ``with`` statement that is about to enter."""


_next_entry = _NextEntry()


class _InterruptSafeExit:
    """An ``__exit__`` that ends its scope even if an interrupt arrives before its first line.

    A ``with`` statement looks ``__exit__`` up just before it calls ``__enter__``, and holds the
    bound method until the block is over. So the lookup makes the entry's frame, and gives a
    callable whose release pops that frame, unless the call has finished.
    """

    def __get__(self, scope: "Scope[Any] | None", owner: type) -> Callable[..., None]:
        if scope is None:  # As ``contextlib.ExitStack`` looks it up.
            return lambda scope, *exception: _exit(Frame(scope), [], *exception)
        frame = Frame(scope)
        guards: list[object] = []
        bound = functools.partial(_exit, frame, guards)
        guards.append(weakref.ref(bound, lambda _: pop(frame)))
        _next_entry.frame = weakref.ref(frame)
        return bound


def _exit(frame: Frame, guards: list[object], kind: object = None, *_: object) -> None:
    is_own_entry = guards and frame.serial is not None  # A caller may keep and reuse `__exit__`.
    entered = frame if is_own_entry else newest_frame_of(frame.owner)
    if entered is not None:
        pop(entered, is_abandoned=kind is GeneratorExit)
    guards.clear()


class Scope(abc.ABC, Generic[T]):
    """The base of scopes. A scope keeps no state for an entry, so it can be nested or shared."""

    @abc.abstractmethod
    def _open(self, frame: Frame) -> T:
        """Fill in the frame of one entry, and give the value for ``with ... as``.

        Add a cleanup to the frame before making the change that it undoes.
        """

    def __enter__(self) -> T:
        frame = _next_entry.frame and _next_entry.frame()
        _next_entry.frame = None
        if frame is None or frame.owner is not self:  # No ``with`` statement made this call.
            frame = Frame(self)
        value = self._open(frame)
        push(frame)
        return value

    if TYPE_CHECKING:

        def __exit__(self, *exception: object) -> None: ...

    else:
        __exit__ = _InterruptSafeExit()

    def __call__(self, function: F) -> F:
        """Cover the body of a function, a coroutine or a generator."""
        if not callable(function) or isinstance(function, type):
            raise DispatchTypeError(f"a scope decorates a function, not {shown(function)}.")
        for is_of_kind, cover in _KINDS_OF_FUNCTION.items():
            if is_of_kind(function):
                return cast(F, functools.wraps(function)(cover(self, function)))

        @functools.wraps(function)
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = function(*args, **kwargs)
            is_passed_on = any(result is each for each in (*args, *kwargs.values()))
            return result if is_passed_on else _covered_result(self, result)

        return cast(F, plain)


class intercepting(Scope[None]):
    """Push an interceptor. If it is process-wide, it also sees every other thread's calls."""

    def __init__(self, interceptor: Interceptor, *, is_process_wide: bool = False) -> None:
        self._interceptor, self._is_process_wide = interceptor, is_process_wide

    def _open(self, frame: Frame) -> None:
        frame.interceptor, frame.is_process_wide = self._interceptor, self._is_process_wide


def _covered_coroutine(scope: Scope[Any], function: Callable[..., Awaitable[Any]]) -> Any:
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with scope:
            return await function(*args, **kwargs)

    return coroutine


def _covered_generator(scope: Scope[Any], function: Callable[..., Any]) -> Any:
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        steps, body = function(*args, **kwargs), _Body(scope)
        resume, argument = steps.send, None
        try:
            while True:
                callers_context = CONTEXT.get()
                try:
                    body.resume()
                    item = resume(argument)
                finally:
                    try:
                        body.suspend(callers_context)
                    finally:  # No interrupt can arrive before this call.
                        CONTEXT.set(callers_context)
                try:
                    resume, argument = steps.send, (yield item)
                except BaseException as thrown:  # GeneratorExit too: cleanup runs inside.
                    resume, argument = steps.throw, thrown
        except StopIteration as stop:
            return stop.value
        finally:
            body.close()

    return generator


def _covered_async_generator(scope: Scope[Any], function: Callable[..., Any]) -> Any:
    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        steps, body = function(*args, **kwargs), _Body(scope)
        resume, argument = steps.asend, None
        try:
            while True:
                callers_context = CONTEXT.get()
                try:
                    body.resume()
                    item = await resume(argument)
                finally:
                    try:
                        body.suspend(callers_context)
                    finally:
                        CONTEXT.set(callers_context)
                try:
                    resume, argument = steps.asend, (yield item)
                except BaseException as thrown:
                    resume, argument = steps.athrow, thrown
        except StopAsyncIteration:
            return
        finally:
            body.close()

    return async_generator


def _covered_result(scope: Scope[Any], result: Any) -> Any:
    """Cover a returned generator or coroutine, as from a callable object or another decorator."""
    if inspect.isasyncgen(result):
        return _covered_async_generator(scope, lambda: result)()
    is_generator = inspect.isgenerator(result)
    if inspect.iscoroutine(result) or (is_generator and inspect.isawaitable(result)):
        covered = _covered_coroutine(scope, lambda: result)()
        # It may be cancelled before it awaits `result`.
        weakref.finalize(covered, cast(Any, result).close)
        return covered
    if is_generator and inspect.getgeneratorstate(result) == inspect.GEN_CREATED:
        return _covered_generator(scope, lambda: result)()
    return result


_KINDS_OF_FUNCTION: dict[Callable[[object], bool], Callable[..., Any]] = {
    inspect.iscoroutinefunction: _covered_coroutine,
    inspect.isgeneratorfunction: _covered_generator,
    inspect.isasyncgenfunction: _covered_async_generator,
}


class _Body:
    """A generator's scopes, which are pushed over its caller's for each step."""

    def __init__(self, scope: Scope[Any]) -> None:
        frame = Frame(scope)
        scope._open(frame)
        self.frames, self.close = [frame], frame.close

    def resume(self) -> None:
        for frame in self.frames:
            push(frame)

    def suspend(self, callers_context: Context) -> None:
        self.frames = unwind_to(callers_context, CONTEXT.get())
