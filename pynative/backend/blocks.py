"""Running an elementwise kernel block by block, so that no input is cast or widened whole."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ops.casting import Array
from ops.dtype import Number
from ops.infer import broadcast_shapes

BLOCK = 1 << 16
"""Elements. A few blocks of float32 stay in the processor's cache."""


def in_blocks(call: Callable[..., Array], input_count: int, dtype: Number) -> Callable[..., Array]:
    """``call``, made on one block of its inputs at a time. They are its first arguments."""

    def run(*args: Any, **kwargs: Any) -> Array:
        inputs, attributes = args[:input_count], args[input_count:]
        shape: Any = ()
        for each in inputs:  # NumPy's own broadcast_shapes stops at rank 32.
            shape = broadcast_shapes(shape, np.shape(each))
        result = np.empty(shape, dtype.dtype)
        whole = [np.broadcast_to(each, shape) if np.ndim(each) else each for each in inputs]
        for key in _blocks(shape):
            parts = [each[key] if np.ndim(each) else each for each in whole]
            result[key] = call(*parts, *attributes, **kwargs)
        return result

    return run


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cover a large shape in C order, each selecting at most ``BLOCK`` elements."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= BLOCK)
    step = BLOCK // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))
