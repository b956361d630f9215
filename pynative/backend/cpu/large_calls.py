"""For a built-in on a large tensor, a kernel that makes the casts itself, in blocks or by table."""

import math

from ops import halves
from ops.blocks import BLOCK
from ops.casting import Array, compute_dtype
from ops.device import CPU
from ops.dtype import HALVES, NARROW, Number, float32
from ops.out_type import TENSOR
from ops.spec import TensorSpec
from ops.whole_axes import free_axes
from pynative.backend.cpu import blocks, tables
from pynative.backend.cpu.blocks import Kernel
from pynative.backend.cpu.converting import cast_through
from pynative.plan import OperandCasts, Plan

_LARGE = 1024  # Elements. Below this, NumPy's own 16-bit loops are quicker than a conversion.

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}

_Casts = dict[int, tuple[Number, ...]]
"""By its position among the arguments, the dtypes that each tensor is cast through."""


def casting_kernel(plan: Plan) -> Kernel | None:
    """A kernel that casts for itself, with the same result. None if casting first is quicker."""
    op, specs = plan.op, plan.out_specs
    if not specs or (specs[0].size or 0) <= _LARGE or not op.tags.numpy_kernel:
        return None
    if plan.out_type is not TENSOR or any(x.layouts or x.device is not CPU for x in plan.operands):
        return None
    tensors = {
        position: each.dtypes
        for position, each in zip(op.input_positions, plan.casts, strict=True)
        if isinstance(each, OperandCasts) and each.kind == "tensor"
    }
    if op.elementwise and op.writes:
        return _in_place(plan, tensors, specs[0])
    if op.elementwise:
        return _by_table(plan, tensors, specs[0]) or _by_elements(plan, tensors, specs[0])
    return _by_rows(plan, tensors, specs[0]) if op.whole_axes and op.widen is True else None


def largest_small_input(plan: Plan) -> int:
    """The most elements in an input for which a call gains little from ``casting_kernel``."""
    has_halves = any(dtype in HALVES for each in plan.operands for dtype in each.dtypes)
    if not (plan.op.elementwise and has_halves):
        return BLOCK
    may_broadcast = sum(bool(each and each.ndim) for each in plan.input_specs) > 1
    return math.isqrt(BLOCK) if may_broadcast else _LARGE


def _by_table(plan: Plan, tensors: _Casts, out: TensorSpec) -> Kernel | None:
    op, dtypes = plan.op, tensors.get(0)
    if op.widen is not True or len(op.inputs) > 1 or op.keyword_only or dtypes is None:
        return None
    # A float attribute may change with each call, and so a table must pay for itself in one.
    takes_a_float = any(each.annotation is float for each in op.attributes)
    if dtypes[0] not in HALVES or (takes_a_float and (out.size or 0) <= 2 * BLOCK):
        return None
    is_float = compute_dtype(out.dtype) is float32
    return tables.by_table(op.kernel, dtypes, out.dtype) if is_float else None


def _by_elements(plan: Plan, tensors: _Casts, out: TensorSpec) -> Kernel | None:
    if kernel := _in_one_pass(plan, tensors, out):
        return kernel
    op = plan.op
    has_casts = any(len(dtypes) > 1 for dtypes in tensors.values())
    has_halves = any(dtypes[-1] in HALVES for dtypes in tensors.values())
    is_quicker_widened = halves.compiled is not None and (op.widen or op.tags.same_when_widened)
    if has_halves and is_quicker_widened:
        tensors = {position: _then_widened(dtypes) for position, dtypes in tensors.items()}
    elif not has_casts or (out.size or 0) <= BLOCK:
        return None
    converts = {position: cast_through(*dtypes) for position, dtypes in tensors.items()}
    return blocks.by_elements(op.kernel, converts, out)


def _in_one_pass(plan: Plan, tensors: _Casts, out: TensorSpec) -> Kernel | None:
    """Arithmetic on tensors of one 16-bit dtype, with no float32 block in between."""
    symbol = _SYMBOLS.get(plan.op.name.removeprefix("assign_"))
    if symbol is None or out.dtype not in HALVES or halves.compiled is None:
        return None
    widened = out.dtype, float32
    if any(_then_widened(dtypes) != widened for dtypes in tensors.values()):
        return None
    converts = dict.fromkeys(tensors, cast_through(*widened))
    otherwise = blocks.by_elements(plan.op.kernel, converts, out)

    def run(x1: Array, x2: Array) -> Array:
        result: Array | None = halves.compiled.half_arithmetic(symbol, x1, x2)
        return otherwise(x1, x2) if result is None else result

    return run


def _in_place(plan: Plan, tensors: _Casts, out: TensorSpec) -> Kernel | None:
    is_in_float32 = all(compute_dtype(each.dtypes[-1]) is float32 for each in plan.operands)
    if out.dtype not in HALVES or not is_in_float32 or halves.compiled is None:
        return None
    kernel = _by_elements(plan, tensors, out)
    return None if kernel is None else blocks.then_written(kernel)


def _by_rows(plan: Plan, tensors: _Casts, out: TensorSpec) -> Kernel | None:
    shape = plan.input_specs[0].shape
    if len(tensors.get(0, ())) < 2 or out.shape != shape or (out.size or 0) <= BLOCK:
        return None
    batch, *others = free_axes(plan.op, plan.input_specs, plan.attributes)
    if max(tensors) >= plan.op.positional:  # An input that goes by keyword.
        return None
    if not batch or batch != tuple(range(len(batch))) or any(others):
        return None
    converts = {position: cast_through(*dtypes) for position, dtypes in tensors.items()}
    return blocks.by_rows(plan.op.kernel, converts, out, len(batch))


def _then_widened(dtypes: tuple[Number, ...]) -> tuple[Number, ...]:
    return (*dtypes, float32) if dtypes[-1] in NARROW else dtypes
