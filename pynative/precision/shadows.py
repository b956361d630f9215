"""The other runs' values, kept for each block of memory and not for each tensor.

A run has a *mirror* of the block, with 16-bit floats as float32. A tensor's values in that run are
the same view of the mirror. So a view costs nothing, and every view sees a write.
"""

import ctypes
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ops.casting import Array, cast, widened
from ops.dtype import NARROW, Number
from ops.spec import TensorSpec
from pynative.backend import ownership
from pynative.precision.faults import Fault, Inaccuracy
from pynative.precision.measures import same, values_of
from pynative.run_info import Location
from pynative.tensor import Tensor, wrap


class Memory:
    """One block of the real run's memory, and its mirrors."""

    def __init__(self, owner: Array, tensor: Tensor) -> None:
        self.dtype = tensor.dtype
        start, stop = byte_bounds(owner)
        self._itemsize = tensor._data.itemsize
        self._start = start + (tensor._data.ctypes.data - start) % self._itemsize
        self._count = (stop - self._start) // self._itemsize
        self.owner: weakref.ref[Array]
        self.made_at: Location | None = None
        """None if it is older than the audit, or came from NumPy."""
        self.is_lent = False
        """Whether NumPy code may hold it, and write it with no op."""
        self.wide: Array | None = None
        """None while it is the same in every run."""
        self.faulty: dict[Fault, Array] = {}
        self.seen: Array | None = None
        """For lent memory with mirrors, the real values as the last op left them."""
        self.inaccuracy: Inaccuracy | None = None

    def made(self, location: Location) -> None:
        """Note that the audit saw it made, so that nobody else holds it."""
        self.made_at, self.is_lent = location, False

    def lend(self, is_writable: bool) -> None:
        """Note that NumPy code now holds it."""
        self.is_lent |= is_writable
        if self.wide is not None:
            self.mirror()

    def is_all(self, tensor: Tensor) -> bool:
        """Whether a tensor that can be written is the whole of it."""
        return bool(tensor._data.nbytes == self._count * self._itemsize)

    def real(self) -> Array:
        """A new mirror with the real run's values. The caller holds a tensor in this memory."""
        block = (ctypes.c_ubyte * (self._count * self._itemsize)).from_address(self._start)
        return cast(np.frombuffer(block, self.dtype.dtype), widened(self.dtype))

    def mirror(self) -> Array:
        """The wide run's mirror, made now if there is none."""
        if self.wide is None:
            self.wide = self.real()
        if self.is_lent and self.seen is None:
            self.seen = self.real()
        return self.wide

    def view(self, mirror: Array, tensor: Tensor) -> Tensor:
        """The part of a mirror that stands for a tensor."""
        data, dtype = tensor._data, widened(tensor.dtype)
        if not data.size:
            return widen(tensor, copy=True)
        scale = dtype.nbits // tensor.dtype.nbits
        offset = (data.ctypes.data - self._start) * scale
        strides = [stride * scale for stride in data.strides]
        array = np.ndarray(data.shape, dtype.dtype, mirror, offset, strides)
        return wrap(array, _spec_in(tensor.spec, dtype))

    def in_run(self, tensor: Tensor, faults: Sequence[Fault] = ()) -> Tensor:
        """A tensor as it is in the wide run with these faults put in."""
        if self.wide is None:
            return widen(tensor)
        mirrors = [self.faulty[each] for each in faults if each in self.faulty]
        if len(mirrors) < 2:
            return self.view(mirrors[0] if mirrors else self.wide, tensor)
        wide = self.view(self.wide, tensor)
        merged = wide._data.copy()
        for mirror in mirrors:
            _overlay(merged, self.view(mirror, tensor)._data, wide._data)
        return wrap(merged, wide.spec)

    def join_run(self, name: Fault, faults: Sequence[Fault]) -> None:
        """Before a write, make sure that a run has one mirror of its own, under its ``name``."""
        wide = self.mirror()
        mirrors = [self.faulty.pop(each) for each in faults if each in self.faulty]
        self.faulty[name] = own = mirrors[0] if mirrors else wide.copy()
        for mirror in mirrors[1:]:
            _overlay(own, mirror, wide)

    def take_in_outside_writes(self, tensor: Tensor) -> bool:
        """Give every run what was written into a tensor with no op, and say whether any was."""
        if self.seen is None or self.wide is None or not tensor.size:
            return False
        now = tensor._data.astype(widened(tensor.dtype).dtype, copy=False)
        changed = ~same(now, self.view(self.seen, tensor)._data)
        if not changed.any():
            return False
        for mirror in (self.seen, self.wide, *self.faulty.values()):
            self.view(mirror, tensor)._data[changed] = now[changed]
        return True


def _overlay(target: Array, faulty: Array, wide: Array) -> None:
    np.copyto(target, faulty, where=~same(faulty, wide))


def _spec_in(spec: TensorSpec, dtype: Number) -> TensorSpec:
    if spec.layout is None:
        return spec.with_dtype(dtype)
    return TensorSpec(spec.shape, dtype, spec.format, spec.c0, spec.groups)  # The same tiles.


def widen(tensor: Tensor, copy: bool = False) -> Tensor:
    """A tensor in float32 if it is narrower."""
    if not copy and tensor.dtype not in NARROW:
        return wrap(tensor._data, tensor.spec)  # No Parameter, so that no cast of it is kept.
    dtype = widened(tensor.dtype)
    return wrap(cast(tensor._data, dtype), _spec_in(tensor.spec, dtype))


def put(target: Tensor, values: Array) -> None:
    """Write plain values into a tensor of any format."""
    spec, data = target.spec, target._data
    data[...] = spec.layout.pack(values.astype(data.dtype)) if spec.layout else values


class Memories:
    """The blocks that are alive."""

    def __init__(self) -> None:
        self._by_owner: dict[tuple[int, Number | None], Memory] = {}

    def __iter__(self) -> Iterator[Memory]:
        return iter(list(self._by_owner.values()))

    def find(self, tensor: Tensor) -> Memory | None:
        """The block that a tensor is in, if it is known."""
        return self._by_owner.get(_key(owner_of(tensor), tensor))

    def of(self, tensor: Tensor) -> Memory:
        """The block that a tensor is in."""
        owner = owner_of(tensor)
        key, table = _key(owner, tensor), self._by_owner
        if key not in table:
            table[key] = memory = Memory(owner, tensor)
            memory.owner = weakref.ref(owner, lambda _: table.pop(key, None))
            memory.is_lent = tensor._master is None  # Unless an op turns out to have made it.
        return table[key]

    def holds(self, array: Array | np.generic) -> bool:
        """Whether an array is a view of a block that is known."""
        return isinstance(array, np.ndarray) and self.find(wrap(array)) is not None

    def true_values(self, tensor: Tensor) -> Array:
        """A tensor's values in the wide run."""
        memory = self.find(tensor)
        return values_of(memory.in_run(tensor) if memory else tensor)

    def clear(self) -> None:
        """Forget them all."""
        self._by_owner.clear()


def owner_of(tensor: Tensor) -> Array:
    """The array that holds all of the memory that a tensor is a view of."""
    return ownership.owner_of(tensor._data)  # type: ignore[no-any-return]


def _key(owner: Array, tensor: Tensor) -> tuple[int, Number | None]:
    return id(owner), tensor.dtype if tensor.dtype in NARROW else None
