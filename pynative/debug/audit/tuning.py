"""``tune_autocast``: the least to keep in float32 for a result to stay near float32's."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ops.attributes import check_for
from ops.casting import Array, widened
from ops.dtype import HALVES, Number, as_dtype, float32
from ops.errors import DispatchValueError, errors_of
from pynative.backend.reading import is_array
from pynative.debug.audit.measures import check_on_cpu, magnitudes, relative_error, values_of
from pynative.debug.audit.running import call_through, leaves
from pynative.mode import Layer, covering, literal_pattern
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import autocast, observing
from pynative.scopes.base import Scope
from pynative.tensor import Tensor


class _Keep(NamedTuple):
    """One thing that can be kept in float32."""

    what: Literal["scope", "op"]
    name: str


class _Watch(Scope[None]):
    """Undoes a trial's writes, and tells ``seen`` of each finished call."""

    def __init__(self, seen: Callable[[FrontendOpRunInfo], None]) -> None:
        self._seen = seen
        self.saved: dict[int, tuple[Tensor, Array]] = {}

    def _open(self) -> Layer:
        return Layer(self, observing(self._watch, "predict", "execute"), self._undo)

    def _watch(self, info: FrontendOpRunInfo) -> None:
        check_on_cpu("tune_autocast", info)
        if info.stage == "execute":
            self._seen(info)
        for each in info.operands if info.stage == "predict" else ():
            if (
                each.input_rule.write
                and id(each.value) not in self.saved
                and each.value._data.flags.writeable
            ):
                self.saved[id(each.value)] = each.value, each.value._data.copy()

    def _undo(self) -> None:
        for tensor, data in reversed(self.saved.values()):  # Views overlap, so the oldest last.
            tensor._data[...] = data
            if tensor._master is not None:
                tensor._master.drop_casts()


class _Search:
    """Trials of one function, each under another choice of what to keep."""

    def __init__(self, run: Callable[[], Any], dtype: Number, level: Any, rtol: float) -> None:
        self.run, self.dtype, self.level, self.rtol = run, dtype, level, rtol
        self.errors: dict[frozenset[_Keep], float] = {}
        self.peaks: dict[tuple[str, str], float] = {}
        """By scope and op, the greatest size that the float32 run has going in or out."""
        self.low: dict[tuple[str, str], None] = {}
        """Those that have run in 16 bits."""
        self.reference = self._outcome(autocast(float32, level="all"), self._note_peak)

    def scope_for(self, kept: Sequence[_Keep]) -> autocast:
        order = {name: i for i, (name, _) in reversed(list(enumerate(self.peaks)))}
        scopes = sorted(
            (each.name for each in kept if each.what == "scope"),
            key=lambda name: order.get(name, 0),
        )
        return autocast(
            self.dtype,
            level=self.level,
            rules={each.name: "float32" for each in kept if each.what == "op"},
            keep_float32=list(map(literal_pattern, scopes)),
        )

    def passes(self, kept: Sequence[_Keep]) -> bool:
        key = frozenset(kept)
        if key not in self.errors:
            try:
                outcome = self._outcome(self.scope_for(kept), self._note_low)
            except (ArithmeticError, AssertionError, ValueError):  # Its own check met a NaN.
                outcome = []
            with np.errstate(all="ignore"):
                errors = map(relative_error, outcome, self.reference)
                self.errors[key] = max(errors) if len(outcome) == len(self.reference) else math.inf
            _progress(f"trial {len(self.errors)} keeps {len(kept)}: error {self.errors[key]:.2g}")
        return self.errors[key] <= self.rtol

    def candidates(self) -> list[_Keep]:
        """What ran low, likeliest first: scopes by their greatest size, then ops."""
        ranked = sorted(self.low, key=lambda place: -self.peaks.get(place, 0))
        scopes = [_Keep("scope", scope) for scope, _ in ranked if scope]
        return list(dict.fromkeys(scopes + [_Keep("op", op) for _, op in ranked]))

    def least_of(self, candidates: list[_Keep], kept: Sequence[_Keep] = ()) -> list[_Keep] | None:
        """Few of ``candidates``, and early ones, that pass beside ``kept``, which alone fails."""
        count = 1
        while not self.passes([*kept, *candidates[:count]]):
            if count >= len(candidates):
                return None
            count *= 2
        return self._needed(list(kept), candidates[:count])

    def _needed(self, kept: list[_Keep], candidates: list[_Keep]) -> list[_Keep]:
        """Junker's QuickXplain: halve the candidates, and drop each half that can be spared."""
        if self.passes(kept):
            return []
        if len(candidates) <= 1:
            return candidates
        early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        late = self._needed(kept + early, late)
        return self._needed(kept + late, early) + late

    def _outcome(self, scope: autocast, seen: Callable[[FrontendOpRunInfo], None]) -> list[Array]:
        with scope, _Watch(seen):
            found = [
                each
                for each in leaves(self.run())
                if is_array(each) or isinstance(each, int | float | complex)
            ]
            arrays = [
                values_of(Tensor(each)) if is_array(each) else np.array(each) for each in found
            ]
        numbers = [each for each in arrays if _is_count(each)]  # A list of tokens is one result.
        return [each for each in arrays if not _is_count(each)] + (
            [np.array(numbers)] if numbers else []
        )

    def _note_peak(self, info: FrontendOpRunInfo) -> None:
        place = (info.scope, info.op_name)
        peak = self.peaks.setdefault(place, 0.0)
        for each in (
            ()
            if info.op_def.autocast == "never"
            else (*[x.value for x in info.operands], *info.outputs)
        ):
            if (
                isinstance(each, Tensor)
                and each._master is None
                and (sizes := magnitudes(values_of(each)))
            ):
                peak = self.peaks[place] = max(peak, sizes[1])

    def _note_low(self, info: FrontendOpRunInfo) -> None:
        if info.op_def.autocast != "never" and any(
            each.spec.dtype in HALVES for each in info.operands
        ):
            self.low[info.scope, info.op_name] = None


def _is_count(x: Array) -> bool:
    return x.ndim == 0 and x.dtype.kind in "biu"


def _fresh(value: Any) -> Any:
    """The same tensors in new lists and dicts, so that a trial cannot grow the caller's cache."""
    if type(value) is dict:
        return {key: _fresh(each) for key, each in value.items()}
    return type(value)(map(_fresh, value)) if type(value) in (list, tuple) else value


def _progress(line: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[K{line and 'tune_autocast: '}{line}", end="", file=sys.stderr, flush=True)


def tune(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dtype: Any,
    rtol: float,
    level: str,
) -> autocast:
    """What ``pn.tune_autocast`` does."""
    with errors_of("tune_autocast"):
        low, rtol = as_dtype(dtype), check_for(float)("rtol", rtol)
        check_for(Literal["auto", "all"])("level", level)
        if widened(low) is low:
            raise DispatchValueError(f"dtype must be float16 or bfloat16, not {low}.")
        if not rtol >= 0:
            raise DispatchValueError(f"rtol must be 0 or more, not {rtol}.")
    try:
        with autocast(low):  # Around all the trials, so that each weight is cast once.
            search = _Search(
                lambda: call_through("tune_autocast", fn, _fresh(args), _fresh(kwargs)),
                low,
                level,
                rtol,
            )
            kept = _find(search)
    finally:
        _progress("")
    cure = search.scope_for(kept)
    if kept and all(
        op in cure.rules or covering(cure.keep_float32, scope) for scope, op in search.low
    ):
        print(
            f"tune_autocast: nothing can stay in {low} within an rtol of {rtol:g}.", file=sys.stderr
        )
    return cure


def _find(search: _Search) -> list[_Keep]:
    if not search.reference:
        raise DispatchValueError("tune_autocast: fn must return tensors or numbers, to compare.")
    if any(np.isnan(each).any() or (each == np.inf).any() for each in search.reference):
        raise DispatchValueError(
            "tune_autocast: nothing will do, since the result holds NaN or inf in float32 "
            "too. pn.audit finds a cast or a 16-bit tensor that causes it."
        )
    if search.passes([]):
        return []
    kept = search.least_of(search.candidates())
    if kept is None:
        raise DispatchValueError(
            f"tune_autocast: nothing will do. With every op kept in float32, the least error is "
            f"{min(search.errors.values()):.2g}, and rtol is {search.rtol:g}. "
            "Does fn give the same result on each call?"
        )
    for outer in [each for each in kept if each.what == "scope"]:  # Inner scopes cover less.
        inner = [
            each
            for each in search.candidates()
            if each.what == "scope" and each.name.startswith(f"{outer.name}.")
        ]
        rest = [each for each in kept if each != outer]
        if inner and search.passes(rest + inner):
            kept = rest + (search.least_of(inner, rest) or [])
    return kept
