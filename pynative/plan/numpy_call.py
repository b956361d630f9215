"""A plan as a function on ndarrays: the fallback that makes any backend right."""

from typing import TYPE_CHECKING, Any

import attrs

from ops.device import CPU
from ops.op_def import AnyOp, OpDef
from ops.registry import get_op_def
from ops.spec import TensorSpec, spec_of
from pynative.backend.cells import Outcome, map_nested, written_in
from pynative.backend.cpu import as_host_array
from pynative.plan.inputs import InputCasts
from pynative.plan.preparing import prepare
from pynative.plan.running import run_plan
from pynative.tensor import Tensor, wrap

if TYPE_CHECKING:
    from pynative.plan.plan import Plan

_RULES = ("infer", "infer_call", "whole_axes", "whole_axes_call", "default_dtype", "grad")


class NumpyCall:
    """Runs a copy of the plan on the CPU, for inputs of any shape. It writes none of them."""

    def __init__(self, plan: "Plan") -> None:
        out_specs = plan.out_specs and tuple(map(_of_any_shape, plan.out_specs))
        casts = _from_cpu(plan.casts)
        on_cpu = attrs.evolve(plan, device=CPU, casts=casts, input_specs=(), out_specs=out_specs)
        on_cpu.is_taped = False  # A tape records the whole call, and not each block.
        self.plan = prepare(on_cpu)

    def __call__(self, values: list[Any]) -> Outcome:
        plan = self.plan
        values = list(values)
        for position in plan.op.written_positions:
            if values[position] is not None:
                values[position] = map_nested(lambda x: x.copy(), values[position])
        written = tuple(written_in(plan, values))
        for position, casts in zip(plan.op.input_positions, plan.casts, strict=True):
            values[position] = _as_tensors(values[position], casts)
        result = run_plan(plan, values)
        arrays = map_nested(lambda x: x._data if isinstance(x, Tensor) else x, result)
        return Outcome(arrays, written)

    def __reduce__(self) -> tuple[Any, ...]:
        plan, op = self.plan, self.plan.op
        decisions = (CPU, plan.casts, (), plan.attributes, plan.out_type, plan.out_specs)
        return _unpickle, (op.name if op.trusted else _without_rules(op), type(plan), decisions)


def _without_rules(op: AnyOp) -> AnyOp:
    """A user's op is sent whole, as the other process may not know it. Its rules are not needed."""
    bare = object.__new__(OpDef)
    vars(bare).update(vars(op), planned=op.planned, grad_rules={}, **dict.fromkeys(_RULES))
    return bare


def _unpickle(op: str | AnyOp, plan_class: type["Plan"], decisions: tuple[Any, ...]) -> NumpyCall:
    return NumpyCall(plan_class(get_op_def(op), *decisions))


def _from_cpu(casts: Any) -> Any:
    if isinstance(casts, tuple):
        return tuple(map(_from_cpu, casts))
    if casts is None:
        return None
    layouts: Any = casts.layouts and tuple(each.with_device(CPU) for each in casts.layouts)
    return attrs.evolve(casts, device=CPU, layouts=layouts)


def _of_any_shape(spec: TensorSpec) -> TensorSpec:
    return spec.with_device(CPU) if spec.layout else spec_of(None, spec.dtype)


def _as_tensors(value: Any, casts: InputCasts) -> Any:
    if isinstance(casts, tuple):
        return tuple(map(_as_tensors, value, casts))
    if casts is None or casts.kind != "tensor":
        return value
    return wrap(as_host_array(value), casts.layouts[0] if casts.layouts else None)
