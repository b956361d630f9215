"""A plan for new shapes, from the plan of an earlier call with the same dtypes.

A decoding loop meets a new shape at every step. The casts do not depend on shapes, so such a call
needs inference alone, which costs a third of the whole pipeline.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from ops.dtype import Number
from ops.op_def import AnyOp
from ops.spec import TensorSpec, spec_of
from pynative.backend import compile_plan
from pynative.backend.executable import Executable
from pynative.pipeline.execute import check_fits_in_memory
from pynative.pipeline.implicit_cast import checked_slice
from pynative.pipeline.predict import infer_specs
from pynative.plan import Plan, index_parts
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor

_SIZES = (int, float, tuple, list)  # The types of the attributes that may hold sizes.


def is_shape_generic(info: FrontendOpRunInfo) -> bool:
    """Whether what the stages decided for a call, apart from inference, holds for any sizes."""
    op = info.op_def
    may_read_sizes = op.default_dtype is not None and not op.tags.prevalidated
    return not may_read_sizes and not info.has_formats


def shape_generic_key(op: AnyOp, key: tuple[object, ...], values: Sequence[Any]) -> object:
    """A plan's key, without the shapes of tensors and the attributes that may hold sizes."""
    parts = list(key)
    for position in op.input_positions:
        parts[1 + position] = _without_shape(values[position])
    for position in op.static_positions:
        if type(values[position]) in _SIZES:
            parts[1 + position] = type(values[position])
    return tuple(parts)


def _without_shape(value: Any) -> object:
    if isinstance(value, Tensor):
        spec = value._spec
        # Under torch's rules, a 0-d tensor promotes differently.
        return spec.dtype, spec.layout, spec.device, spec.ndim == 0
    if type(value) is tuple or type(value) is list:
        return tuple(map(_without_shape, value))
    return type(value)


@attrs.frozen
class ShapeGenericPlan:
    """The compiled plan of one call, and what inference needs to serve calls of other sizes."""

    executable: Executable
    result_dtype: Number | None

    def specialize(self, values: Sequence[Any]) -> Executable:
        """The executable for a call of other sizes. It raises the errors of the pipeline."""
        earlier = self.executable.plan
        op, device, attributes = earlier.op, earlier.device, earlier.attributes
        for position in op.static_positions:
            if type(values[position]) in _SIZES:
                arg = op.args[position]
                attributes = attributes | {arg.name: arg.check(arg.name, values[position])}
        inputs: tuple[Any, ...] = ()
        for position in op.input_positions:
            inputs += (_reshaped(earlier.input_specs[len(inputs)], values[position]),)
        out_type, out_specs = infer_specs(op, inputs, attributes, self.result_dtype, device)
        check_fits_in_memory(op, out_specs)
        plan = Plan(op, device, earlier.casts, inputs, attributes, out_type, out_specs)
        return compile_plan(plan, self.executable)


def _reshaped(spec: Any, value: Any) -> Any:
    """An earlier call's input after its casts, with the shape of this call's."""
    if type(spec) is tuple:
        return tuple(map(_reshaped, spec, value if type(value) is list else index_parts(value)))
    if isinstance(value, Tensor):
        own = value._spec
        if own.dtype is spec.dtype and own.device is spec.device:
            return own
        return spec_of(own.shape, spec.dtype).with_device(spec.device)
    if isinstance(spec, TensorSpec):  # A number's.
        return spec
    return checked_slice("key", value) if type(value) is slice else value
