"""Putting a saved step's weights and buffers into a fresh model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ops.errors import DispatchValueError
from pynative.torch.watching.modules import (
    buffers_by_name,
    device_of,
    modules_by_name,
    plain_name,
    weights_by_name,
)
from pynative.torch.watching.step_file import SavedStep


def check_matches(model: nn.Module, step: SavedStep) -> None:
    """Raise an error that names the first tensor or module in which a model differs."""
    if problem := _mismatch_in_weights(model, step) or _mismatch_in_rest(model, step):
        raise DispatchValueError(f"replay: the model does not match the saved one: {problem}.")


def _mismatch_in_weights(model: nn.Module, step: SavedStep) -> str | None:
    weights, saved = weights_by_name(model), step["weights"]
    first_names: dict[int, str] = {}
    for name in saved:
        if name not in weights:
            return f"it has no weight {name!r}"
    for name, weight in weights.items():
        if name not in saved:
            return f"the file has no weight {name!r}"
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            return f"its weight {name!r} has no memory yet"
        if weight.shape != saved[name].shape:
            return _shapes_differ(f"weight {name!r}", weight, saved[name])
        first = first_names.setdefault(id(weight), name)
        if saved[first] is not saved[name]:
            return f"its weights {first!r} and {name!r} are tied, and the saved ones are not"
    return None


def _mismatch_in_rest(model: nn.Module, step: SavedStep) -> str | None:
    """A buffer that is not in the state dict may be a cache, which starts empty or grows."""
    modules = modules_by_name(model)
    persistent = set(map(plain_name, model.state_dict()))
    for call in step["calls"]:
        if call["module"] not in modules:
            return f"it has no module {call['module']!r}"
    for name in step["buffers"]:
        owner, _, attribute = name.rpartition(".")
        if not hasattr(modules.get(owner), attribute):
            return f"it has no buffer {name!r}"
    for name, buffer in buffers_by_name(model).items():
        if name not in step["buffers"]:
            return f"the file has no buffer {name!r}"
        if name in persistent and buffer.shape != step["buffers"][name].shape:
            return _shapes_differ(f"buffer {name!r}", buffer, step["buffers"][name])
    return None


def _shapes_differ(what: str, own: torch.Tensor, saved: torch.Tensor) -> str:
    return f"its {what} has the shape {tuple(own.shape)}, and the saved one {tuple(saved.shape)}"


def load_state(model: nn.Module, step: SavedStep) -> None:
    """Give a model the saved values, dtypes and ``requires_grad`` flags, and no gradients."""
    trainable, device = set(step["trainable"]), device_of(model)
    for name, weight in weights_by_name(model).items():
        weight.grad = None
        weight.requires_grad_(False)
        weight.data = step["weights"][name].to(weight.device)
        weight.requires_grad_(name in trainable)
    set_buffers(model, copies_on(device, step["buffers"]))


def copies_on(device: Any, buffers: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy saved buffers. A buffer that has two names stays one tensor."""
    copies = {id(each): each.to(device, copy=True) for each in buffers.values()}
    return {name: copies[id(each)] for name, each in buffers.items()}


def set_buffers(module: nn.Module, buffers: Mapping[str, torch.Tensor]) -> None:
    """Replace a module's buffers. A write would spoil those that a backward pass still needs."""
    modules = modules_by_name(module)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(modules[owner], attribute, buffer)
