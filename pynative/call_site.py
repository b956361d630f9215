"""The user's line that made a call."""

import sys
from types import FrameType

from pynative.run_info import Location

_LIBRARIES = ("pynative.", "ops.", "torch.")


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
