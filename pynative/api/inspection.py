"""The standard's functions about dtypes, shapes and devices. They read no data, so are no ops."""

import functools
from typing import Any, NamedTuple

from ops import infer
from ops.attributes import check_for
from ops.device import CPU, META, Device
from ops.dtype import (
    DTYPES,
    FLOATS,
    INTEGRAL,
    NARROW,
    NUMERIC,
    Bool,
    Complex,
    Float,
    Int,
    Kind,
    Number,
    UInt,
    as_dtype,
    as_generic,
    int64,
    int_range,
    real_part,
)
from ops.errors import (
    DispatchError,
    DispatchTypeError,
    DispatchValueError,
    errors_of,
    shown,
    suggest,
)
from ops.spec import MAX_RANK, Shape, TensorSpec, spec_of
from pynative.context import current_settings
from pynative.devices import BACKENDS
from pynative.host_arrays import is_array, number_spec, to_array
from pynative.tensor import Tensor, wrap

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

_KINDS: dict[str, tuple[Number, ...]] = {
    "bool": (Bool(),),
    "signed integer": (Int(),),
    "unsigned integer": (UInt(),),
    "integral": INTEGRAL,
    "real floating": (Float(),),
    "complex floating": (Complex(),),
    "numeric": NUMERIC,
}
_check_device = check_for(Device | None)


def _spec_of(value: Any) -> TensorSpec:
    """The spec of a tensor, an array or a number. A dtype counts as a tensor of unknown rank."""
    rules = current_settings().rules
    if isinstance(value, Tensor | TensorSpec):
        return value if isinstance(value, TensorSpec) else value.spec
    if number := number_spec(value, numpy_is_weak=rules.numpy_scalars_are_weak):
        return number
    if is_array(value):
        return wrap(to_array("an argument", value, None, rules)).spec
    return spec_of(None, as_dtype(value))


def result_type(*arrays_and_dtypes: Any) -> Number:
    """The dtype that tensors, dtypes and Python numbers promote to, by the rule set in force."""
    with errors_of("result_type"):
        if not arrays_and_dtypes:
            raise DispatchTypeError("it needs at least one tensor, dtype or number.")
        return current_settings().rules.promote(list(map(_spec_of, arrays_and_dtypes)))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether ``from_`` with ``to`` promotes to ``to``, by the rule set in force."""
    with errors_of("can_cast"):
        source, target = _spec_of(from_).dtype, as_dtype(to)
    try:
        return result_type(source, target) is target
    except DispatchError:
        return False


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is of a kind: a dtype, a name such as "real floating", or a tuple of them."""
    with errors_of("isdtype"):
        dtype = as_dtype(dtype)
        kinds = [_kind(each) for each in (kind if isinstance(kind, tuple) else (kind,))]
    return any(dtype in member for members in kinds for member in members)


def _kind(kind: Any) -> tuple[Number, ...]:
    if not isinstance(kind, str):
        return (as_generic(kind),)
    if kind not in _KINDS:
        raise DispatchValueError(f"{shown(kind)} is not a kind of dtype.{suggest(kind, _KINDS)}")
    return _KINDS[kind]


class FloatInfo(NamedTuple):
    """The limits of a float."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: Number


class IntInfo(NamedTuple):
    """The limits of an integer."""

    bits: int
    min: int
    max: int
    dtype: Number


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype or tensor, or of the parts of a complex one."""
    with errors_of("finfo"):
        dtype = real_part(_spec_of(type).dtype)
        if dtype.category is not Kind.FLOAT:
            raise DispatchTypeError(f"type must be a float or a complex, not {dtype}.")
    facts = FLOATS[dtype]
    return FloatInfo(dtype.nbits, facts.eps, facts.max, -facts.max, facts.smallest_normal, dtype)


def iinfo(type: Any, /) -> IntInfo:
    """The limits of an integer dtype or tensor."""
    with errors_of("iinfo"):
        dtype = _spec_of(type).dtype
        if dtype.category is not Kind.INT:
            raise DispatchTypeError(f"type must be an integer, not {dtype}.")
    return IntInfo(dtype.nbits, *int_range(dtype), dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that these broadcast to. A size may be None, for unknown."""
    with errors_of("broadcast_shapes"):
        checked = [TensorSpec(each, Bool()).shape for each in shapes]
        start: Shape | None = ()
        shape = functools.reduce(infer.broadcast_shapes, checked, start)
        if shape is None:
            raise DispatchTypeError("a shape is a tuple, not None.")
    return shape


class NamespaceInfo:
    """What ``__array_namespace_info__()`` gives."""

    def capabilities(self) -> dict[str, Any]:
        """The optional behaviours of the standard that hold here."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        """The one that ``pn.device`` has set, or the CPU."""
        return current_settings().device or CPU

    def devices(self) -> tuple[Device, ...]:
        """Those that compute values, which leaves out meta unless it is the default."""
        return tuple(each for each in BACKENDS if each is not META or each is self.default_device())

    def default_dtypes(self, *, device: Any = None) -> dict[str, Number]:
        """What Python numbers become, by the rule set in force."""
        _check_device("device", device)
        rules = current_settings().rules
        return {
            "real floating": rules.default_dtype(Kind.FLOAT),
            "complex floating": rules.default_dtype(Kind.COMPLEX),
            "integral": int64,
            "indexing": int64,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Number]:
        """The standard's dtypes by name, which leaves out the floats under 32 bits."""
        _check_device("device", device)
        standard = [each for each in DTYPES if each not in NARROW]
        return {each.name: each for each in standard if kind is None or isdtype(each, kind)}
