"""The arrays of other libraries, which are never written: a write puts a new one in a cell."""

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ops.casting import Array
from ops.errors import DispatchValueError
from ops.spec import TensorSpec

if TYPE_CHECKING:
    from pynative.backend import Backend
    from pynative.plan import Plan


class Cell:
    """Stands for a tensor's buffer, and holds its present value."""

    __slots__ = ("__weakref__", "_array", "parent", "key", "relatives")

    def __init__(self, array: Any, viewed: "Cell | None" = None, key: Any = None) -> None:
        self._array = array
        self.relatives: weakref.WeakSet[Cell] = viewed.relatives if viewed else weakref.WeakSet()
        """The live cells that on the CPU would share one block of memory, this one included."""
        self.relatives.add(self)
        self.parent = weakref.ref(viewed) if viewed else None
        self.key = key
        """The index, if this cell is the view ``parent[key]``."""

    @property
    def array(self) -> Any:
        """The present value."""
        if self._array is None:
            raise DispatchValueError(
                "this view was an input of a write into the tensor that it views, and on this "
                "device it cannot see that write.\nTake the view again."
            )
        return self._array

    def write(self, array: Any) -> None:
        """Give it a new value."""
        self._array = array

    def outdate(self) -> None:
        """Note that it has missed a write, so that it may not be read again."""
        self._array = None
        self.relatives.discard(self)


class Outcome(NamedTuple):
    """The result of a call, and what it wrote."""

    result: Any
    written: tuple[Any, ...] = ()
    """The new value of each tensor that it writes."""


Computation = Callable[[list[Any]], Outcome]
"""A whole call, from one value for each parameter. It gets arrays uncast, and numbers as given."""


class InCells:
    """A backend, with each of its arrays in a cell."""

    def __init__(
        self,
        backend: "Backend",
        computation: Callable[["Plan", Callable[[], object]], Computation | None] | None = None,
    ) -> None:
        self.backend = backend
        self.computation = computation
        """The backend's own way to run a plan. It is also given a way to find the user's line."""

    def describe(self, array: Any) -> TensorSpec | None:
        """The spec of a cell, or of a bare array."""
        return self.backend.describe(array.array if type(array) is Cell else array)

    def from_numpy(self, array: Array) -> Cell:
        """A new cell."""
        return Cell(self.backend.from_numpy(array))

    def to_numpy(self, array: Cell) -> Array:
        """A cell's present values."""
        return self.backend.to_numpy(array.array)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to a value, or to each member of a sequence of inputs or of outputs."""
    if not isinstance(value, list | tuple):
        return function(value)
    return getattr(value, "_make", type(value))(map_nested(function, each) for each in value)


def flatten(value: Any) -> Iterator[Any]:
    """The members of nested lists and tuples, or the value itself."""
    if isinstance(value, list | tuple):
        for each in value:
            yield from flatten(each)
    else:
        yield value


def written_in(plan: "Plan", values: list[Any]) -> list[Any]:
    """The arrays among a call's values that its op writes."""
    written = [values[position] for position in plan.op.written_positions]
    return list(flatten([each for each in written if each is not None]))
