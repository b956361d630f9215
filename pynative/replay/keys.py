"""Cache keys. A call's key is ``Settings.key``, and then one part for each of the op's parameters.

There are two keys for each call. Its executable is filed under a key with the tensors' shapes, and
its plan under a *rank key*, which has only their ranks.

The part for a value of None is always None. An attribute's part never equals a tensor's part.
"""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.args import Arg
from ops.dtype import Number
from ops.op_def import AnyOp
from pynative.foreign import is_torch_instance
from pynative.host_arrays import NUMPY_SCALARS, PYTHON_KINDS
from pynative.tensor import Tensor

KeyFunction = Callable[[Any], object]

NO_KEY = object()
"""The part for a value that no plan can be cached under, such as a list of numbers."""

BASIC_INDEX_TYPES = frozenset({int, slice, type(None), type(...)})
_KEYED_BY_VALUE = (Number, str, int, bytes, type, enum.Enum, np.dtype, np.integer, np.bool_)
SIZE_TYPES = (int, float, tuple, list)
"""The types of the attributes that may hold sizes."""
_MOST_ELEMENTS = 2**40  # Far below the counts that NumPy takes and `infer` refuses.
_DEEPEST = 4  # Lists that share their members can hold exponentially many items.


def key_functions(op: AnyOp) -> tuple[KeyFunction, ...]:
    """For each of an op's parameters, the function from its value to its part of the key."""
    return tuple(_key_function(op, arg) for arg in op.args)


def _key_function(op: AnyOp, arg: Arg) -> KeyFunction:
    if arg.input is None:
        return attribute_key if arg.name in op.static_attributes else dynamic_attribute_key
    if arg.input.reads == "index":
        return index_key
    return sequence_key if arg.many else operand_key


def operand_key(value: Any) -> object:
    """A tensor's spec, or a number's type, so that a new value makes no new plan."""
    if isinstance(value, Tensor):
        return value._spec.key
    if type(value) in PYTHON_KINDS or isinstance(value, NUMPY_SCALARS):
        return type(value)
    return None if value is None else NO_KEY


def sequence_key(values: Any) -> object:
    """``operand_key`` for each member."""
    if type(values) is not list and type(values) is not tuple:
        return None if values is None else NO_KEY
    parts = []
    for value in values:
        part = value._spec.key if type(value) is Tensor else operand_key(value)
        if part is NO_KEY:
            return NO_KEY
        parts.append(part)
    return tuple(parts)


def index_key(index: Any) -> object:
    """The types of its ints and slices, whose values the kernel checks, and its tensors' specs."""
    kind = type(index)
    if kind in BASIC_INDEX_TYPES:
        return None if index is None else kind
    if kind is not tuple:
        return index._spec.key if isinstance(index, Tensor) else NO_KEY
    kinds = tuple(map(type, index))
    if BASIC_INDEX_TYPES.issuperset(kinds):
        return kinds
    if tuple in kinds:  # Inside an index, a tuple is a list of numbers.
        return NO_KEY
    parts = tuple(map(index_key, index))
    return NO_KEY if NO_KEY in parts else parts


def dynamic_attribute_key(value: Any) -> object:
    """Always None: no stage depends on this attribute, so one plan serves all its values."""
    return None


def attribute_key(value: Any, depth: int = 0) -> object:
    """A static attribute's value. It tells 1 from 1.0 and True, and 0.0 from -0.0."""
    kind = type(value)
    if value is None or kind is int:
        return value
    if kind is str:
        return kind, value
    if kind is bool:
        return "True" if value else "False"
    if kind is tuple:
        for member in value:
            if type(member) is not int:
                return _nested_key(value, depth)
        return value
    if kind is list:
        return _nested_key(value, depth)
    if isinstance(value, _KEYED_BY_VALUE) and kind is not np.timedelta64:  # That may have no hash.
        return kind, value
    if isinstance(value, float | complex | np.inexact):
        return (kind, repr(value)) if value == value else NO_KEY  # NaNs print alike, yet differ.
    return (kind, value) if is_torch_instance(value, "dtype") else NO_KEY


def _nested_key(values: Any, depth: int) -> object:
    if depth == _DEEPEST:
        return NO_KEY
    parts = [attribute_key(each, depth + 1) for each in values]
    return NO_KEY if NO_KEY in parts else (type(values), *parts)


def rank_key_functions(op: AnyOp) -> tuple[KeyFunction, ...]:
    """Like ``key_functions``, for the rank key. A value that has no key finds no plan by these."""
    return tuple(_rank_key_function(op, arg) for arg in op.args)


def _rank_key_function(op: AnyOp, arg: Arg) -> KeyFunction:
    if arg.input:
        if arg.input.reads == "index":
            return index_rank_key
        return sequence_rank_key if arg.many else operand_rank_key
    if arg.name not in op.static_attributes:
        return dynamic_attribute_key
    if not op.tags.checks_sizes:
        return inferred_attribute_key
    return shape_key if arg.name == "shape" else attribute_key


def operand_rank_key(value: Any) -> object:
    """A tensor's spec without its sizes, or any other value's type."""
    if isinstance(value, Tensor):
        return value._spec.rank_key
    return None if value is None else type(value)


def sequence_rank_key(values: Any) -> object:
    """``operand_rank_key`` for each member."""
    is_sequence = type(values) is list or type(values) is tuple
    return tuple(map(operand_rank_key, values)) if is_sequence else operand_rank_key(values)


def index_rank_key(index: Any) -> object:
    """``operand_rank_key`` for each part."""
    return tuple(map(operand_rank_key, index)) if type(index) is tuple else operand_rank_key(index)


def inferred_attribute_key(value: Any) -> object:
    """For an attribute that inference sees on each new shape. If it may hold sizes, its type."""
    return (None, type(value)) if type(value) in SIZE_TYPES else attribute_key(value)


def shape_key(shape: Any) -> object:
    """For the attribute ``shape`` of an op that checks sizes: its rank, if it is a plain shape."""
    if not is_plain_shape(shape):
        return inferred_attribute_key(shape)
    return int if type(shape) is int else len(shape)


def is_plain_shape(shape: Any) -> bool:
    """Whether NumPy and ``infer`` read a shape alike: each size is -1 or positive, and not huge."""
    count = 1
    for size in shape if type(shape) is tuple or type(shape) is list else (shape,):
        if type(size) is not int or size == 0 or size < -1:
            return False
        count *= size
    return abs(count) <= _MOST_ELEMENTS
