"""``Tracker``: the node of the current value of each tensor that a gradient flows through."""

import threading
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ops.casting import Array
from ops.device import CPU, META
from ops.dtype import Kind
from ops.errors import DispatchValueError
from ops.spec import TensorSpec
from pynative.backend.writeback import original_of
from pynative.call_site import caller
from pynative.grad.aliasing import FlatMemory, LastValues, StridedView, strided_view
from pynative.grad.graph import Node, current_site
from pynative.grad.vjp_plan import COPIED
from pynative.storage import (
    Storage,
    find_storage,
    import_of,
    is_detached,
    is_shared,
    same_storage,
    storage_of,
)
from pynative.tensor import Tensor
from pynative.tree import tree_leaves
from pynative.weak import WeakTable, weak_entry

Base = tuple[Node | None, Any, TensorSpec]
"""The node, the data and the spec of the first tensor in a chain of views."""

Source = tuple[Tensor, Node]
"""An argument or a weight that is differentiated, and its node."""

_NO_SITE = ("", current_site.__code__, 0)  # For an argument or a weight, which no call has made.


class _AddressIndex:
    """Finds the tensors whose memory may overlap an array's, with no Python loop over them."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = [each for each in sources if each[0].device is CPU and each[0].size]
        bounds = [byte_bounds(tensor._data) for tensor, _ in self._sources]
        self._starts, self._stops = np.array(bounds, np.uintp).reshape(-1, 2).T.copy()

    def near(self, array: Array) -> list[Source]:
        start, stop = byte_bounds(array)
        overlaps = (self._starts < stop) & (self._stops > start)
        return [self._sources[i] for i in np.flatnonzero(overlaps)] if array.size else []


class Tracker:
    """Finds nodes by tensor, and by storage where memory is shared. It keeps no tensor alive.

    Another thread may still be in one of these methods when ``clear`` is called.
    """

    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}
        """By the ``id`` of each live tensor."""
        self._sources: dict[Storage, list[Source]] = {}
        """The arguments and the weights that are differentiated, which this table keeps alive."""
        self._index: _AddressIndex | None = None
        """The sources on the CPU, by address. It is made on first use."""
        self._bases: WeakTable[Tensor, list[Base]] = WeakTable()
        """For each view on the CPU, its base. Several outputs in one storage are all bases."""
        self._written: WeakTable[Storage, FlatMemory] = WeakTable()
        self._has_writes = False
        self._made: WeakTable[Storage, None] = WeakTable()
        """The memory of the constants that the function made."""
        self.running_writes: dict[object, list[Tensor]] = {}
        """For each call whose write has begun and has no node yet, the tensors that it writes."""
        self.lock = threading.RLock()
        """Held while a view or a write gets its node, since threads may fill one buffer."""

    def watch(self, tensor: Tensor, is_weight: bool = False) -> Node:
        """Differentiate with respect to a tensor."""
        node = self._nodes.setdefault(id(tensor), Node(tensor._spec, [], _NO_SITE, is_weight))
        storage = tensor._storage or storage_of(tensor._data)
        self._sources.setdefault(storage, []).append((tensor, node))
        self._index = None
        return node

    def set(self, tensor: Tensor, node: Node, viewed: Any = None) -> None:
        """Say that a tensor has the value of a node. It may be a view of the tensor ``viewed``."""
        key = id(tensor)
        node.tensor = weak_entry(tensor, self._nodes, key)
        self._nodes[key] = node
        if viewed is None or tensor._spec.device is not CPU:
            return
        if same_storage(tensor._data, viewed._data):
            self._bases[tensor] = self._bases_of(viewed)

    def set_outputs(self, outputs: list[tuple[Tensor, Node]], viewed: Any) -> None:
        """Like ``set``, for the outputs of one call, which may be parts of one new storage."""
        siblings: dict[Storage, list[Base]] = {}
        for tensor, node in outputs:
            self.set(tensor, node, viewed)
            if tensor._spec.device is CPU and tensor not in self._bases:
                self._bases[tensor] = bases = siblings.setdefault(storage_of(tensor._data), [])
                bases.append((node, tensor._data, tensor._spec))

    def _bases_of(self, tensor: Tensor) -> list[Base]:
        return self._bases.get(tensor) or [
            (self._nodes.get(id(tensor)), tensor._data, tensor._spec)
        ]

    def find(self, tensor: Tensor) -> Node | None:
        """The node of a tensor's current value. None for a constant."""
        node = self._nodes.get(id(tensor))
        if node is not None and not self._has_writes:
            return node
        storage = find_storage(tensor._data)
        if storage is not None and tensor._spec.dtype.category >= Kind.FLOAT:
            memory = self._written.get(storage) if self._has_writes else None
            if memory is not None and _must_be_read(tensor, node, memory):
                return self._read_written(memory, tensor)
            if memory is not None and node is not None:
                self._check_only_ops_wrote(memory, tensor)
            if node is None and storage in self._sources:
                return self._find_in_weights(tensor)
            if node is None and storage.writeback_copies and import_of(tensor._data) is None:
                return self._find_in_original(tensor)
        return node

    def _find_in_original(self, view: Tensor) -> Node | None:
        """The node for a view of a tiled weight, if the view was made before the function."""
        original, copy = original_of(view) or (None, view)
        parent = None if original is None else self.find(original)
        if parent is None:
            return None
        node = Node(copy._spec, [(COPIED, parent, [])], current_site(), parent.is_from_weights)
        return self._read_from_parts(view, [(strided_view(copy._data, copy._spec), node)])

    def _read_written(self, memory: FlatMemory, tensor: Tensor) -> Node:
        self._check_only_ops_wrote(memory, tensor)
        return self._read(memory, tensor, strided_view(tensor._data, tensor._spec))

    def _check_only_ops_wrote(self, memory: FlatMemory, tensor: Tensor) -> None:
        if memory.last_values is None:
            return
        with self.lock:
            if memory.last_values.match(tensor._data):
                return
            running = tree_leaves(list(self.running_writes.values()))
            if not any(same_storage(each._data, tensor._data) for each in running):
                raise DispatchValueError(
                    f"NumPy has written into this {tensor.spec} since an op wrote values with a "
                    f"gradient into it, so its gradient is unknown, at {caller()}.\n"
                    "Make both writes with ops, or use a new tensor each time."
                )

    def _find_in_weights(self, view: Tensor) -> Node | None:
        """The node for a view that was made before the function, such as a tied output layer."""
        parts = [
            (strided_view(source._data, source._spec), node)
            for source, node in self._sources_near(view)
            if node.is_from_weights and _is_view_of(view, source)
        ]
        return self._read_from_parts(view, parts) if parts else None

    def _read_from_parts(self, view: Tensor, parts: list[tuple[StridedView, Node]]) -> Node:
        of_view = strided_view(view._data, view._spec)
        starts, stops = zip(of_view.bounds, *(part.bounds for part, _ in parts), strict=True)
        memory = FlatMemory(min(starts), max(stops), like=parts[0][0])
        for part, node in parts:
            memory.write(node, part, current_site())
        return self._read(memory, view, of_view)

    def _read(self, memory: FlatMemory, tensor: Tensor, position: StridedView) -> Node:
        with self.lock:
            self.set(tensor, node := memory.read(position, current_site()))
        return node

    def before_write(self, target: Tensor) -> None:
        """A write through an imported array, which is a constant, must keep the other elements."""
        memory = self._written.get(find_storage(target._data))
        is_float = target.dtype.category >= Kind.FLOAT
        if memory and is_float and id(target) not in self._nodes and not is_detached(target._data):
            self._read_written(memory, target)

    def write(self, target: Tensor, node: Node) -> None:
        """Say that a write has given a tensor, and so all of its views, the value of a node."""
        if target.device is CPU:  # Elsewhere, a tensor that is written has no live view.
            self._note_write(target, [(node, target._data, target._spec)])
        self.set(target, node)

    def note_detached(self, viewed: Tensor) -> None:
        """If a tensor is tracked, make ``is_tracked`` true for its detached views too."""
        if self.find(viewed) is not None and not self.is_source(viewed):
            self._note_write(viewed, [])

    def _note_write(self, tensor: Tensor, parts: list[Base]) -> None:
        """Write parts of a tensor's storage. The first write starts from the storage's bases."""
        storage = storage_of(tensor._data)
        memory = self._written.get(storage)
        if memory is None:
            bases = self._bases_of(tensor)
            memory = FlatMemory(0, storage.nbytes, like=strided_view(*bases[0][1:]))
            parts = bases + parts
        for node, data, spec in parts:
            if node is not None:
                memory.write(node, strided_view(data, spec), node.site)
            if (link := import_of(data)) is not None:
                memory.imports[link] = None
        if memory.last_values is not None:
            memory.last_values.update(tensor._data)
        elif is_shared(tensor._data):
            memory.last_values = LastValues(storage)
        self._written[storage], self._has_writes = memory, True

    def live_nodes(self) -> list[Node]:
        """The nodes of the tensors that are alive."""
        return list(self._nodes.values())

    def note_constant(self, tensor: Tensor, is_computed: bool = False) -> None:
        """Note that the function made a constant's memory, and so may write gradients into it."""
        spec = tensor._spec
        if tensor._storage is None and spec.device is CPU and spec.dtype.category >= Kind.FLOAT:
            self._made[storage := storage_of(tensor._data)] = None
            if is_computed and storage in self._written:  # A user's kernel has reused its buffer.
                with self.lock:
                    self._note_write(tensor, [(Node(spec, [], current_site()), tensor._data, spec)])

    def is_tracked(self, tensor: Tensor) -> bool:
        """Whether a gradient flows through a tensor, or through the memory that it is a view of."""
        return self.find(tensor) is not None or find_storage(tensor._data) in self._written

    def is_source(self, tensor: Tensor) -> bool:
        """Whether a tensor shares memory with an argument or a weight that is differentiated."""
        storage = storage_of(tensor._data)
        # Several arrays, each with its own storage, may be made over one foreign buffer.
        is_foreign = tensor.device is CPU and storage.owner.base is not None
        return (is_foreign or storage in self._sources) and bool(self._sources_near(tensor))

    def _sources_near(self, tensor: Tensor) -> list[Source]:
        """The arguments and the weights whose memory may overlap a tensor's."""
        if tensor.device is not CPU:
            return self._sources.get(storage_of(tensor._data), [])
        index = self._index or _AddressIndex([x for each in self._sources.values() for x in each])
        self._index = index
        return index.near(tensor._data)

    def was_created_by_function(self, tensor: Tensor) -> bool:
        """Whether the function made a tensor's memory."""
        storage = storage_of(tensor._data)
        if storage in self._sources or self.is_source(tensor):
            return False
        return tensor.device is not CPU or self.is_tracked(tensor) or storage in self._made

    def clear(self) -> None:
        """Forget every tensor."""
        self._sources, self._index = {}, None
        for table in (self._nodes, self._bases, self._written, self._made):
            table.clear()


def _must_be_read(tensor: Tensor, node: Node | None, memory: FlatMemory) -> bool:
    """Whether a tensor in written memory needs a new node for its current value."""
    if node is not None:
        return memory.was_written_after(node)
    link = import_of(tensor._data)
    return link is None or link in memory.imports


def _is_view_of(view: Tensor, weight: Tensor) -> bool:
    """Each time that an ndarray is passed in, it counts as a new constant, as in PyTorch."""
    if view.device is META:
        return False
    if view.device is not CPU:
        return view._data.stand_in(view._spec)[1] is weight._data.stand_in(weight._spec)[1]
    is_same_import = import_of(view._data) is import_of(weight._data)
    return is_same_import and np.shares_memory(view._data, weight._data)
