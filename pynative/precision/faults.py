"""Faults, and the few runs that are kept up for them."""

from collections.abc import Iterable, Iterator

import attrs

from pynative.precision.findings import Finding, Kind
from pynative.run_info import FrontendOpRunInfo

MOST_RUNS = 6
"""Each costs a run of every op that its fault reaches. Further faults share the last."""
_OLDEST = 2  # The oldest fault may be the culprit, and the newest may soon be absorbed.


@attrs.define(eq=False)
class Fault:
    """Wrong elements in one result, followed until they are absorbed. Or several, as one."""

    findings: list[Finding]
    parts: list["Fault"] = attrs.Factory(list)
    """The faults that share its run, if it stands for several."""

    @property
    def is_serious(self) -> bool:
        """Whether it is one fault, and no mere underflow."""
        return any(each.kind is not Kind.UNDERFLOW for each in self.findings)

    @property
    def serial(self) -> int:
        """The serial number of the call where it began."""
        return self.findings[0].serial if self.findings else -1


Run = tuple[Fault, list[Fault]]
"""The name that a run's results are kept under, and the faults whose values go into it."""


def run_of(faults: list[Fault]) -> Run:
    """One run for these faults."""
    if len(faults) == 1:
        return faults[0], faults
    merged = Fault([], faults)
    return merged, [*faults, merged]


def runs_for(faults: list[Fault]) -> list[Run]:
    """A run for each fault, while there is room."""
    if len(faults) <= MOST_RUNS:
        return [run_of([each]) for each in faults]
    serious = sorted((each for each in faults if each.is_serious), key=lambda each: each.serial)
    others = sorted((each for each in faults if not each.is_serious), key=lambda each: -each.serial)
    ranked = [*serious[:_OLDEST], *reversed(serious[_OLDEST:]), *others]
    alone, together = ranked[: MOST_RUNS - 1], ranked[MOST_RUNS - 1 :]
    return [*(run_of([each]) for each in alone), run_of(together)]


def runs_for_write(present: list[Fault], incoming: list[Fault]) -> list[Run]:
    """The faults in the target's memory keep their runs, since a new run copies all of it."""
    groups = [[each] for each in present]
    for fault in incoming:
        if len(groups) < MOST_RUNS:
            groups.append([fault])
        else:
            groups[-1].append(fault)
    return list(map(run_of, groups))


def findings_of(faults: Iterable[Fault], seen: set[Fault]) -> Iterator[Finding]:
    """The findings of the faults and their parts. It skips those in ``seen``, and adds to it."""
    waiting = list(faults)
    while waiting:
        fault = waiting.pop()
        if fault not in seen:
            seen.add(fault)
            waiting += fault.parts
            yield from fault.findings


@attrs.frozen
class Inaccuracy:
    """The rounding that most of a tensor's error comes from."""

    finding: Finding
    absolute: float
    """The tensor's whole L2 error."""
    relative: float
    is_large: bool
    """Whether the error has passed the tolerance."""
    magnified_by: str | None = None
    """The call at which it did, if that is a later one."""

    def magnified(self, info: FrontendOpRunInfo) -> "Inaccuracy":
        """The same, at a call that makes it matter."""
        if self.is_large:
            return self
        return attrs.evolve(self, is_large=True, magnified_by=f"{info.op_name} at {info.location}")
