"""A Parameter's casts: made once inside ``autocast``, and shared by its views."""

import weakref
from collections.abc import Callable

import numpy as np

from ops.casting import Array

Convert = Callable[[Array], Array]


class Master:
    """The memory of one Parameter, and the casts made from it. Each view of it points here."""

    __slots__ = ("__weakref__", "casts", "data", "name")

    def __init__(self, data: Array, name: str | None) -> None:
        self.data = data
        self.name = name
        self.casts: dict[Convert, Array] = {}

    def drop_casts(self) -> None:
        """Forget the casts, after a write."""
        # A new dict, so a thread that is still casting the old values files them in the old one.
        self.casts = {}

    def if_viewed_by(self, array: Array) -> "Master | None":
        """This master, if ``array`` is in its memory."""
        return self if array.base is self.data or np.may_share_memory(array, self.data) else None

    def cast(self, view: Array, convert: Convert, keeper: "Keeper") -> Array:
        """``convert(view)``, read-only, as the same view of the whole Parameter's kept cast."""
        if view.dtype != self.data.dtype or not view.size:
            return convert(view)
        casts = self.casts
        whole = casts.get(convert)
        if whole is None:
            whole = convert(self.data)
            whole.setflags(write=False)
            casts[convert] = whole
            keeper.masters.add(self)
        if view is self.data:
            return whole
        old, new = view.itemsize, whole.itemsize
        offset = (view.ctypes.data - self.data.ctypes.data) // old * new
        strides = [stride // old * new for stride in view.strides]
        return np.ndarray(view.shape, whole.dtype, whole, offset, strides)


class Keeper:
    """The Parameters that were cast inside one outermost ``autocast``."""

    def __init__(self) -> None:
        self.masters: weakref.WeakSet[Master] = weakref.WeakSet()

    def release(self) -> None:
        """Drop their casts."""
        try:
            while True:  # Not a for loop: a thread that inherited the scope may still be adding.
                self.masters.pop().drop_casts()
        except KeyError:
            pass

    __del__ = release  # For a task that outlives the scope which it inherited.
