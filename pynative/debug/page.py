"""A recording as HTML: a page of its own, or a fragment for a notebook."""

from collections.abc import Sequence
from typing import Any

from ops.dtype import complex128, float64
from pynative.debug.calls import RecordedCall
from pynative.debug.cast_summary import RowKey, is_upcast_to_float64, row_key, summarise_casts
from pynative.debug.markup import (
    asset,
    data_block,
    document,
    encodable,
    table,
    text,
    without_mathjax,
)
from pynative.debug.tables import counted
from pynative.debug.trace import inputs_text, outputs_text, timeline
from pynative.debug.why import DtypeStep, deciding_steps

FORMAT = "pynative-recording"
VERSION = 1

_COLUMNS = ("#", "op", "scope", "line", "inputs", "outputs", "casts")
_CAST_COLUMNS = ("line", "op", "argument", "from", "to", "count", "bytes", "note")

# A notebook stores each output in its file, so a fragment's size must not grow with the run.
_NOTEBOOK_ROWS = 10  # The number of casts, and of calls at each end.
_NOTEBOOK_CELL = 120  # The most characters in a cell.
_SHOWN_ORIGINS = 3

_Calls = Sequence[RecordedCall]
_Origins = dict[RowKey, DtypeStep]


def page_html(calls: _Calls, dropped_note: str, whole: _Calls) -> str:
    """Return a self-contained page: the cast summary, a timeline by scope and a call table.

    ``whole`` is the recording that ``calls`` was selected from.
    """
    origins = _float64_origins(calls, whole)
    casts = _cast_rows(calls, origins)
    summary = (
        _cast_table(list(casts.values())) if casts else '<p class="quiet">No implicit casts.</p>'
    )
    body = [
        f'<p class="quiet">{_headline(calls)}</p>',
        _notice(dropped_note),
        _origins_notice(origins),
        f'<h2>Implicit casts, costliest first</h2>\n<div id="casts" class="panel">{summary}</div>',
        asset("recording.html"),
        data_block(_data(calls, list(casts))),
    ]
    return document(
        "pynative recording",
        "\n".join(body),
        format_name=FORMAT,
        version=VERSION,
        styles=["recording.css"],
        scripts=["filter.js", "timeline.js", "recording.js"],
    )


def notebook_html(calls: _Calls, dropped_note: str, whole: _Calls) -> str:
    """Return the first and last calls and the costliest casts, with no script or style sheet."""
    most, count = _NOTEBOOK_ROWS, len(calls)
    shown = range(count) if count <= 2 * most else {*range(most), *range(count - most, count)}
    rows = [_clipped((i, *_cells(call))) for i, call in enumerate(calls) if i in shown]
    casts = list(_cast_rows(calls, _float64_origins(calls, whole)).values())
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
    return without_mathjax("".join(parts))


def _headline(calls: _Calls) -> str:
    casts = sum(len(call.casts) for call in calls)
    return f"{counted(len(calls), 'call')}, {counted(casts, 'implicit cast')}"


def _notice(note: str) -> str:
    return f'<p class="notice">{text(note)}</p>' if note else ""


def _float64_origins(calls: _Calls, whole: _Calls) -> _Origins:
    """For each row of upcasts to float64, the step that decided the dtype of its first call."""
    upcasts = [
        (call, cast)
        for call in calls
        for cast in call.casts
        if is_upcast_to_float64(cast.source, cast.target)
    ]
    origins: _Origins = {}
    for dtype in (float64, complex128):
        own = [(call, cast) for call, cast in upcasts if cast.target is dtype]
        steps = deciding_steps(dtype, whole) if own else {}
        for call, cast in own:
            origins.setdefault(row_key(call, cast), steps[call.serial])
    return origins


def _origins_notice(origins: _Origins) -> str:
    by_line: dict[object, DtypeStep] = {}
    for step in sorted(origins.values(), key=lambda each: each.call.serial):
        by_line.setdefault(step.call.location, step)
    lines = [text(f"float64 began in {step}") for step in by_line.values()]
    if len(lines) > _SHOWN_ORIGINS:
        lines[_SHOWN_ORIGINS:] = [f"and on {counted(len(lines) - _SHOWN_ORIGINS, 'more line')}"]
    return f'<p class="notice">{"<br>".join(lines)}</p>' if lines else ""


def _cast_rows(calls: _Calls, origins: _Origins) -> dict[RowKey, Sequence[object]]:
    rows: dict[RowKey, Sequence[object]] = {}
    for row in summarise_casts(calls):
        key, note = (row.location, row.op_name, row.arg, row.source, row.target), row.note
        if key in origins:
            began = origins[key].call.location
            note += "; ◆ it began here" if began == row.location else f"; it began at {began}"
        rows[key] = (*key, f"{row.count:,}", f"{row.bytes:,}", note)
    return rows


def _cast_table(rows: Sequence[Sequence[object]]) -> str:
    return table(_CAST_COLUMNS, rows, figures=["count", "bytes"])


def _cells(call: RecordedCall) -> tuple[str, ...]:
    casts = ", ".join([f"{cast.arg}: {cast.source} → {cast.target}" for cast in call.casts])
    inputs, outputs = inputs_text(call), outputs_text(call)
    return call.op_name, call.scope, str(call.location), inputs, outputs, casts


def _clipped(row: Sequence[object]) -> list[str]:
    most = _NOTEBOOK_CELL
    return [cell if len(cell) <= most else cell[: most - 1] + "…" for cell in map(str, row)]


def _data(calls: _Calls, cast_rows: list[RowKey]) -> dict[str, Any]:
    """Return the data that the page's scripts read.

    A loop makes the same call many times, so each distinct call is stored once, as a *kind*. That
    keeps the file small, and the filter only has to search the kinds. ``keys`` has each kind's
    aliases, and the numbers of its rows in the cast summary.
    """
    numbers = {key: number for number, key in enumerate(cast_rows, 1)}
    kinds: dict[tuple[tuple[str, ...], tuple[str, ...], tuple[int, ...]], int] = {}
    rows = []
    for call in calls:
        cells = (*_cells(call), call.location.in_full(), call.render())
        own_rows = tuple([numbers[row_key(call, cast)] for cast in call.casts])
        kind = (cells, tuple(call.op_def.aliases), own_rows)
        rows.append((kinds.setdefault(kind, len(kinds)), call.duration))
    threads = {
        label: [
            (s.start, s.end, s.depth, encodable(s.scope) if s.call is None else s.call)
            for s in spans
        ]
        for label, spans in timeline(calls).items()
    }
    texts = [list(map(encodable, cells)) for cells, _, _ in kinds]
    keys = [(list(map(encodable, aliases)), own_rows) for _, aliases, own_rows in kinds]
    return {"kinds": texts, "keys": keys, "calls": rows, "threads": threads}
