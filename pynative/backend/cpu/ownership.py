"""Whose memory a user's kernel gave back. Only a declared view may share an input's."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ops.casting import Array
from ops.errors import reraise_if_from_signal


def claim_view(result: Array, viewed: Array) -> bool:
    """Whether ``result`` is in the memory of ``viewed``. If so, it gets back its right to write.

    The kernel saw that input read-only, and so is any view that it made.
    """
    if not np.may_share_memory(result, viewed):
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
