"""All that knows what an array is. A backend sees no Tensor and no run-info."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ops.casting import Array
from ops.device import CPU, META, Device, add_device
from ops.spec import TensorSpec
from pynative.backend import cpu, meta

if TYPE_CHECKING:
    from pynative.plan import Plan


class Backend(Protocol):
    """What the dispatcher needs of a device."""

    def describe(self, array: object) -> TensorSpec | None:
        """The shape and dtype of one of this backend's arrays. None for any other object."""

    def from_numpy(self, array: Array) -> Any:
        """An array of this backend with these values. Writing it must leave ``array`` as it is."""

    def to_numpy(self, array: Any) -> Array:
        """The values of one of this backend's arrays."""

    def kernel(self, plan: "Plan") -> Callable[..., Any] | None:
        """The function that does the whole call: it casts, computes and rounds.

        It has the op's signature. It gets this backend's arrays in their own dtypes and formats,
        and numbers as they were given. ``plan.on_numpy()`` is such a function for ndarrays.

        A backend whose arrays are ndarrays may answer None, and the plan does all that itself.
        """


BACKENDS: dict[Device, Backend] = {CPU: cpu, META: meta}


def add_backend(name: str, backend: Backend) -> Device:
    """Make a device of this name, which ``backend`` serves."""
    device = add_device(name)
    BACKENDS[device] = backend
    return device
