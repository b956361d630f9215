"""The tensors that come into a run from outside: arguments, weights, buffers and constants."""

from collections import Counter

import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, Number, as_dtype, real_part
from pynative.precision.comparing.dataflow import Source
from pynative.precision.comparing.runs import Run, Weight
from pynative.precision.comparing.shadows import Shadows
from pynative.precision.comparing.weights import digest_of, holds_whole_numbers, weights_of
from pynative.storage import storage_of
from pynative.tensor import Tensor

_SURELY_EXACT = 64  # A larger whole number may be a 16-bit float that has lost its fraction.
_MOST_UNUSED = 16  # A nameless tensor in a storage of more times its size is hashed alone.


class Leaves:
    """Describes each floating leaf. The digests of ``arguments`` are None if they are not known.

    If ``other`` is a run with narrower weights, the float64 run rounds these weights likewise.
    """

    def __init__(self, shadows: Shadows, arguments: set[int] | None, other: Run | None) -> None:
        self._shadows, self.arguments = shadows, arguments
        others = list(weights_of(other).values()) if other else []
        self._other_digests = {each.digest for each in others}
        sizes: Counter[str] = Counter()
        for each in others:
            sizes[each.dtype] += 0 if each.digest in (arguments or ()) else each.size
        self._other_dtype = as_dtype(sizes.most_common(1)[0][0]) if sizes.total() else None
        self.rounded_to: Number | None = None

    def is_argument(self, tensor: Tensor) -> bool:
        """Whether some floats are an argument of the run, or a view of one."""
        is_possible = self.arguments and tensor._storage is None
        return bool(is_possible) and digest_of(self._whole_values(tensor)) in (self.arguments or ())

    def describe(self, tensor: Tensor) -> tuple[Weight | None, Source]:
        """Return a leaf as a weight, unless no dtype could have rounded it, and its role."""
        storage, values = storage_of(tensor._data), self._whole_values(tensor)
        digest, dtype = digest_of(values), real_part(tensor.dtype)
        is_parameter = tensor._storage is not None
        is_exact = holds_whole_numbers(values, _SURELY_EXACT)
        is_constant = is_exact and holds_whole_numbers(values, 1)
        if self.arguments is not None and digest in self.arguments:
            source = Source.INPUT
        elif is_parameter or (self.arguments is not None and not storage.name and not is_constant):
            source = Source.WEIGHT
        else:
            source = Source.NOTHING if storage.name or is_constant else Source.INPUT
        if is_exact:
            return None, source
        narrow = self._other_dtype
        is_wider = narrow is not None and FLOATS[narrow].eps > FLOATS[dtype].eps
        if is_wider and narrow and dtype is tensor.dtype and digest not in self._other_digests:
            rounded = digest_of(values, narrow)
            if rounded != digest and (rounded in self._other_digests or source is Source.WEIGHT):
                self._shadows.storages.of(tensor).rounded_to = self.rounded_to = narrow
                digest, dtype = rounded, narrow
        name = storage.name or ""
        return Weight(name, dtype.name, values.size, tensor.ndim, digest, is_parameter), source

    def _whole_values(self, tensor: Tensor) -> Array:
        """An op may take only a part of a weight, such as the first rows of a table."""
        storage, data = storage_of(tensor._data), tensor._data
        shadowed = self._shadows.storages.find(tensor)
        if shadowed is not None and shadowed.reference is not None:
            return shadowed.reference  # The run has made this weight, as when a script casts it.
        is_part = not storage.name and storage.nbytes > _MOST_UNUSED * data.nbytes
        if is_part or storage.nbytes == data.nbytes or tensor.spec.layout:
            return tensor._values() if tensor.spec.layout else data
        offset = (data.ctypes.data - storage.address) % data.itemsize
        count = (storage.nbytes - offset) // data.itemsize
        return np.ndarray(count, data.dtype, storage.as_bytes(), offset)
