"""The result of an audit, and its diagnosis in words."""

import os
from collections import Counter
from typing import Any

import attrs

from ops.dtype import Number
from pynative.api.inspection import finfo
from pynative.debug.audit.findings import Finding, Kind, Range, figure
from pynative.debug.audit.plot import notebook_html, page_html
from pynative.debug.files import checked_suffix, write_whole
from pynative.debug.tables import printable
from pynative.mode import Policy, literal_pattern
from pynative.scopes import autocast

_LISTED = 3


@attrs.frozen(repr=False, eq=False)
class Report:
    """What ``pn.audit`` found. It prints as a diagnosis."""

    findings: tuple[Finding, ...]
    """In the order that they happened."""
    result: Any
    """What the function returned."""
    dtype: Number
    ranges: tuple[Range, ...]
    policy: Policy | None

    @property
    def culprit(self) -> Finding | None:
        """The first harmful finding."""
        return next((each for each in self.findings if each.harmful), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one web page, which plots each op's magnitudes against the dtype's limits."""
        checked_suffix(path, ".html")
        write_whole(path, page_html(self).encode())

    def _repr_html_(self) -> str:
        return notebook_html(self)

    def __repr__(self) -> str:
        culprit, others = self.culprit, [each for each in self.findings if each.harmful][1:]
        if culprit is not None:
            lines = [*_diagnosis(culprit), f"Fix: {self._fix(culprit)}"]
        elif self.findings or self.policy or any(each.is_low for each in self.ranges):
            lines = [f"No culprit: nothing that {self.dtype} does changes the result."]
        else:
            lines = ["Nothing was computed in 16 bits. Run the audit inside pn.autocast(...)."]
        lines += [f"Also harmful: {each}" for each in others[:_LISTED]]
        if len(others) > _LISTED:
            lines.append(f"And {len(others) - _LISTED:,} more harmful findings.")
        if kinds := Counter(each.kind for each in self.findings if not each.harmful):
            lines.append(f"Harmless: {', '.join(f'{n:,} {kind}' for kind, n in kinds.items())}.")
        return "\n".join(lines)

    def _fix(self, culprit: Finding) -> str:
        policy = self.policy
        if policy is not None and culprit.kind is Kind.INACCURATE:
            return "the digits may be lost before this op. pn.tune_autocast finds what to keep."
        if (
            policy is None
            or culprit.op_name in ("astype", "asarray")
            or culprit.op_name.startswith(("assign", "setitem"))
        ):
            return "hold these values in float32, with pn.astype(x, pn.float32) before this line."
        rules, keep = dict(policy.rules), list(policy.keep_float32)
        if culprit.scope:
            keep.append(literal_pattern(culprit.scope))
        else:
            rules[culprit.op_name] = "float32"
        cure = autocast(policy.dtype, level=policy.level, rules=rules, keep_float32=keep)
        return f"{cure}\n  Later ops may then fail in turn: pn.tune_autocast finds them all."


def _diagnosis(culprit: Finding) -> list[str]:
    dtype, info = culprit.dtype, finfo(culprit.dtype)
    least = info.smallest_normal * info.eps
    limit = {
        Kind.OVERFLOW: f", and {dtype} ends at {figure(info.max)}",
        Kind.UNDERFLOW: f", and {dtype} has nothing below {figure(least)}",
    }.get(culprit.kind, "")
    worst = f"The worst of {culprit.count:,} elements," if culprit.count > 1 else "Element"
    place = f"{list(culprit.index)}{',' if culprit.count > 1 else ''}"
    return [
        f"Culprit: {culprit.kind} in {culprit.what} at {culprit.location}",
        *([f"  in {printable(culprit.scope)}"] if culprit.scope else []),
        f"  {worst} {place} is truly {figure(culprit.magnitude)}{limit}.",
    ]
