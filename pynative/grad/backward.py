"""A backward pass: each rule in reverse order, with broadcasting and casts undone around it."""

import sys
from collections.abc import Collection
from typing import Any

from ops.dtype import HALVES, Kind, Number, float32
from ops.errors import DefinitionError, DispatchError, DispatchTypeError, reworded, shown
from ops.promotion import RULE_SETS
from ops.spec import TensorSpec, shape_text
from pynative.grad.nodes import Node
from pynative.grad.steps import Step, widen
from pynative.mode import MODE, Layer, Mode, Policy
from pynative.run_info import OpGradInfo
from pynative.tensor import Tensor

_pn: Any = sys.modules["pynative"]
_POLICIES = {each: Policy(each, "auto", {}, (), key=f"{each} auto ()") for each in HALVES}
_DEFAULT_RULES = RULE_SETS["default"]


class Backward:
    """One pass over a tape's nodes. It leaves the mode changed, for its caller to put back."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._plain = self._mode_for(None, None)
        self._gradients: dict[Node, Tensor] = {}

    def _mode_for(self, low: Number | None, forward: OpGradInfo | None) -> Mode:
        """Autocast is off, but for a product that ran in 16 bits."""

        def apply(mode: Mode) -> None:
            mode.rules, mode.device, mode.bridge = _DEFAULT_RULES, None, None
            mode.policy = None if low is None else _POLICIES[low]
            mode.op_grad_info = forward

        return self._mode.under(Layer(None, apply))

    def run(
        self, nodes: list[Node], seeds: list[tuple[Node, Tensor]], wanted: Collection[Node]
    ) -> dict[Node, Tensor]:
        """The gradient of each wanted node that has one. It empties ``nodes`` as it goes."""
        gradients, found, is_observed = self._gradients, {}, bool(self._mode.observers)
        MODE.set(self._plain)
        for node, seed in seeds:
            self._add(node, seed)
        while nodes:
            node = nodes.pop()
            g: Any = gradients.get(node) if node.parts is None else self._of_parts(node.parts)
            if g is None:
                continue
            if node.parts is None:
                if g._spec.dtype is not node.spec.dtype:  # It was added up in float32.
                    g = gradients[node] = g.astype(node.spec.dtype)
                if node in wanted:
                    found[node] = g
                if (
                    node.edges
                ):  # Else it may be one of several outputs, whose call is still to come.
                    del gradients[node]
            for step, parent, saved in node.edges:
                is_special = is_observed or step.low is not None
                if is_special:
                    forward = OpGradInfo(step.op_name, step.arg, node.scope, node.location)
                    MODE.set(self._mode_for(step.low, forward))
                result = _call_rule(step, node, g, saved)
                if step.low is not None:
                    MODE.set(self._mode_for(None, forward) if is_observed else self._plain)
                if step.is_sequence:
                    self._add_each(step, node, parent, result)
                elif type(result) is Tensor and result._spec is parent.spec and step.is_plain:
                    self._add(parent, result)
                else:
                    self._add(parent, _fitted(step, node, result, parent.spec))
        return found

    def _of_parts(self, parts: list[Node | TensorSpec]) -> tuple[Tensor | None, ...] | None:
        """An output that was not used has zeros, and one that is no float has None."""
        nodes = [each for each in parts if isinstance(each, Node)]
        if not any(each in self._gradients for each in nodes):
            return None
        for each in nodes:
            if each not in self._gradients:
                self._gradients[each] = zeros_for(each.spec)
        return tuple(self._gradients.pop(x) if isinstance(x, Node) else None for x in parts)

    def _add_each(self, step: Step, node: Node, parents: list[Node | None], results: Any) -> None:
        if not isinstance(results, list | tuple) or len(results) != len(parents):
            problem = (
                f"must give {len(parents)} gradients, one for each member, not {shown(results)}"
            )
            raise _bad_rule(step, node, problem)
        for parent, result in zip(parents, results, strict=True):
            if parent is not None:
                self._add(parent, _fitted(step, node, result, parent.spec))

    def _add(self, node: Node, gradient: Tensor) -> None:
        so_far = self._gradients.get(node)
        if so_far is None:
            self._gradients[node] = gradient
        elif so_far._spec.dtype in HALVES:
            self._gradients[node] = so_far.astype(float32) + gradient
        else:
            self._gradients[node] = so_far + gradient


def zeros_for(spec: TensorSpec) -> Tensor:
    """The gradient of a tensor that the result does not depend on."""
    return _pn.zeros(spec.shape, dtype=spec.dtype, device=spec.device)  # type: ignore[no-any-return]


def laid_out_as(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """A tensor on the device and in the format of a spec."""
    if tensor._spec is spec:
        return tensor
    usual = TensorSpec(spec.shape, spec.dtype, spec.format, None, spec.groups, device=spec.device)
    c0 = None if usual == spec else spec.c0
    return _pn.to_format(tensor.to_device(spec.device), spec.format, c0, spec.groups)  # type: ignore[no-any-return]


def _call_rule(step: Step, node: Node, g: Any, saved: Any) -> Any:
    if step.rule is None:
        raise DispatchTypeError(
            f"{step.op_name}: it has no gradient rule for {step.arg}, which the call at "
            f"{node.location} needs.\nGive the op one with grad=, or pass {step.arg} through "
            "pn.stop_gradient."
        )
    try:
        if step.prepares:
            saved = list(saved)
            for index, prepare in step.prepares:
                saved[index] = prepare(saved[index])
        return step.rule(widen(g) if step.widens else g, *saved)
    except Exception as error:
        note = f"In the gradient of {step.op_name} for {step.arg}, called at {node.location}."
        if isinstance(error, DispatchError):
            reworded(error, after=f"\n{note}")
        else:
            error.add_note(note)
        raise


def _bad_rule(step: Step, node: Node, problem: str) -> DefinitionError:
    return DefinitionError(
        f"{step.op_name}: for the call at {node.location}, the rule for {step.arg} {problem}."
    )


def _fitted(step: Step, node: Node, gradient: Any, spec: TensorSpec) -> Tensor:
    """A rule's result in the shape and the dtype of its input, as the caller gave that."""
    if not isinstance(gradient, Tensor):
        raise _bad_rule(step, node, f"must give a Tensor, not {shown(gradient)}")
    if gradient.dtype.category is Kind.COMPLEX and spec.dtype.category is not Kind.COMPLEX:
        gradient = gradient.real
    if gradient.shape != spec.shape:
        gradient = _unbroadcast(step, node, gradient, spec)
    if step.rounded_to is not None and gradient.dtype is not step.rounded_to:
        gradient = gradient.astype(step.rounded_to)
    # A user's rule may give a tensor that the user holds, so that is copied.
    is_ready = step.is_trusted and gradient.dtype is spec.dtype
    return gradient if is_ready else gradient.astype(spec.dtype)  # type: ignore[no-any-return]


def _unbroadcast(step: Step, node: Node, gradient: Tensor, spec: Any) -> Tensor:
    """Sum over the axes along which the input was repeated."""
    have, rank = gradient.shape, max(gradient.ndim, spec.ndim)
    sizes, wanted = _to_rank(have, rank), _to_rank(spec.shape, rank)
    axes = [i for i in range(rank) if sizes[i] != wanted[i]]
    fits = all(wanted[i] == 1 for i in axes)
    if not step.is_trusted:  # Any other axis is a mistake, which a sum would hide.
        outputs: Any = _to_rank(node.spec.shape or (), rank)[-rank:]
        fits = fits and len(have) >= spec.ndim and all(sizes[i] == outputs[i] for i in axes)
    if not fits:
        problem = f"gives the shape {shape_text(have)}, but {step.arg} has {shape_text(spec.shape)}"
        raise _bad_rule(step, node, problem)
    if axes:
        is_narrow = gradient.dtype in HALVES and step.rounded_to is None
        dtype = spec.dtype if is_narrow else None
        gradient = _pn.sum(gradient, axis=tuple([i - rank for i in axes]), dtype=dtype)
    return gradient if gradient.shape == spec.shape else _pn.reshape(gradient, spec.shape)


def _to_rank(shape: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(shape)) + shape
