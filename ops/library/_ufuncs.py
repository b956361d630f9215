"""Defining an op whose kernel is one NumPy function. With no wrapper, a call costs less."""

from collections.abc import Callable
from typing import Any, Unpack

from ops.args import Arg, In, read_args
from ops.casting import Array
from ops.library._rules import PREDICATE, Unpromoted
from ops.op_def import OpDef
from ops.registry import Rules, register
from ops.tags import builtin_tags


def _unary_signature(x: In, /) -> None: ...
def _binary_signature(x1: In, x2: In, /) -> None: ...
def _logical_signature(x1: Unpromoted, x2: Unpromoted, /) -> None: ...


_UNARY_ARGS, _BINARY_ARGS = read_args(_unary_signature), read_args(_binary_signature)


def unary(
    name: str, ufunc: Callable[..., Any], doc: str, shared: Rules, /, **own: Unpack[Rules]
) -> OpDef[[Any], Array]:
    """Register the built-in ``name(x, /)``."""
    return _define(name, _UNARY_ARGS, ufunc, doc, {**shared, **own}, False)


def binary(
    name: str,
    ufunc: Callable[..., Any],
    doc: str,
    shared: Rules,
    /,
    same_when_widened: bool = False,
    **own: Unpack[Rules],
) -> OpDef[[Any, Any], Array]:
    """Register the built-in ``name(x1, x2, /)``."""
    return _define(name, _BINARY_ARGS, ufunc, doc, {**shared, **own}, same_when_widened)


def logical(name: str, ufunc: Callable[..., Any], doc: str, alias: str) -> OpDef[[Any, Any], Array]:
    """Register the predicate ``name(x1, x2, /)``, whose inputs keep their own dtypes."""
    rules = {**PREDICATE, "aliases": [alias]}
    return _define(name, read_args(_logical_signature), ufunc, doc, rules, False)


def _define(
    name: str, args: tuple[Arg, ...], ufunc: Callable[..., Any], doc: str, rules: Any, same: bool
) -> Any:
    tags = builtin_tags(name, rules, same_when_widened=same)
    return register(OpDef.with_tags(name, args, ufunc, tags=tags, returns=Array, doc=doc, **rules))
