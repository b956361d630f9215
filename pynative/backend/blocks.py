"""Running an elementwise kernel block by block, so that no input is cast or widened whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ops.casting import Array
from ops.dtype import Number
from ops.infer import broadcast_shapes
from ops.spec import TensorSpec
from pynative.backend.kept_casts import Convert

BLOCK = 1 << 16
"""Elements. A few blocks of float32 stay in the processor's cache."""


def is_large(specs: tuple[TensorSpec, ...] | None) -> bool:
    """Whether a call's result is more than one block."""
    return specs is not None and len(specs) == 1 and (specs[0].size or 0) > BLOCK


def in_blocks(
    kernel: Callable[..., Array], converters: Sequence[Convert | None], dtype: Number
) -> Callable[..., Array]:
    """``kernel`` on the converted inputs, which come first. Its result is rounded to ``dtype``."""

    def run(*args: Any) -> Array:
        inputs, rest = args[: len(converters)], args[len(converters) :]
        shape: Any = ()
        for each in inputs:  # NumPy's own broadcast_shapes stops at rank 32.
            shape = broadcast_shapes(shape, np.shape(each))
        result = np.empty(shape, dtype.dtype)
        whole = [np.broadcast_to(each, shape) if np.ndim(each) else each for each in inputs]
        for key in _blocks(shape):
            parts = [each[key] if np.ndim(each) else each for each in whole]
            parts = [x if to is None else to(x) for x, to in zip(parts, converters, strict=True)]
            result[key] = kernel(*parts, *rest)
        return result

    return run


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cover a large shape in C order, each selecting at most ``BLOCK`` elements."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= BLOCK)
    step = BLOCK // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))
