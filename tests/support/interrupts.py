"""Interrupting a call at each function entry, which is where Python delivers a signal."""

import itertools
import sys

import numpy as np

import pynative as pn
from pynative.context import PROCESS_WIDE, current_context


def interrupted_at_each_entry(call):
    """Run `call` once for each function that it enters, with a KeyboardInterrupt on that entry.

    It yields after each interrupt, while the traceback is still held, as it is in a REPL.
    """
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # A finalizer may be entered.
    try:
        call()  # Later calls find the plans and the imports of this one.
        for target in itertools.count():
            entries, held = itertools.count(), None

            def trace(frame, event, arg, entries=entries, target=target):
                if next(entries) == target:
                    raise KeyboardInterrupt

            before = sys.gettrace()
            try:
                sys.settrace(trace)
                call()
            except KeyboardInterrupt as error:
                held = error
            finally:
                sys.settrace(before)
            if next(entries) <= target:
                return
            yield held
    finally:
        sys.unraisablehook = hook


def dispatcher_state():
    return current_context(), set(PROCESS_WIDE), pn.current_run_info(), np.geterr()
