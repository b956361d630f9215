"""``OpDef``: everything that the pipeline knows about an op."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import attrs

from ops.args import ANY_FORMAT, MAIN_GROUP, REQUIRED, Arg, AutocastRule, Input, as_generics
from ops.attributes import check_for
from ops.casting import Array
from ops.dtype import Number
from ops.errors import DefinitionError, DispatchError, listed, shown
from ops.infer_call import InferCall
from ops.out_type import TENSOR, OutType, declared_out_type

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

Promote = Literal["same", "to_float", "compare"]
Widen = bool | Literal["scalars"]

_VAR_POSITIONAL = inspect.Parameter.VAR_POSITIONAL
_CHECKS = {
    "name": check_for(str),
    "args": check_for(tuple[Arg, ...]),
    "kernel": check_for(Callable),
    "aliases": check_for(tuple[str, ...]),
    "infer": check_for(Callable | None),
    "promote": check_for(Promote),
    "autocast": check_for(AutocastRule | None),
    "widen": check_for(Widen),
    "view": check_for(bool),
    "elementwise": check_for(bool),
    "narrows": check_for(bool),
    "default_dtype": check_for(Callable | None),
}


@attrs.frozen(eq=False, repr=False, slots=False)
class OpDef(Generic[P, R_co]):
    """An op: its signature, its rules and its NumPy kernel. ``@op`` reads one from a function."""

    name: str
    args: Sequence[Arg]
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
    autocast: AutocastRule | None = attrs.field(default=None, kw_only=True)
    """By default "never" for an op that views, writes or compares, and "follow" for the rest."""
    widen: Widen = attrs.field(default=False, kw_only=True)
    """The kernel gets 16-bit floats as float32, and results are rounded once. "scalars" does so
    only beside a Python number, for kernels that already round once between tensors."""
    view: bool = attrs.field(default=False, kw_only=True)
    """The result may share the first input's memory."""
    elementwise: bool = attrs.field(default=False, kw_only=True)
    """Each element of the result depends on that element of the inputs alone."""
    narrows: bool = attrs.field(default=False, kw_only=True)
    """The written input takes a wider float, rounded, as every write does inside autocast."""
    default_dtype: Callable[..., Number] | None = attrs.field(default=None, kw_only=True)
    """What ``dtype=None`` means, by the rule set, the inputs' dtypes and the attributes' types.
    It is called as ``default_dtype(rules, *input_specs, **attributes)``."""
    doc: str = attrs.field(default="", kw_only=True)
    builtin: bool = attrs.field(default=False, kw_only=True)
    """The library's kernels are trusted: they run with no warnings, and replay with no checks.
    Its definitions are checked by the tests, and not at every import."""

    inputs: tuple[Arg, ...] = attrs.field(init=False)
    attributes: tuple[Arg, ...] = attrs.field(init=False)
    by_name: dict[str, Arg] = attrs.field(init=False)
    positional: int = attrs.field(init=False)
    """How many of ``args`` come before ``*args`` and the keyword-only ones."""
    marks: tuple[Input, ...] = attrs.field(init=False)
    """The ``Input`` of each of ``inputs``."""
    any_format: bool = attrs.field(init=False)
    """Whether the first input comes in any format, and so the result lies as it does."""
    indexes: bool = attrs.field(init=False)
    writes: bool = attrs.field(init=False)
    out_type: OutType | None = attrs.field(init=False)
    signature: inspect.Signature = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        try:
            put("aliases", (self.aliases,) if isinstance(self.aliases, str) else self.aliases)
            for name, check in () if self.builtin else _CHECKS.items():
                put(name, check(name, getattr(self, name)))
            self._derive(put)
            if not self.builtin:
                self._check()
        except (DispatchError, ValueError) as error:  # `inspect` raises the ValueErrors.
            raise DefinitionError(f"{self.name}: {error}") from None

    def __repr__(self) -> str:
        return f"<OpDef {self.name}{self.signature}>"

    @functools.cached_property
    def infer_call(self) -> InferCall | None:
        """``infer``, matched to the op's parameters."""
        return None if self.infer is None else InferCall.between(self.infer, self.args)

    @functools.cached_property
    def planned(self) -> tuple[str, ...]:
        """The attributes that the stages decide by. The others may change without a new plan."""
        deciding = {"dtype", "output_num", *(self.infer_call.attributes if self.infer_call else ())}
        return tuple(arg.name for arg in self.attributes if arg.name in deciding)

    def _derive(self, put: Callable[[str, object], None]) -> None:
        args = self.args
        marks = tuple([arg.input for arg in args if arg.input])
        put("aliases", tuple(self.aliases))
        put("dtypes", as_generics(self.dtypes))
        put("inputs", tuple([arg for arg in args if arg.input]))
        put("attributes", tuple([arg for arg in args if not arg.input]))
        put("by_name", {arg.name: arg for arg in args})
        put("positional", len([arg for arg in args if arg.kind < _VAR_POSITIONAL]))
        put("marks", marks)
        put("any_format", bool(marks) and marks[0].format == ANY_FORMAT)
        put("indexes", "index" in [mark.reads for mark in marks])
        put("writes", True in [mark.write for mark in marks])
        put("out_type", TENSOR if self.returns is Array else declared_out_type(self.returns))
        returns = self.out_type or REQUIRED
        put(
            "signature",
            inspect.Signature([arg.parameter for arg in args], return_annotation=returns),
        )
        if self.autocast is None:
            untouched = self.view or self.writes or self.promote == "compare"
            put("autocast", "never" if untouched else "follow")

    def _check(self) -> None:
        names = [arg.name for arg in self.attributes]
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
            'format="any" is for the one tensor input of an op.': any(
                mark.format == ANY_FORMAT for mark in self.marks
            )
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
