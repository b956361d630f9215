"""Groups the findings from one line in sibling scopes, so that they are shown once."""

from collections.abc import Iterable

import attrs

from pynative.debug.tables import printable
from pynative.precision.findings import Finding
from pynative.precision.patterns import pattern_for, sibling_key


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
