"""The ``meta`` device's backend: arrays with a shape and a dtype, and no data."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import attrs

from ops import dtype
from ops.casting import Array
from ops.errors import DispatchValueError
from ops.spec import Shape, TensorSpec, spec_of

if TYPE_CHECKING:
    from pynative.plan import Plan


@attrs.frozen(eq=False)
class MetaArray:
    """Stands for a buffer."""

    shape: Shape | None
    dtype: dtype.Number

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        to_numpy(self)


def describe(array: object) -> TensorSpec | None:
    """The shape and dtype of a ``MetaArray``."""
    return spec_of(array.shape, array.dtype) if isinstance(array, MetaArray) else None


def from_numpy(array: Array) -> MetaArray:
    """The shape and dtype alone."""
    return MetaArray(array.shape, dtype.from_numpy(array.dtype))


def to_numpy(array: MetaArray) -> NoReturn:
    """Refuse."""
    raise DispatchValueError(
        "a tensor on the meta device has no values to read.\nMake it on the CPU to compute them."
    )


def kernel(plan: "Plan") -> Callable[..., Any]:
    """A function that gives the predicted outputs, and computes nothing."""
    op, specs = plan.op, plan.out_specs
    if plan.out_type is None:
        if not op.writes:
            raise _needs_values("it returns no tensor, so only its kernel knows the result")
        return lambda *args, **kwargs: None
    if op.infer is None:
        raise _needs_values("it has no infer, so only its kernel knows the result's shape")
    if specs is None or not plan.has_known_shapes:
        raise _needs_values("the size of its result depends on values")
    is_single, gives_back = plan.gives_one_tensor, plan.gives_back_input

    def run(*args: Any, **kwargs: Any) -> Any:
        outputs = [MetaArray(each.device_shape, each.dtype) for each in specs]
        if not is_single:
            return tuple(outputs)
        return [*args, *kwargs.values()][op.input_positions[0]] if gives_back else outputs[0]

    return run


def _needs_values(reason: str) -> DispatchValueError:
    return DispatchValueError(f"{reason}, and tensors on the meta device have no values.")
