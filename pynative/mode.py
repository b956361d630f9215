"""The mode: everything that the open scopes say about the next call."""

import contextvars
import fnmatch
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import attrs

from ops.args import AutocastRule
from ops.dtype import Number
from ops.promotion import RULE_SETS, RuleSet
from pynative.backend.kept_casts import Keeper

DEBUG = os.environ.get("PYNATIVE_DEBUG", "").lower() not in ("", "0", "false", "no", "off")


class Policy(NamedTuple):
    """What one ``autocast`` asks for."""

    dtype: Number
    level: Literal["auto", "all"]
    rules: Mapping[str, AutocastRule]
    keep_float32: tuple[str, ...]
    key: str
    """What plans depend on of all this."""


class Layer(NamedTuple):
    """One entry into a scope."""

    owner: object
    apply: Callable[["Mode"], None]
    """Changes a fresh copy of the mode around it."""
    close: Callable[[], None] | None = None
    value: Any = None
    """What ``with ... as`` gives."""


@attrs.define(eq=False)
class Mode:
    """A snapshot that never changes once it is current. A scope makes a new one over the old."""

    rules: RuleSet = RULE_SETS["default"]
    policy: Policy | None = None
    keeper: Keeper | None = None
    scope: str = ""
    observers: tuple[tuple[Callable[[Any], object], frozenset[str]], ...] = ()
    """Each with the names of the stages that it is called after."""
    observed_stages: frozenset[str] = frozenset()
    on_read: Callable[[Any], None] | None = None
    """Told of each tensor whose values leave for Python or NumPy."""
    layer: Layer | None = None
    outer: "Mode | None" = None
    kept_by: str | None = None
    """The ``keep_float32`` pattern that covers the scope, if one does."""
    key: str | None = None if DEBUG else "default"
    """All that plans depend on, which leaves out scope names. None turns replay off."""
    _unobserved: "Mode | None" = None

    def under(self, layer: Layer) -> "Mode":
        """This mode with a layer on top."""
        mode = Mode(
            self.rules,
            self.policy,
            self.keeper,
            self.scope,
            self.observers,
            self.observed_stages,
            self.on_read,
            layer,
            self,
        )
        layer.apply(mode)
        key, policy = mode.rules.name, mode.policy
        if policy is not None:
            if policy.keep_float32 and mode.scope:
                mode.kept_by = covering(policy.keep_float32, mode.scope)
            key = f"{key} {policy.key} {mode.kept_by is None}"
        mode.key = None if DEBUG or mode.observers else key
        return mode

    def unobserved(self) -> "Mode":
        """The mode that observers run in."""
        if self._unobserved is None:
            self._unobserved = self.under(_UNOBSERVED)
            self._unobserved.outer = self.outer  # No cycle, and no scope of its own.
            self._unobserved.layer = self.layer
        return self._unobserved


def _unobserve(mode: Mode) -> None:
    mode.observers, mode.observed_stages, mode.on_read = (), frozenset(), None


_UNOBSERVED = Layer(None, _unobserve)


@functools.lru_cache(maxsize=1024)
def covering(patterns: tuple[str, ...], scope: str) -> str | None:
    """The first pattern that matches a scope, or a scope above it."""
    for path in itertools.accumulate(scope.split("."), lambda outer, name: f"{outer}.{name}"):
        for pattern in patterns:
            if path == pattern or _compiled(pattern).match(path):
                return pattern
    return None


@functools.lru_cache(maxsize=1024)  # fnmatch's own cache grows to tens of megabytes.
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))


def literal_pattern(scope: str) -> str:
    """The ``keep_float32`` pattern for just this scope, whatever characters it holds."""
    return "".join(f"[{each}]" if each in "*?[" else each for each in scope)


MODE = contextvars.ContextVar("pynative.mode", default=Mode())  # noqa: B039
current_mode = MODE.get


def push(layer: Layer) -> None:
    """Put a layer on the current mode."""
    MODE.set(MODE.get().under(layer))


def pop(owner: object) -> None:
    """Take off the innermost layer that ``owner`` opened, and close it.

    That is the top layer, unless a suspended generator leaves its scope late.
    """
    above: list[Layer] = []
    mode = MODE.get()
    while mode.layer and mode.outer:
        if mode.layer.owner is owner:
            MODE.set(mode.outer)
            for layer in reversed(above):
                push(layer)
            if mode.layer.close:
                mode.layer.close()
            return
        above.append(mode.layer)
        mode = mode.outer
