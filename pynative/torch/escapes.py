"""The uses of tensors that reach no ATen op: reads from Python, and backward passes."""

import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from pynative.context import current_context, emit, intercept, untraced
from pynative.events import (
    BackwardBegins,
    BackwardEnds,
    CallFailed,
    Cleanups,
    DataReplaced,
    GradientsStored,
)
from pynative.tensor import COPY, READ, ReadKind, Tensor
from pynative.torch import effects, private
from pynative.torch.calls import NameOf, operand_for
from pynative.torch.patches import Patch
from pynative.torch.processes import notice_other_processes
from pynative.torch.storages import TORCH_HALVES, local_part, tensors_in, why_untracked
from pynative.torch.threads import notice_other_threads

_T = torch.Tensor
_READS = {_T.tolist, _T.__repr__, _T.__reduce_ex__}
_EXPORTS = {_T.numpy, _T.__array__, _T.__dlpack__, _T.apply_, _T.map_}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, _T.new_tensor}
BACKWARD_PASSES = {_T.backward, torch.autograd.backward, torch.autograd.grad}
_CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu"}
_SEEDS = ("gradient", "grad_tensors", "grad_outputs")


def wants_reads() -> bool:
    """Whether an interceptor, such as an audit, wants to see reads of torch's tensors."""
    chain = current_context().stack.chain_for(READ)
    return chain is not None and any(each.sees_external_ops for each in chain.interceptors)


def _is_pickling() -> bool:
    """Whether torch is pickling a plain tensor, as for ``torch.save``, which skips every mode."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code is _T.__reduce_ex__.__code__ for frame, _ in frames)


def _offer_backward_to_modes(
    backward: Any, tensors: Any, grad_tensors: Any = None, *rest: Any, **options: Any
) -> Any:
    options |= zip(("retain_graph", "create_graph", "grad_variables", "inputs"), rest, strict=False)
    outputs = tuple(tensors_in(tensors))
    if not has_torch_function(outputs):
        return backward(tensors, grad_tensors, **options)
    return handle_torch_function(backward, outputs, tensors, grad_tensors=grad_tensors, **options)


_OFFERING_BACKWARD = Patch.around(torch.autograd, "backward", _offer_backward_to_modes)


class EscapeReporter(TorchFunctionMode):
    """Shows such uses to interceptors. It also keeps transformer layers off their fused path."""

    def __init__(self, name_of: NameOf) -> None:
        super().__init__()
        self._name_of = name_of
        self._is_started = False
        self.leaves: dict[int, torch.Tensor] = {}
        """The tensors whose ``grad`` the running backward pass has stored."""
        self._hooks: dict[int, Any] = {}
        self.casts_are_for: str | None = None
        """The torch function that is running, unless it is a cast that the user asked for."""

    def start(self, cleanups: Cleanups, is_bridged: Callable[[], bool]) -> None:
        """Report until ``cleanups`` are called, unless an outer wrapped call has started to."""
        if not self._is_started:
            cleanups.append(self._stop)
            self._is_started = True
            self.__enter__()
            if not private.BACKWARD_CALLS_MODES:
                _OFFERING_BACKWARD.install(cleanups)
            notice_other_threads(cleanups, is_bridged)
            notice_other_processes(cleanups)

    def _stop(self) -> None:
        private.remove_function_mode(self)
        self._remove_hooks()
        self._is_started = False

    @private.never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not wants_reads():
            return func(*args, **kwargs)
        if func in BACKWARD_PASSES:
            return self._backward(func, args, kwargs)
        if func in _FROM_DATA:
            return self._from_data(func, args, kwargs)
        if func is _T.__deepcopy__:  # Torch copies the memory as bytes, which are not numbers.
            self.read(args[0])
            return untraced(func, *args)
        if func in _READS or func in _EXPORTS:
            self.read(args[0], ReadKind.EXPORT if func in _EXPORTS else ReadKind.PYTHON)
        elif func is _T.untyped_storage and _is_pickling():
            self.read(args[0])
        elif func is _T.data_ptr:
            self.read(args[0], ReadKind.ADDRESS)
        elif (
            func is _T.__setitem__
            and args[0].dtype in TORCH_HALVES
            and type(args[2]) in (int, float)
        ):
            options = {"dtype": args[0].dtype, "device": "cpu"}  # Torch makes this tensor too.
            args = (*args[:2], self._from_data(torch.tensor, args[2:], options))
        elif func == _T.data.__set__ and len(pair := self._as_pynative(args)) == 2:
            emit(DataReplaced(*pair))
        elif func is _T.__int__ and args[0].is_floating_point() and args[0].numel() == 1:
            self.read(args[0], ReadKind.INTEGER)
        try:
            name = getattr(func, "__name__", "")
            self.casts_are_for = None if name in _CASTS else f"aten.{name.strip('_')}"
            return func(*args, **kwargs)
        except RuntimeError as error:
            emit(CallFailed(error, self._as_pynative([args, list(kwargs.values())])))
            raise
        finally:
            self.casts_are_for = None

    def read(self, tensors: Any, kind: ReadKind = ReadKind.PYTHON) -> None:
        """Report that the values of some tensors are read outside any op."""
        for tensor in self._as_pynative(tensors) if wants_reads() else ():
            tensor._buffer(kind)

    def _from_data(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Track a tensor built from data. Torch reads lists and rounds numbers before any op."""
        given = args[1:] if func is _T.new_tensor else args
        data = given[0] if given else kwargs.get("data", kwargs.get("obj"))
        result = func(*args, **kwargs)
        if not isinstance(data, int | float | list | tuple | range):
            return result
        if list(tensors_in(data)):
            self.read(data)
        elif result.dtype in TORCH_HALVES and (made := self._as_pynative(result)):
            intercept(COPY, (data, None), lambda: made[0])
        return result

    def note_leaf(self, leaf: torch.Tensor) -> None:
        """Note that a backward pass is storing a leaf's gradient.

        DDP and FSDP replace that gradient during the pass, so it is also shown once it is stored.
        """
        self.leaves[id(leaf)] = leaf
        if id(leaf) not in self._hooks and effects.is_distributed() and wants_reads():
            self._hooks[id(leaf)] = leaf.register_post_accumulate_grad_hook(self._show_gradient)

    def _show_gradient(self, leaf: torch.Tensor) -> None:
        with private.without_function_modes():
            emit(GradientsStored(self._by_layer([(leaf, leaf.grad)])))

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        emit(BackwardBegins(self._as_pynative([kwargs.get(each) for each in _SEEDS])))
        with self:  # A hook or a custom backward may read values too.
            result = private.call_past_modes(func, args, kwargs)
        if private.running_node() is not None:  # This pass is nested in another backward pass.
            return result
        pairs = [(leaf, leaf.grad) for leaf in self.leaves.values()]
        if func is torch.autograd.grad and isinstance(result, tuple):
            pairs += zip(args[1], result, strict=False)
        self.leaves.clear()
        self._remove_hooks()
        emit(BackwardEnds(self._by_layer(pairs)))
        return result

    def _by_layer(self, pairs: list[tuple[Any, Any]]) -> dict[object, list[Tensor]]:
        """Group each bias's gradient with its weight's, since a bias's gradient may be 0."""
        layers: dict[object, list[Tensor]] = {}
        for leaf, gradient in pairs:
            path, dot, name = (self._name_of(leaf) or "").rpartition(".")
            layer = path + dot + name.replace("bias", "weight") if name else id(leaf)
            layers.setdefault(layer, []).extend(self._as_pynative(gradient))
        return layers

    def _as_pynative(self, tensors: Any) -> list[Tensor]:
        with private.without_function_modes():
            tracked = [each for each in tensors_in(tensors) if not why_untracked(local_part(each))]
            return [operand_for(each, self._name_of) for each in tracked]
