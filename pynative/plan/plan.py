"""Plans: what the pipeline decided for one set of specs, and the keys that they are filed under."""

import enum
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ops.dtype import Number
from ops.spec import TensorSpec
from pynative.backend.reading import NATIVE, PYTHON_KINDS
from pynative.tensor import Tensor, wrap

Loader = Callable[[Any], Any]
Finish = Callable[[Any, tuple[Any, ...]], Any]


@attrs.define(weakref_slot=False)
class Plan:
    """All that is left of the five stages, once they have run."""

    loaders: tuple[Loader | None, ...]
    """For each input, from its value to what the kernel gets. None gives the data as it is."""
    widened: bool
    """Whether the kernel gets float32 for 16-bit floats."""
    kernel: Callable[..., Any]
    attributes: tuple[Any, ...] = ()
    """The op's planned attributes, checked and normalised."""
    spec: TensorSpec | None = None
    """The result's spec, if the kernel's array needs nothing but a Tensor around it."""
    finish: Finish | None = None
    """Otherwise, from the kernel's result and the inputs' values to what the caller gets."""


class NoKeyError(Exception):
    """An argument that only the pipeline can read, such as a list. Its call is not replayed."""


_BY_TYPE = frozenset({*PYTHON_KINDS, type(None)})
_INDEX_PARTS = frozenset({int, slice, type(None), type(...)})
_DEEPEST = 4
_BY_VALUE = (int, str, bytes, type(None), type, Number, enum.Enum, np.dtype, np.integer, np.bool_)


def keyed_operand(value: Any) -> tuple[Any, object]:
    """An input as ``implicit_cast`` would leave it, and its part of the key.

    A number's part is its type, so a new value makes no new plan.
    """
    kind = type(value)
    if kind in _BY_TYPE:
        return value, kind
    if isinstance(value, Tensor):
        return value, value._spec.key
    if kind is np.ndarray and value.dtype in NATIVE:
        tensor = wrap(value.view())
        return tensor, tensor._spec.key
    if isinstance(value, np.number | np.bool_):
        return value, kind
    raise NoKeyError


def keyed_members(values: Any) -> tuple[Any, object, list[Any] | None]:
    """``keyed_operand`` for a sequence of inputs, and their data if all are tensors."""
    if type(values) is not list and type(values) is not tuple:
        if values is None:
            return None, None, None
        raise NoKeyError
    key, data = "", []
    try:
        for value in values:
            key += value._spec.key
            data.append(value._data)
    except AttributeError:  # Not all are tensors.
        members, parts = zip(*map(keyed_operand, values), strict=True)
        return members, parts, [getattr(each, "_data", None) for each in members]
    return values, key, data


def keyed_index(key: Any) -> tuple[tuple[Any, ...], object]:
    """``keyed_operand`` for an index. Its ints and slices count by their type alone."""
    if type(key) in _INDEX_PARTS:
        return (key,), type(key)
    parts = key if type(key) is tuple else (key,)
    kinds = tuple(map(type, parts))
    if _INDEX_PARTS.issuperset(kinds):
        return parts, kinds
    pairs = [
        (part, type(part)) if type(part) in _INDEX_PARTS else _array_part(part) for part in parts
    ]
    parts, kinds = zip(*pairs, strict=True)
    return parts, kinds


def _array_part(part: Any) -> tuple[Any, object]:
    if isinstance(part, np.integer):
        return int(part), int
    if isinstance(part, Tensor | np.ndarray):
        return keyed_operand(part)
    raise NoKeyError


def attribute_key(value: Any, depth: int = 0) -> object:
    """An attribute's part of the key. It tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if type(value) is tuple:
        for member in value:
            if type(member) is not int:
                if depth == _DEEPEST:  # A few nested lists can stand for any number of items.
                    raise NoKeyError
                return tuple, *[attribute_key(each, depth + 1) for each in value]
        return value
    kind = type(value)
    if kind is list:
        return list, attribute_key(tuple(value), depth)
    if isinstance(value, _BY_VALUE) and kind is not np.timedelta64:  # That may have no hash.
        return kind, value
    if isinstance(value, float | complex | np.inexact):
        return kind, repr(value)
    raise NoKeyError
