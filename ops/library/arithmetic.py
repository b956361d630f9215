"""Elementwise arithmetic."""

from typing import Annotated, Any

import numpy as np

from ops.args import In, Input
from ops.casting import Array
from ops.dtype import NUMERIC, ORDERED, REAL
from ops.errors import DispatchValueError
from ops.infer import real_valued
from ops.library._rules import EXACT, ROUNDED
from ops.registry import builtin

Bound = Annotated[Any, Input(reads="bound")]


@builtin(EXACT, widen="scalars", aliases=["Add"])
def add(x1: In, x2: In, /) -> Array:
    """x1 + x2. For two bools, their logical or."""
    return np.add(x1, x2)


@builtin(EXACT, widen="scalars", dtypes=NUMERIC, aliases=["Sub"])
def subtract(x1: In, x2: In, /) -> Array:
    """x1 - x2."""
    return np.subtract(x1, x2)


@builtin(EXACT, widen="scalars", aliases=["Mul"])
def multiply(x1: In, x2: In, /) -> Array:
    """x1 * x2."""
    return np.multiply(x1, x2)


@builtin(EXACT, widen="scalars", promote="to_float", aliases=["Div", "RealDiv"])
def divide(x1: In, x2: In, /) -> Array:
    """x1 / x2. Ints give the default float."""
    return np.divide(x1, x2)


@builtin(ROUNDED, dtypes=REAL, aliases=["FloorDiv"])
def floor_divide(x1: In, x2: In, /) -> Array:
    """x1 // x2, rounded towards minus infinity. An int divided by zero gives 0."""
    return np.floor_divide(x1, x2)


@builtin(ROUNDED, dtypes=REAL, aliases=["FloorMod"])
def remainder(x1: In, x2: In, /) -> Array:
    """x1 % x2, with the sign of x2."""
    return np.remainder(x1, x2)


def power(x1: Array, x2: Array, **where_to: Any) -> Array:
    """``np.power``, refusing before it writes what NumPy refuses halfway."""
    if x2.dtype.kind == "i" and x1.size and (x2 < 0).any():
        raise DispatchValueError(
            "x2 is negative, and an int to a negative power is no int. Make x1 or x2 a float."
        )
    return np.power(x1, x2, **where_to)


@builtin(ROUNDED, dtypes=NUMERIC, autocast="float32", aliases=["Pow"])
def pow(x1: In, x2: In, /) -> Array:
    """x1 ** x2."""
    return power(x1, x2)


@builtin(EXACT, dtypes=NUMERIC, aliases=["Neg"])
def negative(x: In, /) -> Array:
    """-x."""
    return np.negative(x)


@builtin(EXACT, dtypes=NUMERIC)
def positive(x: In, /) -> Array:
    """+x: a copy."""
    return np.positive(x)


@builtin(infer=real_valued, elementwise=True, aliases=["Abs"])
def abs(x: In, /) -> Array:
    """The absolute value. That of a complex number is real."""
    return np.absolute(x)


@builtin(EXACT, dtypes=ORDERED, aliases=["Maximum"])
def maximum(x1: In, x2: In, /) -> Array:
    """The greater of x1 and x2. NaN wins."""
    return np.maximum(x1, x2)


@builtin(EXACT, dtypes=ORDERED, aliases=["Minimum"])
def minimum(x1: In, x2: In, /) -> Array:
    """The lesser of x1 and x2. NaN wins."""
    return np.minimum(x1, x2)


@builtin(EXACT, dtypes=ORDERED, aliases=["ClipByValue"])
def clip(x: In, /, min: Bound = None, max: Bound = None) -> Array:
    """x held between min and max. An int bound beyond the dtype's range stops at its limit."""
    if min is None:
        return x.copy() if max is None else np.minimum(x, max)
    if max is None:
        return np.maximum(x, min)
    # np.clip has no bfloat16 loop, and answers in float32. Narrowing that again is exact.
    return np.clip(x, min, max).astype(x.dtype, copy=False)
