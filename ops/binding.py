"""Matching a call's arguments to an op's parameters."""

import inspect
from typing import Any

from ops.args import REQUIRED
from ops.errors import DispatchError, DispatchTypeError, suggest
from ops.op_def import AnyOp

_POSITIONAL_ONLY = inspect.Parameter.POSITIONAL_ONLY


def bind(op: AnyOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """One value for each of the op's parameters."""
    given, surplus = list(args[: op.positional]), args[op.positional :]
    for name in kwargs:
        if name not in op.by_name:
            raise _misfit(op, f"there is no argument named {name}.{suggest(name, op.by_name)}")
        if op.by_name[name].kind is _POSITIONAL_ONLY or op.by_name[name].variadic:
            raise _misfit(op, f"{name} must be given by position.")
        if any(arg.name == name for arg in op.args[: len(given)]):
            raise _misfit(op, f"{name} is given twice.")
    for arg in op.args[len(given) :]:
        if arg.variadic:
            given.append(surplus)
            surplus = ()
        else:
            given.append(kwargs.get(arg.name, arg.default))
    if surplus:
        most = op.positional
        raise _misfit(op, f"it takes at most {most} positional arguments, and {len(args)} came.")
    for i, value in enumerate(given):
        if value is REQUIRED:
            raise _misfit(op, f"the argument {op.args[i].name} is missing.")
    return given


def _misfit(op: AnyOp, problem: str) -> DispatchError:
    return DispatchTypeError(f"{problem}\nThe signature is {op.name}{op.signature}.")
