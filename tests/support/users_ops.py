"""Ops of each kind that a user can define, with sample calls as in `samples`."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from samples.arrays import floats, ints

import pynative as pn
from ops import Array, In, Input, broadcast
from ops.attributes import DType


@pn.op(infer=broadcast, promote="to_float", widen=True)
def lerp(start: In, end: In, *, weight: float = 0.5) -> Array:
    with np.errstate(all="ignore"):
        return start + weight * (end - start)


@pn.op
def unpredicted(x, y=None):
    return np.append(x, x if y is None else y)


@pn.op(infer=lambda x: None)
def decay(x: Annotated[Any, Input(dtypes=pn.Float(), write=True)], *, rate: float = 0.5) -> None:
    with np.errstate(all="ignore"):
        x *= x.dtype.type(rate)


def infer_head(x):
    return x.with_shape((min(x.shape[0], 1), *x.shape[1:])) if x.shape else x


@pn.op(infer=infer_head, view=True)
def head(x: In) -> Array:
    return x[:1] if x.ndim else x


class Bounds(NamedTuple):
    low: Array
    high: Array


@pn.op(infer=lambda xs: [broadcast(xs)] * 2, widen=True)
def bounds(xs: Sequence[In]) -> Bounds:
    with np.errstate(all="ignore"):
        stacked = np.stack(np.broadcast_arrays(*xs))
        return Bounds(stacked.min(0), stacked.max(0))


@pn.op(infer=broadcast)
def last(*xs: In) -> Array:
    return np.broadcast_arrays(*xs)[-1]


@pn.op(infer=lambda x: x)
def same_bits(x: Annotated[Any, Input(format="any")]) -> Array:
    return x.copy()


def dtype_for_bits(rules, x, **attributes):
    return pn.int16 if attributes["bits"] > 8 else pn.int8


@pn.op(infer=lambda x, dtype, bits: x.with_dtype(dtype), default_dtype=dtype_for_bits)
def quantize(x: In, *, bits: int, dtype: DType = None) -> Array:
    return np.where(x != 0, 2 ** (abs(bits) % 32 - 1) - 1, 0).astype(np.int64).astype(dtype.dtype)


USERS_SAMPLES = {
    "users_ops.lerp": [(floats(2, 3), floats(3)), (ints(3), 2, {"weight": 0.25})],
    "users_ops.unpredicted": [(floats(2, 3),), (floats(3), floats(2, 3))],
    "users_ops.decay": [(floats(2, 3),), (floats(3), {"rate": 2})],
    "users_ops.head": [(floats(2, 3),)],
    "users_ops.bounds": [([floats(2, 3), floats(3)],)],
    "users_ops.last": [(floats(2, 3), floats(3)), (floats(3),)],
    "users_ops.same_bits": [(floats(2, 3),)],
    "users_ops.quantize": [(floats(3), {"bits": 8}), (floats(3), {"bits": 16})],
}
