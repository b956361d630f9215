"""A backward pass: each rule in reverse order, with broadcasting and casts undone around it."""

import sys
from collections.abc import Collection
from typing import Any

from ops.device import Device
from ops.dtype import HALVES, Kind, Number, float32
from ops.errors import DefinitionError, DispatchError, DispatchTypeError, reworded, shown
from ops.promotion import RULE_SETS
from ops.spec import TensorSpec, shape_text
from pynative.backend.kept_casts import Keeper
from pynative.grad.nodes import Node
from pynative.grad.steps import Step, widen
from pynative.grad.trees import map_tree
from pynative.mode import MODE, Layer, Mode, Policy
from pynative.run_info import OpGradInfo
from pynative.tensor import Tensor

_pn: Any = sys.modules["pynative"]
_POLICIES = {each: Policy(each, "auto", {}, (), key=f"{each} auto ()") for each in HALVES}
_SHAPES_KEPT = 16
_DEFAULT_RULES = RULE_SETS["default"]


class Backward:
    """One pass over a tape's nodes. It leaves the mode changed, for its caller to put back."""

    def __init__(self, mode: Mode, keeper: Keeper | None) -> None:
        self._mode, self._keeper = mode, keeper
        self._usual = self._mode_for(None, None, None)
        self._modes: dict[object, Mode] = {(None, None): self._usual}
        self._gradients: dict[Node, Tensor] = {}

    def _mode_for(
        self, low: Number | None, device: Device | None, forward: OpGradInfo | None
    ) -> Mode:
        """Autocast is off, but for a product that ran in 16 bits."""
        keeper = self._keeper  # If `apply` held `self`, a cycle would keep the gradients alive.

        def apply(mode: Mode) -> None:
            mode.rules, mode.device, mode.bridge = _DEFAULT_RULES, device, None
            mode.policy = None if low is None else _POLICIES[low]
            mode.keeper, mode.op_grad_info = mode.keeper or keeper, forward

        return self._mode.under(Layer(None, apply))

    def run(
        self,
        nodes: list[Node],
        seeds: list[tuple[Node, Tensor]],
        wanted: Collection[Node],
        is_last_pass: bool,
    ) -> dict[Node, Tensor]:
        """The gradient of each wanted node that has one."""
        gradients, is_observed = self._gradients, bool(self._mode.observers)
        found: dict[Node, Tensor] = {}
        MODE.set(self._usual)
        for node, seed in seeds:
            self._add(node, seed)
        for node in reversed(nodes):
            g: Any = gradients.pop(node, None)
            if g is None:
                if node.parts is None or (g := self._gradients_of_parts(node.parts)) is None:
                    continue
            elif g._spec is not node.spec:  # It may be a sum in float32.
                g = g.astype(node.spec.dtype, copy=False)
            if node in wanted:
                found[node] = g
            edges = node.edges
            if not edges:  # It may be one of several outputs, whose call is still to come.
                gradients[node] = g
            for step, parent, saved in edges:
                if is_observed or not step.is_plain:
                    self._take_step(step, node, parent, g, saved)
                    continue
                try:  # `_take_step` inlined, for the many steps that need no cast.
                    result = step.rule(g, *saved)  # type: ignore[misc]
                except Exception as error:
                    raise _with_note(error, step, node) from error.__cause__
                if result._spec is not parent.spec:
                    fit = _unbroadcast if result._spec.dtype is parent.spec.dtype else _fitted
                    result = fit(step, node, result, parent.spec)
                so_far = gradients.get(parent)
                gradients[parent] = result if so_far is None else so_far + result
            if is_last_pass:  # What it saved is freed now.
                edges.clear()
        return found

    def _take_step(self, step: Step, node: Node, parent: Any, g: Any, saved: Any) -> None:
        self._set_mode(step, node, step.low, step.device)
        result = _call_rule(step, node, g, saved)
        self._set_mode(step, node, None, None)
        if step.is_sequence:
            self._add_each(step, node, parent, result)
        else:
            self._add(parent, _fitted(step, node, result, parent.spec))

    def _set_mode(self, step: Step, node: Node, low: Number | None, device: Device | None) -> None:
        if self._mode.observers:
            forward = OpGradInfo(step.op_name, step.arg, node.place[0], node.location)
            MODE.set(self._mode_for(low, device, forward))
        else:
            mode = self._modes.get((low, device)) or self._mode_for(low, device, None)
            self._modes[low, device] = mode
            MODE.set(mode)

    def _gradients_of_parts(
        self, parts: list[Node | TensorSpec]
    ) -> tuple[Tensor | None, ...] | None:
        """The gradients of a call's outputs: zeros for an unused one, and None for a non-float."""
        nodes = [each for each in parts if isinstance(each, Node)]
        if not any(each in self._gradients for each in nodes):
            return None
        for each in nodes:
            if each not in self._gradients:
                self._gradients[each] = zeros_for(each.spec)
        return tuple(self._gradients.pop(x) if isinstance(x, Node) else None for x in parts)

    def _add_each(self, step: Step, node: Node, parents: list[Node | None], results: Any) -> None:
        if not isinstance(results, list | tuple) or len(results) != len(parents):
            wanted = f"{len(parents)} gradients, one for each member"
            raise _bad_rule(step, node, f"must give {wanted}, not {shown(results)}")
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
        g = widen(g) if step.widens else g
        return step.rule(g if step.is_trusted else map_tree(_read_only, g), *saved)
    except Exception as error:
        raise _with_note(error, step, node) from error.__cause__


def _read_only(g: Tensor) -> Any:
    """A view that a user's rule cannot write, since other rules may get the same tensor."""
    return _pn.broadcast_to(g, g.shape)


def _with_note(error: Exception, step: Step, node: Node) -> Exception:
    note = f"In the gradient of {step.op_name} for {step.arg}, called at {node.location}."
    if isinstance(error, DispatchError):
        return reworded(error, after=f"\n{note}")
    error.add_note(note)
    return error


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
    key = gradient._spec.shape, spec.shape
    axes = step.summed_axes.get(key)
    if axes is None:
        if len(step.summed_axes) > _SHAPES_KEPT:  # One plan serves slices of every length.
            step.summed_axes.clear()
        axes = step.summed_axes[key] = _repeated_axes(step, node, gradient, spec)
    if axes and (step.rounded_to or gradient._spec.dtype not in HALVES):
        gradient = _pn.sum(gradient, axis=axes)
    elif axes:  # The input was never in 16 bits, so its sum need not fit them.
        gradient = _pn.sum(gradient, axis=axes, dtype=spec.dtype)
    return gradient if gradient.shape == spec.shape else _pn.reshape(gradient, spec.shape)


def _repeated_axes(step: Step, node: Node, gradient: Tensor, spec: Any) -> tuple[int, ...]:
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
    return tuple(i - rank for i in axes)


def _to_rank(shape: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(shape)) + shape
