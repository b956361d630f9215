"""The ``pynative`` command. Each subcommand has a file, and errors are printed here."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pynative
from ops.errors import DispatchError
from pynative.cli import audit, compare, convert, definitions, explain, record, table
from pynative.cli.usage import BAD_INPUT, INTERRUPTED, PIPE_CLOSED, Parser, complain, unknown


class Command(NamedTuple):
    """A subcommand. ``run`` adds its arguments to the parser, runs, and returns an exit code."""

    run: Callable[[Parser, list[str]], int]
    summary: str


COMMANDS = {
    "explain": Command(explain.run, "Show what a call would cast, and why, without running it."),
    "ops": Command(definitions.run, "List the ops, or show the definition of one."),
    "table": Command(table.run, "Print a promotion table, or where two of them differ."),
    "record": Command(record.run, "Run a script, and report its calls and casts."),
    "audit": Command(audit.run, "Run a script, and find what 16-bit floats do to its values."),
    "compare": Command(compare.run, "Find where two saved runs diverge, and whether by a bug."),
    "convert": Command(convert.run, "Convert a raw device dump or a .npy file between formats."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = f"pynative {words[0]}" if words and words[0] in COMMANDS else "pynative"
    try:
        try:
            return _run(words)
        finally:
            _flush()
    except BrokenPipeError:
        return PIPE_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except (DispatchError, OSError, MemoryError) as error:
        complain(name, error)
        return BAD_INPUT


def _run(words: list[str]) -> int:
    # argparse's own subparsers cannot take options between positional arguments.
    if not words or words[0].startswith("-"):
        parser = _top_parser()
        parser.parse_args(words[:1])
        parser.print_help()
        return 0
    name, *rest = words
    if name not in COMMANDS:
        raise unknown(name, "a command", COMMANDS)
    run, summary = COMMANDS[name]
    return run(Parser(prog=f"pynative {name}", description=summary), rest)


def _top_parser() -> Parser:
    commands = "\n".join(f"  {name:9}{each.summary}" for name, each in COMMANDS.items())
    parser = Parser(
        prog="pynative",
        usage="%(prog)s COMMAND ...",
        description=f"commands:\n{commands}",
        epilog="Each command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    replay = "compiled replay" if pynative.accelerated else "pure Python"
    version = f"pynative {pynative.__version__} ({replay})"
    parser.add_argument("--version", action="version", version=version)
    return parser


def _flush() -> None:
    """Raise for a closed pipe or a full disk now. At exit, Python would print its own error."""
    if sys.stdout is None or getattr(sys.stdout, "closed", False):
        return
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
