"""Who made a call: which line of the user's, and whether a debugger did."""

import sys
import warnings
from types import FrameType

from pynative.run_info import Location

_LIBRARIES = ("pynative.", "ops.", "torch.")
_DEBUGGER_STOPS = {
    "trace_dispatch": "bdb.py",  # pdb, ipdb and pudb
    "do_wait_suspend": "pydevd.py",  # VS Code and PyCharm
    "handle_breakpoint_condition": "pydevd.py",
    "handle_breakpoint_expression": "pydevd.py",
}
"""The functions under which a debugger evaluates expressions, each with its file."""
_monitoring = getattr(sys, "monitoring", None)  # From Python 3.12, a debugger may use this.


def is_library(frame: FrameType) -> bool:
    """Whether a frame is the dispatcher's or torch's, and so not the user's."""
    name: str = frame.f_globals.get("__name__", "")
    return name.startswith(_LIBRARIES) or name == "torch"


def users_frame(frame: FrameType) -> FrameType:
    """The innermost frame that is the user's, from this one outwards."""
    while is_library(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def caller(start: FrameType | None = None) -> Location:
    """The user's line, looked for from ``start`` or from here."""
    frame = users_frame(start or sys._getframe(1))
    return Location(frame.f_code.co_filename, frame.f_lineno)


def warn_at_caller(message: str) -> None:
    """Give a warning that names the user's line."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and is_library(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def debugger_depth() -> int:
    """How many times a debugger has stopped this thread without resuming it.

    If this has grown since a tool opened, the debugger is evaluating something, such as ``x.T``
    for its pane of variables. Such a call is not part of the program that the tool watches.
    """
    if not sys.gettrace() and not (_monitoring and _monitoring.get_tool(_monitoring.DEBUGGER_ID)):
        return 0
    depth, frame = 0, sys._getframe().f_back
    while frame is not None:
        file = _DEBUGGER_STOPS.get(frame.f_code.co_name)
        if file is not None and frame.f_code.co_filename.endswith(file):
            depth += 1
        frame = frame.f_back
    return depth
