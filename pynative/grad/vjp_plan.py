"""``VjpPlan``: how to differentiate the calls of one plan. VJP is the vector-Jacobian product."""

import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import attrs

from ops.args import Arg
from ops.casting import compute_dtype
from ops.device import CPU, Device
from ops.dtype import HALVES, Kind, Number, float32
from ops.errors import listed
from ops.grad_rule import NEEDED, OUT, SPEC, GradRule
from ops.op_def import AnyOp
from pynative.api.functions import asarray, broadcast_to
from pynative.api.methods import namespace
from pynative.attribute_copies import copy_attribute
from pynative.backend.inputs import unchanged
from pynative.layer_recipes import Product
from pynative.pipeline.implicit_cast import checked_slice
from pynative.plan import OperandCasts, Plan, index_parts
from pynative.tree import tree_map
from pynative.weak import weak_entry

Convert = Callable[[Any], Any]


def missing_rule(g: Any) -> NoReturn:
    """Stands for a rule that the op lacks. The backward pass words the error."""
    raise NotImplementedError


@attrs.define(eq=False)
class VjpEdge:
    """How to get the gradient of an input, or of a joint rule's inputs, from the result's."""

    op_name: str
    arg: str
    rule: Callable[..., Any] = missing_rule
    """Called with the gradient and the saved values."""
    position: int = 0
    """The input's position among the call's values."""
    is_sequence: bool = False
    is_builtin: bool = True
    """A user's rule gets a read-only gradient, and its result is checked and copied."""
    parts: tuple["VjpEdge | None", ...] = ()
    """For each input of a joint rule, an edge with no rule, or None if it can have no gradient."""

    saved_template: list[Any] = attrs.Factory(list)
    """The saved values that the plan knows, with None in place of those that come with a call."""
    saved_arguments: list[tuple[int, int, Convert | None]] = attrs.Factory(list)
    """For each argument to save: its index in ``saved_template``, its position among the call's
    values, and any function that brings it to the form that a kernel would get."""
    saved_result: int | None = None
    """The index of the result in ``saved_template``, if the rule needs the result."""
    saved_needed: int | None = None
    """The index of ``needed`` in ``saved_template``. The backward pass fills it in."""

    settings: tuple[Number | None, Device | None, Product | None] | None = None
    """The autocast dtype, the default device and the recipe for the rule, if it needs any. The rule
    of a 16-bit or quantised product runs under autocast, and a rule creates its tensors on the
    call's device."""
    rounded_to: Number | None = None
    """The 16-bit dtype that the input was cast to, which its gradient passes through."""
    can_skip_checks: bool = False
    """Whether a result of the rule that has the input's spec needs no check, cast or copy."""
    summed_axes: dict[tuple[object, ...], tuple[int, ...]] = attrs.Factory(dict)
    """By the shapes of a rule's result and of its input, the axes that undo broadcasting."""


OUTPUT = VjpEdge("an output", "result", lambda g, index: g)
"""The edge from one output to its call with several outputs. The output's index is saved."""

COPIED = VjpEdge("Tensor", "data", lambda g: g)
"""The edge from a copy that no op has made to its source."""


@attrs.frozen
class VjpPlan:
    """All that a tape needs to know about one plan."""

    edges: tuple[VjpEdge, ...]
    """One for each floating input whose rule is not None. A joint rule's inputs share one."""
    writes: bool
    viewed: int | None
    """The position of the input that the result may be a view of."""
    attributes: tuple[tuple[int, str], ...]
    """The position and the name of each attribute. A caller may pass a tensor there."""
    plan: weakref.ref[Plan]


VJP_PLANS: dict[int, VjpPlan] = {}
"""By the ``id`` of each live plan that has run under a tape."""


def make_vjp_plan(plan: Plan) -> VjpPlan:
    """Make the VJP plan of a plan, at its first call under a tape, and cache it."""
    op, by_input = plan.op, {}
    for position, arg, casts in zip(op.input_positions, op.inputs, plan.casts, strict=True):
        assert arg.input is not None
        members = casts if isinstance(casts, tuple) else (casts,)
        has_gradient = op.grad_rules.get(arg.name, True) and arg.input.reads != "shape"
        if has_gradient and any(map(_is_floating_tensor, members)):
            by_input[arg.name] = _edge_of_input(plan, position, arg)
    edges: dict[object, VjpEdge] = {}
    for name, edge in by_input.items():
        rule = op.grad_rules.get(name)
        if rule is None:
            edges[name] = edge
        elif not rule.joint_inputs:
            edges[name] = _with_rule(edge, plan, rule)
        elif rule.joint_inputs not in edges:
            joint = _joint_edge(op, rule.joint_inputs, by_input)
            edges[rule.joint_inputs] = _with_rule(joint, plan, rule)
    attributes = tuple((i, arg.name) for i, arg in enumerate(op.args) if not arg.input)
    viewed = op.input_positions[0] if op.view else None
    reference = weak_entry(plan, VJP_PLANS, id(plan))
    vjp = VjpPlan(tuple(edges.values()), op.writes, viewed, attributes, reference)
    return VJP_PLANS.setdefault(id(plan), vjp)


def _normalizer(op: AnyOp, arg: Arg) -> Convert | None:
    """A saved argument must not change when the caller later changes its list or its index."""
    if arg.input is None:
        check = functools.partial(arg.check.__call__, arg.name)
        # The checked attributes of a built-in are all immutable.
        return check if op.tags.prevalidated else lambda x: copy_attribute(arg.name, check(x))
    if arg.input.reads == "index":
        return _read_index
    return (lambda members: members and tuple(members)) if arg.many else None


def _read_index(index: Any) -> tuple[Any, ...]:
    """A slice's ends may be tensors, which may be written later."""
    return tuple(checked_slice("key", x) if type(x) is slice else x for x in index_parts(index))


def _is_floating_tensor(casts: OperandCasts | None) -> bool:
    return casts is not None and casts.kind == "tensor" and casts.dtypes[0].category >= Kind.FLOAT


def _edge_of_input(plan: Plan, position: int, arg: Arg) -> VjpEdge:
    """The edge to one input, as yet with no rule."""
    op = plan.op
    is_builtin = op.tags.prevalidated
    edge = VjpEdge(op.name, arg.name, missing_rule, position, arg.many, is_builtin)
    specs: Any = plan.input_specs[op.inputs.index(arg)]
    if (dtype := specs[0].dtype if arg.many else specs.dtype) in HALVES:
        edge.rounded_to = dtype
    return edge


def _joint_edge(op: AnyOp, names: tuple[str, ...], by_input: dict[str, VjpEdge]) -> VjpEdge:
    parts = tuple(map(by_input.get, names))
    edge = VjpEdge(op.name, listed(names, "and"), is_builtin=op.tags.prevalidated, parts=parts)
    edge.rounded_to = next((each.rounded_to for each in parts if each and each.rounded_to), None)
    return edge


def _with_rule(edge: VjpEdge, plan: Plan, rule: GradRule) -> VjpEdge:
    """Give an edge its rule, and the list of what to save for that rule."""
    op = plan.op
    specs = {each.name: spec for each, spec in zip(op.inputs, plan.input_specs, strict=True)}
    has_halves = any(dtype in HALVES for each in plan.operands for dtype in each.dtypes)
    autocast_dtype, widens = None, False
    product = _quantized_product(plan, edge.position)
    if op.tags.product:
        autocast_dtype = edge.rounded_to or (float32 if product else None)
    elif has_halves:  # Also where the kernel widens by itself, as a mean's does.
        widens = op.widen is True or op.promote == "to_float" or op.autocast == "float32"
    if autocast_dtype is not None or plan.device is not CPU:
        edge.settings = autocast_dtype, None if plan.device is CPU else plan.device, product
    is_one_tensor = not edge.is_sequence and not edge.parts
    edge.can_skip_checks = edge.is_builtin and is_one_tensor and edge.rounded_to is None

    edge.saved_template = [None] * len(rule.saves)
    recasts: dict[int, Convert] = {}
    for index, name in enumerate(rule.saves):
        if name in plan.attributes:
            edge.saved_template[index] = copy_attribute(name, plan.attributes[name])
        elif name in op.by_name:
            saved = op.by_name[name]
            edge.saved_arguments.append((index, op.args.index(saved), _normalizer(op, saved)))
            if saved.input and (recast := _recast(plan, saved, autocast_dtype, widens)):
                recasts[index] = recast
        elif name == OUT:
            edge.saved_result = index
            if widens:
                recasts[index] = _in_float32
        elif name == NEEDED:
            edge.saved_needed = index
        else:
            edge.saved_template[index] = specs[name.removesuffix(SPEC)]
    edge.rule = _bound(rule)
    if recasts or widens or not edge.is_builtin:
        edge.rule = functools.partial(_call_prepared, edge.rule, recasts, widens, edge.is_builtin)
    return edge


def _quantized_product(plan: Plan, position: int) -> Product | None:
    """How the rule for one factor of a quantised ``matmul`` or ``linear`` is quantised."""
    left, right, *_ = [each.quantization for each in plan.operands] + [None, None]
    if left is None or right is None or position > 1:
        return None
    product = Product(left.recipe, left.role, right.role).gradient_for(position)
    if plan.op.name == "linear" and position == 1:  # Its weight is transposed.
        return Product(product.recipe, product.right, product.left)
    return product


def _call_prepared(
    rule: Any, recasts: dict[int, Convert], widens: bool, is_builtin: bool, g: Any, *saved: Any
) -> Any:
    """Call a rule on the dtypes that it runs in. If it ``widens``, 16-bit floats become float32."""
    values = [recasts[i](each) if i in recasts else each for i, each in enumerate(saved)]
    g = _in_float32(g) if widens else g
    if not is_builtin:  # Other rules may get the same gradient, so it must not be written.
        g = tree_map(lambda each: broadcast_to(each, each.shape), g)
    return rule(g, *values)


def _bound(rule: GradRule) -> Callable[..., Any]:
    function = rule.function
    if rule.takes_namespace:
        function = types.MethodType(function, namespace())  # Faster than a partial.
    if rule.is_positional:
        return function
    return lambda g, *saved: function(g, **dict(zip(rule.saves, saved, strict=True)))


def _recast(plan: Plan, arg: Arg, autocast_dtype: Number | None, widens: bool) -> Convert | None:
    """The function that repeats the forward casts of a saved input. None if it needs none."""
    op, index = plan.op, plan.op.inputs.index(arg)
    casts: Any = plan.casts[index]
    if casts is None or op.input_rules[index].reads == "index":
        return None
    if not arg.many:
        return _cast_again(op, autocast_dtype, widens, casts, plan.input_specs[index])
    pairs = zip(casts, plan.input_specs[index], strict=True)
    recasts = [_cast_again(op, autocast_dtype, widens, *pair) or unchanged for pair in pairs]
    return lambda values: tuple(map(operator.call, recasts, values))


def _cast_again(
    op: AnyOp, autocast_dtype: Number | None, widens: bool, casts: OperandCasts, spec: Any
) -> Convert | None:
    dtype = compute_dtype(spec.dtype) if widens else spec.dtype
    if casts.kind == "number" and op.tags.prevalidated and op.widen == "scalars":
        return None  # These rules only multiply or divide by it.
    if casts.kind != "tensor":  # Convert a number now, so the rule cannot round it to float32.
        return lambda number: asarray(number, dtype=dtype)
    if autocast_dtype is not None and casts.dtypes[0].category is Kind.FLOAT:
        return None  # Autocast casts it again, and finds a Parameter's cached cast.
    if casts.dtypes[0] is spec.dtype is dtype:
        return None
    return lambda tensor: asarray(asarray(tensor, dtype=spec.dtype), dtype=dtype)


def _in_float32(value: Any) -> Any:
    """A result or its gradient, with 16-bit floats in float32."""
    return tree_map(lambda each: each.astype(compute_dtype(each.dtype), copy=False), value)
