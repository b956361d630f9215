"""The named results of the built-in ops, and the other classes that users get but never build.

Pickles name these classes by this module, so they must stay importable from here.
"""

from typing import Generic, NamedTuple, TypeVar

from ops.device import Device
from ops.dtype import Kind
from ops.out_type import ANY as ANY  # An OutType pickles these two by name, from its own module.
from ops.out_type import TENSOR as TENSOR
from ops.out_type import OutType
from ops.public import set_public_module

Field = TypeVar("Field")
"""A named result holds arrays as its kernel gives it, and tensors as the caller gets it."""

set_public_module(__name__, [Device, Kind, OutType])


class Eig(NamedTuple, Generic[Field]):
    """The result of ``eig`` and ``eigh``. The eigenvectors are columns."""

    eigenvalues: Field
    eigenvectors: Field


class QR(NamedTuple, Generic[Field]):
    """The result of ``qr``."""

    Q: Field
    R: Field


class SVD(NamedTuple, Generic[Field]):
    """The result of ``svd``."""

    U: Field
    S: Field
    Vh: Field


class Slogdet(NamedTuple, Generic[Field]):
    """The result of ``slogdet``."""

    sign: Field
    logabsdet: Field


class UniqueAll(NamedTuple, Generic[Field]):
    """The result of ``unique_all``."""

    values: Field
    indices: Field
    inverse_indices: Field
    counts: Field


class UniqueCounts(NamedTuple, Generic[Field]):
    """The result of ``unique_counts``."""

    values: Field
    counts: Field


class UniqueInverse(NamedTuple, Generic[Field]):
    """The result of ``unique_inverse``."""

    values: Field
    inverse_indices: Field


class TopK(NamedTuple, Generic[Field]):
    """The result of ``top_k``."""

    values: Field
    indices: Field
