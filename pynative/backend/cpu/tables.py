"""A function of one 16-bit float as a table of its 65,536 results, made on first need."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops import halves
from ops.casting import Array
from ops.dtype import Number
from pynative.backend.cpu.converting import cast_through

_TABLES_KEPT = 64
_tables: dict[object, Array] = {}


def by_table(
    kernel: Callable[..., Array], dtypes: tuple[Number, ...], out_dtype: Number
) -> Callable[..., Array]:
    """An elementwise kernel, whose one array is still to be cast through ``dtypes``."""

    def run(x: Array, *attributes: Any) -> Array:
        key = kernel, dtypes, out_dtype, repr(attributes)  # As text, 0.0 and -0.0 differ.
        table = _tables.get(key)
        if table is None:
            patterns = np.arange(1 << 16, dtype=np.uint16).view(x.dtype)
            table = kernel(cast_through(*dtypes)(patterns), *attributes).astype(out_dtype.dtype)
            if len(_tables) >= _TABLES_KEPT:
                _tables.clear()
            _tables[key] = table
        return halves.look_up(table, x)

    return run
