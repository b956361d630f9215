"""Tracks values that escape the ops: reads, copies, pickles, lists of tensors, and NumPy."""

import contextlib
import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.binding import bind
from ops.device import CPU
from ops.dtype import NARROW
from ops.errors import DispatchError
from pynative.api.exchange import READ_NO_VALUES
from pynative.call_site import caller
from pynative.dispatch import explain, run_op
from pynative.plan.inputs import index_parts
from pynative.precision.gradients import GradientTracker
from pynative.precision.opening import holds_tensors, leaves
from pynative.precision.shadow_call import ShadowCall
from pynative.precision.state import AuditState
from pynative.run_info import FrontendOpRunInfo, Location, Operand
from pynative.tensor import Tensor

_FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


class EscapeTracker:
    """An audit's ``Watcher``. It works ``untraced``, and only while ``is_watching()`` is true."""

    def __init__(
        self,
        state: AuditState,
        gradients: GradientTracker,
        untraced: Callable[[], contextlib.AbstractContextManager[None]],
        is_watching: Callable[[], bool],
    ) -> None:
        self._state, self._untraced, self._is_watching = state, untraced, is_watching
        self._gradients = gradients
        self._exported: set[bytes] = set()
        """A digest of each array of 16-bit values that has been exported to NumPy."""
        self._pickled: dict[bytes, Tensor] = {}
        self._restored: set[bytes] = set()

    def _follows(self, tensor: Tensor) -> bool:
        return self._is_watching() and tensor.device is CPU

    def read(self, tensor: Tensor, is_exported: bool) -> None:
        """Check values that Python or NumPy reads as a result, since anything may use them."""
        if not self._follows(tensor):
            return
        with self._untraced():
            self._state.sync_external_writes(tensor, caller())
            self._state.check_output(tensor)
            if is_exported:
                self._state.storages.of(tensor).mark_exported(is_writable=tensor._master is None)
                if tensor.dtype in NARROW:
                    self._exported.add(_digest(tensor._values()))

    def truncated(self, tensor: Tensor) -> None:
        """Check ``int(x)``, which can turn a small error into an error of 1."""
        if self._follows(tensor):
            with self._untraced():
                self._state.check_output(self._follow("trunc", tensor))

    def computed_by_numpy(self, tensor: Tensor, function_name: str) -> None:
        """Add a gap, because NumPy computes in the tensor's 16 bits, where no op is seen."""
        if self._follows(tensor) and tensor.dtype in NARROW and function_name not in READ_NO_VALUES:
            reason = f"NumPy's {function_name} computed on a {tensor.dtype} tensor"
            self._state.add_gap(caller(), reason)

    def copied(self, data: Any, tensor: Tensor) -> None:
        """Track ``Tensor(data, dtype)`` as the equivalent call of ``asarray``."""
        if self._follows(tensor):
            self.check_numpy_results(data, caller())
            with self._untraced():
                self._follow_copy(data, tensor)

    def pickled(self, tensor: Tensor, data: bytes) -> None:
        """Track pickling, which is either the first half of a copy, or a read."""
        storage = self._state.storages.find(tensor) if self._follows(tensor) else None
        if storage is not None and storage.reference is not None:
            with self._untraced():
                self._check_unless_restored(data)
                self._pickled[data] = self._follow("asarray", tensor, copy=True)

    def unpickled(self, data: bytes, tensor: Tensor) -> None:
        """Track a tensor that was restored from a pickle as a copy of the original."""
        original = self._pickled.get(data) if self._follows(tensor) else None
        if original is not None and original.spec == tensor.spec:
            self._restored.add(data)
            with self._untraced():
                self._follow_copy(original, tensor)

    def replaced(self, old: Tensor, new: Tensor) -> None:
        """Track ``weight.data = weight.data - step`` as a write, so that the change is checked."""
        if self._follows(new) and new.dtype in NARROW and old.spec == new.spec:
            with self._untraced():
                self._state.replace(old, new)

    def lost(self, reason: str) -> None:
        """Add a gap, because another framework ran something that cannot be tracked."""
        if self._is_watching():
            self._state.add_gap(caller(), reason)

    def backward_begins(self, seeds: list[Tensor]) -> None:
        """Mark the seeds as gradients, and so everything that is computed from them."""
        if self._is_watching():
            self._gradients.note_gradients(seeds)

    def backward_ends(self, layers: list[list[Tensor]]) -> None:
        """Check the gradients that the backward pass stored as results."""
        if self._is_watching():
            with self._untraced():
                self._gradients.check_gradients(layers)

    def finish(self) -> None:
        """At the end of the run, treat each tensor that was pickled and never restored as read."""
        for data in list(self._pickled):
            self._check_unless_restored(data)

    def _check_unless_restored(self, data: bytes) -> None:
        original = self._pickled.pop(data, None)
        if original is not None:
            self._state.unused.pop(self._state.storages.find(original), None)
            if data not in self._restored:
                self._state.check_output(original)
        self._restored.discard(data)

    def before_call(self, info: FrontendOpRunInfo) -> None:
        """Check a call's arguments that are not tensors."""
        self.check_numpy_results((info.args, info.kwargs), info.location)
        if info.op_name == "aten.lift_fresh":  # As in torch.from_numpy.
            self.check_numpy_results(info.operands[0].value._data, info.location)
        if info.op_def.is_torch:
            return
        given = (*info.args, *info.kwargs.values())
        if not any(type(each) in (list, tuple) for each in given):
            return
        op, values = info.op_def, bind(info.op_def, info.args, info.kwargs)
        for position, bound in zip(op.input_positions, info.bound, strict=True):
            value = values[position]
            if type(bound) is not tuple:
                pairs = [(bound, value)]
            else:
                members = value if op.args[position].many else index_parts(value)
                pairs = list(zip(bound, members, strict=False))
            for operand, member in pairs:
                if isinstance(operand, Operand) and holds_tensors(member):
                    self._follow_copy(member, operand.value)

    def check_numpy_results(self, values: Any, location: Location, is_result: bool = False) -> None:
        """Add a gap for floats that NumPy may have computed from exported 16-bit values."""
        if not self._exported:
            return
        for value in leaves(values):
            if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _FLOAT_NAMES:
                is_copy = is_result and _digest(np.asarray(value)) in self._exported
                is_new = not is_copy and not self._state.storages.holds(value)
            else:
                is_new = isinstance(value, float) and (math.isnan(value) or value == math.inf)
            if is_new:
                reason = "floats came back from NumPy, which had been given 16-bit values"
                self._state.add_gap(location, reason)

    def _follow(self, op: str, *args: Any, **attributes: Any) -> Tensor:
        """Call an op, and track it as if the audited function had called it."""
        info = explain(op, *args, **attributes)
        call = ShadowCall(info, self._state)
        info.outputs = (run_op(op, *args, **attributes),)
        call.finish()
        return info.outputs[0]  # type: ignore[no-any-return]

    def _follow_copy(self, data: Any, tensor: Tensor) -> None:
        if holds_tensors(data):
            try:
                data = self._stacked(data)
            except DispatchError:  # The rule set cannot promote their dtypes.
                self._state.add_gap(caller(), "a list of tensors of several dtypes was read")
                return
        if isinstance(data, Tensor) or tensor.dtype in NARROW:
            info = explain("asarray", data, dtype=tensor.dtype, copy=True)
            info.outputs = (tensor,)
            ShadowCall(info, self._state).finish()
        else:
            self._state.storages.of(tensor).mark_created(caller())

    def _stacked(self, members: Any) -> Tensor:
        return self._follow("stack", [self._stacked(x) if holds_tensors(x) else x for x in members])


def _digest(values: np.ndarray) -> bytes:
    return hashlib.blake2b(values.astype(np.float64).tobytes()).digest()
