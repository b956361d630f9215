"""Whose memory a user's kernel gave back. Only a declared view may share an input's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ops.casting import Array
from ops.errors import reraise_if_from_signal
from pynative.backend.cells import Cell

may_overlap = np.may_share_memory


class Borrowed(np.ndarray):
    """All of a block of memory that another library owns, and may move or free."""

    has_moved: Callable[[], bool]


def owner_of(array: Any) -> Any:
    """The array that holds all of the memory that an array is a view of."""
    if type(array) is Cell:  # This has no memory, and its relatives stand for the owner.
        return array.relatives
    owner = array
    base: object = array
    while (base := getattr(base, "base", None)) is not None and type(owner) is not Borrowed:
        if isinstance(base, np.ndarray):
            owner = base
    return owner


def has_moved(array: Array) -> bool:
    """Whether an array's memory was another library's, and must no longer be touched."""
    owner = owner_of(array)
    return type(owner) is Borrowed and owner.has_moved()


def claim_view(result: Array, viewed: Array) -> bool:
    """Whether ``result`` is in the memory of ``viewed``. If so, it gets back its right to write.

    The kernel saw that input read-only, and so is any view that it made.
    """
    if not may_overlap(result, viewed):
        return False
    if viewed.flags.writeable and not _repeats_elements(result):
        try:
            result.setflags(write=True)
        except ValueError as error:  # NumPy keeps some views read-only for good.
            reraise_if_from_signal(error)
    return True


def _repeats_elements(array: Array) -> bool:
    return any(
        size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)
    )


def overlapping(arrays: Sequence[Array]) -> set[int]:
    """The positions of the arrays whose span of memory meets another's."""
    spans = sorted((*byte_bounds(each), i) for i, each in enumerate(arrays) if each.size)
    found = set()
    furthest_end, furthest = 0, -1
    for start, end, i in spans:
        if start < furthest_end:
            found |= {i, furthest}
        if end > furthest_end:
            furthest_end, furthest = end, i
    return found
