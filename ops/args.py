"""An op's parameters: tensor inputs and attributes, and reading them from a signature."""

import collections.abc
import inspect
import keyword
import types
import typing
import unicodedata
from collections.abc import Callable
from typing import Annotated, Any, Literal

import attrs

from ops.attributes import ANYTHING, Check, check_for
from ops.dtype import Number, as_generic
from ops.errors import DefinitionError, shown
from ops.formats import Format, as_format
from ops.layouts import Layout

AutocastRule = Literal["low", "float32", "follow", "never"]
Reading = Literal["operand", "bound", "data", "fill", "index", "shape"]
MAIN_GROUP = "T"
ANY_FORMAT = "any"
REQUIRED: Any = inspect.Parameter.empty

_Kind = inspect._ParameterKind
_check_rule = check_for(AutocastRule | bool | None)


def as_generics(dtypes: Any) -> tuple[Number, ...]:
    """One dtype or several, concrete or generic, as a tuple."""
    several = isinstance(dtypes, list | tuple | set | frozenset)
    return tuple(map(as_generic, dtypes if several else [dtypes]))


def _as_rule(rule: AutocastRule | bool | None) -> AutocastRule | None:
    checked: AutocastRule | bool | None = _check_rule("Input's autocast", rule)
    return "never" if checked is False else None if checked is True else checked


def _as_wanted_format(format: str) -> str:
    return ANY_FORMAT if str(format).lower() == ANY_FORMAT else Layout(as_format(format)).format


def _checked(annotation: Any) -> Callable[..., None]:
    check = check_for(annotation)
    return lambda instance, field, value: check(f"Input's {field.name}", value)


@attrs.frozen(kw_only=True)
class Input:
    """Marks a parameter as a tensor input, as in ``Annotated[Any, Input(write=True)]``."""

    group: str | None = attrs.field(default=MAIN_GROUP, validator=_checked(str | None))
    """Inputs of one group are brought to one dtype. With None, the input is a group of its own."""
    dtypes: tuple[Number, ...] = attrs.field(default=(), converter=as_generics)
    """What the group's dtype may be. Empty means any."""
    write: bool = attrs.field(default=False, validator=_checked(bool))
    """The kernel writes this input, so no stage casts it."""
    autocast: AutocastRule | None = attrs.field(default=None, converter=_as_rule)
    """A rule for this input, in place of the op's. False means "never"."""
    format: str = attrs.field(default=Format.DEFAULT, converter=_as_wanted_format)
    """The format that the kernel wants its buffer in. With "any", an elementwise kernel gets it
    as it lies, and its result is taken to lie the same way."""
    reads: Reading = attrs.field(default="operand", validator=_checked(Reading))
    """How Python values are read. An int "bound" stops at the dtype's limits. "data" goes straight
    to the op's ``dtype`` attribute. A "fill" takes the main group's dtype and has no say in it,
    but a fill for ints that may not fit them is left for the kernel to check. An "index" is what
    may stand between square brackets. Of a "shape" the kernel reads no values, so none are moved
    between devices."""
    contiguous: bool = attrs.field(default=False, validator=_checked(bool))
    """The kernel gets aligned, C-ordered memory. If that takes a copy, a write is copied back."""

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that the release which pickled the marker did not have gets its default."""
        Input.__init__(self, **state)


In = Annotated[Any, Input()]
"""A tensor input in the main dtype group."""


@attrs.frozen
class Arg:
    """One parameter of an op. ``annotation`` is an ``Input``, or is written as in a signature."""

    name: str
    annotation: Any = Any
    default: Any = attrs.field(default=REQUIRED, kw_only=True)
    kind: _Kind = attrs.field(default=_Kind.POSITIONAL_OR_KEYWORD, kw_only=True)

    input: Input | None = attrs.field(init=False, repr=False, eq=False)
    """None for an attribute."""
    many: bool = attrs.field(init=False, repr=False, eq=False)
    """Whether it takes a sequence of tensors, or is ``*args``."""
    variadic: bool = attrs.field(init=False, repr=False, eq=False)
    """Whether it is ``*args``."""
    optional: bool = attrs.field(init=False, repr=False, eq=False)
    check: Check = attrs.field(init=False, repr=False, eq=False)
    parameter: inspect.Parameter = attrs.field(init=False, repr=False, eq=False)
    """This argument as ``help`` shows it."""

    def __attrs_post_init__(self) -> None:
        if not _is_parameter_name(self.name):
            raise DefinitionError(f"{shown(self.name)} is not a name for a parameter.")
        if self.kind is _Kind.VAR_KEYWORD:
            raise DefinitionError(f"**{self.name} hides the signature. Name each attribute.")
        marker, many, optional = _find_input(self.annotation)
        variadic = self.kind is _Kind.VAR_POSITIONAL
        if variadic and (marker is None or many):
            raise DefinitionError(f"*{self.name} must take tensors, as in *{self.name}: In.")
        derived = {
            "input": marker,
            "many": many or variadic,
            "variadic": variadic,
            "optional": optional or self.default is None,
            "check": ANYTHING if marker else check_for(self.annotation, self.default is None),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "parameter", self._parameter())

    def _parameter(self) -> inspect.Parameter:
        text = "Sequence[Tensor]" if self.many and not self.variadic else "Tensor"
        annotation = _Text(f"{text} | None" if self.optional else text)
        if not self.input:
            annotation = self.annotation
            if annotation is Any or "Annotated" in repr(annotation):
                annotation = REQUIRED
        return inspect.Parameter(self.name, self.kind, default=self.default, annotation=annotation)


class _Text(str):
    """An annotation that prints without quotes."""

    __slots__ = ()
    __repr__ = str.__str__


def _is_parameter_name(name: object) -> bool:
    # Callers write the name as a keyword, so it must be an identifier as Python reads it.
    return (
        isinstance(name, str)
        and name.isidentifier()
        and not keyword.iskeyword(name)
        and unicodedata.is_normalized("NFKC", name)
    )


def _find_input(annotation: Any) -> tuple[Input | None, bool, bool]:
    """The Input in an annotation, whether it is inside a sequence, and whether None is allowed."""
    if isinstance(annotation, Input):
        return annotation, False, False
    if isinstance(annotation, type) and hasattr(annotation, "_annotates_an_input"):  # pn.Tensor
        return Input(), False, False
    annotation = getattr(annotation, "__value__", annotation)  # See through `type X = ...`.
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        marker = next((each for each in reversed(members) if isinstance(each, Input)), None)
        inner, many, optional = _find_input(members[0])
        bare = typing.get_origin(members[0]) in _SEQUENCES
        return marker or inner, many or (bare and marker is not None), optional
    if origin in _SEQUENCES and members and (found := _find_input(members[0]))[0]:
        marker, nested, optional = found
        if nested or optional or members[1:] not in ((), (...,)):
            raise DefinitionError(
                "a sequence of inputs is Sequence[In]: flat, open and with no None."
            )
        return marker, True, False
    if origin in (typing.Union, types.UnionType):
        for marker, many, _ in map(_find_input, members):
            if marker:
                return marker, many, type(None) in members
    is_container = isinstance(origin, type) and issubclass(origin, collections.abc.Iterable)
    if is_container and any(_find_input(each)[0] for each in members):
        raise DefinitionError(f"{annotation} cannot hold inputs. Use Sequence[In].")
    return None, False, False


_SEQUENCES = (collections.abc.Sequence, list, tuple)


def read_args(kernel: Callable[..., Any]) -> tuple[Arg, ...]:
    """A function's parameters.

    With no annotation, a positional parameter whose default is absent or None is an input.
    """
    args = []
    for name, parameter in _signature(kernel).parameters.items():
        annotation, default = _evaluated(parameter.annotation, kernel), parameter.default
        if annotation is REQUIRED:
            positional = parameter.kind is not _Kind.KEYWORD_ONLY
            annotation = In if positional and (default is REQUIRED or default is None) else Any
        args.append(Arg(name, annotation, default=default, kind=parameter.kind))
    return tuple(args)


def read_returns(kernel: Callable[..., Any]) -> Any:
    """A function's return annotation."""
    return _evaluated(_signature(kernel).return_annotation, kernel)


def _signature(kernel: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(kernel)
    except (TypeError, ValueError):
        raise DefinitionError("it has no signature to read. Wrap it in a def.") from None


def _evaluated(annotation: Any, kernel: Callable[..., Any]) -> Any:
    """The annotation itself, where all or part of it was written as a string."""
    if not isinstance(annotation, str) and not typing.get_args(annotation):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    names = getattr(inspect.unwrap(kernel), "__globals__", {})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        if not isinstance(annotation, str):
            return annotation
        raise DefinitionError(
            f"cannot read the annotation {annotation!r}: {error}. "
            "The names in it must be defined at the top level of the module."
        ) from None
