"""A Parameter's casts: made once inside ``autocast``, and shared by its views."""

import weakref
from typing import Any

import numpy as np

from ops.casting import Array
from ops.errors import reraise_if_from_signal
from pynative.backend.converting import Convert

_OVERHEAD = 128  # What keeping one more cast costs, counted in elements.


class Master:
    """The memory of one Parameter, and the casts made from it. Each view of it points here."""

    __slots__ = ("__weakref__", "casts", "data", "name", "version", "_size_of_parts")

    def __init__(self, data: Any, name: str | None) -> None:
        self.data = data
        self.name = name
        self.casts: dict[object, Array] = {}
        """Keyed by the converter, and for a small view also by its offset, shape and strides."""
        self.version = 0
        """It changes at each write."""
        self._size_of_parts = 0

    def note_write(self) -> None:
        """Drop the casts, which are stale. Call it both before and after the memory is written."""
        self.version += 1
        self.drop_casts()

    def drop_casts(self) -> None:
        """Forget the casts."""
        # A new dict, so a thread that is still casting the old values files them in the old one.
        self.casts = {}
        self._size_of_parts = 0

    def if_viewed_by(self, array: Array) -> "Master | None":
        """This master, if ``array`` is in its memory."""
        return self if array.base is self.data or np.may_share_memory(array, self.data) else None

    def cast(self, view: Array, convert: Convert, keeper: "Keeper") -> Array:
        """``convert(view)``, read-only and kept.

        A view of half of the Parameter or more is the same view of the whole one's cast. A smaller
        view is cast alone, so that using a row and then writing it costs a row.
        """
        if view.dtype != self.data.dtype or not view.size:
            return convert(view)
        if view is self.data:
            return self._keep(convert, view, convert, keeper)
        offset = view.ctypes.data - self.data.ctypes.data
        if 2 * view.size < self.data.size:
            return self._keep((convert, offset, view.shape, view.strides), view, convert, keeper)
        whole = self._keep(convert, self.data, convert, keeper)
        old, new = view.itemsize, whole.itemsize
        strides = [stride // old * new for stride in view.strides]
        return np.ndarray(view.shape, whole.dtype, whole, offset // old * new, strides)

    def _keep(self, key: object, array: Array, convert: Convert, keeper: "Keeper") -> Array:
        casts = self.casts
        kept = casts.get(key)
        if kept is None:
            kept = convert(array)
            kept.setflags(write=False)
            if array is not self.data:
                self._size_of_parts += array.size + _OVERHEAD
                if self._size_of_parts > 2 * self.data.size + 8 * _OVERHEAD:
                    self.drop_casts()  # Overlapping views could otherwise take any memory.
            casts[key] = kept
            keeper.add(self)
        return kept


class Keeper:
    """The Parameters that were cast inside one outermost ``autocast``."""

    _masters: weakref.WeakSet[Master] | None = None  # Made on first need: it is slow to make.

    def add(self, master: Master) -> None:
        """Note that a Parameter has a kept cast."""
        if self._masters is None:
            self._masters = weakref.WeakSet()
            # For a task that outlives the scope which it inherited.
            weakref.finalize(self, _drop_casts, self._masters)
        self._masters.add(master)

    def release(self) -> None:
        """Drop their casts. MindSpore's ``CastOperation::ClearRes``."""
        if self._masters is not None:
            _drop_casts(self._masters)


def _drop_casts(masters: weakref.WeakSet[Master]) -> None:
    while masters:  # Not a for loop: a thread that inherited the scope may still be adding.
        try:
            masters.pop().drop_casts()
        except KeyError as error:  # The last one died just now.
            reraise_if_from_signal(error)
