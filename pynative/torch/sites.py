"""Where an op is: its module and its line, and in a backward pass those of its forward call.

All of it is read off the Python stack, so no hook is put on a model or on torch.
"""

import sys
import threading
import weakref
from collections import OrderedDict
from types import FrameType
from typing import Any, NamedTuple

import torch

from pynative.call_site import is_library
from pynative.mode import Mode, Policy
from pynative.run_info import Location, OpGradInfo
from pynative.torch import private

_NODES_KEPT = 2**16
_NODES_BACK = 8  # A write through a view makes further nodes after its op has run.


class Place(NamedTuple):
    """Where one op is."""

    scope: str
    location: Location
    policy: Policy | None
    """The autocast in force. A forward pass that a checkpoint repeats has its first one's."""
    op_grad_info: OpGradInfo | None = None
    optimizer: Any = None
    """The optimizer, if the op is part of its update."""


class _ForwardCalls(threading.local):
    """Forward calls, by the number of the autograd node each made. Numbers are per thread."""

    def __init__(self) -> None:
        self.by_node: OrderedDict[int, tuple[OpGradInfo, Policy | None]] = OrderedDict()


_forward_calls = _ForwardCalls()


def note_forward_call(place: Place, op_name: str, arg: str | None) -> None:
    """Say that the newest autograd node is this call's."""
    calls = _forward_calls.by_node
    info = OpGradInfo(op_name, arg, place.scope, place.location)
    calls[private.next_node_number() - 1] = info, place.policy
    if len(calls) > _NODES_KEPT:
        calls.popitem(last=False)


class Places:
    """Names the modules and the parameters of one wrapped call."""

    def __init__(self) -> None:
        self._unread: list[torch.nn.Module] = []
        self._has_model = False
        self._paths: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._parameters: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._last_forward: tuple[OpGradInfo, Policy | None] | None = None

    def add_model(self, model: torch.nn.Module) -> None:
        """Paths start from this module, unless an earlier one holds it."""
        self._unread.append(model)
        self._has_model = True

    def name_of(self, parameter: torch.Tensor) -> str | None:
        """A parameter's path."""
        self._read_models()
        owner, name = self._parameters.get(id(parameter), (None, None))
        return name if owner is not None and owner() is not None else None

    def here(self, mode: Mode) -> Place:
        """The place of the op that is being dispatched."""
        location, modules, optimizer, is_from_autograd = _walk_stack()
        node = private.running_node()
        forward = self._forward_call(node, location, mode) if node is not None else None
        # Python code that makes a graph inside a backward pass is a checkpoint's forward pass.
        if forward is not None and (is_from_autograd or not torch.is_grad_enabled()):
            return Place(forward[0].scope, forward[0].location, mode.policy, forward[0])
        if optimizer is not None and not torch.is_grad_enabled():
            scope = f"torch.optim.{type(optimizer).__name__}"
            return Place(scope, location, mode.policy, optimizer=optimizer)
        scope = ".".join(filter(None, (mode.scope, self._path_of(modules))))
        if forward is not None:
            first_call, policy = forward
            return Place(scope if modules else first_call.scope, location, policy or mode.policy)
        return Place(scope, location, mode.policy)

    def _forward_call(
        self, node: Any, location: Location, mode: Mode
    ) -> tuple[OpGradInfo, Policy | None]:
        calls, number = _forward_calls.by_node, private.number_of(node)
        if hasattr(node, "variable") and self._last_forward:  # It stores the gradient just made.
            return self._last_forward
        found = next(filter(None, (calls.get(number - i) for i in range(_NODES_BACK))), None)
        self._last_forward = found or (OpGradInfo(node.name(), None, mode.scope, location), None)
        return self._last_forward

    def _path_of(self, modules: list[torch.nn.Module]) -> str:
        """The path of the innermost module that has one. ``modules`` starts from the innermost."""
        self._read_models()
        if modules and modules[-1] not in self._paths:
            outermost = modules[-1]
            self._read(outermost, type(outermost).__name__ if self._has_model else "")
        return next((self._paths[each] for each in modules if each in self._paths), "")

    def _read_models(self) -> None:
        while self._unread:
            self._read(self._unread.pop(0), "")

    def _read(self, model: torch.nn.Module, prefix: str) -> None:
        for path, module in model.named_modules(prefix=prefix):
            if self._has_model and module in self._paths:
                continue
            self._paths[module] = path
            # The weak reference is to the module, as torch cannot swap a tensor that has one.
            for name, parameter in module.named_parameters(prefix=path, recurse=False):
                self._parameters.setdefault(id(parameter), (weakref.ref(module), name))


def _walk_stack() -> tuple[Location, list[torch.nn.Module], Any, bool]:
    """The user's line, the open modules, an optimizer inside them, and whether autograd called.

    The modules end at the innermost backward pass.
    """
    frame: FrameType | None = sys._getframe(1)
    users_frame = optimizer = None
    modules: list[torch.nn.Module] = []
    is_from_autograd = is_past_engine = False
    while frame is not None and not (is_past_engine and users_frame):
        code = frame.f_code
        if code is private.BACKWARD_CALL and not is_past_engine:
            is_past_engine, is_from_autograd = True, not modules and users_frame is None
        elif code is private.MODULE_CALL and not is_past_engine:
            modules.append(frame.f_locals["self"])
        elif code is private.OPTIMIZER_CALL and not modules and not is_past_engine:
            optimizer = optimizer or frame.f_locals.get("self")
        elif users_frame is None and not is_library(frame):
            users_frame = frame
        last, frame = frame, frame.f_back
    where = users_frame or last
    return Location(where.f_code.co_filename, where.f_lineno), modules, optimizer, is_from_autograd
