"""The graph that a tape builds."""

import weakref
from typing import Any

from ops.dtype import FLOAT8, float32
from ops.spec import TensorSpec, spec_of
from pynative.call_site import caller
from pynative.grad.steps import Step
from pynative.mode import current_mode
from pynative.run_info import Location
from pynative.tensor import Tensor

Edge = tuple[Step, Any, tuple[Any, ...]]
"""A step, the input's node (for a sequence, one or None for each member), and what was saved."""

Place = tuple[str, str, int]
"""A scope, a file and a line. Making a ``Location`` would cost as much as a small op."""


def gradient_spec(spec: TensorSpec) -> TensorSpec:
    """The spec of a tensor's gradient. float8 has no arithmetic, so it gets float32."""
    return spec_of(spec.shape, float32).with_device(spec.device) if spec.dtype in FLOAT8 else spec


class Node:
    """One value that depends on what is being differentiated. It does not keep its tensor alive."""

    __slots__ = ("spec", "edges", "place", "tensor", "writes", "viewed")

    tensor: weakref.ref[Tensor]
    writes: int
    """How many writes the tape had seen when the tensor had this value."""
    viewed: "tuple[Node, Any]"
    """Set for what may be a view: its input's node and array."""
    parts: "list[Node | TensorSpec] | None" = None

    def __init__(self, spec: TensorSpec, edges: list[Edge], place: Place) -> None:
        self.spec, self.edges, self.place = gradient_spec(spec), edges, place

    @property
    def location(self) -> Location:
        """The line of the call that made it."""
        return Location(*self.place[1:])


class MultiOutputNode(Node):
    """A call with several outputs. ``parts`` has each one's node, or its spec if it is no float."""


def here() -> Place:
    """The scope and the line of the call that is running."""
    return current_mode().scope, *caller()
