"""``pynative audit``: run a script under the precision audit."""

import contextlib
import sys

from pynative.cli.names import dtype_named
from pynative.cli.reports import report_path, saved, show
from pynative.cli.scripts import read_script
from pynative.cli.usage import REFUSED, Parser
from pynative.debug.audit.auditor import Auditor
from pynative.debug.audit.running import conclude
from pynative.scopes import autocast


def run(parser: Parser, words: list[str]) -> int:
    """Run the script, report however it ends, and return its exit code."""
    parser.add_argument("-o", "--output", metavar="FILE", help="also save a .html page")
    parser.add_argument("--autocast", metavar="DTYPE", help="run the whole script under autocast")
    parser.epilog = (
        "A script has no result, so a finding is harmful if it changes a value that the script "
        "reads or prints, or a tensor that no later op uses."
    )
    options, script = read_script(parser, words)
    path = report_path(options.output, ".html")
    scope = (
        autocast(dtype_named(options.autocast)) if options.autocast else contextlib.nullcontext()
    )
    stdout, auditor = sys.stdout, Auditor()
    with scope, auditor:
        code = script.run()
    report = conclude(auditor, None)
    show(str(report), stdout)
    return code if path is None or saved(report.save, path, parser) else code or REFUSED
