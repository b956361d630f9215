"""What an audit must know that reaches no ATen op: reads from Python, and backward passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pynative.mode import Mode, current_mode
from pynative.tensor import Tensor
from pynative.torch import private
from pynative.torch.calls import NameOf, operand_for
from pynative.torch.storages import tensors_in, why_not_followed

_T = torch.Tensor
_READS = {_T.tolist, _T.__repr__, _T.__reduce_ex__, _T.__deepcopy__}
_LOANS = {_T.numpy, _T.__array__, _T.__dlpack__, _T.data_ptr, _T.apply_, _T.map_}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, _T.new_tensor}
_BACKWARD_PASSES = {_T.backward, torch.autograd.backward, torch.autograd.grad}
_SEEDS = ("gradient", "grad_tensors", "grad_outputs")


class Watching(TorchFunctionMode):
    """Tells the watchers. It also keeps torch's transformer layers off their fused path."""

    def __init__(self, name_of: NameOf) -> None:
        super().__init__()
        self._name_of = name_of
        self.leaves: dict[int, torch.Tensor] = {}
        """Those whose ``grad`` the running backward pass has stored."""

    @private.never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, mode = kwargs or {}, current_mode()
        if not mode.watchers:
            return func(*args, **kwargs)
        if func in _BACKWARD_PASSES:
            return self._backward(mode, func, types, args, kwargs)
        if func in _READS or func in _LOANS:
            self.read(mode, args[0], is_lent=func in _LOANS)
        elif func in _FROM_DATA:
            self.read(mode, [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)])
        elif func is _T.__int__ and args[0].is_floating_point() and args[0].numel() == 1:
            for watcher in mode.watchers:
                for tensor in self._ours(args[0]):
                    watcher.truncated(tensor)
        return func(*args, **kwargs)

    def read(self, mode: Mode, tensors: Any, is_lent: bool = False) -> None:
        """Say that the values of some tensors leave our sight."""
        for watcher in mode.watchers:
            for tensor in self._ours(tensors):
                watcher.read(tensor, is_lent)

    def _backward(self, mode: Mode, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        for watcher in mode.watchers:
            watcher.backward_begins(self._ours([kwargs.get(each) for each in _SEEDS]))
        with self:  # A hook or a custom backward may read values too.
            result = private.redispatch_function(func, types, args, kwargs)
        if private.running_node() is None:
            for watcher in mode.watchers:
                watcher.backward_ends(self._gradients_by_layer())
            self.leaves.clear()
        return result

    def _gradients_by_layer(self) -> list[list[Tensor]]:
        """A bias goes with its weight, since the true gradient of some biases is 0."""
        layers: dict[object, list[Tensor]] = {}
        for key, leaf in self.leaves.items():
            path, _, name = (self._name_of(leaf) or "").rpartition(".")
            layer = (path, name.replace("bias", "weight")) if name else key
            layers.setdefault(layer, []).extend(self._ours(leaf.grad))
        return list(layers.values())

    def _ours(self, tensors: Any) -> list[Tensor]:
        with private.without_function_modes():
            followed = [each for each in tensors_in(tensors) if not why_not_followed(each)]
            return [operand_for(each, self._name_of) for each in followed]
