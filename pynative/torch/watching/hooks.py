"""Installing a watch's hooks on a model and on torch's optimizers, and removing them."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ops.errors import reraise_if_from_signal
from pynative.torch.watching.checks import total
from pynative.torch.watching.modules import (
    Outline,
    callable_children,
    outline_of,
    plain_name,
    unwrapped,
)

_REGISTRATION_HOOKS = (
    nn.modules.module.register_module_module_registration_hook,
    nn.modules.module.register_module_parameter_registration_hook,
    nn.modules.module.register_module_buffer_registration_hook,
)


class Listener(Protocol):
    """What the hooks call."""

    is_active: bool

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None: ...
    def after_call(self, module: nn.Module, args: Any, result: Any) -> None: ...
    def open_pass(self) -> Any: ...
    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any: ...
    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None: ...
    def report_error(self, error: Exception) -> None: ...


class Hook:
    """Calls a listener's method, unless torch is compiling. It raises no error into the run."""

    def __init__(self, method: Any, keeps_alive: bool = False) -> None:
        self._method = weakref.WeakMethod(method)
        self._listener = method.__self__ if keeps_alive else None

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        return _call_eagerly(self._method, args)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the model gets a function that does nothing, and needs no pynative.
        return getattr, (contextlib.nullcontext(), "__exit__")


class OptimizerHook(Hook):
    """It runs in compiled code too, since an optimizer's step breaks the graph in any case."""

    def __call__(self, *args: Any) -> Any:
        return _call_eagerly(self._method, args)


class GradientHook:
    """Sums a weight's gradient as it is stored, before DDP mixes in other ranks' values.

    It runs for every weight, so it calls the listener only if no backward pass is open yet.
    """

    def __init__(self, listener: Listener) -> None:
        self._open_pass = Hook(listener.open_pass)
        self.totals: dict[int, torch.Tensor] | None = None
        """The sums of the open pass, by the ``id`` of the weight."""

    def __call__(self, weight: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        if self.totals is None:
            self._open_pass()
        try:
            if self.totals is not None and (gradient := weight.grad) is not None:
                self.totals[id(weight)] = total(gradient)
        except Exception as error:  # A failure in this gradient then shows in the weight.
            reraise_if_from_signal(error)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_eagerly(reference: Callable[[], Any], args: tuple[Any, ...]) -> Any:
    method = reference()
    if method is None or not method.__self__.is_active or _is_capturing():
        return None
    try:
        return method(*args)
    except Exception as error:
        reraise_if_from_signal(error)
        method.__self__.report_error(error)
        return None


def _is_capturing() -> bool:
    """A trace must not get our ops, and a read would make the capture of a CUDA graph fail."""
    has_cuda = torch.cuda.is_initialized()
    return bool(torch.jit.is_tracing() or (has_cuda and torch.cuda.is_current_stream_capturing()))


class Hooks:
    """The hooks of one watch. The model keeps the watch alive, and the watch holds no model.

    Walking a model takes longer than all the rest of a watched step. So the model is walked again
    only after torch has reported that one of its modules has a new child, weight or buffer.
    """

    def __init__(self, model: nn.Module, listener: Listener) -> None:
        while isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module  # DDP overwrites the buffers before it calls this module.
        self._root, self._listener = weakref.ref(model), weakref.ref(listener)
        self.hooked: weakref.WeakKeyDictionary[nn.Module, Outline] = weakref.WeakKeyDictionary()
        """The modules that have hooks. ``DataParallel``'s replicas are left out."""
        self.weights: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.weight_names: dict[int, str] = {}
        """By the ``id`` of the weight."""
        self._on_modules: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self.on_gradient = GradientHook(listener)
        self._on_weights: dict[str, Any] = {}
        self._waiting: list[weakref.ref[Any]] = []
        """The modules and weights that cannot have hooks at present."""
        self._changes = changes = _Changes()
        self._on_registrations = [register(changes.note) for register in _REGISTRATION_HOOKS]
        self._on_optimizers = [
            register_optimizer_step_pre_hook(OptimizerHook(listener.before_step)),
            register_optimizer_step_post_hook(OptimizerHook(listener.after_step)),
        ]

    @property
    def model(self) -> nn.Module:
        """The model, without its wrappers."""
        return unwrapped(self._root())

    def refresh(self) -> None:
        """Hook what has no hook yet. A run may add modules, and may unfreeze or replace weights."""
        if self._changes.has_any or any(_can_be_hooked(each()) for each in self._waiting):
            self._changes.has_any, self._waiting = False, []
            listener = self._listener()
            assert listener is not None
            self._hook_modules(listener)
            self._hook_weights()

    def _hook_modules(self, listener: Listener) -> None:
        root: Any = self._root()
        model = self.model
        self._changes.module_ids = set(map(id, model.modules()))
        before, after = Hook(listener.before_call, keeps_alive=True), Hook(listener.after_call)
        for path, module in [("", root), *(callable_children(model) if root is model else ())]:
            if not _can_be_hooked(module):
                self._waiting.append(weakref.ref(module))
                continue
            self.hooked[module] = outline_of(plain_name(path), module if path else model)
            if module not in self._on_modules:
                self._on_modules[module] = [
                    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
                    module.register_forward_hook(after, always_call=True),
                ]

    def _hook_weights(self) -> None:
        hook, self.weight_names = self.on_gradient, {}
        for name, weight in self.model.named_parameters():
            name = self.weight_names[id(weight)] = plain_name(name)
            if self.weights.get(name) is not weight and name in self._on_weights:
                self._on_weights.pop(name).remove()
            self.weights[name] = weight
            if not _can_be_hooked(weight):
                self._waiting.append(weakref.ref(weight))
            elif name not in self._on_weights:
                self._on_weights[name] = weight.register_post_accumulate_grad_hook(hook)

    def remove_from_module(self, module: nn.Module) -> None:
        """Remove a module's hooks, until it can have them again."""
        del self.hooked[module]
        self._waiting.append(weakref.ref(module))
        for handle in self._on_modules.pop(module):
            handle.remove()

    def remove_from_model(self) -> None:
        """Remove all hooks but the optimizers'."""
        for module in list(self.hooked):
            self.remove_from_module(module)
        for handle in (*self._on_weights.values(), *self._on_registrations):
            handle.remove()

    def remove_from_optimizers(self) -> None:
        """Remove the global hooks. Inside one of them, this would break torch's loop over them."""
        for handle in self._on_optimizers:
            handle.remove()


class _Changes:
    """Notes whether the structure of a model has changed."""

    def __init__(self) -> None:
        self.has_any = True
        self.module_ids: set[int] = set()

    def note(self, module: nn.Module, name: str, value: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) in self.module_ids:
            is_same_buffer = type(value) is type(getattr(module, name, None)) is torch.Tensor
            self.has_any |= not is_same_buffer


def _can_be_hooked(part: Any) -> bool:
    if isinstance(part, nn.Module):
        return not would_run_fused(part)
    return part is not None and part.requires_grad and not nn.parameter.is_lazy(part)


def would_run_fused(module: nn.Module) -> bool:
    """Whether a hook could change a module's bits, by turning off its fused path."""
    return isinstance(module, nn.TransformerEncoderLayer) and not module.training
