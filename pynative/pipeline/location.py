"""The user's line that made a call."""

import sys
from types import FrameType

from pynative.run_info import Location

_OURS = ("pynative.", "ops.")


def caller(start: FrameType | None = None) -> Location:
    """The innermost frame that is not the dispatcher's, from ``start`` or from here."""
    frame = start or sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(_OURS) and frame.f_back:
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)
