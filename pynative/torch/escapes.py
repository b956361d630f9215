"""Tells an audit about events that reach no ATen op: reads from Python, and backward passes."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pynative.mode import Mode, current_mode
from pynative.tensor import Tensor
from pynative.torch import private
from pynative.torch.calls import NameOf, operand_for
from pynative.torch.storages import TORCH_HALVES, tensors_in, why_not_followed

_T = torch.Tensor
_READS = {_T.tolist, _T.__repr__, _T.__reduce_ex__, _T.__deepcopy__}
_EXPORTS = {_T.numpy, _T.__array__, _T.__dlpack__, _T.data_ptr, _T.apply_, _T.map_}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, _T.new_tensor}
_BACKWARD_PASSES = {_T.backward, torch.autograd.backward, torch.autograd.grad}
_SEEDS = ("gradient", "grad_tensors", "grad_outputs")


class EscapeReporter(TorchFunctionMode):
    """Notifies the watchers. As a side effect, transformer layers avoid their fused path."""

    def __init__(self, name_of: NameOf) -> None:
        super().__init__()
        self._name_of = name_of
        self.leaves: dict[int, torch.Tensor] = {}
        """The tensors whose ``grad`` the running backward pass has stored."""

    @private.never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, mode = kwargs or {}, current_mode()
        if not mode.watchers:
            return func(*args, **kwargs)
        if func in _BACKWARD_PASSES:
            return self._backward(mode, func, types, args, kwargs)
        if func in _FROM_DATA:
            return self._from_data(mode, func, args, kwargs)
        if func in _READS or func in _EXPORTS:
            self.read(mode, args[0], is_exported=func in _EXPORTS)
        elif (
            func is _T.__setitem__
            and args[0].dtype in TORCH_HALVES
            and type(args[2]) in (int, float)
        ):
            options = {"dtype": args[0].dtype, "device": "cpu"}  # Torch makes this tensor too.
            args = (*args[:2], self._from_data(mode, torch.tensor, args[2:], options))
        elif func == _T.data.__set__ and len(pair := self._our_tensors(args)) == 2:
            for watcher in mode.watchers:
                watcher.replaced(*pair)
        elif func is _T.__int__ and args[0].is_floating_point() and args[0].numel() == 1:
            for watcher in mode.watchers:
                for tensor in self._our_tensors(args[0]):
                    watcher.truncated(tensor)
        return func(*args, **kwargs)

    def read(self, mode: Mode, tensors: Any, is_exported: bool = False) -> None:
        """Report that the values of some tensors are read outside any op."""
        for watcher in mode.watchers:
            for tensor in self._our_tensors(tensors):
                watcher.read(tensor, is_exported)

    def _from_data(self, mode: Mode, func: Any, args: Any, kwargs: Any) -> Any:
        """Track a tensor built from data. Torch reads lists and rounds numbers before any op."""
        given = args[1:] if func is _T.new_tensor else args
        data = given[0] if given else kwargs.get("data", kwargs.get("obj"))
        result = func(*args, **kwargs)
        if not isinstance(data, int | float | list | tuple | range):
            return result
        if list(tensors_in(data)):
            self.read(mode, data)
        elif result.dtype in TORCH_HALVES:
            for watcher in mode.watchers:
                for tensor in self._our_tensors(result):
                    watcher.copied(data, tensor)
        return result

    def _backward(self, mode: Mode, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        for watcher in mode.watchers:
            watcher.backward_begins(self._our_tensors([kwargs.get(each) for each in _SEEDS]))
        with self:  # A hook or a custom backward may read values too.
            result = private.redispatch_function(func, types, args, kwargs)
        if private.running_node() is not None:  # This pass is nested in another backward pass.
            return result
        pairs = [(leaf, leaf.grad) for leaf in self.leaves.values()]
        if func is torch.autograd.grad and isinstance(result, tuple):
            pairs += zip(args[1], result, strict=False)
        self.leaves.clear()
        for watcher in mode.watchers:
            watcher.backward_ends(self._by_layer(pairs))
        return result

    def _by_layer(self, pairs: list[tuple[Any, Any]]) -> list[list[Tensor]]:
        """Group each bias's gradient with its weight's, since a bias's gradient may be 0."""
        layers: dict[object, list[Tensor]] = {}
        for leaf, gradient in pairs:
            path, _, name = (self._name_of(leaf) or "").rpartition(".")
            layer = (path, name.replace("bias", "weight")) if name else id(leaf)
            layers.setdefault(layer, []).extend(self._our_tensors(gradient))
        return list(layers.values())

    def _our_tensors(self, tensors: Any) -> list[Tensor]:
        with private.without_function_modes():
            followed = [each for each in tensors_in(tensors) if not why_not_followed(each)]
            return [operand_for(each, self._name_of) for each in followed]


def notice_other_threads(mode: Mode) -> Any:
    """Add a global hook that reports 16-bit modules in other threads, and return its handle."""
    ours = threading.current_thread()

    def hook(module: torch.nn.Module, args: Any, result: Any) -> None:
        thread = threading.current_thread()
        if thread is ours or current_mode().watchers:
            return
        if any(each.dtype in TORCH_HALVES for each in tensors_in(result)):
            for watcher in mode.watchers:
                watcher.lost(f"a module ran in 16 bits in the thread {thread.name!r}")

    return torch.nn.modules.module.register_module_forward_hook(hook)
