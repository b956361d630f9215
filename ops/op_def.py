"""``OpDef``: everything that the pipeline knows about an op."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Literal, ParamSpec, Self, TypeVar

import attrs
import numpy as np

from ops import ufuncs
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
from ops.device import Device
from ops.dtype import Number
from ops.errors import DefinitionError, DispatchError, listed, shown
from ops.grad_rule import Grad, GradRule, read_rules
from ops.infer_call import InferCall
from ops.out_type import ANY, OutType, declared_out_type, out_type_for_output_num
from ops.tags import Tags

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

Promote = Literal["same", "to_float", "compare"]
Widen = bool | Literal["scalars"]

_Kind = inspect._ParameterKind
_READ_BY_STAGES = ("copy", "dtype", "output_num")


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
    whole_axes: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    """The axes that the kernel must see whole: those of every input, or a dict by the inputs'
    names. It is called as ``infer`` is. Along other axes, a call may be made block by block."""
    narrows: bool = attrs.field(default=False, kw_only=True)
    """The written input takes a wider float, rounded, as every write does inside autocast."""
    default_dtype: Callable[..., Number] | None = attrs.field(default=None, kw_only=True)
    """What ``dtype=None`` means, called as ``default_dtype(rules, *input_specs, **attributes)``.
    A built-in's may depend on the inputs' dtypes and the attributes' types alone."""
    doc: str = attrs.field(default="", kw_only=True)
    builtin: bool = attrs.field(default=False, kw_only=True)
    """It is registered under its bare name, and not under its module's."""
    random: bool = attrs.field(default=False, kw_only=True)
    """The kernel gives other answers to the same inputs, so an audit does not run it again."""
    grad: Grad | None = attrs.field(default=None, kw_only=True)
    """For each input by name, the function from the result's gradient to the input's. A tuple of
    names has one function, which returns a gradient for each."""

    tags: Tags = attrs.field(init=False)
    """Only ``with_tags`` sets any, so ``attrs.evolve`` does not pass them on to another kernel."""

    @classmethod
    def with_tags(
        cls, name: str, args: Sequence[Arg] | None, kernel: Any, *, tags: Tags, **rules: Any
    ) -> Self:
        """A definition that is part of the library."""
        op = object.__new__(cls)
        object.__setattr__(op, "tags", tags)  # Before __init__, which skips its checks by them.
        cls.__init__(op, name, args, kernel, builtin=True, **rules)
        return op

    def __attrs_post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("tags", getattr(self, "tags", None) or Tags())
        try:
            put("aliases", (self.aliases,) if isinstance(self.aliases, str) else self.aliases)
            put("dtypes", as_generics(self.dtypes))
            if not self.tags.prevalidated:
                for name, check in _CHECKS.items():
                    put(name, check(name.lstrip("_"), getattr(self, name)))
                self._check()
            put("aliases", tuple(self.aliases))
        except (DispatchError, ValueError) as error:  # `inspect` raises the ValueErrors.
            raise DefinitionError(f"{self.name}: {error}") from None

    def __repr__(self) -> str:
        return f"<OpDef {self.name}{self.signature}>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that the release which pickled the definition did not have gets its default."""
        defaults = {each.name: each.default for each in attrs.fields(OpDef)}
        vars(self).update(defaults | {"tags": Tags()} | state)

    def answers_to(self, *names: str) -> bool:
        """Whether one of these is its name or an alias."""
        return self.name in names or any(each in names for each in self.aliases)

    def out_type_for(self, attributes: Mapping[str, Any]) -> OutType | None:
        """The structure of one call's result. A user's op with ``output_num`` declares ``Any``."""
        declared = self.out_type
        if declared and (declared is ANY or (self.builtin and "output_num" in self.by_name)):
            return out_type_for_output_num(declared, attributes)
        return declared

    # The rest is worked out on first use, so that a library of ops is quick to import.

    @cached_property
    def args(self) -> tuple[Arg, ...]:
        """The parameters, in order."""
        if self._args is not None:
            return tuple(self._args)
        kernel = self.kernel
        return tuple(ufuncs.args_of(kernel)) if isinstance(kernel, np.ufunc) else read_args(kernel)

    @cached_property
    def inputs(self) -> tuple[Arg, ...]:
        """The parameters that take tensors."""
        return tuple(arg for arg in self.args if arg.input)

    @cached_property
    def input_rules(self) -> tuple[Input, ...]:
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
        return sum(arg.kind < _Kind.VAR_POSITIONAL for arg in self.args)

    @cached_property
    def is_variadic(self) -> bool:
        """Whether it has ``*args``."""
        return any(arg.variadic for arg in self.args)

    @cached_property
    def keyword_only(self) -> tuple[str, ...]:
        """The names of the parameters that must be given by keyword."""
        return tuple(arg.name for arg in self.args if arg.kind is _Kind.KEYWORD_ONLY)

    @cached_property
    def keyword_positions(self) -> dict[str, int]:
        """For each parameter that may be given by keyword, its position in ``args``."""
        kinds = (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)
        return {arg.name: i for i, arg in enumerate(self.args) if arg.kind in kinds}

    @cached_property
    def input_positions(self) -> tuple[int, ...]:
        """For each of ``inputs``, its position in ``args``."""
        return tuple(i for i, arg in enumerate(self.args) if arg.input)

    @cached_property
    def written_positions(self) -> tuple[int, ...]:
        """The positions in ``args`` of the inputs that it writes."""
        return tuple(i for i, arg in enumerate(self.args) if arg.input and arg.input.write)

    @cached_property
    def required_positions(self) -> tuple[int, ...]:
        """The positions in ``args`` of the parameters that have no default."""
        return tuple(i for i, default in enumerate(self.defaults) if default is REQUIRED)

    @cached_property
    def defaults(self) -> tuple[Any, ...]:
        """For each parameter, its value when it is not given: ``REQUIRED`` if it must be."""
        return tuple(() if arg.variadic else arg.default for arg in self.args)

    @cached_property
    def static_attributes(self) -> tuple[str, ...]:
        """The attributes that the stages read. The others may change without a new plan."""
        deciding = set(_READ_BY_STAGES)
        if self.takes_device:
            deciding.add("device")
        if self.infer_call:
            deciding |= self.infer_call.attributes
        if self.whole_axes_call:
            deciding |= self.whole_axes_call.attributes
        if self.default_dtype and not self.tags.prevalidated:
            parameters = inspect.signature(self.default_dtype).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            after_rules = list(parameters)[1:]
            deciding.update(self.by_name if takes_all else after_rules)
        return tuple(arg.name for arg in self.attributes if arg.name in deciding)

    @cached_property
    def static_positions(self) -> tuple[int, ...]:
        """For each of ``static_attributes``, its position in ``args``."""
        return tuple(i for i, arg in enumerate(self.args) if arg.name in self.static_attributes)

    @cached_property
    def takes_device(self) -> bool:
        """Whether an attribute named ``device`` says where the op runs."""
        return "device" in self.by_name and Device in self.by_name["device"].check.exact

    @cached_property
    def writes(self) -> bool:
        """Whether it writes an input."""
        return bool(self.written_positions)

    @cached_property
    def indexes(self) -> bool:
        """Whether an input is an index."""
        return any(rule.reads == "index" for rule in self.input_rules)

    @cached_property
    def any_format(self) -> bool:
        """Whether its input comes in any format, and so the result has that format too."""
        return any(rule.format == ANY_FORMAT for rule in self.input_rules)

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
    def whole_axes_call(self) -> InferCall | None:
        """``whole_axes``, matched to the op's parameters."""
        if self.whole_axes is None:
            return None
        return InferCall.between(self.whole_axes, self.args, "whole_axes")

    @cached_property
    def grad_rules(self) -> dict[str, GradRule | None]:
        """``grad``, matched to the op's parameters."""
        return read_rules(self.grad or {}, self.args)

    @cached_property
    def signature(self) -> inspect.Signature:
        """The signature as callers see it, with Tensors."""
        parameters = [arg.parameter for arg in self.args]
        return inspect.Signature(parameters, return_annotation=self.out_type or REQUIRED)

    # An op's function has its OpDef as `__wrapped__`. So `help` finds the signature here, and
    # `inspect.getsource` goes on to the kernel.
    __signature__ = _InstanceAlias("signature")
    __wrapped__ = _InstanceAlias("kernel")

    def _contradiction(self) -> str | None:
        """The first way in which the options do not fit the signature, or each other."""
        attribute_names = [
            name for name in self.signature.parameters if not self.by_name[name].input
        ]
        has_main_group = any(rule.group == MAIN_GROUP for rule in self.input_rules)
        if not self.name:
            return "an op needs a name."
        if not self.infer_call and self.widen:
            return "widen needs infer, which gives the dtype to round to."
        if self.whole_axes_call and (self.elementwise or not self.infer):
            return "whole_axes needs infer, and is not for an elementwise op, which has none."
        if self.view and (not self.inputs or self.inputs[0].many):
            return "view=True needs one tensor as the first input."
        if self.view and self.widen and not self.input_rules[0].write:
            return "a view cannot be of a widened copy: drop view or widen."
        if self.view and self.input_rules[0].contiguous and not self.input_rules[0].write:
            return "a view cannot be of a contiguous copy: drop view or contiguous."
        if self.infer and self.out_type is None and not self.writes:
            return "infer has no outputs to describe: the op returns no tensor."
        if self.promote != "same" and not has_main_group:
            return f"promote={self.promote!r} needs an input in the main group."
        if self.any_format and (len(self.inputs) > 1 or self.inputs[0].many):
            return 'format="any" is for the one tensor input of an op.'
        if self.default_dtype and "dtype" not in attribute_names:
            return "default_dtype needs an attribute named dtype."
        return None

    def _check(self) -> None:
        if contradiction := self._contradiction():
            raise DefinitionError(contradiction)
        for arg, rule in zip(self.inputs, self.input_rules, strict=True):
            if rule.write and rule.autocast not in (None, "never"):
                raise DefinitionError(f"{arg.name} is written, so autocast cannot cast it.")
        for arg in self.attributes:
            if arg.default is not REQUIRED:
                arg.check(f"the default of {arg.name}", arg.default)
        self.check_kernel(self.kernel)
        read_rules(self.grad or {}, self.args)

    def check_kernel(self, kernel: Callable[..., Any]) -> None:
        """Raise an error if a kernel cannot take the op's arguments, or would mistake them."""
        try:
            signature = inspect.signature(kernel)
        except (TypeError, ValueError):
            return
        args, kwargs = self.arrange([() if arg.variadic else arg.name for arg in self.args])
        names = listed((arg.name for arg in self.args), "and")
        problem = f"the kernel {shown(str(signature))} cannot take {names}"
        try:
            received = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise DefinitionError(f"{problem}: {error}.") from None
        for name, parameter in signature.parameters.items():
            is_single = parameter.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
            if is_single and name in self.by_name and received.get(name) != name:
                raise DefinitionError(
                    f"{problem}: they are passed in this order, so the kernel's {name} would get "
                    f"{received.get(name, 'no value')}."
                )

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

# The options of a user's op are checked against the annotations of their fields.
_CHECKS = {
    field.name: check_for(field.type)
    for field in attrs.fields(OpDef)
    if field.name not in ("doc", "builtin", "tags")
}
