"""A plan as a function on ndarrays: the fallback that makes any backend right."""

import importlib
from typing import TYPE_CHECKING, Any

import attrs

from ops.binding import bind
from ops.device import CPU
from ops.registry import get_op_def
from ops.spec import TensorSpec, spec_of
from pynative.plan.inputs import InputCasts
from pynative.plan.preparing import prepare
from pynative.plan.running import run_plan
from pynative.tensor import Tensor, wrap

if TYPE_CHECKING:
    from pynative.plan.plan import Plan


class NumpyCall:
    """It has the op's signature, and runs the plan's twin on the CPU, for inputs of any shape."""

    def __init__(self, plan: "Plan") -> None:
        out_specs = plan.out_specs and tuple(map(_of_any_shape, plan.out_specs))
        casts = _from_cpu(plan.casts)
        twin = attrs.evolve(plan, device=CPU, casts=casts, input_specs=(), out_specs=out_specs)
        twin.is_taped = False  # A tape hears of the whole call.
        self.plan = prepare(twin)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plan = self.plan
        values = bind(plan.op, args, kwargs)
        for position, casts in zip(plan.op.input_positions, plan.casts, strict=True):
            values[position] = _as_tensors(values[position], casts)
        return _as_arrays(run_plan(plan, values))

    def __reduce__(self) -> tuple[Any, ...]:
        plan, op = self.plan, self.plan.op
        module = None if op.trusted else getattr(op.kernel, "__module__", None)
        decisions = (CPU, plan.casts, (), plan.attributes, plan.out_type, plan.out_specs)
        return _unpickle, (module, op.name, type(plan), decisions)


def _unpickle(
    module: str | None, op_name: str, plan_class: type["Plan"], decisions: tuple[Any, ...]
) -> NumpyCall:
    if module is not None:
        importlib.import_module(module)  # That registers a user's op.
    return NumpyCall(plan_class(get_op_def(op_name), *decisions))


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
    return wrap(value, casts.layouts[0] if casts.layouts else None)


def _as_arrays(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result._data
    is_several = isinstance(result, list | tuple) and all(isinstance(x, Tensor) for x in result)
    return tuple(each._data for each in result) if is_several else result
