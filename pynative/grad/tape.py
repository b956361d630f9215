"""``Tape``: the interceptor that links the result of each call into the graph."""

import functools
import sys
from collections.abc import Sequence
from threading import current_thread, get_ident
from typing import Any, NoReturn

import numpy as np

from ops.device import CPU
from ops.dtype import FLOATS, complex64, complex128
from ops.errors import DispatchTypeError, DispatchValueError
from ops.op_def import AnyOp
from pynative.attribute_copies import IMMUTABLE, leaves_of
from pynative.backend.buffer_ref import BufferRef
from pynative.backend.writeback import COPIES, Update, copies_of, updates_after_write
from pynative.call_site import caller, users_frame
from pynative.cast_cache import CastCache
from pynative.context import Call, Frame, Interceptor, Proceed, current_context
from pynative.grad.graph import (
    CallSite,
    Edge,
    MultiOutputNode,
    Node,
    gradient_spec,
    parents_in,
)
from pynative.grad.other_threads import EscapedWeights
from pynative.grad.saved import SavedTensors
from pynative.grad.tracker import Tracker
from pynative.grad.vjp_plan import COPIED, OUTPUT, VJP_PLANS, VjpEdge, VjpPlan, make_vjp_plan
from pynative.plan import written_in
from pynative.run_info import Location
from pynative.scopes.base import Scope
from pynative.storage import is_detached, same_storage, storage_of
from pynative.tensor import EXPORTS, READ, ReadKind, Tensor
from pynative.tree import tree_leaves

_FLOATS = frozenset([*FLOATS, complex64, complex128])
_LOSES_GRADIENT = (ReadKind.FLOAT, ReadKind.CONVERSION, ReadKind.NUMPY_FUNCTION, ReadKind.PICKLE)


class ExportInRuleError(DispatchTypeError):
    """A gradient rule that is being differentiated gave a tensor's values to other code."""


class Tape(Scope[None], Interceptor):
    """Records one call of a function that is differentiated, in every thread."""

    sees_external_ops = False

    def __init__(self, cast_cache: CastCache | None) -> None:
        self._cast_cache = cast_cache
        self.tracker = Tracker()
        self._saved = SavedTensors(self.tracker.live_nodes)
        self._thread = get_ident()
        self._enclosing_backward = current_context().forward_call
        """Not None if the function is itself called by a gradient rule."""
        self._writers: list[int] = []
        """The thread of each write that has been differentiated."""
        self.escaped_weights: EscapedWeights | None = None
        """Set once another thread has passed values that depend on a weight to other code."""
        self._users_globals: object = None
        """The globals of the last frame that was found to be the user's."""

    def _open(self, frame: Frame) -> None:
        # A worker thread inherits no context, and a gradient through its ops must not be lost.
        frame.interceptor, frame.is_process_wide = self, True
        frame.cast_cache = self._cast_cache
        frame.cleanups.append(self.tracker.clear)

    def intercepts(self, op: AnyOp) -> bool:
        return True

    def call(self, call: Call, proceed: Proceed) -> Any:
        vjp = VJP_PLANS.get(id(call.plan))
        if vjp is None:
            if call.plan is None:
                return self._read(call, proceed) if call.op is READ else self._copy(call, proceed)
            vjp = make_vjp_plan(call.plan)
        for position, name in vjp.attributes:
            if type(value := call.values[position]) not in IMMUTABLE:
                self._check_attribute(call, name, value)
        if self.escaped_weights is not None:
            self.escaped_weights.note_call(call)
        if vjp.writes:
            return self._write(call, proceed, vjp)

        result = proceed(call)
        if vjp.viewed is None:
            self._link(call, vjp, result, None)
        else:
            with self.tracker.lock:
                viewed = call.values[vjp.viewed]
                self._link(call, vjp, result, self._viewed(call, viewed) if COPIES else viewed)
        return result

    def _viewed(self, call: Call, tensor: Any) -> Any:
        """What the result of a view op lies in: its input, or the plain copy of a tiled input."""
        assert call.plan is not None
        is_tensor = isinstance(tensor, Tensor)
        for copy in copies_of(tensor) if is_tensor else ():
            if copy._spec == call.plan.input_specs[0] and not call.op.any_format:
                self.note_copy(tensor, copy, self._site_of(call), self._is_from_function(call))
                return copy
        return tensor

    def _link(self, call: Call, vjp: VjpPlan, result: Any, viewed: Any) -> None:
        """Give a call's result its node. The result may be a view of the tensor ``viewed``."""
        edges = self._edges(call, vjp, result)
        if not edges:
            self._note_constants(call.op, result, viewed)
        elif type(result) is not Tensor:
            self._add_several(call, edges, result, viewed)
        elif result is not viewed and result._spec.dtype in _FLOATS:
            node = Node(result._spec, edges, self._site_of(call))
            if get_ident() != self._thread:
                node.is_from_weights = self._is_from_weights(call, edges)
            self.tracker.set(result, node, viewed)
            if self._saved.index is not None:
                self._saved.add(node)

    def _site_of(self, call: Call) -> CallSite:
        frame = call.frame or sys._getframe()
        if frame.f_globals is not self._users_globals:
            frame = users_frame(frame)
            self._users_globals = frame.f_globals
        return call.context.settings.scope, frame.f_code, frame.f_lasti

    def _edges(self, call: Call, vjp: VjpPlan, result: Any) -> list[Edge]:
        """An edge for each input that a gradient flows to, with the values that its rule needs."""
        values, find = call.values, self.tracker.find
        edges: list[Edge] = []
        for edge in vjp.edges:
            if edge.parts or edge.is_sequence:
                parent = self._find_several(edge, values)
            else:
                parent = find(values[edge.position])
            if parent is not None:
                saved = self._saved.save(edge, values, result) if edge.saved_template else []
                edges.append((edge, parent, saved))
        return edges

    def _find_several(self, edge: VjpEdge, values: Sequence[Any]) -> Any:
        """The nodes of a sequence's members or of a joint rule's inputs. None if none has one."""

        def find(value: Any) -> Node | None:
            return self.tracker.find(value) if isinstance(value, Tensor) else None

        def find_part(part: VjpEdge) -> Any:
            is_sequence = part.is_sequence
            return self._find_several(part, values) if is_sequence else find(values[part.position])

        if edge.parts:
            nodes = [part and find_part(part) for part in edge.parts]
        else:
            nodes = list(map(find, values[edge.position]))
        return nodes if any(nodes) else None

    def _add_several(self, call: Call, edges: list[Edge], result: Any, viewed: Any) -> None:
        if not isinstance(result, list | tuple) or not result or not isinstance(result[0], Tensor):
            return
        site, is_from_weights = self._site_of(call), self._is_from_weights(call, edges)
        whole = MultiOutputNode(result[0].spec, edges, site, is_from_weights)
        whole.output_specs = [gradient_spec(x.spec) if _is_float(x) else None for x in result]
        outputs = [
            (output, Node(output.spec, [(OUTPUT, whole, [index])], site, is_from_weights))
            for index, output in enumerate(result)
            if _is_float(output)
        ]
        self.tracker.set_outputs(outputs, viewed)
        self._saved.add(whole)

    def _note_constants(self, op: AnyOp, result: Any, viewed: Any) -> None:
        """``asarray`` counts as making its result, since its input may be a list's new array."""
        is_view = isinstance(viewed, Tensor) and viewed.device is CPU and op.name != "asarray"
        for each in tree_leaves(result, Tensor):
            if not (is_view and same_storage(each._data, viewed._data)):
                self.tracker.note_constant(each, is_computed=not op.view)
            elif is_detached(each._data):
                self.tracker.note_detached(viewed)

    def _copy(self, call: Call, proceed: Proceed) -> Any:
        copy = proceed(call)
        if self.escaped_weights is not None:
            self.escaped_weights.note_copy(call.values[0], copy)
        self.note_copy(call.values[0], copy, self._site_of(call), self._is_from_function(call))
        return copy

    def note_copy(
        self, source: Any, copy: Tensor, site: CallSite, is_from_function: bool = True
    ) -> None:
        """Let the gradient of a copy, which may share the memory of its source, flow to it."""
        parent = self.tracker.find(source) if isinstance(source, Tensor) else None
        if parent is not None and _is_float(copy):
            node = Node(
                copy._spec,
                [(COPIED, parent, [])],
                site,
                parent.is_from_weights and not is_from_function,
            )
            self.tracker.set(copy, node, source)
        elif copy._data is not getattr(source, "_data", None):
            self.tracker.note_constant(copy)

    def _read(self, call: Call, proceed: Proceed) -> Any:
        """Values that are read are constants. A tensor that requires grad is exported as a copy."""
        tensor, kind, reader = call.values
        if kind in _LOSES_GRADIENT:
            self._check_is_constant(call, tensor, reader)
        elif kind is ReadKind.EXPORT:
            self._check_export_in_rule(call, tensor)
        array = proceed(call)
        if kind not in EXPORTS:
            return array
        if isinstance(array, np.ndarray) and self.requires_grad(tensor, call):
            array = array.copy()
            array.setflags(write=False)
        elif tensor._storage is None:  # The reader may write the array.
            self._saved.copy_before_write(storage_of(tensor._data), [])
        return array

    def _check_export_in_rule(self, call: Call, tensor: Tensor) -> None:
        """Whoever asks for a second derivative cannot know that a rule left our ops."""
        forward_call = call.context.forward_call
        if forward_call is None or forward_call == self._enclosing_backward:
            return
        if self.requires_grad(tensor, call) and (forward := forward_call()):
            raise ExportInRuleError(
                f"the gradient rule of {forward.op_name} calls numpy() or device_array() at "
                f"{caller()}, so its second derivative would be lost.\n"
                "Use ops, or make the backward kernel an op of its own. If the values are meant "
                "as a constant, use pn.stop_gradient(x).numpy()."
            )

    def _check_attribute(self, call: Call, name: str, value: Any) -> None:
        is_builtin = call.op.tags.prevalidated  # Its attributes hold no objects to search.
        for each in tree_leaves(value if is_builtin else leaves_of(value), Tensor):
            self._check_is_constant(call, each, f"{name} is an attribute, and")

    def _check_is_constant(self, call: Call, tensor: Tensor, reader: str) -> None:
        """Raise an error where values would leave with their gradient silently lost."""
        if self.requires_grad(tensor, call):
            raise DispatchTypeError(
                f"{reader} would lose the gradient of this {tensor.spec}, at {caller()}.\n"
                "Use our ops, such as pn.stack for a list and x.copy() for a copy. If it is meant "
                "as a constant, use x.item(), x.numpy() or pn.stop_gradient(x)."
            )
        if self.escaped_weights is None and self.tracker.find(tensor) is not None:
            self.escaped_weights = EscapedWeights(
                f"at {caller()}, the thread {current_thread().name!r} read a {tensor.spec} that "
                "depends on a weight"
            )

    def requires_grad(self, tensor: Tensor, call: Call | None = None) -> bool:
        """Whether a gradient flows through a tensor. Another thread is free to use a weight."""
        node = self.tracker.find(tensor)
        return node is not None and (self._is_from_function(call) or not node.is_from_weights)

    def _is_from_function(self, call: Call | None) -> bool:
        """Whether a call comes from the function's own thread, or has inherited its context."""
        if get_ident() == self._thread:
            return True
        return self in (call.context if call else current_context()).stack.interceptors

    def _is_from_weights(self, call: Call, edges: list[Edge]) -> bool:
        """Whether a call comes from another thread, and depends only on weights."""
        is_outside = not self._is_from_function(call)
        return is_outside and all(each.is_from_weights for each in parents_in(edges))

    def _write(self, call: Call, proceed: Proceed, vjp: VjpPlan) -> Any:
        """An op that writes one input is differentiated as if it returned the input's new value."""
        assert call.plan is not None
        op, targets, writes_before = call.op, written_in(call.op, call.values), len(self._writers)
        updates = {id(each.target): each for each in updates_after_write(targets)}
        written = targets + [each.target for each in updates.values()]
        for each in written:
            self.tracker.before_write(each)
        differentiated, edges = self._differentiated(call, written, self._edges(call, vjp, None))
        has_other_outputs = call.plan.out_type is not None and not op.view
        if len(targets) > 1 or has_other_outputs:  # No rule could say which gradient it gets.
            edges = [(VjpEdge(op.name, edge.arg), parent, []) for edge, parent, _ in edges]
        for each in written:
            self._saved.copy_before_write(storage_of(each._data), edges)

        try:
            self.tracker.running_writes[call] = written
            result = proceed(call)  # Outside the lock, since a user's kernel may wait for a thread.
            site = self._site_of(call)
            with self.tracker.lock:
                if differentiated and set(self._writers[writes_before:]) - {get_ident()}:
                    edges = self._with_current_parents(call, vjp, edges)
                is_from_weights = bool(edges) and self._is_from_weights(call, edges)
                for target in differentiated:
                    own = self._edges_of(updates[id(target)]) if id(target) in updates else edges
                    self._note_write(target, Node(target._spec, own, site, is_from_weights))
        finally:
            self.tracker.running_writes.pop(call, None)
        if has_other_outputs and edges:
            for each in tree_leaves(result, Tensor):
                self.tracker.set(each, Node(each._spec, edges, site, is_from_weights))
        return result

    def _note_write(self, target: Tensor, node: Node) -> None:
        for edge, _, saved in node.edges:
            if edge.saved_result is not None:
                saved[edge.saved_result] = target.copy()
        self.tracker.write(target, node)
        self._writers.append(get_ident())
        self._saved.add(node)

    def _edges_of(self, update: Update) -> list[Edge]:
        """For the copy that takes a write from a tiled tensor to its views, or the other way."""
        parent = self.tracker.find(update.source)
        return [] if parent is None else [(COPIED, parent, [])]

    def _with_current_parents(self, call: Call, vjp: VjpPlan, edges: list[Edge]) -> list[Edge]:
        """The edges of a write, after another thread has written other elements of its target."""
        earlier = {edge: saved for edge, _, saved in edges}
        if not earlier.keys() <= set(vjp.edges):  # These edges only raise an error.
            return edges
        current = self._edges(call, vjp, None)
        return [(edge, parent, earlier.get(edge, saved)) for edge, parent, saved in current]

    def _differentiated(
        self, call: Call, targets: list[Tensor], edges: list[Edge]
    ) -> tuple[list[Tensor], list[Edge]]:
        """The targets whose write changes a gradient, and the edges of that write.

        A write that cannot be followed raises an error.
        """
        tracker, floats = self.tracker, list(filter(_is_float, targets))
        if not edges and not any(tracker.is_tracked(x) or tracker.is_source(x) for x in floats):
            return [], edges
        name = call.op.args[call.op.written_positions[0]].name
        if not all(map(tracker.was_created_by_function, floats)):
            reject = functools.partial(_reject_write, name, caller())
            if not self._is_from_weights(call, edges):
                reject()
            # The thread may not be working for the function, so only a gradient raises the error.
            edges = [(VjpEdge(call.op.name, name, reject), x, []) for x in parents_in(edges)]
            return [each for each in floats if edges and not tracker.is_source(each)], edges
        for each in floats:
            if is_detached(each._data) and tracker.find(each) is None and tracker.is_tracked(each):
                raise DispatchValueError(
                    f"{name} is a view from an op whose gradient rule is None, so a write through "
                    "it cannot be differentiated.\nWrite into the tensor that it views."
                )
            if type(each._data) is BufferRef and each._data.write_through is not None:
                raise DispatchValueError(
                    f"{name} shares its memory with another tensor, and on {each.device} a write "
                    "through a view cannot be differentiated.\nWrite x[key] = x[key] + y."
                )
        return floats, edges


def _is_float(tensor: Tensor) -> bool:
    return tensor._spec.dtype in _FLOATS


def _reject_write(name: str, location: Location, gradient: object = None) -> NoReturn:
    raise DispatchValueError(
        f"cannot differentiate the write into {name} at {location}, since the function did "
        "not make that tensor.\nWrite into a copy. To keep a running statistic, pass the "
        "value through pn.stop_gradient, and update weights after the gradient is taken."
    )
