"""The errors of a refused call. Each is also the built-in error that Python code expects."""

import contextlib
import inspect
import reprlib
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np


class DispatchError(Exception):
    """A call, a definition or a scope that was refused. Nothing has been written.

    Rules raise it without knowing the op. The pipeline then puts the op's name in front of the
    message and sets ``run_info`` to the call as it stood.
    """

    run_info: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The run-info holds the call's data and its kernel, so it stays in this process.
        state = {name: value for name, value in vars(self).items() if name != "run_info"}
        return type(self), self.args, state


class DispatchTypeError(DispatchError, TypeError):
    """An argument of the wrong kind or dtype."""


class DispatchValueError(DispatchError, ValueError):
    """A shape or a value that does not fit."""


class DispatchOverflowError(DispatchError, OverflowError):
    """A Python int that its dtype cannot hold."""


class DispatchIndexError(DispatchError, IndexError):
    """An index that is out of bounds, or is no index."""


class AxisError(DispatchValueError, DispatchIndexError):
    """An axis that the tensor does not have. Like NumPy's, it is of both kinds."""


class LinAlgError(DispatchValueError, np.linalg.LinAlgError):
    """A matrix that does not allow what was asked. Code written for NumPy catches it too."""


class DispatchMemoryError(DispatchValueError, MemoryError):
    """A result too large to allocate."""


class MissingExtraError(DispatchTypeError, ImportError):
    """Data that needs an optional package."""


class ExchangeError(DispatchValueError, BufferError):
    """Data that cannot cross DLPack. The standard asks for a BufferError."""


class NotDLPackError(DispatchTypeError, AttributeError):
    """An object that does not speak DLPack. The standard asks for an AttributeError."""


class DefinitionError(DispatchTypeError, DispatchValueError):
    """An op whose definition contradicts itself, its kernel or the registry."""


_COUNTERPARTS: dict[type[Exception], type[DispatchError]] = {
    OverflowError: DispatchOverflowError,
    IndexError: DispatchIndexError,
    TypeError: DispatchTypeError,
    ValueError: DispatchValueError,
}


def reraise_if_from_signal(error: BaseException) -> None:
    """Let a signal handler's exception through an ``except`` that was meant for another.

    A handler can raise anything on any line. Python passes it the frame that it interrupts, so in
    a traceback it is the function that has its own caller's frame among its arguments.
    """
    outer = error.__traceback__
    while outer and outer.tb_next:
        if any(each is outer.tb_frame for each in _arguments(outer.tb_next.tb_frame)):
            raise error
        outer = outer.tb_next


def _arguments(frame: FrameType) -> list[object]:
    names, star_name, _, values = inspect.getargvalues(frame)
    starred = values.get(star_name or "")
    return [*map(values.get, names), *(starred if isinstance(starred, tuple) else ())]


def as_dispatch_error(error: BaseException) -> DispatchError | None:
    """The DispatchError that stands for ``error``, or None if it is not about the arguments."""
    if isinstance(error, DispatchError):
        return error
    if isinstance(error, MemoryError):
        return DispatchMemoryError(f"there is not enough memory. {error}".strip())
    for kind, counterpart in _COUNTERPARTS.items():
        if isinstance(error, kind):
            return counterpart(str(error) or type(error).__name__)
    return None


def reworded(error: DispatchError, before: str = "", after: str = "") -> DispatchError:
    """The same error, with context that only an outer caller knows around its message."""
    error.args = (f"{before}{error.args[0] if error.args else ''}{after}",)
    return error


@contextlib.contextmanager
def errors_of(name: str) -> Iterator[None]:
    """Start the message of any DispatchError in the block with the name of a function."""
    try:
        yield
    except DispatchError as error:
        raise reworded(error, before=f"{name}: ") from None


def suggest(name: object, known: Iterable[str]) -> str:
    """`` Did you mean ...?`` with the known names nearest to ``name``, or nothing."""
    import difflib

    by_lower = {each.lower(): each for each in sorted(known)}
    near = difflib.get_close_matches(str(name).lower(), by_lower, n=3)
    return f" Did you mean {listed([repr(by_lower[each]) for each in near])}?" if near else ""


def listed(words: Iterable[object], last: str = "or") -> str:
    """``a, b or c``."""
    *head, tail = [str(word) for word in words] or ["nothing"]
    return f"{', '.join(head)} {last} {tail}" if head else tail


def a_or_an(noun: str) -> str:
    """``a list``, ``an ndarray``."""
    return f"{'an' if noun[:1].lower() in 'aeio' or noun == 'ndarray' else 'a'} {noun}"


def shown(value: object) -> str:
    """A user's value for a message: on one line, short, and safe for any value."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    if getattr(value, "shape", ()) != () and not isinstance(value, type):
        return f"{a_or_an(type(value).__name__)} of shape {getattr(value, 'shape', None)}"
    try:
        return " ".join(reprlib.repr(value).split())
    except ValueError as error:  # Python refuses to print an int of thousands of digits.
        reraise_if_from_signal(error)
        return f"a {type(value).__name__}"
