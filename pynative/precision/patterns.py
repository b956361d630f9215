"""Sibling scopes, such as ``layers.0.norm`` and ``layers.1.norm``, and their pattern."""

import re
from collections.abc import Iterable, Sequence

from pynative.settings import covering, literal_pattern

_NUMBER = re.compile(r"(\d+)")


def sibling_key(scope: str) -> tuple[str, ...]:
    """Return a key that is equal for siblings, which are scopes that differ only in numbers."""
    return tuple(_NUMBER.split(scope)[::2])


def sibling_groups(scopes: Iterable[str]) -> list[list[str]]:
    """Group the distinct scopes with their siblings, in order of first appearance."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for scope in dict.fromkeys(scopes):
        groups.setdefault(sibling_key(scope), []).append(scope)
    return list(groups.values())


def pattern_for(siblings: Sequence[str]) -> str:
    """Return the ``keep_float32`` pattern with a ``*`` for each number in which siblings differ."""
    pieces = zip(*map(_NUMBER.split, siblings), strict=True)
    return "".join(literal_pattern(each[0]) if len(set(each)) == 1 else "*" for each in pieces)


def exact_patterns(siblings: Sequence[str], others: Iterable[str]) -> tuple[str, ...]:
    """Return patterns that cover the siblings, and only those ``others`` that are inside them.

    A ``*`` also matches letters and dots. Where that covers too much, each digit becomes ``[0-9]``.
    """
    pattern, own = pattern_for(siblings), tuple(map(literal_pattern, siblings))
    if all(covering(own, each) for each in others if covering((pattern,), each)):
        return (pattern,)
    return tuple(dict.fromkeys(re.sub(r"\d", "[0-9]", each) for each in own))
