"""The function that users hold for an op. It replays a plan, and holds no rule of its own."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from ops import registry
from ops.errors import reraise_if_from_signal
from ops.op_def import AnyOp
from pynative.mode import current_mode
from pynative.plan import run_plan
from pynative.replay.accelerator import load_compiled
from pynative.replay.calls import Calls, Declines
from pynative.tensor import Tensor

_lock = threading.RLock()
_entries: weakref.WeakSet["Entry"] = weakref.WeakSet()
_followers: dict[tuple[bool, str], list["Entry"]] = {}


class Entry:
    """An op's function, and the definition that it serves now."""

    __slots__ = ("op", "declines", "calls", "function", "__weakref__")

    def __init__(self, op: AnyOp, declines: Declines | None) -> None:
        self.declines = declines
        self.function = python_replay(self)
        if compiled is not None:
            self.function = compiled.Replay(self, self.function)
            self.function.__module__ = __name__
        self.define(op)
        with _lock:
            _entries.add(self)

    def define(self, op: AnyOp) -> None:
        """Serve this definition from now on. A call that is running keeps the old one."""
        with _lock:
            self.op = op
            self.calls: Calls | None = None
            function = self.function
            function.__name__ = function.__qualname__ = op.name.rpartition(".")[2]
            function.__doc__, function.__annotations__ = op.doc or None, {}
            vars(function).update(op_def=op, __wrapped__=op)

    def load(self) -> Calls:
        """Read the definition. That waits for the first call, so that importing is quick."""
        with _lock:
            self.calls = calls = self.calls or Calls(self.op, self.declines)
            return calls


compiled = load_compiled(Entry)


def python_replay(entry: Entry) -> Callable[..., Any]:
    """Bind the arguments, look their plan up, and run it. ``c/calls.h`` is this in C."""

    def replay(*args: Any, **kwargs: Any) -> Any:
        calls = entry.calls or entry.load()
        mode_key = current_mode().key
        if mode_key is None:  # An observer must see every stage.
            return calls.first_call(args, kwargs)
        try:
            values = calls.bind(args, kwargs) if kwargs or len(args) != calls.arity else args
            try:
                found, position = calls.plans[mode_key], 0
                for value in values:
                    if type(value) is Tensor:
                        found = found[value._spec.key]
                    elif value is None:
                        found = found[None]
                    else:
                        found = found[calls.key_functions[position](value)]
                    position += 1  # noqa: SIM113  # `enumerate` would cost as much as the lookup.
            except KeyError as error:  # There is no plan yet.
                reraise_if_from_signal(error)
            else:
                if calls.trusted:
                    return run_plan(found, values)
                return calls.run(found, values, args, kwargs)
        except Exception as error:
            calls.fail(error, args, kwargs)
        return calls.miss(values, args, kwargs)

    return replay


def function_of(op: AnyOp) -> Callable[..., Any]:
    """A new function for just this definition, with no plans yet."""
    return Entry(op, None).function


def following_function(op: AnyOp, declines: Declines | None = None) -> Callable[..., Any]:
    """A new function for whichever definition is registered under this one's name."""
    with _lock:
        entry = Entry(registry.in_force(op) or op, declines)
        _followers.setdefault((op.builtin, op.name), []).append(entry)
    return entry.function


def _follow(new: AnyOp) -> None:
    with _lock:
        for entry in _followers.get((new.builtin, new.name), ()):
            entry.define(new)


registry.on_replace.append(_follow)


def forget_plans() -> None:
    """Empty every plan cache, so that each call is a first call again."""
    with _lock:
        for entry in _entries:
            if entry.calls:
                entry.calls.cache.clear()
