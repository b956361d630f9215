"""Cutting a large array into blocks that stay in the processor's cache."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

BLOCK = 1 << 16
"""Elements in a block. A few blocks of float32 fit a second-level cache."""


def block_keys(shape: tuple[int, ...], max_size: int = BLOCK) -> Iterator[tuple[Any, ...]]:
    """Keys that cover a shape in C order. Each selects up to ``max(max_size, 1)`` elements."""
    if not shape or math.prod(shape) <= max_size:
        yield ()
        return
    max_size = max(max_size, 1)
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= max_size)
    count = math.ceil(shape[axis] / (max_size // math.prod(shape[axis + 1 :])))
    step = math.ceil(shape[axis] / count)  # Even blocks, with no sliver at the end.
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))
