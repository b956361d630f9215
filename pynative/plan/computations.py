"""The ways to compute a call on another library's arrays."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from ops.casting import widened
from ops.dtype import HALVES, Number
from ops.out_type import TENSOR
from ops.registry import get_op_def
from ops.spec import TensorSpec
from pynative.backend import BACKENDS, KERNELS
from pynative.backend.cells import Computation, InCells, Outcome, map_nested, written_in
from pynative.backend.cpu import HostArray
from pynative.call_site import caller
from pynative.plan.inputs import InputCasts, OperandCasts
from pynative.plan.loading import casting_loader

if TYPE_CHECKING:
    from pynative.plan.plan import Plan


def computation_for(plan: "Plan") -> Computation:
    """A registered kernel, or else the backend's own way, or else NumPy."""
    cells = _cells_of(plan)
    kernel = KERNELS.get((plan.op.name, plan.device))
    own = cells.computation(plan, caller) if cells.computation else None
    fallback = own or _through_numpy(plan)
    has_formats = any(each.layouts for each in plan.operands)
    return fallback if kernel is None or has_formats else _by_kernel(plan, kernel, fallback)


def _cells_of(plan: "Plan") -> InCells:
    cells = BACKENDS[plan.device]
    assert isinstance(cells, InCells)
    return cells


def _through_numpy(plan: "Plan") -> Computation:
    backend, on_numpy = _cells_of(plan).backend, plan.on_numpy()

    def compute(values: list[Any]) -> Outcome:
        def fetch(value: Any) -> Any:
            return backend.to_numpy(value) if backend.describe(value) else value

        def send(value: Any) -> Any:
            return backend.from_numpy(value) if type(value) is HostArray else value

        arrays = list(values)
        for position in plan.op.input_positions:
            arrays[position] = map_nested(fetch, values[position])
        return map_nested(send, on_numpy(arrays))  # type: ignore[no-any-return]

    return compute


def _by_kernel(plan: "Plan", kernel: Callable[..., Any], fallback: Computation) -> Computation:
    """Call a registered kernel with what the op's own would get, as arrays of the device."""
    op, backend = plan.op, _cells_of(plan).backend

    def load(value: Any, casts: InputCasts) -> Any:
        if isinstance(casts, tuple):
            return tuple(map(load, value, casts))
        if casts is None:
            return value
        if casts.kind != "tensor":
            number = casting_loader(op, casts)(value)
            return backend.from_numpy(number) if type(number) is HostArray else number
        # A cast to its own dtype, which is the first, gives the kernel a copy to write.
        for dtype in casts.dtypes if casts.input_rule.write else casts.dtypes[1:]:
            value = _cast_on_device(plan, value, dtype)
        return value

    def rounded(array: Any, spec: TensorSpec) -> Any:
        found = backend.describe(array)
        is_wide = found is not None and spec.dtype in HALVES and found.dtype is widened(spec.dtype)
        return _cast_on_device(plan, array, spec.dtype) if op.widen and is_wide else array

    def compute(given: list[Any]) -> Outcome:
        values = list(given)
        for position, casts in zip(op.input_positions, plan.casts, strict=True):
            values[position] = load(values[position], casts)
        args, kwargs = op.arrange(values)
        result, specs = kernel(*args, **kwargs), plan.out_specs
        if result is NotImplemented:
            return fallback(given)
        written = written_in(plan, values)
        has_no_other_output = plan.gives_back_input or plan.out_type is None
        if len(written) == 1 and has_no_other_output and backend.describe(result):  # Its new value.
            return Outcome(None, (rounded(result, _spec_on_device(plan, written[0])),))
        if specs and not isinstance(result, list | tuple):
            result = rounded(result, specs[0])
        elif specs and len(result) == len(specs):
            result = tuple(map(rounded, result, specs))
        return Outcome(result, tuple(written))

    return compute


def _spec_on_device(plan: "Plan", array: Any) -> TensorSpec:
    spec = _cells_of(plan).describe(array)
    assert spec is not None
    return spec.with_device(plan.device)


def _run_builtin(plan: "Plan", name: str, values: list[Any], out: TensorSpec | None) -> Outcome:
    """Run a built-in on the device of a plan, with no stages: no casts, and no array as index."""
    op = get_op_def(name)
    casts: list[InputCasts] = []
    specs = []
    for position, rule in zip(op.input_positions, op.input_rules, strict=True):
        value = values[position]
        if rule.reads == "index":
            specs.append(value)
            casts.append((None,) * len(value))
        else:
            specs.append(spec := _spec_on_device(plan, value))
            arg = op.args[position].name
            casts.append(OperandCasts(arg, rule, "tensor", plan.device, (spec.dtype,), None))
    builtin_plan = attrs.evolve(
        plan,
        op=op,
        casts=tuple(casts),
        input_specs=tuple(specs),
        attributes={op.args[each].name: values[each] for each in op.planned_positions},
        out_type=None if out is None else TENSOR,
        out_specs=() if out is None else (out,),
    )
    return computation_for(builtin_plan)(values)


def _cast_on_device(plan: "Plan", array: Any, dtype: Number) -> Any:
    """A copy in a dtype, on the device of a plan."""
    out = _spec_on_device(plan, array).with_dtype(dtype)
    return _run_builtin(plan, "astype", [array, dtype, True, None], out).result


def with_part(plan: "Plan", array: Any, key: tuple[Any, ...], part: Any) -> Any:
    """A copy in which ``array[key]`` is ``part``, on the device of a plan."""
    return _run_builtin(plan, "setitem", [array, key, part], None).written[0]
