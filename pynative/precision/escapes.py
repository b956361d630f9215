"""Tracks values that escape the ops: reads, copies, pickles, lists of tensors, NumPy, results."""

import datetime
import enum
import hashlib
import math
import numbers
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ops.binding import bind
from ops.device import CPU
from ops.dtype import NARROW, Kind, Number
from ops.errors import DispatchError
from ops.spec import TensorSpec
from ops.tags import Role
from pynative import pickling
from pynative.call_site import caller, users_frame
from pynative.dispatch import explain, run_op
from pynative.foreign import is_torch_instance
from pynative.host_arrays import is_array
from pynative.plan import index_parts
from pynative.precision.findings import Gap
from pynative.precision.python_uses import uses_from
from pynative.precision.shadow_call import ShadowCall
from pynative.precision.state import AuditState
from pynative.run_info import FrontendOpRunInfo, Location, Operand
from pynative.tensor import EXPORTS, ReadKind, Tensor
from pynative.tree import reachable_items, reachable_leaves, tree_contains, tree_leaves

_NUMPY_ARITHMETIC = {"sum", "cumsum", "prod", "mean", "var", "std", "dot", "matmul", "norm", "exp"}
_FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")
_WITHOUT_TENSORS = (
    *(numbers.Number, str, bytes, type(None), type(...), range, slice, type, types.ModuleType),
    *(enum.Enum, os.PathLike, np.generic, np.dtype, Number, TensorSpec),
    *(datetime.date, datetime.time, datetime.timedelta),
)


def leaves(result: Any) -> Iterator[Any]:
    """Yield the arrays and other values in a function's result, however they are wrapped."""
    return reachable_leaves(result, _is_known_leaf)


def outputs_of(result: Any) -> dict[str, Any]:
    """Return ``leaves`` by their paths, such as ``logits`` or ``[0]``, or else ``result``."""
    items = reachable_items(result, _is_known_leaf)
    return {path.removeprefix(".") or "result": leaf for path, leaf in items}


def is_opaque(leaf: Any) -> bool:
    """Whether a leaf may hold tensors that ``leaves`` could not reach, as a closure may."""
    return bool(leaf.dtype.hasobject) if isinstance(leaf, np.ndarray) else not _is_known_leaf(leaf)


def _is_known_leaf(value: Any) -> bool:
    is_torch_value = any(
        is_torch_instance(value, each) for each in ("dtype", "device", "Generator")
    )
    return isinstance(value, _WITHOUT_TENSORS) or is_array(value) or is_torch_value


class EscapeTracker:
    """The audit's handling of values that enter or leave tensors. Call its methods untraced."""

    def __init__(self, state: AuditState) -> None:
        self._state = state
        self._exported: set[bytes] = set()
        """A digest of each array of 16-bit values that has been exported to NumPy."""
        self._exports: dict[tuple[int, ReadKind], Gap] = {}
        """The gap for each such export, in case the program goes on, by the tensor's ``id``."""
        self._pickled: dict[bytes, Tensor] = {}
        self._restored: set[bytes] = set()

    def read(self, tensor: Tensor, kind: ReadKind, reader: str, buffer: Any) -> None:
        """Check values that Python or NumPy reads as a result, since anything may use them."""
        state, location = self._state, caller()
        if tensor.device is not CPU:
            return
        if kind is ReadKind.PICKLE:
            self._pickled_as(tensor, pickling.to_bytes(buffer))
            return
        if kind is ReadKind.INTEGER and tensor.dtype.category is Kind.FLOAT:
            state.check_read(self._track("trunc", tensor), location)  # A small error can become 1.
        if kind is ReadKind.NUMPY_FUNCTION and tensor.dtype in NARROW:
            state.add_gap(location, f"{reader} computed on a {tensor.dtype} tensor")
        state.sync_external_writes(tensor, location)
        storage = state.storages.of(tensor)
        if not (kind in EXPORTS and storage.is_uninitialized):  # Other code is about to fill it.
            state.check_read(tensor, location, is_address=kind is ReadKind.ADDRESS)
        if kind in EXPORTS:
            storage.is_uninitialized = False
            storage.mark_exported(is_writable=tensor._storage is None)
            # Libraries take addresses to find tied weights, and to write files.
            if tensor.dtype in NARROW and kind is not ReadKind.ADDRESS:
                self._exported.add(_digest(tensor._values()))
            if tensor.dtype in NARROW and kind in (ReadKind.EXPORT, ReadKind.CONVERSION):
                reason = f"{tensor.dtype} values were given to NumPy, which may compute on them"
                gap = Gap(location, f"{reason}, and the program went on")
                self._exports[id(tensor), kind] = gap
            if tensor.dtype in NARROW and kind is ReadKind.EXPORT and _is_computed_on():
                state.add_gap(location, f"NumPy computes on these {tensor.dtype} values")

    def _pickled_as(self, tensor: Tensor, data: bytes) -> None:
        """Track pickling, which is either the first half of a copy, or a read."""
        storage = self._state.storages.find(tensor)
        if storage is not None and storage.reference is not None:
            self._check_unless_restored(data)
            self._pickled[data] = self._track("asarray", tensor, copy=True)

    def copied(self, data: Any, tensor: Tensor) -> None:
        """Track ``Tensor(data)``, or a restored pickle, as the equivalent call of ``asarray``."""
        if tensor.device is not CPU or tensor._data is getattr(data, "_data", None):
            return
        if not isinstance(data, bytes):
            self._check_numpy_results(data, caller())
            self._track_copy(data, tensor)
        elif (original := self._pickled.get(data)) is not None and original.spec == tensor.spec:
            self._restored.add(data)
            self._track_copy(original, tensor)

    def finish(self, outputs: Iterable[Any]) -> None:
        """Check the outputs that are not tensors. A pickle that was never restored is a read."""
        outputs = list(outputs)
        self._check_numpy_results(outputs, self._state.location, is_result=True)
        if not all(map(self._is_accounted_for, outputs)):
            self._report_exports()
        for data in list(self._pickled):
            self._check_unless_restored(data)

    def _is_accounted_for(self, output: Any) -> bool:
        """False for an output that NumPy may have computed. Floats have been checked already."""
        if isinstance(output, np.ndarray):
            return output.dtype.name in _FLOAT_NAMES or self._state.storages.holds(output)
        if isinstance(output, int | float | str | np.integer | np.bool_):
            return output in self._state.numbers
        return True

    def _check_unless_restored(self, data: bytes) -> None:
        original = self._pickled.pop(data, None)
        if original is not None:
            self._state.unused.pop(self._state.storages.find(original), None)
            if data not in self._restored:
                self._state.check_output(original, "a tensor that was pickled")
        self._restored.discard(data)

    def before_call(self, info: FrontendOpRunInfo) -> None:
        """Check a call's arguments that are not tensors."""
        self._check_numpy_results((info.args, info.kwargs), info.location)
        if info.op_def.tags.role is Role.IMPORT:  # As in torch.from_numpy.
            self._check_numpy_results(info.operands[0].value._data, info.location)
        if not info.op_def.tags.external:
            self._track_lists(info)
        if info.op_def.writes or not info.op_def.view:
            self._report_exports()

    def _report_exports(self) -> None:
        self._state.gaps.update(dict.fromkeys(self._exports.values()))
        self._exports.clear()

    def _track_lists(self, info: FrontendOpRunInfo) -> None:
        """Track each list of tensors that a call has read as one operand."""
        given = (*info.args, *info.kwargs.values())
        if not any(isinstance(each, list | tuple) for each in given):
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
                if isinstance(operand, Operand) and tree_contains(member, Tensor):
                    self._track_copy(member, operand.value)

    def _check_numpy_results(
        self, values: Any, location: Location, is_result: bool = False
    ) -> None:
        """Add a gap for floats that NumPy may have computed from exported 16-bit values."""
        if not self._exported:
            return
        for value in leaves(values):
            if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _FLOAT_NAMES:
                is_copy = is_result and _digest(np.asarray(value)) in self._exported
                is_new = not is_copy and not self._state.storages.holds(value)
            else:
                is_new = isinstance(value, float) and (math.isnan(value) or value == math.inf)
            if is_new and all(each.location != location for each in self._state.gaps):
                reason = "floats came back from NumPy, which had been given 16-bit values"
                self._state.add_gap(location, reason)

    def _track(self, op: str, *args: Any, **attributes: Any) -> Tensor:
        """Call an op, and track it as if the audited function had called it."""
        info = explain(op, *args, **attributes)
        call = ShadowCall(info, self._state)
        info.outputs = (run_op(op, *args, **attributes),)
        call.finish()
        return info.outputs[0]  # type: ignore[no-any-return]

    def _track_copy(self, data: Any, tensor: Tensor) -> None:
        if tree_contains(data, Tensor):
            for each in tree_leaves(data, Tensor):  # Only our own code has read these.
                self._exports.pop((id(each), ReadKind.CONVERSION), None)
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
        rows = [self._stacked(x) if tree_contains(x, Tensor) else x for x in members]
        return self._track("stack", rows)


def _is_computed_on() -> bool:
    """Whether the user's code does arithmetic on the array that it is exporting."""
    _, uses = next(uses_from(users_frame(sys._getframe())), (None, None))
    return uses is not None and bool(uses.operators - {"[]"} or uses.calls & _NUMPY_ARITHMETIC)


def _digest(values: np.ndarray) -> bytes:
    return hashlib.blake2b(values.astype(np.float64).tobytes()).digest()
