"""The ``linalg`` extension, except decompositions and norms. Its ops take batches of matrices."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np

from ops.args import In, Input
from ops.attributes import DType
from ops.casting import Array
from ops.dtype import NUMERIC, REAL, Number, int64, real_part
from ops.errors import DispatchValueError, LinAlgError
from ops.infer import broadcast_shapes, check_fits, check_min_rank, same_size, shape_of_rank
from ops.library import _direct, reductions
from ops.library._grad import (
    Gradients,
    Namespace,
    Needed,
    Spec,
    Tensor,
    adjoint,
    conj,
    grad_of_copy,
    is_complex,
)
from ops.library._rules import MOVING
from ops.library.products import CONTRACTION, align_vectors
from ops.library.rearranging import clamp_diagonal
from ops.registry import Rules, builtin
from ops.return_types import Slogdet
from ops.spec import Shape, Size, TensorSpec, spec_of
from ops.whole_axes import last_two_axes

_LAPACK_RANK = 61  # NumPy counts the axes of all of a routine's results towards its 64.
LAPACK: Rules = {"promote": "to_float", "widen": True, "whole_axes": last_two_axes}
WITH_RTOL: Rules = {**LAPACK, "whole_axes": lambda: {"x": (-2, -1), "rtol": ()}}
Tolerance = Annotated[Any, Input(group=None, dtypes=REAL)]


def matrix_dims(
    x: TensorSpec, square: bool = False, name: str = "x"
) -> tuple[Shape | None, Size, Size]:
    """The batch shape, the rows and the columns of a stack of matrices."""
    check_min_rank(name, x, 2)
    if x.shape is None:
        return None, None, None
    rows, columns = x.shape[-2:]
    if square:
        rows = columns = same_size(f"the rows and the columns of {name}", rows, columns)
    return x.shape[:-2], rows, columns


def batched_spec(batch: Shape | None, dtype: Number, *sizes: Size) -> TensorSpec:
    """The spec of shape ``(*batch, *sizes)``. Its rank is unknown if that of ``batch`` is."""
    return spec_of(None if batch is None else batch + sizes, dtype)


def infer_square_matrices(x: TensorSpec) -> TensorSpec:
    """The same spec, for an op on square matrices."""
    batch, n, _ = matrix_dims(x, square=True)
    return batched_spec(batch, x.dtype, n, n)


def call_lapack(problem: str, routine: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call a ``np.linalg`` routine. If it fails, raise LinAlgError with the message ``problem``."""
    if (rank := max([getattr(each, "ndim", 0) for each in args])) > _LAPACK_RANK:
        raise DispatchValueError(f"a stack of matrices may have rank {_LAPACK_RANK}, not {rank}.")
    try:
        return routine(*args, **options)
    except np.linalg.LinAlgError:
        raise LinAlgError(problem) from None


def call_svd_routine(routine: Callable[..., Any], x: Array, *args: Any, **options: Any) -> Any:
    """Call a routine that takes the SVD of x. Given an infinity, LAPACK's may never return."""
    if not _direct.is_all_finite(x):
        raise LinAlgError("x holds NaN or inf, so it has no singular values.")
    return call_lapack("the singular values of x did not converge.", routine, x, *args, **options)


def singular_values(x: Array) -> Array:
    """The singular values of each matrix, in descending order."""
    return call_svd_routine(np.linalg.svd, x, compute_uv=False)


_AHEAD, _BEHIND = np.array([1, 2, 0]), np.array([2, 0, 1])


def _infer_cross(x1: TensorSpec, x2: TensorSpec, axis: int) -> TensorSpec:
    shape, _, length = align_vectors(x1, x2, axis)
    if length not in (3, None):
        raise DispatchValueError(f"x1 and x2 must have size 3 along axis {axis}, not {length}.")
    return spec_of(shape, x1.dtype)


@builtin(
    name="linalg.cross",
    infer=_infer_cross,
    dtypes=NUMERIC,
    widen=True,
    whole_axes=lambda x1, x2, axis: align_vectors(x1, x2, axis)[1] - max(x1.ndim, x2.ndim),
    grad={
        "x1": lambda xp, g, x2, axis: xp.linalg.cross(conj(xp, x2), g, axis=axis),
        "x2": lambda xp, g, x1, axis: xp.linalg.cross(g, conj(xp, x1), axis=axis),
    },
)
def cross(x1: In, x2: In, /, *, axis: int = -1) -> Array:
    """The cross products of the vectors of length 3 along an axis."""
    axis = axis if axis < 0 else axis - max(x1.ndim, x2.ndim)
    forward: Array = x1.take(_AHEAD, axis) * x2.take(_BEHIND, axis)  # np.cross stops at rank 32.
    return forward - x1.take(_BEHIND, axis) * x2.take(_AHEAD, axis)


def _infer_outer(x1: TensorSpec, x2: TensorSpec) -> TensorSpec:
    return spec_of(shape_of_rank("x1", x1, 1) + shape_of_rank("x2", x2, 1), x1.dtype)


@builtin(
    CONTRACTION,
    name="linalg.outer",
    infer=_infer_outer,
    autocast="follow",
    aliases=["Outer"],
    grad={"x1": lambda xp, g, x2: g @ conj(xp, x2), "x2": lambda xp, g, x1: conj(xp, x1) @ g},
)
def outer(x1: In, x2: In, /) -> Array:
    """The matrix of the products of two vectors' elements."""
    return x1[:, None] * x2


def _infer_diagonal(x: TensorSpec, offset: int) -> TensorSpec:
    batch, rows, columns = matrix_dims(x)
    if rows is None or columns is None:
        return batched_spec(batch, x.dtype, None)
    length = min(rows + min(offset, 0), columns - max(offset, 0))
    return batched_spec(batch, x.dtype, max(length, 0))


@builtin(
    MOVING,
    name="linalg.diagonal",
    infer=_infer_diagonal,
    whole_axes=last_two_axes,
    grad={
        "x": lambda xp, g, x_spec, offset: grad_of_copy(
            xp, g, x_spec, lambda x: xp.linalg.diagonal(x, offset=offset)
        )
    },
)
def diagonal(x: In, /, *, offset: int = 0) -> Array:
    """A copy of a diagonal of each matrix. A positive offset is above the main one."""
    return x.diagonal(clamp_diagonal(x, offset), -2, -1).copy()


def _infer_trace(x: TensorSpec, dtype: Number) -> TensorSpec:
    return reductions.infer_accumulation(
        _infer_diagonal(x, 0), axis=-1, dtype=dtype, keepdims=False
    )


def _grad_trace(xp: Namespace, g: Tensor, x_spec: Spec, offset: int) -> Tensor:
    return xp.where(xp.eye(*x_spec.shape[-2:], k=offset, dtype=xp.bool), g[..., None, None], 0)


@builtin(
    name="linalg.trace",
    infer=_infer_trace,
    default_dtype=reductions.default_dtype_accumulation,
    whole_axes=last_two_axes,
    aliases=["Trace"],
    grad={"x": _grad_trace},
)
def trace(x: In, /, *, offset: int = 0, dtype: DType = None) -> Array:
    """The sum of a diagonal of each matrix, in the dtype that sum would give."""
    return reductions.sum.kernel(diagonal.kernel(x, offset=offset), axis=-1, dtype=dtype)


def _infer_det(x: TensorSpec) -> TensorSpec:
    return batched_spec(matrix_dims(x, square=True)[0], x.dtype)


def _grad_det(xp: Namespace, g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """g times the cofactors. They come from the inverse, or for a singular matrix from the SVD."""
    try:
        return (g * conj(xp, out))[..., None, None] * adjoint(xp, xp.linalg.inv(x))
    except LinAlgError:
        u, s, vh = xp.linalg.svd(x)
        scale = g * conj(xp, xp.linalg.det(u) * xp.linalg.det(vh))
        others = reductions.product_of_others(xp, s)
        return (u * (scale[..., None] * others)[..., None, :]) @ vh


@builtin(
    LAPACK,
    name="linalg.det",
    infer=_infer_det,
    aliases=["MatrixDeterminant"],
    grad={"x": _grad_det},
)
def det(x: In, /) -> Array:
    """The determinant."""
    return np.linalg.det(x)


def _infer_slogdet(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    return _infer_det(x), _infer_det(x).with_dtype(real_part(x.dtype))


def _grad_slogdet(xp: Namespace, g: Sequence[Tensor], x: Tensor, out: Sequence[Tensor]) -> Tensor:
    g_sign, scale = g
    if is_complex(x):  # The sign is then a phase, which varies with x.
        scale = scale + 1j * xp.imag(g_sign * xp.conj(out[0]))
    return scale[..., None, None] * adjoint(xp, xp.linalg.inv(x))


@builtin(LAPACK, name="linalg.slogdet", infer=_infer_slogdet, grad={"x": _grad_slogdet})
def slogdet(x: In, /) -> Slogdet[Array]:
    """The sign of the determinant, and the logarithm of its absolute value."""
    return Slogdet(*np.linalg.slogdet(x))


@builtin(
    LAPACK,
    name="linalg.inv",
    infer=infer_square_matrices,
    aliases=["MatrixInverse"],
    grad={"x": lambda xp, g, out: -adjoint(xp, out) @ g @ adjoint(xp, out)},
)
def inv(x: In, /) -> Array:
    """The inverse."""
    return call_lapack("x is singular, and has no inverse.", np.linalg.inv, x)


def _grad_matrix_power(xp: Namespace, g: Tensor, x: Tensor, n: int) -> Tensor:
    """The top right block of [[A, g], [0, A]] ** n is the derivative of A ** n along g."""
    a, size = adjoint(xp, x), x.shape[-1]
    rows = [xp.concat([a, g], axis=-1), xp.concat([xp.zeros_like(a), a], axis=-1)]
    return xp.linalg.matrix_power(xp.concat(rows, axis=-2), n)[..., :size, size:]


@builtin(
    LAPACK, name="linalg.matrix_power", infer=infer_square_matrices, grad={"x": _grad_matrix_power}
)
def matrix_power(x: In, n: int, /) -> Array:
    """x multiplied by itself n times. A negative n inverts it first."""
    return np.array(
        call_lapack("x is singular, and has no negative power.", np.linalg.matrix_power, x, n)
    )


def _infer_solve(x1: TensorSpec, x2: TensorSpec) -> TensorSpec:
    batch, n, _ = matrix_dims(x1, square=True, name="x1")
    check_min_rank("x2", x2, 1)
    if x2.shape is None:
        return spec_of(None, x1.dtype)
    rows, *columns = x2.shape[-2:]
    n = same_size("the rows of x1 and of x2", n, rows)
    return batched_spec(broadcast_shapes(batch, x2.shape[:-2]), x1.dtype, n, *columns)


def _grad_solve(
    xp: Namespace, g: Tensor, x1: Tensor, x2_spec: Spec, out: Tensor, needed: Needed
) -> Gradients:
    is_vector = x2_spec.ndim == 1
    g_x2 = xp.linalg.solve(adjoint(xp, x1), g[..., None] if is_vector else g)
    g_x1 = -g_x2 @ adjoint(xp, out[..., None] if is_vector else out) if needed[0] else None
    return g_x1, g_x2[..., 0] if is_vector and needed[1] else g_x2


@builtin(
    LAPACK,
    name="linalg.solve",
    infer=_infer_solve,
    whole_axes=lambda x2: (-2, -1) if x2.ndim > 1 else {"x1": (-2, -1)},
    aliases=["MatrixSolve"],
    grad={("x1", "x2"): _grad_solve},
)
def solve(x1: In, x2: In, /) -> Array:
    """The X for which x1 @ X is x2, which is one vector or a stack of matrices."""
    return call_lapack("x1 is singular, so there is no single solution.", np.linalg.solve, x1, x2)


def _matrix_dims_with_rtol(
    x: TensorSpec, rtol: TensorSpec | None
) -> tuple[Shape | None, Size, Size]:
    batch, rows, columns = matrix_dims(x)
    if rtol is not None:
        check_fits("rtol", rtol.shape, batch)
    return batch, rows, columns


def _rtol_or_default(x: Array, rtol: Array | None) -> Array:
    default = max(x.shape[-2:]) * np.finfo(x.dtype).eps
    return np.asarray(default if rtol is None else rtol, x.real.dtype)


def _infer_matrix_rank(x: TensorSpec, rtol: TensorSpec | None) -> TensorSpec:
    return batched_spec(_matrix_dims_with_rtol(x, rtol)[0], int64)


@builtin(WITH_RTOL, name="linalg.matrix_rank", infer=_infer_matrix_rank)
def matrix_rank(x: In, /, *, rtol: Tolerance = None) -> Array:
    """How many singular values are above rtol times the greatest. By default, max(M, N) * eps."""
    values = singular_values(x)
    return (values > values[..., :1] * _rtol_or_default(x, rtol)[..., None]).sum(-1, np.int64)


def _infer_pinv(x: TensorSpec, rtol: TensorSpec | None) -> TensorSpec:
    batch, rows, columns = _matrix_dims_with_rtol(x, rtol)
    return batched_spec(batch, x.dtype, columns, rows)


def _grad_pinv(xp: Namespace, g: Tensor, x: Tensor, out: Tensor, rtol: Tensor) -> Tensor:
    """Golub and Pereyra's formula, and a term for the singular values that rtol drops."""
    inverse, h = adjoint(xp, out), adjoint(xp, g)
    left, right = h @ out @ inverse, inverse @ out @ h
    gradient = -inverse @ g @ inverse + left - x @ (out @ left) + right - right @ out @ x
    if rtol is None:  # The dropped values are then only rounding noise.
        return gradient
    # Turning a kept direction i towards a dropped one j gains s_j / (s_i ** 2 - s_j ** 2).
    u, s, vh = xp.linalg.svd(x, full_matrices=False)
    is_kept = xp.arange(s.shape[-1]) < xp.linalg.matrix_rank(x, rtol=rtol)[..., None]
    is_pair = is_kept[..., :, None] & ~is_kept[..., None, :]
    kept = xp.where(is_pair, s[..., :, None], 1)
    ratio = xp.where(is_pair, s[..., None, :] / kept, 0)
    gain = ratio / (kept * kept * (1 - ratio * ratio))
    m = adjoint(xp, u) @ h @ adjoint(xp, vh)
    turn = (gain * ratio + (gain * ratio).mT) * m + (gain + gain.mT) * adjoint(xp, m)
    return gradient + u @ turn @ vh


@builtin(WITH_RTOL, name="linalg.pinv", infer=_infer_pinv, grad={"x": _grad_pinv, "rtol": None})
def pinv(x: In, /, *, rtol: Tolerance = None) -> Array:
    """The Moore-Penrose inverse, without the singular values that matrix_rank leaves out."""
    return call_svd_routine(np.linalg.pinv, x, _rtol_or_default(x, rtol))
