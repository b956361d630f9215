"""``pynative audit``: run a script under the precision audit."""

import contextlib
import sys
import threading

import attrs

from pynative.cli.names import dtype_named
from pynative.cli.ranks import finding_rank, leave_together
from pynative.cli.recipes import add_recipe_option, recipe_from, recipe_scope
from pynative.cli.reports import report_path, saved, show
from pynative.cli.scripts import read_script
from pynative.cli.usage import BAD_INPUT, Parser
from pynative.precision.advice import CommandOptions
from pynative.precision.auditor import Auditor
from pynative.precision.criteria import Criteria
from pynative.precision.findings import Condition
from pynative.precision.tools import checked_rtol
from pynative.run_info import Location
from pynative.scopes import autocast


def run(parser: Parser, words: list[str]) -> int:
    """Run the script, print a report even if the script fails, and return its exit code."""
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="also save a .html page or .json data"
    )
    parser.add_argument("--autocast", metavar="DTYPE", help="run the whole script under autocast")
    parser.add_argument("--level", choices=["auto", "all"], help="--autocast's level (auto)")
    add_recipe_option(parser)
    parser.add_argument("--rtol", type=float, help="the relative error that a result may have")
    parser.add_argument("--check", action="store_true", help="exit with 1 unless the report is ok")
    parser.epilog = (
        "A script has no result, so a finding is harmful if it changes a value that the script "
        "reads or prints, or a tensor that no later op uses."
    )
    options, script = read_script(parser, words)
    path = report_path(options.output, ".html", ".json")
    scope: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if options.autocast or options.recipe:
        policy = autocast(
            dtype_named(options.autocast or "float32"),
            level=options.level or "auto",
            keep_float32=options.keep_float32,
            recipe=recipe_from(options.recipe),
        )
        scope = recipe_scope(parser, policy)
    elif options.level:
        parser.error("--level needs --autocast")
    criteria = Criteria(rtol=None if options.rtol is None else checked_rtol(options.rtol))
    stdout, auditor = sys.stdout, Auditor(Location(script.path, 1), criteria)
    before = threading.enumerate()
    with finding_rank() as rank, scope, auditor.noting_other_threads, auditor:
        code = script.run()
    for thread in threading.enumerate():
        if not thread.daemon and thread not in before:
            reason = f"the thread {thread.name!r} was still alive when the script ended"
            auditor.state.add_gap(auditor.state.location, reason)
    if code:
        reason = "the script failed, so the rest of it was not audited"
        auditor.state.add_gap(auditor.state.location, reason, Condition.TESTED)
    if script.kept is not None:
        auditor.note_kept_modules(script.kept.is_matched, script.kept.has_overridden_autocast)
    given = CommandOptions(tuple(options.keep_float32), has_autocast=bool(options.autocast))
    report = attrs.evolve(auditor.conclude(None, has_returned=False), command=given)
    show(rank.titled(str(report)), stdout)
    if path is not None and not saved(report.save, rank.own_path(path), parser):
        return code or BAD_INPUT
    if options.check and not code:
        leave_together(rank, is_failing=not report.ok)
    return code or int(options.check and not report.ok)
