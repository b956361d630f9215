"""The structure of an op's result: read from its return annotation, before any shape is known."""

import collections.abc
import inspect
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import attrs
import numpy as np

from ops.errors import DefinitionError, DispatchTypeError, shown


@attrs.frozen(repr=False)
class OutType:
    """One tensor, a tuple of them, or a structure that only the kernel's result tells."""

    kind: Literal["Tensor", "Tuple", "Any"]
    count: int | None = None
    """The number of tensors, if it is known."""
    container: Any = attrs.field(default=tuple, eq=False)
    """``tuple``, ``list`` or a NamedTuple class."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        shared = {"Tensor": "TENSOR", "Any": "ANY"}  # These two are told apart by identity.
        return shared.get(self.kind) or (OutType, (self.kind, self.count, self.container))

    def __repr__(self) -> str:
        if self.kind == "Tuple" and (self.count or 0) > 1:
            return f"Tuple[{', '.join(['Tensor'] * (self.count or 0))}]"
        return self.kind


TENSOR = OutType("Tensor", 1)
OPEN_TUPLE = OutType("Tuple")
ANY = OutType("Any")

NO_OPTIONAL_OUTPUTS = (
    "an output cannot be optional. Return an empty array in place of None, or define two ops."
)


def declared_out_type(returns: Any) -> OutType | None:
    """What a return annotation says. None is for an op that returns no tensor.

    MindSpore's ``PredictOutTypeByOpDef``.
    """
    if returns is inspect.Signature.empty or _is_tensor(returns):
        return TENSOR
    origin, members = typing.get_origin(returns) or returns, typing.get_args(returns)
    if returns is Any:
        return ANY
    if origin in (typing.Union, types.UnionType):
        options = {declared_out_type(each) for each in members}
        if type(None) in members and options != {None}:
            raise DefinitionError(NO_OPTIONAL_OUTPUTS)
        return options.pop() if len(options) == 1 else ANY
    if origin in (list, collections.abc.Sequence) or (origin is tuple and ... in members):
        members, out_type = members[:1], OutType("Tuple", None, list if origin is list else tuple)
    elif origin is tuple:
        out_type = OutType("Tuple", len(members) or None)
    elif isinstance(origin, type) and issubclass(origin, tuple):
        filled = dict(zip(getattr(origin, "__parameters__", ()), members, strict=False))
        hints = typing.get_type_hints(origin).values()
        members = tuple(filled.get(x, Any) if isinstance(x, TypeVar) else x for x in hints)
        out_type = OutType("Tuple", len(getattr(origin, "_fields", ())) or None, origin)
    else:
        return None
    tensors = [_is_tensor(each) or each is Any for each in members]
    if all(tensors):
        return out_type
    for each in members:
        declared_out_type(each)  # This raises an error for an optional tensor.
    if any(tensors):
        raise DefinitionError(f"the return annotation {returns} mixes tensors with other values.")
    return None


def out_type_for_output_num(declared: OutType, attributes: Mapping[str, Any]) -> OutType:
    """The prediction for one call of an op whose attribute ``output_num`` counts its results.

    MindSpore's ``PredictOutTypeByOutputNum``.
    """
    count = attributes.get("output_num")
    if count is None:
        return declared
    if isinstance(count, list | tuple):  # The size of each output.
        return OutType("Tuple", len(count) or None)
    if isinstance(count, bool) or not isinstance(count, int | np.integer):
        raise DispatchTypeError(f"output_num must be an int, not {shown(count)}.")
    if count < 1:
        return OPEN_TUPLE
    return TENSOR if count == 1 and declared is ANY else OutType("Tuple", int(count))


def _is_tensor(annotation: Any) -> bool:
    annotation = getattr(annotation, "__value__", annotation)  # See through `type X = ...`.
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
        if annotation is Any:  # `In` itself.
            return True
    kind = typing.get_origin(annotation) or annotation
    return (
        isinstance(kind, type) and hasattr(kind, "__array__") and not issubclass(kind, np.generic)
    )
