"""Defining an op whose kernel is one NumPy function. With no wrapper, a call costs less."""

from collections.abc import Callable
from typing import Any, Unpack

from ops.args import Arg, In, read_args
from ops.casting import Array
from ops.dtype import float32, float64
from ops.library._rules import PREDICATE, Unpromoted
from ops.op_def import OpDef
from ops.registry import Rules, register
from ops.spec import TensorSpec
from ops.tags import builtin_tags


def _unary_signature(x: In, /) -> None: ...
def _binary_signature(x1: In, x2: In, /) -> None: ...
def _logical_signature(x1: Unpromoted, x2: Unpromoted, /) -> None: ...


_UNARY_ARGS, _BINARY_ARGS = read_args(_unary_signature), read_args(_binary_signature)


def float_variant(kernel: Callable[..., Any]) -> Callable[[TensorSpec], Any]:
    """A variant that runs this kernel on float32 and float64, where the op's own would call it."""
    return lambda x: kernel if x.dtype in (float32, float64) else None


def unary(
    name: str,
    ufunc: Callable[..., Any],
    doc: str,
    shared: Rules,
    /,
    variant: Callable[..., Any] | None = None,
    **own: Unpack[Rules],
) -> OpDef[[Any], Array]:
    """Register the built-in ``name(x, /)``."""
    return _define(name, _UNARY_ARGS, ufunc, doc, {**shared, **own}, variant=variant)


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
    return _define(
        name, _BINARY_ARGS, ufunc, doc, {**shared, **own}, same_when_widened=same_when_widened
    )


def logical(name: str, ufunc: Callable[..., Any], doc: str, alias: str) -> OpDef[[Any, Any], Array]:
    """Register the predicate ``name(x1, x2, /)``, whose inputs keep their own dtypes."""
    rules = {**PREDICATE, "aliases": [alias]}
    return _define(name, read_args(_logical_signature), ufunc, doc, rules)


def _define(
    name: str, args: tuple[Arg, ...], ufunc: Callable[..., Any], doc: str, rules: Any, **tagged: Any
) -> Any:
    tags = builtin_tags(name, rules, **tagged)
    return register(OpDef.with_tags(name, args, ufunc, tags=tags, returns=Array, doc=doc, **rules))
