"""``--import MODULE``, which registers a user's ops before a command looks for them."""

import argparse
import contextlib
import importlib
import sys
import traceback
from importlib.machinery import PathFinder
from pathlib import Path

from pynative.call_site import is_library
from pynative.cli.usage import Parser, UsageError


def read_and_import(parser: Parser, words: list[str]) -> argparse.Namespace:
    """Add the option, parse the command line, and import each module that it names."""
    parser.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="first import a module or a .py file that defines ops; may be repeated",
    )
    options = parser.read(words)
    for each in options.modules:
        with contextlib.redirect_stdout(sys.stderr):  # Its output would corrupt the JSON.
            _import(each)
    return options


def _import(given: str) -> None:
    """Import a file or a module. Like ``python -m``, search the current folder first."""
    path = Path(given).resolve(strict=True) if given.endswith(".py") else None
    name = path.stem if path else given
    sys.path.insert(0, str(path.parent if path else Path.cwd()))
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {given}: {error!r}{_user_line(error)}.") from None
    meant = path or _local_file(name)
    if meant and Path(getattr(module, "__file__", None) or "").resolve() != meant:
        raise UsageError(f"cannot import {given}: another module is named {name}. Rename it.")


def _local_file(name: str) -> Path | None:
    """Return the file of this package or module in the current folder, if there is one."""
    *packages, module = name.split(".")
    spec = PathFinder.find_spec(module, [str(Path.cwd().joinpath(*packages))])
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _user_line(error: BaseException) -> str:
    lines = [
        f", at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame) and not frame.f_globals.get("__name__", "").startswith("importlib")
    ]
    return lines[-1] if lines else ""
