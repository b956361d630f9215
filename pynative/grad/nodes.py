"""The graph that a tape builds."""

import weakref
from typing import Any

from ops.spec import TensorSpec
from pynative.grad.steps import Step
from pynative.run_info import Location
from pynative.tensor import Tensor

Edge = tuple[Step, Any, tuple[Any, ...]]
"""A step, the input's node (for a sequence, one or None for each member), and what was saved."""


class Node:
    """One value that depends on what is being differentiated. It does not keep its tensor alive."""

    __slots__ = ("spec", "edges", "scope", "location", "tensor", "writes", "parts", "viewed")

    tensor: weakref.ref[Tensor]
    writes: int
    """How many writes the tape had seen when the tensor had this value."""

    def __init__(self, spec: TensorSpec, edges: list[Edge], scope: str, location: Location) -> None:
        self.spec, self.edges, self.scope, self.location = spec, edges, scope, location
        self.parts: list[Node | TensorSpec] | None = None
        """For a call with several outputs: each one's node, or its spec if it is no float."""
        self.viewed: tuple[Node, Any] | None = None
        """For what may be a view: its input's node and array."""
