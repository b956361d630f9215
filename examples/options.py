"""The command-line options that the examples of whole models share."""

import argparse
from collections.abc import Sequence


def parse_with_autocast(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, example_scopes: str
) -> argparse.Namespace:
    """Add --autocast and --keep-float32 to a parser, and parse the arguments."""
    parser.add_argument("--autocast", choices=["float16", "bfloat16"], help="mixed precision")
    parser.add_argument(
        "--keep-float32",
        action="append",
        default=[],
        metavar="SCOPE",
        help=f"a scope to keep in float32 under --autocast, such as {example_scopes}",
    )
    args = parser.parse_args(argv)
    if args.keep_float32 and not args.autocast:
        parser.error("--keep-float32 needs --autocast")
    return args
