"""One plan for every shape of a rank. The casts depend on dtypes and ranks, and not on sizes.

A decoding loop meets new sizes at every step. If the op's kernel checks sizes, such a call runs an
executable that serves any sizes. Otherwise inference specialises the plan to the call's sizes.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from ops.device import CPU
from ops.dtype import Number
from ops.spec import TensorSpec, spec_of
from pynative.backend import compile_plan
from pynative.backend.cpu.large_calls import largest_small_input
from pynative.backend.executable import Executable
from pynative.backend.inputs import unchanged
from pynative.pipeline.execute import check_fits_in_memory
from pynative.pipeline.implicit_cast import checked_slice
from pynative.pipeline.predict import infer_specs
from pynative.plan import Plan, index_parts
from pynative.replay.keys import SIZE_TYPES, is_plain_shape
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor
from pynative.tree import tree_map


def is_shape_generic(info: FrontendOpRunInfo) -> bool:
    """Whether what the stages decided for a call, apart from inference, holds for any sizes."""
    op = info.op_def
    may_read_sizes = op.default_dtype is not None and not op.tags.prevalidated
    return not may_read_sizes and not info.has_formats


@attrs.define(eq=False, init=False, weakref_slot=False)
class ShapeGenericPlan:
    """What the stages decided for one call, as it serves all the calls with that rank key."""

    first: Executable
    """The executable of that call."""
    result_dtype: Number | None
    checks_sizes: bool
    """Whether the kernel can take the place of inference."""
    for_any_sizes: Executable | None
    """The executable that then serves all sizes. The first call that needs it makes it."""
    largest_input: int
    """The most elements that an input of ``for_any_sizes`` may have."""

    def __init__(self, first: Executable, result_dtype: Number | None, values: Sequence[Any]):
        plan, op = first.plan, first.plan.op
        self.first, self.result_dtype = first, result_dtype
        self.for_any_sizes, self.largest_input = None, 0
        self.checks_sizes = op.tags.checks_sizes and plan.device is CPU
        if self.checks_sizes and "shape" in plan.attributes:
            self.checks_sizes = is_plain_shape(values[op.keyword_positions["shape"]])

    def without_inference(self, values: Sequence[Any]) -> Executable | None:
        """The executable for any sizes, if it serves this call.

        An empty input needs inference, because NumPy skips some of its checks for one. A large
        input needs its sizes to choose the fastest kernel.
        """
        if not self.checks_sizes:
            return None
        if self.for_any_sizes is None:
            self.largest_input = largest_small_input(self.first.plan)
            self.for_any_sizes = _for_any_sizes(self.first)
        for value in values:
            for each in value if type(value) is tuple or type(value) is list else (value,):
                if isinstance(each, Tensor) and not 0 < each.size <= self.largest_input:
                    return None
        return self.for_any_sizes

    def specialize(self, values: Sequence[Any]) -> Executable:
        """The executable for just the sizes of a call. It raises the errors of the pipeline."""
        earlier = self.first.plan
        op, device, attributes = earlier.op, earlier.device, earlier.attributes
        for position in op.static_positions:
            if type(values[position]) in SIZE_TYPES:
                arg = op.args[position]
                attributes = attributes | {arg.name: arg.check(arg.name, values[position])}
        inputs: tuple[Any, ...] = ()
        for position in op.input_positions:
            inputs += (_reshaped(earlier.input_specs[len(inputs)], values[position]),)
        out_type, out_specs = infer_specs(op, inputs, attributes, self.result_dtype, device)
        check_fits_in_memory(op, out_specs)
        plan = Plan(op, device, earlier.casts, inputs, attributes, out_type, out_specs)
        return compile_plan(plan, self.first)


def _for_any_sizes(first: Executable) -> Executable:
    """An executable whose results take their sizes from the kernel's arrays."""
    plan, op = first.plan, first.plan.op
    # A plan with no input specs runs the op's own kernel, and no variant.
    inputs = tree_map(without_sizes, plan.input_specs) if op.tags.varies_for_unknown_sizes else ()
    outputs = tree_map(without_sizes, plan.out_specs)
    executable = compile_plan(attrs.evolve(plan, input_specs=inputs, out_specs=outputs), first)
    if "shape" in plan.attributes:  # Each call brings its own.
        executable.unwrap_inputs += ((op.keyword_positions["shape"], unchanged),)
    return executable


def without_sizes(spec: Any) -> Any:
    """A spec with its rank, and with every size unknown. Any other value stays as it is."""
    if not isinstance(spec, TensorSpec) or not spec.shape:
        return spec
    return spec_of((None,) * len(spec.shape), spec.dtype)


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
