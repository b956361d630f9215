"""A recording as HTML: a page of its own, or a fragment for a notebook."""

from collections.abc import Sequence
from typing import Any

from pynative.debug.calls import RecordedCall
from pynative.debug.cast_summary import summarise_casts
from pynative.debug.markup import asset, data_block, document, encodable, table, text
from pynative.debug.tables import counted
from pynative.debug.trace import inputs_text, outputs_text, timeline

FORMAT = "pynative-recording"
VERSION = 1

_COLUMNS = ("#", "op", "scope", "line", "inputs", "outputs", "casts")
_CAST_COLUMNS = ("line", "op", "argument", "from", "to", "count", "bytes", "note")

# A notebook stores each output in its file, so a fragment's size must not grow with the run.
_NOTEBOOK_ROWS = 10  # The number of casts, and of calls at each end.
_NOTEBOOK_CELL = 120  # The most characters in a cell.


def page_html(calls: Sequence[RecordedCall], dropped_note: str) -> str:
    """Return a self-contained page: the cast summary, a timeline by scope and a call table."""
    casts = _cast_rows(calls)
    summary = _cast_table(casts) if casts else '<p class="quiet">No implicit casts.</p>'
    body = [
        f'<p class="quiet">{_headline(calls)}</p>',
        _notice(dropped_note),
        f'<h2>Implicit casts, costliest first</h2>\n<div id="casts" class="panel">{summary}</div>',
        asset("recording.html"),
        data_block(_data(calls)),
    ]
    return document(
        "pynative recording",
        "\n".join(body),
        format_name=FORMAT,
        version=VERSION,
        styles=["recording.css"],
        scripts=["timeline.js", "recording.js"],
    )


def notebook_html(calls: Sequence[RecordedCall], dropped_note: str) -> str:
    """Return the first and last calls and the costliest casts, with no script or style sheet."""
    most, count = _NOTEBOOK_ROWS, len(calls)
    shown = range(count) if count <= 2 * most else {*range(most), *range(count - most, count)}
    rows = [_clipped((i, *_cells(call))) for i, call in enumerate(calls) if i in shown]
    casts = _cast_rows(calls)
    parts = [f"<p><b>Recording</b>: {_headline(calls)}</p>", _notice(dropped_note)]
    if len(rows) < count:
        rows.insert(most, ["…"] * len(_COLUMNS))
    if rows:
        parts.append(table(_COLUMNS, rows, figures=["#"]))
    if casts:
        parts += ["<p>Implicit casts, costliest first</p>"]
        parts += [_cast_table([_clipped(row) for row in casts[:most]])]
    if len(shown) < count or len(casts) > most:
        parts.append('<p>Some rows are left out. <code>save("calls.html")</code> has all.</p>')
    # These classes stop Jupyter from typesetting a name between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _headline(calls: Sequence[RecordedCall]) -> str:
    casts = sum(len(call.casts) for call in calls)
    return f"{counted(len(calls), 'call')}, {counted(casts, 'implicit cast')}"


def _notice(note: str) -> str:
    return f'<p class="notice">{text(note)}</p>' if note else ""


def _cast_rows(calls: Sequence[RecordedCall]) -> list[Sequence[object]]:
    return [
        (c.location, c.op_name, c.arg, c.source, c.target, f"{c.count:,}", f"{c.bytes:,}", c.note)
        for c in summarise_casts(calls)
    ]


def _cast_table(rows: Sequence[Sequence[object]]) -> str:
    return table(_CAST_COLUMNS, rows, figures=["count", "bytes"])


def _cells(call: RecordedCall) -> tuple[str, ...]:
    casts = ", ".join([f"{cast.arg}: {cast.source} → {cast.target}" for cast in call.casts])
    inputs, outputs = inputs_text(call), outputs_text(call)
    return call.op_name, call.scope, str(call.location), inputs, outputs, casts


def _clipped(row: Sequence[object]) -> list[str]:
    most = _NOTEBOOK_CELL
    return [cell if len(cell) <= most else cell[: most - 1] + "…" for cell in map(str, row)]


def _data(calls: Sequence[RecordedCall]) -> dict[str, Any]:
    """Return the data that the page's scripts read.

    A loop makes the same call many times, so each distinct call is stored once, as a *kind*. That
    keeps the file small, and the filter only has to search the kinds.
    """
    kinds: dict[tuple[str, ...], int] = {}
    rows = []
    for call in calls:
        kind = (*_cells(call), call.location.in_full(), call.render())
        rows.append((kinds.setdefault(kind, len(kinds)), call.duration))
    threads = {
        label: [
            (s.start, s.end, s.depth, encodable(s.scope) if s.call is None else s.call)
            for s in spans
        ]
        for label, spans in timeline(calls).items()
    }
    texts = [list(map(encodable, kind)) for kind in kinds]
    return {"kinds": texts, "calls": rows, "threads": threads}
