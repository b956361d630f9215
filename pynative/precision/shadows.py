"""Shadow values, which are kept for each storage and not for each tensor.

A run's *shadow* is a copy of the storage, with 16-bit floats as float32. A tensor's values in that
run are the matching view of the shadow. So views are free, and every view sees a write.
"""

import ctypes
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from ops.casting import Array, cast, compute_dtype
from ops.dtype import NARROW, Number
from ops.spec import TensorSpec
from pynative.precision.faults import Fault, Inaccuracy
from pynative.precision.measures import same, values_of
from pynative.run_info import Location
from pynative.storage import Storage, storage_of, view_of
from pynative.tensor import Tensor, wrap
from pynative.weak import WeakTable


class ShadowStorage:
    """One storage of the real run, and its shadows."""

    def __init__(self, storage: Storage, tensor: Tensor) -> None:
        self.dtype, self._itemsize = tensor.dtype, tensor._data.itemsize
        misalignment = view_of(tensor._data).offset % self._itemsize
        self._start = storage.address + misalignment
        self._count = (storage.nbytes - misalignment) // self._itemsize
        self.owner = weakref.ref(storage.owner)
        self.created_at: Location | None = None
        """None if the storage is older than the audit, or came from NumPy."""
        self.is_exported = False
        """Whether NumPy code may hold the storage, and write to it outside any op."""
        self.reference: Array | None = None
        """The reference run's shadow. None while the values are the same in every run."""
        self.faulty: dict[Fault, Array] = {}
        self.last_seen: Array | None = None
        """For an exported storage with shadows, the real values as the last op left them."""
        self.inaccuracy: Inaccuracy | None = None

    def mark_created(self, location: Location) -> None:
        """Note that the audit saw the storage being created, so no other code holds it."""
        self.created_at, self.is_exported = location, False

    def mark_exported(self, is_writable: bool) -> None:
        """Note that NumPy code now holds the storage."""
        self.is_exported |= is_writable
        if self.reference is not None:
            self.ensure_reference()

    def is_covered_by(self, tensor: Tensor) -> bool:
        """Whether a writable tensor covers the whole storage."""
        return bool(tensor._data.nbytes == self._count * self._itemsize)

    def read_real(self) -> Array:
        """Copy the real values into a new shadow. The caller must keep the storage alive."""
        buffer = (ctypes.c_ubyte * (self._count * self._itemsize)).from_address(self._start)
        return cast(np.frombuffer(buffer, self.dtype.dtype), compute_dtype(self.dtype))

    def ensure_reference(self) -> Array:
        """Return the reference run's shadow, creating it if there is none."""
        if self.reference is None:
            self.reference = self.read_real()
        if self.is_exported and self.last_seen is None:
            self.last_seen = self.read_real()
        return self.reference

    def view(self, shadow: Array, tensor: Tensor) -> Tensor:
        """Return the view of a shadow that corresponds to a tensor."""
        data, dtype = tensor._data, compute_dtype(tensor.dtype)
        if not data.size:
            return upcast_tensor(tensor, copy=True)
        scale = dtype.nbits // tensor.dtype.nbits
        offset = (data.ctypes.data - self._start) * scale
        strides = [stride * scale for stride in data.strides]
        array = np.ndarray(data.shape, dtype.dtype, shadow, offset, strides)
        return wrap(array, _spec_in(tensor.spec, dtype))

    def in_run(self, tensor: Tensor, faults: Sequence[Fault] = ()) -> Tensor:
        """Return a tensor's values in the reference run, with these faults injected."""
        if self.reference is None:
            return upcast_tensor(tensor)
        shadows = [self.faulty[each] for each in faults if each in self.faulty]
        if len(shadows) < 2:
            return self.view(shadows[0] if shadows else self.reference, tensor)
        reference = self.view(self.reference, tensor)
        merged = reference._data.copy()
        for shadow in shadows:
            _overlay(merged, self.view(shadow, tensor)._data, reference._data)
        return wrap(merged, reference.spec)

    def join_run(self, name: Fault, faults: Sequence[Fault]) -> None:
        """Before a write, give a run a single shadow of its own, under the key ``name``."""
        reference = self.ensure_reference()
        shadows = [self.faulty.pop(each) for each in faults if each in self.faulty]
        self.faulty[name] = own = shadows[0] if shadows else reference.copy()
        for shadow in shadows[1:]:
            _overlay(own, shadow, reference)

    def sync_external_writes(self, tensor: Tensor) -> bool:
        """Copy writes made outside any op to every shadow, and return whether there were any."""
        if self.last_seen is None or self.reference is None or not tensor.size:
            return False
        now = tensor._data.astype(compute_dtype(tensor.dtype).dtype, copy=False)
        changed = ~same(now, self.view(self.last_seen, tensor)._data)
        if not changed.any():
            return False
        for shadow in (self.last_seen, self.reference, *self.faulty.values()):
            self.view(shadow, tensor)._data[changed] = now[changed]
        return True


def _overlay(target: Array, faulty: Array, reference: Array) -> None:
    np.copyto(target, faulty, where=~same(faulty, reference))


def _spec_in(spec: TensorSpec, dtype: Number) -> TensorSpec:
    if spec.layout is None:
        return spec.with_dtype(dtype)
    return TensorSpec(spec.shape, dtype, spec.format, spec.c0, spec.groups)  # The same tiles.


def upcast_tensor(tensor: Tensor, copy: bool = False) -> Tensor:
    """Return a tensor as float32 if its dtype is narrower."""
    if not copy and tensor.dtype not in NARROW:
        return wrap(tensor._data, tensor.spec)  # Not a Parameter, so its casts are not cached.
    dtype = compute_dtype(tensor.dtype)
    return wrap(cast(tensor._data, dtype), _spec_in(tensor.spec, dtype))


def write_values(target: Tensor, values: Array) -> None:
    """Write plain values into a tensor of any format."""
    spec, data = target.spec, target._data
    data[...] = spec.layout.pack(values.astype(data.dtype)) if spec.layout else values


class ShadowTable:
    """The shadow storages of the tensors that are alive."""

    def __init__(self) -> None:
        self._shadows: WeakTable[Storage, dict[Number | None, ShadowStorage]] = WeakTable()

    def __iter__(self) -> Iterator[ShadowStorage]:
        return iter([each for by_dtype in self._shadows.values() for each in by_dtype.values()])

    def find(self, tensor: Tensor) -> ShadowStorage | None:
        """Return a tensor's shadow storage, if it has one."""
        return self._shadows.get(storage_of(tensor._data), {}).get(_narrow_dtype(tensor))

    def of(self, tensor: Tensor) -> ShadowStorage:
        """Return a tensor's shadow storage, creating it if needed."""
        storage, dtype = storage_of(tensor._data), _narrow_dtype(tensor)
        by_dtype = self._shadows.setdefault(storage, {})
        if dtype not in by_dtype:
            by_dtype[dtype] = ShadowStorage(storage, tensor)
            by_dtype[dtype].is_exported = tensor._storage is None  # Reset if an op created it.
        return by_dtype[dtype]

    def holds(self, array: Array | np.generic) -> bool:
        """Whether an array is a view of a known storage."""
        return isinstance(array, np.ndarray) and self.find(wrap(array)) is not None

    def reference_values(self, tensor: Tensor) -> Array:
        """Return a tensor's values in the reference run."""
        storage = self.find(tensor)
        return values_of(storage.in_run(tensor) if storage else tensor)

    def clear(self) -> None:
        """Forget every storage."""
        self._shadows.clear()


def _narrow_dtype(tensor: Tensor) -> Number | None:
    """Memory that is seen in several dtypes has a shadow for each narrow one."""
    return tensor.dtype if tensor.dtype in NARROW else None
