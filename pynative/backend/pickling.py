"""The stored form of a tensor: built-in types alone, so it outlives NumPy's and our internals."""

from typing import Any

import numpy as np

from ops.casting import Array
from ops.device import CPU, META
from ops.errors import DispatchValueError
from ops.spec import TensorSpec
from pynative.backend import BACKENDS
from pynative.backend.meta import MetaArray

VERSION = 2
"""Version 1 has no device."""


def pack(data: Array | None, spec: TensorSpec, name: str | None) -> dict[str, Any]:
    """A tensor's buffer, as little-endian bytes in C order, with what describes it."""
    if data is not None and not np.little_endian:
        data = data.byteswap()
    return {
        "version": VERSION,
        "dtype": spec.dtype.name,
        "shape": spec.shape,
        "format": spec.format.value,
        "c0": spec.layout.c0 if spec.layout else None,
        "groups": spec.groups,
        "device": str(spec.device),
        "name": name,
        "data": None if data is None else data.tobytes(),
    }


def unpack(state: dict[str, Any]) -> tuple[Any, TensorSpec, str | None]:
    """The inverse of ``pack``."""
    if state["version"] > VERSION:
        raise DispatchValueError(
            f"this tensor was stored in format {state['version']}, and this release reads up to "
            f"{VERSION}. Upgrade pynative."
        )
    fields = [state[name] for name in ("shape", "dtype", "format", "c0", "groups")]
    spec = TensorSpec(*fields, device=state.get("device", CPU))  # type: ignore[misc]
    shape: Any = spec.device_shape
    if spec.device is META:
        return MetaArray(shape, spec.dtype), spec, state["name"]
    data = np.frombuffer(state["data"], spec.dtype.dtype).reshape(shape)
    if not np.little_endian:
        data = data.byteswap()
    return BACKENDS[spec.device].from_numpy(data), spec, state["name"]
