"""Stage 5: make a plan of the decisions so far, compile it, and run it."""

from collections.abc import Sequence
from typing import Any, NoReturn

from ops.binding import bind
from ops.device import CPU
from ops.errors import (
    DefinitionError,
    DispatchError,
    DispatchMemoryError,
    DispatchTypeError,
    as_dispatch_error,
    listed,
    reraise_if_from_signal,
)
from ops.op_def import AnyOp
from ops.spec import TensorSpec
from pynative.backend import compile_plan
from pynative.backend.executable import Executable, run_executable
from pynative.context import intercept
from pynative.host_arrays import fits_in_memory
from pynative.pipeline.planning import plan_of
from pynative.run_info import FrontendOpRunInfo
from pynative.settings import Settings
from pynative.tensor import Tensor

_SURELY_FITS = 2**20  # Elements.


def execute(info: FrontendOpRunInfo, settings: Settings) -> Executable:
    """Apply the casts, run the kernel, and check its result against the prediction."""
    op = info.op_def
    for operand in info.operands:
        if isinstance(operand.value, TensorSpec):
            raise DispatchTypeError(
                f"{operand.name} is a spec, which has no data. pn.explain takes specs."
            )
    check_fits_in_memory(op, info.out_specs)
    executable, values = compile_plan(plan_of(info)), _values_of(info)

    def run() -> Any:
        try:
            result = run_executable(executable, values, lambda: info)
        except Exception as error:
            reraise_if_from_signal(error)
            raise_for_call(error, info)
        note_result(info, result)
        return result

    info.result = intercept(op, values, run, executable.plan, info)
    return executable


def _values_of(info: FrontendOpRunInfo) -> Sequence[Any]:
    """One value for each parameter. As in a replay, a tensor given as an attribute stays one."""
    op, inputs = info.op_def, info.values
    if not op.attributes:
        return inputs
    values = list(bind(op, info.args, info.kwargs))
    for position, arg in enumerate(op.args):
        if not arg.input and not isinstance(values[position], Tensor):
            values[position] = info.attrs[arg.name]
    for position, value in zip(op.input_positions, inputs, strict=True):
        values[position] = value
    return values


def note_result(info: FrontendOpRunInfo, result: Any) -> None:
    """Fill in the part of a run-info that ``execute`` is responsible for."""
    info.result, info.stage = result, "execute"
    info.outputs = () if info.out_type is None else tensors_in(result)
    found = tuple([each._spec for each in info.outputs])
    if found != info.out_specs:  # The prediction left sizes unknown, or there was none.
        info.out_specs = found


def tensors_in(result: Any) -> tuple[Tensor, ...]:
    """The outputs in what a call returns."""
    if isinstance(result, Tensor):
        return (result,)
    is_several = isinstance(result, list | tuple)
    return tuple(result) if is_several and all(isinstance(x, Tensor) for x in result) else ()


def check_fits_in_memory(op: AnyOp, specs: tuple[TensorSpec, ...] | None) -> None:
    """Raise an error if a result cannot be allocated, before the kernel spends time on it."""
    if op.view:
        return
    for spec in specs or ():
        may_not_fit = spec.device is CPU and (spec.size or 0) > _SURELY_FITS
        if may_not_fit and not fits_in_memory((spec.size or 0) * spec.dtype.nbits // 8):
            raise DispatchMemoryError(f"there is not enough memory for the result, a {spec}.")


def raise_for_call(error: Exception, info: FrontendOpRunInfo) -> NoReturn:
    """Raise a built-in kernel's exception as a DispatchError, or a user's kernel's with a note."""
    guarded = [each.name for each in info.operands if not each.input_rule.write]
    if info.op_def.tags.numpy_kernel:
        dispatch_error = as_dispatch_error(error)
        if dispatch_error and dispatch_error is not error:
            raise dispatch_error from error
    elif type(error) is ValueError and "read-only" in str(error) and guarded:
        raise DefinitionError(
            f"the kernel wrote to a read-only array. If that is {listed(guarded)}, work on a copy, "
            "or mark it as Annotated[Any, Input(write=True)]."
        ) from error
    elif not isinstance(error, DispatchError) or error.run_info is not None:
        error.add_note(f"Raised by the kernel of {info}")
    raise error
