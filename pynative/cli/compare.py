"""``pynative compare``: compare two saved runs."""

import sys

from pynative.cli.reports import show
from pynative.cli.usage import Parser
from pynative.precision.tools import compare


def run(parser: Parser, words: list[str]) -> int:
    """Print the comparison, and return 1 unless it is ok."""
    parser.add_argument("reference", help="the run that is taken to be right")
    parser.add_argument("candidate", help="the run that is checked")
    parser.epilog = (
        "Save each run with: pynative record --values -o FILE.safetensors SCRIPT. The exit code is "
        "1 unless the results are identical, or differ only by rounding."
    )
    options = parser.read(words)
    result = compare(options.reference, options.candidate)
    show(str(result), sys.stdout)
    return int(not result.ok)
