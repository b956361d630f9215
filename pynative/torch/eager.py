"""Keeps torch's compiler out of a wrapped call, as the bridge cannot see into compiled code."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from pynative.events import Cleanups
from pynative.torch import private
from pynative.torch.patches import Patch

Function = Callable[..., Any]


def run_eagerly(cleanups: Cleanups) -> None:
    """Run compiled functions eagerly until ``cleanups`` are called. This imports no compiler."""
    if private.COMPILER in sys.modules:
        _eager_stance().install(cleanups)
    else:  # Nothing is compiled yet, but the program may be about to import the compiler.
        _MODE_CHECK.install(cleanups)
    _COND.install(cleanups)
    _WHILE_LOOP.install(cleanups)


@functools.cache
def _eager_stance() -> Patch:
    return Patch(*private.compiler_stance("force_eager"))


def _is_in_a_mode(original: Callable[[], bool]) -> bool:
    return original() or private.count_dispatch_modes() > 0


_MODE_CHECK = Patch.around(*private.COMPILERS_MODE_CHECK, _is_in_a_mode)
"""Torch 2.9 looks at a flag that only a mode's own ``with`` sets. Newer ones look at the stack."""


# These ops need the compiler to find the tensors that their functions close over. Without it, those
# tensors would get no gradient.


def _cond(op: Any, pred: Any, true_fn: Function, false_fn: Function, operands: Any) -> Any:
    return (true_fn if pred else false_fn)(*operands)


def _while_loop(
    op: Any, cond_fn: Function, body_fn: Function, carried: Any, constants: Any, **options: Any
) -> Any:
    while cond_fn(*carried, *constants):
        carried = body_fn(*carried, *constants)
    return tuple(carried)


_COND = Patch(private.CondOp, "__call__", _cond)
_WHILE_LOOP = Patch(private.WhileLoopOp, "__call__", _while_loop)
