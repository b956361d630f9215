"""The table of backends by device, and what each backend provides."""

import importlib
from typing import Any, Protocol

from ops.casting import Array
from ops.device import DASK, Device
from ops.errors import MissingExtraError
from ops.spec import TensorSpec
from pynative.plan import Plan


class Backend(Protocol):
    """What the dispatcher needs of a device. With these alone, every op runs, through NumPy."""

    def describe(self, array: Any) -> TensorSpec | None:
        """The shape and dtype of one of this backend's arrays. None for any other object."""

    def from_numpy(self, array: Array) -> Any:
        """An array of this backend with a copy of these values."""

    def to_numpy(self, array: Any) -> Array:
        """The values of one of this backend's arrays."""


class InternalBackend(Backend, Protocol):
    """A backend as the table holds it. Its arrays are what a tensor holds as its data."""

    def compile(self, plan: Plan, similar: Any = None) -> Any:
        """An ``Executable`` for a plan. It may reuse parts of one whose plan has the same casts."""

    def import_array(self, array: Any) -> Any:
        """A tensor's data, over an array that the caller holds."""

    def export_array(self, data: Any) -> Any:
        """The array in a tensor's data, for the caller to hold."""


class _Backends(dict[Device, InternalBackend]):
    def __missing__(self, device: Device) -> InternalBackend:
        if device is not DASK:
            raise KeyError(device)
        try:
            importlib.import_module("dask.array")
        except ImportError:
            raise MissingExtraError(
                "the device 'dask' needs Dask. Install pynative with its dask extra."
            ) from None
        return self.setdefault(DASK, importlib.import_module("pynative.backend.dask").backend())


BACKENDS = _Backends()
"""``pynative.backend`` adds the CPU and meta. Dask's backend is imported on first use."""
