"""``pynative record``: run a script inside a recording."""

import contextlib
import sys
from pathlib import Path
from typing import TextIO

from pynative.cli.scripts import read_script
from pynative.cli.usage import REFUSED, Parser, UsageError, complain, output_path
from pynative.debug.recording import Recording
from pynative.debug.tools import RECORDING_LIMIT, record

_SUFFIXES = (".html", ".json")


def run(parser: Parser, words: list[str]) -> int:
    """Run the script, report however it ends, and return its exit code."""
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="save a .html page or a .json trace; do not print"
    )
    parser.add_argument(
        "--limit",
        metavar="N",
        type=int,
        default=RECORDING_LIMIT,
        help="calls to keep (%(default)s)",
    )
    options, script = read_script(parser, words)
    path = None
    if options.output is not None:
        if Path(options.output).suffix.lower() not in _SUFFIXES:
            raise UsageError(f"cannot write {options.output}: end its name in .html or .json.")
        output_path(options.output)
        path = Path(options.output).absolute()  # The script may change the folder.

    stdout = sys.stdout  # It may also redirect this.
    with record(limit=options.limit) as calls:
        code = script.run()

    if path is not None:
        try:
            calls.save(path)
        except OSError as error:  # Print the report, rather than lose the run.
            complain(parser.prog, error)
            code = code or REFUSED
        else:
            saved = (
                f"Saved {len(calls):,} call{'' if len(calls) == 1 else 's'} to {options.output}."
            )
            print(f"{saved} {calls.dropped_note}".rstrip(), file=sys.stderr)
            return code
    _report(calls, stdout)
    return code


def _report(calls: Recording, stream: TextIO | None) -> None:
    if stream is None or not _is_open(stream):
        stream = sys.stderr
    with contextlib.suppress(AttributeError, ValueError):  # What the script wrote comes first.
        sys.stdout.flush()
    encoding = stream.encoding or "utf-8"
    text = f"{calls}\n\n{calls.casts()}".encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=stream, flush=True)


def _is_open(stream: TextIO) -> bool:
    try:
        return not stream.closed
    except ValueError:  # The script has detached its buffer, to wrap it in another encoding.
        return False
