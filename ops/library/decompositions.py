"""The matrix decompositions of the Array API standard's ``linalg`` extension."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import complex_for, real_part
from ops.errors import DispatchValueError, LinAlgError
from ops.library import _direct
from ops.library._grad import Namespace, Tensor, adjoint, is_complex, safe_divide
from ops.library.linalg import (
    LAPACK,
    batched_spec,
    call_lapack,
    call_svd_routine,
    infer_square_matrices,
    matrix_dims,
    singular_values,
)
from ops.registry import builtin
from ops.return_types import QR, SVD, Eig
from ops.spec import Size, TensorSpec

_NO_EIGENVALUES = "the eigenvalues of x did not converge: it may hold NaN or inf."


def _min_size(m: Size, n: Size) -> Size:
    return None if m is None or n is None else min(m, n)


def _diagonal_matrix(xp: Namespace, vector: Tensor) -> Tensor:
    return xp.where(xp.eye(vector.shape[-1], dtype=xp.bool), vector[..., None, :], 0)


def _onto_lower_triangle(xp: Namespace, gradient: Tensor) -> Tensor:
    """A Hermitian matrix is read from its lower triangle, so only that has a gradient."""
    diagonal = _diagonal_matrix(xp, xp.real(xp.linalg.diagonal(gradient)))
    return xp.tril(gradient + adjoint(xp, gradient), k=-1) + diagonal


def _hermitian_from_lower(xp: Namespace, x: Tensor) -> Tensor:
    """The Hermitian matrix that has the lower triangle of x."""
    below = xp.tril(x, k=-1)
    return below + adjoint(xp, below) + _diagonal_matrix(xp, xp.real(xp.linalg.diagonal(x)))


def _times_inverse_adjoint(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    """a @ inv(adjoint(b))."""
    return adjoint(xp, xp.linalg.solve(b, adjoint(xp, a)))


def _grad_cholesky(xp: Namespace, g: Tensor, out: Tensor, upper: bool) -> Tensor:
    if upper:
        return adjoint(xp, _grad_cholesky(xp, adjoint(xp, g), adjoint(xp, out), upper=False))
    factor = adjoint(xp, out)
    middle = _hermitian_from_lower(xp, factor @ g) / 2
    return _onto_lower_triangle(
        xp, _times_inverse_adjoint(xp, xp.linalg.solve(factor, middle), factor)
    )


@builtin(
    LAPACK,
    name="linalg.cholesky",
    infer=infer_square_matrices,
    aliases=["Cholesky"],
    grad={"x": _grad_cholesky},
)
def cholesky(x: In, /, *, upper: bool = False) -> Array:
    """The lower triangle L for which L @ conj(L).mT is x, or the upper one."""
    return call_lapack("x is not positive definite.", np.linalg.cholesky, x, upper=upper)


def _infer_eigh(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    batch, n, _ = matrix_dims(x, square=True)
    return batched_spec(batch, real_part(x.dtype), n), batched_spec(batch, x.dtype, n, n)


def _checked_finite_triangle(x: Array) -> Array:
    """Refuse NaN or inf in the lower triangle: LAPACK may turn them into plausible eigenvalues."""
    if not _direct.is_all_finite(x) and np.tril(~np.isfinite(x)).any():
        raise LinAlgError("x holds NaN or inf, so it has no eigenvalues.")
    return x


def _grad_eigh(xp: Namespace, g: Sequence[Tensor], out: Sequence[Tensor]) -> Tensor:
    """Eigenvectors rotate into each other at a rate of 1 / (the gap between their eigenvalues)."""
    (g_values, g_vectors), (values, vectors) = g, out
    is_diagonal = xp.eye(values.shape[-1], dtype=xp.bool)
    gaps = xp.where(is_diagonal, 1, values[..., None, :] - values[..., :, None])
    rotations = safe_divide(xp, _skew(xp, adjoint(xp, vectors) @ g_vectors) / 2, gaps)
    middle = xp.where(is_diagonal, g_values[..., None, :], rotations)
    return _onto_lower_triangle(xp, vectors @ middle @ adjoint(xp, vectors))


def _skew(xp: Namespace, x: Tensor) -> Tensor:
    return x - adjoint(xp, x)


@builtin(LAPACK, name="linalg.eigh", infer=_infer_eigh, grad={"x": _grad_eigh})
def eigh(x: In, /) -> Eig[Array]:
    """The eigenvalues, ascending, and the eigenvectors of a symmetric or Hermitian matrix."""
    return Eig(*call_lapack(_NO_EIGENVALUES, np.linalg.eigh, _checked_finite_triangle(x)))


def _infer_eigvalsh(x: TensorSpec) -> TensorSpec:
    return _infer_eigh(x)[0]


def _grad_eigvalsh(xp: Namespace, g: Tensor, x: Tensor) -> Tensor:
    vectors = xp.linalg.eigh(x).eigenvectors
    return _onto_lower_triangle(xp, (vectors * g[..., None, :]) @ adjoint(xp, vectors))


@builtin(LAPACK, name="linalg.eigvalsh", infer=_infer_eigvalsh, grad={"x": _grad_eigvalsh})
def eigvalsh(x: In, /) -> Array:
    """The eigenvalues of a symmetric or Hermitian matrix, ascending."""
    return call_lapack(_NO_EIGENVALUES, np.linalg.eigvalsh, _checked_finite_triangle(x))


def _infer_eig(x: TensorSpec) -> list[TensorSpec]:
    return [each.with_dtype(complex_for(x.dtype)) for each in _infer_eigh(x)]


@builtin(LAPACK, name="linalg.eig", infer=_infer_eig)
def eig(x: In, /) -> Eig[Array]:
    """The eigenvalues and eigenvectors of any square matrix, always complex."""
    dtype = np.promote_types(x.dtype, np.complex64)
    return Eig(*(each.astype(dtype) for each in call_lapack(_NO_EIGENVALUES, np.linalg.eig, x)))


def _infer_eigvals(x: TensorSpec) -> TensorSpec:
    return _infer_eig(x)[0]


@builtin(LAPACK, name="linalg.eigvals", infer=_infer_eigvals)
def eigvals(x: In, /) -> Array:
    """The eigenvalues of any square matrix, always complex."""
    values = call_lapack(_NO_EIGENVALUES, np.linalg.eigvals, x)
    return values.astype(np.promote_types(x.dtype, np.complex64))


def _infer_qr(x: TensorSpec, mode: str) -> tuple[TensorSpec, TensorSpec]:
    batch, m, n = matrix_dims(x)
    k = m if mode == "complete" else _min_size(m, n)
    return batched_spec(batch, x.dtype, m, k), batched_spec(batch, x.dtype, k, n)


def _first_columns(xp: Namespace, g: Tensor, count: int, option: str) -> Tensor:
    """The first columns of g. The rest belong to an arbitrary basis, and must be zero."""
    if g.shape[-1] > count and g.device != "meta" and xp.any(g[..., count:]):
        raise DispatchValueError(
            f"the vectors past the first {count} have no gradient. Pass {option}."
        )
    return g[..., :count]


def _grad_qr(xp: Namespace, g: Sequence[Tensor], x: Tensor, out: Sequence[Tensor]) -> Tensor:
    """For a wide x, the first k columns are a square problem, and the rest is Q @ R there."""
    k = min(x.shape[-2:])
    g_q, g_r = _first_columns(xp, g[0], k, "mode='reduced'"), g[1][..., :k, :]
    q, r = out[0][..., :k], out[1][..., :k, :k]
    g_q = g_q + x[..., k:] @ adjoint(xp, g_r[..., k:])
    middle = _hermitian_from_lower(xp, r @ adjoint(xp, g_r[..., :k]) - adjoint(xp, g_q) @ q)
    square = _times_inverse_adjoint(xp, g_q + q @ middle, r)
    return xp.concat([square, q @ g_r[..., k:]], axis=-1)


@builtin(LAPACK, name="linalg.qr", infer=_infer_qr, aliases=["Qr"], grad={"x": _grad_qr})
def qr(x: In, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR[Array]:
    """Q with orthonormal columns and an upper triangle R, for which Q @ R is x."""
    return QR(
        *call_lapack("x has no QR decomposition: it may hold NaN or inf.", np.linalg.qr, x, mode)
    )


def _infer_svd(x: TensorSpec, full_matrices: bool = False) -> tuple[TensorSpec, ...]:
    batch, m, n = matrix_dims(x)
    k = _min_size(m, n)
    return (
        batched_spec(batch, x.dtype, m, m if full_matrices else k),
        batched_spec(batch, real_part(x.dtype), k),
        batched_spec(batch, x.dtype, n if full_matrices else k, n),
    )


def _grad_svd(xp: Namespace, g: Sequence[Tensor], out: Sequence[Tensor]) -> Tensor:
    """The vectors rotate into each other as in ``eigh``, and out of their span by 1 / S."""
    s = out[1]
    k = s.shape[-1]
    u, v = out[0][..., :k], adjoint(xp, out[2])[..., :k]
    g_u = _first_columns(xp, g[0], k, "full_matrices=False")
    g_v = _first_columns(xp, adjoint(xp, g[2]), k, "full_matrices=False")
    in_u, in_v = adjoint(xp, u) @ g_u, adjoint(xp, v) @ g_v
    by_row, by_column = s[..., :, None], s[..., None, :]
    is_diagonal = xp.eye(k, dtype=xp.bool)
    rotations = _skew(xp, in_u) * by_column + by_row * _skew(xp, in_v)
    gaps = xp.where(is_diagonal, 1, by_column * by_column - by_row * by_row)
    diagonal = g[1][..., None, :]
    if is_complex(u):  # Each pair of vectors also has a phase.
        diagonal = diagonal + safe_divide(
            xp, xp.where(is_diagonal, _skew(xp, in_u), 0), 2 * by_column
        )
    gradient = (
        u @ xp.where(is_diagonal, diagonal, safe_divide(xp, rotations, gaps)) @ adjoint(xp, v)
    )
    if u.shape[-2] > k:
        return gradient + safe_divide(xp, g_u - u @ in_u, by_column) @ adjoint(xp, v)
    if v.shape[-2] > k:
        return gradient + u @ adjoint(xp, safe_divide(xp, g_v - v @ in_v, by_column))
    return gradient


@builtin(LAPACK, name="linalg.svd", infer=_infer_svd, grad={"x": _grad_svd})
def svd(x: In, /, *, full_matrices: bool = True) -> SVD[Array]:
    """The singular value decomposition, with S descending."""
    return SVD(*call_svd_routine(np.linalg.svd, x, full_matrices))


def _infer_svdvals(x: TensorSpec) -> TensorSpec:
    return _infer_svd(x)[1]


def _grad_svdvals(xp: Namespace, g: Tensor, x: Tensor) -> Tensor:
    u, _, vh = xp.linalg.svd(x, full_matrices=False)
    return (u * g[..., None, :]) @ vh


@builtin(LAPACK, name="linalg.svdvals", infer=_infer_svdvals, grad={"x": _grad_svdvals})
def svdvals(x: In, /) -> Array:
    """The singular values, descending."""
    return singular_values(x)
