"""Conversions of float16 and bfloat16, and look-ups by 16 bits. c/halves.h is their quick twin.

A NaN or an overflow may raise NumPy's warning, so callers silence that.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ops.extensions import compiled as compiled

Array = NDArray[Any]

FEW = 256
"""Up to this many elements, NumPy is as quick as the call into C."""

_FLOAT32 = np.dtype(np.float32)


def to_float32(x: Array) -> Array:
    """Convert 16-bit floats to float32."""
    if compiled is None or x.size <= FEW:
        return x.astype(_FLOAT32)
    result = np.empty_like(x, _FLOAT32)
    if compiled.widen(x, result, x.dtype.char == "e"):
        is_nan = result != result
        result[is_nan] = x[is_nan]
    return result


def narrow(x: Array, dtype: np.dtype[Any]) -> Array:
    """float32 in a 16-bit dtype, rounded to nearest even."""
    if compiled is None or x.size <= FEW:
        return x.astype(dtype)
    result = np.empty_like(x, dtype)
    narrow_into(result, x)
    return result


def narrow_into(target: Array, x: Array) -> None:
    """Write float32 into a 16-bit array of its shape."""
    if compiled is None:
        target[...] = x
    elif compiled.narrow(x, target, target.dtype.char == "e"):
        is_nan = x != x
        target[is_nan] = x[is_nan]


def round_through(x: Array, dtype: np.dtype[Any]) -> Array:
    """float32, rounded to the values of a 16-bit dtype."""
    if compiled is None or x.size <= FEW:
        return x.astype(dtype).astype(_FLOAT32)
    result = np.empty_like(x)
    if compiled.round(x, result, dtype.char == "e"):
        is_nan = x != x
        result[is_nan] = x[is_nan].astype(dtype)
    return result


def look_up(table: Array, x: Array) -> Array:
    """``table[bits]`` for the 16 bits of each element of x. The table has 65,536 entries."""
    result = np.empty_like(x, table.dtype)
    if compiled is not None:
        compiled.look_up(x, result, table)
        return result
    # In pieces, since `take` makes an index of 64 bits from each pattern.
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([x.view(np.uint16), result], flags, [["readonly"], ["writeonly"]]) as pieces:
        for patterns, entries in pieces:
            table.take(patterns, out=entries, mode="wrap")
    return result
