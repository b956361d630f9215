"""For each live tensor, the serial number of the recorded call that made it."""

import weakref

from pynative.storage import Storage, find_storage, storage_of, weak_key
from pynative.tensor import Tensor

_by_id: dict[int, tuple[int, weakref.ref[Tensor]]] = {}
_by_storage: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
"""For another framework's tensors, which get a new ``Tensor`` in each call."""


def origin_of(tensor: Tensor, is_external: bool = False) -> int | None:
    """The serial number, if a recording saw the tensor being made."""
    if is_external:
        storage = find_storage(tensor._data)
        return None if storage is None else _by_storage.get(storage)
    return _by_id.get(id(tensor), (None,))[0]


def set_origin(tensor: Tensor, serial: int, is_external: bool = False) -> None:
    """Note the call that made a tensor."""
    if is_external:
        _by_storage[storage_of(tensor._data)] = serial
    else:
        _by_id[id(tensor)] = serial, weak_key(tensor, _by_id)
