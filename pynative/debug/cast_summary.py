"""The implicit casts of a recording, by source line."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs

from ops.device import Device
from ops.dtype import Number, float64, holds_every, real_part
from ops.formats import Format
from ops.spec import element_count
from pynative.debug.tables import table
from pynative.return_types import return_type
from pynative.run_info import FrontendOpRunInfo, Location


@return_type
@attrs.frozen
class CastRow:
    """One cast of one argument on one line, however often it ran."""

    location: Location
    op_name: str
    arg: str
    source: Number | Format | Device
    target: Number | Format | Device
    count: int
    bytes: int
    """The total size of the results. A Parameter counts each time, though its cast is cached."""

    @property
    def note(self) -> str:
        """A warning about the cast, or an empty string."""
        source, target = self.source, self.target
        if not isinstance(source, Number) or not isinstance(target, Number):
            return ""
        was_double, is_double = real_part(source) is float64, real_part(target) is float64
        notes = {
            "upcast to float64": is_double and not was_double,
            "can lose values": not holds_every(target, source),
        }
        return ", ".join(note for note, applies in notes.items() if applies)


@return_type
class CastSummary(tuple[CastRow, ...]):
    """The rows, costliest first. A summary prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        rows = [
            (r.location, r.op_name, r.arg, f"{r.source} -> {r.target}", r.count, r.bytes, r.note)
            for r in self
        ]
        header = ("line", "op", "argument", "cast", "count", "bytes", "note")
        return table(header, rows) if rows else "No implicit casts."


def summarise_casts(calls: Iterable[FrontendOpRunInfo]) -> CastSummary:
    """Count the calls' casts, and the bytes that the casts produced."""
    counts: Counter[tuple[Location, str, str, Any, Any]] = Counter()
    made = counts.copy()
    for call in calls:
        specs = {each.name: each.spec for each in call.operands} if call.casts else {}
        for cast in call.casts:
            spec = specs[cast.arg]
            dtype = cast.target if isinstance(cast.target, Number) else spec.dtype
            key = (call.location, call.op_name, cast.arg, cast.source, cast.target)
            counts[key] += 1
            made[key] += (element_count(spec.device_shape) or 0) * dtype.nbits // 8
    return CastSummary(CastRow(*key, counts[key], size) for key, size in made.most_common())
