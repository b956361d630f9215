"""Checking an attribute against its annotation, and converting it to a canonical form."""

import collections.abc
import enum
import operator
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from ops import device
from ops.dtype import Number, as_dtype
from ops.errors import (
    DispatchError,
    DispatchOverflowError,
    DispatchTypeError,
    DispatchValueError,
    a_or_an,
    listed,
    reraise_if_from_signal,
    shown,
)
from ops.formats import Format, as_format

_MAX_ITEMS = 2**26


class Check(NamedTuple):
    """What an annotation lets through."""

    expected: str
    convert: Callable[[Any], Any]
    """Gives the value's canonical form, or raises TypeError or ValueError."""
    exact: frozenset[type] = frozenset()
    """The types whose every value passes unchanged."""

    def __call__(self, name: str, value: object) -> Any:
        """``convert``, with an error that names the attribute."""
        try:
            return self.convert(value)
        except DispatchError as error:
            raise type(error)(f"for {name}, {error}") from None
        except (OverflowError, TypeError, ValueError) as error:
            reraise_if_from_signal(error)
            if isinstance(error, OverflowError):
                problem = f"{name} has {shown(value)}, which no float can hold."
                raise DispatchOverflowError(problem) from None
            kind = DispatchTypeError if isinstance(error, TypeError) else DispatchValueError
            raise kind(f"{name} must be {self.expected}, not {shown(value)}.") from None


def _number(kind: type, *accepted: type) -> Callable[[Any], Any]:
    """A converter to a Python number. NumPy scalars and 0-d tensors count as their values."""

    def convert(value: Any) -> Any:
        if type(value) is not kind and getattr(value, "shape", None) == ():
            value = value.item() if hasattr(value, "item") else None
        if not isinstance(value, (kind, *accepted)) or isinstance(value, bool) != (kind is bool):
            raise TypeError
        return kind(value)

    return convert


def _instance_of(kind: type) -> Check:
    def convert(value: object) -> object:
        if isinstance(value, kind):
            return value
        if kind is np.ndarray and hasattr(value, "__array__"):
            raise DispatchTypeError(
                "the annotation makes an attribute. To take tensors, annotate it as In."
            )
        raise TypeError

    name = "None" if kind is type(None) else a_or_an(kind.__name__)
    return Check(name, convert, frozenset({kind}))


ANYTHING = Check("anything", lambda value: value)
_BY_TYPE: dict[object, Check] = {
    Any: ANYTHING,
    object: ANYTHING,
    None: _instance_of(type(None)),
    bool: Check("True or False", _number(bool), frozenset({bool})),
    int: Check("an int", _number(int), frozenset({int})),
    float: Check("a real number", _number(float, int), frozenset({float})),
    complex: Check("a number", _number(complex, float, int), frozenset({complex})),
    Number: Check("a dtype", as_dtype),
    np.dtype: Check("a dtype", lambda value: as_dtype(value).dtype),
    device.Device: Check("a device", device.Device, frozenset({device.Device})),
    Format: Check("a format", as_format, frozenset({Format})),
}

DType = Annotated[Any, _BY_TYPE[Number]]
"""An attribute that takes any spelling of a dtype. The kernel gets the ``Number``."""

FormatLike = Annotated[Any, _BY_TYPE[Format]]
"""An attribute that takes a format or its name. The kernel gets the ``Format``."""


def _one_of(options: tuple[object, ...]) -> Check:
    def convert(value: object) -> object:
        for option in options:
            confuses_bool = isinstance(value, bool) != isinstance(option, bool)  # True == 1.
            if isinstance(value, type(option)) and not confuses_bool and value == option:
                return option
        raise ValueError

    return Check(listed(map(repr, options)), convert)


def _member_of(kind: Any) -> Check:
    def convert(value: object) -> object:
        # An enum prints what it refuses in full, which for nested lists may never end.
        if isinstance(value, list | tuple) and all(each.value != value for each in kind):
            raise ValueError
        return kind(value)

    return Check(listed(repr(each.value) for each in kind), convert, frozenset({kind}))


def _any_of(checks: list[Check]) -> Check:
    if ANYTHING in checks:
        return ANYTHING
    exact = frozenset().union(*(check.exact for check in checks))

    def convert(value: object) -> object:
        if type(value) in exact:
            return value
        errors = []
        for check in checks:
            try:
                return check.convert(value)
            except (TypeError, ValueError) as error:
                reraise_if_from_signal(error)
                # With its traceback, it would keep the callers' tensors alive in a cycle.
                errors.append(error.with_traceback(None))
        # The most telling failure: one with a message of ours, then a right kind of wrong value.
        raise max(errors, key=lambda e: (isinstance(e, DispatchError), isinstance(e, ValueError)))

    return Check(listed(check.expected for check in checks), convert, exact)


def _check_length(items: range) -> None:
    """A range or a broadcast array of any length takes no memory, until it is spelled out."""
    if items[_MAX_ITEMS:]:  # len() overflows on a huge range.
        raise DispatchValueError(f"a range or an array may have {_MAX_ITEMS:,} items, not more.")


def _sequence_of(container: type, arguments: tuple[Any, ...]) -> Check:
    """A list and a tuple serve for each other. ``tuple[int, int]`` fixes the length."""
    fixed = container is tuple and bool(arguments) and arguments[-1] is not ...
    checks = [check_for(each) for each in (arguments if fixed else arguments[:1] or (Any,))]
    build = list if container is list else tuple

    def convert(values: Any) -> object:
        is_array = not isinstance(values, type) and hasattr(values, "tolist")
        if is_array and getattr(values, "ndim", 0) == 1:
            _check_length(range(len(values)))
            values = values.tolist()
        elif isinstance(values, range):
            _check_length(values)
        elif not isinstance(values, list | tuple):
            raise TypeError
        if not fixed:
            return build(map(checks[0].convert, values))
        if len(values) != len(checks):
            raise ValueError
        return tuple(map(operator.call, [check.convert for check in checks], values))

    members = ", ".join(check.expected for check in checks)
    return Check(f"({members})" if fixed else f"a sequence (each {members})", convert)


def check_for(annotation: Any, or_none: bool = False) -> Check:
    """The check for an annotation. One that cannot be checked at run time lets anything through."""
    if or_none:
        check = check_for(annotation)
        return check if type(None) in check.exact else _any_of([check, _BY_TYPE[None]])
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        own = [each for each in arguments[1:] if isinstance(each, Check)]
        return own[0] if own else check_for(arguments[0])
    if origin is Literal:
        return _one_of(arguments)
    if origin in (typing.Union, types.UnionType):
        return _any_of([check_for(each) for each in arguments])
    kind = origin or annotation
    if kind in (tuple, list, collections.abc.Sequence):
        return _sequence_of(kind, arguments)
    if isinstance(kind, collections.abc.Hashable) and kind in _BY_TYPE:
        return _BY_TYPE[kind]
    if isinstance(kind, enum.EnumType):
        return _member_of(kind)
    try:
        isinstance(None, kind)
    except TypeError:  # A TypeVar, a Protocol, a TypedDict.
        return ANYTHING
    return _instance_of(kind)
