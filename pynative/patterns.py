"""The patterns of ``keep_float32`` and of ``recipe``, which cover a scope and those below it."""

import fnmatch
import functools
import itertools
import re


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
    """The pattern for just this scope, whatever characters it holds."""
    return "".join(f"[{each}]" if each in "*?[" else each for each in scope)
