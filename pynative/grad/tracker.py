"""``Tracker``: the node of the current value of each tensor that a gradient flows through."""

import weakref
from typing import Any

import numpy as np

from ops.device import CPU, META
from ops.dtype import Kind
from ops.spec import TensorSpec
from pynative.call_site import caller
from pynative.context import current_settings
from pynative.grad.aliasing import FlatMemory, StridedView, strided_view
from pynative.grad.graph import CallSite, Node
from pynative.storage import Storage, find_storage, import_of, same_storage, storage_of, weak_key
from pynative.tensor import Tensor

Base = tuple[Node | None, Any, TensorSpec]
"""The node, the data and the spec of the first tensor in a chain of views."""


_NO_SITE = ("", "", 0)


class Tracker:
    """Finds nodes by tensor, and by storage where memory is shared. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}
        """By the ``id`` of each live tensor."""
        self._bases: dict[int, tuple[Base, weakref.ref[Tensor]]] = {}
        """By the ``id`` of each live view."""
        self._sources: dict[Storage, list[tuple[Tensor, Node]]] = {}
        """The arguments and the weights that are differentiated, which this table keeps alive."""
        self._written: weakref.WeakKeyDictionary[Storage, FlatMemory] | None = None
        self._made: weakref.WeakSet[Storage] | None = None
        """The memory of the constants that the function made."""

    def watch(self, tensor: Tensor, is_weight: bool = False) -> Node:
        """Differentiate with respect to a tensor."""
        node = self._nodes.setdefault(id(tensor), Node(tensor._spec, [], _NO_SITE, is_weight))
        storage = tensor._storage or storage_of(tensor._data)
        self._sources.setdefault(storage, []).append((tensor, node))
        return node

    def set(self, tensor: Tensor, node: Node, viewed: Any = None) -> None:
        """Say that a tensor has the value of a node. It may be a view of the tensor ``viewed``."""
        node.tensor = weak_key(tensor, self._nodes)
        self._nodes[id(tensor)] = node
        if viewed is not None and same_storage(tensor._data, viewed._data):
            self._bases[id(tensor)] = self._base_of(viewed), weak_key(tensor, self._bases)

    def _base_of(self, tensor: Tensor) -> Base:
        if id(tensor) in self._bases:
            return self._bases[id(tensor)][0]
        return self._nodes.get(id(tensor)), tensor._data, tensor._spec

    def find(self, tensor: Tensor) -> Node | None:
        """The node of a tensor's current value. None for a constant."""
        node = self._nodes.get(id(tensor))
        if node is not None and self._written is None:
            return node
        storage = find_storage(tensor._data)
        if storage is not None and tensor._spec.dtype.category >= Kind.FLOAT:
            memory = None if self._written is None else self._written.get(storage)
            if memory is not None and (node is None or memory.was_written_after(node)):
                return self._read(memory, tensor, _strided_view_on_cpu(tensor._data, tensor._spec))
            if node is None and storage in self._sources:
                return self._find_in_weights(tensor, self._sources[storage])
        return node

    def _find_in_weights(self, view: Tensor, sources: list[tuple[Tensor, Node]]) -> Node | None:
        """The node for a view that was made before the function, such as a tied output layer."""
        weights = [
            (x, node) for x, node in sources if node.is_from_weights and _is_view_of(view, x)
        ]
        if not weights or (of_view := strided_view(view._data, view._spec)) is None:
            return None
        parts = [(part, node) for x, node in weights if (part := strided_view(x._data, x._spec))]
        if not parts:
            return None
        starts, stops = zip(of_view.bounds, *(part.bounds for part, _ in parts), strict=True)
        memory = FlatMemory(min(starts), max(stops), like=parts[0][0])
        for part, node in parts:
            memory.write(node, part)
        return self._read(memory, view, of_view)

    def _read(self, memory: FlatMemory, tensor: Tensor, position: StridedView) -> Node:
        site: CallSite = (current_settings().scope, *caller())
        self.set(tensor, node := memory.read(position, site))
        return node

    def write(self, target: Tensor, node: Node) -> None:
        """Say that a write has given a tensor, and so all of its views, the value of a node."""
        old, data, spec = self._base_of(target)
        self.set(target, node)
        if target.device is not CPU:  # Elsewhere, a tensor that is written has no live view.
            return
        if self._written is None:
            self._written = weakref.WeakKeyDictionary()
        storage = storage_of(data)
        if storage not in self._written:
            base = _strided_view_on_cpu(data, spec)
            self._written[storage] = FlatMemory(0, storage.nbytes, like=base)
            if old is not None:
                self._written[storage].write(old, base)
        self._written[storage].write(node, _strided_view_on_cpu(target._data, target._spec))

    def live_nodes(self) -> list[Node]:
        """The nodes of the tensors that are alive."""
        return list(self._nodes.values())

    def note_constant(self, tensor: Tensor) -> None:
        """Note that the function made a constant's memory, and so may write gradients into it."""
        if tensor._storage is None and tensor._spec.device is CPU:
            if self._made is None:
                self._made = weakref.WeakSet()
            self._made.add(storage_of(tensor._data))

    def is_source(self, tensor: Tensor) -> bool:
        """Whether a tensor shares memory with an argument or a weight that is differentiated."""
        data, storage = tensor._data, storage_of(tensor._data)
        if tensor.device is not CPU:
            return storage in self._sources
        sources = self._sources.get(storage, [])
        if storage.owner.base is not None:  # Several arrays may be made over one foreign buffer.
            sources = [each for group in self._sources.values() for each in group]
        return any(x.device is CPU and np.may_share_memory(x._data, data) for x, _ in sources)

    def was_created_by_function(self, tensor: Tensor) -> bool:
        """Whether the function made a tensor's memory."""
        storage = storage_of(tensor._data)
        if storage in self._sources or self.is_source(tensor):
            return False
        return tensor.device is not CPU or bool(self.find(tensor)) or storage in (self._made or ())

    def clear(self) -> None:
        """Forget every tensor."""
        self._nodes.clear()
        self._bases.clear()
        self._sources, self._written, self._made = {}, None, None


def _strided_view_on_cpu(data: Any, spec: TensorSpec) -> StridedView:
    return strided_view(data, spec)  # type: ignore[return-value]  # On the CPU it is never None.


def _is_view_of(view: Tensor, weight: Tensor) -> bool:
    """Each time that an ndarray is passed in, it counts as a new constant, as in PyTorch."""
    if view.device is not CPU:
        return view.device is not META
    is_same_import = import_of(view._data) is import_of(weight._data)
    return is_same_import and np.shares_memory(view._data, weight._data)
