"""``OpDef``: everything that the pipeline knows about an op."""

import functools
import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import attrs

from ops.args import (
    ANY_FORMAT,
    MAIN_GROUP,
    REQUIRED,
    Arg,
    AutocastRule,
    Input,
    as_generics,
    read_args,
)
from ops.attributes import check_for
from ops.dtype import Number
from ops.errors import DefinitionError, DispatchError, listed, shown
from ops.infer_call import InferCall
from ops.out_type import OutType, declared_out_type

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

Promote = Literal["same", "to_float", "compare"]
Widen = bool | Literal["scalars"]

_READ_BY_STAGES = ("copy", "dtype", "output_num")
_CHECKS = {
    "name": check_for(str),
    "_args": check_for(tuple[Arg, ...] | None),
    "kernel": check_for(Callable),
    "aliases": check_for(tuple[str, ...]),
    "infer": check_for(Callable | None),
    "promote": check_for(Promote),
    "_autocast": check_for(AutocastRule | None),
    "widen": check_for(Widen),
    "view": check_for(bool),
    "elementwise": check_for(bool),
    "moves": check_for(bool),
    "narrows": check_for(bool),
    "default_dtype": check_for(Callable | None),
}


class _InstanceAlias:
    """Another name for an attribute. Unlike a property, it is not found on the class itself."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(instance, self.name)


@attrs.frozen(eq=False, repr=False, slots=False)
class OpDef(Generic[P, R_co]):
    """An op: its signature, its rules and its NumPy kernel. ``@op`` reads one from a function."""

    name: str
    _args: Sequence[Arg] | None
    """With None, they are read from the kernel's signature."""
    kernel: Callable[P, R_co]
    returns: Any = attrs.field(default=REQUIRED, kw_only=True)
    """The return annotation. With none, the op returns one tensor."""
    aliases: Sequence[str] = attrs.field(default=(), kw_only=True)
    infer: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    """From the input specs, and the attributes that it names, to the output specs."""
    promote: Promote = attrs.field(default="same", kw_only=True)
    """"to_float" takes a main group of ints to the default float. "compare" gives bool."""
    dtypes: Any = attrs.field(default=(), kw_only=True)
    """What the main group's dtype may be. Empty means any."""
    _autocast: AutocastRule | None = attrs.field(default=None, kw_only=True)
    widen: Widen = attrs.field(default=False, kw_only=True)
    """The kernel gets 16-bit floats as float32, and results are rounded once. "scalars" does so
    only beside a Python number, for kernels that already round once between tensors."""
    view: bool = attrs.field(default=False, kw_only=True)
    """The result may share the first input's memory."""
    elementwise: bool = attrs.field(default=False, kw_only=True)
    """Each element of the result depends on that element of the inputs alone."""
    moves: bool = attrs.field(default=False, kw_only=True)
    """The kernel only copies elements, so it has no floating-point warnings to silence."""
    narrows: bool = attrs.field(default=False, kw_only=True)
    """The written input takes a wider float, rounded, as every write does inside autocast."""
    default_dtype: Callable[..., Number] | None = attrs.field(default=None, kw_only=True)
    """What ``dtype=None`` means, by the rule set, the inputs' dtypes and the attributes' types.
    It is called as ``default_dtype(rules, *input_specs, **attributes)``."""
    doc: str = attrs.field(default="", kw_only=True)
    builtin: bool = attrs.field(default=False, kw_only=True)
    """The library's kernels are trusted: they run with no warnings, and replay with no checks.
    Its definitions are checked by the tests, and not at every import."""

    def __attrs_post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        try:
            put("aliases", (self.aliases,) if isinstance(self.aliases, str) else self.aliases)
            put("dtypes", as_generics(self.dtypes))
            if not self.builtin:
                for name, check in _CHECKS.items():
                    put(name, check(name.lstrip("_"), getattr(self, name)))
                self._check()
            put("aliases", tuple(self.aliases))
        except (DispatchError, ValueError) as error:  # `inspect` raises the ValueErrors.
            raise DefinitionError(f"{self.name}: {error}") from None

    def __repr__(self) -> str:
        return f"<OpDef {self.name}{self.signature}>"

    # The rest is worked out on first use, so that a library of ops is quick to import.

    @cached_property
    def args(self) -> tuple[Arg, ...]:
        """The parameters, in order."""
        return read_args(self.kernel) if self._args is None else tuple(self._args)

    @cached_property
    def inputs(self) -> tuple[Arg, ...]:
        """The parameters that take tensors."""
        return tuple(arg for arg in self.args if arg.input)

    @cached_property
    def marks(self) -> tuple[Input, ...]:
        """The ``Input`` of each of ``inputs``."""
        return tuple(arg.input for arg in self.args if arg.input)

    @cached_property
    def attributes(self) -> tuple[Arg, ...]:
        """The other parameters."""
        return tuple(arg for arg in self.args if not arg.input)

    @cached_property
    def by_name(self) -> dict[str, Arg]:
        """Each parameter under its name."""
        return {arg.name: arg for arg in self.args}

    @cached_property
    def positional(self) -> int:
        """How many parameters come before ``*args`` and the keyword-only ones."""
        return sum(arg.kind < inspect.Parameter.VAR_POSITIONAL for arg in self.args)

    @cached_property
    def planned(self) -> tuple[str, ...]:
        """The attributes that the stages decide by. The others may change without a new plan."""
        deciding = {*_READ_BY_STAGES, *(self.infer_call.attributes if self.infer_call else ())}
        return tuple(arg.name for arg in self.attributes if arg.name in deciding)

    @cached_property
    def writes(self) -> bool:
        """Whether it writes an input."""
        return any(mark.write for mark in self.marks)

    @cached_property
    def indexes(self) -> bool:
        """Whether an input is an index."""
        return any(mark.reads == "index" for mark in self.marks)

    @cached_property
    def any_format(self) -> bool:
        """Whether its input comes in any format, and so the result lies as that does."""
        return any(mark.format == ANY_FORMAT for mark in self.marks)

    @cached_property
    def autocast(self) -> AutocastRule:
        """By default "never" for an op that views, writes or compares, and else "follow"."""
        untouched = self.view or self.writes or self.promote == "compare"
        return self._autocast or ("never" if untouched else "follow")

    @cached_property
    def out_type(self) -> OutType | None:
        """The structure of the result, as far as ``returns`` tells."""
        return declared_out_type(self.returns)

    @cached_property
    def infer_call(self) -> InferCall | None:
        """``infer``, matched to the op's parameters."""
        return None if self.infer is None else InferCall.between(self.infer, self.args)

    @cached_property
    def signature(self) -> inspect.Signature:
        """The signature as callers see it, with Tensors."""
        parameters = [arg.parameter for arg in self.args]
        return inspect.Signature(parameters, return_annotation=self.out_type or REQUIRED)

    # An op's function has its OpDef as `__wrapped__`. So `help` finds the signature here, and
    # `inspect.getsource` goes on to the kernel.
    __signature__ = _InstanceAlias("signature")
    __wrapped__ = _InstanceAlias("kernel")

    def _check(self) -> None:
        names = [name for name in self.signature.parameters if not self.by_name[name].input]
        has_main = any(mark.group == MAIN_GROUP for mark in self.marks)
        contradictions = {
            "an op needs a name.": not self.name,
            "widen needs infer, which gives the dtype to round to.": not self.infer_call
            and self.widen,
            "view=True needs one tensor as the first input.": self.view
            and (not self.inputs or self.inputs[0].many),
            "a view cannot be of a widened copy: drop view or widen.": self.view
            and self.widen
            and not self.marks[0].write,
            "infer has no outputs to describe: the op returns no tensor.": self.infer
            and self.out_type is None
            and not self.writes,
            f"promote={self.promote!r} needs an input in the main group.": self.promote != "same"
            and not has_main,
            'format="any" is for the one tensor input of an op.': self.any_format
            and (len(self.inputs) > 1 or self.inputs[0].many),
            "default_dtype needs an attribute named dtype.": self.default_dtype
            and "dtype" not in names,
        }
        for message, found in contradictions.items():
            if found:
                raise DefinitionError(message)
        for arg, mark in zip(self.inputs, self.marks, strict=True):
            if mark.write and mark.autocast not in (None, "never"):
                raise DefinitionError(f"{arg.name} is written, so autocast cannot cast it.")
        for arg in self.attributes:
            if arg.default is not REQUIRED:
                arg.check(f"the default of {arg.name}", arg.default)
        self._check_kernel()

    def _check_kernel(self) -> None:
        try:
            signature = inspect.signature(self.kernel)
        except (TypeError, ValueError):
            return
        args, kwargs = self.arrange([() for _ in self.args])
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            names = listed((arg.name for arg in self.args), "and")
            raise DefinitionError(
                f"the kernel {shown(str(signature))} cannot take {names}: {error}."
            ) from None

    def arrange(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """One value for each of ``args``, as the positional and keyword arguments of a call."""
        args, kwargs = list(values[: self.positional]), {}
        for i in range(self.positional, len(values)):
            if self.args[i].variadic:
                args.extend(values[i])
            else:
                kwargs[self.args[i].name] = values[i]
        return args, kwargs


AnyOp = OpDef[..., Any]
