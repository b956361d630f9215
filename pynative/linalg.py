"""The ``linalg`` extension of the Array API standard."""

from ops import library as _library
from pynative.api.functions import matmul, matrix_transpose, tensordot, vecdot
from pynative.defining import function as _function
from pynative.defining import named_function as _named_function

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

cholesky = _function(_library.decompositions.cholesky)
eig = _named_function(_library.decompositions.eig)
eigh = _named_function(_library.decompositions.eigh)
eigvals = _function(_library.decompositions.eigvals)
eigvalsh = _function(_library.decompositions.eigvalsh)
qr = _named_function(_library.decompositions.qr)
svd = _named_function(_library.decompositions.svd)
svdvals = _function(_library.decompositions.svdvals)

cross = _function(_library.linalg.cross)
det = _function(_library.linalg.det)
diagonal = _function(_library.linalg.diagonal)
inv = _function(_library.linalg.inv)
matrix_norm = _function(_library.norms.matrix_norm)
matrix_power = _function(_library.linalg.matrix_power)
matrix_rank = _function(_library.linalg.matrix_rank)
outer = _function(_library.linalg.outer)
pinv = _function(_library.linalg.pinv)
slogdet = _named_function(_library.linalg.slogdet)
solve = _function(_library.linalg.solve)
trace = _function(_library.linalg.trace)
vector_norm = _function(_library.norms.vector_norm)
