"""Notices ops that a tool cannot track, because their thread did not inherit its scope."""

import threading
from typing import Any

from pynative.context import Call, Interceptor, Proceed
from pynative.precision.findings import Gap


class Tracking(Interceptor):
    """The base of the interceptors whose calls are not reported by ``OtherThreads``."""


class OtherThreads(Interceptor):
    """A process-wide interceptor, which lists a gap for each thread with untracked calls."""

    def __init__(self) -> None:
        self.gaps: dict[str, Gap] = {}

    def call(self, call: Call, proceed: Proceed) -> Any:
        name = threading.current_thread().name
        is_tracked = any(isinstance(each, Tracking) for each in call.context.stack.interceptors)
        if not is_tracked and name not in self.gaps:
            reason = f"ops ran in the thread {name!r}, which did not inherit the scopes"
            self.gaps[name] = Gap(call.info.location, reason)
        return proceed(call)
