"""Activation functions."""

import math
from typing import Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import Float
from ops.infer import along_axis
from ops.library._erf import erfc
from ops.library._rules import FLOATING
from ops.library._summation import total
from ops.registry import Rules, builtin

IN_FLOAT32: Rules = {"promote": "to_float", "dtypes": Float(), "widen": True, "autocast": "float32"}
"""For ops on real floats whose exponentials or squares overflow 16 bits."""


@builtin(FLOATING, dtypes=Float(), aliases=["GeLU"])
def gelu(x: In, approximate: Literal["none", "tanh"] = "none") -> Array:
    """x times the normal distribution's probability below x, exactly or by a tanh."""
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


@builtin(IN_FLOAT32, infer=along_axis, aliases=["Softmax"])
def softmax(x: In, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along an axis."""
    powers = x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)
    np.exp(powers, out=powers)
    powers /= total(powers, axis, keepdims=True)
    return powers
