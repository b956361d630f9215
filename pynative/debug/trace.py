"""A recording on a time axis, and its file in the Chrome trace format."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from pynative.debug.calls import RecordedCall
from pynative.debug.markup import encodable

FORMAT = "pynative-trace"
VERSION = 1


@attrs.define
class Span:
    """A call, or a run of consecutive calls in one scope. Times are in nanoseconds."""

    scope: str
    start: int
    end: int
    depth: int
    """The number of spans that enclose this span."""
    call: int | None = None
    """The call's index in the recording. None for a scope."""


def timeline(calls: Sequence[RecordedCall]) -> dict[str, list[Span]]:
    """Return each thread's spans by label, outer before inner, timed from the first call."""
    origin = min((call.started for call in calls), default=0)
    threads = defaultdict(list)
    # A call that a kernel makes is recorded before the call around it, which finishes later.
    for index, call in sorted(enumerate(calls), key=lambda c: (c[1].started, -c[1].duration)):
        threads[call.thread].append((index, call))
    return {f"thread {name}": _nest(own, origin) for name, own in threads.items()}


def _nest(calls: Iterable[tuple[int, RecordedCall]], origin: int) -> list[Span]:
    """Return one thread's spans, which nest and never cross, as trace viewers require."""
    spans: list[Span] = []
    stack: list[Span] = []
    for index, call in calls:
        start = call.started - origin
        end = start + call.duration
        scopes = list(itertools.accumulate(call.scope.split("."), "{}.{}".format))
        running = [span.depth for span in stack if span.call is not None and span.end > start]
        keep = running[-1] + 1 if running else 0
        while keep < len(stack) and stack[keep].call is None and stack[keep].scope in scopes:
            keep += 1
        del stack[keep:]
        entered = {"", *(span.scope for span in stack)}
        for span in stack:
            span.end = max(span.end, end)
        for scope in scopes:
            if scope not in entered:
                stack.append(Span(scope, start, end, len(stack)))
        stack.append(Span(call.scope, start, end, len(stack), index))
        spans += stack[keep:]
    return spans


def inputs_text(call: RecordedCall) -> str:
    """Return the specs of a call's operands, as they were given."""
    return ", ".join([str(operand.given) for operand in call.operands])


def outputs_text(call: RecordedCall) -> str:
    """Return the specs of a call's outputs."""
    return ", ".join(map(str, call.out_specs or ()))


def trace_json(calls: Sequence[RecordedCall], dropped_note: str) -> str:
    """Return the recording as a Chrome trace, with a complete event for each call and scope."""
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    about = encode({"format": FORMAT, "version": VERSION, "dropped": dropped_note})
    events = ",\n".join(map(encode, _events(calls)))
    return f'{{"traceEvents":[\n{events}\n],"displayTimeUnit":"ns","otherData":{about}}}\n'


def _events(calls: Sequence[RecordedCall]) -> Iterator[dict[str, Any]]:
    yield {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "pynative"}}
    # Threads are numbered afresh: the system's ids do not fit the 32 bits that viewers allow.
    for tid, (label, spans) in enumerate(timeline(calls).items(), start=1):
        yield {"name": "thread_name", "ph": "M", "pid": 1, "tid": tid, "args": {"name": label}}
        for span in spans:
            if span.call is None:
                what: dict[str, Any] = {"name": encodable(span.scope), "cat": "scope"}
            else:
                call = calls[span.call]
                what = {"name": encodable(call.op_name), "cat": "op", "args": _args(call)}
            start, end = _microseconds(span.start), _microseconds(span.end)
            when = {"ts": start, "dur": end - start}
            yield what | when | {"ph": "X", "pid": 1, "tid": tid}


def _microseconds(nanoseconds: int) -> float:
    """Round to 1/1024 µs, so that a viewer's ``ts + dur`` is exact and stays inside the scope."""
    return round(nanoseconds * 1.024) / 1024


def _args(call: RecordedCall) -> dict[str, Any]:
    return {
        "location": encodable(call.location.in_full()),
        "scope": encodable(call.scope),
        "inputs": inputs_text(call),
        "outputs": outputs_text(call),
        "casts": [
            encodable(f"{cast.arg}: {cast.source} -> {cast.target} ({cast.stage}: {cast.reason})")
            for cast in call.casts
        ],
    }
