"""Cutting a large array into blocks that stay in the processor's cache."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

BLOCK = 1 << 16
"""Elements. A few blocks of float32 fit a second-level cache."""


def block_keys(shape: tuple[int, ...], most: int = BLOCK) -> Iterator[tuple[Any, ...]]:
    """Keys that cover a shape in C order. Each selects up to ``most`` elements, or else one."""
    if not shape or math.prod(shape) <= most:
        yield ()
        return
    most = max(most, 1)
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    count = math.ceil(shape[axis] / (most // math.prod(shape[axis + 1 :])))
    step = math.ceil(shape[axis] / count)  # Even blocks, with no sliver at the end.
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))
