"""The tuner's trials. Each runs the function under one policy, and compares it with float32."""

import math
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from ops.casting import Array, without_fp_warnings
from ops.dtype import FLOATS, HALVES, Number, float32
from ops.errors import DispatchValueError, reraise_if_from_signal
from pynative.call_site import caller
from pynative.context import current_settings
from pynative.debug.torch_objects import as_pynative
from pynative.host_arrays import is_array
from pynative.precision.adapters import written_tensors
from pynative.precision.auditor import (
    Auditor,
    OtherThreads,
    has_16_bit_weights,
)
from pynative.precision.criteria import Criteria
from pynative.precision.escapes import leaves
from pynative.precision.measures import is_exact, magnitudes, values_of
from pynative.precision.progress import progress
from pynative.precision.rollback import Rollback
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import autocast
from pynative.scopes.base import intercepting
from pynative.tensor import Tensor, wrap

ScopedOp = tuple[str, str]
"""A scope and an op's name."""


class Candidate(NamedTuple):
    """A group of scopes, or an op, that the tuner may keep in float32."""

    what: Literal["scope", "op"]
    names: tuple[str, ...]
    """``keep_float32`` patterns, or an op's name."""


class Trials:
    """The runs of one function. The first run is in float32, and is the reference for the rest."""

    def __init__(self, run: Callable[[], Any], dtype: Number, level: Any, rtol: float) -> None:
        self.run, self.dtype, self.level, self.rtol = run, dtype, level, rtol
        self.errors: dict[frozenset[Candidate], float] = {}
        self.peaks: dict[ScopedOp, float] = {}
        """Each op's largest input or output magnitude in float32, in the order of the run."""
        self.work: Counter[ScopedOp] = Counter()
        """Each op's work in the reference run, summed over its calls."""
        self.low_ops: dict[ScopedOp, None] = {}
        """The ops that have run in 16 bits."""
        self.tolerated: set[ScopedOp] = set()
        """The ops whose overflow no policy can prevent."""
        self._overflows: dict[frozenset[Candidate], set[ScopedOp]] = {}
        self._weights_peaks: dict[object, float] = {}
        self._may_overflow = False
        self.other_threads = OtherThreads()
        """Lists the ops that ran in other threads, where the autocast policy does not apply."""
        with intercepting(self.other_threads, is_process_wide=True):
            self.reference = self.in_float32(self._note_reference)

    def in_float32(
        self, on_call: Callable[[FrontendOpRunInfo], None] = lambda info: None
    ) -> list[Array]:
        """Return the results with every op in float32."""
        return self._outcome(autocast(float32, level="all"), on_call)

    def policy_for(self, kept: list[Candidate]) -> autocast:
        """Return the autocast that keeps these candidates in float32."""
        return autocast(
            self.dtype,
            level=self.level,
            rules={each.names[0]: "float32" for each in kept if each.what == "op"},
            keep_float32=[name for each in kept if each.what == "scope" for name in each.names],
        )

    def error_of(self, outcome: list[Array]) -> float:
        """Return the relative error of a trial's worst result."""
        if len(outcome) != len(self.reference):
            return math.inf
        return without_fp_warnings(
            lambda: max(map(Criteria().relative_error, outcome, self.reference))
        )

    def passes(self, kept: list[Candidate]) -> bool:
        """Whether the results are within ``rtol``, and every avoidable overflow is absorbed."""
        overflows = self.overflows_left(kept)
        return overflows is not None and overflows <= self.tolerated

    def overflows_left(self, kept: list[Candidate]) -> set[ScopedOp] | None:
        """Return the ops with an unabsorbed overflow, or None if the error exceeds ``rtol``."""
        key = frozenset(kept)
        if key not in self.errors:
            self._may_overflow = False
            try:
                error = self.error_of(self._outcome(self.policy_for(kept), self._note_low))
                if error <= self.rtol:
                    self._overflows[key] = self._audit(kept) if self._may_overflow else set()
            except Exception as failure:  # A NaN may make the function raise anything.
                reraise_if_from_signal(failure)
                error = math.inf
            self.errors[key] = error
            progress(
                "tune_autocast", f"trial {len(self.errors)} keeps {len(kept)}: error {error:.2g}"
            )
        return self._overflows.get(key)

    def _audit(self, kept: list[Candidate]) -> set[ScopedOp]:
        auditor = Auditor(caller(), Criteria())
        with self.policy_for(kept), Rollback("tune_autocast"):
            with auditor:
                result = self._call()
            auditor.conclude(result)
        return {(each.scope, each.op_name) for each in auditor.state.unabsorbed_overflows()}

    def _call(self) -> Any:
        if rollback := sys.modules.get("pynative.torch.rollback"):
            rollback.announce_call(None)  # A scheduler may step before any wrapped call.
        return self.run()

    def _outcome(
        self, scope: autocast, on_call: Callable[[FrontendOpRunInfo], None]
    ) -> list[Array]:
        arrays: list[Array] = []
        counts: list[Array] = []
        with scope, Rollback("tune_autocast", on_call):
            for leaf in map(as_pynative, leaves(self._call())):
                if is_array(leaf) or isinstance(leaf, int | float | complex):
                    array = values_of(Tensor(leaf)) if is_array(leaf) else np.array(leaf)
                    (counts if array.ndim == 0 and is_exact(array) else arrays).append(array)
        return [*arrays, np.array(counts)] if counts else arrays  # A list of tokens is one result.

    def _note_reference(self, info: FrontendOpRunInfo) -> None:
        policy = current_settings().autocast
        if policy is not None and (policy.dtype in HALVES or policy.recipes):
            raise DispatchValueError(
                f"tune_autocast: fn opens its own autocast, around {info.op_name} at "
                f"{info.location}, and that overrides every policy.\n"
                "Tune the code inside that autocast, and replace it with the tuned policy."
            )
        if info.op_def.tags.external:
            _check_torch_is_float32(info)
        scoped_op = _scoped_op_of(info)
        self.work[scoped_op] += work_of(info)
        self.peaks.setdefault(scoped_op, 0.0)
        if info.op_def.autocast == "never":
            return
        for each in (*[operand.value for operand in info.operands], *info.outputs):
            if isinstance(each, Tensor) and each._storage is None:
                self.peaks[scoped_op] = max(self.peaks[scoped_op], _peak(each))

    def _note_low(self, info: FrontendOpRunInfo) -> None:
        """Check quickly for overflows. A mask may look like one, so an audit confirms them."""
        is_low = any(each.spec.dtype in HALVES for each in info.operands)
        if is_low and info.op_def.autocast != "never":
            self.low_ops[_scoped_op_of(info)] = None
        if self._may_overflow:
            return
        made = [each for each in (*info.outputs, *written_tensors(info)) if each.dtype in HALVES]
        cast_down = [
            each.value
            for each in info.operands
            if each.spec.dtype in HALVES and each.given.dtype is not each.spec.dtype
        ]
        limit = FLOATS[self.dtype].overflows
        has_inf = any(np.isinf(values_of(each)).any() for each in made)
        self._may_overflow = has_inf or any(self._peak_of_input(x) >= limit for x in cast_down)

    def _peak_of_input(self, value: Any) -> float:
        if not isinstance(value, Tensor):
            return abs(value)  # type: ignore[no-any-return]
        if value._storage is None:
            return _peak(value)
        if value._storage not in self._weights_peaks:  # A weight is checked only once.
            data = value._storage.owner
            whole = data.view(value._data.dtype, np.ndarray)  # Torch's storages are bytes.
            self._weights_peaks[value._storage] = _peak(wrap(whole))
        return self._weights_peaks[value._storage]


def _scoped_op_of(info: FrontendOpRunInfo) -> ScopedOp:
    """Return a call's scope, and the op name that an autocast rule for the call would use."""
    forward = info.op_grad_info
    return info.scope, forward.op_name if forward else info.op_def.tags.part_of or info.op_name


def work_of(info: FrontendOpRunInfo) -> int:
    """Return a call's multiply-adds, or the size of its largest tensor if that is more."""
    op = info.op_def
    inputs: list[Any] = [each.spec.shape for each in info.operands]
    outputs = [each.shape for each in info.outputs]
    counts = list(map(math.prod, inputs + outputs))
    if op.tags.multiply_adds is not None:
        counts.append(op.tags.multiply_adds(inputs, outputs[0] if outputs else (), info.attrs))
    return 0 if op.view else max(counts, default=0)


def _check_torch_is_float32(info: FrontendOpRunInfo) -> None:
    if has_16_bit_weights(info):
        raise DispatchValueError(
            f"tune_autocast: the weights in {info.scope or 'the model'} have 16 bits, and a "
            "policy is for float32 weights under torch.autocast.\nCall model.float() first."
        )
    if info.op_def.autocast == "low" and any(each.spec.dtype in HALVES for each in info.operands):
        raise DispatchValueError(
            f"tune_autocast: fn opens its own torch.autocast, around {info.op_name} at "
            f"{info.location}, so there is no float32 run to compare with.\n"
            "Tune the code inside it."
        )


def _peak(tensor: Tensor) -> float:
    sizes = magnitudes(values_of(tensor))
    return sizes[1] if sizes else 0.0
