"""Weak tables whose callbacks run no Python code.

Python prints and then drops an exception that is raised in a weak reference's callback. The tables
of ``weakref`` have callbacks in Python, so they can swallow a Ctrl-C. They also need keys with a
hash, which arrays and tensors do not have.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from types import MethodType
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


def weak_entry(value: Any, table: dict[Any, Any], key: object) -> "weakref.ref[Any]":
    """A weak reference that removes ``table[key]`` when the value dies. The entry must hold it."""
    return weakref.ref(value, MethodType(table.pop, key))  # Faster than a partial.


class WeakTable(MutableMapping[K, V]):
    """Like ``WeakKeyDictionary``, but it compares keys by identity. With None values, a set."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[V, weakref.ref[K]]] = {}

    def __getitem__(self, key: K) -> V:
        return self._entries[id(key)][0]

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[id(key)] = value, weak_entry(key, self._entries, id(key))

    def __delitem__(self, key: K) -> None:
        del self._entries[id(key)]

    def __iter__(self) -> Iterator[K]:
        keys = [reference() for _, reference in list(self._entries.values())]
        return iter([each for each in keys if each is not None])

    def __len__(self) -> int:
        return len(self._entries)

    # The inherited versions of these three methods are slow, and not safe under threads.
    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def get(self, key: object, default: Any = None) -> V | Any:
        return self._entries.get(id(key), (default,))[0]

    def clear(self) -> None:
        self._entries.clear()
