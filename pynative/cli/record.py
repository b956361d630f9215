"""``pynative record``: run a script inside a recording."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from ops.dtype import float32
from pynative.cli.ranks import finding_rank
from pynative.cli.recipes import add_recipe_option, recipe_from, recipe_scope
from pynative.cli.reports import report_path, saved, show
from pynative.cli.scripts import read_script
from pynative.cli.usage import BAD_INPUT, INTERRUPTED, Parser
from pynative.debug.recording import Recorder
from pynative.debug.tables import counted
from pynative.precision.advice import unmatched_note
from pynative.precision.tools import RECORDING_LIMIT
from pynative.scopes import autocast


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
    parser.add_argument(
        "--values", action="store_true", help="follow the values, for -o FILE.safetensors"
    )
    add_recipe_option(parser)
    options, script = read_script(parser, words)
    path = report_path(options.output, ".html", ".json", ".safetensors")
    if options.values != (path is not None and path.suffix.lower() == ".safetensors"):
        parser.error("--values and -o FILE.safetensors need each other")
    recorder = _recorder(options.values, options.limit)
    stdout = sys.stdout  # The script may redirect it.
    if options.limit < 0:
        parser.error(f"--limit must be 0 or more, not {options.limit}")
    scope: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if recipe := recipe_from(options.recipe):
        policy = autocast(float32, keep_float32=options.keep_float32, recipe=recipe)
        scope = recipe_scope(parser, policy)
    with finding_rank() as rank, scope, recorder as calls:
        try:
            with script.threads_included():
                code = script.run()
        except KeyboardInterrupt:  # It came during the wait for the script's threads.
            code = INTERRUPTED
        if code and options.values:
            recorder.note_failure()
    if script.kept is not None:
        for pattern in [each for each, found in script.kept.is_matched.items() if not found]:
            print(unmatched_note(pattern, script.kept.scopes, is_option=True), file=sys.stderr)
    if not calls and not calls.dropped and script.kept is None and "torch" in sys.modules:
        print(f"{parser.prog}: torch's ops are recorded only with --torch.", file=sys.stderr)

    if path is not None and saved(calls.save, rank.own_path(path), parser):
        count = counted(len(calls), "call")
        name = options.output if rank.count == 1 else rank.own_path(Path(options.output))
        print(f"Saved {count} to {name}. {calls.dropped_note}".rstrip(), file=sys.stderr)
        return code
    # This is also shown if saving failed, so that the run is not lost.
    show(rank.titled(f"{calls}\n\n{calls.casts()}"), stdout)
    return code if path is None else code or BAD_INPUT


def _recorder(has_values: bool, limit: int) -> Any:
    if not has_values:
        return Recorder(limit, all_threads=True)
    from pynative.precision.comparing.recording import ValueRecorder

    return ValueRecorder(limit, all_threads=True)
