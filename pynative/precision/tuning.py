"""``tune_autocast``: a search for the least to keep in float32, for a result near float32's."""

import sys
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ops.attributes import check_for
from ops.dtype import FLOATS, HALVES, as_dtype
from ops.errors import DispatchValueError, errors_of, listed
from pynative.mode import covering, literal_pattern
from pynative.precision.findings import figure
from pynative.precision.patterns import exact_patterns, pattern_for, sibling_groups
from pynative.precision.running import call_through
from pynative.precision.trials import Keep, Place, Trials, progress
from pynative.scopes import autocast

_TRIALS_TO_NARROW = 24  # For one pattern. Past that it stays, which keeps more than it must.
_FEW = 4  # Up to this many scopes that overflow are each proved to be needed.
_LISTED = 5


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
        if low not in HALVES:
            raise DispatchValueError(f"dtype must be float16 or bfloat16, not {low}.")
        if not rtol >= 0:
            raise DispatchValueError(f"rtol must be 0 or more, not {rtol}.")

    def run() -> Any:
        return call_through("tune_autocast", fn, _fresh(args), _fresh(kwargs))

    try:
        with autocast(low):  # Around all the trials, so that each weight is cast once.
            trials = Trials(run, low, level, rtol)
            _check_reference(trials)
            kept = [] if trials.passes([]) else _Search(trials).find()
    finally:
        progress("")
    cure = trials.scope_for(kept)
    for note in _notes(trials, cure):
        print(f"tune_autocast: {note}", file=sys.stderr)
    return cure


def _fresh(value: Any) -> Any:
    """The same tensors in new lists and dicts, so that a trial cannot grow the caller's cache."""
    if type(value) is dict:
        return {key: _fresh(each) for key, each in value.items()}
    return type(value)(map(_fresh, value)) if type(value) in (list, tuple) else value


def _check_reference(trials: Trials) -> None:
    if not trials.reference:
        raise DispatchValueError("tune_autocast: fn must return tensors or numbers, to compare.")
    if any(np.isnan(each).any() or (each == np.inf).any() for each in trials.reference):
        raise DispatchValueError(
            "tune_autocast: nothing will do, since the result holds NaN or inf in float32 "
            "too. pn.audit finds a cast or a 16-bit tensor that causes it."
        )
    noise = trials.error_of(trials.in_float32())
    if noise > trials.rtol / 100:
        raise DispatchValueError(
            f"tune_autocast: nothing will do, since fn's result differs from call to call, by "
            f"{noise:.2g} in float32. Seed its random numbers inside it."
        )


class _Search:
    """First by groups of sibling scopes, and then inside the groups that are needed."""

    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.peaks: dict[str, float] = {}
        for (scope, _), peak in trials.peaks.items():
            self.peaks[scope] = max(peak, self.peaks.get(scope, 0))
        self.members: dict[Keep, list[str]] = {}

    def find(self) -> list[Keep]:
        """What to keep, in the order of the run."""
        kept = self._least_of_all()
        for outer in [each for each in kept if each.what == "scope"]:  # Inner scopes cover less.
            inner = [each for each in self._candidates() if self._is_inside(each, outer)]
            rest = [each for each in kept if each != outer]
            if inner and self.trials.passes(rest + inner):
                kept = rest + (self._least_of(inner, rest) or [])
        for group in list(kept):
            rest = [each for each in kept if each != group]
            kept = rest + self._narrowed(group, rest)
        order = list(self.peaks)
        return sorted(kept, key=lambda each: _first_covered(each, order))

    def _candidates(self) -> list[Keep]:
        """What ran low, likeliest first: groups of scopes by their greatest size, then ops."""
        ranked = sorted(self.trials.low, key=lambda place: -self.trials.peaks.get(place, 0))
        groups = sibling_groups(scope for scope, _ in ranked if scope)
        low = [scope for group in groups for scope in group]
        scopes = {Keep("scope", exact_patterns(group, low)): group for group in groups}
        self.members |= scopes
        return [*scopes, *dict.fromkeys(Keep("op", (op,)) for _, op in ranked)]

    def _is_inside(self, inner: Keep, outer: Keep) -> bool:
        if inner.what != "scope" or inner == outer:
            return False
        return all(covering(outer.names, scope) for scope in self.members[inner])

    def _least_of_all(self) -> list[Keep]:
        trials = self.trials
        while True:  # A trial that gets further than the last may reach new scopes.
            known, candidates = len(trials.low), self._candidates()
            kept = self._least_of([each for each in candidates if each.what == "scope"], [])
            if kept is None and len(trials.low) == known:
                kept = self._least_of(candidates, [])
            if kept is not None:
                return kept
            if len(trials.low) == known:
                break
        overflows = trials.overflows_left(candidates)
        if overflows is None:
            raise DispatchValueError(
                f"tune_autocast: nothing will do. With every op kept in float32, the least error "
                f"is {min(trials.errors.values()):.2g}, and rtol is {trials.rtol:g}. "
                "pn.audit finds a cast or a 16-bit tensor that causes it."
            )
        trials.tolerated = overflows
        return [] if trials.passes([]) else self._least_of(candidates, []) or candidates

    def _narrowed(self, group: Keep, rest: list[Keep]) -> list[Keep]:
        """The scopes of a group that are needed. If most are, the others soon will be too."""
        members = self.members.get(group, [])
        limit = FLOATS[self.trials.dtype].overflows
        each_alone = [Keep("scope", (literal_pattern(scope),)) for scope in members]
        too_great = [
            keep
            for keep, scope in zip(each_alone, members, strict=True)
            if self.peaks.get(scope, 0) >= limit
        ]
        if len(members) < 2 or 2 * len(too_great) > len(members):
            return [group]
        if len(too_great) > _FEW and self.trials.passes(rest + too_great):
            return too_great  # To prove each of them needed would take two runs apiece.
        try:
            needed = self._least_of(each_alone, rest, len(self.trials.errors) + _TRIALS_TO_NARROW)
        except _OutOfTrials:
            return [group]
        return [group] if needed is None or 2 * len(needed) > len(members) else needed

    def _least_of(
        self, candidates: list[Keep], kept: list[Keep], most_trials: float = np.inf
    ) -> list[Keep] | None:
        """Few of ``candidates``, and early ones, that pass beside ``kept``."""

        def passes(choice: list[Keep]) -> bool:
            if len(self.trials.errors) >= most_trials:
                raise _OutOfTrials
            return self.trials.passes(choice)

        count = 1
        while not passes(kept + candidates[:count]):
            if count >= len(candidates):
                return None
            count *= 2
        return _needed(passes, kept, candidates[:count])


class _OutOfTrials(Exception):
    """Narrowing a pattern is not worth more runs."""


def _needed(
    passes: Callable[[list[Keep]], bool], kept: list[Keep], candidates: list[Keep]
) -> list[Keep]:
    """Junker's QuickXplain: halve the candidates, and drop each half that can be spared."""
    if passes(kept):
        return []
    if len(candidates) <= 1:
        return candidates
    early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    late = _needed(passes, kept + early, late)
    return _needed(passes, kept + late, early) + late


def _first_covered(keep: Keep, scopes: list[str]) -> int:
    covered = (i for i, scope in enumerate(scopes) if covering(keep.names, scope))
    return next(covered, len(scopes)) if keep.what == "scope" else len(scopes)


def _notes(trials: Trials, cure: autocast) -> list[str]:
    """What the cure's user should know."""
    left = [
        (scope, op)
        for scope, op in trials.low
        if op not in cure.rules and not covering(cure.keep_float32, scope)
    ]
    notes = [
        f"the cure does not reach {each.location}: {each.reason}." for each in trials.strays.gaps
    ]
    if trials.low and not left:
        notes.append(f"nothing can stay in {trials.dtype} within an rtol of {trials.rtol:g}.")
    if trials.tolerated:
        notes.append(f"no autocast can cure the overflow in {_places(sorted(trials.tolerated))}.")
    limit = FLOATS[trials.dtype].overflows
    if tight := [each for each in left if limit / 2 < trials.peaks.get(each, 0) < limit]:
        peak = figure(max(trials.peaks[each] for each in tight))
        notes.append(
            f"less than twice the headroom is left in {_places(tight)}, where sizes reach {peak}. "
            "Another input may overflow there."
        )
    return notes


def _places(places: list[Place]) -> str:
    groups = sibling_groups(scope for scope, _ in places if scope)
    names = []
    for group in groups:
        names += group if len(group) <= 2 else [f"{len(group)} of {pattern_for(group)}"]
    names += dict.fromkeys(op for scope, op in places if not scope)
    more = [f"{len(names) - _LISTED} more"] if len(names) > _LISTED else []
    return listed(names[:_LISTED] + more, "and")
