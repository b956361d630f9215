"""The NumPy backend: a call's first run, and the plan for the later ones."""

from collections.abc import Callable
from typing import Any

from ops.casting import quiet
from ops.dtype import HALVES
from ops.op_def import AnyOp
from ops.out_type import OutType
from ops.spec import TensorSpec
from pynative.backend import blocks
from pynative.plan import calling, loaders, relayout, results
from pynative.plan.loaders import bare
from pynative.plan.plan import Loader, Plan
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor


def run(info: FrontendOpRunInfo, keep: bool) -> Plan | None:
    """What an op's entry does on a replay, but for any op, and with the result always checked."""
    op, values = info.op_def, info.values
    widened = op.widen is not False and _widens(info)
    loads, kernel = loaders.for_inputs(info, widened), op.kernel
    if (widened or info.casts) and _suits_blocks(info):
        converters = loaders.converters(info, widened)
        kernel = blocks.in_blocks(kernel, converters, (info.out_specs or ())[0].dtype)
        loads = tuple(
            None if convert else load for load, convert in zip(loads, converters, strict=True)
        )
        widened = False
    try:
        if op.writes and any(map(relayout.needs_stand_in, info.operands)):
            with relayout.writing_through(info) as buffers:
                result = _call(info, kernel, loads, info.values)
            result, keep = buffers.get(id(result), result), False
        else:
            result = _call(info, kernel, loads, values)
    finally:
        if op.writes:
            calling.after_write(op, values)

    predicted = info.out_specs
    info.result, info.outputs = results.deliver(op, info.out_type, predicted, result, values)
    if len(info.outputs) != 1 or predicted is None or info.outputs[0]._spec is not predicted[0]:
        info.out_specs = tuple([each._spec for each in info.outputs])
    if not keep or (op.indexes and not op.builtin):  # A plan would not hold it to its shapes.
        return None
    attributes = tuple([info.attrs[name] for name in op.planned])
    if kernel is op.kernel and calling.takes_all_by_position(op):
        kernel = calling.by_position(kernel)
    casts_alone = Plan(loads, widened, kernel)
    return adapt(casts_alone, op, attributes, info.out_type, predicted, values)


def _call(
    info: FrontendOpRunInfo,
    kernel: Callable[..., Any],
    loads: tuple[Loader | None, ...],
    values: tuple[Any, ...],
) -> Any:
    op = info.op_def
    try:
        args = []
        for i, load in enumerate(loads):
            value = values[i]
            args.append(
                value._data if load is None and type(value) is Tensor else (load or bare)(value)
            )
        kwargs: dict[str, Any] = {}
        if len(args) != len(op.args) or len(args) != op.positional:
            inputs = iter(args)
            args, kwargs = op.arrange(
                [next(inputs) if a.input else info.attrs[a.name] for a in op.args]
            )
        if op.builtin:
            return quiet().run(kernel, *args, **kwargs)
        return calling.run_users_kernel(info, kernel, *args, **kwargs)
    except Exception as error:
        calling.blame(error, info)
        raise


def adapt(
    plan: Plan,
    op: AnyOp,
    attributes: tuple[Any, ...],
    out_type: OutType | None,
    out_specs: tuple[TensorSpec, ...] | None,
    values: tuple[Any, ...],
) -> Plan:
    """A plan with the casts of ``plan``, for these outputs."""
    spec, finish = results.finishing(op, out_type, out_specs, values, plan.widened)
    return Plan(plan.loaders, plan.widened, plan.kernel, attributes, spec, finish)


def _suits_blocks(info: FrontendOpRunInfo) -> bool:
    """Whether converting the inputs whole would take much memory, and there is no need to."""
    op = info.op_def
    return (
        op.builtin and op.elementwise and blocks.is_large(info.out_specs) and not info.has_formats
    )


def _widens(info: FrontendOpRunInfo) -> bool:
    always = info.op_def.widen is True
    for each in info.operands:  # noqa: SIM110  # A generator would cost more than the loop.
        if each.spec.dtype in HALVES and (always or each.given.weak):
            return True
    return False
