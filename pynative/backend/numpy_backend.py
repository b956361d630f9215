"""The NumPy backend: a call's first run, and the plan for the later ones."""

from typing import Any

from ops.casting import quiet
from ops.dtype import HALVES
from ops.op_def import AnyOp
from ops.out_type import OutType
from ops.spec import TensorSpec
from pynative.backend import calling, loaders, results
from pynative.plan import Plan
from pynative.run_info import FrontendOpRunInfo


def run(info: FrontendOpRunInfo, keep: bool) -> Plan | None:
    """What an op's entry does on a replay, but for any op, and with the result always checked."""
    op, values = info.op_def, info.values
    widened = op.widen is not False and _widens(info)
    loads = loaders.for_inputs(info, widened)
    loaded: list[Any] = []
    for i, load in enumerate(loads):
        loaded.append(values[i]._data if load is None else load(values[i]))
    kwargs: dict[str, Any] = {}
    if len(loaded) != len(op.args) or len(loaded) != op.positional:
        inputs = iter(loaded)
        loaded, kwargs = op.arrange(
            [next(inputs) if a.input else info.attrs[a.name] for a in op.args]
        )
    try:
        if op.builtin:
            result = quiet().run(op.kernel, *loaded, **kwargs)
        else:
            result = calling.run_users_kernel(info, op.kernel, *loaded, **kwargs)
    except Exception as error:
        calling.blame(error, info)
        raise
    finally:
        if op.writes:
            calling.after_write(op, values)

    predicted = info.out_specs
    info.result, info.outputs = results.deliver(op, info.out_type, predicted, result, values)
    info.out_specs = tuple(map(results.spec_of_tensor, info.outputs))
    if not keep or (op.indexes and not op.builtin):  # A plan would not hold it to its shapes.
        return None
    attributes = tuple([info.attrs[name] for name in op.planned])
    casts_alone = Plan(loads, widened, op.kernel)
    return adapt(casts_alone, op, attributes, info.out_type, predicted, values)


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
