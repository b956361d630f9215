"""Notices ops that an audit cannot track, because their thread did not inherit its scope."""

import threading
from collections.abc import Callable

from pynative.mode import Mode, observe_everywhere
from pynative.precision.state import AuditState
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import Observer, observing

_states: list[AuditState] = []
_lock = threading.Lock()


def _note_untracked_call(info: FrontendOpRunInfo) -> None:
    name = threading.current_thread().name
    reason = f"ops ran in the thread {name!r}, which did not inherit the scopes"
    for state in list(_states):
        state.add_gap(info.location, reason, once=True)


def start_watching(state: AuditState) -> None:
    """From now on, add a gap to this state for each call that no audit tracks."""
    with _lock:
        _states.append(state)
        observe_everywhere(_note_untracked_call)


def stop_watching(state: AuditState) -> None:
    """Undo ``start_watching``."""
    with _lock:
        _states.remove(state)
        if not _states:
            observe_everywhere(None)


def following(callback: Observer) -> Callable[[Mode], None]:
    """Return a mode update that observes calls before and after the kernel, as tracked calls."""
    observe = observing(callback, "predict", "execute")

    def apply(mode: Mode) -> None:
        mode.observers = tuple(
            each for each in mode.observers if each[0] is not _note_untracked_call
        )
        observe(mode)

    return apply
