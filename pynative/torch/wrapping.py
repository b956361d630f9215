"""``wrap``, and the scope that puts a thread's torch ops under the bridge."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

import attrs
import torch
from torch.utils.checkpoint import CheckpointFunction

from ops.errors import DispatchTypeError, shown
from ops.op_def import AnyOp
from pynative.context import Frame, Interceptor, current_context, current_settings
from pynative.events import AutocastBegins, Cleanups, Event
from pynative.scopes.base import Scope
from pynative.settings import AutocastPolicy
from pynative.torch import amp, private, rollback
from pynative.torch.bridge import Bridge, current_bridge
from pynative.torch.escapes import wants_reads
from pynative.torch.kept_modules import ScriptPatterns
from pynative.torch.patches import Patch


def wrap(model: torch.nn.Module | None, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Return a function that calls ``fn`` (or else ``model``) with torch's ops in the pipeline.

    The function takes and returns what the original does. Inside it, ``autocast``, ``record``,
    ``observe``, ``break_on`` and ``audit`` apply to torch's ops. An op's scope is its module's path
    in ``model`` or, with no model, in the outermost module that was called.
    """
    if not isinstance(model, torch.nn.Module | None):
        raise DispatchTypeError(
            f"wrap: model must be a torch.nn.Module or None, not {shown(model)}. "
            "To wrap a function, call wrap(model, fn)."
        )
    call = model if fn is None else fn
    if not callable(call) or inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call):
        raise DispatchTypeError(f"wrap: fn must be a plain function, not {shown(call)}.")

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with bridged(model):
            result = call(*args, **kwargs)
        is_passed_on = any(result is each for each in (*args, *kwargs.values()))
        if inspect.isgenerator(result) and not is_passed_on:
            return _bridged_generator(model, result)
        return result

    original = call.forward if isinstance(call, torch.nn.Module) else call
    functools.update_wrapper(wrapped, original, updated=())
    return wrapped


def _bridged_generator(model: Any, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Bridge each step of a generator, but not the caller's code between the steps."""
    resume: Callable[[Any], Any] = steps.send
    argument: Any = None
    while True:
        try:
            with bridged(model):
                item = resume(argument)
        except StopIteration as stop:
            return stop.value
        try:
            resume, argument = steps.send, (yield item)
        except BaseException as thrown:
            resume, argument = steps.throw, thrown


class bridged(Scope[None]):
    """Intercept this thread's torch ops. Nested wrapped calls share one bridge."""

    _is_a_call = True

    def __init__(self, model: torch.nn.Module | None, script: ScriptPatterns | None = None) -> None:
        self._model, self.script = model, script
        """``script`` is set if the block runs a whole script."""

    def _open(self, frame: Frame) -> None:
        bridge = current_bridge() or Bridge(frame.cleanups, self.script)
        if self._is_a_call:
            bridge.begin_call(frame.cleanups)
        if self._model is not None:
            bridge.sites.add_model(self._model)
        rollback.announce_call(self._model)
        if wants_reads():
            bridge.escapes.start(frame.cleanups, lambda: current_bridge() is not None)
            bridge.watch_amp()
        if not is_in_wrapped_call():
            frame.interceptor = _AutocastListener(bridge)
            if (policy := current_settings().autocast) is not None:
                _enter_autocast(bridge, policy, frame.cleanups)


class _AutocastListener(Interceptor):
    """Applies to torch each ``autocast`` that opens inside a wrapped call."""

    sees_external_ops = False

    def __init__(self, bridge: "Bridge") -> None:
        self.bridge = bridge

    def intercepts(self, op: AnyOp) -> bool:
        return False

    def event(self, event: Event) -> None:
        # Another thread may have inherited the scopes, but it has not inherited the bridge.
        if isinstance(event, AutocastBegins) and current_bridge() is self.bridge:
            _enter_autocast(self.bridge, event.policy, event.cleanups)


def is_in_wrapped_call() -> bool:
    """Whether the current scopes are inside a wrapped call of this thread."""
    return any(
        isinstance(each, _AutocastListener) and each.bridge is current_bridge()
        for each in current_context().stack.interceptors
    )


def _enter_autocast(bridge: Bridge, policy: AutocastPolicy | None, cleanups: Cleanups) -> None:
    bridge.enter_autocast(policy, cleanups)
    for each in _CHECKPOINTS:
        each.install(cleanups)


class _resumed(Scope[None]):
    """The bridge, the scope and the autocast of a checkpoint's first run, for its second."""

    def __init__(self, bridge: Bridge, policy: AutocastPolicy) -> None:
        self.sites, self._policy, self._scope = bridge.sites, policy, current_settings().scope
        self._flags = [amp.flags_of(each) for each in amp.DEVICES]

    def _open(self, frame: Frame) -> None:
        bridge = current_bridge() or Bridge(frame.cleanups)
        _enter_autocast(bridge, self._policy, frame.cleanups)
        bridge.use_sites(self.sites, frame.cleanups)
        for each in self._flags:  # The model may have changed them.
            amp.set_flags(*each)
        frame.update = lambda old: attrs.evolve(old, autocast=self._policy, scope=self._scope)
        if not is_in_wrapped_call():
            frame.interceptor = _AutocastListener(bridge)


def _repeatable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a checkpoint repeat a function alike, even after the wrapped call has returned."""
    bridge, policy = current_bridge(), current_settings().autocast
    if bridge is None or policy is None:
        return function
    first_run = _resumed(bridge, policy)

    def repeat(*args: Any, **kwargs: Any) -> Any:
        if (now := current_bridge()) is not None and now.sites is first_run.sites:
            return function(*args, **kwargs)
        with first_run:
            return function(*args, **kwargs)

    return repeat


def _checkpoint(original: Any, owner: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(owner, _repeatable(function), *args, **kwargs)


_CHECKPOINTS = [
    Patch.around(private.CheckpointFrame, "__init__", _checkpoint),
    Patch.around(CheckpointFunction, "forward", _checkpoint),  # With use_reentrant=True.
]
