"""From a plan's decisions to the steps that ``run_plan`` takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ops.device import CPU, META
from ops.dtype import HALVES
from pynative.backend import meta
from pynative.backend.converting import rounding_to
from pynative.backend.relayout import writing_through
from pynative.plan import loading, results
from pynative.plan.in_cells import kernel_in_cells
from pynative.plan.large_calls import casting_kernel

if TYPE_CHECKING:
    from pynative.plan.plan import Plan

Kernel = Callable[..., Any]


def prepare(plan: "Plan", similar: "Plan | None" = None) -> "Plan":
    """Fill in a plan's steps. A ``similar`` plan has the same casts, and may lend its loaders."""
    op = plan.op
    backends_kernel = _backends_kernel(plan)
    plan.is_backends_kernel = backends_kernel is not None
    large_kernel = None if backends_kernel else casting_kernel(plan)
    plan.casts_in_kernel = large_kernel is not None
    # Both plans are for one device, so both or neither have a backend's kernel.
    if similar and similar.casts_in_kernel == plan.casts_in_kernel:
        plan.loaders = similar.loaders
    else:
        plan.loaders = loading.loaders(plan)
    plan.arguments = [None] * len(op.args)
    for position in op.planned_positions:
        plan.arguments[position] = plan.attributes[op.args[position].name]
    plan.keywords = op.keyword_only

    plan.kernel = backends_kernel or large_kernel or _own_kernel(plan)
    if op.is_variadic:
        plan.kernel = _unpacking_last_argument(plan.kernel)
    plan.is_simple = op.trusted and not plan.keywords and not op.writes
    # A view computes nothing, and a cast is quiet by itself. A user's kernel may warn.
    plan.needs_quiet = op.trusted and (op.writes or not op.view)

    plan.is_view, plan.finish, plan.out_dtype = op.view, results.finish, None
    if plan.out_specs and results.is_plain(plan):
        plan.finish, plan.out_spec = results.finish_plain, plan.out_specs[0]
        dtype = plan.out_spec.dtype
        plan.out_dtype = dtype.dtype if op.trusted else None
        if dtype in HALVES and _is_widened(plan):  # Rounding is quicker here than in `finish`.
            plan.kernel = rounding_to(dtype, plan.kernel)
    if plan.is_taped:
        plan.finish, plan.out_dtype = results.taped_finish(plan), None
    return plan


def _backends_kernel(plan: "Plan") -> Kernel | None:
    """A kernel that does the whole call. None on the CPU, where the plan makes the casts."""
    if plan.device is CPU:
        return None
    return meta.kernel(plan) if plan.device is META else kernel_in_cells(plan)


def _own_kernel(plan: "Plan") -> Kernel:
    """The op's kernel or its variant. Keywords are slow, so needless ones are dropped."""
    op = plan.op
    variant: Kernel | None = None
    if op.variant and plan.input_specs:
        variant = op.variant(*plan.input_specs, **plan.attributes)
    while plan.keywords and (variant or _ends_in_default(plan)):
        plan.arguments.pop()
        plan.keywords = plan.keywords[:-1]
    if op.writes and any(each.layouts for each in plan.operands):
        return writing_through(op.kernel)
    return variant or op.kernel


def _ends_in_default(plan: "Plan") -> bool:
    is_planned = plan.op.trusted and plan.keywords[-1] in plan.attributes
    return is_planned and plan.arguments[-1] is plan.op.defaults[len(plan.arguments) - 1]


def _unpacking_last_argument(kernel: Kernel) -> Kernel:
    return lambda *args, **kwargs: kernel(*args[:-1], *args[-1], **kwargs)


def _is_widened(plan: "Plan") -> bool:
    """Whether a built-in's own kernel computes a new 16-bit result in float32."""
    op = plan.op
    is_own_kernel = not plan.is_backends_kernel and not plan.casts_in_kernel
    if not op.trusted or not op.widen or op.writes or not is_own_kernel:
        return False
    return op.widen is True or any(each.kind == "number" for each in plan.operands)
