"""The result of an audit, and its diagnosis in words."""

import math
import os
from collections import Counter

import attrs

from ops.dtype import FLOATS
from pynative.debug.tables import printable
from pynative.mode import covering
from pynative.precision.advice import fix_for
from pynative.precision.findings import Kind, figure
from pynative.precision.grouping import Group, grouped
from pynative.precision.plot import notebook_html, page_html
from pynative.precision.verdict import Verdict
from pynative.writing import checked_suffix, write_whole

_LISTED = 3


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
            lines = ["Inconclusive: the audit lost sight of values, so the result may be wrong."]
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
                lines[-1] += " On a small batch, ReLUs and maxima that rounding flips can do that."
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
    limit = ""
    if culprit.kind is Kind.OVERFLOW and culprit.magnitude > info.max / 2:
        limit = f", and {dtype} ends at {figure(info.max)}"
    elif culprit.kind is Kind.UNDERFLOW:
        limit = f", and {dtype} has nothing below {figure(info.smallest)}"
    worst = f"The worst of {culprit.count:,} elements," if culprit.count > 1 else "Element"
    place = f"{list(culprit.index)}{',' if culprit.count > 1 else ''}"
    true, actual = culprit.figures
    lines = [f"Culprit: {culprit.kind} in {culprit.what} at {culprit.location}"]
    if culprit.scope:
        lines.append(f"  in {printable(culprit.scope)}")
    lines.append(f"  {worst} {place} is truly {true}{limit}. It came as {actual}.")
    if culprit.magnified_by:
        lines.append(f"  That first matters in {culprit.magnified_by}.")
    if len(group.findings) > 1:
        lines.append(f"  This line does so {group.how_often}.")
    return lines
