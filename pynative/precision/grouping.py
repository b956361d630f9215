"""Groups sibling scopes, such as ``layers.0.norm`` and ``layers.1.norm``, and their findings."""

import re
from collections.abc import Iterable, Sequence

import attrs

from pynative.debug.tables import printable
from pynative.patterns import literal_pattern, match_scope
from pynative.precision.findings import Finding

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
    if all(match_scope(own, each) for each in others if match_scope((pattern,), each)):
        return (pattern,)
    return tuple(dict.fromkeys(re.sub(r"\d", "[0-9]", each) for each in own))


@attrs.frozen(repr=False)
class Group:
    """Findings of one kind and one verdict, from one line, in the order of the run."""

    findings: list[Finding]

    @property
    def first(self) -> Finding:
        """The finding that represents the group."""
        return self.findings[0]

    @property
    def is_several(self) -> bool:
        """Whether the findings are in more than one scope."""
        return any(each.scope != self.first.scope for each in self.findings)

    @property
    def pattern(self) -> str:
        """The findings' scope, or the pattern of their scopes if there are several."""
        scopes = [each.scope for each in self.findings]
        return pattern_for(scopes) if self.is_several else self.first.scope

    @property
    def how_often(self) -> str:
        """A phrase such as ``3 times, in layers.*.norm``."""
        where = f", in {printable(self.pattern)}" if self.is_several else ""
        return f"{len(self.findings):,} times{where}"

    def __repr__(self) -> str:
        return f"{self.first} ({self.how_often})" if len(self.findings) > 1 else str(self.first)


def grouped(findings: Iterable[Finding]) -> list[Group]:
    """Return the groups, in the order of their first findings."""
    groups: dict[object, Group] = {}
    for each in findings:
        key = (each.location, each.what, each.kind, each.harmful, sibling_key(each.scope))
        groups.setdefault(key, Group([])).findings.append(each)
    return list(groups.values())
