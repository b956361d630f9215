"""Weak tables by identity."""

import numpy as np

from pynative.weak import WeakTable


def test_keys_are_compared_by_identity_and_an_entry_dies_with_its_key():
    table, a, b = WeakTable(), np.zeros(2), np.zeros(2)
    table[a], table[b], table[a] = 1, 2, 3
    assert (list(table.values()), table.get(np.zeros(2)), b in table) == ([3, 2], None, True)
    del a
    assert list(table.values()) == [2]
    assert (table.pop(b), len(table)) == (2, 0)
