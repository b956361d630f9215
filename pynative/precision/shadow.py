"""Shadow runs: the values that a program would have had with its floats in a wider dtype.

A *shadow* is a widened copy of a whole storage, and a tensor's values in a shadow run are the
matching view of the shadow. So views are free, and every view sees a write. The *reference run* has
only the wider dtype. A *variant* is a further run that differs from it in some way, such as one
injected fault. Nothing here judges the values.
"""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from ops.casting import Array, cast
from ops.dtype import FLOATS, Kind, Number, complex64, complex128, float64
from ops.spec import TensorSpec
from pynative.precision.measures import same, values_of
from pynative.storage import Storage, storage_of, view_of
from pynative.tensor import Tensor, wrap
from pynative.weak import WeakTable

Key = TypeVar("Key", bound=Hashable)


class ShadowStorage(Generic[Key]):
    """One storage of the real run, seen in one dtype, and its shadows."""

    def __init__(self, storage: Storage, tensor: Tensor, wide: Number) -> None:
        self.dtype, self.wide, self._itemsize = tensor.dtype, wide, tensor._data.itemsize
        is_whole = tensor._data.nbytes == storage.nbytes and tensor._data.flags.forc
        self._start = 0 if is_whole else view_of(tensor._data).offset % self._itemsize
        self._count = (storage.nbytes - self._start) // self._itemsize
        self._address = storage.address + self._start
        self.owner = weakref.ref(storage.owner)
        self.is_exported = tensor._storage is None
        """Whether other code may hold the storage, and write to it outside any op."""
        self.reference: Array | None = None
        """The reference run's shadow. None while the values are the same in every run."""
        self.variants: dict[Key, Array] = {}
        """The shadow of each variant in which the values differ from the reference run's."""
        self.last_seen: Array | None = None
        """For an exported storage with shadows, the real values as the last op left them."""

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
        data = storage_of(self.owner()).as_bytes()
        return cast(np.ndarray(self._count, self.dtype.dtype, data, self._start), self.wide)

    def ensure_reference(self) -> Array:
        """Return the reference run's shadow, creating it if there is none."""
        if self.reference is None:
            self.reference = self.read_real()
        if self.is_exported and self.last_seen is None:
            self.last_seen = self.read_real()
        return self.reference

    def reference_for(self, output: Tensor) -> Array:
        """Like ``ensure_reference``, if the caller is about to store all of a new tensor there."""
        if self.reference is None and self.is_covered_by(output) and output._data.flags.forc:
            self.reference = np.empty(self._count, self.wide.dtype)
        return self.ensure_reference()

    def shadows(self) -> list[Array]:
        """Return the shadow of every run."""
        return [] if self.reference is None else [self.reference, *self.variants.values()]

    def view(self, shadow: Array, tensor: Tensor) -> Tensor:
        """Return the view of a shadow that corresponds to a tensor."""
        data, dtype = tensor._data, tensor.dtype if self.wide is self.dtype else self.wide
        if not data.size:
            return widened_copy(tensor, dtype)
        if data.flags.c_contiguous and data.size == shadow.size and shadow.dtype == dtype.dtype:
            return wrap(shadow.reshape(data.shape), _spec_in(tensor.spec, dtype))
        scale = dtype.nbits // tensor.dtype.nbits
        offset = (data.ctypes.data - self._address) * scale
        strides = [stride * scale for stride in data.strides]
        array = np.ndarray(data.shape, dtype.dtype, shadow, offset, strides)
        return wrap(array, _spec_in(tensor.spec, dtype))

    def in_run(self, tensor: Tensor, variants: Sequence[Key] = ()) -> Tensor:
        """Return a tensor's values in the reference run, with the changes of these variants."""
        assert self.reference is not None
        shadows = [self.variants[each] for each in variants if each in self.variants]
        if len(shadows) < 2:
            return self.view(shadows[0] if shadows else self.reference, tensor)
        reference = self.view(self.reference, tensor)
        merged = reference._data.copy()
        for shadow in shadows:
            _overlay(merged, self.view(shadow, tensor)._data, reference._data)
        return wrap(merged, reference.spec)

    def join_variants(self, name: Key, variants: Sequence[Key]) -> None:
        """Before a write, give some variants a single shadow, under the key ``name``."""
        reference = self.ensure_reference()
        shadows = [self.variants.pop(each) for each in variants if each in self.variants]
        self.variants[name] = own = shadows[0] if shadows else reference.copy()
        for shadow in shadows[1:]:
            _overlay(own, shadow, reference)

    def sync_external_writes(self, tensor: Tensor) -> bool:
        """Copy writes made outside any op to every shadow, and return whether there were any."""
        if self.last_seen is None or self.reference is None or not tensor.size:
            return False
        last_seen = self.view(self.last_seen, tensor)._data
        now = tensor._data.astype(last_seen.dtype, copy=False)
        changed = ~same(now, last_seen)
        if not changed.any():
            return False
        for shadow in (self.last_seen, *self.shadows()):
            self.view(shadow, tensor)._data[changed] = now[changed]
        return True


def _overlay(target: Array, variant: Array, reference: Array) -> None:
    np.copyto(target, variant, where=~same(variant, reference))


def _spec_in(spec: TensorSpec, dtype: Number) -> TensorSpec:
    if spec.layout is None:
        return spec.with_dtype(dtype)
    return TensorSpec(spec.shape, dtype, spec.format, spec.c0, spec.groups)  # The same tiles.


def widened_copy(tensor: Tensor, dtype: Number) -> Tensor:
    """Return a copy of a tensor in a dtype, with the same tiles."""
    return wrap(cast(tensor._data, dtype), _spec_in(tensor.spec, dtype))


def write_values(target: Tensor, values: Array) -> None:
    """Write plain values into a tensor of any format."""
    spec, data = target.spec, target._data
    data[...] = spec.layout.pack(values.astype(data.dtype)) if spec.layout else values


Shadowed = TypeVar("Shadowed", bound=ShadowStorage)  # type: ignore[type-arg]


class ShadowTable(Generic[Shadowed]):
    """The shadow storages of the live tensors. Narrower floats are widened to ``wide``."""

    def __init__(self, kind: type[Shadowed], wide: Number) -> None:
        self._kind, self._wide = kind, wide
        self._shadows: WeakTable[Storage, dict[Number | None, Shadowed]] = WeakTable()
        self._keys = {each: each for each in (*FLOATS, complex64) if self.widen(each) is not each}
        """Memory that is seen in several dtypes has a shadow for each dtype that is widened."""

    def __iter__(self) -> Iterator[Shadowed]:
        return iter([each for by_dtype in self._shadows.values() for each in by_dtype.values()])

    def widen(self, dtype: Number) -> Number:
        """Return the dtype that the shadow runs use in place of a dtype."""
        if dtype.category is Kind.FLOAT and dtype.nbits < self._wide.nbits:
            return self._wide
        return complex128 if dtype is complex64 and self._wide is float64 else dtype

    def widened(self, tensor: Tensor, copy: bool = False) -> Tensor:
        """Return a tensor's real values in the shadow runs' dtype."""
        dtype = self.widen(tensor.dtype)
        if copy or dtype is not tensor.dtype:
            return widened_copy(tensor, dtype)
        return wrap(tensor._data, tensor.spec)  # Not a Parameter, so its casts are not cached.

    def find(self, tensor: Tensor) -> Shadowed | None:
        """Return a tensor's shadow storage, if it has one."""
        return self._shadows.get(storage_of(tensor._data), {}).get(self._keys.get(tensor.dtype))

    def of(self, tensor: Tensor) -> Shadowed:
        """Return a tensor's shadow storage, creating it if needed."""
        storage, key = storage_of(tensor._data), self._keys.get(tensor.dtype)
        by_dtype = self._shadows.setdefault(storage, {})
        if key not in by_dtype:
            by_dtype[key] = self._kind(storage, tensor, self.widen(tensor.dtype))
        return by_dtype[key]

    def all_over(self, tensor: Tensor) -> list[Shadowed]:
        """Return the shadow storages of a tensor's memory, in any dtype."""
        return list(self._shadows.get(storage_of(tensor._data), {}).values())

    def holds(self, array: Array | np.generic) -> bool:
        """Whether an array is a view of a known storage."""
        return isinstance(array, np.ndarray) and self.find(wrap(array)) is not None

    def in_run(self, tensor: Tensor, variants: Sequence[Hashable] = ()) -> Tensor:
        """Return a tensor's values in the reference run, with the changes of these variants."""
        storage = self.find(tensor)
        if storage is None or storage.reference is None:
            return self.widened(tensor)
        return storage.in_run(tensor, variants)

    def reference_values(self, tensor: Tensor) -> Array:
        """Return a tensor's values in the reference run."""
        return values_of(self.in_run(tensor))

    def clear(self) -> None:
        """Forget every storage."""
        self._shadows.clear()
