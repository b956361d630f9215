"""The tensors that nodes have saved for their rules."""

from collections.abc import Callable, Iterator
from typing import Any

from pynative.grad.nodes import Edge, Node
from pynative.tensor import Tensor


def with_result(edges: list[Edge], old: object, new: object) -> list[Edge]:
    """The edges, with ``new`` saved wherever ``old`` was."""
    return [
        (step, parent, tuple(new if each is old else each for each in saved))
        for step, parent, saved in edges
    ]


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """The tensors that a node's rules will get."""
    for _, _, saved in node.edges:
        yield from tensors_in(saved)


def copy_saved(nodes: list[Node], is_at_risk: Callable[[Tensor], bool]) -> None:
    """Replace each saved tensor that ``is_at_risk`` of a write with a copy."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor, tensor.copy() if is_at_risk(tensor) else tensor
        return copies[id(tensor)][1]

    for node in nodes:
        node.edges = [(step, parent, _replaced(saved, copy)) for step, parent, saved in node.edges]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a saved value or a result."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each)


def _replaced(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return replace(value)
    if not isinstance(value, tuple | list) or next(tensors_in(value), None) is None:
        return value
    return getattr(value, "_make", tuple)(_replaced(each, replace) for each in value)
