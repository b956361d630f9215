"""Noticing the ops that an audit cannot follow, since their thread did not inherit its scope."""

import threading
from collections.abc import Callable

from pynative.mode import Mode, observe_everywhere
from pynative.precision.state import Ledger
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import Observer, observing

_ledgers: list[Ledger] = []
_lock = threading.Lock()


def _note_stray_call(info: FrontendOpRunInfo) -> None:
    name = threading.current_thread().name
    reason = f"ops ran in the thread {name!r}, which did not inherit the scopes"
    for ledger in list(_ledgers):
        ledger.add_gap(info.location, reason, once=True)


def start_watching(ledger: Ledger) -> None:
    """From now on, a call that no audit follows is a gap in this ledger."""
    with _lock:
        _ledgers.append(ledger)
        observe_everywhere(_note_stray_call)


def stop_watching(ledger: Ledger) -> None:
    """Undo ``start_watching``."""
    with _lock:
        _ledgers.remove(ledger)
        if not _ledgers:
            observe_everywhere(None)


def following(callback: Observer) -> Callable[[Mode], None]:
    """What a layer does to follow its calls, before and after each kernel. They are no strays."""
    observe = observing(callback, "predict", "execute")

    def apply(mode: Mode) -> None:
        mode.observers = tuple(each for each in mode.observers if each[0] is not _note_stray_call)
        observe(mode)

    return apply
