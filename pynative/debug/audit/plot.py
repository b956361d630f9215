"""An audit as HTML: each op's range of magnitudes, on a log scale, against the dtype's limits."""

import bisect
import math
from collections.abc import Sequence
from typing import Protocol

from ops.dtype import Number
from pynative.api.inspection import finfo
from pynative.debug.audit.findings import Finding, Kind, Range, figure
from pynative.debug.markup import document, table, text

VERSION = 1
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _MARGIN = 1100, 380, 56, 150, 14
_MOST_BARS, _MOST_ROWS = 900, 200
_LOW, _WIDE, _HARMFUL, _HARMLESS = "#3b7ddd", "#9aa5b1", "#d92d20", "#e09112"


class Plotted(Protocol):
    """What is read of a report, besides its text."""

    @property
    def findings(self) -> Sequence[Finding]: ...
    @property
    def ranges(self) -> Sequence[Range]: ...
    @property
    def dtype(self) -> Number: ...


def page_html(report: Plotted) -> str:
    """One self-contained page."""
    body = _body(report, _MOST_ROWS)
    return document("pynative audit", body, format_name="pynative-audit", version=VERSION)


def notebook_html(report: Plotted) -> str:
    """A fragment with no script and no style sheet."""
    return f"<div>{_body(report, 10)}</div>"


def _body(report: Plotted, most_rows: int) -> str:
    ranked = sorted(
        report.findings, key=lambda each: (not each.harmful, each.kind is Kind.UNDERFLOW)
    )
    rows = [
        (
            "harmful" if each.harmful else "harmless",
            *(each.kind, each.what, each.scope, each.location, list(each.index)),
            *(f"{each.count:,}", figure(each.magnitude)),
        )
        for each in ranked[:most_rows]
    ]
    header = ("verdict", "kind", "where", "scope", "line", "index", "count", "true size")
    parts = [f'<pre style="white-space:pre-wrap">{text(report)}</pre>']
    if report.ranges:
        parts += ["<h2>True magnitudes, op by op</h2>", _svg(report, ranked[:_MOST_BARS]), _LEGEND]
    if rows:
        parts += ["<h2>Findings</h2>", table(header, rows, figures=("count", "true size"))]
    if len(ranked) > most_rows:
        parts.append(f"<p>{len(ranked) - most_rows:,} more are in report.findings.</p>")
    return "\n".join(parts)


_LEGEND = "<p>{}</p>".format(
    " &nbsp; ".join(
        f'<span style="color:{colour}">{mark}</span> {words}'
        for colour, mark, words in (
            (_LOW, "&#9646;", "runs in 16 bits"),
            (_WIDE, "&#9646;", "runs wider"),
            (_HARMFUL, "&#9679;", "harmful"),
            (_HARMLESS, "&#9679;", "harmless"),
        )
    )
)


def _limits(dtype: Number) -> dict[str, float]:
    info = finfo(dtype)
    least = info.smallest_normal
    return {"greatest": info.max, "least normal": least, "least": least * info.eps}


def _svg(report: Plotted, marked: Sequence[Finding]) -> str:
    ranges, limits = report.ranges, _limits(report.dtype)
    greatest = max(limits["greatest"], *(each.most for each in ranges))
    top = min(math.ceil(math.log10(greatest) + 0.3), math.ceil(math.log10(limits["greatest"])) + 6)
    bottom = math.floor(math.log10(limits["least"])) - 3
    right = _WIDTH - _RIGHT

    def y(size: float) -> str:
        power = min(max(math.log10(size), bottom), top) if size > 0 else bottom
        return f"{_MARGIN + (top - power) / (top - bottom) * (_HEIGHT - 3 * _MARGIN):.1f}"

    def x(position: float) -> str:
        return f"{_LEFT + (position + 0.5) / len(ranges) * (right - _LEFT):.1f}"

    def rule(size: float, style: str) -> str:
        return f'<path d="M{_LEFT} {y(size)}H{right}" stroke="currentColor" {style}/>'

    parts = []
    for power in range(top, bottom - 1, -math.ceil((top - bottom) / 10)):
        parts.append(rule(10.0**power, 'opacity=".12"'))
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(10.0**power)}" dy="4" text-anchor="end">1e{power}</text>'
        )
    step = math.ceil(len(ranges) / _MOST_BARS)  # In a long run, one bar covers several ops.
    width = min(0.7 * step * (right - _LEFT) / len(ranges), 14)
    for start in range(0, len(ranges), step):
        group = ranges[start : start + step]
        peak, least = max(group, key=lambda each: each.most), min(each.least for each in group)
        sizes = f"{figure(least)} to {figure(peak.most)}"
        title = f"{peak.op_name} at {peak.location} {peak.scope}: {sizes}"
        parts.append(
            f'<path d="M{x(start + (len(group) - 1) / 2)} {y(peak.most)}v-1V{y(least)}v1" '
            f'stroke="{_LOW if peak.is_low else _WIDE}" stroke-width="{width:.2f}">'
            f"<title>{text(title)}</title></path>"
        )
    for name, size in limits.items():
        parts.append(rule(size, 'stroke-dasharray="5 4"'))
        parts.append(f'<text x="{right + 6}" y="{y(size)}" dy="4">{name} {figure(size)}</text>')
    serials = [each.serial for each in ranges]
    for each in reversed(marked):  # The harmful ones last, on top.
        position = min(bisect.bisect_left(serials, each.serial), len(ranges) - 1)
        parts.append(
            f'<circle cx="{x(position)}" cy="{y(each.magnitude)}" r="{6 if each.harmful else 2.5}" '
            f'fill="{_HARMFUL if each.harmful else _HARMLESS}"><title>{text(each)}</title></circle>'
        )
    caption = (
        f"{len(ranges):,} results, in the order that they were computed, against {report.dtype}"
    )
    parts.append(f'<text x="{_LEFT}" y="{_HEIGHT - 6}">{caption}</text>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{caption}" width="100%" '
        f'font-size="12" fill="currentColor">{"".join(parts)}</svg>'
    )
