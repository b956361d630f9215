"""The decompositions of the ``linalg`` extension."""

from typing import Literal, NamedTuple

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import complex_for, real_part
from ops.errors import LinAlgError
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
from ops.spec import Size, TensorSpec

_NO_EIGENVALUES = "the eigenvalues of x did not converge: it may hold NaN or inf."


class Eig(NamedTuple):
    """The result of ``eig`` and ``eigh``. The eigenvectors are columns."""

    eigenvalues: Array
    eigenvectors: Array


class QR(NamedTuple):
    """The result of ``qr``."""

    Q: Array
    R: Array


class SVD(NamedTuple):
    """The result of ``svd``."""

    U: Array
    S: Array
    Vh: Array


def _min_size(m: Size, n: Size) -> Size:
    return None if m is None or n is None else min(m, n)


@builtin(LAPACK, name="linalg.cholesky", infer=infer_square_matrices, aliases=["Cholesky"])
def cholesky(x: In, /, *, upper: bool = False) -> Array:
    """The lower triangle L for which L @ conj(L).mT is x, or the upper one."""
    return call_lapack("x is not positive definite.", np.linalg.cholesky, x, upper=upper)


def _infer_eigh(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    batch, n, _ = matrix_dims(x, square=True)
    return batched_spec(batch, real_part(x.dtype), n), batched_spec(batch, x.dtype, n, n)


def _checked_finite_triangle(x: Array) -> Array:
    """Refuse NaN or inf in the lower triangle: LAPACK may turn them into plausible eigenvalues."""
    if np.tril(~np.isfinite(x)).any():
        raise LinAlgError("x holds NaN or inf, so it has no eigenvalues.")
    return x


@builtin(LAPACK, name="linalg.eigh", infer=_infer_eigh)
def eigh(x: In, /) -> Eig:
    """The eigenvalues, ascending, and the eigenvectors of a symmetric or Hermitian matrix."""
    return Eig(*call_lapack(_NO_EIGENVALUES, np.linalg.eigh, _checked_finite_triangle(x)))


def _infer_eigvalsh(x: TensorSpec) -> TensorSpec:
    return _infer_eigh(x)[0]


@builtin(LAPACK, name="linalg.eigvalsh", infer=_infer_eigvalsh)
def eigvalsh(x: In, /) -> Array:
    """The eigenvalues of a symmetric or Hermitian matrix, ascending."""
    return call_lapack(_NO_EIGENVALUES, np.linalg.eigvalsh, _checked_finite_triangle(x))


def _infer_eig(x: TensorSpec) -> list[TensorSpec]:
    return [each.with_dtype(complex_for(x.dtype)) for each in _infer_eigh(x)]


@builtin(LAPACK, name="linalg.eig", infer=_infer_eig, aliases=["Eig"])
def eig(x: In, /) -> Eig:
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


@builtin(LAPACK, name="linalg.qr", infer=_infer_qr, aliases=["Qr"])
def qr(x: In, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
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


@builtin(LAPACK, name="linalg.svd", infer=_infer_svd, aliases=["Svd"])
def svd(x: In, /, *, full_matrices: bool = True) -> SVD:
    """The singular value decomposition, with S descending."""
    return SVD(*call_svd_routine(np.linalg.svd, x, full_matrices))


def _infer_svdvals(x: TensorSpec) -> TensorSpec:
    return _infer_svd(x)[1]


@builtin(LAPACK, name="linalg.svdvals", infer=_infer_svdvals)
def svdvals(x: In, /) -> Array:
    """The singular values, descending."""
    return singular_values(x)
