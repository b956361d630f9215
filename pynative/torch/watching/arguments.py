"""Copying a call's arguments into data that ``torch.load(weights_only=True)`` accepts, and back.

A constant stays as it is, and every other value becomes a tuple that starts with its kind. The
data never names a class to construct: a record comes back as a stand-in with the same attributes.
"""

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

_MOST_SPREAD = 16  # A slice that spans more times its own size is copied without its gaps.
_CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype)
_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "size": torch.Size,
    "slice": lambda parts: slice(*parts),
    "packed sequence": lambda parts: PackedSequence(*parts),
}


class Encoder:
    """Encodes the arguments of one call. A tensor that is passed twice is copied once."""

    def __init__(self, weight_names: Mapping[int, str]) -> None:
        self._weight_names = weight_names
        self._encoded: dict[int, tuple[Any, ...]] = {}
        self.tensors: list[torch.Tensor] = []
        """The caller's own tensors."""

    def encode(self, value: Any) -> Any:
        """Return a copy of a value that later writes do not change."""
        if type(value) in _CONSTANTS:
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value)
        if isinstance(value, torch.device):
            return "device", value.type == "cpu"
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return "array", torch.from_numpy(np.array(value)), isinstance(value, np.generic)
        if isinstance(value, enum.Enum) and isinstance(value, int | str):
            return self.encode(value.value)
        if isinstance(value, torch.Size):
            return "size", list(value)
        if isinstance(value, slice):
            return "slice", self._encode_each([value.start, value.stop, value.step])
        if isinstance(value, PackedSequence):
            return "packed sequence", self._encode_each(value)
        if isinstance(value, Mapping):
            return "mapping", self._encode_each(value.keys()), self._encode_each(value.values())
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "named tuple", list(value._fields), self._encode_each(value)
        if isinstance(value, list | tuple):
            return "list" if isinstance(value, list) else "tuple", self._encode_each(value)
        if (names := _attribute_names(value)) is not None:
            return "record", names, self._encode_each(getattr(value, x, None) for x in names)
        return "unsaved", type(value).__name__

    def _encode_each(self, values: Any) -> list[Any]:
        return [self.encode(each) for each in values]

    def _encode_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if isinstance(tensor, torch.nn.Parameter) and id(tensor) in self._weight_names:
            return "weight", self._weight_names[id(tensor)]
        if id(tensor) not in self._encoded:
            self.tensors.append(tensor)
            copy, is_on_cpu = _copy(tensor.detach()), tensor.device.type == "cpu"
            self._encoded[id(tensor)] = "tensor", copy, tensor.requires_grad, is_on_cpu
        return self._encoded[id(tensor)]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor with its strides, by which a kernel may choose the order of a sum."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if span > _MOST_SPREAD * tensor.numel():
        return tensor.clone()
    return tensor.as_strided((span,), (1,)).clone().as_strided(shape, strides)


def _attribute_names(value: Any) -> list[str] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value)]
    return list(vars(value)) if isinstance(value, types.SimpleNamespace) else None


class UnsavedError(Exception):
    """An argument holds an object that was not saved. The message is the name of its class."""


class AttributeDict(dict[Any, Any]):
    """Stands in for any mapping. Those of Transformers also give their items as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this stand-in for a saved mapping has no attribute {name!r}")
        return self[name]


class Decoder:
    """Makes new arguments for one call. Those that were on an accelerator go to ``device``."""

    def __init__(self, weights: Mapping[str, torch.Tensor], device: Any) -> None:
        self._weights, self._device = weights, device
        self._decoded: dict[int, torch.Tensor] = {}

    def decode(self, encoded: Any) -> Any:
        """Return a new value like the one that was encoded."""
        if type(encoded) is not tuple:
            return encoded
        match encoded:
            case "tensor", tensor, requires_grad, is_on_cpu:
                return self._decode_tensor(tensor, requires_grad, is_on_cpu)
            case "weight", name:
                return self._weights[name]
            case "device", is_cpu:
                return torch.device("cpu") if is_cpu else self._device
            case "array", tensor, is_scalar:
                return tensor.numpy()[()] if is_scalar else tensor.numpy().copy()
            case "mapping", keys, values:
                return AttributeDict(zip(*map(self._decode_each, (keys, values)), strict=True))
            case "named tuple", names, values:
                stand_in: Any = collections.namedtuple("SavedTuple", names, rename=True)  # type: ignore[misc]
                return stand_in(*self._decode_each(values))
            case "record", names, values:
                members = zip(names, self._decode_each(values), strict=True)
                return types.SimpleNamespace(**dict(members))
            case kind, values if kind in _SEQUENCES:
                return _SEQUENCES[kind](self._decode_each(values))
        raise UnsavedError(encoded[1])

    def _decode_each(self, values: list[Any]) -> list[Any]:
        return [self.decode(each) for each in values]

    def _decode_tensor(self, saved: torch.Tensor, requires_grad: bool, is_on_cpu: bool) -> Any:
        if id(saved) not in self._decoded:
            source = (saved if is_on_cpu else saved.to(self._device)).detach()
            # The copy is no leaf, so the module may write into it.
            self._decoded[id(saved)] = _copy(source.requires_grad_(requires_grad))
        return self._decoded[id(saved)]
