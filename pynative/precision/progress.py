"""The progress line of a tool that runs a function several times."""

import sys


def progress(tool: str, line: str) -> None:
    """On a terminal, replace the previous progress line with this one. An empty line erases it."""
    if sys.stderr is not None and sys.stderr.isatty():
        text = f"{tool}: {line}" if line else ""
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
