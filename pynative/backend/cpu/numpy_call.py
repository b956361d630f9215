"""A plan as a function on ndarrays: the fallback that makes any backend right."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from ops.device import CPU
from ops.op_def import AnyOp, OpDef
from ops.registry import get_op_def
from ops.spec import TensorSpec, spec_of
from pynative.backend.cpu.compiling import compile
from pynative.backend.executable import run_executable
from pynative.plan import InputCasts, OperandCasts, Plan, written_in
from pynative.tensor import Tensor, wrap
from pynative.tree import tree_map

_RULES = ("infer", "infer_call", "whole_axes", "whole_axes_call", "default_dtype", "grad")


class Outcome(NamedTuple):
    """The result of a call that writes no array in place."""

    result: Any
    written: tuple[Any, ...] = ()
    """The new value of each tensor that the op writes."""


class NumpyCall:
    """Runs a plan on ndarrays of any shape, such as blocks. It writes none of them, and pickles."""

    def __init__(self, plan: Plan) -> None:
        out_specs = plan.out_specs and tuple(map(_of_any_shape, plan.out_specs))
        casts = tree_map(_from_cpu, plan.casts)
        self.plan = attrs.evolve(plan, device=CPU, casts=casts, input_specs=(), out_specs=out_specs)
        self._executable = compile(self.plan)

    def __call__(self, values: list[Any]) -> Outcome:
        op, values = self.plan.op, list(values)
        for position in op.written_positions:
            values[position] = tree_map(lambda x: x.copy(), values[position])
        written = tuple(written_in(op, values))
        for position, casts in zip(op.input_positions, self.plan.casts, strict=True):
            values[position] = _as_tensors(values[position], casts)
        result = run_executable(self._executable, values)
        return Outcome(tree_map(lambda x: x._data if isinstance(x, Tensor) else x, result), written)

    def __reduce__(self) -> tuple[Any, ...]:
        plan, op = self.plan, self.plan.op
        decisions = (CPU, plan.casts, (), plan.attributes, plan.out_type, plan.out_specs)
        return _unpickle, (op.name if op.tags.standard_name else _without_rules(op), decisions)


def _without_rules(op: AnyOp) -> AnyOp:
    """A user's op is sent whole, as the other process may not know it. Its rules are not needed."""
    bare = object.__new__(OpDef)
    vars(bare).update(vars(op), static_attributes=op.static_attributes, grad_rules={})
    vars(bare).update(dict.fromkeys(_RULES))
    return bare


def _unpickle(op: str | AnyOp, decisions: tuple[Any, ...]) -> NumpyCall:
    return NumpyCall(Plan(get_op_def(op), *decisions))


def _from_cpu(casts: OperandCasts) -> OperandCasts:
    layouts: Any = casts.layouts and tuple(each.with_device(CPU) for each in casts.layouts)
    return attrs.evolve(casts, device=CPU, layouts=layouts)


def _of_any_shape(spec: TensorSpec) -> TensorSpec:
    return spec.with_device(CPU) if spec.layout else spec_of(None, spec.dtype)


def _as_tensors(value: Any, casts: InputCasts) -> Any:
    if isinstance(casts, tuple):
        return tuple(map(_as_tensors, value, casts))
    if casts is None or casts.kind != "tensor":
        return value
    return wrap(np.asarray(value), casts.layouts[0] if casts.layouts else None)
