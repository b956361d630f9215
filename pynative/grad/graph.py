"""The graph of a forward pass. A node points only to its inputs, so a result owns its graph."""

import itertools
import sys
import weakref
from collections.abc import Iterable
from types import CodeType
from typing import Any

from ops.dtype import FLOAT8, float32
from ops.spec import TensorSpec, spec_of
from pynative.call_site import users_frame
from pynative.context import current_settings
from pynative.grad.vjp_plan import OUTPUT, VjpEdge
from pynative.run_info import Location
from pynative.tree import tree_leaves

Edge = tuple[VjpEdge, Any, list[Any]]
"""The rule, the input's node, and the saved values. For a sequence or a joint rule, the node is a
list, with None for each member that needs no gradient."""

CallSite = tuple[str, CodeType, int]
"""A scope, the caller's code and its bytecode offset. Finding the line costs as much as an op."""

_orders = itertools.count(0, -1)


def current_site() -> CallSite:
    """The site of the user's call that is running."""
    frame = users_frame(sys._getframe())
    return current_settings().scope, frame.f_code, frame.f_lasti


def gradient_spec(spec: TensorSpec) -> TensorSpec:
    """The spec of a tensor's gradient. float8 has no arithmetic, so it gets float32."""
    return spec_of(spec.shape, float32).with_device(spec.device) if spec.dtype in FLOAT8 else spec


class Node:
    """One value that depends on what is being differentiated. It does not hold its tensor."""

    __slots__ = ("__weakref__", "edges", "is_from_weights", "order", "site", "spec", "tensor")

    tensor: weakref.ref[Any]
    """A weak reference, which takes the node out of the tape's table when its tensor dies."""

    def __init__(
        self, spec: TensorSpec, edges: list[Edge], site: CallSite, is_from_weights: bool = False
    ) -> None:
        self.spec = gradient_spec(spec) if spec.dtype in FLOAT8 else spec
        self.edges = edges
        self.site = site
        self.is_from_weights = is_from_weights
        """True for a weight, and for a value that another thread computes only from weights."""
        self.order = next(_orders)
        """A later node has a smaller number, so the backward pass goes in ascending order."""

    @property
    def op_name(self) -> str:
        """The op that made the value."""
        edge, parent, _ = self.edges[0]
        return parent.op_name if edge is OUTPUT else edge.op_name

    @property
    def location(self) -> Location:
        """The line of the call that made the value."""
        _, code, offset = self.site
        line = next(line for _, end, line in code.co_lines() if offset < end)
        return Location(code.co_filename, line or code.co_firstlineno)


class MultiOutputNode(Node):
    """A call with several outputs. Each output has a node of its own, with an edge to this one."""

    output_specs: list[TensorSpec | None]
    """The spec of each output's gradient. None for an output that is no float."""


def parents_in(edges: list[Edge]) -> list[Node]:
    """The nodes that some edges lead to."""
    return list(tree_leaves([parent for _, parent, _ in edges]))


def reachable_from(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they depend on, in the order of the forward pass."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += parents_in(node.edges)
    return sorted(found, key=lambda node: -node.order)
