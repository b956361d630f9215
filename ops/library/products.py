"""Matrix products. They widen 16-bit floats, so that BLAS does the work."""

import math

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import NUMERIC
from ops.infer import broadcast_shapes, check_fits, check_min_rank, ranked, same_size
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of

CONTRACTION: Rules = {"dtypes": NUMERIC, "autocast": "low", "widen": True}
_SMALL = 1024


def matrix_product(x1: TensorSpec, x2: TensorSpec) -> TensorSpec:
    """The spec of ``x1 @ x2``."""
    check_min_rank("x1", x1, 1)
    check_min_rank("x2", x2, 1)
    a, b = x1.shape, x2.shape
    if a is None or b is None:
        return spec_of(None, x1.dtype)
    same_size("the columns of x1 and the rows of x2", a[-1], b[-2:][0])
    batch = broadcast_shapes(a[:-2], b[:-2]) or ()
    return spec_of((*batch, *a[-2:-1], *b[1:][-1:]), x1.dtype)


@builtin(CONTRACTION, infer=matrix_product, aliases=["MatMul", "BatchMatMul"])
def matmul(x1: In, x2: In, /) -> Array:
    """x1 @ x2. Leading axes broadcast, and a vector counts as one row or one column."""
    # For two small matrices, dot reaches the same BLAS routine in half the time.
    if x1.ndim == 2 == x2.ndim and 1 < x1.size <= _SMALL >= x2.size > 1:
        return x1.dot(x2)
    return np.matmul(x1, x2)


def _affine(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> TensorSpec:
    check_min_rank("x", x, 1)
    outputs, inputs = ranked("weight", weight, 2)
    if x.shape is None:
        return spec_of(None, x.dtype)
    same_size("the last sizes of x and of weight, which is (out, in),", x.shape[-1], inputs)
    shape = (*x.shape[:-1], outputs)
    if bias is not None:
        check_fits("bias", bias.shape, shape)
    return spec_of(shape, x.dtype)


@builtin(CONTRACTION, infer=_affine, aliases=["Dense"])
def linear(x: In, weight: In, bias: In = None) -> Array:
    """x @ weight.T + bias, with weight as (out, in)."""
    if x.ndim > 2:  # One large product is faster than a stack of small ones.
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        result = np.matmul(rows, weight.T).reshape(*x.shape[:-1], len(weight))
    else:
        result = np.matmul(x, weight.T)
    if bias is not None:
        result += bias
    return result
