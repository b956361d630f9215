"""The user's line that made a call."""

import sys
from types import CodeType, FrameType

from pynative.run_info import Location

_OURS = ("pynative.", "ops.")


def caller(skip: int = 0, beyond: CodeType | None = None) -> Location:
    """The innermost frame that is not the dispatcher's, past the one that runs ``beyond``.

    ``skip`` frames above this call's are known to be ours. Looking at one is costly.
    """
    try:
        frame: FrameType = sys._getframe(1 + skip)
    except ValueError:  # A thread whose whole body is the op.
        frame = sys._getframe()
    while beyond and frame.f_code is not beyond and frame.f_back:
        frame = frame.f_back
    while frame.f_globals.get("__name__", "").startswith(_OURS) and frame.f_back:
        frame = frame.f_back
    return tuple.__new__(Location, (frame.f_code.co_filename, frame.f_lineno))
