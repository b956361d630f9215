"""``FrontendOpRunInfo``: one call of an op, and every decision made about it."""

import functools
import operator
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
from attrs import field

from ops.args import Input
from ops.device import CPU, Device
from ops.dtype import Number
from ops.errors import DispatchValueError, shown
from ops.formats import Format
from ops.op_def import AnyOp
from ops.out_type import OutType
from ops.recipes import Quantization
from ops.spec import TensorSpec, shape_text


class Location(NamedTuple):
    """A line of source."""

    file: str
    line: int

    def __str__(self) -> str:
        return self._in_cell() or f"{os.path.basename(self.file)}:{self.line}"

    def in_full(self) -> str:
        """Like ``str``, with the file's whole path."""
        return self._in_cell() or f"{self.file}:{self.line}"

    def _in_cell(self) -> str | None:
        """IPython compiles each cell under a made-up file name, and knows the cell's number."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        format_code_name = shell and getattr(shell.compile, "format_code_name", None)  # Not in 7.
        name = format_code_name and format_code_name(self.file)
        return f"{' '.join(name)}, line {self.line}" if name else None


class OpGradInfo(NamedTuple):
    """The forward call whose gradient a backward op helps to compute."""

    op_name: str
    arg: str | None
    """The input that the gradient is for. None where one rule makes those of several inputs."""
    scope: str
    location: Location


class Cast(NamedTuple):
    """One implicit conversion of one argument, and why it is made."""

    stage: str
    arg: str
    source: Number | Format | Device
    """A dtype, a format or a device: whichever it is that changes."""
    target: Number | Format | Device | Quantization
    reason: str


_shared_cast = functools.lru_cache(maxsize=1024)(Cast)  # A recording holds one for each call.


@attrs.define(eq=False, weakref_slot=False)
class Operand:
    """One tensor or number among a call's inputs, on its way through the stages."""

    name: str
    """As in ``x1``, or ``arrays[0]`` for a member of a sequence."""
    input_rule: Input = field(repr=False)
    value: Any = field(repr=False)
    """A Tensor or a Python number. A spec where there is no data."""
    given: TensorSpec
    spec: TensorSpec
    """After the casts so far."""


@attrs.define(eq=False, repr=False, weakref_slot=False)
class FrontendOpRunInfo:
    """One call of an op. Each stage fills in its part, and printing it shows them all."""

    op_def: AnyOp
    args: tuple[Any, ...]
    """The positional arguments, as given."""
    kwargs: dict[str, Any]
    scope: str
    rules: str
    """The name of the rule set."""
    location: Location
    serial: int
    """A number that no other call in this process has."""
    started: int
    """By ``time.perf_counter_ns``."""
    stage: str | None = None
    """The last stage that finished."""

    # implicit_cast
    operands: tuple[Operand, ...] = ()
    bound: tuple[Any, ...] = ()
    """For each tensor parameter: its operand, a tuple of them, or None. Often ``operands``."""
    attrs: dict[str, Any] = field(factory=dict)

    # mixed_precision and signature_cast
    casts: list[Cast] = field(factory=list)
    result_dtype: Number | None = None
    """What promotion gives the result: the main group's dtype, or bool for a comparison."""
    device: Device = CPU
    """Where the call runs."""

    # predict
    out_type: OutType | None = None
    out_specs: tuple[TensorSpec, ...] | None = None
    """None while only the kernel can tell."""

    # execute
    outputs: tuple[Any, ...] = ()
    result: Any = None
    """What the caller gets: the outputs, in the structure of ``out_type``."""

    error_message: str | None = None
    """The message of the error, if a stage rejected the call."""
    op_grad_info: OpGradInfo | None = field(default=None, kw_only=True)
    """In a backward pass, the forward call. Its scope and location are then this call's too."""
    cast_by_hand: Callable[[Operand, str, Number, str], None] | None = field(
        default=None, kw_only=True
    )
    """What ``cast`` calls. It is set only while the call waits between two stages."""

    @property
    def op_name(self) -> str:
        """The op's name in the registry."""
        return self.op_def.name

    @property
    def inputs(self) -> tuple[Any, ...]:
        """For each tensor parameter, its spec after the casts so far: a tuple for a sequence."""
        if self.bound is self.operands:
            return tuple(map(_spec_of, self.operands))
        return map_operands(self.bound, _spec_of)

    @property
    def values(self) -> tuple[Any, ...]:
        """Like ``inputs``, with the tensors and numbers themselves, before any cast."""
        if self.bound is self.operands:
            return tuple(map(_value_of, self.operands))
        return map_operands(self.bound, _value_of)

    @property
    def has_formats(self) -> bool:
        """Whether any input or output is in a format other than the default."""
        specs = [spec for each in self.operands for spec in (each.given, each.spec)]
        return any(spec.layout for spec in (*specs, *(self.out_specs or ())))

    def call_with(
        self, value_for: Callable[[Operand], Any], attributes: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of this call again, with other values for its operands and attributes."""
        inputs, args = iter(map_operands(self.bound, value_for)), self.op_def.args
        return self.op_def.arrange([next(inputs) if a.input else attributes[a.name] for a in args])

    def cast(self, operand: Operand, stage: str, dtype: Number, reason: str) -> None:
        """Cast an operand by hand, where ``break_on`` or ``observe`` stops before ``predict``.

        ``stage`` and ``reason`` are the labels that the run-info shows for the cast.
        """
        if self.cast_by_hand is None:
            raise DispatchValueError(
                f"{self.op_name}: info.cast works only while break_on or observe has stopped the "
                "call, before predict."
            )
        self.cast_by_hand(operand, stage, dtype, reason)

    def add_cast(self, operand: Operand, stage: str, dtype: Number, reason: str) -> None:
        """For a stage: decide a cast, which ``execute`` applies. MindSpore's ``DoNormalCast``."""
        self.casts.append(_shared_cast(stage, operand.name, operand.spec.dtype, dtype, reason))
        operand.spec = operand.spec.with_dtype(dtype)

    @property
    def quantizations(self) -> dict[str, Quantization]:
        """How a recipe rounds each operand that it applies to, by the operand's name."""
        return {x.arg: x.target for x in self.casts if isinstance(x.target, Quantization)}

    def casts_by_operand(self) -> dict[str, list[Cast]]:
        """The casts in order, under the name of each operand that has any."""
        grouped: dict[str, list[Cast]] = {}
        for cast in self.casts:
            grouped.setdefault(cast.arg, []).append(cast)
        return grouped

    def render(self, *, ge: bool = False) -> str:
        """The call as a small table. With ``ge``, dtypes and formats have Graph Engine's names."""
        return _render(self, _in_ge_terms if ge else lambda thing, rank: str(thing))

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        import html

        # Jupyter's style sheets would give it the font of prose, and wrap it.
        style = "font-family:monospace;white-space:pre;overflow-x:auto"
        return f'<pre style="{style}">{html.escape(self.render())}</pre>'


_spec_of, _value_of = operator.attrgetter("spec"), operator.attrgetter("value")


def map_operands(members: tuple[Any, ...], part: Callable[[Operand], Any]) -> tuple[Any, ...]:
    """``bound``, with ``part(operand)`` in place of each operand."""
    mapped = []
    for each in members:
        if type(each) is Operand:
            mapped.append(part(each))
        else:
            mapped.append(map_operands(each, part) if type(each) is tuple else each)
    return tuple(mapped)


Spell = Callable[[Any, int | None], str]  # Writes a spec, a dtype or a format, at a rank.


def _in_ge_terms(
    thing: TensorSpec | Number | Format | Device | Quantization, rank: int | None
) -> str:
    from ops import ge

    if isinstance(thing, Device | Quantization):
        return str(thing)
    if isinstance(thing, Number):
        return ge.data_type(thing).name
    if isinstance(thing, Format):
        return ge.format_of(thing, rank).name
    return thing.describe(_in_ge_terms(thing.dtype, rank), _in_ge_terms(thing.format, rank))


def _render(info: FrontendOpRunInfo, spell: Spell) -> str:
    casts = info.casts_by_operand()
    rows = []
    for operand in info.operands:
        rows += _operand_rows(operand, casts.get(operand.name, []), spell)
    defaults = {arg.name: arg.default for arg in info.op_def.attributes}
    rows += [
        (name, spell(value, None) if isinstance(value, Number | Format) else shown(value), "", "")
        for name, value in info.attrs.items()
        if shown(value) != shown(defaults[name])
    ]
    widths = [max([3, *(len(row[i]) for row in rows if row[2] or not i)]) for i in range(3)]
    head = f"{info.op_name} at {info.location}"
    if info.scope:
        head += f" in {info.scope}"
    if info.op_grad_info:
        head += f", in the backward pass of {info.op_grad_info.op_name}"
    if info.rules != "default":
        head += f", by the {info.rules} rules"
    lines = [head] + [
        f"  {name:{widths[0]}} {given:{widths[1]}}  {target:{widths[2]}}  {why}".rstrip()
        for name, given, target, why in rows
    ]
    if info.stage in ("predict", "execute"):
        specs = ", ".join(spell(spec, spec.ndim) for spec in info.out_specs or ())
        lines.append(f"  {'out':{widths[0]}} {info.out_type} {specs}".rstrip())
    return "\n".join(lines)


def _operand_rows(
    operand: Operand, casts: list[Cast], spell: Spell
) -> list[tuple[str, str, str, str]]:
    rank, tiles = operand.given.ndim, ""
    if operand.spec.layout is not None:
        tiles = shape_text(operand.spec.device_shape)
    steps = [
        (
            f"-> {spell(cast.target, rank)}{tiles if isinstance(cast.target, Format) else ''}",
            f"{cast.stage}: {cast.reason}",
        )
        for cast in casts
    ]
    if operand.given.weak and not operand.spec.weak:
        steps = [
            (f"-> {spell(operand.spec.dtype, rank)}", "a Python number has no width of its own")
        ]
    first, *rest = steps or [("", "written" if operand.input_rule.write else "")]
    given = str(operand.given) if operand.given.weak else spell(operand.given, rank)
    return [(operand.name, given, *first), *(("", "", *step) for step in rest)]
