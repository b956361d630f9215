"""An audit as HTML: the verdict, the fix, the headroom, the plot and the findings."""

from collections.abc import Iterable, Sequence

from ops.dtype import Number
from pynative.debug.markup import document, table, text, without_mathjax
from pynative.precision.chart import NEAR_LIMIT, chart, op_or_cast, percent
from pynative.precision.findings import Finding, Gap, Kind, format_number
from pynative.precision.grouping import Group, grouped
from pynative.precision.ranges import Headroom, Range, headroom_of

VERSION = 3
"""Version 2 had no headroom and no script. Version 1 had no gaps, and a row for each finding."""

PAGE_ROWS, NOTEBOOK_ROWS = 200, 10

_FEWEST_SCOPES, _MOST_SCOPES = 5, 30
_HEADROOM_COLUMNS = ("limit used", "scope", "op", "phase", "line", "dtype", "greatest")
_FINDING_COLUMNS = (
    *("verdict", "kind", "where", "line", "should be", "became"),
    *("calls", "scope", "worst element", "wrong elements"),
)
_FIGURES = ("limit used", "greatest", "should be", "became", "calls", "wrong elements")


def page_html(body: str) -> str:
    """Return a self-contained page around the result of ``body``."""
    return document(
        "pynative audit",
        body,
        format_name="pynative-audit",
        version=VERSION,
        styles=["audit.css"],
        scripts=["audit.js"],
    )


def body(
    *,
    verdict: str,
    fix: str,
    notes: str,
    findings: Sequence[Finding],
    gaps: Sequence[Gap],
    ranges: Sequence[Range],
    dtype: Number,
    max_rows: int,
) -> str:
    """Return a report as a fragment with no script and no style sheet."""
    parts = [_lines(verdict)]
    if fix:
        style = "margin:8px 0;padding:6px 10px;border-left:4px solid #20a060;background:#20a06018"
        parts.append(f'<div style="{style}"><b>Fix</b>{_lines(fix)}</div>')
    if notes:
        parts.append(_lines(notes))
    parts += _headroom(ranges, max_rows)
    if gaps:
        items = "".join(f"<li>{text(each)}</li>" for each in gaps[:max_rows])
        parts += ["<h2>Gaps</h2>", f'<ul style="overflow-wrap:anywhere">{items}</ul>']
        parts += _more(len(gaps) - max_rows, "report.gaps")
    ranked = sorted(findings, key=lambda x: (not x.harmful, x.kind is Kind.UNDERFLOW))
    if ranges:
        parts += ["<h2>Reference magnitudes, op by op</h2>", chart(ranges, ranked, dtype)]
    if groups := grouped(ranked):
        parts += _table("Findings", _FINDING_COLUMNS, map(_finding_row, groups[:max_rows]))
        parts += _more(len(groups) - max_rows, "report.findings")
    return without_mathjax("\n".join(["", *parts, ""]))


def _lines(lines: str) -> str:
    style = "font-family:monospace;white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
    return f'<pre style="{style}">{text(lines)}</pre>'


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return a heading, and a table that the keyboard can scroll sideways."""
    box = f'role="region" aria-label="{title}" tabindex="0"'
    style = "overflow-x:auto;white-space:nowrap"
    listing = table(header, rows, figures=_FIGURES)
    return [f"<h2>{title}</h2>", f'<div {box} style="{style}">{listing}</div>']


def _more(count: int, attribute: str) -> list[str]:
    return [f"<p>{count:,} more are in {attribute}.</p>"] if count > 0 else []


def _headroom(ranges: Sequence[Range], max_rows: int) -> list[str]:
    """List the scopes near the limit, or else the nearest few. Outside any scope, list ops."""
    worst: dict[object, Headroom] = {}
    for row in headroom_of(ranges):
        worst.setdefault(row.scope or row, row)
    near = sum(1 / row.ratio > NEAR_LIMIT for row in worst.values())
    count = min(max(near, _FEWEST_SCOPES), _MOST_SCOPES, max_rows)
    rows = list(map(_headroom_row, list(worst.values())[:count]))
    listing = _table("Scopes with the least headroom", _HEADROOM_COLUMNS, rows) if rows else []
    return listing + _more(near - count, "report.headroom")


def _headroom_row(row: Headroom) -> tuple[object, ...]:
    where = (row.scope, op_or_cast(row), row.phase, row.location)
    return percent(1 / row.ratio), *where, row.dtype, format_number(row.magnitude)


def _finding_row(group: Group) -> tuple[object, ...]:
    first = group.first
    what = ("harmful" if first.harmful else "harmless", first.kind, first.what, first.location)
    where = (f"{len(group.findings):,}", group.pattern, list(first.index), f"{first.count:,}")
    return (*what, *first.formatted_values, *where)
