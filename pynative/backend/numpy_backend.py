"""The NumPy backend: from a run-info to a plan, and that plan's first run."""

from ops.casting import quiet
from ops.dtype import HALVES
from pynative.backend import calling, loaders, results
from pynative.plan import Plan
from pynative.run_info import FrontendOpRunInfo


def prepare(info: FrontendOpRunInfo) -> Plan:
    """The plan for this call, and for every later one with the same specs."""
    op = info.op_def
    widen = op.widen and _widens(info)
    return Plan(
        loaders.for_inputs(info, widen),
        tuple([info.attrs[name] for name in op.planned]),
        op.kernel,
        results.finisher(info, widen),
    )


def _widens(info: FrontendOpRunInfo) -> bool:
    halves = [each for each in info.operands if each.spec.dtype in HALVES]
    if info.op_def.widen == "scalars":
        return any(each.given.weak for each in halves)
    return bool(halves) or any(spec.dtype in HALVES for spec in info.out_specs or ())


def run(plan: Plan, info: FrontendOpRunInfo) -> None:
    """What an op's entry does on a replay, for any op, and with the result always checked."""
    op, values = info.op_def, info.values
    inputs = iter(
        [
            value._data if load is None else load(value)
            for load, value in zip(plan.loaders, values, strict=True)
        ]
    )
    args, kwargs = op.arrange(
        [next(inputs) if arg.input else info.attrs[arg.name] for arg in op.args]
    )
    try:
        if op.builtin:
            result = quiet().run(plan.kernel, *args, **kwargs)
        else:
            result = calling.run_users_kernel(info, plan.kernel, *args, **kwargs)
    except Exception as error:
        calling.blame(error, info)
        raise
    finally:
        if op.writes:
            calling.after_write(op, values)
    info.result, info.outputs = results.deliver(op, info.out_type, info.out_specs, result, values)
    info.out_specs = tuple([each._spec for each in info.outputs])
