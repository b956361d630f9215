"""Rules and annotations that several families share. Rules go first: ``@builtin(EXACT)``."""

from typing import Annotated, Any

import numpy as np

from ops.args import Input
from ops.casting import Array
from ops.dtype import INTEGRAL, Bool, Float
from ops.infer import broadcast, infer_predicate
from ops.registry import Rules

EXACT: Rules = {"infer": broadcast, "elementwise": True}
"""Elementwise, and NumPy's own 16-bit loop is already right."""

ROUNDED: Rules = {**EXACT, "widen": True}
"""Elementwise, with 16-bit floats computed in float32."""

FLOATING: Rules = {**ROUNDED, "promote": "to_float"}
"""Elementwise, with ints and bools promoted to the default float."""

ON_REALS: Rules = {**FLOATING, "dtypes": Float()}
"""Like FLOATING, but complex inputs are refused."""

IN_FLOAT32: Rules = {"promote": "to_float", "dtypes": Float(), "widen": True, "autocast": "float32"}
"""For ops on real floats whose exponentials or squares overflow 16 bits."""

PREDICATE: Rules = {"infer": infer_predicate, "elementwise": True, "autocast": "never"}
"""Elementwise, from any dtype to bool."""

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
"""By its size in bytes, the dtype that shows an element's bits."""


def bfloat16_as_float32(x: Array) -> Array:
    """Convert bfloat16 to float32, exactly, for NumPy functions that lack it. Others stay."""
    return x.astype("float32") if x.dtype.kind == "V" else x


Unpromoted = Annotated[Any, Input(group=None)]
"""An input that keeps its own dtype."""

Mask = Annotated[Any, Input(group=None, dtypes=Bool())]
Indices = Annotated[Any, Input(group=None, dtypes=INTEGRAL)]
Written = Annotated[Any, Input(write=True)]

Data = Annotated[Any, Input(group=None, reads="data")]
"""An input whose Python numbers go straight to the op's ``dtype``."""
