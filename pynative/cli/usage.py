"""Parses options, and reports a bad command line as a one-line error."""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ops.errors import DispatchValueError, listed, shown, suggest
from pynative.debug.tables import printable
from pynative.writing import suffix_rule

BAD_INPUT = 2
"""The exit code for bad input, the same as argparse's."""

INTERRUPTED, PIPE_CLOSED = 130, 141
"""The exit codes that a shell reports for a program that SIGINT or SIGPIPE has ended."""

_NEGATIVE = re.compile(r"-([\d.]|inf|nan)", re.IGNORECASE)


class UsageError(DispatchValueError):
    """A command line that cannot be carried out."""


class Parser(argparse.ArgumentParser):
    """A parser that raises instead of printing its usage, and suggests a fix for a typo."""

    def __init__(self, **settings: Any) -> None:
        self.options: dict[str, argparse.Action] = {}
        # An abbreviation that works today would break when an option is added.
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        """Add an argument as argparse does, and list an option's names in ``options``."""
        action = super().add_argument(*names, **settings)
        self.options |= dict.fromkeys(action.option_strings, action)
        return action

    def error(self, message: str) -> NoReturn:
        """Raise a ``UsageError`` for the command line."""
        stray = re.match(r"unrecognized arguments: (--[^\s=]+)", message)
        hint = suggest(stray[1], self.options) if stray else ""
        if stray:
            message = f"there is no option {stray[1]}"
        raise UsageError(f"{message}.{hint or f' See {self.prog} --help.'}")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Parse options and positional arguments in any order."""
        # argparse would take -1e-3 for an option, but never a word that starts with a space.
        return self.parse_intermixed_args(
            [f" {word}" if _NEGATIVE.match(word) else word for word in words]
        )


def unknown(word: str, what: str, known: Iterable[str]) -> UsageError:
    """Return the error for a word that is not in ``known``."""
    names = list(known)
    hint = suggest(word, names) or f" There are {listed(names, 'and')}."
    return UsageError(f"{shown(word)} is not {what}.{hint}")


def output_path(name: str, *suffixes: str) -> Path:
    """Check a file to write before any work is done, and return its absolute path."""
    if Path(name).suffix.lower() not in suffixes:
        raise UsageError(f"cannot write {name}: its name must {suffix_rule(suffixes)}.")
    path = Path(os.path.realpath(name))
    # Outputs are renamed into place, which would replace a device or a pipe.
    if name.endswith(("/", os.sep)) or (Path(name).exists() and not path.is_file()):
        raise UsageError(f"cannot write {name}: it is not a regular file. Name a file.")
    if not path.parent.is_dir():
        hint = _near(Path(name).parent) or " Make it first."
        raise UsageError(f"cannot write {name}: there is no folder {Path(name).parent}.{hint}")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise UsageError(f"cannot write {name}: permission denied. Choose another place.")
    return path


def complain(command: str, error: Exception) -> None:
    """Print an error on stderr, as one line."""
    message = str(error) or "there is not enough memory."
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}."
        if error.filename is not None:
            message = f"{error.filename}: {message}"
            if isinstance(error, FileNotFoundError):
                message += _near(Path(error.filename)) or " Check the path."
    message = message.removeprefix(f"{command.split()[-1]}: ")  # A function of the same name.
    print(f"{command}: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


def _near(missing: Path) -> str:
    try:
        return suggest(missing.name, [each.name for each in missing.parent.iterdir()])
    except OSError:
        return ""
