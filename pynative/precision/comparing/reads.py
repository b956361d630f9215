"""Values that Python or NumPy reads. Those are the real run's, and later ops may use them."""

from collections import deque

from ops.dtype import Number
from pynative.precision.comparing.dataflow import Dataflow
from pynative.precision.comparing.leaves import Leaves
from pynative.precision.comparing.shadows import Shadows, is_floating, least_precise
from pynative.precision.measures import are_same, values_of
from pynative.run_info import Location
from pynative.tensor import EXPORTS, ReadKind, Tensor

_KEPT = 64


class Reads:
    """What has been read so far."""

    def __init__(self, flow: Dataflow, shadows: Shadows, leaves: Leaves) -> None:
        self._flow, self._shadows, self._is_argument = flow, shadows, leaves.is_argument
        self.latest: deque[Tensor] = deque(maxlen=_KEPT)
        """The last floating tensors that were read. A result may be one of them."""
        self.flip = ""
        """The op that made the first integer or bool which was read and depends on rounding."""
        self.rounded: tuple[str, str] | None = None
        """``Node.rounded`` for all later ops, once floats have been read."""
        self.export = ""
        """The last line at which a whole rounded activation was read."""
        self.exact_export = ""
        """The same for other floats, such as an argument, which may only be converted."""
        self._integers: list[int] = []

    def note(self, tensor: Tensor, kind: ReadKind, location: Location, dtype: Number) -> None:
        """Note a read. ``dtype`` is the narrowest float of the run so far."""
        positions = self._flow.writers_of(tensor)
        if not is_floating(tensor):
            self._integers += positions
            self.flip = self.flip or self._flow.memory_of(tensor).flip
            return
        self.latest.append(tensor)
        if kind in EXPORTS and positions and tensor._storage is None:
            storage = self._shadows.storages.of(tensor)
            storage.ensure_reference()
            storage.mark_exported(is_writable=True)
        is_activation = self._flow.sources_of(positions).is_activation
        shadow = self._shadows.of(tensor) if is_activation else None
        is_rounded = shadow is not None and not are_same(values_of(shadow), values_of(tensor))
        if is_rounded and kind is not ReadKind.ADDRESS:
            reason = f"Python reads a rounded value at {location}, as item() and print do"
            self.rounded = least_precise([dtype, tensor.dtype]).name, reason
        if tensor.size > 1 or kind in EXPORTS:
            if is_rounded:
                self.export = str(location)
            elif is_activation or self._is_argument(tensor):
                self.exact_export = str(location)

    def take_integers(self, position: int) -> list[int]:
        """Return the parents of a new integer leaf, which may hold tokens that Python has read."""
        parents, self._integers = self._integers, [position]
        return parents
