"""All that knows what an array is. A backend sees no Tensor and no run-info."""

import importlib
from collections.abc import Callable
from typing import Any, Protocol

from ops.casting import Array
from ops.device import CPU, DASK, META, Device
from ops.errors import MissingExtraError
from ops.spec import TensorSpec
from pynative.backend import cpu, meta
from pynative.backend.cells import InCells


class Backend(Protocol):
    """What the dispatcher needs of a device. With these alone, every op runs, through NumPy."""

    def describe(self, array: Any) -> TensorSpec | None:
        """The shape and dtype of one of this backend's arrays. None for any other object."""

    def from_numpy(self, array: Array) -> Any:
        """An array of this backend with a copy of these values."""

    def to_numpy(self, array: Any) -> Array:
        """The values of one of this backend's arrays."""


class _Backends(dict[Device, Backend]):
    """The backends by device. Dask's is imported on first use."""

    def __missing__(self, device: Device) -> Backend:
        if device is not DASK:
            raise KeyError(device)
        try:
            importlib.import_module("dask.array")
        except ImportError:
            raise MissingExtraError(
                "the device 'dask' needs Dask. Install pynative with its dask extra."
            ) from None
        dask: Any = importlib.import_module("pynative.backend.dask")
        return self.setdefault(DASK, InCells(dask, dask.computation))


BACKENDS = _Backends({CPU: cpu, META: meta})

KERNELS: dict[tuple[str, Device], Callable[..., Any]] = {}
"""The kernels that users have registered, by the op's name and the device."""
