"""The NumPy backend: a call's first run, and the plan for the later ones."""

from typing import Any

from ops.casting import quiet
from ops.dtype import HALVES
from ops.op_def import AnyOp
from ops.out_type import OutType
from ops.spec import TensorSpec
from pynative.backend import calling, loaders, relayout, results
from pynative.plan import Loader, Plan
from pynative.run_info import FrontendOpRunInfo


def run(info: FrontendOpRunInfo, keep: bool) -> Plan | None:
    """What an op's entry does on a replay, but for any op, and with the result always checked."""
    op, values = info.op_def, info.values
    widened = op.widen is not False and _widens(info)
    loads = loaders.for_inputs(info, widened)
    try:
        if op.writes and any(map(relayout.needs_stand_in, info.operands)):
            with relayout.writing_through(info) as buffers:
                result = _call(info, loads, info.values)
            result, keep = buffers.get(id(result), result), False
        else:
            result = _call(info, loads, values)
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
    casts_alone = Plan(loads, widened, op.kernel)
    return adapt(casts_alone, op, attributes, info.out_type, predicted, values)


def _call(
    info: FrontendOpRunInfo, loads: tuple[Loader | None, ...], values: tuple[Any, ...]
) -> Any:
    op = info.op_def
    args: list[Any] = []
    for i, load in enumerate(loads):
        args.append(values[i]._data if load is None else load(values[i]))
    kwargs: dict[str, Any] = {}
    if len(args) != len(op.args) or len(args) != op.positional:
        inputs = iter(args)
        args, kwargs = op.arrange(
            [next(inputs) if a.input else info.attrs[a.name] for a in op.args]
        )
    try:
        if op.builtin:
            return quiet().run(op.kernel, *args, **kwargs)
        return calling.run_users_kernel(info, op.kernel, *args, **kwargs)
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


def _widens(info: FrontendOpRunInfo) -> bool:
    always = info.op_def.widen is True
    for each in info.operands:  # noqa: SIM110  # A generator would cost more than the loop.
        if each.spec.dtype in HALVES and (always or each.given.weak):
            return True
    return False
