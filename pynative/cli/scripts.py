"""Running a user's script as ``python script.py`` or ``python -m module`` would."""

import argparse
import builtins
import contextlib
import functools
import importlib.util
import itertools
import os
import runpy
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import attrs

from pynative.cli.usage import INTERRUPTED, Parser
from pynative.debug.tables import printable

if TYPE_CHECKING:
    from pynative.torch.kept_modules import ScriptPatterns


@attrs.frozen
class Script:
    """A script that has been read, or a module that has been found, with its arguments."""

    argv: list[str]
    path: str
    start: Callable[[], object]
    bridge: contextlib.AbstractContextManager[None]
    """What follows torch's ops, with --torch."""
    kept: "ScriptPatterns | None"
    """What applies --keep-float32 to torch's modules, with --torch."""

    def run(self) -> int:
        """Run it as ``__main__``, print what Python would if it fails, and return its exit code.

        The process stays the script's afterwards, since its threads and exit handlers still run.
        """
        parent = os.getpid()
        code = self._exit_code()
        if os.getpid() != parent:  # A child that it forked has ended, and gets no report.
            sys.exit(code)
        return code

    @contextlib.contextmanager
    def threads_included(self) -> Iterator[None]:
        """Follow torch's ops in the threads that the script starts, and wait for those threads."""
        start, before = threading.Thread.start, threading.enumerate()

        def start_with_bridge(thread: Any) -> None:
            thread.run = functools.partial(_run_inside, self.bridge, thread.run)
            start(thread)

        def are_running() -> bool:
            return any(not each.daemon and each not in before for each in threading.enumerate())

        try:
            threading.Thread.start = start_with_bridge  # type: ignore[method-assign, assignment]
            yield
            if are_running():
                # This is Python's own wait at exit. A join would hang on a pool's idle workers.
                threading._shutdown()  # type: ignore[attr-defined]
                if are_running():  # From Python 3.13, a Ctrl-C ends that wait and is not raised.
                    raise KeyboardInterrupt
        finally:
            threading.Thread.start = start  # type: ignore[method-assign]

    def _exit_code(self) -> int:
        sys.argv = list(self.argv)
        try:
            with self.bridge:
                self.start()
        except SystemExit as stop:
            if isinstance(stop.code, int | None):
                return stop.code or 0
            print(stop.code, file=sys.stderr)
            return 1
        except BaseException as error:
            scripts_frames = error.__traceback__
            while scripts_frames and scripts_frames.tb_frame.f_globals is globals():
                scripts_frames = scripts_frames.tb_next
            sys.excepthook(type(error), error.with_traceback(scripts_frames), scripts_frames)
            return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0


def _run_inside(scope: contextlib.AbstractContextManager[None], run: Callable[[], None]) -> None:
    with scope:
        run()


def _run_file(path: Path, source: bytes) -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(
        __file__=str(path),
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", str(path)),
    )
    if not sys.flags.safe_path:
        sys.path[:1] = [str(path.resolve().parent)]
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def _find_module(parser: Parser, name: str) -> str:
    """The file of a module's outermost package. Looking deeper would run that package unseen."""
    if not sys.flags.safe_path:
        sys.path[:1] = [str(Path.cwd())]
    outermost = name.partition(".")[0]
    spec = importlib.util.find_spec(outermost) if outermost not in ("", "__main__") else None
    if spec is None:
        parser.error(f"there is no module named {name!r}")
    return spec.origin or name


def _torch_bridge(
    parser: Parser, patterns: list[str], emulates_cuda: bool
) -> "tuple[contextlib.AbstractContextManager[None], ScriptPatterns]":
    try:
        from pynative.torch import emulate_cuda
        from pynative.torch.kept_modules import ScriptPatterns
        from pynative.torch.wrapping import bridged
    except ImportError as error:
        parser.error(str(error))
    kept = ScriptPatterns(tuple(patterns))
    bridge = emulate_cuda() if emulates_cuda else bridged(None)
    bridge.script = kept
    return bridge, kept


def _note_misplaced_options(parser: Parser, words: list[str], arguments: list[str]) -> None:
    """Say so if the script's ``arguments``, which end ``words``, include options of ours."""
    ours: list[str] = []
    theirs: list[str] = []
    remaining = iter(arguments)
    for word in remaining:
        name, equals, _ = word.partition("=")
        action = parser.options.get(name)
        if word == "--":
            theirs += [word, *remaining]
        elif action is None or action.dest in ("help", "module"):  # Scripts have a --help too.
            theirs.append(word)
        else:
            ours += [word, *itertools.islice(remaining, 0 if equals or action.nargs == 0 else 1)]
    if ours:
        *options, script = words[: len(words) - len(arguments)]
        target = [options.pop(), script] if options[-1:] == ["-m"] else [script]
        line = (
            f"{parser.prog}: the script gets {shlex.join(ours)}, like all that follows its name. "
            f"If you meant that for pynative, run: "
            f"{parser.prog} {shlex.join([*options, *ours, *target, *theirs])}"
        )
        print(printable(line), file=sys.stderr)


def read_script(parser: Parser, words: list[str]) -> tuple[argparse.Namespace, Script]:
    """Parse ``[OPTION...] (SCRIPT | -m MODULE) [ARG...]``. The ARGs are the script's own."""
    parser.usage = "%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARG...]"
    parser.add_argument("--torch", action="store_true", help="follow PyTorch's ops too")
    parser.add_argument("--cuda", action="store_true", help="like --torch, and emulate a GPU")
    parser.add_argument(
        "--keep-float32",
        metavar="PATTERN",
        action="append",
        default=[],
        help="run the modules whose path matches in float32; may repeat",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARG...]")
    parser.add_argument(
        "argv", metavar="SCRIPT [ARG...]", nargs=argparse.REMAINDER, help="as given to python"
    )
    options = parser.parse_args(words)
    start: Callable[[], object]
    options.torch |= options.cuda
    bridge: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    kept = None
    # With --autocast or --recipe, the patterns may be meant for the scopes of pynative's own ops.
    has_policy = getattr(options, "autocast", None) or getattr(options, "recipe", None)
    if options.torch or (options.keep_float32 and not has_policy):
        bridge, kept = _torch_bridge(parser, options.keep_float32, options.cuda)
    if options.module:
        argv, name = options.module + options.argv, options.module[0]  # argparse parts them at --.
        start = functools.partial(runpy.run_module, name, run_name="__main__", alter_sys=True)
        path = _find_module(parser, name)
    else:
        argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
        if not argv:
            parser.error("name a script to run, or a module after -m")
        file = Path(argv[0])
        path, start = str(file), functools.partial(_run_file, file.absolute(), file.read_bytes())
    if "--" not in words[: -len(argv)]:
        _note_misplaced_options(parser, words, argv[1:])
    return options, Script(argv, path, start, bridge, kept)
