"""Stage 5: the backend applies the casts and runs the kernel, whose result must be as predicted."""

from ops.errors import DispatchTypeError
from ops.spec import TensorSpec
from pynative.backend import BACKEND
from pynative.mode import Mode
from pynative.plan import Plan
from pynative.run_info import FrontendOpRunInfo


def execute(info: FrontendOpRunInfo, mode: Mode) -> Plan | None:
    """Carry out the decisions so far, and give them as a plan unless replay is off."""
    for operand in info.operands:
        if isinstance(operand.value, TensorSpec):
            raise DispatchTypeError(
                f"{operand.name} is a spec, which has no data. pn.explain takes specs."
            )
    return BACKEND.run(info, mode.key is not None)
