"""From a run-info that has passed ``predict`` to its plan."""

from typing import Any, Literal

from ops.casting import widened
from ops.dtype import HALVES, Number
from pynative.plan.inputs import InputCasts, OperandCasts
from pynative.plan.plan import Plan
from pynative.plan.preparing import prepare
from pynative.run_info import Cast, FrontendOpRunInfo, Operand
from pynative.tensor import Tensor


def plan_of(info: FrontendOpRunInfo) -> Plan:
    """The decisions in a run-info, without its data."""
    op, decided, widens = info.op_def, info.casts_by_operand(), _widens(info)

    def casts_of(bound: Any) -> Any:
        if type(bound) is Operand:
            return _operand_casts(bound, decided.get(bound.name, []), widens)
        return tuple(map(casts_of, bound)) if type(bound) is tuple else None

    casts: tuple[InputCasts, ...] = casts_of(info.bound)
    attributes = {name: info.attrs[name] for name in op.planned}
    plan = Plan(op, info.device, casts, info.inputs, attributes, info.out_type, info.out_specs)
    return prepare(plan)


def _widens(info: FrontendOpRunInfo) -> bool:
    """Whether the kernel gets float32 in place of 16-bit floats."""
    if info.op_def.widen != "scalars":
        return info.op_def.widen
    return any(each.given.weak and each.spec.dtype in HALVES for each in info.operands)


def _operand_casts(operand: Operand, decided: list[Cast], widens: bool) -> OperandCasts:
    given, spec, rule = operand.given, operand.spec, operand.input_rule
    dtypes = [given.dtype]
    kind: Literal["tensor", "number", "numpy scalar"]
    if given.weak:
        kind = "number"
        dtypes.append(widened(spec.dtype) if widens else spec.dtype)  # It is rounded once.
    else:
        kind = "tensor" if isinstance(operand.value, Tensor) else "numpy scalar"
        dtypes += [each.target for each in decided if isinstance(each.target, Number)]
        if widens and dtypes[-1] in HALVES and not rule.write:
            dtypes.append(widened(dtypes[-1]))
    layouts = (given, spec) if given.layout or spec.layout else None
    return OperandCasts(operand.name, rule, kind, given.device, tuple(dtypes), layouts)
