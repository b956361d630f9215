"""The ``meta`` device's backend: arrays with a shape and a dtype, and no data."""

from typing import Any, NoReturn

import attrs

from ops import dtype
from ops.casting import Array
from ops.errors import DispatchValueError
from ops.spec import Shape, TensorSpec, spec_of
from pynative.backend.executable import Executable, Kernel
from pynative.backend.inputs import uncast_unwrappers
from pynative.backend.outputs import wrap_device_outputs
from pynative.plan import Plan
from pynative.storage import Storage


@attrs.frozen(eq=False)
class MetaArray:
    """Stands for a buffer."""

    shape: Shape | None
    dtype: dtype.Number
    storage: Storage = attrs.field(factory=Storage, repr=False)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        to_numpy(self)


def describe(array: object) -> TensorSpec | None:
    """The shape and dtype of a ``MetaArray``."""
    return spec_of(array.shape, array.dtype) if isinstance(array, MetaArray) else None


def from_numpy(array: Array) -> MetaArray:
    """The shape and dtype alone."""
    return MetaArray(array.shape, dtype.from_numpy(array.dtype))


def to_numpy(array: MetaArray) -> NoReturn:
    """Raise an error, since there are no values."""
    raise DispatchValueError(
        "a tensor on the meta device has no values to read.\nMake it on the CPU to compute them."
    )


def import_array(array: MetaArray) -> MetaArray:
    """Another array of the same shape and dtype, since there is no memory to share."""
    return MetaArray(array.shape, array.dtype)


export_array = import_array


def compile(plan: Plan, similar: Executable | None = None) -> Executable:
    """An executable that gives the predicted outputs, and computes nothing."""
    unwrap_inputs = similar.unwrap_inputs if similar else uncast_unwrappers(plan)
    return Executable(plan, unwrap_inputs, _kernel(plan), wrap_device_outputs, plan.op.keyword_only)


def _kernel(plan: Plan) -> Kernel:
    op, specs = plan.op, plan.out_specs
    if plan.out_type is None:
        if not op.writes:
            raise _needs_values("it returns no tensor, so only its kernel knows the result")
        return lambda *args, **kwargs: None
    if op.infer is None:
        raise _needs_values("it has no infer, so only its kernel knows the result's shape")
    if specs is None or not plan.has_known_shapes:
        raise _needs_values("the size of its result depends on values")
    is_single, returns_input = plan.returns_one_tensor, plan.returns_input

    def run(*args: Any, **kwargs: Any) -> Any:
        outputs = [MetaArray(each.device_shape, each.dtype) for each in specs]
        if not is_single:
            return tuple(outputs)
        return [*args, *kwargs.values()][op.input_positions[0]] if returns_input else outputs[0]

    return run


def _needs_values(reason: str) -> DispatchValueError:
    return DispatchValueError(f"{reason}, and tensors on the meta device have no values.")
