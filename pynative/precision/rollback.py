"""Undoes what a function has changed, so that a tool can call the function again."""

from collections.abc import Callable
from typing import Any

from ops.casting import Array, without_fp_warnings
from ops.device import CPU
from ops.op_def import AnyOp
from pynative.backend.writeback import updates_after_write
from pynative.context import Call, Frame, Proceed
from pynative.events import Event, StateWillChange
from pynative.precision.auditor import (
    Tracking,
    check_on_cpu,
)
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.scopes.base import Scope
from pynative.storage import is_shared, storage_of
from pynative.tensor import EXPORTS, READ, Tensor


class Rollback(Scope[None], Tracking):
    """Rolls back a run's writes, and passes each finished call to ``on_call``."""

    stages = frozenset(["predict", "execute"])

    def __init__(
        self, tool: str, on_call: Callable[[FrontendOpRunInfo], None] = lambda info: None
    ) -> None:
        self._tool, self._on_call = tool, on_call
        self._saved: dict[int, tuple[Tensor, Array]] = {}
        self._restore_state: dict[object, Callable[[], object]] = {}

    def _open(self, frame: Frame) -> None:
        frame.interceptor = self
        frame.cleanups.append(self._undo)

    def after_stage(self, info: FrontendOpRunInfo) -> None:
        check_on_cpu(self._tool, info)
        if info.stage == "execute":
            without_fp_warnings(self._on_call, info)

    def intercepts(self, op: AnyOp) -> bool:
        return op is READ or not op.tags.internal

    def call(self, call: Call, proceed: Proceed) -> Any:
        if call.op is not READ:
            written = [each.value for each in call.info.operands if _may_be_written(each)]
        else:  # NumPy may write into the array that it gets, unless that is a Parameter's.
            tensor, kind, _ = call.values
            may_write = kind in EXPORTS and tensor.device is CPU and tensor._storage is None
            written = [tensor] if may_write else []
        for tensor in written:
            if id(tensor) not in self._saved and tensor._data.flags.writeable:
                self._saved[id(tensor)] = tensor, tensor._data.copy()
        return proceed(call)

    def event(self, event: Event) -> None:
        if isinstance(event, StateWillChange) and event.key not in self._restore_state:
            self._restore_state[event.key] = event.save()

    def _undo(self) -> None:
        for restore in reversed(self._restore_state.values()):  # The earliest state wins.
            restore()
        for tensor, data in reversed(self._saved.values()):  # Views overlap, so undo in reverse.
            if not storage_of(tensor._data).has_moved:
                tensor._data[...] = data
            for update in updates_after_write([tensor]):
                update.run()
            if tensor._storage is not None:
                tensor._storage.note_write()


def _may_be_written(operand: Operand) -> bool:
    """Whether the op writes an input, or NumPy could write it afterwards."""
    value = operand.value
    return operand.input_rule.write or (isinstance(value, Tensor) and is_shared(value._data))
