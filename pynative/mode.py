"""The mode: everything that the open scopes say about the next call."""

import contextvars
import fnmatch
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from ops.args import AutocastRule
from ops.dtype import Number
from ops.promotion import RULE_SETS, RuleSet
from pynative.kept_casts import Keeper

DEBUG = os.environ.get("PYNATIVE_DEBUG", "").lower() not in ("", "0", "false", "no", "off")


@attrs.frozen
class Policy:
    """What one ``autocast`` asks for."""

    dtype: Number
    level: Literal["auto", "all"]
    rules: Mapping[str, AutocastRule]
    keep_float32: tuple[str, ...]


@attrs.frozen(eq=False)
class Layer:
    """One entry into a scope."""

    owner: object
    changes: Callable[["Mode"], dict[str, Any]]
    """The fields that it changes in the mode around it."""
    close: Callable[[], None] = lambda: None
    value: Any = None
    """What ``with ... as`` gives."""


@attrs.frozen(eq=False)
class Mode:
    """An immutable snapshot. Entering a scope makes a new one that points to the old."""

    rules: RuleSet = RULE_SETS["default"]
    policy: Policy | None = None
    keeper: Keeper | None = None
    scope: str = ""
    observers: tuple[Callable[[Any], object], ...] = ()
    layer: Layer | None = None
    outer: "Mode | None" = None

    kept_by: str | None = attrs.field(init=False)
    """The ``keep_float32`` pattern that covers the scope, if one does."""
    key: str | None = attrs.field(init=False)
    """All that plans depend on, which leaves out scope names. None turns replay off."""

    @kept_by.default
    def _kept_by(self) -> str | None:
        patterns = self.policy.keep_float32 if self.policy and self.scope else ()
        return _covering(patterns, self.scope) if patterns else None

    @key.default
    def _key(self) -> str | None:
        if DEBUG or self.observers:
            return None
        if (policy := self.policy) is None:
            return self.rules.name
        return f"{self.rules.name} {policy.dtype} {policy.level} {policy.rules} {not self.kept_by}"

    @functools.cached_property
    def unobserved(self) -> "Mode":
        """The mode that observers run in."""
        return attrs.evolve(self, observers=())


@functools.lru_cache(maxsize=1024)
def _covering(patterns: tuple[str, ...], scope: str) -> str | None:
    for path in itertools.accumulate(scope.split("."), lambda outer, name: f"{outer}.{name}"):
        for pattern in patterns:
            if path == pattern or fnmatch.fnmatchcase(path, pattern):
                return pattern
    return None


MODE = contextvars.ContextVar("pynative.mode", default=Mode())  # noqa: B039
current_mode = MODE.get


def push(layer: Layer) -> None:
    """Put a layer on the current mode."""
    mode = MODE.get()
    MODE.set(attrs.evolve(mode, layer=layer, outer=mode, **layer.changes(mode)))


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
            mode.layer.close()
            return
        above.append(mode.layer)
        mode = mode.outer
