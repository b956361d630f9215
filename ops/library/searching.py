"""Ops that choose elements, or say where they are."""

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import ORDERED, int64
from ops.library._rules import EXACT, Mask, direct
from ops.library.reductions import chosen
from ops.registry import builtin
from ops.spec import TensorSpec

_where = direct(np.where)


@builtin(EXACT, aliases=["Select"])
def where(condition: Mask, x1: In, x2: In, /) -> Array:
    """x1 where condition holds, and x2 elsewhere."""
    return _where(condition, x1, x2)


def _position(x: TensorSpec, axis: int | None, keepdims: bool) -> TensorSpec:
    return chosen(x, axis, keepdims).with_dtype(int64)


@builtin(infer=_position, dtypes=ORDERED, aliases=["Argmax"])
def argmax(x: In, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first greatest element, or of the first NaN. With no axis, a flat index."""
    return x.argmax(axis, keepdims=keepdims)
