"""Rules and annotations that several families share. Rules go first: ``@builtin(EXACT)``."""

from typing import Annotated, Any

import numpy as np

from ops.args import Input
from ops.casting import Array, cast, upcast
from ops.dtype import INTEGRAL, STORED, Bool, Float, from_numpy, int_range
from ops.errors import DispatchValueError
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

VIEW: Rules = {"view": True, "dtypes": STORED}
"""For ops that show the same memory in another way, and so take float8 too."""

MOVING: Rules = {"autocast": "never", "dtypes": STORED}
"""For ops that only copy elements."""

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
"""By its size in bytes, the dtype that shows an element's bits."""

Unpromoted = Annotated[Any, Input(group=None)]
"""An input that keeps its own dtype."""

Mask = Annotated[Any, Input(group=None, dtypes=Bool())]
Indices = Annotated[Any, Input(group=None, dtypes=INTEGRAL)]
Written = Annotated[Any, Input(write=True)]

Data = Annotated[Any, Input(group=None, dtypes=STORED, reads="data")]
"""An input whose Python numbers go straight to the op's ``dtype``."""

Fill = Annotated[Any, Input(group=None, dtypes=STORED, reads="fill")]
"""Values to put into a tensor, whose dtype they do not change. Pass them through ``as_fill``."""


def as_fill(name: str, values: Array, x: Array) -> Array:
    """A ``Fill`` in the dtype of x. Ints refuse what they cannot hold exactly."""
    if values.dtype == x.dtype:
        return values
    dtype = from_numpy(x.dtype)
    ints = cast(values, dtype)
    is_lost = np.ravel((ints != upcast(values)) | (upcast(values) >= int_range(dtype)[1] + 1))
    if is_lost.any():
        raise DispatchValueError(
            f"{name} has {values.ravel()[is_lost][0]}, which {x.dtype} cannot hold.\n"
            "Cast x first, with pn.astype."
        )
    return ints
