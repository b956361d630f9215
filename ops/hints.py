"""Builds the hint that ends the error for an unknown name, keyword or extra argument."""

import functools
from collections.abc import Sequence

from ops.errors import DispatchError, listed, shown, suggest
from ops.migration_hints import BY_NAME, CAVEATS, KEYWORDS
from ops.op_def import AnyOp
from ops.registry import find_op


@functools.lru_cache(maxsize=1024)  # Libraries probe a namespace for the same names on each call.
def name_hint(name: str) -> str:
    """The hint for another framework's name, an op's name or an alias. Otherwise it is empty."""
    if name in BY_NAME:
        return str(BY_NAME[name])
    try:
        op = find_op(name)
    except DispatchError:
        return ""
    return f"Write pn.{op.name}, whose signature is {op.signature}." if op and op.builtin else ""


def keyword_hint(op: AnyOp, name: str) -> str:
    """For a keyword that an op does not take. It starts with a space, or is empty."""
    for hint in KEYWORDS:
        ours = hint.ours.partition("=")[0]
        if hint.name == name and (not ours or ours in op.keyword_positions):
            return f" {hint}{_caveat(op) if ours == 'axis' else ''}"
    return suggest(name, op.by_name)


def position_hint(op: AnyOp, args: Sequence[object]) -> str:
    """For too many positional arguments. It starts with a space, or is empty."""
    last = op.args[op.positional - 1] if op.positional else None
    from_last, extra = args[op.positional - 1 :], args[op.positional]
    if last and last.name in ("shape", "axes") and all(type(each) is int for each in from_last):
        return f" Give {last.name} as one tuple: {shown(tuple(from_last))}."
    if last and last.many and not isinstance(from_last[0], list | tuple):
        return f" Give {last.name} as one list."
    takes_another_first = "n" in op.keyword_only or "ord" in op.keyword_only  # In NumPy and torch.
    if "axis" in op.keyword_only and type(extra) in (int, tuple, list) and not takes_another_first:
        return f" Give the axis by name: axis={shown(extra)}.{_caveat(op)}"
    by_name = f" Give {listed(op.keyword_only, 'and')} by name." if op.keyword_only else ""
    return by_name + _caveat(op)


def _caveat(op: AnyOp) -> str:
    return f" {CAVEATS[op.name]}" if op.builtin and op.name in CAVEATS else ""


def no_attribute(owner: str, name: str, hint: str) -> AttributeError:
    """Python's own error, with a hint in place of the guess that Python would add."""
    message = f"{owner} has no attribute {name!r}"
    return AttributeError(f"{message}. {hint}", name=None) if hint else AttributeError(message)
