"""The report of an audit, and its diagnosis as text."""

import math
import os
from collections import Counter

import attrs

from ops.dtype import FLOATS
from pynative.debug.tables import printable
from pynative.precision.advice import fix_for
from pynative.precision.findings import Kind, format_number
from pynative.precision.grouping import Group, grouped
from pynative.precision.plot import notebook_html, page_html
from pynative.precision.verdict import Verdict
from pynative.return_types import return_type
from pynative.settings import covering
from pynative.writing import checked_suffix, write_whole

_LISTED = 3


@return_type
@attrs.frozen(repr=False, eq=False, kw_only=True)
class Report(Verdict):
    """What ``pn.audit`` found. A report prints as a diagnosis."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one web page, which plots each op's magnitudes against the dtype's limits."""
        checked_suffix(path, ".html")
        write_whole(path, page_html(self).encode())

    def _repr_html_(self) -> str:
        return notebook_html(self)

    def __repr__(self) -> str:
        harmful = grouped(each for each in self.findings if each.harmful)
        if harmful:
            lines = [*_diagnosis(harmful[0]), f"Fix: {fix_for(self, harmful[0])}"]
        elif self.gaps:
            lines = ["Inconclusive: the audit lost track of values, so the result may be wrong."]
        elif self.findings or self.is_low:
            lines = [f"Clean. No culprit: nothing that {self.dtype} does changes the result."]
        else:
            hint = "." if self.policy else ": run it inside pn.autocast(...), or --autocast."
            lines = [f"Clean. Nothing was computed in 16 bits{hint}"]
        lines += _listed([f"Also harmful: {each}" for each in harmful[1:]], "harmful findings")
        lines += _listed([f"Gap at {each}." for each in self.gaps], "gaps")
        if kinds := Counter(each.kind for each in self.findings if not each.harmful):
            verdict = "Not seen to harm" if self.gaps else "Harmless"
            lines.append(f"{verdict}: {', '.join(f'{n:,} {kind}' for kind, n in kinds.items())}.")
        if self.gradient_error and 0.01 < self.gradient_error < math.inf:
            lines.append(f"The worst layer's gradient is {self.gradient_error:.0%} from float32's.")
            if self.loss_scale is None:
                lines[-1] += (
                    " On a small batch, rounding can cause that by flipping ReLUs or maxima."
                )
        return "\n".join([*lines, *map(self._unmatched_note, self.unmatched)])

    def _unmatched_note(self, pattern: str) -> str:
        inner = f"*.{pattern}"
        would_match = any(covering((inner,), scope) for scope in self.scopes)
        hint = f" A pattern starts at the outermost scope: try {inner!r}." if would_match else ""
        return f"Note: the keep_float32 pattern {pattern!r} matched nothing.{hint}"


def _listed(lines: list[str], what: str) -> list[str]:
    more = [f"And {len(lines) - _LISTED:,} more {what}."] if len(lines) > _LISTED else []
    return lines[:_LISTED] + more


def _diagnosis(group: Group) -> list[str]:
    culprit = group.first
    dtype, info = culprit.dtype, FLOATS[culprit.dtype]
    problem, link = "are wrong", "but"
    if culprit.kind is Kind.OVERFLOW:
        problem = "overflow"
        if culprit.magnitude > info.max / 2:
            link = f"but {dtype}'s limit is {format_number(info.max)}, so"
    elif culprit.kind is Kind.UNDERFLOW:
        problem = "underflow"
        link = f"but {dtype}'s smallest value is {format_number(info.smallest)}, so"
    count = f"{culprit.count:,} elements {problem}. " if culprit.count > 1 else ""
    reference, actual = culprit.formatted_values
    lines = [f"Culprit: {culprit.kind} in {culprit.what} at {culprit.location}"]
    if culprit.scope:
        lines.append(f"  in {printable(culprit.scope)}")
    element = f"Element {list(culprit.index)}"
    lines.append(f"  {count}{element} should be {reference}, {link} it became {actual}.")
    if culprit.magnified_by:
        lines.append(f"  The error first exceeds the tolerance in {culprit.magnified_by}.")
    if len(group.findings) > 1:
        lines.append(f"  This line has the same problem {group.how_often}.")
    return lines
