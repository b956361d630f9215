"""``tune_autocast``: a search for the least to keep in float32 for an accurate result."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.dtype import FLOATS, Number
from ops.errors import DispatchValueError, listed
from pynative.precision.findings import format_number
from pynative.precision.grouping import exact_patterns, pattern_for, sibling_groups
from pynative.precision.trials import Candidate, ScopedOp, Trials, progress
from pynative.scopes import autocast
from pynative.settings import literal_pattern, match_scope

_TRIALS_TO_NARROW = 24  # Per pattern. After that, the whole pattern is kept in float32.
_MAX_PROVEN = 4  # Up to this many overflowing scopes are each proved to be needed.
_LISTED = 5


def tune(run: Callable[[], Any], low: Number, level: str, rtol: float) -> autocast:
    """Find the policy for a function of no arguments, and print any warnings about it."""
    try:
        with autocast(low):  # This spans all trials, so that each weight is cast only once.
            trials = Trials(run, low, level, rtol)
            _check_reference(trials)
            kept = [] if trials.passes([]) else _Search(trials).find()
    finally:
        progress("")
    policy = trials.policy_for(kept)
    for note in _notes(trials, policy):
        print(f"tune_autocast: {note}", file=sys.stderr)
    return policy


def _check_reference(trials: Trials) -> None:
    if not trials.reference:
        raise DispatchValueError("tune_autocast: fn must return tensors or numbers, to compare.")
    if any(np.isnan(each).any() or (each == np.inf).any() for each in trials.reference):
        raise DispatchValueError(
            "tune_autocast: no policy can help, since the result holds NaN or inf in float32 "
            "too. pn.audit finds a cast or a 16-bit tensor that causes it."
        )
    noise = trials.error_of(trials.in_float32())
    if noise > trials.rtol / 100:
        raise DispatchValueError(
            f"tune_autocast: no policy can help, since fn's result differs from call to call, by "
            f"{noise:.2g} in float32. Seed the random numbers inside fn."
        )


class _Search:
    """Searches groups of sibling scopes first, and then inside the groups that are needed."""

    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.peaks: dict[str, float] = {}
        for (scope, _), peak in trials.peaks.items():
            self.peaks[scope] = max(peak, self.peaks.get(scope, 0))
        self.members: dict[Candidate, list[str]] = {}

    def find(self) -> list[Candidate]:
        """Return what to keep in float32, in the order of the run."""
        kept = self._minimal_candidates()
        for outer in [each for each in kept if each.what == "scope"]:  # Inner scopes cover less.
            inner = [each for each in self._candidates() if self._is_inside(each, outer)]
            rest = [each for each in kept if each != outer]
            if inner and self.trials.passes(rest + inner):
                kept = rest + (self._minimal_subset(inner, rest) or [])
        for group in list(kept):
            rest = [each for each in kept if each != group]
            kept = rest + self._narrowed(group, rest)
        order = list(self.peaks)
        return sorted(kept, key=lambda each: _first_covered(each, order))

    def _candidates(self) -> list[Candidate]:
        """List what ran in 16 bits, likeliest first: scope groups by peak magnitude, then ops."""
        ranked = sorted(
            self.trials.low_ops, key=lambda scoped_op: -self.trials.peaks.get(scoped_op, 0)
        )
        groups = sibling_groups(scope for scope, _ in ranked if scope)
        low = [scope for group in groups for scope in group]
        scopes = {Candidate("scope", exact_patterns(group, low)): group for group in groups}
        self.members |= scopes
        return [*scopes, *dict.fromkeys(Candidate("op", (op,)) for _, op in ranked)]

    def _is_inside(self, inner: Candidate, outer: Candidate) -> bool:
        if inner.what != "scope" or inner == outer:
            return False
        return all(match_scope(outer.names, scope) for scope in self.members[inner])

    def _minimal_candidates(self) -> list[Candidate]:
        trials = self.trials
        while True:  # A trial that gets further than the last may reach new scopes.
            known, candidates = len(trials.low_ops), self._candidates()
            kept = self._minimal_subset([each for each in candidates if each.what == "scope"], [])
            if kept is None and len(trials.low_ops) == known:
                kept = self._minimal_subset(candidates, [])
            if kept is not None:
                return kept
            if len(trials.low_ops) == known:
                break
        overflows = trials.overflows_left(candidates)
        if overflows is None:
            raise DispatchValueError(
                f"tune_autocast: no policy can help. With every op kept in float32, the best error "
                f"is {min(trials.errors.values()):.2g}, and rtol is {trials.rtol:g}. "
                "pn.audit finds a cast or a 16-bit tensor that causes it."
            )
        trials.tolerated = overflows
        return [] if trials.passes([]) else self._minimal_subset(candidates, []) or candidates

    def _narrowed(self, group: Candidate, rest: list[Candidate]) -> list[Candidate]:
        """Return a group's needed scopes. If most are needed, the rest soon will be: keep all."""
        members = self.members.get(group, [])
        limit = FLOATS[self.trials.dtype].overflows
        each_alone = [Candidate("scope", (literal_pattern(scope),)) for scope in members]
        overflowing = [
            candidate
            for candidate, scope in zip(each_alone, members, strict=True)
            if self.peaks.get(scope, 0) >= limit
        ]
        if len(members) < 2 or 2 * len(overflowing) > len(members):
            return [group]
        if len(overflowing) > _MAX_PROVEN and self.trials.passes(rest + overflowing):
            return overflowing  # Proving that each scope is needed would take two runs per scope.
        try:
            needed = self._minimal_subset(
                each_alone, rest, len(self.trials.errors) + _TRIALS_TO_NARROW
            )
        except _OutOfTrials:
            return [group]
        return [group] if needed is None or 2 * len(needed) > len(members) else needed

    def _minimal_subset(
        self, candidates: list[Candidate], kept: list[Candidate], max_trials: float = np.inf
    ) -> list[Candidate] | None:
        """Return a few ``candidates``, preferring early ones, that pass together with ``kept``."""

        def passes(choice: list[Candidate]) -> bool:
            if len(self.trials.errors) >= max_trials:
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
    passes: Callable[[list[Candidate]], bool], kept: list[Candidate], candidates: list[Candidate]
) -> list[Candidate]:
    """Run Junker's QuickXplain: halve the candidates, and drop each half that is not needed."""
    if passes(kept):
        return []
    if len(candidates) <= 1:
        return candidates
    early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    late = _needed(passes, kept + early, late)
    return _needed(passes, kept + late, early) + late


def _first_covered(candidate: Candidate, scopes: list[str]) -> int:
    covered = (i for i, scope in enumerate(scopes) if match_scope(candidate.names, scope))
    return next(covered, len(scopes)) if candidate.what == "scope" else len(scopes)


def _notes(trials: Trials, policy: autocast) -> list[str]:
    """Return the warnings that the policy's user should see."""
    left = [
        (scope, op)
        for scope, op in trials.low_ops
        if op not in policy.rules and not match_scope(policy.keep_float32, scope)
    ]
    notes = [
        f"the policy does not apply at {each.location}: {each.reason}."
        for each in trials.other_threads.gaps.values()
    ]
    if trials.low_ops and not left:
        notes.append(f"nothing can stay in {trials.dtype} within an rtol of {trials.rtol:g}.")
    if trials.tolerated:
        notes.append(
            f"no autocast can prevent the overflow in {_describe(sorted(trials.tolerated))}."
        )
    limit = FLOATS[trials.dtype].overflows
    if tight := [each for each in left if limit / 2 < trials.peaks.get(each, 0) < limit]:
        peak = format_number(max(trials.peaks[each] for each in tight))
        notes.append(
            f"values in {_describe(tight)} reach {peak}, over half of {trials.dtype}'s limit. "
            "Another input may overflow there."
        )
    return notes


def _describe(scoped_ops: list[ScopedOp]) -> str:
    groups = sibling_groups(scope for scope, _ in scoped_ops if scope)
    names = []
    for group in groups:
        names += group if len(group) <= 2 else [f"{len(group)} of {pattern_for(group)}"]
    names += dict.fromkeys(op for scope, op in scoped_ops if not scope)
    more = [f"{len(names) - _LISTED} more"] if len(names) > _LISTED else []
    return listed(names[:_LISTED] + more, "and")
