"""The registry: every op by name, and the decorator that defines one."""

import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack

import attrs
import numpy as np

from ops import ufuncs
from ops.args import AutocastRule, read_returns
from ops.dtype import Number
from ops.errors import (
    DefinitionError,
    DispatchError,
    DispatchTypeError,
    DispatchValueError,
    listed,
    shown,
    suggest,
)
from ops.grad_rule import Grad
from ops.migration_hints import BY_NAME
from ops.op_def import AnyOp, OpDef, Promote, Widen
from ops.out_type import OutType
from ops.plugins import BrokenPlugin, load_plugins
from ops.tags import builtin_tags
from ops.work import MultiplyAdds

P = ParamSpec("P")
R = TypeVar("R")


class UnknownOpError(DispatchValueError, LookupError):
    """No op has this name."""


class Rules(TypedDict, total=False):
    """The options of ``@op``. Each is the ``OpDef`` field of its name."""

    name: str
    aliases: Sequence[str]
    infer: Callable[..., Any] | None
    promote: Promote
    dtypes: Any
    autocast: AutocastRule
    widen: Widen
    view: bool
    elementwise: bool
    whole_axes: Callable[..., Any]
    narrows: bool
    random: bool
    grad: Grad
    default_dtype: Callable[..., Number]


# Built-ins have a table of their own, so that a future one cannot collide with a user's op.
_builtins: dict[str, AnyOp] = {}
_users: dict[str, AnyOp] = {}
_found: dict[str, AnyOp] = {}  # By every name that has been asked for, until the next change.
_lock = threading.RLock()

on_replace: list[Callable[[AnyOp], None]] = []
"""Called with each definition that takes the place of an older one."""


def read_op(kernel: Callable[P, R], **rules: Unpack[Rules]) -> OpDef[P, R]:
    """The OpDef for a user's function, not yet registered."""
    if not callable(kernel):
        raise DefinitionError(f"op takes a function, not {shown(kernel)}. Name it with name=.")
    name = rules.pop("name", getattr(kernel, "__name__", type(kernel).__name__))
    try:
        for unknown in rules.keys() - Rules.__annotations__.keys():
            hint = suggest(unknown, Rules.__annotations__)
            raise DefinitionError(f"op has no option {unknown}.{hint}")
        if isinstance(kernel, np.ufunc):
            rules, returns = ufuncs.with_defaults(kernel, rules), ufuncs.returns_of(kernel)
        else:
            returns = read_returns(kernel)
    except DispatchError as error:
        raise DefinitionError(f"{name}: {error}") from None
    options: dict[str, Any] = {"doc": inspect.cleandoc(kernel.__doc__ or ""), **rules}
    return OpDef(name, None, kernel, returns=returns, **options)


def builtin(
    shared: Rules | None = None,
    /,
    *,
    doc: str | None = None,
    variant: Callable[..., Any] | None = None,
    product: bool = False,
    multiply_adds: MultiplyAdds | None = None,
    same_when_widened: bool = False,
    **own: Unpack[Rules],
) -> Callable[[Callable[P, R]], OpDef[P, R]]:
    """The library's ``@op``. It registers the op under its bare name, and returns the OpDef."""

    def define(kernel: Callable[P, R]) -> OpDef[P, R]:
        text = doc or (kernel.__doc__ or "").replace("\n    ", "\n").strip()
        options: Any = {"name": kernel.__name__, "doc": text, **(shared or {}), **own}
        options["returns"] = kernel.__annotations__["return"]
        tags = builtin_tags(
            options["name"],
            options,
            variant=variant,
            product=product,
            multiply_adds=multiply_adds,
            same_when_widened=same_when_widened,
        )
        return register(OpDef.with_tags(args=None, kernel=kernel, tags=tags, **options))

    return define


def register(op_def: OpDef[P, R], *, replace: bool = False) -> OpDef[P, R]:
    """Add a definition, and return it as registered: a user's op is named ``module.name``."""
    if not isinstance(op_def, OpDef):
        raise DefinitionError(f"register takes an OpDef, not {shown(op_def)}.")
    if not op_def.builtin and "." not in op_def.name:
        module = getattr(op_def.kernel, "__module__", None) or "__main__"
        op_def = attrs.evolve(op_def, name=f"{module}.{op_def.name}")
    table = _builtins if op_def.builtin else _users
    with _lock:
        old = table.get(op_def.name)
        if old and old is not op_def and not (replace or _is_redefinition(old, op_def)):
            raise DefinitionError(
                f"{op_def.name}: the name is taken by the op defined at {_origin(old)}.\n"
                "Give this one another name=, or pass replace=True."
            )
        if not op_def.builtin:
            _check_aliases(op_def)
        table[op_def.name] = op_def
        _found.clear()
        if old:
            for listener in on_replace:
                listener(op_def)
    return op_def


def _is_redefinition(old: AnyOp, new: AnyOp) -> bool:
    """Whether one module-level function was defined again, as by a notebook cell or a reload."""
    if isinstance(new.kernel, np.ufunc):
        return old.kernel is new.kernel
    first, second = (
        (getattr(each.kernel, "__module__", None), getattr(each.kernel, "__qualname__", "<>"))
        for each in (old, new)
    )
    return first == second and "<" not in first[1]


def _check_aliases(op_def: AnyOp) -> None:
    for other in _users.values() if op_def.aliases else ():
        for alias in set(op_def.aliases) & {other.name, *other.aliases}:
            if other.name != op_def.name:
                raise DefinitionError(
                    f"{op_def.name}: the alias {alias!r} is taken by {other.name}, "
                    f"defined at {_origin(other)}."
                )


def _origin(op_def: AnyOp) -> str:
    code = getattr(inspect.unwrap(op_def.kernel), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(op_def.kernel)


def in_force(op_def: AnyOp) -> AnyOp | None:
    """The definition that is registered under this one's name now."""
    return (_builtins if op_def.builtin else _users).get(op_def.name)


def get_op_def(op: object) -> AnyOp:
    """The definition for a name, an alias or an op's function.

    A bare name finds the built-in, else the one op that has it. The first unknown name loads the
    installed plug-ins.
    """
    if not isinstance(op, str):
        op_def = getattr(op, "op_def", op)
        if not isinstance(op_def, OpDef):
            raise DispatchTypeError(f"{shown(op)} is not an op or the name of one.")
        return op_def
    if found := _found.get(op):
        return found
    found = find_op(op)
    if found is None:
        broken = _load_plugins()
        found = find_op(op)
        if found is None:
            message = "\n".join([_unknown(op), *(each.message for each in broken)])
            raise UnknownOpError(message) from (broken[0].error if broken else None)
    return found


def find_op(name: str) -> AnyOp | None:
    """The definition for a name among the ops that are registered so far. No plug-in is loaded."""
    with _lock:
        if found := _search(name):
            _found[name] = found
    return found


def _load_plugins() -> tuple[BrokenPlugin, ...]:
    """Call this without the lock, which a plug-in that another thread is importing may need."""
    known = set(_users)
    broken = load_plugins()
    with _lock:
        for name in _users.keys() - known if broken else ():
            # The kernel may need a name that its module never got to define.
            if (getattr(_users[name].kernel, "__module__", None) or "__main__") not in sys.modules:
                del _users[name]
                _found.clear()
    return broken


def _search(name: str) -> AnyOp | None:
    everything = [*_builtins.values(), *_users.values()]
    for each in everything:
        if name == each.name or name in each.aliases:
            return each
    matches = [each for each in everything if each.name.endswith(f".{name}")]
    matches = [each for each in matches if not each.builtin] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise DispatchValueError(f"{name}: say which, {listed(each.name for each in matches)}.")
    return None


def _unknown(name: str) -> str:
    if name in BY_NAME:
        return f"there is no op named {name!r}. {BY_NAME[name]}"
    known = [
        spelling
        for each in registered_ops()
        for spelling in (each.name, each.name.rpartition(".")[2], *each.aliases)
    ]
    return f"there is no op named {name!r}.{suggest(name, known)}"


def registered_ops() -> list[AnyOp]:
    """The ops that are registered so far, sorted by name. No plug-in is loaded."""
    with _lock:
        return [each for _, each in sorted((_users | _builtins).items())]


def list_ops() -> list[str]:
    """The name of every op, sorted. That includes the ops of installed plug-ins."""
    if broken := _load_plugins():
        raise DefinitionError("\n".join(each.message for each in broken)) from broken[0].error
    return [each.name for each in registered_ops()]


def predict_out_type(name: object, /, **attributes: Any) -> OutType | None:
    """The structure of an op's result. None if it returns no tensor, or the name is unknown.

    MindSpore's ``PredictOutTypeByName``.
    """
    try:
        op_def = get_op_def(name)
    except UnknownOpError as error:
        if error.__cause__ is not None:  # A broken plug-in may be the one that has the op.
            raise
        return None
    defaults = {arg.name: arg.default for arg in op_def.attributes if isinstance(arg.default, int)}
    try:
        return op_def.out_type_for(defaults | attributes)
    except DispatchError as error:
        raise type(error)(f"{op_def.name}: {error}") from None
