"""``CastCache``: inside ``autocast`` a Parameter is cast once, and its views share the cast."""

import weakref
from collections.abc import Callable

import numpy as np

from ops.casting import Array
from pynative.storage import Storage, view_of
from pynative.weak import WeakTable

Convert = Callable[[Array], Array]

_OVERHEAD = 128  # The cost of caching one more cast, counted in elements.
_SIZE_OF_PARTS = "size of parts"  # In a storage's cache, the total size of its small views' casts.


class CastCache:
    """The casts of one outermost ``autocast`` or ``grad``, each in its Parameter's ``Storage``."""

    def __init__(self) -> None:
        self._storages: WeakTable[Storage, None] = WeakTable()
        self._finalizer: weakref.finalize[..., CastCache] | None = None

    def cast(self, view: Array, storage: Storage, convert: Convert) -> Array:
        """``convert(view)``, read-only and cached.

        A view of half of the Parameter or more becomes the same view of the whole Parameter's cast.
        A smaller view is cast alone, so that using a row and then writing it costs only that row.
        """
        owner = storage.owner
        if view.dtype != owner.dtype or not view.size:
            return convert(view)
        if view is owner:
            return self._cached(storage, convert, view, convert)
        if 2 * view.size < owner.size:
            return self.cast_alone(view, storage, convert)
        whole = self._cached(storage, convert, owner, convert)
        old, new = view.itemsize, whole.itemsize
        strides = [stride // old * new for stride in view.strides]
        offset = view_of(view).offset // old * new
        return np.ndarray(view.shape, whole.dtype, whole, offset, strides)

    def cast_alone(self, view: Array, storage: Storage, convert: Convert) -> Array:
        """Like ``cast``, but for just this view, as a conversion that mixes elements needs."""
        return self._cached(storage, (convert, view_of(view)), view, convert)

    def _cached(self, storage: Storage, key: object, array: Array, convert: Convert) -> Array:
        cache, owner = storage.cache, storage.owner
        cast = cache.get(key)
        if cast is None:
            cast = convert(array)
            cast.setflags(write=False)
            self._remember(storage)
            cache[key] = cast
            if array is not owner:
                cache[_SIZE_OF_PARTS] = cache.get(_SIZE_OF_PARTS, 0) + array.size + _OVERHEAD
                if cache[_SIZE_OF_PARTS] > 2 * owner.size + 8 * _OVERHEAD:
                    storage.drop_cache()  # Overlapping views could otherwise take any memory.
        return cast

    def _remember(self, storage: Storage) -> None:
        if self._finalizer is None:
            # An asyncio task may outlive the scope that it inherited, and cast after `release`.
            self._finalizer = weakref.finalize(self, _drop_casts, self._storages)
        self._storages[storage] = None

    def release(self) -> None:
        """Drop the casts. MindSpore's ``CastOperation::ClearRes``."""
        if (finalizer := self._finalizer) is not None:
            _drop_casts(self._storages)
            self._finalizer = None
            finalizer.detach()  # It could swallow a Ctrl-C.


def _drop_casts(storages: WeakTable[Storage, None]) -> None:
    for storage in storages:
        storage.drop_cache()
    storages.clear()
