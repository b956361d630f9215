"""Stage 5: the backend applies the casts and runs the kernel, whose result must be as predicted."""

from ops.attributes import Device
from ops.errors import DispatchTypeError
from ops.spec import TensorSpec
from pynative.backend import BACKENDS
from pynative.mode import Mode
from pynative.plan import Plan
from pynative.run_info import FrontendOpRunInfo


def execute(info: FrontendOpRunInfo, mode: Mode) -> Plan:
    """Turn the decisions so far into a plan, and run it."""
    for operand in info.operands:
        if isinstance(operand.value, TensorSpec):
            raise DispatchTypeError(
                f"{operand.name} is a spec, which has no data. pn.explain takes specs."
            )
    backend = BACKENDS[Device.CPU]
    plan = backend.prepare(info)
    backend.run(plan, info)
    return plan
