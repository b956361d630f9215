"""Which nodes wrote each block of memory, and what their values were computed from."""

import enum
import functools
from typing import NamedTuple

import attrs
from numpy.lib.array_utils import byte_bounds

from pynative.precision.comparing.runs import Node
from pynative.storage import Storage, same_storage, storage_of
from pynative.tensor import Tensor
from pynative.weak import WeakTable

_MOST_WRITES = 64  # Beyond this, one node stands for all the earlier writes into the memory.


class Source(enum.Flag):
    """What some values were computed from."""

    NOTHING = 0
    INPUT = enum.auto()
    """A floating argument. If the arguments are not known, any float that is no weight."""
    WEIGHT = enum.auto()
    DATA = enum.auto()
    """Integers, such as tokens, or what a factory has made, such as positions."""
    GRADIENT = enum.auto()

    @functools.cached_property
    def is_activation(self) -> bool:
        """False for masks, tables of positions and prepared weights, which ports vary."""
        return Source.INPUT in self or (Source.WEIGHT | Source.DATA) in self


class Write(NamedTuple):
    """A node's write into a range of addresses."""

    node: int
    start: int
    stop: int
    size: int


@attrs.define(eq=False)
class Memory:
    """What is known about one storage."""

    writes: list[Write] = attrs.Factory(list)
    is_leaf: bool = False
    is_imported: bool = False
    is_uninitialized: bool = False
    flip: str = ""
    """For integers and bools that rounding has changed, the op that made them."""
    sketched: set[object] = attrs.Factory(set)
    """The views that have a sketch, since the last write."""

    def writes_into(self, tensor: Tensor) -> list[Write]:
        """Return the writes that a view of this memory may have its values from."""
        if len(self.writes) < 2:
            return self.writes
        start, stop = byte_bounds(tensor._data)
        return [x for x in self.writes if x.start < stop and start < x.stop] or self.writes


class LastTensor:
    """The floats that serve as the result of a run that returns none.

    Activations count before other floats, and among activations, those that depend on a weight.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        """The whole tensor, followed by its last view if that is smaller."""
        self._priority = (False, False)

    def note(self, tensor: Tensor, sources: Source) -> None:
        """Note that an op has computed floats."""
        priority = sources.is_activation, sources.is_activation and Source.WEIGHT in sources
        if priority >= self._priority:
            self.tensors, self._priority = [tensor], priority

    def note_view(self, view: Tensor) -> None:
        """Note that an op has made a view of some floats."""
        if self.tensors and same_storage(view._data, (whole := self.tensors[0])._data):
            self.tensors = [view] if view.size >= whole.size else [whole, view]


class Dataflow:
    """A run's nodes so far."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: list[Source] = []
        self._memories: WeakTable[Storage, Memory] = WeakTable()

    def add(self, node: Node, sources: Source) -> int:
        """Add a node, and return its position."""
        self.nodes.append(node)
        self.sources.append(sources)
        return len(self.nodes) - 1

    def memory_of(self, tensor: Tensor) -> Memory:
        """Return what is known about a tensor's memory."""
        storage = storage_of(tensor._data)
        return self._memories.get(storage) or self._memories.setdefault(storage, Memory())

    def add_leaf(self, node: Node, source: Source, tensor: Tensor) -> int:
        """Add a node that stands for all that a tensor's storage holds."""
        position, storage = self.add(node, source), storage_of(tensor._data)
        memory, stop = self.memory_of(tensor), storage.address + storage.nbytes
        memory.writes, memory.is_leaf = [Write(position, storage.address, stop, tensor.size)], True
        return position

    def writers_of(self, tensor: Tensor) -> list[int]:
        """Return the nodes that a tensor may have its values from."""
        return [each.node for each in self.memory_of(tensor).writes_into(tensor)]

    def sources_of(self, positions: list[int]) -> Source:
        """Return all that some nodes were computed from."""
        sources = Source.NOTHING
        for each in positions:
            sources |= self.sources[each]
        return sources

    def note_write(self, position: int, tensor: Tensor) -> Memory:
        """Note that a node has made or written a tensor."""
        memory, storage = self.memory_of(tensor), storage_of(tensor._data)
        if tensor._data.nbytes == storage.nbytes:
            start, stop, kept = storage.address, storage.address + storage.nbytes, []
        else:
            start, stop = byte_bounds(tensor._data)
            is_dense = stop - start == tensor._data.nbytes
            kept = [
                x for x in memory.writes if not (is_dense and start <= x.start <= x.stop <= stop)
            ]
        if len(kept) >= _MOST_WRITES:
            writers = [each.node for each in kept]
            joined = self.add(Node(self.nodes[position].site, writers), self.sources_of(writers))
            kept = [Write(joined, min(x.start for x in kept), max(x.stop for x in kept), 0)]
        memory.writes = [*kept, Write(position, start, stop, tensor.size)]
        memory.is_uninitialized, memory.is_leaf, memory.sketched = False, False, set()
        return memory

    def clear(self) -> None:
        """Forget the memory."""
        self._memories.clear()
