"""From a plan to the steps that differentiate it: what each saves, and in which dtypes it runs."""

import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ops.args import Arg
from ops.casting import widened
from ops.device import CPU, Device
from ops.dtype import HALVES, Kind, Number
from ops.grad_rule import OUT, SPEC, GradRule
from ops.op_def import AnyOp
from pynative.pipeline.implicit_cast import checked_slice
from pynative.plan import Plan
from pynative.plan.inputs import OperandCasts, index_parts
from pynative.tensor import Tensor

_pn: Any = sys.modules["pynative"]
Prepare = Callable[[Any], Any]


@attrs.define(eq=False)
class Step:
    """From the gradient of a call's result to that of one input."""

    op_name: str
    arg: str
    rule: Callable[..., Any] | None
    """Called with the gradient and what was saved. None if the op has no rule."""
    position: int = 0
    """The input's position among the call's values."""
    is_sequence: bool = False
    pick: Callable[[tuple[Any, ...]], tuple[Any, ...]] | None = None
    """What to save, from the call's values, its result and ``constants``."""
    constants: tuple[Any, ...] = ()
    prepares: tuple[tuple[int, Prepare], ...] = ()
    """For the saved values that the forward call cast, their positions and those casts."""
    widens: bool = False
    """Whether the rule runs in float32, in place of 16 bits."""
    low: Number | None = None
    """For a product in 16 bits, that dtype. Its rule runs under autocast."""
    rounded_to: Number | None = None
    """The 16-bit dtype that the input was cast to, which its gradient passes through."""
    device: Device | None = None
    """The call's device, if not the CPU. What the rule creates is made there."""
    is_trusted: bool = True
    summed_axes: dict[tuple[object, ...], tuple[int, ...]] = attrs.Factory(dict)
    """By the shapes of a rule's result and of its input, the axes that undo broadcasting."""
    is_plain: bool = False
    """Whether it is a built-in's rule for one tensor, with no cast before or after it."""


@attrs.frozen
class Recipe:
    """All that a tape needs of one plan."""

    steps: tuple[Step, ...]
    """One for each floating input whose rule is not None."""
    readers: tuple[tuple[int, Prepare], ...]
    """By position, what brings a sequence, an index or an attribute to its checked form."""
    attribute_positions: tuple[int, ...]
    """Where the unplanned attributes are. On a replay, one may be a 0-d tensor."""


def recipe_for(plan: Plan) -> Recipe:
    """Make a plan's recipe, at its first call under a tape, and keep it in the plan."""
    op, steps = plan.op, []
    readers: list[tuple[int, Prepare]] = []
    for position, arg, casts in zip(op.input_positions, op.inputs, plan.casts, strict=True):
        assert arg.input is not None
        if isinstance(casts, tuple):
            readers.append((position, _read_index if arg.input.reads == "index" else tuple))
        members = casts if isinstance(casts, tuple) else (casts,)
        has_gradient = op.grad_rules.get(arg.name, True) and arg.input.reads != "shape"
        if has_gradient and any(map(_is_floating_tensor, members)):
            steps.append(_step(plan, position, arg, casts))
    saved = {name for rule in op.grad_rules.values() if rule for name in rule.saves}
    unplanned = []
    for position, arg in enumerate(op.args):
        if not arg.input and arg.name not in plan.attributes:
            unplanned.append(position)
            if arg.name in saved:
                readers.append((position, functools.partial(arg.check.__call__, arg.name)))
    plan.recipe = recipe = Recipe(tuple(steps), tuple(readers), tuple(unplanned))
    return recipe


def _read_index(index: Any) -> tuple[Any, ...]:
    """A slice's ends may be tensors, which may be written later."""
    return tuple(checked_slice("key", x) if type(x) is slice else x for x in index_parts(index))


def _is_floating_tensor(casts: OperandCasts | None) -> bool:
    return casts is not None and casts.kind == "tensor" and casts.dtypes[0].category >= Kind.FLOAT


def _step(plan: Plan, position: int, arg: Arg, casts: Any) -> Step:
    op, rule = plan.op, plan.op.grad_rules.get(arg.name)
    step = Step(op.name, arg.name, None, position, is_sequence=arg.many, is_trusted=op.trusted)
    if rule is None:
        return step
    step.device = None if plan.device is CPU else plan.device
    specs = {each.name: spec for each, spec in zip(op.inputs, plan.input_specs, strict=True)}
    own = specs[arg.name][0] if arg.many else specs[arg.name]
    if own.dtype in HALVES:
        step.rounded_to = own.dtype
    has_halves = any(dtype in HALVES for each in plan.operands for dtype in each.dtypes)
    if op.is_product:
        step.low = step.rounded_to
    elif has_halves:  # Also where the kernel widens by itself, as a mean's does.
        step.widens = op.widen is True or op.promote == "to_float" or op.autocast == "float32"

    step.rule = _bound(rule)
    places, prepares = [], []  # A place is an index into (*values, result, *constants).
    constants: list[Any] = []
    for index, name in enumerate(rule.saves):
        if name in op.by_name and name not in plan.attributes:
            places.append(op.args.index(op.by_name[name]))
            if name in specs and (prepare := _prepare(plan, step, name, specs[name])):
                prepares.append((index, prepare))
        elif name == OUT and name not in plan.attributes:
            places.append(len(op.args))
            if step.widens:
                prepares.append((index, widen))
        else:
            places.append(len(op.args) + 1 + len(constants))
            is_attribute = name in plan.attributes
            constants.append(plan.attributes[name] if is_attribute else specs[name[: -len(SPEC)]])
    step.constants, step.prepares = tuple(constants), tuple(prepares)
    step.is_plain = op.trusted and not (arg.many or has_halves or prepares or step.device)
    if len(places) > 1:
        step.pick = operator.itemgetter(*places)
    elif places:  # Given one index, itemgetter would give no tuple.
        step.pick = operator.itemgetter(slice(places[0], places[0] + 1))
    return step


def _bound(rule: GradRule) -> Callable[..., Any]:
    function = rule.function
    if rule.takes_namespace:
        function = types.MethodType(function, _pn)  # Quicker than a partial.
    if rule.is_positional:
        return function
    return lambda g, *saved: function(g, **dict(zip(rule.saves, saved, strict=True)))


def _prepare(plan: Plan, step: Step, name: str, spec: Any) -> Prepare | None:
    """The function that repeats the forward casts of a saved input. None if it needs none."""
    op = plan.op
    arg = op.by_name[name]
    casts: Any = plan.casts[op.inputs.index(arg)]
    assert arg.input is not None
    if casts is None or arg.input.reads == "index":
        return None
    if arg.many:
        each_prepare = [_cast_again(op, step, *pair) for pair in zip(casts, spec, strict=True)]
        return lambda values: tuple(
            value if prepare is None else prepare(value)
            for prepare, value in zip(each_prepare, values, strict=True)
        )
    return _cast_again(op, step, casts, spec)


def _cast_again(op: AnyOp, step: Step, casts: OperandCasts, spec: Any) -> Prepare | None:
    dtype = widened(spec.dtype) if step.widens else spec.dtype
    if casts.kind == "number" and op.trusted and op.widen == "scalars":
        return None  # These rules only multiply or divide by it.
    if casts.kind != "tensor":  # Left a number, it might pass through float32 in the rule.
        return lambda number: _pn.asarray(number, dtype=dtype)
    if step.low is not None and casts.dtypes[0].category is Kind.FLOAT:
        return None  # Autocast casts it again, and finds a Parameter's kept cast.
    if casts.dtypes[0] is spec.dtype is dtype:
        return None
    return lambda tensor: _pn.asarray(_pn.asarray(tensor, dtype=spec.dtype), dtype=dtype)


def widen(value: Any) -> Any:
    """A result or its gradient, with 16-bit floats in float32."""
    if isinstance(value, Tensor):
        return value.astype(widened(value.dtype), copy=False)
    members: Sequence[Any] | None = value
    return None if members is None else getattr(value, "_make", tuple)(map(widen, members))
