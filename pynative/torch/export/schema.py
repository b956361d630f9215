"""The torch schema of an ``OpDef``, and the conversion of a caller's arguments to its types."""

import enum
import inspect
import json
import typing
from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal

import attrs
import numpy as np
import torch

from ops.args import REQUIRED, Arg
from ops.attributes import ANYTHING, check_for
from ops.dtype import Number, as_dtype
from ops.errors import DefinitionError, DispatchTypeError, shown
from ops.op_def import AnyOp
from ops.out_type import ANY, TENSOR
from pynative.torch import private
from pynative.torch.storages import tensors_in
from pynative.tree import tree_map

Values = dict[str, Any]
"""The arguments of a call to torch's op, by name."""

NUMBERS = "_numbers"
"""A hidden argument: the positions, among all input tensors, of those that stand for numbers."""

DRAW = "_draw"
"""A hidden argument of a random op: a new tensor, so that no compiler merges two equal calls."""

CACHE_KEY = "_cache_key"
"""A hidden argument that differs in each process. The disk caches of ``torch.compile`` know an op
only by its name, so after an edit of the op they would keep its old dtypes and saved tensors."""

_DTYPE, _ANY = "ScalarType", "Any"
_SIMPLE_TYPES = {bool: "bool", int: "SymInt", float: "float", complex: "complex", str: "str"}
_NUMBER_TYPES = {"bool", "SymInt", "float", "complex"}


@attrs.frozen
class Argument:
    """One argument of a schema."""

    name: str
    type: str
    default: Any = REQUIRED
    is_keyword_only: bool = False
    is_converted: bool = False
    """Whether the op converts the value by its annotation, which restores enums and lists."""

    def encode(self, op_name: str, value: Any) -> Any:
        """An attribute's value as torch carries it. ``torch.compile`` traces this method."""
        if self.type.startswith(_DTYPE):
            if value is None or isinstance(value, torch.dtype):
                return value
            return getattr(torch, (value if isinstance(value, Number) else as_dtype(value)).name)
        return self._encode_data(op_name, value)

    def _encode_data(self, op_name: str, value: Any) -> Any:
        """Any value but a dtype."""
        if self.is_converted:
            if isinstance(value, (tuple, list)):  # Torch cannot type an empty or a mixed list.
                return tuple([self._encode_data(op_name, each) for each in value])
            if isinstance(value, enum.Enum):
                return value.value
            if isinstance(value, torch.Tensor) and value.requires_grad:
                raise DispatchTypeError(
                    f"{op_name}: {self.name} is an attribute, so this tensor would get no gradient."
                    "\nPass tensor.item(), or make the parameter an input."
                )
            value = value.item() if isinstance(value, np.generic) else value
        if not self.type.startswith(_ANY) or value is None or type(value) is str:
            return value
        if type(value) in (tuple, list):
            return type(value)([self._encode_data(op_name, each) for each in value])
        if type(value) in (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat):
            # `Any` cannot hold a symbolic number. The import is here because it loads SymPy.
            from torch.fx.experimental.symbolic_shapes import guard_scalar

            return guard_scalar(value)
        if type(value) is not complex:  # Torch would turn a dtype into an int, for example.
            raise DispatchTypeError(
                f"{op_name}: torch cannot carry {shown(value)} in the attribute {self.name}.\n"
                "Pass None, a number, a string, or a tuple or list of those."
            )
        return value


@attrs.frozen
class OpSchema:
    """An op's arguments in torch's order, where no tensor is keyword-only."""

    op: AnyOp
    arguments: tuple[Argument, ...]
    returns: str

    @property
    def text(self) -> str:
        """The schema without its name, as ``torch.library`` parses it."""
        positional = [each for each in self.arguments if not each.is_keyword_only]
        defaults = [_default_text(each) for each in positional]
        # A positional argument with no default cannot follow an argument that has a default.
        last = max((i for i, text in enumerate(defaults) if not text), default=-1)
        parts = [f"{x.type} {x.name}{defaults[i] * (i > last)}" for i, x in enumerate(positional)]
        keywords = [
            f"{x.type} {x.name}{_default_text(x)}" for x in self.arguments[len(positional) :]
        ]
        return f"({', '.join([*parts, *['*'] * bool(keywords), *keywords])}) -> {self.returns}"

    def with_numbers(self) -> "OpSchema":
        """The schema for calls in which some inputs are Python numbers."""
        numbers = Argument(NUMBERS, "int[]", is_keyword_only=True)
        return attrs.evolve(self, arguments=(*self.arguments, numbers))

    def for_backward(self) -> "OpSchema":
        """The schema of the op that returns the gradients of the inputs at ``_needed``."""
        own = [Argument("_grads", "Tensor[]"), Argument("_outputs", "Tensor[]")]
        own += [Argument("_needed", "int[]"), Argument(NUMBERS, "int[]")]
        for each in self.arguments:
            if each.name not in (NUMBERS, DRAW):
                own.append(Argument(each.name, each.type.replace(f"({each.name}!)", "")))
        return OpSchema(self.op, tuple(own), "Tensor[]")

    def bind(self, args: Sequence[Any], kwargs: Values) -> Values:
        """Name the arguments that the dispatcher passes. It omits those that are at defaults."""
        values = {each.name: each.default for each in self.arguments}
        return values | dict(zip(values, args, strict=False)) | kwargs

    def inputs_in(self, values: Values) -> list[tuple[Arg, torch.Tensor]]:
        """Each input tensor of a call, with the parameter that it belongs to."""
        return [(arg, each) for arg in self.op.inputs for each in tensors_in(values[arg.name])]

    def with_inputs(self, values: Values, replacements: Iterable[Any]) -> Values:
        """The arguments, with one replacement for each of ``inputs_in(values)``."""
        remaining = iter(replacements)
        return values | {
            arg.name: tree_map(lambda _: next(remaining), values[arg.name])
            for arg in self.op.inputs
            if values[arg.name] is not None
        }


def schema_of_op(op: AnyOp) -> OpSchema:
    """Read an op's schema, or raise an error for what torch cannot express."""
    # Torch's tensors say where the op runs, so an attribute `device` is left out.
    args = [arg for arg in op.args if not (arg.name == "device" and op.takes_device)]
    arguments = [_input(arg) if arg.input else _attribute(op, arg) for arg in args]
    if op.random:
        arguments.append(Argument(DRAW, "Tensor?", None))
    arguments.append(Argument(CACHE_KEY, "str?", None, is_keyword_only=True))
    arguments.sort(key=lambda each: each.is_keyword_only)
    return OpSchema(op, tuple(arguments), _returns(op))


def returns_target(op: AnyOp) -> bool:
    """Whether the result is the input that the op writes, which a schema cannot return."""
    return op.view and op.input_rules[0].write


def _returns(op: AnyOp) -> str:
    out_type = op.out_type
    if returns_target(op) or (op.writes and op.returns in (None, NoneType)):
        return "()"
    if out_type is None or out_type is ANY:
        raise DefinitionError(
            f"torch needs to know which tensors it returns, and {shown(op.returns)} does not say.\n"
            "Annotate the result as Array, or as a tuple, NamedTuple or list of Arrays."
        )
    if out_type is TENSOR:
        return "Tensor"
    count = out_type.count or 0
    return f"({', '.join(['Tensor'] * count)})" if count > 1 else "Tensor[]"


def _input(arg: Arg) -> Argument:
    assert arg.input is not None
    if arg.input.reads == "index":
        raise DefinitionError(f"{arg.name} is an index, and torch has no type for its slices.")
    kind = f"Tensor({arg.name}!)" if arg.input.write else "Tensor"
    kind += "[]" * arg.many + "?" * arg.optional
    return Argument(arg.name, kind, None if arg.default is None else REQUIRED)


def _attribute(op: AnyOp, arg: Arg) -> Argument:
    kind = _type_of(arg.annotation)
    if kind is None:
        raise DefinitionError(
            f"torch cannot carry the attribute {arg.name}, which is "
            f"{inspect.formatannotation(arg.annotation)}.\nAn attribute may be a number, a string, "
            "an enum, a dtype, or a tuple or list of numbers and strings."
        )
    if arg.default is None or kind == _ANY:  # Torch parses a default for `Any?`, not for `Any`.
        kind = kind.removesuffix("?") + "?"
    is_keyword_only = arg.kind is inspect.Parameter.KEYWORD_ONLY
    argument = Argument(arg.name, kind, REQUIRED, is_keyword_only, arg.check is not ANYTHING)
    if arg.default is REQUIRED:
        return argument
    try:
        return attrs.evolve(argument, default=argument.encode(op.name, arg.default))
    except DispatchTypeError:
        problem = f"torch cannot carry {shown(arg.default)}, the default of {arg.name}."
        raise DefinitionError(problem) from None


def _type_of(annotation: Any) -> str | None:
    """The schema's type for an attribute's annotation. None if torch has no such type."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    kind = origin or annotation
    if kind is np.dtype or check_for(annotation) is check_for(Number):
        return _DTYPE
    if origin is Annotated:
        return _type_of(members[0])
    if origin is Literal:
        return _common_type([type(each) for each in members])
    if origin in (typing.Union, UnionType):
        return _common_type(members)
    if isinstance(kind, enum.EnumType):
        return _common_type([type(each.value) for each in kind.__members__.values()])  # type: ignore[var-annotated]
    if kind in (tuple, list, Sequence):
        items = {_type_of(each) for each in members if each is not ...}
        if not all(each and _DTYPE not in each for each in items):
            return None
        is_uniform = len(items) == 1 and items <= {"bool", "SymInt", "float"}
        return f"{items.pop()}[]" if is_uniform else _ANY
    return _ANY if kind in (Any, object, None, NoneType) else _SIMPLE_TYPES.get(kind)


def _common_type(annotations: Sequence[Any]) -> str | None:
    """The type for a value of any of these annotations, which keeps them apart."""
    kinds = {_type_of(each) for each in annotations if each is not NoneType}
    is_optional = NoneType in annotations or any(x and x.endswith("?") for x in kinds)
    bare = {each and each.removesuffix("?") for each in kinds}
    if None in bare or (len(bare) > 1 and _DTYPE in bare):
        return None
    kind = bare.pop() if len(bare) == 1 else "Scalar" if bare and bare <= _NUMBER_TYPES else _ANY
    return f"{kind}{'?' * is_optional}"


def _default_text(argument: Argument) -> str:
    """Empty if the schema's grammar has no way to write the default, as for inf or a dtype."""
    default = argument.default
    default = list(default) if type(default) is tuple else default
    text = f"={json.dumps(default) if type(default) is str else repr(default)}"
    try:
        (parsed,) = private.parse_schema(f"f({argument.type} x{text}) -> ()").arguments
    except (IndexError, RuntimeError, ValueError):
        return ""
    return text if parsed.default_value == default else ""
