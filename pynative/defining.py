"""From a definition to its function: ``@pn.op``, and ``function`` for the built-ins."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

import numpy as np

from ops import registry
from ops.casting import Array
from ops.errors import DefinitionError, listed
from ops.op_def import AnyOp, OpDef
from ops.registry import Rules
from ops.return_types import QR, SVD, Eig, Slogdet, TopK, UniqueAll, UniqueCounts, UniqueInverse
from pynative.replay import function_by_name
from pynative.tensor import Tensor

P = ParamSpec("P")
V = TypeVar("V", bound=complex | str | None)  # A result that is no tensor.

_functions: dict[tuple[bool, str], Callable[..., Any]] = {}


class _Named(Protocol):
    @property
    def _fields(self) -> tuple[str, ...]: ...


@overload
def function(op_def: OpDef[P, Array]) -> Callable[P, Tensor]: ...
@overload
def function(op_def: OpDef[P, tuple[Array, ...]]) -> Callable[P, tuple[Tensor, ...]]: ...
@overload
def function(op_def: OpDef[P, list[Array]]) -> Callable[P, list[Tensor]]: ...
@overload
def function(op_def: OpDef[P, V]) -> Callable[P, V]: ...
def function(op_def: AnyOp) -> Callable[..., Any]:
    """The function that calls a registered op. There is one for each name."""
    key = (op_def.builtin, op_def.name)
    if key not in _functions:
        made = function_by_name(op_def)
        if op_def.builtin:
            made.__module__ = f"pynative.{op_def.name}".rpartition(".")[0]
        _functions.setdefault(key, made)
    return _functions[key]


@overload
def named_function(op_def: OpDef[P, TopK[Array]]) -> Callable[P, TopK[Tensor]]: ...
@overload
def named_function(op_def: OpDef[P, Eig[Array]]) -> Callable[P, Eig[Tensor]]: ...
@overload
def named_function(op_def: OpDef[P, QR[Array]]) -> Callable[P, QR[Tensor]]: ...
@overload
def named_function(op_def: OpDef[P, SVD[Array]]) -> Callable[P, SVD[Tensor]]: ...
@overload
def named_function(op_def: OpDef[P, UniqueAll[Array]]) -> Callable[P, UniqueAll[Tensor]]: ...
@overload
def named_function(op_def: OpDef[P, UniqueCounts[Array]]) -> Callable[P, UniqueCounts[Tensor]]: ...
@overload
def named_function(
    op_def: OpDef[P, UniqueInverse[Array]],
) -> Callable[P, UniqueInverse[Tensor]]: ...
@overload
def named_function(op_def: OpDef[P, Slogdet[Array]]) -> Callable[P, Slogdet[Tensor]]: ...
def named_function(op_def: AnyOp) -> Callable[..., Any]:
    """``function``, for a built-in with a named result.

    To a type checker that is a tuple too, so these overloads cannot stand among the others.
    """
    return function(op_def)


class _Decorator(Protocol):
    @overload
    def __call__(self, kernel: Callable[P, Array], /) -> Callable[P, Tensor]: ...
    @overload
    def __call__(self, kernel: Callable[P, _Named], /) -> Callable[P, Any]: ...
    @overload
    def __call__(
        self, kernel: Callable[P, tuple[Array, ...]], /
    ) -> Callable[P, tuple[Tensor, ...]]: ...
    @overload
    def __call__(self, kernel: Callable[P, list[Array]], /) -> Callable[P, list[Tensor]]: ...
    @overload
    def __call__(self, kernel: Callable[P, V], /) -> Callable[P, V]: ...


@overload
def op(*, replace: bool = False, **rules: Unpack[Rules]) -> _Decorator: ...
@overload
def op(
    kernel: Callable[P, Array], /, *, replace: bool = False, **rules: Unpack[Rules]
) -> Callable[P, Tensor]: ...
@overload
def op(
    kernel: Callable[P, tuple[Any, ...] | list[Any] | complex | str | None] | OpDef[P, Any],
    /,
    *,
    replace: bool = False,
    **rules: Unpack[Rules],
) -> Callable[P, Any]: ...
def op(kernel: Any = None, /, *, replace: bool = False, **rules: Unpack[Rules]) -> Any:
    """Define an op from a NumPy kernel, or register an ``OpDef``, and return its function.

    The options are the fields of ``OpDef``. ``replace=True`` takes over a name that is in use.
    """
    if kernel is None:
        return functools.partial(op, replace=replace, **rules)
    by_hand = isinstance(kernel, OpDef)
    if by_hand and rules:
        raise DefinitionError(f"{kernel.name}: give {listed(rules, 'and')} to the OpDef itself.")
    module = getattr(kernel.kernel if by_hand else kernel, "__module__", None) or "__main__"
    if isinstance(kernel, np.ufunc):  # Two modules that wrap one ufunc each get their own op.
        module = sys._getframe(1).f_globals.get("__name__", "__main__")
        name = rules.get("name", kernel.__name__)
        if isinstance(name, str) and name.isidentifier():
            rules["name"] = f"{module}.{name}"
    op_def = registry.register(
        kernel if by_hand else registry.read_op(kernel, **rules), replace=replace
    )
    made = function(op_def)
    # With its kernel's module and name, the function pickles as the kernel would have.
    made.__module__ = module
    if not by_hand:
        made.__qualname__ = getattr(kernel, "__qualname__", made.__qualname__)
    return made
