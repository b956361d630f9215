"""What every scope shares: it is a context manager, and a decorator of any kind of function."""

import abc
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Generic, TypeVar, cast

from ops.errors import DispatchTypeError, shown
from pynative.mode import MODE, Layer, pop, push

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Scope(abc.ABC, Generic[T]):
    """It holds no state of an entry, so one object can be entered twice, or by two threads."""

    @abc.abstractmethod
    def _open(self) -> Layer:
        """The layer for one entry."""

    def __enter__(self) -> T:
        layer = self._open()
        push(layer)
        return cast(T, layer.value)

    def __exit__(self, *exception: object) -> None:
        pop(self)

    def __call__(self, function: F) -> F:
        """Cover the body of a function, a coroutine or a generator."""
        if not callable(function) or isinstance(function, type):
            raise DispatchTypeError(f"a scope decorates a function, not {shown(function)}.")

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            steps, body = function(*args, **kwargs), _Body(self._open())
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

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            steps, body = function(*args, **kwargs), _Body(self._open())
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

        wrappers: dict[Callable[[object], bool], Callable[..., Any]] = {
            inspect.iscoroutinefunction: coroutine,
            inspect.isgeneratorfunction: generator,
            inspect.isasyncgenfunction: async_generator,
        }
        wrapper = next((each for test, each in wrappers.items() if test(function)), plain)
        return cast(F, functools.wraps(function)(wrapper))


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
        mode, self.layers = MODE.get(), []
        while mode is not self.callers_mode and mode.layer and mode.outer:
            self.layers.insert(0, mode.layer)
            mode = mode.outer
        MODE.set(self.callers_mode)
