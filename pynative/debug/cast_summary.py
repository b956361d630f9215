"""The implicit casts of a recording, by source line."""

from collections import Counter
from collections.abc import Iterable

import attrs

from ops.device import Device
from ops.dtype import Int, Kind, Number, bfloat16, float16, float32, float64, int_range, real_part
from ops.formats import Format
from ops.spec import element_count
from pynative.debug.tables import table
from pynative.run_info import FrontendOpRunInfo, Location

_FLOAT_BITS = {float16: (5, 11), bfloat16: (8, 8), float32: (8, 24), float64: (11, 53)}
"""The bits of the exponent, and the digits of precision."""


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
    """The size of all that it made. A Parameter counts each time, though its cast is kept."""

    @property
    def note(self) -> str:
        """What to beware of, if anything."""
        source, target = self.source, self.target
        if not isinstance(source, Number) or not isinstance(target, Number):
            return ""
        was_double, is_double = real_part(source) is float64, real_part(target) is float64
        notes = {
            "upcast to float64": is_double and not was_double,
            "can lose values": not holds_every(target, source),
        }
        return ", ".join(note for note, applies in notes.items() if applies)


class CastSummary(tuple[CastRow, ...]):
    """Rows, costliest first. It prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        rows = [
            (r.location, r.op_name, r.arg, f"{r.source} -> {r.target}", r.count, r.bytes, r.note)
            for r in self
        ]
        header = ("line", "op", "argument", "cast", "count", "bytes", "note")
        return table(header, rows) if rows else "No implicit casts."


def summarise_casts(calls: Iterable[FrontendOpRunInfo]) -> CastSummary:
    """Count the casts of calls, and the bytes that they made."""
    counts: Counter[
        tuple[Location, str, str, Number | Format | Device, Number | Format | Device]
    ] = Counter()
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


def holds_every(target: Number, source: Number) -> bool:
    """Whether every value of ``source`` survives a cast to ``target``."""
    if source.category is Kind.BOOL or target.category < source.category:
        return source.category is Kind.BOOL
    if target.category is Kind.INT:
        (low, high), (least, most) = int_range(source), int_range(target)
        return least <= low and high <= most
    exponent, digits = _FLOAT_BITS[real_part(target)]
    if source.category is Kind.INT:
        return source.nbits - isinstance(source, Int) <= digits
    own_exponent, own_digits = _FLOAT_BITS[real_part(source)]
    return own_exponent <= exponent and own_digits <= digits
