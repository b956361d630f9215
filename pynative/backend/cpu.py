"""The CPU's backend. Its arrays are ndarrays, so ops' own kernels run on them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ops import dtype
from ops.casting import Array
from ops.spec import TensorSpec, spec_of
from pynative.backend.blocks import BLOCK, in_blocks

if TYPE_CHECKING:
    from pynative.plan import Plan

# For the layers that do not import NumPy.
HostArray = np.ndarray
as_host_array = np.asarray


def describe(array: object) -> TensorSpec | None:
    """The shape and dtype of an ndarray."""
    if type(array) is not np.ndarray:
        return None
    return spec_of(array.shape, dtype.from_numpy(array.dtype))


def from_numpy(array: Array) -> Array:
    """A copy."""
    return array.copy()


def to_numpy(array: Array) -> Array:
    """The array itself."""
    return array


def kernel(plan: "Plan") -> Callable[..., Any] | None:
    """A large elementwise call is cast block by block, to save memory. Others need nothing."""
    op, specs = plan.op, plan.out_specs
    if not specs or (specs[0].size or 0) <= BLOCK or not (op.elementwise and op.trusted):
        return None
    operands = plan.operands
    has_casts = any(len(each.dtypes) > 1 for each in operands if each.kind == "tensor")
    if not has_casts or any(each.layouts for each in operands):
        return None
    return in_blocks(plan.on_numpy(), len(op.inputs), specs[0].dtype)
