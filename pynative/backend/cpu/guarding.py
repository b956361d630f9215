"""Checking that a user's kernel leaves its inputs alone, which a read-only flag cannot ensure.

PyTorch, native code and older NumPy's ``add.at`` all write to an array without heeding the flag.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ops.casting import Array
from ops.errors import DefinitionError
from ops.op_def import AnyOp
from pynative.backend.executable import Executable
from pynative.host_arrays import distinct_elements, same_bits
from pynative.plan import written_in
from pynative.storage import storage_of
from pynative.tree import tree_leaves

LARGEST_CHECKED = 2**30  # Bytes. A larger input may be a file that is mapped, and not fit twice.
LARGEST_CHECKED_AGAIN = 2**20  # For each new shape, as every step of a decoding loop has.


def guard_first_run(executable: Executable, is_new_shape: bool) -> None:
    """Make an executable compare its inputs before and after its kernel, until one run passes."""
    op, kernel = executable.plan.op, executable.kernel
    limit = LARGEST_CHECKED_AGAIN if is_new_shape else LARGEST_CHECKED

    def guarded(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        inputs = [(name, _restorer(x)) for name, x in _read(op, values) if x.nbytes <= limit]
        try:
            result = kernel(*args, **kwargs)
        finally:
            changed = [name for name, restore in inputs if restore()]
        if changed:
            raise DefinitionError(
                f"the kernel wrote to {changed[0]}, and the write has been undone. Work on a copy, "
                f"or mark {changed[0]} as Annotated[Any, Input(write=True)]."
            )
        executable.kernel = kernel
        return result

    executable.kernel = guarded


def _read(op: AnyOp, values: Sequence[Any]) -> list[tuple[str, Array]]:
    """The arrays that the kernel may only read, without those that overlap one that it writes."""
    written = [getattr(each, "buffer", each) for each in written_in(op, values)]
    return [
        (op.args[position].name, array)
        for position in op.input_positions
        for array in map(distinct_elements, tree_leaves(values[position], np.ndarray))
        if not any(np.may_share_memory(array, each) for each in written)
    ]


def _restorer(array: Array) -> Callable[[], bool]:
    """A function that gives an array its present values back, and says whether it had to."""
    storage = storage_of(array)
    version, was_being_written, before = storage.version, storage.is_being_written, array.copy()

    def restore() -> bool:
        is_same = same_bits(array, before)
        # An op in another thread may write a Parameter meanwhile.
        if is_same or was_being_written or storage.version != version:
            return False
        # The read-only flag cannot always be cleared, so a new array is made at the same address.
        raw = array.view(f"V{array.itemsize}")
        interface = raw.__array_interface__ | {"data": (raw.ctypes.data, False)}
        np.asarray(SimpleNamespace(__array_interface__=interface))[...] = before.view(raw.dtype)
        return True

    return restore
