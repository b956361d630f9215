"""Following values where no op is called: reads, copies, pickles, lists of tensors and NumPy."""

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
from pynative.precision.gradients import Gradients
from pynative.precision.opening import holds_tensors, leaves
from pynative.precision.shadow_call import Step
from pynative.precision.state import Ledger
from pynative.run_info import FrontendOpRunInfo, Location, Operand
from pynative.tensor import Tensor

_FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


class Outside:
    """An audit's ``Watcher``. Its work is done ``aside``, and only while it ``is_watching``."""

    def __init__(
        self,
        ledger: Ledger,
        gradients: Gradients,
        aside: Callable[[], contextlib.AbstractContextManager[None]],
        is_watching: Callable[[], bool],
    ) -> None:
        self._ledger, self._aside, self._is_watching = ledger, aside, is_watching
        self._gradients = gradients
        self._lent: set[bytes] = set()
        """A digest of each array of 16-bit values that NumPy code has been given."""
        self._pickled: dict[bytes, Tensor] = {}
        self._restored: set[bytes] = set()

    def _follows(self, tensor: Tensor) -> bool:
        return self._is_watching() and tensor.device is CPU

    def read(self, tensor: Tensor, is_lent: bool) -> None:
        """Values that leave for Python or NumPy may change anything, so they count as a result."""
        if not self._follows(tensor):
            return
        with self._aside():
            self._ledger.take_in_outside_writes(tensor, caller())
            self._ledger.judge(tensor)
            if is_lent:
                self._ledger.memories.of(tensor).lend(is_writable=tensor._master is None)
                if tensor.dtype in NARROW:
                    self._lent.add(_digest(tensor._values()))

    def truncated(self, tensor: Tensor) -> None:
        """``int(x)`` can turn a small error into a whole one."""
        if self._follows(tensor):
            with self._aside():
                self._ledger.judge(self._follow("trunc", tensor))

    def computed_by_numpy(self, tensor: Tensor, function_name: str) -> None:
        """NumPy computes in the tensor's own 16 bits, where we cannot see."""
        if self._follows(tensor) and tensor.dtype in NARROW and function_name not in READ_NO_VALUES:
            reason = f"NumPy's {function_name} computed on a {tensor.dtype} tensor"
            self._ledger.add_gap(caller(), reason)

    def copied(self, data: Any, tensor: Tensor) -> None:
        """``Tensor(data, dtype)`` is followed as the ``asarray`` that it amounts to."""
        if self._follows(tensor):
            self.look_for_numpys_results(data, caller())
            with self._aside():
                self._follow_copy(data, tensor)

    def pickled(self, tensor: Tensor, data: bytes) -> None:
        """This is half of a ``copy`` or a ``deepcopy``, or else a read."""
        memory = self._ledger.memories.find(tensor) if self._follows(tensor) else None
        if memory is not None and memory.wide is not None:
            with self._aside():
                self._judge_unless_restored(data)
                self._pickled[data] = self._follow("asarray", tensor, copy=True)

    def unpickled(self, data: bytes, tensor: Tensor) -> None:
        """A tensor has been made from the bytes of a pickle."""
        original = self._pickled.get(data) if self._follows(tensor) else None
        if original is not None and original.spec == tensor.spec:
            self._restored.add(data)
            with self._aside():
                self._follow_copy(original, tensor)

    def replaced(self, old: Tensor, new: Tensor) -> None:
        """As in ``weight.data = weight.data - step``, which is judged by the change."""
        if self._follows(new) and new.dtype in NARROW and old.spec == new.spec:
            with self._aside():
                self._ledger.replace(old, new)

    def lost(self, reason: str) -> None:
        """Another framework runs something that we cannot."""
        if self._is_watching():
            self._ledger.add_gap(caller(), reason)

    def backward_begins(self, seeds: list[Tensor]) -> None:
        """What is computed from these is a gradient."""
        if self._is_watching():
            self._gradients.note_gradients(seeds)

    def backward_ends(self, layers: list[list[Tensor]]) -> None:
        """The gradients that it stored are results."""
        if self._is_watching():
            with self._aside():
                self._gradients.judge(layers)

    def finish(self) -> None:
        """At the end of the run, what was pickled and never restored has been read."""
        for data in list(self._pickled):
            self._judge_unless_restored(data)

    def _judge_unless_restored(self, data: bytes) -> None:
        original = self._pickled.pop(data, None)
        if original is not None:
            self._ledger.unused.pop(self._ledger.memories.find(original), None)
            if data not in self._restored:
                self._ledger.judge(original)
        self._restored.discard(data)

    def before_call(self, info: FrontendOpRunInfo) -> None:
        """Look at the arguments that are not tensors."""
        self.look_for_numpys_results((info.args, info.kwargs), info.location)
        if info.op_name == "aten.lift_fresh":  # As in torch.from_numpy.
            self.look_for_numpys_results(info.operands[0].value._data, info.location)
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

    def look_for_numpys_results(
        self, values: Any, location: Location, is_result: bool = False
    ) -> None:
        """Once NumPy holds 16-bit values of ours, floats from it may be computed from them."""
        if not self._lent:
            return
        for value in leaves(values):
            if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _FLOAT_NAMES:
                is_copy = is_result and _digest(np.asarray(value)) in self._lent
                is_new = not is_copy and not self._ledger.memories.holds(value)
            else:
                is_new = isinstance(value, float) and (math.isnan(value) or value == math.inf)
            if is_new:
                reason = "floats came back from NumPy, which had been lent 16-bit values"
                self._ledger.add_gap(location, reason)

    def _follow(self, op: str, *args: Any, **attributes: Any) -> Tensor:
        """Call an op of our own, and follow it like one of the function's."""
        info = explain(op, *args, **attributes)
        step = Step(info, self._ledger)
        info.outputs = (run_op(op, *args, **attributes),)
        step.finish()
        return info.outputs[0]  # type: ignore[no-any-return]

    def _follow_copy(self, data: Any, tensor: Tensor) -> None:
        if holds_tensors(data):
            try:
                data = self._stacked(data)
            except DispatchError:  # The rule set refuses to promote them.
                self._ledger.add_gap(caller(), "a list of tensors of several dtypes was read")
                return
        if isinstance(data, Tensor) or tensor.dtype in NARROW:
            info = explain("asarray", data, dtype=tensor.dtype, copy=True)
            info.outputs = (tensor,)
            Step(info, self._ledger).finish()
        else:
            self._ledger.memories.of(tensor).made(caller())

    def _stacked(self, members: Any) -> Tensor:
        return self._follow("stack", [self._stacked(x) if holds_tensors(x) else x for x in members])


def _digest(values: np.ndarray) -> bytes:
    return hashlib.blake2b(values.astype(np.float64).tobytes()).digest()
