"""What is noted before a call of a module, so that the call can be repeated."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import torch
from torch import nn

from pynative.torch.watching.arguments import Encoder
from pynative.torch.watching.modules import Outline, device_of

_SMALL_BUFFER = 2**16  # Elements.


class SavedCall(TypedDict):
    """One outermost call, as the file holds it. Names are relative to the called module."""

    module: str
    args: list[Any]
    kwargs: dict[str, Any]
    buffers: dict[str, torch.Tensor]
    training: dict[str, bool]
    device: str
    random: dict[str, torch.Tensor]
    is_grad_enabled: bool
    autocast: Any
    """The dtype, or None if autocast was off."""
    is_autocast_in_forward: bool
    """Whether a replaced ``forward`` opened the autocast, as Accelerate's does."""
    gradients: NotRequired[dict[str, torch.Tensor]]
    """The gradient that reached each output, by the output's path."""
    inner_gradients: NotRequired[dict[str, list[torch.Tensor]]]
    """The terms of those gradients that came through the call's other outputs."""


def note_call(
    outline: Outline, module: nn.Module, args: Any, kwargs: Mapping[str, Any], encoder: Encoder
) -> SavedCall:
    """Copy all that a call reads and that may change before the step ends. Weights do not."""
    encoded_args = [encoder.encode(each) for each in args]
    encoded_kwargs = {name: encoder.encode(each) for name, each in kwargs.items()}
    device = device_of(module, encoder.tensors)
    buffers: Any = {name: getattr(x(), key, None) for name, (x, key) in outline.buffers.items()}
    copies = {id(each): each.detach().clone() for each in buffers.values() if _may_change(each)}
    return {
        "module": outline.path,
        "args": encoded_args,
        "kwargs": encoded_kwargs,
        "buffers": {name: copies[id(x)] for name, x in buffers.items() if id(x) in copies},
        "training": {
            name: bool(getattr(x(), "training", 0)) for name, x in outline.modules.items()
        },
        "device": device.type,
        "random": random_state(device),
        "is_grad_enabled": torch.is_grad_enabled(),
        "autocast": autocast_dtype(device.type),
        "is_autocast_in_forward": False,
    }


def _may_change(buffer: Any) -> bool:
    """A large buffer of integers, bools or 8-bit floats is a quantised weight or a mask."""
    if not isinstance(buffer, torch.Tensor) or nn.parameter.is_lazy(buffer):
        return False
    is_wide_float = buffer.is_floating_point() and buffer.itemsize > 1
    return bool(is_wide_float or buffer.numel() <= _SMALL_BUFFER)


def autocast_dtype(device_type: str) -> Any:
    """Return the dtype of a device's autocast, or None if that is off."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def random_state(device: Any) -> dict[str, torch.Tensor]:
    """Return the state of torch's generators for the CPU and for a device."""
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, torch.Tensor], device: Any) -> None:
    """Restore a ``random_state``, as far as the device is of the same type."""
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    torch.set_rng_state(state["cpu"])


def named_arguments(call: SavedCall, module: nn.Module) -> dict[str, Any]:
    """Return a call's encoded arguments by their names in the module's ``forward``."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"args[{position}]" for position in range(len(names), len(call["args"]))]
    return dict(zip(names, call["args"], strict=False)) | call["kwargs"]


def inner_gradient(call: SavedCall, path: str) -> torch.Tensor | None:
    """Return the part of an output's gradient that came through the call's other outputs."""
    terms = call["inner_gradients"].get(path)
    return functools.reduce(torch.add, terms) if terms else None


def describe_module(call: SavedCall) -> str:
    """Return words for the called module."""
    return f"the module {call['module']!r}" if call["module"] else "the model"
