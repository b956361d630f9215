"""Interrupting a call at each function entry, which is where Python delivers a signal."""

import inspect
import itertools
import sys
import traceback
import weakref

import numpy as np

import pynative as pn
from pynative.context import PROCESS_WIDE, current_context


def may_swallow(frame):
    """Python checks for no signal as it drops a generator, and torch has finalizers."""
    for each, _ in traceback.walk_stack(frame):
        if each.f_code is weakref.finalize.__call__.__code__:
            finalizer = each.f_locals["self"]
            pending = each.f_locals.get("info") or finalizer._registry[finalizer]
            return pending.func.__module__.startswith("torch")
    return frame.f_code.co_flags & inspect.CO_GENERATOR


def interrupted_at_each_entry(call):
    """Run `call` once for each function that it enters, with a KeyboardInterrupt on that entry.

    It yields after each interrupt, while the traceback is still held, as it is in a REPL.
    """
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # A finalizer may be entered.
    try:
        call()  # Later calls find the plans and the imports of this one.
        for target in itertools.count():
            entries, held, interrupted = itertools.count(), None, []

            def trace(frame, event, arg, entries=entries, target=target, interrupted=interrupted):
                if next(entries) == target:
                    interrupted.append((frame.f_code, may_swallow(frame)))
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
            code, is_excused = interrupted[0]
            assert held or is_excused, f"{code} swallowed the interrupt"
            yield held
    finally:
        sys.unraisablehook = hook


def dispatcher_state():
    return current_context(), set(PROCESS_WIDE), pn.current_run_info(), np.geterr()
