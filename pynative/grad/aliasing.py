"""Writes, and the views that see them.

A block of memory that is written gets a node of its own, as one flat vector. A write makes a new
such node, from the last one and the written tensor's. A view that is older than the write is read
again from it. Both steps need only the positions of a tensor's elements in the block.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ops.casting import Array
from ops.dtype import Number
from ops.errors import DispatchValueError
from ops.spec import TensorSpec, spec_of
from pynative.grad.nodes import Edge, Node, gradient_spec, here
from pynative.grad.steps import Step
from pynative.tensor import Tensor

_pn: Any = sys.modules["pynative"]


class _Region(NamedTuple):
    """Where a tensor's elements lie in a block, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    block_size: int
    problem: str | None
    """What the tensor is, if its elements have no such positions."""

    def positions(self) -> Tensor:
        if self.problem:
            raise DispatchValueError(
                f"a write cannot be differentiated through a view of {self.problem}. "
                "Make a new tensor in place of the write."
            )
        steps = map(np.multiply, np.indices(self.shape, sparse=True), self.strides)
        return _pn.asarray(np.asarray(sum(steps, self.offset), np.int64))  # type: ignore[no-any-return]


def _into_block(g: Tensor, region: _Region) -> Any:
    return _pn.run_op("add_at", g, region.positions(), (region.block_size,))


def _out_of_block(g: Tensor, region: _Region) -> Tensor:
    return g[region.positions()]


def _rest_of_block(g: Tensor, region: _Region) -> Tensor:
    rest = g.copy()
    rest[region.positions()] = 0
    return rest


_READ = Step("a view", "x", _into_block)
_WRITTEN = Step("a write", "value", _out_of_block)
_KEPT = Step("a write", "x", _rest_of_block)


class Block:
    """One block of memory, as of its last write. It keeps that memory alive."""

    def __init__(self, owner: Array, dtype: Number, itemsize: int) -> None:
        self._owner, self._dtype = owner, dtype
        self._start, stop = byte_bounds(owner)
        self._size = (stop - self._start) // itemsize
        self._node: Node | None = None
        self.writes = 0
        """The tape's count of writes, at the last one here."""

    def write(self, node: Node, array: Array) -> Node:
        """The block's new node, once the part under ``array`` has the value of ``node``."""
        saved = (self._region_of(array, node.spec),)
        edges: list[Edge] = [(_WRITTEN, node, saved)]
        if self._node is not None:
            edges.append((_KEPT, self._node, saved))
        self._node = Node(spec_of((self._size,), self._dtype), edges, node.place)
        return self._node

    def read(self, tensor: Tensor) -> Node:
        """A new node for a tensor in this block."""
        saved = (self._region_of(tensor._data, tensor.spec),)
        return Node(tensor.spec, [(_READ, self._node, saved)], here())

    def _region_of(self, array: Array, spec: TensorSpec) -> _Region:
        size, problem = array.itemsize, None
        if gradient_spec(spec).dtype is not self._dtype:
            problem = "a real or an imaginary part"
        elif not spec.same_layout(spec_of(spec.shape, spec.dtype)):
            problem = f"a tensor in {spec.format}"
        strides = tuple(each // size for each in array.strides)
        offset = (array.ctypes.data - self._start) // size
        return _Region(array.shape, strides, offset, self._size, problem)
