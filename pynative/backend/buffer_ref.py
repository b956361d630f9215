"""``BufferRef``: a tensor's data on a device whose arrays cannot be written in place."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from ops.casting import Array
from ops.errors import DispatchValueError
from ops.spec import TensorSpec
from pynative.plan import Plan
from pynative.storage import Storage, same_storage
from pynative.tree import tree_leaves
from pynative.weak import WeakTable


class ViewOp(NamedTuple):
    """The call that made a view, without the array that it viewed."""

    plan: Plan
    values: list[Any]
    output: int
    """The position of the view among the call's outputs."""
    previous: "ViewOp | None"
    """The call that made the viewed tensor, if that tensor is a view too."""


class BufferRef:
    """A reference to the current value of a buffer. A write replaces the array that it holds."""

    __slots__ = ("__weakref__", "_array", "aliases", "key", "parent", "storage", "view_op")

    def __init__(
        self, array: Any, viewed: "BufferRef | None" = None, view_op: ViewOp | None = None
    ) -> None:
        self._array, self.view_op = array, view_op
        self.storage: Storage = viewed.storage if viewed else Storage()
        self.aliases: WeakTable[BufferRef, None] = viewed.aliases if viewed else WeakTable()
        """The live references that would share one storage on the CPU, this one included."""
        self.aliases[self] = None
        self.parent = weakref.ref(viewed) if viewed else None
        is_part = view_op and view_op.plan.op.tags.standard_name and view_op.plan.op.indexes
        self.key = view_op.values[1] if view_op and is_part else None
        """The index, if this reference is the view ``parent[key]``."""

    @property
    def array(self) -> Any:
        """The current value."""
        if self._array is None:
            raise DispatchValueError(
                "this view was an input of a write into the tensor that it views, and on this "
                "device it cannot see that write.\nTake the view again."
            )
        return self._array

    @property
    def write_through(self) -> "BufferRef | None":
        """The live parent that a write into ``parent[key]`` must also update, if there is one."""
        return self.parent() if self.parent and self.key is not None else None

    def write(self, array: Any) -> None:
        """Replace the value."""
        self._array = array

    def invalidate(self) -> None:
        """Note that the value has missed a write, so that it must not be read again."""
        self._array = None
        self.aliases.pop(self, None)

    def stand_in(self, spec: TensorSpec) -> tuple[Array, ViewOp | None]:
        """An uninitialised ndarray that lies in its storage as this buffer would on the CPU.

        The second result is the last call for which the CPU would have made a copy, if any.
        """
        calls, call = [], self.view_op
        while call is not None:
            calls.append(call)
            call = call.previous
        root_spec: Any = calls[-1].plan.input_specs[0] if calls else spec
        dtype = calls[-1].plan.operands[0].dtypes[0] if calls else spec.dtype
        array = np.empty(root_spec.shape, dtype.dtype)  # Untouched pages take no memory.
        last_copy = None
        for call in reversed(calls):
            plan, op, viewed = call.plan, call.plan.op, array
            if not op.tags.standard_name or any(each.layouts for each in plan.operands):
                raise DispatchValueError(
                    f"cannot tell which elements of a weight on {plan.device} the view from "
                    f"{op.name} holds.\nMake the view inside the function that is differentiated."
                )
            args, kwargs = op.arrange([array, *call.values[1:]])
            array = list(tree_leaves(op.kernel(*args, **kwargs)))[call.output]
            last_copy = last_copy if same_storage(array, viewed) else call
        return array, last_copy
