"""``Storage``: the one record of which memory an array is a view of.

A ``Storage`` is made on the first request, since making one for each result would show in the cost
of a small op. It lives as long as its memory does, and does not keep that memory alive. So a
feature can keep what it knows about memory in a ``WeakTable`` keyed by the storage.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ops.casting import Array
from pynative.weak import weak_entry


class ExternalMemory(np.ndarray):
    """A whole block of memory that another framework owns, and may move or free."""

    handle: Callable[[], Any]
    """A weak reference to the framework's own object for the memory."""
    has_moved: Callable[[], bool]


class _Import(np.ndarray):
    """A link in a chain of ``base`` arrays, which marks where a caller's array came in."""


class _Detached(_Import):
    """Such a link for a view that a user's op made, and that no gradient flows through."""


class Storage:
    """One block of memory, which all of its views share."""

    __slots__ = (
        *("__weakref__", "_owner", "bounds", "cache", "is_being_written", "is_exported"),
        *("lock", "name", "version", "writeback_copies"),
    )

    def __init__(self, owner: "weakref.ref[Array] | None" = None) -> None:
        self._owner = owner
        self.bounds: tuple[int, int] | None = None
        """The address of the first byte and that after the last, once they are known."""
        self.name: str | None = None
        """The name of the Parameter that owns the memory."""
        self.version = 0
        """For a Parameter's memory, a number that changes at each write."""
        self.is_being_written = False
        """For a Parameter's memory, whether an op is writing it at this moment."""
        self.cache: dict[object, Any] = {}
        """Values that were computed from a Parameter's memory. A write drops them."""
        self.is_exported = False
        """Whether other code was given a writable array over the memory."""
        self.writeback_copies: dict[int, Any] = {}
        """The live copies of tiled tensors that must get each write. See ``backend.writeback``."""
        self.lock = threading.RLock()
        """Held during a write that replaces all of the memory."""

    @property
    def owner(self) -> Any:
        """The ndarray that holds all of the memory. None once it is freed, and off the CPU."""
        return None if self._owner is None else self._owner()

    @property
    def address(self) -> int:
        """The address of the first byte."""
        self.bounds = self.bounds or byte_bounds(self.owner)
        return self.bounds[0]

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        self.bounds = self.bounds or byte_bounds(self.owner)
        return self.bounds[1] - self.bounds[0]

    def as_bytes(self) -> Array:
        """All of the memory, as a vector of bytes."""
        owner = self.owner
        lowest = owner[(*(slice(None, None, -1 if x < 0 else 1) for x in owner.strides), None)]
        return as_strided(lowest.view(np.uint8, np.ndarray), (self.nbytes,), (1,))

    @property
    def has_moved(self) -> bool:
        """Whether another framework has moved the memory, so that it must not be touched."""
        owner = self.owner
        return type(owner) is ExternalMemory and owner.has_moved()

    def note_write(self, is_done: bool = True) -> None:
        """Call this both before and after a write, in case an interrupt cuts the write short."""
        self.version += 1
        self.is_being_written = not is_done
        self.drop_cache()

    def drop_cache(self) -> None:
        """Forget the cached values."""
        # A new dict, so that a thread that is still casting the old values fills the old dict.
        self.cache = {}


class View(NamedTuple):
    """Where an array's elements lie in their storage. The offset and the strides are in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_storages: dict[int, Storage] = {}
"""By the ``id`` of the ndarray that owns the memory."""


def storage_of(array: Any) -> Storage:
    """The storage of a tensor's data. An array of another device holds its storage itself."""
    if not isinstance(array, np.ndarray):
        return array.storage  # type: ignore[no-any-return]
    owner = owner_of(array)
    key = id(owner)
    known = _storages.get(key)
    return known or _storages.setdefault(key, Storage(weak_entry(owner, _storages, key)))


def find_storage(array: Any) -> Storage | None:
    """Like ``storage_of``, but None if no storage has been made for this memory yet."""
    if not isinstance(array, np.ndarray):
        return array.storage  # type: ignore[no-any-return]
    return _storages.get(id(owner_of(array)))


def same_storage(a: Any, b: Any) -> bool:
    """Whether the data of two tensors lie in one storage."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.base is b and type(a) is np.ndarray) or owner_of(a) is owner_of(b)
    return storage_of(a) is storage_of(b)


def owner_of(array: Array) -> Array:
    """The ndarray that holds all of the memory that an ndarray is a view of."""
    owner = array
    base: object = array.base
    while base is not None and type(owner) is not ExternalMemory:
        if isinstance(base, np.ndarray):
            owner = base
        base = getattr(base, "base", None)
    return owner


def view_of(array: Array) -> View:
    """The position of an ndarray in its storage."""
    return View(array.ctypes.data - storage_of(array).address, array.shape, array.strides)


def imported(array: Array, is_detached: bool = False) -> Array:
    """A view of a caller's array, marked so that ``import_of`` recognises it and its views."""
    # NumPy skips a base whose own base has the new view's type, so it takes two links to keep one.
    return array.view(_Detached if is_detached else _Import).view().view(np.ndarray)


def import_of(array: Any) -> object:
    """The object that all views of one imported array share. None if the memory is our own."""
    while (array := getattr(array, "base", None)) is not None:
        if isinstance(array, _Import):
            return array
    return None


def is_detached(array: Any) -> bool:
    """Whether an array is a view from an op whose gradient rule is None, or a view of that view."""
    return type(import_of(array)) is _Detached


def is_shared(array: Any) -> bool:
    """Whether code outside the dispatcher may hold the memory, and so write it without an op."""
    if type(array) is np.ndarray:
        base = array.base
        if base is None:  # Most results own their memory.
            return id(array) in _storages and _storages[id(array)].is_exported
        if type(base) is _Import or import_of(base) is not None:
            return True
    storage = find_storage(array)
    return storage is not None and storage.is_exported
