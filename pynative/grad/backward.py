"""A backward pass: each rule in reverse order, with broadcasting and casts undone around it."""

import functools
from collections.abc import Container
from heapq import heappop, heappush
from typing import Any

import attrs

from ops.device import Device
from ops.dtype import HALVES, Number, float32
from ops.errors import DefinitionError, DispatchError, DispatchTypeError, reworded, shown
from ops.spec import TensorSpec, shape_text
from pynative.api import functions
from pynative.cast_cache import CastCache
from pynative.context import Context, current_context, run_in
from pynative.grad.graph import MultiOutputNode, Node
from pynative.grad.vjp_plan import OUTPUT, VjpEdge, missing_rule
from pynative.layer_recipes import Product
from pynative.run_info import OpGradInfo
from pynative.settings import AutocastPolicy, Settings
from pynative.tensor import Tensor

_SHAPES_KEPT = 16


@attrs.define
class _Cursor:
    """The edge that the backward pass has reached, from which a run-info gets its forward call."""

    edge: VjpEdge | None = None
    node: Node | None = None

    def forward_call(self) -> OpGradInfo | None:
        edge, node = self.edge, self.node
        if edge is None or node is None:
            return None
        return OpGradInfo(
            edge.op_name, None if edge.parts else edge.arg, node.site[0], node.location
        )


class Backward:
    """One pass over a graph. Call ``run`` with ``context`` as the current context."""

    def __init__(self, cast_cache: CastCache | None) -> None:
        self._outer, self._cursor = current_context(), _Cursor()
        self._cast_cache = self._outer.cast_cache or cast_cache
        self.context = self._context_for(None, None, None)
        self._gradients: dict[Node, Any] = {}
        self._waiting: list[tuple[int, Node]] = []
        """A heap of the nodes whose gradient is still to be passed on, latest node first."""

    def _context_for(
        self, autocast_dtype: Number | None, device: Device | None, product: Product | None
    ) -> Context:
        """The default promotion rules. Autocast is off, but for a low-precision product's rule."""
        outer = self._outer
        settings, key = _settings_for(autocast_dtype, outer.settings.scope, device, product)
        forward_call = self._cursor.forward_call
        return Context(settings, outer.key and key, outer.stack, self._cast_cache, forward_call)

    def run(
        self, seeds: list[tuple[Node | None, Tensor]], wanted: Container[Node], is_last_pass: bool
    ) -> dict[Node, Tensor]:
        """The gradient of each wanted node that has one. A sum of 16-bit terms is in float32."""
        gradients, waiting, cursor = self._gradients, self._waiting, self._cursor
        for output, seed in seeds:
            if output is not None:
                self._add(output, seed)
        while waiting:
            node = heappop(waiting)[1]
            g = gradients[node] if node in wanted else gradients.pop(node)
            if type(node) is MultiOutputNode:
                g = _with_zeros(g, node.output_specs)
            elif g._spec is not node.spec:
                g = g.astype(node.spec.dtype, copy=False)
            cursor.node = node
            for edge, parent, saved in node.edges:
                cursor.edge = edge
                if edge.saved_needed is not None:
                    saved = [*saved]
                    saved[edge.saved_needed] = tuple(each is not None for each in parent)
                try:
                    if edge.settings is None:
                        result = edge.rule(g, *saved)
                    else:
                        result = run_in(self._context_for(*edge.settings), edge.rule, g, *saved)
                except Exception as error:
                    raise _with_note(error, edge, node) from error.__cause__
                if edge.can_skip_checks and result._spec is parent.spec:
                    self._add(parent, result)
                elif edge is OUTPUT:
                    self._add_output(parent, saved[0], g)
                    cursor.edge = parent.edges[0][0]
                elif edge.is_sequence or edge.parts:
                    self._add_each(edge, node, parent, result)
                else:
                    self._add(parent, _match_input_spec(edge, node, result, parent.spec))
            if is_last_pass:  # The saved tensors are freed now.
                node.edges = []
        return gradients

    def _add(self, node: Node, gradient: Any) -> None:
        gradients = self._gradients
        if node not in gradients:
            gradients[node] = gradient
            if node.edges:
                heappush(self._waiting, (node.order, node))
        elif gradients[node]._spec.dtype in HALVES:
            gradients[node] = gradients[node].astype(float32) + gradient
        else:
            gradients[node] = gradients[node] + gradient

    def _add_each(self, edge: VjpEdge, node: Node, parents: list[Any], results: Any) -> None:
        """Pass on the gradients of a sequence's members, or of a joint rule's inputs."""
        if not isinstance(results, list | tuple) or len(results) != len(parents):
            wanted = f"{len(parents)} gradients, one for each {'input' if edge.parts else 'member'}"
            raise _bad_rule(edge, node, f"must give {wanted}, not {shown(results)}")
        parts = edge.parts or [edge] * len(parents)
        for part, parent, result in zip(parts, parents, results, strict=True):
            if part is None or parent is None:
                continue
            self._cursor.edge = part
            if isinstance(parent, list):
                self._add_each(part, node, parent, result)
            else:
                self._add(parent, _match_input_spec(part, node, result, parent.spec))

    def _add_output(self, call: Node, index: int, g: Tensor) -> None:
        """The gradient of a call with several outputs is a dict by the index of the output."""
        if call not in self._gradients:
            self._add(call, {})
        self._gradients[call][index] = g


@functools.lru_cache(maxsize=256)
def _settings_for(
    autocast_dtype: Number | None, scope: str, device: Device | None, product: Product | None
) -> tuple[Settings, str]:
    policy = None if autocast_dtype is None else AutocastPolicy(autocast_dtype, product=product)
    settings = Settings(autocast=policy, scope=scope, device=device)
    return settings, settings.key


def _with_zeros(given: dict[int, Tensor], specs: list[TensorSpec | None]) -> tuple[Any, ...]:
    """The gradients of a call's outputs: zeros for an unused output, and None for a non-float."""
    return tuple(
        given[i] if i in given else spec and zeros_for(spec) for i, spec in enumerate(specs)
    )


def zeros_for(spec: Any) -> Tensor:
    """The gradient of a tensor that the result does not depend on."""
    return functions.zeros(spec.shape, dtype=spec.dtype, device=spec.device)


def laid_out_as(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """A tensor on the device and in the format of a spec."""
    if tensor._spec is spec:
        return tensor
    usual = TensorSpec(spec.shape, spec.dtype, spec.format, None, spec.groups, device=spec.device)
    c0 = None if usual == spec else spec.c0
    return functions.to_format(tensor.to_device(spec.device), spec.format, c0, spec.groups)


def _with_note(error: Exception, edge: VjpEdge, node: Node) -> Exception:
    if edge.rule is missing_rule:
        return DispatchTypeError(
            f"{edge.op_name}: it has no gradient rule for {edge.arg}, which the call at "
            f"{node.location} needs.\nGive the op one with grad=, or pass {edge.arg} through "
            "pn.stop_gradient."
        )
    note = f"In the gradient of {edge.op_name} for {edge.arg}, called at {node.location}."
    if isinstance(error, DispatchError):
        return reworded(error, after=f"\n{note}")
    error.add_note(note)
    return error


def _bad_rule(edge: VjpEdge, node: Node, problem: str) -> DefinitionError:
    return DefinitionError(
        f"{edge.op_name}: for the call at {node.location}, the rule for {edge.arg} {problem}."
    )


def _match_input_spec(edge: VjpEdge, node: Node, gradient: Any, spec: TensorSpec) -> Tensor:
    """A rule's result in the shape and the dtype of its input, as the caller gave it."""
    if not isinstance(gradient, Tensor):
        raise _bad_rule(edge, node, f"must give a Tensor, not {shown(gradient)}")
    if gradient._spec.dtype.category > spec.dtype.category:  # A complex gradient of a real input.
        gradient = gradient.real
    if gradient._spec.shape != spec.shape:
        gradient = _unbroadcast(edge, node, gradient, spec)
    if edge.rounded_to is not None and gradient.dtype is not edge.rounded_to:
        gradient = gradient.astype(edge.rounded_to)
    # A user's rule may give a tensor that the user holds, so that is copied.
    is_ready = edge.is_builtin and gradient._spec.dtype is spec.dtype
    return gradient if is_ready else gradient.astype(spec.dtype)  # type: ignore[no-any-return]


def _unbroadcast(edge: VjpEdge, node: Node, gradient: Tensor, spec: Any) -> Tensor:
    """Sum over the axes along which the input was repeated."""
    key = gradient._spec.shape, spec.shape
    axes = edge.summed_axes.get(key)
    if axes is None:
        if len(edge.summed_axes) > _SHAPES_KEPT:  # One plan serves slices of every length.
            edge.summed_axes.clear()
        axes = edge.summed_axes[key] = _repeated_axes(edge, node, gradient, spec)
    if axes and (edge.rounded_to or gradient._spec.dtype not in HALVES):
        gradient = functions.sum(gradient, axis=axes)
    elif axes:  # The input was never in 16 bits, so its sum need not fit them.
        gradient = functions.sum(gradient, axis=axes, dtype=spec.dtype)
    return (
        gradient if gradient._spec.shape == spec.shape else functions.reshape(gradient, spec.shape)
    )


def _repeated_axes(edge: VjpEdge, node: Node, gradient: Tensor, spec: Any) -> tuple[int, ...]:
    have, rank = gradient.shape, max(gradient.ndim, spec.ndim)
    sizes, wanted = _to_rank(have, rank), _to_rank(spec.shape, rank)
    axes = [i for i in range(rank) if sizes[i] != wanted[i]]
    fits = all(wanted[i] == 1 for i in axes)
    if not edge.is_builtin:  # Any other axis is a mistake, which a sum would hide.
        outputs: Any = _to_rank(node.spec.shape or (), rank)[-rank:]
        fits = fits and len(have) >= spec.ndim and all(sizes[i] == outputs[i] for i in axes)
    if not fits:
        problem = f"gives the shape {shape_text(have)}, but {edge.arg} has {shape_text(spec.shape)}"
        raise _bad_rule(edge, node, problem)
    return tuple(i - rank for i in axes)


def _to_rank(shape: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(shape)) + shape
