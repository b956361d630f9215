"""The decompositions of the ``linalg`` extension."""

from typing import Literal, NamedTuple

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import complex_for, real_part
from ops.errors import LinAlgError
from ops.library.linalg import (
    LAPACK,
    by_svd,
    lapack,
    singular_values,
    square_matrices,
    stack_of,
    stacked,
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


def _lesser(m: Size, n: Size) -> Size:
    return None if m is None or n is None else min(m, n)


@builtin(LAPACK, name="linalg.cholesky", infer=square_matrices, aliases=["Cholesky"])
def cholesky(x: In, /, *, upper: bool = False) -> Array:
    """The lower triangle L for which L @ conj(L).mT is x, or the upper one."""
    return lapack("x is not positive definite.", np.linalg.cholesky, x, upper=upper)


def _hermitian(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    stack, n, _ = stack_of(x, square=True)
    return stacked(stack, real_part(x.dtype), n), stacked(stack, x.dtype, n, n)


def _finite_triangle(x: Array) -> Array:
    """x, if the half that LAPACK reads is finite. From NaN it may make plausible eigenvalues."""
    if np.tril(~np.isfinite(x)).any():
        raise LinAlgError("x holds NaN or inf, so it has no eigenvalues.")
    return x


@builtin(LAPACK, name="linalg.eigh", infer=_hermitian)
def eigh(x: In, /) -> Eig:
    """The eigenvalues, ascending, and the eigenvectors of a symmetric or Hermitian matrix."""
    return Eig(*lapack(_NO_EIGENVALUES, np.linalg.eigh, _finite_triangle(x)))


@builtin(LAPACK, name="linalg.eigvalsh", infer=lambda x: _hermitian(x)[0])
def eigvalsh(x: In, /) -> Array:
    """The eigenvalues of a symmetric or Hermitian matrix, ascending."""
    return lapack(_NO_EIGENVALUES, np.linalg.eigvalsh, _finite_triangle(x))


def _general(x: TensorSpec) -> list[TensorSpec]:
    return [each.with_dtype(complex_for(x.dtype)) for each in _hermitian(x)]


@builtin(LAPACK, name="linalg.eig", infer=_general, aliases=["Eig"])
def eig(x: In, /) -> Eig:
    """The eigenvalues and eigenvectors of any square matrix, always complex."""
    dtype = np.promote_types(x.dtype, np.complex64)
    return Eig(*(each.astype(dtype) for each in lapack(_NO_EIGENVALUES, np.linalg.eig, x)))


@builtin(LAPACK, name="linalg.eigvals", infer=lambda x: _general(x)[0])
def eigvals(x: In, /) -> Array:
    """The eigenvalues of any square matrix, always complex."""
    values = lapack(_NO_EIGENVALUES, np.linalg.eigvals, x)
    return values.astype(np.promote_types(x.dtype, np.complex64))


def _factors(x: TensorSpec, mode: str) -> tuple[TensorSpec, TensorSpec]:
    stack, m, n = stack_of(x)
    k = m if mode == "complete" else _lesser(m, n)
    return stacked(stack, x.dtype, m, k), stacked(stack, x.dtype, k, n)


@builtin(LAPACK, name="linalg.qr", infer=_factors, aliases=["Qr"])
def qr(x: In, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """Q with orthonormal columns and an upper triangle R, for which Q @ R is x."""
    return QR(*lapack("x has no QR decomposition: it may hold NaN or inf.", np.linalg.qr, x, mode))


def _singular(x: TensorSpec, full_matrices: bool = False) -> tuple[TensorSpec, ...]:
    stack, m, n = stack_of(x)
    k = _lesser(m, n)
    return (
        stacked(stack, x.dtype, m, m if full_matrices else k),
        stacked(stack, real_part(x.dtype), k),
        stacked(stack, x.dtype, n if full_matrices else k, n),
    )


@builtin(LAPACK, name="linalg.svd", infer=_singular, aliases=["Svd"])
def svd(x: In, /, *, full_matrices: bool = True) -> SVD:
    """The singular value decomposition, with S descending."""
    return SVD(*by_svd(np.linalg.svd, x, full_matrices))


@builtin(LAPACK, name="linalg.svdvals", infer=lambda x: _singular(x)[1])
def svdvals(x: In, /) -> Array:
    """The singular values, descending."""
    return singular_values(x)
