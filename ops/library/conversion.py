"""These ops create a tensor from data, or change the dtype of a tensor."""

from typing import Annotated, Any

from ops.args import ANY_FORMAT, Input
from ops.attributes import DType
from ops.casting import Array, cast, check_keeps_imaginary
from ops.device import Device
from ops.dtype import STORED, Number
from ops.errors import DispatchValueError
from ops.library._grad import unchanged
from ops.library._rules import MOVING
from ops.promotion import RuleSet
from ops.registry import builtin
from ops.spec import TensorSpec
from ops.whole_axes import no_axes

Source = Annotated[Any, Input(group=None, dtypes=STORED, reads="data", format=ANY_FORMAT)]


def default_dtype_from_data(rules: RuleSet, data: TensorSpec, **attributes: Any) -> Number:
    """A tensor's own dtype, or the default for a Python number's kind."""
    return rules.default_dtype(data.dtype.category) if data.weak else data.dtype


def _infer_asarray(obj: TensorSpec, dtype: Number, copy: bool | None) -> TensorSpec:
    check_keeps_imaginary("obj", obj.dtype, dtype)
    if copy is False and obj.dtype is not dtype:
        raise DispatchValueError(f"copy is False, but {obj.dtype} to {dtype} needs a copy.")
    return obj.with_dtype(dtype)


@builtin(
    infer=_infer_asarray,
    default_dtype=default_dtype_from_data,
    view=True,
    whole_axes=no_axes,
    grad={"obj": unchanged},
)
def asarray(
    obj: Source, /, *, dtype: DType = None, device: Device | None = None, copy: bool | None = None
) -> Array:
    """A tensor from an array, a number or nested lists. It shares an array's memory if it can."""
    if obj.dtype != dtype.dtype:
        return cast(obj, dtype)
    return obj.copy() if copy else obj


def _infer_astype(x: TensorSpec, dtype: Number) -> TensorSpec:
    """The same shape in another dtype. MindSpore's ``CastInferShape``."""
    check_keeps_imaginary("x", x.dtype, dtype)
    return x.with_dtype(dtype)


@builtin(
    infer=_infer_astype, view=True, whole_axes=no_axes, aliases=["Cast"], grad={"x": unchanged}
)
def astype(x: Source, dtype: DType, /, *, copy: bool = True, device: Device | None = None) -> Array:
    """x in another dtype and its own format.

    Float to int truncates, stops at the limits and takes NaN to 0.
    """
    return cast(x, dtype) if copy or x.dtype != dtype.dtype else x


@builtin(MOVING, infer=lambda x: x, whole_axes=no_axes, grad={"x": None}, aliases=["StopGradient"])
def stop_gradient(x: Annotated[Any, Input(format=ANY_FORMAT)], /) -> Array:
    """A copy of x that counts as a constant: no gradient flows through it."""
    return x.copy()
