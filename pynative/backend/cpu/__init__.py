"""The CPU's backend. Its arrays are ndarrays, so ops' own kernels run on them."""

import numpy as np

from ops import dtype
from ops.casting import Array
from ops.spec import TensorSpec, spec_of
from pynative.backend.cpu.compiling import compile as compile
from pynative.storage import imported, storage_of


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


def import_array(array: Array) -> Array:
    """A view of the caller's array."""
    return imported(array)


def export_array(data: Array) -> Array:
    """The array itself."""
    storage_of(data).is_exported = True
    return data
