"""NumPy's functions without their dispatchers and Python wrappers, which outweigh a small call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.casting import Array

concatenate: Callable[..., Array] = np.concatenate.__wrapped__  # type: ignore[attr-defined]
where: Callable[..., Array] = np.where.__wrapped__  # type: ignore[attr-defined]
count_nonzero: Callable[[Any], int] = np.count_nonzero.__wrapped__  # type: ignore[attr-defined]
may_share_memory: Callable[..., bool] = np.may_share_memory.__wrapped__  # type: ignore[attr-defined]

FEW = 32
"""Up to this many elements are searched more quickly as a Python list than by a NumPy reduction."""
SMALL = 1024
"""Up to this many elements, the number of NumPy calls matters more than their work."""

cached = functools.lru_cache(maxsize=128)
"""For a kernel's arithmetic on shapes and axes. An array is cached only if it is ``SMALL``."""


def filled(shape: int | tuple[int, ...], values: Array) -> Array:
    """A new array in C order, with values broadcast to a shape."""
    result = np.empty(shape, values.dtype)
    result[...] = values
    return result


def is_all_finite(x: Array) -> bool:
    """``np.isfinite(x).all()``."""
    return count_nonzero(np.isfinite(x)) == x.size


def packed(x: Array) -> Array:
    """x, copied unless it is contiguous and aligned. No result then depends on strides."""
    flags = x.flags
    return x if flags.c_contiguous and flags.aligned else x.copy()
