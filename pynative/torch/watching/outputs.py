"""Catching the gradients that reach a call's outputs, with no change to the outputs or the graph.

The gradient of ``logits`` may come from the caller, from the model's own ``loss``, or from both. A
replay makes the second part again, so the watch notes that part too, as the *inner* gradient.
"""

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pynative.torch.watching.checks import can_check


class Part(enum.Enum):
    """Which of an output's gradients a hook has got."""

    TOTAL = enum.auto()
    FALLBACK = enum.auto()
    """The total, in case the output's own hook has not run."""
    INNER = enum.auto()
    """One term of the inner gradient."""


OnGradient = Callable[[str, Part, torch.Tensor | None], None]
"""It takes an output's path, the part, and the gradient."""

_RESHAPES = ("ViewBackward", "ReshapeAliasBackward", "SqueezeBackward", "UnsqueezeBackward")


def hook_outputs(
    tensors: dict[str, torch.Tensor], argument_nodes: set[Any], on_gradient: OnGradient, mark: str
) -> None:
    """Hook those of a call's output tensors that need gradients. ``mark`` is the watch's own."""
    outputs = {path: x for path, x in tensors.items() if x.grad_fn is not None and can_check(x)}
    for path, output in outputs.items():
        output.register_hook(functools.partial(on_gradient, path, Part.TOTAL))
    if len(outputs) == 1:
        _hook_source_of_reshape(*next(iter(outputs.items())), on_gradient)
    else:
        for node, position, path in _uses_among(outputs, argument_nodes, mark):
            report = functools.partial(on_gradient, path, Part.INNER)
            node.register_hook(functools.partial(_report_one, report, position))


def _report_one(report: Callable[[Any], None], position: int, gradients: Any, _: Any) -> None:
    report(gradients[position])


def _hook_source_of_reshape(path: str, output: torch.Tensor, on_gradient: OnGradient) -> None:
    """A write into a view, as in ``logits /= 2``, takes the view's own hooks out of the graph."""
    node, position, shape = output.grad_fn, None, output.shape
    while node.name().startswith(_RESHAPES):
        node, position = node.next_functions[0]

    def hook(gradients: tuple[torch.Tensor | None, ...]) -> None:
        if (gradient := gradients[position or 0]) is not None:
            on_gradient(path, Part.FALLBACK, gradient.reshape(shape))

    if position is not None and not hasattr(node, "variable"):  # A leaf's node outlives the step.
        node.register_prehook(hook)


def _uses_among(
    outputs: dict[str, torch.Tensor], argument_nodes: set[Any], mark: str
) -> Iterator[tuple[Any, int, str]]:
    """Yield each node that takes an output on the way to another, the input's position and path.

    A visited node gets a mark, so that a later call does not walk through this call's graph.
    """
    paths = {(x.grad_fn, x.output_nr): path for path, x in outputs.items()}
    ends = {None, *argument_nodes, *(each.grad_fn for each in outputs.values())}
    users: dict[str, set[str]] = {path: set() for path in outputs}
    for start in sorted(outputs, key=lambda path: outputs[path].ndim):  # A loss comes first.
        if len(users[start]) == len(outputs) - 1:  # All the others use it, so it uses none.
            continue
        waiting = [outputs[start].grad_fn]
        while waiting:
            node = waiting.pop()
            if node in argument_nodes or mark in node.metadata:
                continue
            node.metadata[mark] = True
            for position, edge in enumerate(node.next_functions):
                if edge in paths:
                    users[paths[edge]].add(start)
                    yield node, position, paths[edge]
                elif edge[0] not in ends and edge[0].next_functions:
                    waiting.append(edge[0])


def outer_part(total: torch.Tensor, inner: torch.Tensor) -> torch.Tensor:
    """Return what the caller added to a gradient. It is taken as 0 where ``inner`` is bad."""
    return torch.where(inner.isfinite(), total - inner, 0)
