"""Opens a debugger's prompt beside a run-info, in a terminal, an IDE or a notebook."""

import inspect
import os
import pdb
import sys
from collections.abc import Callable
from types import FrameType, TracebackType

from pynative.call_site import users_frame
from pynative.debug.vscode import stop_in_users_frame
from pynative.run_info import FrontendOpRunInfo


def stop(info: FrontendOpRunInfo) -> FrontendOpRunInfo:
    """Enter the debugger: VS Code's in the user's frame, and any other in this frame."""
    pn = sys.modules["pynative"]  # noqa: F841  For the prompt, as in `info.result = pn.ones(2)`.
    if _is_debugpys(sys.breakpointhook) and sys.modules["debugpy"].is_client_connected():
        stop_in_users_frame(info)
    else:
        _opener()()
    return info  # `p info` shows the call, `up` leads to your line, and `c` goes on.


def _is_debugpys(hook: object) -> bool:
    return getattr(hook, "__name__", "") == "debugpy_breakpointhook"


def _opener() -> Callable[[], object]:
    """Return ``breakpoint``, or a substitute if it would open a plain pdb or nothing at all."""
    hook = sys.breakpointhook
    # A Jupyter kernel imports debugpy, whose hook does nothing while no IDE is attached.
    if _is_debugpys(hook):
        hook = sys.__breakpointhook__
    is_replaced = (
        hook is not sys.__breakpointhook__
        or os.environ.get("PYTHONBREAKPOINT")
        or not inspect.isbuiltin(breakpoint)
        or pdb.set_trace.__module__ not in ("pdb", "IPython.core.debugger")  # pytest replaces it.
    )
    if not is_replaced:
        return _new_pdb().set_trace
    return breakpoint if hook is sys.breakpointhook else hook


def _new_pdb() -> pdb.Pdb:
    class Pdb(pdb.Pdb):  # Defined late, because Jupyter replaces pdb.Pdb with IPython's.
        def get_stack(
            self, frame: FrameType | None, traceback: TracebackType | None
        ) -> tuple[list[tuple[FrameType, int]], int]:
            """Hide the frames between ``stop`` and the user's code, so one ``up`` reaches it."""
            stack, current = super().get_stack(frame, traceback)
            if frame is None or frame.f_code is not stop.__code__:
                return stack, current
            users = [each for each, _ in stack].index(users_frame(frame))
            return [*stack[: users + 1], *stack[current:]], users + 1

    return Pdb()
