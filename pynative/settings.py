"""``Settings``: everything that the open scopes tell the stages."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Literal

import attrs

from ops.args import AutocastRule
from ops.device import Device
from ops.dtype import Number
from ops.promotion import RULE_SETS, RuleSet


@attrs.frozen(eq=False)
class AutocastPolicy:
    """The arguments of one ``autocast``."""

    dtype: Number
    level: Literal["auto", "all"] = "auto"
    rules: Mapping[str, AutocastRule] = attrs.Factory(dict)
    keep_float32: tuple[str, ...] = ()
    key: str = attrs.Factory(lambda self: f"{self.dtype} {self.level} {self.rules}", True)
    """The part of the policy that plans depend on."""


@attrs.frozen
class Settings:
    """All that a stage may read besides the call itself."""

    rules: RuleSet = RULE_SETS["default"]
    autocast: AutocastPolicy | None = None
    scope: str = ""
    device: Device | None = None
    """The device of new tensors, if ``pn.device`` has set one."""

    @property
    def keep_float32_match(self) -> str | None:
        """The ``keep_float32`` pattern that covers the scope, if there is one."""
        patterns = self.autocast and self.autocast.keep_float32
        return match_scope(patterns, self.scope) if patterns and self.scope else None

    @property
    def key(self) -> str:
        """The part of a plan's key that comes from the settings. It leaves out the scope's name."""
        key = self.rules.name
        if self.autocast is not None:
            key = f"{key} {self.autocast.key}{'' if self.keep_float32_match is None else ' kept'}"
        return key if self.device is None else f"{key} on {self.device}"


@functools.lru_cache(maxsize=1024)
def match_scope(patterns: tuple[str, ...], scope: str) -> str | None:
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
