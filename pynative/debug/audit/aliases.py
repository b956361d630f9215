"""Writes: every view of the memory must see them, in each of the other runs too."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ops.casting import Array, widened
from pynative.debug.audit.measures import is_absorbed, values_of
from pynative.debug.audit.shadows import Fault, Shadow, widen
from pynative.tensor import Tensor, wrap


def share_memory(target: Shadow, incoming: Iterable[Fault]) -> None:
    """Before a write, give the target's whole family of views one buffer for each run."""
    root = target.root or target
    wide = widen(root.actual) if root.wide is None else root.wide
    faults = {
        fault: tensor
        for fault, tensor in root.faults.items()
        if tensor is None or not is_absorbed(values_of(tensor), values_of(wide))
    }
    faults = dict.fromkeys(incoming, wide) | faults
    wide_view = _mirror(root, wide)
    views = {fault: None if x is None else _mirror(root, x) for fault, x in faults.items()}
    for member in (root, *root.views):
        member.wide = wide_view(member)
        member.faults = {fault: view and view(member) for fault, view in views.items()}


def spread_faults(target: Shadow) -> None:
    """After a write, tell the target's family of the faults that began in it, or were lost."""
    root = target.root or target
    for fault, tensor in target.faults.items():
        view = None
        if tensor is not None:
            if fault in root.faults or root.wide is None:
                continue
            view = _mirror(root, root.wide)
            view(target)._data[...] = tensor._data
        for member in (root, *root.views):
            member.faults[fault] = view and view(member)


def _mirror(root: Shadow, values: Tensor) -> Callable[[Shadow], Tensor]:
    """Copy ``values`` to a buffer laid out as the root's is, and give a way to find its views."""
    data, dtype = root.actual._data, widened(root.actual.dtype).dtype
    if not root.views or not data.size:
        copy = Tensor(values)
        return lambda member: copy if member is root else widen(member.actual, copy=True)
    start, stop = byte_bounds(data)
    buffer = np.zeros((stop - start) // data.itemsize, dtype)

    def locate(array: Array) -> Array:
        old, new = array.itemsize, buffer.itemsize
        offset = (array.ctypes.data - start) // old * new
        return np.ndarray(
            array.shape, dtype, buffer, offset, [n // old * new for n in array.strides]
        )

    locate(data)[...] = values.numpy()
    return lambda member: wrap(locate(member.actual._data))
