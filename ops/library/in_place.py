"""These ops write their first input. They implement ``assign``, and operators such as ``+=``."""

from collections.abc import Callable

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError
from ops.infer import check_fits
from ops.library import arithmetic, bitwise, products
from ops.library._grad import unchanged
from ops.library._rules import VIEW, Written
from ops.library.indexing import write
from ops.op_def import AnyOp
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, shape_text
from ops.whole_axes import no_axes


def _infer_assign(x: TensorSpec, value: TensorSpec) -> TensorSpec:
    check_fits("value", value.shape, x.shape)
    return x


@builtin(
    VIEW,
    infer=_infer_assign,
    whole_axes=no_axes,
    aliases=["Assign"],
    grad={"x": None, "value": unchanged},
)
def assign(x: Written, value: In, /) -> Array:
    """Write value into x, and return x."""
    write(x, ..., value)
    return x


def _infer_in_place(x1: TensorSpec, x2: TensorSpec) -> TensorSpec:
    check_fits("x2", x2.shape, x1.shape)
    return x1


def _infer_assign_matmul(x1: TensorSpec, x2: TensorSpec) -> TensorSpec:
    shape = products.infer_matmul(x1, x2).shape
    check_fits("the product", shape, x1.shape)
    if shape is not None and x1.shape is not None:
        check_fits("x1", x1.shape, shape)
        if len(shape) != len(x1.shape):
            raise DispatchValueError(f"the product has shape {shape_text(shape)}, not that of x1.")
    return x1


def _in_place(
    op: AnyOp,
    *aliases: str,
    ufunc: Callable[..., Array] | None = None,
    infer: Callable[..., TensorSpec] = _infer_in_place,
) -> AnyOp:
    """The op that computes ``op`` into its first input, under the same dtype rules."""
    compute = ufunc or op.kernel

    def kernel(x1: Written, x2: In, /) -> Array:
        if x1.dtype is x2.dtype:
            return compute(x1, x2, out=x1)
        # The pipeline has decided that the write is allowed. NumPy computes in the wider dtype.
        return compute(x1, x2, out=x1, casting="unsafe")

    if isinstance(compute, np.ufunc):  # The compiled replay calls its inner loop on small arrays.
        vars(kernel)["in_place_ufunc"] = compute
    kernel.__doc__ = f"Write {op.name}(x1, x2) into x1, and return x1."
    rules: Rules = {"promote": op.promote, "dtypes": op.dtypes, "widen": op.widen}
    rules |= {"elementwise": op.elementwise, "grad": op.grad or {}}
    if not op.elementwise:  # A product's rows are written one by one.
        rules["whole_axes"] = lambda x2: {"x1": -1} if x2.ndim == 2 else None
    return builtin(rules, name=f"assign_{op.name}", aliases=aliases, infer=infer, view=True)(kernel)


assign_add = _in_place(arithmetic.add, "AssignAdd")
assign_subtract = _in_place(arithmetic.subtract, "AssignSub")
assign_multiply = _in_place(arithmetic.multiply)
assign_divide = _in_place(arithmetic.divide)
assign_floor_divide = _in_place(arithmetic.floor_divide)
assign_remainder = _in_place(arithmetic.remainder)
assign_pow = _in_place(arithmetic.pow)
assign_bitwise_and = _in_place(bitwise.bitwise_and)
assign_bitwise_or = _in_place(bitwise.bitwise_or)
assign_bitwise_xor = _in_place(bitwise.bitwise_xor)
assign_bitwise_left_shift = _in_place(bitwise.bitwise_left_shift)
assign_bitwise_right_shift = _in_place(bitwise.bitwise_right_shift)
assign_matmul = _in_place(products.matmul, ufunc=np.matmul, infer=_infer_assign_matmul)
