"""The names of a model's modules and tensors, which are the same with and without wrappers."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

_COMPILED_CHILD = "_orig_mod"  # How the result of torch.compile names the original module.


def plain_name(name: str) -> str:
    """Return a path without the parts that ``torch.compile`` adds."""
    return ".".join(part for part in name.split(".") if part != _COMPILED_CHILD)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Return a model's modules by their plain names. A shared module has all of its names."""
    return {plain_name(name): x for name, x in model.named_modules(remove_duplicate=False)}


def weights_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Like ``modules_by_name``, for the weights."""
    return {plain_name(name): x for name, x in model.named_parameters(remove_duplicate=False)}


def buffers_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Like ``modules_by_name``, for the buffers."""
    return {plain_name(name): x for name, x in model.named_buffers(remove_duplicate=False)}


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP, ``DataParallel`` and ``torch.compile``."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    children = dict(model.named_children())
    return unwrapped(children[_COMPILED_CHILD]) if _COMPILED_CHILD in children else model


def callable_children(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield a module's children. A container, which has no ``forward``, gives its own children."""
    if isinstance(module, nn.TransformerEncoderLayer):  # Any hook inside disables its fused path.
        return
    for name, child in module.named_children():
        if type(child).forward is nn.Module.forward and "forward" not in vars(child):
            yield from callable_children(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


class Outline(NamedTuple):
    """What is inside a hooked module. It holds no module, so that a dropped model is freed."""

    path: str
    modules: dict[str, weakref.ref[nn.Module]]
    buffers: dict[str, tuple[weakref.ref[nn.Module], str]]
    """The module that has each buffer, and the attribute. ``model.cuda()`` replaces the tensor."""


def outline_of(path: str, module: nn.Module) -> Outline:
    """Walk the module that has a path in the model."""
    modules = modules_by_name(module)
    references = {name: weakref.ref(each) for name, each in modules.items()}
    buffers = {}
    for name in buffers_by_name(module):
        owner, _, attribute = name.rpartition(".")
        buffers[name] = references[owner], attribute
    return Outline(path, references, buffers)


def device_of(module: nn.Module, tensors: Iterable[Any] = ()) -> Any:
    """Return the device of a module's weights, or else of some tensors, or else the CPU."""
    for source in (module.parameters(), tensors, module.buffers()):
        for tensor in source:
            return tensor.device
    return torch.device("cpu")
