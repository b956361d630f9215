"""The seam between deciding and doing. Only a backend touches data."""

from typing import Protocol

from ops.attributes import Device
from pynative.backend import numpy_backend
from pynative.plan import Plan
from pynative.run_info import FrontendOpRunInfo


class Backend(Protocol):
    """What the ``execute`` stage needs of a device."""

    def prepare(self, info: FrontendOpRunInfo) -> Plan:
        """Look up the op's kernel, and turn the run-info's casts and specs into a plan."""

    def run(self, plan: Plan, info: FrontendOpRunInfo) -> None:
        """Run a new plan, check its result against the prediction, and put it in the run-info."""


BACKENDS: dict[Device, Backend] = {Device.CPU: numpy_backend}
