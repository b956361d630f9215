"""The seam between deciding and doing. Only a backend touches data."""

from typing import Any, Protocol

from ops.op_def import AnyOp
from ops.out_type import OutType
from ops.spec import TensorSpec
from pynative.plan import numpy_backend
from pynative.plan.plan import Plan
from pynative.run_info import FrontendOpRunInfo


class Backend(Protocol):
    """What the dispatcher needs of a device."""

    def run(self, info: FrontendOpRunInfo, keep: bool) -> Plan | None:
        """Look up the op's kernel, run the call and check its result. With ``keep``, plan it."""

    def adapt(
        self,
        plan: Plan,
        op: AnyOp,
        attributes: tuple[Any, ...],
        out_type: OutType | None,
        out_specs: tuple[TensorSpec, ...] | None,
        values: tuple[Any, ...],
    ) -> Plan:
        """A plan with the same casts, for other shapes."""


BACKEND: Backend = numpy_backend
"""That of the CPU, which is the only device."""
