"""Stage 5: make a plan of the decisions so far, and run it."""

from collections.abc import Sequence
from typing import Any, NoReturn

from ops.device import CPU
from ops.errors import (
    DefinitionError,
    DispatchError,
    DispatchMemoryError,
    DispatchTypeError,
    as_refusal,
    listed,
    reraise_if_from_signal,
)
from ops.op_def import AnyOp
from ops.spec import TensorSpec
from pynative.backend.reading import has_room
from pynative.mode import Mode
from pynative.plan import Plan, plan_of, run_plan
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor

_SURELY_FITS = 2**20  # Elements.


def execute(info: FrontendOpRunInfo, mode: Mode) -> Plan | None:
    """Apply the casts, run the kernel and hold its result to the prediction.

    It gives the plan, unless that is a write under a tape, which only this stage can tell of.
    """
    op = info.op_def
    for operand in info.operands:
        if isinstance(operand.value, TensorSpec):
            raise DispatchTypeError(
                f"{operand.name} is a spec, which has no data. pn.explain takes specs."
            )
    check_room(op, info.out_specs)
    tapes = mode.tapes
    plan = plan_of(info, is_taped=tapes is not None and not op.writes)
    values: Sequence[Any] = info.values
    if op.attributes:
        inputs = iter(values)
        values = [next(inputs) if arg.input else info.attrs[arg.name] for arg in op.args]
    after_write = [each.before_write(plan, values) for each in tapes] if tapes and op.writes else []
    try:
        info.result = run_plan(plan, values, lambda: info)
    except Exception as error:
        reraise_if_from_signal(error)
        raise_for_call(error, info)
    for record in after_write:
        record(info.result)
    info.outputs = () if plan.out_type is None else _tensors_in(info.result)
    found = tuple([each._spec for each in info.outputs])
    if found != info.out_specs:  # The prediction left sizes unknown, or there was none.
        info.out_specs = found
    return None if tapes is not None and op.writes else plan


def _tensors_in(result: Any) -> tuple[Tensor, ...]:
    if isinstance(result, Tensor):
        return (result,)
    is_several = isinstance(result, list | tuple)
    return tuple(result) if is_several and all(isinstance(x, Tensor) for x in result) else ()


def check_room(op: AnyOp, specs: tuple[TensorSpec, ...] | None) -> None:
    """Refuse a result that cannot be allocated, before a kernel spends hours on its way there."""
    if op.view:
        return
    for spec in specs or ():
        may_not_fit = spec.device is CPU and (spec.size or 0) > _SURELY_FITS
        if may_not_fit and not has_room((spec.size or 0) * spec.dtype.nbits // 8):
            raise DispatchMemoryError(f"there is not enough memory for the result, a {spec}.")


def raise_for_call(error: Exception, info: FrontendOpRunInfo) -> NoReturn:
    """Raise the refusal that a kernel's exception stands for, or a user's own with a note."""
    guarded = [each.name for each in info.operands if not each.input_rule.write]
    if info.op_def.trusted:
        refusal = as_refusal(error)
        if refusal and refusal is not error:
            raise refusal from error
    elif type(error) is ValueError and "read-only" in str(error) and guarded:
        raise DefinitionError(
            f"the kernel wrote to a read-only array. If that is {listed(guarded)}, work on a copy, "
            "or mark it as Annotated[Any, Input(write=True)]."
        ) from error
    elif not isinstance(error, DispatchError) or error.run_info is not None:
        error.add_note(f"Raised by the kernel of {info}")
    raise error
