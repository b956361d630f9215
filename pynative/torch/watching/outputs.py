"""Catching the gradients that reach a call's outputs from outside the call."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from pynative.torch.watching.checks import can_check, tensors_by_path

OnGradient = Callable[[str, torch.Tensor | None, bool], None]
"""It takes an output's path, its gradient, and whether that is only a fallback for the output."""

_RESHAPES = ("ViewBackward", "ReshapeAliasBackward", "SqueezeBackward", "UnsqueezeBackward")


def hook_outputs(result: Any, tensors: dict[str, torch.Tensor], on_gradient: OnGradient) -> Any:
    """Hook the ``tensors`` of a call's result, and return the result that the caller should get.

    A hook on ``logits`` would also get the gradient from the model's own ``loss``, which a replay
    would then count twice. So if several outputs need gradients, the caller gets aliases.
    """
    outputs = _needing_gradients(tensors)
    if len(outputs) == 1:
        _hook_source_of_reshape(*next(iter(outputs.items())), on_gradient)
    elif outputs:
        result = _replace(result, _aliases_of(list(outputs.values())))
        outputs = _needing_gradients(tensors_by_path(result))
    for path, output in outputs.items():
        output.register_hook(lambda gradient, path=path: on_gradient(path, gradient, False))
    return result


def _needing_gradients(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {path: x for path, x in tensors.items() if x.grad_fn is not None and can_check(x)}


def _hook_source_of_reshape(path: str, output: torch.Tensor, on_gradient: OnGradient) -> None:
    """A write into a view, as in ``logits /= 2``, takes the view's own hooks out of the graph."""
    node, position, shape = output.grad_fn, None, output.shape
    while node.name().startswith(_RESHAPES):
        node, position = node.next_functions[0]

    def hook(gradients: tuple[torch.Tensor | None, ...]) -> None:
        if (gradient := gradients[position or 0]) is not None:
            on_gradient(path, gradient.reshape(shape), True)

    if position is not None and not hasattr(node, "variable"):  # A leaf's node outlives the step.
        node.register_prehook(hook)


class _Alias(torch.autograd.Function):
    """The same memory under a new node. Unlike a view, it keeps its hooks when it is written."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


def _aliases_of(outputs: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Outputs that share memory get views, so that autograd sees a write into one in the others."""
    addresses = [each.untyped_storage().data_ptr() for each in outputs]
    counts = Counter(addresses)
    return {
        id(output): output.view_as(output) if counts[address] > 1 else _Alias.apply(output)
        for output, address in zip(outputs, addresses, strict=True)
    }


def _replace(value: Any, aliases: dict[int, torch.Tensor]) -> Any:
    """Put aliases in place of tensors. Tuples are rebuilt, and other containers changed."""
    if isinstance(value, list | dict):
        for key, member in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (replaced := _replace(member, aliases)) is not member:
                value[key] = replaced
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            member = getattr(value, field.name, None)
            if (replaced := _replace(member, aliases)) is not member:
                object.__setattr__(value, field.name, replaced)
    elif isinstance(value, tuple):
        members = [_replace(each, aliases) for each in value]
        if any(new is not old for new, old in zip(members, value, strict=True)):
            return getattr(value, "_make", type(value))(members)
    return aliases.get(id(value), value)
