"""Finds the tensors in a function's result."""

import collections
import dataclasses
import datetime
import enum
import inspect
import numbers
import os
import types
from collections.abc import Iterable, Iterator, Mapping, MappingView
from typing import Any

import attrs
import numpy as np

from ops.dtype import Number
from ops.spec import TensorSpec
from pynative.foreign import is_torchs
from pynative.host_arrays import is_array
from pynative.tensor import Tensor

_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, MappingView)
_WITHOUT_TENSORS = (
    *(numbers.Number, str, bytes, type(None), type(...), range, slice, type, types.ModuleType),
    *(enum.Enum, os.PathLike, np.generic, np.dtype, Number, TensorSpec),
    *(datetime.date, datetime.time, datetime.timedelta),
)


def leaves(result: Any) -> Iterator[Any]:
    """Yield the contents of nested containers, records and plain objects, in order.

    Numbers inside a plain object are skipped, because they are more often counters than results.
    """
    seen: dict[int, Any] = {}
    waiting = [(result, False)]
    while waiting:
        value, is_in_object = waiting.pop()
        members = _members_of_record(value)
        if members is None and (members := _members_of_object(value)) is not None:
            is_in_object = True
        if members is None:
            if not (is_in_object and isinstance(value, numbers.Number)):
                yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            waiting += [(each, is_in_object) for each in reversed(list(members))]


def holds_tensors(value: Any) -> bool:
    """Whether a value is a list or a tuple that contains tensors, at any depth."""
    is_list = type(value) in (list, tuple)
    return is_list and any(isinstance(each, Tensor) or holds_tensors(each) for each in value)


def is_opaque(leaf: Any) -> bool:
    """Whether a leaf may hold tensors that ``leaves`` could not reach, as a closure may."""
    if isinstance(leaf, np.ndarray):
        return bool(leaf.dtype.hasobject)
    is_torch_value = any(is_torchs(leaf, each) for each in ("dtype", "device", "Generator"))
    return not (isinstance(leaf, _WITHOUT_TENSORS) or is_array(leaf) or is_torch_value)


def _members_of_record(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, _COLLECTIONS):
        return value  # type: ignore[return-value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    if attrs.has(type(value)):
        return [getattr(value, each.name, None) for each in attrs.fields(type(value))]
    return vars(value).values() if isinstance(value, types.SimpleNamespace) else None


def _members_of_object(value: Any) -> Iterable[Any] | None:
    """Return an object's attributes, if its class is written in Python alone."""
    if isinstance(value, _WITHOUT_TENSORS) or is_array(value) or isinstance(value, Iterator):
        return None
    constructor: object = type(value).__new__
    if constructor is not object.__new__:  # A base class in C may hold more than attributes.
        return None
    slots = [
        name
        for kind in type(value).__mro__
        for name, each in vars(kind).items()
        if inspect.ismemberdescriptor(each)
    ]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, x, None) for x in slots)]
