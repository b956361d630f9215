"""Keeps torch's compiler out of a wrapped call, as the bridge cannot see into compiled code."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from ops.errors import DispatchValueError
from pynative.events import Cleanups
from pynative.torch import private
from pynative.torch.patches import Patch
from pynative.torch.storages import tensors_in

Function = Callable[..., Any]


class _ThisThread(threading.local):
    cleanups: Cleanups | None = None
    """Those of ``run_eagerly``, while it applies."""


_this_thread = _ThisThread()


def run_eagerly(cleanups: Cleanups) -> None:
    """Run this thread's compiled functions eagerly, until ``cleanups`` are called."""
    cleanups.append(functools.partial(setattr, _this_thread, "cleanups", None))
    _this_thread.cleanups = cleanups
    # Importing the compiler takes seconds, so that is left to the program.
    for each in [_eager_stance()] if private.COMPILER in sys.modules else _UNTIL_THE_IMPORT:
        each.install(cleanups)
    _HIGHER_ORDER_OPS.install(cleanups)


def _is_eager() -> bool:
    return _this_thread.cleanups is not None


class _EagerStance:
    """Stands in for what ``torch.compiler.set_stance`` sets, which is for all threads."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return "force_eager" if name == "stance" and _is_eager() else getattr(self._original, name)


@functools.cache
def _eager_stance() -> Patch:
    return Patch.wrapping(*private.compiler_stance(), _EagerStance)


def _compile(original: Function, *args: Any, **kwargs: Any) -> Any:
    if _this_thread.cleanups is not None:
        _eager_stance().install(_this_thread.cleanups)
    return original(*args, **kwargs)


_UNTIL_THE_IMPORT = [
    Patch.around(torch, "compile", _compile),
    # For a `compile` that was imported by name. Only torch 2.9 overlooks the bridge without this.
    Patch.around(*private.COMPILERS_MODE_CHECK, lambda original: original() or _is_eager()),
]


def _call_higher_order_op(original: Function, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Such an op needs the compiler to find the tensors that its functions close over.

    Without it they would get no gradient. So the op is run as plain Python, or refuses them.
    """
    if not _is_eager():
        return original(op, *args, **kwargs)
    if op.name() == "cond":
        pred, true_fn, false_fn, operands = args
        return (true_fn if pred else false_fn)(*operands)
    if op.name() == "while_loop":
        return _while_loop(*args)
    # If an operand needs a gradient, torch itself refuses.
    if torch.is_grad_enabled() and not any(each.requires_grad for each in tensors_in(args)):
        args = tuple(functools.partial(_guarded, x) if _is_function(x) else x for x in args)
    return original(op, *args, **kwargs)


def _while_loop(cond_fn: Function, body_fn: Function, carried: Any, constants: Any) -> Any:
    """Both functions take the leaves of what is carried, and the body returns them nested."""
    nesting = None
    while cond_fn(*carried, *constants):
        carried, nesting = private.pytree.tree_flatten(body_fn(*carried, *constants))
    if nesting is None:  # Torch also runs the body, to learn this.
        nesting = private.pytree.tree_structure(body_fn(*carried, *constants))
    return private.pytree.tree_unflatten(carried, nesting)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, private.OpOverload | torch.fx.GraphModule)


class _RefusesGradients(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each.requires_grad for each in tensors_in(args)):
            raise DispatchValueError(
                "In a wrapped call, a tensor that the function of flex_attention, scan or map "
                "closes over cannot get a gradient. Detach that tensor, or use torch.no_grad()."
            )
        return func(*args, **(kwargs or {}))


def _guarded(function: Function, *args: Any, **kwargs: Any) -> Any:
    mode = _RefusesGradients()  # Torch 2.9 crashes when it pops a mode that nothing else holds.
    try:
        private.push_dispatch_mode(mode)
        return function(*args, **kwargs)
    finally:
        private.pop_dispatch_mode(None)


_HIGHER_ORDER_OPS = Patch.around(private.HigherOrderOp, "__call__", _call_higher_order_op)
