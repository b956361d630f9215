"""Repeats a sample's call with other values."""

from collections.abc import Callable
from typing import Any

from pynative.run_info import FrontendOpRunInfo, Operand, map_operands


def arguments(
    call: FrontendOpRunInfo, value_for: Callable[[Operand], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the call's arguments as given, with ``value_for(operand)`` for each operand."""
    given = call.op_def.signature.bind(*call.args, **call.kwargs)
    for arg, value in zip(call.op_def.inputs, map_operands(call.bound, value_for), strict=True):
        if arg.name in given.arguments:
            given.arguments[arg.name] = value
    return given.args, given.kwargs


def members(result: Any) -> list[Any]:
    """Return a call's result as a list of zero or more values."""
    if isinstance(result, list | tuple):
        return list(result)
    return [] if result is None else [result]
