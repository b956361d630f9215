"""Wrapping outputs: a kernel's result becomes Tensors, and is checked against the prediction."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from ops.dtype import Number, bool_
from ops.errors import DefinitionError, shown
from ops.op_def import AnyOp
from ops.out_type import ANY, NO_OPTIONAL_OUTPUTS, TENSOR, OutType
from ops.spec import Shape, Size, TensorSpec, shape_text, spec_of
from pynative.backend.executable import Executable
from pynative.devices import BACKENDS
from pynative.plan import Plan
from pynative.tensor import Tensor, wrap

WrapOutput = Callable[[Plan, str, Any, TensorSpec | None, Tensor | None], Tensor]
"""Called with the plan, the output's name, its array, its predicted spec and the first input."""


def wrap_result(
    plan: Plan,
    result: Any,
    values: Sequence[Any],
    wrap_output: WrapOutput,
    is_output: Callable[[Any], object],
) -> Any:
    """What the caller gets. A structure other than the predicted one is an error."""
    op, specs, out_type = plan.op, plan.out_specs, plan.out_type
    if result is None and out_type is None and not specs:
        return None
    is_several = isinstance(result, (list, tuple))
    has_none = is_several and any(each is None for each in result)
    if has_none and (specs or any(map(is_output, result))):
        raise DefinitionError(f"the kernel gave None among its outputs, but {NO_OPTIONAL_OUTPUTS}")
    if out_type is ANY and is_several and all(map(is_output, result)):
        out_type = OutType("Tuple", None, type(result))
    elif out_type is ANY:
        out_type = TENSOR if is_output(result) else None
    if out_type is None and not specs:
        if (op.returns is None and result is not None) or isinstance(result, ndarray):
            raise DefinitionError(f"it is declared to return no tensor, but gave {shown(result)}.")
        return result

    first = values[op.input_positions[0]] if op.view or op.any_format else None
    if not isinstance(first, Tensor):
        first = None
    if out_type is TENSOR and not is_several and (specs is None or len(specs) == 1):
        return wrap_output(plan, "the output", result, specs[0] if specs else None, first)

    count = len(specs) if specs is not None else out_type and out_type.count
    if out_type is None or out_type is TENSOR or not is_several or count not in (None, len(result)):
        gave = f"a {type(result).__name__} of {len(result)}" if is_several else shown(result)
        counted = f" of {count}" if specs and (not out_type or out_type.count is None) else ""
        raise DefinitionError(
            f"it is predicted to return {out_type or 'Tuple'}{counted}, but the kernel gave {gave}."
        )
    outputs = [
        wrap_output(plan, f"output {i}", each, specs[i] if specs else None, first)
        for i, each in enumerate(result)
    ]
    return getattr(out_type.container, "_make", out_type.container)(outputs)


def wrap_device_outputs(executable: Executable, result: Any, values: Sequence[Any]) -> Any:
    """``wrap_outputs`` off the CPU, where the kernel has already rounded its result."""
    plan = executable.plan
    return wrap_result(plan, result, values, _device_output, BACKENDS[plan.device].describe)


def _device_output(
    plan: Plan, name: str, data: Any, predicted: TensorSpec | None, first: Tensor | None
) -> Tensor:
    op, found = plan.op, BACKENDS[plan.device].describe(data)
    if found is None:
        raise DefinitionError(
            f"{name} must be an array on {plan.device}, but the kernel gave {shown(data)}."
        )
    predicted = predicted or default_prediction(op, found.dtype, first)
    spec = checked_spec(op, name, found, predicted).with_device(plan.device)
    if first is None or not op.view or first.device is not plan.device:
        return wrap(data, spec)
    if data is first._data and spec == first._spec:
        return first
    return wrap(data, spec, first._storage if plan.returns_view else None)


def default_prediction(op: AnyOp, dtype: Number, first: Tensor | None) -> TensorSpec:
    """What the definition of an op with no ``infer`` says of an output that came in ``dtype``."""
    dtype = bool_ if op.promote == "compare" else dtype
    if op.any_format and first is not None and first._spec.layout:
        return first._spec.with_dtype(dtype)
    return spec_of(None, dtype)


def checked_spec(op: AnyOp, name: str, found: TensorSpec, predicted: TensorSpec) -> TensorSpec:
    """The spec of an output whose buffer is ``found``, with no size left unknown."""
    expected = predicted.shape if predicted.layout is None else predicted.device_shape
    if found.dtype is predicted.dtype and found.shape == expected:
        return predicted
    if found.dtype is not predicted.dtype or not shape_fits(found.shape or (), expected):
        raise DefinitionError(
            f"{'infer' if op.infer else 'the definition'} says that {name} is {predicted}, "
            f"but the kernel gave {found.dtype}{shape_text(found.shape)}."
        )
    if predicted.layout is not None:
        raise DefinitionError(f"infer must know the shape of {name}, as it has a format.")
    return found


def shape_fits(shape: Shape, expected: Shape | None) -> bool:
    """Whether a shape matches a predicted one, in which None stands for what is unknown."""
    if expected is None:
        return True
    if len(shape) != len(expected):
        return False
    return expected.count(None) == len(shape) or all(map(_size_fits, shape, expected))


def _size_fits(size: Size, expected: Size) -> bool:
    return expected is None or size == expected
