"""The tape: it is told of every call, and keeps those that depend on what is differentiated."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ops.casting import Array
from ops.device import CPU
from ops.dtype import Kind
from ops.errors import DispatchTypeError, DispatchValueError
from pynative.backend.kept_casts import Master
from pynative.backend.ownership import owner_of
from pynative.grad.aliasing import Block
from pynative.grad.nodes import Edge, Node
from pynative.grad.steps import Recipe, Step, recipe_for
from pynative.mode import Mode, current_mode
from pynative.pipeline.location import caller
from pynative.plan import Plan
from pynative.plan.results import written_tensors
from pynative.run_info import Location
from pynative.tensor import Tensor

_COPY = Step("Tensor", "data", lambda g: g)


class Tape:
    """The calls of one function, in order."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.nodes: list[Node] = []
        self._by_tensor: dict[int, Node] = {}
        self._weights: dict[Master, Tensor] = {}
        self._blocks: dict[int, Block] = {}
        """By the ``id`` of its owner, each block that was written or is a weight's."""
        self._writes = 0
        self._given: list[Tensor] = []
        self._made: dict[int, weakref.ref[Array]] = {}
        """The owners of the constants that the function made."""
        self._saved: dict[int, list[Node]] = {}
        """By the ``id`` of an owner, those among ``nodes[:_indexed]`` that saved part of it."""
        self._indexed = 0
        self._thread = threading.get_ident()

    def watch(self, tensor: Tensor, is_weight: bool = False) -> Node:
        """Differentiate with respect to a tensor."""
        self._given.append(tensor)
        if is_weight and tensor._master is not None and tensor._data is tensor._master.data:
            self._weights[tensor._master] = tensor
        return self.find(tensor, is_exact=True) or self._add(tensor, [], "", self.location)

    def find(self, tensor: Tensor, is_exact: bool = False) -> Node | None:
        """The node for a tensor's present value. None for a constant."""
        node = self._by_tensor.get(id(tensor))
        if node is not None and node.tensor() is not tensor:  # The id was another's.
            node = None
        if is_exact or not (self._blocks or (node is None and tensor._master in self._weights)):
            return node
        return self._find_in_block(tensor, node)

    def _find_in_block(self, tensor: Tensor, node: Node | None) -> Node | None:
        """For a view that is older than a write, or one of a weight that is older than the tape."""
        if tensor.device is not CPU or tensor.dtype.category < Kind.FLOAT:
            return node
        block = self._blocks.get(id(owner_of(tensor._data)))
        if block is None and node is None and tensor._master in self._weights:
            weight = self._weights[tensor._master]
            block = self._new_block(weight._data, self._by_tensor[id(weight)])
        if block is None or (node is not None and node.writes >= block.writes):
            return node
        read = block.read(tensor, "")
        return self._add(tensor, read.edges, current_mode().scope, read.location)

    def _new_block(self, array: Array, node: Node) -> Block:
        owner = owner_of(array)
        block = self._blocks[id(owner)] = Block(owner, node.spec.dtype)
        self.nodes.append(block.write(node, array))
        return block

    def _add(self, tensor: Tensor, edges: list[Edge], scope: str, location: Location) -> Node:
        node = self._by_tensor[id(tensor)] = Node(tensor._spec, edges, scope, location)
        node.tensor, node.writes = weakref.ref(tensor), self._writes
        self.nodes.append(node)
        return node

    def record(self, plan: Plan, values: Sequence[Any], result: Any, mode: Mode) -> None:
        """After a call that writes nothing."""
        edges = self._edges(plan, values, self._parents(plan, values), result)
        if not edges:
            self._note_constants(plan, result)
        elif not isinstance(result, Tensor):
            self._add_several(plan, values, result, edges, mode.scope)
        elif result._spec.dtype.category >= Kind.FLOAT and result is not values[0]:
            node = self._add(result, edges, mode.scope, caller())
            if plan.is_view:
                self._note_view(node, result, plan, values)

    def _parents(self, plan: Plan, values: Sequence[Any]) -> list[tuple[Step, Any]]:
        recipe: Recipe = plan.recipe
        if recipe is None:
            recipe = plan.recipe = recipe_for(plan)
        for position in recipe.attribute_positions:
            if isinstance(values[position], Tensor):
                name = plan.op.args[position].name
                self.check_is_constant(values[position], f"{name} is an attribute, and")
        parents: list[tuple[Step, Any]] = []
        for step in recipe.steps:
            value = values[step.position]
            if not step.is_sequence:
                if (parent := self.find(value)) is not None:
                    parents.append((step, parent))
            elif any(nodes := [self.find(x) if isinstance(x, Tensor) else None for x in value]):
                parents.append((step, nodes))
        return parents

    def _edges(
        self, plan: Plan, values: Sequence[Any], parents: list[tuple[Step, Any]], result: Any
    ) -> list[Edge]:
        if parents and plan.recipe.readers:
            values = list(values)
            for position, read in plan.recipe.readers:
                values[position] = read(values[position])
        edges = []
        for step, parent in parents:
            edges.append((step, parent, step.pick((*values, result, *step.constants))))
        return edges

    def _add_several(
        self, plan: Plan, values: Sequence[Any], result: Any, edges: list[Edge], scope: str
    ) -> None:
        if not isinstance(result, list | tuple) or not result or not isinstance(result[0], Tensor):
            return
        if isinstance(result, list):  # The caller may change it.
            kept = tuple(result)
            edges = [(s, p, tuple(kept if x is result else x for x in xs)) for s, p, xs in edges]
        call = Node(result[0].spec, edges, scope, caller())
        self.nodes.append(call)
        call.parts = []
        for each in result:
            if each.dtype.category < Kind.FLOAT:
                call.parts.append(each.spec)
                continue
            call.parts.append(node := self._add(each, [], scope, call.location))
            if plan.is_view:
                self._note_view(node, each, plan, values)

    def _note_view(self, node: Node, view: Tensor, plan: Plan, values: Sequence[Any]) -> None:
        first = values[plan.op.input_positions[0]]
        if getattr(view._data, "base", None) is not None and (parent := self.find(first, True)):
            node.viewed = parent, first._data

    def _note_constants(self, plan: Plan, result: Any) -> None:
        """``asarray`` counts as making its result, though it may not have."""
        if plan.is_view and plan.op.name != "asarray" and isinstance(result, Tensor):
            if getattr(result._data, "base", None) is not None:
                return
        elif plan.is_view and not isinstance(result, Tensor):
            return
        for each in result if isinstance(result, list | tuple) else (result,):
            if isinstance(each, Tensor) and each._master is None and each._spec.device is CPU:
                owner = owner_of(each._data)
                self._made[id(owner)] = weakref.ref(owner)

    def copied(self, source: Any, copy: Tensor) -> None:
        """``Tensor(source)`` has made a tensor, which may share the memory of ``source``."""
        parent = self.find(source) if isinstance(source, Tensor) else None
        if parent is not None and copy.dtype.category >= Kind.FLOAT:
            node = self._add(copy, [(_COPY, parent, ())], current_mode().scope, caller())
            node.viewed = parent, source._data
        elif copy.device is CPU and copy._data is not getattr(source, "_data", None):
            owner = owner_of(copy._data)
            self._made[id(owner)] = weakref.ref(owner)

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
        if tensor._master is not None and not self._is_in_our_scope():
            return False
        return self.find(tensor) is not None

    def _is_in_our_scope(self) -> bool:
        return type(current_mode().tapes) is tuple

    def before_write(self, plan: Plan, values: Sequence[Any]) -> Callable[[Any], None]:
        """Copy what was saved of the targets. What is returned records the call, after it."""
        op, targets = plan.op, written_tensors(plan.op, values)
        parents = self._parents(plan, values)
        olds = list(map(self.find, targets))
        is_differentiated = any(each.dtype.category >= Kind.FLOAT for each in targets) and bool(
            parents or any(olds)
        )
        if is_differentiated and not all(map(self._is_made_here, targets, olds)):
            if self._is_in_our_scope():
                raise self._refusal(plan, parents)
            is_differentiated = False  # It is another thread's own business.
        owners = [owner_of(each._data) for each in targets]
        for owner in owners:
            self._copy_saved(owner)
        if not is_differentiated and not (parents and plan.out_specs):
            return lambda result: None

        wanted = [x for step, _ in parents for x in _tensors_in(self._picked(plan, step, values))]
        before = {id(x): x.copy() for x in wanted if any(owner_of(x._data) is y for y in owners)}
        values = _replaced(tuple(values), lambda x: before.get(id(x), x))
        has_other_outputs = plan.out_type is not None and not op.view
        if len(targets) > 1 or has_other_outputs:  # No rule can say which gradient it gets.
            parents = [(Step(op.name, step.arg, None), parent) for step, parent in parents]

        def after(result: Any) -> None:
            scope, location = current_mode().scope, caller()
            for target, old in zip(targets, olds, strict=True):
                if is_differentiated and target.dtype.category >= Kind.FLOAT:
                    edges = self._edges(plan, values, parents, target)
                    self._write(target, old, edges, scope, location)
            for each in _tensors_in(result) if has_other_outputs else ():
                self._add(each, self._edges(plan, values, parents, each), scope, location)

        return after

    def _picked(self, plan: Plan, step: Step, values: Sequence[Any]) -> tuple[Any, ...]:
        return self._edges(plan, values, [(step, None)], None)[0][2]

    def _is_made_here(self, target: Tensor, node: Node | None) -> bool:
        if target.device is not CPU:
            return not any(target is each for each in self._given)
        owner = owner_of(target._data)
        if any(owner is owner_of(each._data) for each in self._given):
            return False
        made = self._made.get(id(owner))
        return node is not None or (made is not None and made() is owner)

    def _refusal(self, plan: Plan, parents: list[tuple[Step, Any]]) -> DispatchValueError:
        name = plan.op.args[plan.op.written_positions[0]].name
        return DispatchValueError(
            f"cannot differentiate the write into {name} at {caller()}, since the function did not "
            "make that tensor.\nWrite into a copy. To keep a running statistic, pass the value "
            "through pn.stop_gradient, and update weights after the gradient is taken."
        )

    def _write(
        self, target: Tensor, old: Node | None, edges: list[Edge], scope: str, location: Location
    ) -> None:
        self._writes += 1
        node = self._add(target, edges, scope, location)
        if target.device is not CPU:
            return
        owner = owner_of(target._data)
        block = self._blocks.get(id(owner))
        if block is None and old is not None:
            array = target._data
            while old.viewed is not None and owner_of(old.viewed[1]) is owner:
                old, array = old.viewed
            block = self._new_block(array, old)
        elif block is None:
            block = self._blocks[id(owner)] = Block(owner, target.dtype)
        self.nodes.append(block.write(node, target._data))
        block.writes = self._writes

    def _copy_saved(self, owner: Array) -> None:
        for node in self.nodes[self._indexed :]:
            self._indexed += 1
            for each in saved_tensors(node):
                self._saved.setdefault(id(owner_of(each._data)), []).append(node)
        copy_saved(self._saved.pop(id(owner), []), lambda each: owner_of(each._data) is owner)

    def close(self) -> None:
        """Forget all but the nodes. A task that outlives the function adds nothing more."""
        for table in (self._by_tensor, self._weights, self._blocks, self._made, self._saved):
            table.clear()


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """Those that a node's rules will get."""
    for _, _, saved in node.edges:
        yield from _tensors_in(saved)


def copy_saved(nodes: list[Node], is_at_risk: Callable[[Tensor], bool]) -> None:
    """Put copies in the place of saved tensors."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor, tensor.copy() if is_at_risk(tensor) else tensor
        return copies[id(tensor)][1]

    for node in nodes:
        node.edges = [(step, parent, _replaced(saved, copy)) for step, parent, saved in node.edges]


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors_in(each)


def _replaced(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return replace(value)
    if not isinstance(value, tuple | list) or next(_tensors_in(value), None) is None:
        return value
    return getattr(value, "_make", tuple)(_replaced(each, replace) for each in value)
