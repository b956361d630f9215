"""The stored form of a tensor: built-in types alone, so it outlives NumPy's and our internals."""

from typing import Any

import numpy as np

from ops.casting import Array
from ops.errors import DispatchValueError
from ops.spec import TensorSpec

VERSION = 1


def pack(data: Array, spec: TensorSpec, name: str | None) -> dict[str, Any]:
    """A tensor's buffer, as little-endian bytes in C order, with what describes it."""
    return {
        "version": VERSION,
        "dtype": spec.dtype.name,
        "shape": spec.shape,
        "format": spec.format.value,
        "c0": spec.layout and spec.layout.c0,
        "groups": spec.groups,
        "name": name,
        "data": (data if np.little_endian else data.byteswap()).tobytes(),
    }


def unpack(state: dict[str, Any]) -> tuple[Array, TensorSpec, str | None]:
    """The inverse of ``pack``."""
    if state["version"] > VERSION:
        raise DispatchValueError(
            f"this tensor was stored in format {state['version']}, and this release reads up to "
            f"{VERSION}. Upgrade pynative."
        )
    spec = TensorSpec(state["shape"], state["dtype"], state["format"], state["c0"], state["groups"])
    shape: Any = spec.device_shape
    data = np.frombuffer(state["data"], spec.dtype.dtype).reshape(shape)
    return data.copy() if np.little_endian else data.byteswap(), spec, state["name"]
