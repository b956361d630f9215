"""What every scope shares: it is a context manager, and a decorator of any kind of function."""

import abc
import functools
import inspect
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Generic, TypeVar, cast

from ops.errors import DispatchTypeError, reraise_if_from_signal, shown
from pynative.mode import MODE, Layer, lift_to, pop, push

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Scope(abc.ABC, Generic[T]):
    """The base of scopes. It keeps no state for an entry, so it can be nested or shared."""

    _has_met_a_generator = False  # Until it has, leaving need not look at the caller's frame.

    @abc.abstractmethod
    def _open(self) -> Layer:
        """The layer for one entry."""

    def __enter__(self) -> T:
        layer = self._open()
        layer.generator = _calling_generator()
        if layer.generator is not None:
            self._has_met_a_generator = True
        push(layer)
        return layer.value  # type: ignore[no-any-return]

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        generator = _calling_generator() if self._has_met_a_generator else None
        pop(self, generator, kind is GeneratorExit)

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


def _calling_generator() -> int | None:
    """The ``id`` of the frame that enters or leaves a scope, if that frame can be suspended."""
    try:
        frame = sys._getframe(2)
    except ValueError as error:  # No Python code made the call, as when `atexit` did.
        reraise_if_from_signal(error)
        return None
    return id(frame) if frame.f_code.co_flags & _SUSPENDS else None


def _covered_coroutine(scope: Scope[Any], function: Callable[..., Awaitable[Any]]) -> Any:
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with scope:
            return await function(*args, **kwargs)

    return coroutine


def _covered_generator(scope: Scope[Any], function: Callable[..., Any]) -> Any:
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        steps, body = function(*args, **kwargs), _Body(scope._open())
        resume, argument = steps.send, None
        try:
            while True:
                with body:
                    item = resume(argument)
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
        steps, body = function(*args, **kwargs), _Body(scope._open())
        resume, argument = steps.asend, None
        try:
            while True:
                with body:
                    item = await resume(argument)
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
    """A generator's scopes: laid over its caller's at each step, and lifted at each yield."""

    def __init__(self, layer: Layer) -> None:
        self.layers = [layer]
        self.close = layer.close or (lambda: None)

    def __enter__(self) -> None:
        self.callers_mode = MODE.get()
        for layer in self.layers:
            push(layer)

    def __exit__(self, *exception: object) -> None:
        self.layers = lift_to(self.callers_mode)
