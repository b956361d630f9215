"""What ``compare`` returns, and its text."""

from typing import Literal

import attrs

from pynative.debug.tables import printable
from pynative.precision.comparing.runs import Site
from pynative.return_types import return_type
from pynative.run_info import Location

Verdict = Literal["identical", "rounding", "different", "inconclusive"]


@return_type
@attrs.frozen(repr=False)
class Divergence:
    """The op at which a run leaves the values of the other run."""

    scope: str
    op_name: str
    location: Location
    source: str
    """The text of the line."""
    is_backward: bool
    reference: "Divergence | None" = None
    """For the candidate's op, the op at which the reference diverges."""

    @classmethod
    def at(cls, site: Site, reference: "Divergence | None" = None) -> "Divergence":
        """Return the divergence at an op's site."""
        return cls(
            site.scope, site.op_name, site.location, site.source, site.is_backward, reference
        )

    def __repr__(self) -> str:
        if self.reference is None:
            return self._describe("")
        return f"{self._describe('Candidate: ')}\n{self.reference._describe('Reference: ')}"

    def _describe(self, label: str) -> str:
        parts = [f"{label}{self.op_name} at {self.location}"]
        parts += [f"in {self.scope}"] * bool(self.scope)
        parts += ["in the backward pass"] * self.is_backward
        source = f"\n  > {printable(self.source)}" if self.source else ""
        return printable(", ".join(parts)) + source


@return_type
@attrs.frozen(repr=False)
class RunComparison:
    """Whether two runs differ by a bug or by rounding. Print it for the whole account."""

    verdict: Verdict
    error: float
    """The relative L2 distance of the real results."""
    resolution: float
    """A bug that changes the results by less than this relative distance goes unseen."""
    reason: str
    culprit: Divergence | None = None
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the results are identical, or differ only by rounding."""
        return self.verdict in ("identical", "rounding")

    def __repr__(self) -> str:
        lines = [f"{self.verdict.capitalize()}: {printable(self.reason)}"]
        if self.culprit is not None:
            lines += [f"  {each}" for each in repr(self.culprit).splitlines()]
        if self.error == self.error:
            lines.append(f"Error: the results are {number(self.error)} apart, in relative L2.")
        else:
            lines.append("Error: it could not be measured.")
        lines.append(
            f"Resolution: a bug that moves the results by less than {number(self.resolution)} "
            "goes unseen."
        )
        return "\n".join([*lines, *map(printable, self.notes)])


def number(relative: float) -> str:
    """Write a relative distance, as a percentage if it is large."""
    if relative == float("inf"):
        return "infinitely far"
    return f"{100 * relative:.3g}%" if 1e-3 <= relative < 10 else f"{relative:.2g}"


def result_named(*names: str) -> str:
    """Name a result, given its paths in what the runs returned."""
    return f"the result {' or '.join(dict.fromkeys(x for x in names if x != 'result'))}".rstrip()
