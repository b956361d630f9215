"""The implicit casts of a recording, by source line."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs

from ops.device import Device
from ops.dtype import Number, complex128, float64, holds_every
from ops.formats import Format
from ops.recipes import Quantization
from ops.spec import element_count
from pynative.debug.tables import table
from pynative.return_types import return_type
from pynative.run_info import Cast, FrontendOpRunInfo, Location

RowKey = tuple[Location, str, str, Any, Any]


@return_type
@attrs.frozen
class CastRow:
    """One cast of one argument on one line, however often it ran."""

    location: Location
    op_name: str
    arg: str
    source: Number | Format | Device
    target: Number | Format | Device | Quantization
    count: int
    bytes: int
    """The total size of the results. A Parameter counts each time, though its cast is cached."""

    @property
    def note(self) -> str:
        """A warning about the cast, or an empty string."""
        source, target = self.source, self.target
        if isinstance(target, Quantization):
            return f"can lose values: the {target.role}, along axis {target.axis}"
        if not isinstance(source, Number) or not isinstance(target, Number):
            return ""
        notes = {
            "upcast to float64": is_upcast_to_float64(source, target),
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


def is_upcast_to_float64(source: object, target: object) -> bool:
    """Whether a cast goes from a narrower dtype to float64 or complex128."""
    return target in (float64, complex128) and source not in (float64, complex128)


def row_key(call: FrontendOpRunInfo, cast: Cast) -> RowKey:
    """The fields that the casts of one row share."""
    return call.location, call.op_name, cast.arg, cast.source, cast.target


def summarise_casts(calls: Iterable[FrontendOpRunInfo]) -> CastSummary:
    """Count the calls' casts, and the bytes that the casts produced."""
    counts: Counter[RowKey] = Counter()
    made = counts.copy()
    for call in calls:
        specs = {each.name: each.spec for each in call.operands} if call.casts else {}
        for cast in call.casts:
            spec = specs[cast.arg]
            dtype = cast.target if isinstance(cast.target, Number) else spec.dtype
            key = row_key(call, cast)
            counts[key] += 1
            bits = cast.target.recipe.bits if isinstance(cast.target, Quantization) else dtype.nbits
            made[key] += int((element_count(spec.device_shape) or 0) * bits) // 8
    return CastSummary(CastRow(*key, counts[key], size) for key, size in made.most_common())
