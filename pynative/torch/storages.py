"""pynative Tensors over torch's memory. Each storage has one root array, which tensors view."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ops.casting import Array
from ops.dtype import FROM_ML_DTYPES, Number, as_dtype, from_numpy
from ops.spec import spec_of
from pynative.storage import ExternalMemory, Storage, storage_of
from pynative.tensor import Tensor, wrap
from pynative.torch import private
from pynative.torch.cuda_marks import is_marked
from pynative.tree import tree_leaves
from pynative.weak import WeakTable, weak_entry

_DTYPE_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64 complex64 complex128"
)
TORCH_DTYPES: dict[Number, Any] = {as_dtype(x): getattr(torch, x) for x in _DTYPE_NAMES.split()}
OUR_DTYPES: dict[Any, Number] = {value: key for key, value in TORCH_DTYPES.items()}
TORCH_HALVES = (torch.float16, torch.bfloat16)
CASTABLE = (torch.float32, *TORCH_HALVES)  # Autocast leaves float64 as it is.


class CastOf(NamedTuple):
    """The tensor that autocast copied into a storage, and the reason for the cast."""

    source: Tensor
    dtype: Number
    reason: str


PARAMETERS: WeakTable[Storage, None] = WeakTable()
"""The storages of torch's Parameters."""

CAST_OF: WeakTable[Storage, CastOf] = WeakTable()
"""For a storage that holds one of autocast's copies, what it is a copy of."""


class _ExportedMemory:
    """Exposes memory to NumPy, and keeps the memory alive if it is given a ``storage``."""

    def __init__(self, address: int, size: int, storage: Any = None, base: Any = None) -> None:
        data = (address or id(self), False)  # NumPy rejects a null pointer, even for 0 bytes.
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "u1", "data": data}
        self.storage, self.base = storage, base


_roots: dict[int, ExternalMemory] = {}
"""By the ``id`` of torch's storage, the array over all of its memory."""


def why_untracked(tensor: torch.Tensor) -> str | None:
    """Describe a tensor that NumPy cannot view as a strided array. Return None for any other."""
    if not tensor.is_cpu and not is_marked(tensor):
        return f"a tensor on {tensor.device}"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout is not torch.strided or tensor.dtype not in OUR_DTYPES:
        kind = tensor.dtype if tensor.layout is torch.strided else tensor.layout
        return f"a {kind} tensor"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a tensor of the class {type(tensor).__name__}"
    if private.is_functorch_wrapper(tensor):
        return "a tensor of torch.func"
    if tensor.is_conj() or tensor.is_neg() or private.is_zero_tensor(tensor):
        return "a tensor whose values are not those in its memory"
    return None


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's data of a DTensor or of a collective's result, or else the tensor."""
    while type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        if (attribute := private.distributed_wrappers().get(type(tensor))) is None:
            break
        tensor = getattr(tensor, attribute)
    return tensor


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in an argument or a result of an op."""
    return tree_leaves(value, torch.Tensor)


def find_torch_storage(tensor: torch.Tensor) -> Storage | None:
    """Return the ``Storage`` of a torch tensor's memory, if the bridge has made one."""
    root = _roots.get(id(tensor.untyped_storage()))
    return None if root is None or root.has_moved() else storage_of(root)


def forget_memory(tensor: torch.Tensor) -> None:
    """Give a tensor's memory a new ``Storage`` at its next use, even at the same address."""
    _roots.pop(id(tensor.untyped_storage()), None)


def torch_storage_of(tensor: torch.Tensor) -> Storage:
    """Return the ``Storage`` of a torch tensor's memory. Resized memory gets a new one."""
    if known := find_torch_storage(tensor):
        return known
    untyped = tensor.untyped_storage()
    address, size = untyped.data_ptr(), untyped.nbytes()
    handle = functools.partial(private.dereference, weak_entry(untyped, _roots, id(untyped)))

    def has_moved() -> bool:
        now = handle()
        return now is None or now.data_ptr() != address or now.nbytes() != size

    root = np.asarray(_ExportedMemory(address, size)).view(ExternalMemory)
    root.has_moved, root.handle = has_moved, handle
    _roots[id(untyped)] = root
    storage = storage_of(root)
    storage.bounds = (address, address + size) if address else None  # They are slow to work out.
    return storage


def tensor_over(tensor: torch.Tensor) -> Tensor:
    """Return a pynative Tensor over the same memory. This does not count as reading values."""
    storage = torch_storage_of(tensor)
    root = storage.owner
    buffer = np.asarray(_ExportedMemory(storage.address, root.size, root.handle(), root))
    start = tensor.storage_offset() * tensor.element_size()
    view = _strided_like(tensor, buffer, start, OUR_DTYPES[tensor.dtype])
    view._storage = storage if storage in PARAMETERS else None
    return view


def source_view(cast: torch.Tensor, source: Tensor) -> Tensor:
    """Return the part of ``source`` that matches a view of its cast. Both have the same layout."""
    data = source._data
    buffer = np.asarray(_ExportedMemory(data.ctypes.data, data.nbytes, base=data))
    view = _strided_like(cast, buffer, cast.storage_offset() * data.itemsize, source.dtype)
    view._storage = source._storage
    return view


def _strided_like(tensor: torch.Tensor, buffer: Array, start: int, dtype: Number) -> Tensor:
    shape, itemsize = tuple(tensor.size()), dtype.dtype.itemsize
    strides = [each * itemsize for each in tensor.stride()]
    if 0 in shape:
        start, strides = 0, [0] * len(shape)
    return wrap(np.ndarray(shape, dtype.dtype, buffer, start, strides), spec_of(shape, dtype))


def as_torch(array: Array) -> torch.Tensor:
    """Return a torch tensor over an array's memory."""
    if (dtype := from_numpy(array.dtype)) in FROM_ML_DTYPES:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(TORCH_DTYPES[dtype])
    return torch.from_numpy(array)
