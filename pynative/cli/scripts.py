"""Running a user's script as ``python script.py`` would."""

import argparse
import builtins
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import attrs

from pynative.cli.usage import Parser


@attrs.frozen
class Script:
    """A script that has been read, with its arguments."""

    argv: list[str]
    source: bytes

    def run(self) -> int:
        """Run it as ``__main__``, print what Python would if it fails, and return its exit code.

        The process stays the script's afterwards, since its threads and exit handlers still run.
        """
        path = Path(self.argv[0]).absolute()
        module = sys.modules["__main__"] = ModuleType("__main__")
        vars(module).update(
            __file__=str(path),
            __cached__=None,
            __builtins__=builtins,
            __loader__=SourceFileLoader("__main__", str(path)),
        )
        sys.argv = list(self.argv)
        if not sys.flags.safe_path:
            sys.path[:1] = [str(path.resolve().parent)]
        try:
            exec(compile(self.source, path, "exec", dont_inherit=True), vars(module))
        except SystemExit as stop:
            if isinstance(stop.code, int | None):
                return stop.code or 0
            print(stop.code, file=sys.stderr)
            return 1
        except BaseException as error:
            scripts_frames = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(scripts_frames), scripts_frames)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return 0


def read_script(parser: Parser, words: list[str]) -> tuple[argparse.Namespace, Script]:
    """Parse ``[OPTION...] SCRIPT [ARG...]``. Whatever follows the script's name is its own."""
    parser.usage = "%(prog)s [OPTION...] SCRIPT [ARG...]"
    parser.add_argument(
        "argv", metavar="SCRIPT [ARG...]", nargs=argparse.REMAINDER, help="as given to python"
    )
    options = parser.parse_args(words)
    argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv:
        parser.error("name a script to run")
    return options, Script(argv, Path(argv[0]).read_bytes())
