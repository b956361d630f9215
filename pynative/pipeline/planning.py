"""From a run-info that has passed ``predict`` to its plan."""

from typing import Any, Literal

from ops.casting import compute_dtype
from ops.dtype import HALVES, Number
from ops.recipes import Quantization
from pynative.plan import InputCasts, OperandCasts, Plan
from pynative.run_info import Cast, FrontendOpRunInfo, Operand
from pynative.tensor import Tensor


def plan_of(info: FrontendOpRunInfo) -> Plan:
    """The decisions in a run-info, without its data."""
    op = info.op_def
    casts = _casts_of(info.bound, info.casts_by_operand(), _widens(info))
    attributes = {name: info.attrs[name] for name in op.static_attributes}
    return Plan(op, info.device, casts, info.inputs, attributes, info.out_type, info.out_specs)


def _casts_of(bound: tuple[Any, ...], decided: dict[str, list[Cast]], widens: bool) -> Any:
    """``bound``, with each operand's casts in its place, and None for an index's other parts."""
    casts: list[InputCasts] = []
    for each in bound:
        if type(each) is Operand:
            casts.append(_operand_casts(each, decided.get(each.name, []), widens))
        else:
            casts.append(_casts_of(each, decided, widens) if type(each) is tuple else None)
    return tuple(casts)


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
        dtypes.append(compute_dtype(spec.dtype) if widens else spec.dtype)  # It is rounded once.
    else:
        kind = "tensor" if isinstance(operand.value, Tensor) else "numpy scalar"
        for cast in decided:
            if isinstance(cast.target, Number):
                dtypes.append(cast.target)
        if widens and dtypes[-1] in HALVES and not rule.write:
            dtypes.append(compute_dtype(dtypes[-1]))
    layouts = (given, spec) if given.layout or spec.layout else None
    quantization = next((x.target for x in decided if isinstance(x.target, Quantization)), None)
    return OperandCasts(
        operand.name, rule, kind, given.device, tuple(dtypes), layouts, quantization
    )
