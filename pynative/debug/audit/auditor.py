"""The observer that follows a run: it keeps the shadows, finds the faults and judges them."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ops.casting import Array
from ops.dtype import HALVES, Number, bfloat16, float16
from pynative.debug.audit import measures
from pynative.debug.audit.aliases import share_memory, spread_faults
from pynative.debug.audit.findings import (
    LIMITS,
    Finding,
    Kind,
    Range,
    Spot,
    faults_in_result,
    spot,
    spots_in_cast,
)
from pynative.debug.audit.measures import check_on_cpu, values_of
from pynative.debug.audit.shadows import Fault, Shadow, Shadows, rerun, results_of, widen
from pynative.debug.audit.verdict import harmful_in
from pynative.mode import Layer, Mode, Policy, current_mode
from pynative.plan import current_run_info
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.scopes import autocast, observing
from pynative.scopes.base import Scope
from pynative.tensor import Tensor, wrap

# Each fault that is followed costs a run of the op. The oldest may be the culprit, and the newest
# may soon be absorbed.
_OLDEST, _NEWEST = 2, 4
_WIDE = autocast(None)


class _Reruns(NamedTuple):
    """A call's results in each of the other runs."""

    wide: list[Tensor] | None
    faults: dict[Fault, list[Tensor] | None]
    local: list[Tensor] | None = None
    """From the actual inputs. Only a call that writes them needs it ahead of time."""


class Auditor(Scope[None]):
    """The scope that audits the calls inside it."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.ranges: list[Range] = []
        self._lows: dict[Number, None] = {}
        self.policy: Policy | None = None
        """That of the first autocast which any call ran under."""
        self._shadows = Shadows(self._judge_if_unused)
        self._ahead: dict[int, _Reruns] = {}
        self._written: set[Shadow] = set()
        self._in_dead_ends: set[Fault] = set()
        self._weights: dict[tuple[object, ...], list[Spot]] = {}
        self._numbers = itertools.count()
        self._outer_call = current_run_info()

    @property
    def dtype(self) -> Number:
        """The 16-bit dtype of the run. Of both, the one with the narrower range."""
        return bfloat16 if list(self._lows) == [bfloat16] else float16

    @property
    def _tolerance(self) -> float:
        return LIMITS[bfloat16 if bfloat16 in self._lows else float16].tolerance

    def _open(self) -> Layer:
        observe = observing(self._watch, "predict", "execute")

        def apply(mode: Mode) -> None:
            observe(mode)
            mode.on_read = self._read

        return Layer(self, apply)

    def conclude(self, results: Iterable[Tensor]) -> None:
        """Judge the faults by the results. With none, each tensor that no op used is one."""
        results = list(results)
        for judged in (*map(self._shadows.get, results), *self._written):
            self._condemn(judged)
        for shadow in self._shadows.clear():
            self._judge_if_unused(shadow)
        for fault in () if results else self._in_dead_ends:
            for finding in fault.findings:
                finding.harmful = True
        self._written.clear()
        self._weights.clear()

    def _watch(self, info: FrontendOpRunInfo) -> None:
        if current_run_info() is not self._outer_call:
            return  # An op inside a user's kernel. That kernel is audited as a whole.
        check_on_cpu("audit", info)
        self.policy = self.policy or current_mode().policy
        if info.stage == "execute" or info.op_def.writes:
            with _WIDE, np.errstate(all="ignore"):
                if info.stage == "predict":
                    self._ahead[info.serial] = self._rerun_a_write(info)
                else:
                    self._examine(info)

    def _examine(self, info: FrontendOpRunInfo) -> None:
        op, results = info.op_def, results_of(info, info.outputs, lambda each: each.value)
        inputs = [self._shadows.get(each.value) for each in info.operands]
        for shadow in filter(None, inputs):
            shadow.is_used = True
        dtypes = [each.spec.dtype for each in info.operands] + [each.dtype for each in results]
        low = next((each for each in dtypes if each in HALVES), None)
        viewed = info.operands[0].value if op.view else None
        owner = self._shadow_of(viewed, is_outside=True) if isinstance(viewed, Tensor) else None
        shadows = [self._shadow_of(tensor, is_outside=False) for tensor in results]
        for shadow in shadows:
            if owner is not None:
                owner.adopt(shadow)
        is_exact = low is None or _only_moves_data(info)
        if is_exact and not any(each and each.wide is not None for each in inputs):
            return

        if low is not None:
            self._lows[low] = None
        reruns = self._ahead.pop(info.serial) if op.writes else self._rerun(info)
        in_casts = self._examine_casts(info)
        for i, shadow in enumerate(shadows):
            shadow.is_used = False
            self._update(info, i, shadow, reruns, low, in_casts)
            if op.writes:
                spread_faults(shadow)

    def _shadow_of(self, tensor: Tensor, is_outside: bool) -> Shadow:
        return self._shadows.get(tensor) or self._shadows.add(
            tensor, Shadow(wrap(tensor._data, tensor._spec), is_outside=is_outside)
        )

    def _wide(self, info: FrontendOpRunInfo, fault: Fault | None, operand: Operand) -> Tensor:
        """An input as the wide run has it, or as the run with one fault has it."""
        shadow = self._shadows.get(operand.value)
        if shadow is None or shadow.wide is None:  # A view in another run must not be of ours.
            return widen(operand.value, copy=info.op_def.view and operand is info.operands[0])
        faulty = shadow.faults.get(fault) if fault else None
        return shadow.wide if faulty is None else faulty

    def _live_faults(self, info: FrontendOpRunInfo) -> tuple[list[Fault], list[Fault]]:
        """The faults in a call's inputs: those to follow, and the rest."""
        shadows = filter(None, [self._shadows.get(each.value) for each in info.operands])
        known: dict[Fault, bool] = {}
        for fault, tensor in (item for each in shadows for item in each.faults.items()):
            known[fault] = known.get(fault, True) and tensor is not None
        followed = sorted(filter(known.__getitem__, known), key=lambda fault: fault.number)
        del followed[_OLDEST:-_NEWEST]
        return followed, [fault for fault in known if fault not in followed]

    def _rerun(self, info: FrontendOpRunInfo) -> _Reruns:
        followed, others = self._live_faults(info)
        faults: dict[Fault, list[Tensor] | None] = dict.fromkeys(others)
        for fault in followed:
            faults[fault] = rerun(info, functools.partial(self._wide, info, fault))
        return _Reruns(rerun(info, functools.partial(self._wide, info, None)), faults)

    def _rerun_a_write(self, info: FrontendOpRunInfo) -> _Reruns:
        """Before the real write, give each run a target of its own, and write that."""
        local = rerun(info, lambda each: widen(each.value, copy=each.input_rule.write))
        for operand in info.operands:
            if operand.input_rule.write:
                shadow = self._shadow_of(operand.value, is_outside=True)
                if (root := shadow.root or shadow).is_outside:
                    self._written.add(root)
                share_memory(shadow, self._live_faults(info)[0])
        return self._rerun(info)._replace(local=local)

    def _examine_casts(self, info: FrontendOpRunInfo) -> list[Finding]:
        """The findings in what was cast down. A weight is looked at once."""
        found = []
        casts = info.casts_by_operand()
        for operand in info.operands:
            dtypes = [each.target for each in casts.get(operand.name, ())]
            if operand.given.weak and not info.op_def.widen:
                dtypes = [operand.spec.dtype]
            for dtype in (each for each in HALVES if each in dtypes):
                found += [
                    each.at(info, operand.name, dtype) for each in self._spots(operand, dtype)
                ]
        self.findings += found
        return found

    def _spots(self, operand: Operand, dtype: Number) -> list[Spot]:
        tensor = operand.value
        if not isinstance(tensor, Tensor):
            return spots_in_cast(np.array(float(tensor)), dtype)
        if tensor._master is None or self._written:
            return spots_in_cast(values_of(tensor), dtype)
        data = tensor._data
        key = (tensor._master, data.ctypes.data, data.shape, data.strides, dtype)
        if key not in self._weights:
            self._weights[key] = spots_in_cast(values_of(tensor), dtype)
        return self._weights[key]

    def _update(
        self,
        info: FrontendOpRunInfo,
        i: int,
        shadow: Shadow,
        reruns: _Reruns,
        low: Number | None,
        in_casts: list[Finding],
    ) -> None:
        """Set the shadows of the call's i-th result, and start the faults that begin in it."""

        def pick(results: list[Tensor] | None) -> Tensor | None:
            fits = (
                results is not None and i < len(results) and results[i].shape == shadow.actual.shape
            )
            return results[i] if results and fits else None

        found = pick(reruns.wide)
        shadow.wide = widen(shadow.actual, copy=True) if found is None else found
        actual, wide = values_of(shadow.actual), values_of(shadow.wide)
        shadow.faults = {}
        for fault, results in reruns.faults.items():
            faulty = None if found is None else pick(results)
            if faulty is None or not measures.is_absorbed(values_of(faulty), wide):
                shadow.faults[fault] = faulty
        is_float = wide.dtype.kind in "fc"
        if is_float and not info.op_def.view and (sizes := measures.magnitudes(wide)):
            self.ranges.append(
                Range(info.op_name, info.scope, info.location, info.serial, *sizes, bool(low))
            )

        def start(
            cause: Kind | list[Finding], mask: Array, true: Array, is_drift: bool = False
        ) -> None:
            if isinstance(cause, Kind):
                badness = actual - true if cause is Kind.INACCURATE and is_float else None
                cause = [spot(cause, mask, true, badness).at(info, None, low or self.dtype)]
                self.findings += cause
            faulty = np.asarray(actual if is_drift else np.where(mask, actual, wide)).astype(
                wide.dtype
            )
            shadow.faults[Fault(next(self._numbers), cause, is_drift)] = wrap(faulty)

        tolerance = self._tolerance
        error = measures.relative_error(actual, wide)
        if low and (
            error > tolerance
            or _has_lost(actual, wide)
            or any(each.kind is Kind.OVERFLOW for each in in_casts)
        ):
            local = pick(
                reruns.local if info.op_def.writes else rerun(info, lambda each: widen(each.value))
            )
            if local is not None:
                true = values_of(local)
                for cause, mask in faults_in_result(actual, true, low, in_casts):
                    start(cause, mask, true)
        if error > tolerance and not any(
            each is None or measures.relative_error(values_of(each), wide) > tolerance / 2
            for each in shadow.faults.values()
        ):
            far = measures.far_from(actual, wide, tolerance)
            start(Kind.INACCURATE, far if far.any() else ~measures.same(actual, wide), wide, True)

    def _read(self, tensor: Tensor) -> None:
        """Values that leave for Python or NumPy may change anything, so they count as a result."""
        self._condemn(self._shadows.get(tensor))

    def _condemn(self, shadow: Shadow | None) -> None:
        for fault in harmful_in(shadow, self._tolerance):
            for finding in fault.findings:
                finding.harmful = True

    def _judge_if_unused(self, shadow: Shadow) -> None:
        if not shadow.is_used:
            self._in_dead_ends.update(harmful_in(shadow, self._tolerance))


def _only_moves_data(info: FrontendOpRunInfo) -> bool:
    """Whether it is a built-in view or gather, which rounds nothing."""
    op = info.op_def
    return (
        op.trusted
        and op.autocast == "never"
        and not (op.writes or info.casts or "dtype" in info.attrs)
    )


def _has_lost(actual: Array, wide: Array) -> bool:
    """Whether there is a zero where the wide run has none."""
    return bool(((actual == 0) & (wide != 0)).any())
