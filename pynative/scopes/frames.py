"""Pushing frames onto the current context, and popping them in any order and from any context."""

import itertools
import weakref
from collections.abc import Iterator

import attrs

from pynative.context import CONTEXT, PROCESS_WIDE, Context, Frame

_serials = itertools.count()

_open: dict[int, weakref.ref[Context]] = {}
"""By ``id``, the context of every open scope in any thread or task. A WeakSet is too slow."""


def push(frame: Frame) -> None:
    """Put a frame on the current context."""
    frame.serial = next(_serials)
    context = _innermost_open().pushed(frame)
    _open[id(context)] = weakref.ref(context)
    if frame.is_process_wide:
        PROCESS_WIDE.add(frame)
    CONTEXT.set(context)


def pop(frame: Frame, is_abandoned: bool = False) -> None:
    """Take a frame off and close it. After an interrupt, a second call finishes the work.

    The frame is on top, unless a generator was suspended inside its scope. A generator may leave
    the scope at any time and in any context, as when the garbage collector finds it abandoned.
    """
    PROCESS_WIDE.discard(frame)
    context = _innermost_open()
    if context.frame is frame and context.outer and not is_abandoned:
        CONTEXT.set(context.outer)
        _open.pop(id(context), None)
    else:
        _remove_everywhere(frame)
    frame.close()


def newest_frame_of(owner: object) -> Frame | None:
    """A scope's innermost open frame in this context, or else its newest in any context."""
    own = _first_frame_of(owner, _outwards(CONTEXT.get()))
    return own or _first_frame_of(owner, reversed(_open_contexts()))


def _first_frame_of(owner: object, contexts: Iterator[Context]) -> Frame | None:
    for context in contexts:
        if context.frame and context.frame.owner is owner and not context.frame.is_removed:
            return context.frame
    return None


def unwind_to(base: Context, top: Context) -> list[Frame]:
    """The frames from ``base`` up to ``top``, which no longer count as open but are not closed."""
    below = set(_outwards(base))
    frames = []
    for context in _outwards(top):
        if context.frame and not context.frame.is_removed and context not in below:
            frames.append(context.frame)
            _open.pop(id(context), None)
    return frames[::-1]


def _remove_everywhere(frame: Frame) -> None:
    """Update the contexts that hold a frame in place, as no thread can set another's context."""
    contexts = _open_contexts()
    removed = next((each for each in contexts if each.frame is frame), None)
    if removed is None:
        return
    frame.is_removed = True
    for context in contexts:
        if context.outer and context.frame and removed in _outwards(context):
            fresh = context.outer.pushed(context.frame)
            context.key = None  # So that no plan is cached under the old key meanwhile.
            for name in [*(x for x in attrs.fields_dict(Context) if x != "key"), "key"]:
                setattr(context, name, getattr(fresh, name))
    _open.pop(id(removed), None)


def _innermost_open() -> Context:
    context = CONTEXT.get()
    while context.frame and context.frame.is_removed and context.outer:
        context = context.outer
    return context


def _open_contexts() -> list[Context]:
    """Each comes after the contexts that it lies over."""
    alive = filter(None, [reference() for reference in list(_open.values())])
    return sorted(alive, key=lambda context: len(list(_outwards(context))))


def _outwards(context: Context | None) -> Iterator[Context]:
    while context is not None:
        yield context
        context = context.outer
