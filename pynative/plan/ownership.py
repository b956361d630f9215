"""Whose memory a kernel's result is in. Only a declared view may share an input's."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.casting import Array
from ops.op_def import AnyOp
from ops.spec import TensorSpec
from pynative.tensor import Tensor, wrap


def as_tensor(
    op: AnyOp, array: Array, spec: TensorSpec, values: Sequence[Any], earlier: Sequence[Tensor]
) -> Tensor:
    """One output, as a view of the first input or with memory of its own."""
    first = values[0] if op.view else None
    if isinstance(first, Tensor) and (op.builtin or np.may_share_memory(array, first._data)):
        if not op.builtin and first._data.flags.writeable and not _repeats_elements(array):
            with contextlib.suppress(ValueError):  # NumPy keeps some views read-only for good.
                array.setflags(write=True)
        return wrap(array, spec, first._master and first._master.if_viewed_by(array))
    if op.builtin:
        return wrap(array, spec)
    # A user's kernel sees the inputs that it does not write read-only, and so any view of them.
    borrowed = (
        not array.flags.writeable
        or (op.writes and _overlaps(array, values))
        or (earlier and _overlaps(array, earlier))
    )
    return wrap(array.copy() if borrowed else array, spec)


def _repeats_elements(array: Array) -> bool:
    return any(
        size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)
    )


def _overlaps(array: Array, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_overlaps(array, each) for each in value)
    return isinstance(value, Tensor) and np.may_share_memory(array, value._data)
