"""Matching a call's arguments to an op's parameters."""

from typing import Any

from ops.args import REQUIRED
from ops.errors import DispatchError, DispatchTypeError
from ops.hints import keyword_hint, position_hint
from ops.op_def import AnyOp


def bind(op: AnyOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """One value for each of the op's parameters. That of ``*args`` is a tuple."""
    count = len(args)
    if count > op.positional:
        if not op.is_variadic:
            problem = f"it takes at most {op.positional} positional arguments, and {count} came."
            raise _misfit(op, problem + position_hint(op, args))
        args, count = (*args[: op.positional], args[op.positional :]), op.positional + 1
    values = [*args, *op.defaults[count:]]
    for name in kwargs:
        position = op.keyword_positions.get(name, -1)
        if position < count:
            raise _misfit(op, _why_not_a_keyword(op, name))
        values[position] = kwargs[name]
    for position in op.required_positions:
        if values[position] is REQUIRED:
            raise _misfit(op, f"the argument {op.args[position].name} is missing.")
    return values


def _why_not_a_keyword(op: AnyOp, name: str) -> str:
    if name in op.keyword_positions:
        return f"{name} is given twice."
    if name in op.by_name:
        return f"{name} must be given by position."
    return f"there is no argument named {name}.{keyword_hint(op, name)}"


def _misfit(op: AnyOp, problem: str) -> DispatchError:
    return DispatchTypeError(f"{problem}\nThe signature is {op.name}{op.signature}.")
