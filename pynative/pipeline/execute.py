"""Stage 5: the backend applies the casts and runs the kernel, whose result must be as predicted."""

from ops.errors import DispatchError, DispatchMemoryError, DispatchTypeError, as_refusal
from ops.op_def import AnyOp
from ops.spec import TensorSpec
from pynative.backend.reading import has_room
from pynative.mode import Mode
from pynative.plan import BACKEND
from pynative.plan.plan import Plan
from pynative.run_info import FrontendOpRunInfo


def execute(info: FrontendOpRunInfo, mode: Mode) -> Plan | None:
    """Carry out the decisions so far, and give them as a plan unless replay is off."""
    for operand in info.operands:
        if isinstance(operand.value, TensorSpec):
            raise DispatchTypeError(
                f"{operand.name} is a spec, which has no data. pn.explain takes specs."
            )
    check_room(info.op_def, info.out_specs)
    try:
        return BACKEND.run(info, mode.key is not None)
    except MemoryError as error:  # Around the kernel: for a change of format, or for rounding.
        if isinstance(error, DispatchError) or not info.op_def.builtin:
            raise
        raise as_refusal(error) or error from error


def check_room(op: AnyOp, specs: tuple[TensorSpec, ...] | None) -> None:
    """Refuse a result that cannot be allocated, before a kernel spends hours on its way there."""
    for spec in specs or ():
        if not op.view and not has_room((spec.size or 0) * spec.dtype.nbits // 8):
            raise DispatchMemoryError(f"there is not enough memory for the result, a {spec}.")
