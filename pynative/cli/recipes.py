"""The option ``--recipe``, which several commands share."""

import contextlib
import sys
from collections.abc import Iterator

from pynative.cli.usage import Parser, UsageError
from pynative.context import current_settings
from pynative.debug.tables import printable
from pynative.scopes import autocast


def add_recipe_option(parser: Parser) -> None:
    """Add the option. Its value is a list of words, for ``recipe_from``."""
    parser.add_argument(
        "--recipe",
        metavar="NAME",
        action="append",
        default=[],
        help="quantise linear layers, as with mxfp4. PATTERN=NAME or PATTERN=none may repeat",
    )


def recipe_from(words: list[str]) -> str | dict[str, str | None] | None:
    """Return ``autocast``'s argument. A bare name serves the layers that no pattern covers."""
    names = [each.lower() for each in words if "=" not in each]
    if len(names) > 1:
        raise UsageError("--recipe names two recipes for all layers. Write one as PATTERN=NAME.")
    if len(names) == len(words):
        return names[0] if names else None
    pairs = [each.rsplit("=", 1) for each in words if "=" in each] + [["*", x] for x in names]
    return {pattern: None if name.lower() == "none" else name.lower() for pattern, name in pairs}


@contextlib.contextmanager
def recipe_scope(parser: Parser, scope: autocast) -> Iterator[None]:
    """Open an autocast, and print its recipe's problems, which would otherwise be warnings."""
    with scope:
        policy = current_settings().autocast
        recipes = policy and policy.recipes
        yield
        for problem in recipes.close() if recipes else ():
            print(f"{parser.prog}: {printable(problem)}", file=sys.stderr)
