"""Plain text for reports: tables, counts, and a user's names."""

from collections.abc import Iterable, Sequence

from ops.errors import listed

_LISTED = 3


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return aligned columns. Ints are aligned to the right, with thousands separators."""
    cells = [
        [f"{x:,}" if type(x) is int else printable(str(x)) for x in row] for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if rows and type(rows[0][i]) is int else "<" for i in range(len(header))]
    return "\n".join(
        "  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in cells
    )


def printable(text: str) -> str:
    """Return a user's text on one line, with control characters escaped."""
    return text if text.isprintable() else repr(text)[1:-1]


def counted(count: int, noun: str) -> str:
    """Return a phrase such as ``1 call`` or ``1,024 calls``."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(names: Iterable[str]) -> str:
    """List the first few distinct names, and count the others."""
    distinct = list(dict.fromkeys(names))
    more = [f"{len(distinct) - _LISTED} more"] if len(distinct) > _LISTED else []
    return listed(distinct[:_LISTED] + more, "and")
