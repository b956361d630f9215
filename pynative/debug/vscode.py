"""Stops debugpy, the debugger of VS Code, in the user's frame.

``breakpoint()`` would stop in this package, which debugpy skips when ``justMyCode`` is on. debugpy
has no public function that stops in an outer frame, so this file calls pydevd, which is its engine.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from pynative.call_site import is_library
from pynative.run_info import FrontendOpRunInfo


def stop_in_users_frame(info: FrontendOpRunInfo) -> None:
    """Wait until the user continues, in the innermost frame that is theirs and is not hidden."""
    debugger = sys.modules["pydevd"].get_global_debugger()
    frame = inspect.currentframe()
    while frame is not None and (is_library(frame) or _is_hidden(debugger, frame)):
        frame = frame.f_back
    if frame is None:  # As in a worker thread that runs only a library's code.
        # debugpy takes a file that is not in site-packages for the user's.
        code = compile("sys._getframe()", Path.cwd() / "break_on", "eval")
        frame = eval(code, {"sys": sys})
    debugpy, thread = sys.modules["debugpy"], threading.current_thread()
    debugpy.trace_this_thread(True)  # From Python 3.12, this creates the state of a new thread.
    debugpy.trace_this_thread(False)  # Or else the code that the user evaluates would stop too.
    try:
        with _extra_variable(frame, info):
            debugger.set_suspend(thread, sys.modules["pydevd"].CMD_SET_BREAK)
            debugger.do_wait_suspend(thread, frame, "line", None)
    finally:
        debugpy.trace_this_thread(True)


def _is_hidden(debugger: Any, frame: FrameType) -> bool:
    if debugger.get_file_type(frame) == debugger.PYDEV_FILE:
        return True
    is_filtering = debugger.is_files_filter_enabled
    return bool(
        is_filtering and debugger.apply_files_filter(frame, frame.f_code.co_filename, False)
    )


@contextlib.contextmanager
def _extra_variable(frame: FrameType, value: object) -> Iterator[None]:
    """Give a frame the variable ``info``, with underscores added until the name is free."""
    code, name = frame.f_code, "info"
    own = [*code.co_varnames, *code.co_cellvars, *code.co_freevars]
    taken = {*frame.f_globals, *(own if code.co_flags & inspect.CO_OPTIMIZED else frame.f_locals)}
    while name in taken:
        name += "_"
    frame.f_locals[name] = value
    try:
        yield
    finally:
        with contextlib.suppress(KeyError, TypeError):  # Python 3.13.0 cannot delete a local.
            del frame.f_locals[name]
