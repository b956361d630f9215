"""The tape: it is told of every call, and keeps those that depend on what is differentiated."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ops.casting import Array
from ops.device import CPU
from ops.dtype import Kind
from ops.errors import DispatchTypeError, DispatchValueError
from pynative.backend.kept_casts import Master
from pynative.backend.ownership import may_overlap, owner_of
from pynative.call_site import caller
from pynative.grad.aliasing import Block
from pynative.grad.nodes import Edge, MultiOutputNode, Node, Place, here
from pynative.grad.saved import copy_saved, saved_tensors, tensors_in, with_result
from pynative.grad.shortcut import is_usual, quick_finish
from pynative.grad.steps import Recipe, Step, recipe_for
from pynative.mode import is_inside
from pynative.plan import Plan
from pynative.plan.results import written_tensors
from pynative.tensor import Tensor

_FLOAT = Kind.FLOAT
_RESULT = object()  # It stands for the result of a write that is still to run.
_COPY = Step("Tensor", "data", lambda g: g)


class Tape:
    """The calls of one function, in order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.by_tensor: dict[int, Node] = {}
        self._weights: dict[Master, list[tuple[Array, Node]]] = {}
        """For each Parameter, the parts of it that are weights."""
        self.blocks: dict[int, Block] = {}
        """By the ``id`` of its owner, each block that was written or is a weight's."""
        self._writes = 0
        self._given: list[Tensor] = []
        """The arguments and weights that are differentiated."""
        self._made: dict[int, weakref.ref[Array]] = {}
        """The owners of the constants that the function made."""
        self._saved: dict[int, list[Node]] = {}
        """By the ``id`` of an owner, those among ``nodes[:_indexed]`` that saved part of it."""
        self._indexed = 0
        self._unrelated: set[Node] = set()
        """The weights' nodes, and what other threads compute from weights alone, as in an eval."""
        self._thread, self._lock = threading.get_ident(), threading.RLock()
        self.users_globals: object = None
        """The globals of the last frame that was found to be the user's."""

    def watch(self, tensor: Tensor, is_weight: bool = False) -> Node:
        """Differentiate with respect to a tensor."""
        self._given.append(tensor)
        known = self.find(tensor, is_exact=True) if id(tensor) in self.by_tensor else None
        node = known or self._add(tensor, [], ("", "", 0))
        if is_weight and not known and tensor._master is not None:
            self._weights.setdefault(tensor._master, []).append((tensor._data, node))
            self._unrelated.add(node)
        return node

    def find(self, tensor: Tensor, is_exact: bool = False) -> Node | None:
        """The node for a tensor's present value. None for a constant.

        ``is_exact`` asks for the tensor's own node, whatever has been written through its views.
        """
        node = self.by_tensor.get(id(tensor))
        if node is not None and node.tensor() is not tensor:  # The id was another's.
            node = None
        if not is_exact and (self.blocks or (node is None and tensor._master in self._weights)):
            return self._find_in_block(tensor, node)
        return node

    def _find_in_block(self, tensor: Tensor, node: Node | None) -> Node | None:
        """For a view that is older than a write, or one of a weight that is older than the tape."""
        if tensor.device is not CPU or tensor.dtype.category < Kind.FLOAT:
            return node
        block = self.blocks.get(id(owner_of(tensor._data)))
        if block is None and node is None and tensor._master is not None:
            for array, weight in self._weights.get(tensor._master, ()):
                block = self._write_block(array, weight)
        if block is None or (node is not None and node.writes >= block.writes):
            return node
        read = block.read(tensor)
        return self._add(tensor, read.edges, read.place)

    def _write_block(self, array: Array, node: Node) -> Block:
        """Give the part of a block that lies under ``array`` the value of ``node``."""
        owner = owner_of(array)
        block = self.blocks.get(id(owner)) or Block(owner, node.spec.dtype, array.itemsize)
        self.blocks[id(owner)] = block
        self.nodes.append(written := block.write(node, array))
        if node in self._unrelated:
            self._unrelated.add(written)
        return block

    def _add(self, tensor: Tensor, edges: list[Edge], place: Place) -> Node:
        node = self.by_tensor[id(tensor)] = Node(tensor._spec, edges, place)
        node.tensor, node.writes = weakref.ref(tensor), self._writes
        self.nodes.append(node)
        if edges and self._is_unrelated(edges):
            self._unrelated.add(node)
        return node

    def _is_unrelated(self, edges: list[Edge]) -> bool:
        """Whether another thread makes a call from nothing of ours but weights."""
        if self._is_ours():
            return False
        parents = [x for _, each, _ in edges for x in (each if isinstance(each, list) else [each])]
        return self._unrelated.issuperset(filter(None, parents))

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread or is_inside(self)

    def record(self, plan: Plan, values: Sequence[Any], result: Any) -> None:
        """Note a call that has run, and that writes nothing."""
        is_first = plan.recipe is None
        edges = self._edges(plan, values, result)
        if is_first and is_usual(plan):
            plan.finish = quick_finish(plan)
        if not edges:
            self._note_constants(plan, values, result)
        elif type(result) is not Tensor:
            self._add_several(plan, values, result, edges)
        elif result is not values[0] and result._spec.dtype.category >= _FLOAT:
            node = self._add(result, edges, here())
            if plan.is_view:
                self._note_view(node, result, plan, values)

    def _edges(self, plan: Plan, values: Sequence[Any], result: Any) -> list[Edge]:
        """An edge for each input that a gradient flows to."""
        recipe: Recipe = plan.recipe or recipe_for(plan)
        if recipe.attribute_positions or recipe.readers:
            values = self._read(plan, values)
        edges: list[Edge] = []
        for step in recipe.steps:
            value = values[step.position]
            parent = self._find_each(value) if step.is_sequence else self.find(value)
            if parent is not None:
                saved = step.pick((*values, result, *step.constants)) if step.pick else ()
                edges.append((step, parent, saved))
        return edges

    def _read(self, plan: Plan, values: Sequence[Any]) -> list[Any]:
        for position in plan.recipe.attribute_positions:
            if isinstance(values[position], Tensor):
                name = plan.op.args[position].name
                self.check_is_constant(values[position], f"{name} is an attribute, and")
        values = list(values)
        for position, read in plan.recipe.readers:
            values[position] = read(values[position])
        return values

    def _find_each(self, members: Sequence[Any]) -> list[Node | None] | None:
        nodes = [self.find(each) if isinstance(each, Tensor) else None for each in members]
        return nodes if any(nodes) else None

    def _add_several(
        self, plan: Plan, values: Sequence[Any], result: Any, edges: list[Edge]
    ) -> None:
        if not isinstance(result, list | tuple) or not result or not isinstance(result[0], Tensor):
            return
        if isinstance(result, list):  # The caller may change it.
            edges = with_result(edges, result, tuple(result))
        call = MultiOutputNode(result[0].spec, edges, here())
        self.nodes.append(call)
        call.parts = []
        for each in result:
            if each.dtype.category < Kind.FLOAT:
                call.parts.append(each.spec)
                continue
            call.parts.append(node := self._add(each, [], call.place))
            if self._is_unrelated(edges):
                self._unrelated.add(node)
            if plan.is_view:
                self._note_view(node, each, plan, values)

    def _note_view(self, node: Node, view: Tensor, plan: Plan, values: Sequence[Any]) -> None:
        first = values[plan.op.input_positions[0]]
        shares_memory = getattr(view._data, "base", None) is not None
        if shares_memory and (parent := self.find(first, is_exact=True)):
            node.viewed = parent, first._data

    def _note_constants(self, plan: Plan, values: Sequence[Any], result: Any) -> None:
        """``asarray`` counts as making its result, since its input may be a list's new array."""
        viewed = None
        if plan.is_view and plan.op.name != "asarray":
            viewed = owner_of(getattr(values[plan.op.input_positions[0]], "_data", None))
        for each in tensors_in(result):
            if each._master is None and each._spec.device is CPU:
                self._note_made(each, unless=viewed)

    def _note_made(self, tensor: Tensor, unless: object = None) -> None:
        owner = owner_of(tensor._data)
        if owner is not unless:
            self._made[id(owner)] = weakref.ref(owner)

    def copied(self, source: Any, copy: Tensor) -> None:
        """``Tensor(source)`` has made a tensor, which may share the memory of ``source``."""
        parent = self.find(source) if isinstance(source, Tensor) else None
        if parent is not None and copy.dtype.category >= Kind.FLOAT:
            node = self._add(copy, [(_COPY, parent, ())], here())
            node.viewed = parent, source._data
        elif copy.device is CPU and copy._data is not getattr(source, "_data", None):
            self._note_made(copy)

    def check_is_constant(self, tensor: Tensor, what: str) -> None:
        """Refuse to let values leave where their gradient would silently be lost."""
        if self.follows(tensor):
            raise DispatchTypeError(
                f"{what} would lose the gradient of this {tensor.spec}, at {caller()}.\n"
                "Use our ops, such as pn.stack for a list and x.copy() for a copy. If it is meant "
                "as a constant, pass it through pn.stop_gradient."
            )

    def follows(self, tensor: Tensor) -> bool:
        """Whether a gradient flows through it. Another thread may do as it likes with a weight."""
        node = self.find(tensor)
        return node is not None and (self._is_ours() or node not in self._unrelated)

    def before_write(self, plan: Plan, values: Sequence[Any]) -> Callable[[Any], None]:
        """Copy what was saved of the targets. What is returned records the call, after it.

        An op that writes one input is differentiated as if it returned that input's new value.
        """
        op, targets = plan.op, written_tensors(plan.op, values)
        edges = self._edges(plan, values, _RESULT)
        floats = [each for each in targets if each.dtype.category >= _FLOAT]
        old_nodes = list(map(self.find, floats))
        if not edges and not any(old_nodes) and not any(map(self._is_given, floats)):
            floats = []
        elif not all(map(self._is_made_here, floats, old_nodes)):
            if not self._is_unrelated(edges):
                raise _refusal(plan)
            floats = []  # It is another thread's own business.
        has_other_outputs = plan.out_type is not None and not op.view
        if len(targets) > 1 or has_other_outputs:  # No rule could say which gradient it gets.
            edges = [(Step(op.name, step.arg, None), parent, ()) for step, parent, _ in edges]
        call = Node(targets[0].spec, edges, here()) if targets else None
        for each in targets:
            self._copy_saved(owner_of(each._data), call)

        def after(result: Any) -> None:
            for target, old in zip(floats, old_nodes, strict=False):
                assert call is not None
                self._write(target, old, with_result(call.edges, _RESULT, target), call.place)
            if has_other_outputs and edges:
                for each in tensors_in(result):
                    self._add(each, edges, here())

        return after

    def _is_given(self, target: Tensor) -> bool:
        """Whether it shares memory with something that is differentiated."""
        if target.device is not CPU:
            return any(target._data is each._data for each in self._given)
        return any(x.device is CPU and may_overlap(x._data, target._data) for x in self._given)

    def _is_made_here(self, target: Tensor, node: Node | None) -> bool:
        if self._is_given(target):
            return False
        if node is not None or target.device is not CPU:
            return True
        owner = owner_of(target._data)
        made = self._made.get(id(owner))
        return made is not None and made() is owner

    def _write(self, target: Tensor, old: Node | None, edges: list[Edge], place: Place) -> None:
        self._writes += 1
        node = self._add(target, edges, place)
        if target.device is not CPU:
            return
        owner = owner_of(target._data)
        if id(owner) not in self.blocks and old is not None:
            array = target._data
            while hasattr(old, "viewed") and owner_of(old.viewed[1]) is owner:
                old, array = old.viewed
            self._write_block(array, old)
        self._write_block(target._data, node).writes = self._writes

    def _copy_saved(self, owner: Array, running: Node | None) -> None:
        with self._lock:
            for node in self.nodes[self._indexed :]:
                self._indexed += 1
                for each in saved_tensors(node):
                    self._saved.setdefault(id(owner_of(each._data)), []).append(node)
            nodes = self._saved.pop(id(owner), [])
            if running is not None:
                nodes.append(running)
            copy_saved(nodes, lambda each: owner_of(each._data) is owner)

    def close(self) -> None:
        """Forget all but the nodes. A task that outlives the function adds nothing more."""
        for table in (self.by_tensor, self._weights, self.blocks, self._made, self._saved):
            table.clear()


def _refusal(plan: Plan) -> DispatchValueError:
    name = plan.op.args[plan.op.written_positions[0]].name
    return DispatchValueError(
        f"cannot differentiate the write into {name} at {caller()}, since the function did not "
        "make that tensor.\nWrite into a copy. To keep a running statistic, pass the value "
        "through pn.stop_gradient, and update weights after the gradient is taken."
    )
