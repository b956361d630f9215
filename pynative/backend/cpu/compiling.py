"""Compiling a plan for the CPU, where the op's own NumPy kernel runs."""

import functools

from ops.dtype import HALVES
from pynative.backend.cpu import outputs
from pynative.backend.cpu.converting import rounding_to
from pynative.backend.cpu.guarding import guard_first_run
from pynative.backend.cpu.inputs import operand_unwrapper
from pynative.backend.cpu.large_calls import casting_kernel
from pynative.backend.executable import Executable, Kernel
from pynative.backend.inputs import unwrappers
from pynative.backend.relayout import writing_through
from pynative.plan import Plan


def compile(plan: Plan, similar: Executable | None = None) -> Executable:
    """Choose how a plan's inputs are cast, which kernel runs, and how its result is checked."""
    op, large_kernel = plan.op, casting_kernel(plan)
    casts_in_kernel = large_kernel is not None
    if similar and similar.casts_in_kernel == casts_in_kernel:
        unwrap_inputs = similar.unwrap_inputs
    else:
        unwrap_inputs = unwrappers(plan, functools.partial(operand_unwrapper, op, casts_in_kernel))
    kernel, keywords = (large_kernel, op.keyword_only) if large_kernel else _own_kernel(plan)

    executable = Executable(plan, unwrap_inputs, kernel, outputs.wrap_outputs, keywords)
    executable.casts_in_kernel = casts_in_kernel
    if plan.out_specs and outputs.has_plain_output(plan):
        executable.wrap_outputs, executable.out_spec = outputs.wrap_plain_output, plan.out_specs[0]
        dtype = executable.out_spec.dtype
        if op.tags.numpy_kernel:
            executable.out_dtype = dtype.dtype
            if dtype in HALVES and not casts_in_kernel and _is_widened(plan):
                executable.kernel = rounding_to(dtype, executable.kernel)  # It is faster here.
    elif plan.out_specs and plan.out_type and outputs.has_plain_outputs(plan):
        executable.wrap_outputs = outputs.wrap_plain_outputs
        if op.tags.memory_safe:
            executable.out_parts = tuple([(each, each.dtype.dtype) for each in plan.out_specs])
            executable.out_container = plan.out_type.container
    elif plan.out_type is None and not plan.out_specs:
        executable.wrap_outputs = outputs.wrap_no_output
    if not op.tags.memory_safe:
        guard_first_run(executable, is_new_shape=similar is not None)
    return executable


def _own_kernel(plan: Plan) -> tuple[Kernel, tuple[str, ...]]:
    """The op's kernel or its variant, and the keywords to pass. Passing a keyword is slow."""
    op, keywords = plan.op, plan.op.keyword_only
    writes_through = op.writes and any(x.layouts or x.input_rule.contiguous for x in plan.operands)
    if op.tags.variant and plan.input_specs and not writes_through:
        variant = op.tags.variant(*plan.input_specs, **plan.attributes)
        if variant is not None:
            return variant, ()
    while keywords and op.tags.numpy_kernel and _has_default(plan, keywords[-1]):
        keywords = keywords[:-1]
    return writing_through(op.kernel) if writes_through else op.kernel, keywords


def _has_default(plan: Plan, name: str) -> bool:
    return name in plan.attributes and plan.attributes[name] is plan.op.by_name[name].default


def _is_widened(plan: Plan) -> bool:
    """Whether the kernel computes a new 16-bit result in float32."""
    op = plan.op
    if not op.widen or op.writes:
        return False
    return op.widen is True or any(each.kind == "number" for each in plan.operands)
