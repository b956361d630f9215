"""``tune_autocast``: a search for the accurate policy that keeps the least work in float32."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.dtype import FLOATS, Number
from ops.errors import DispatchValueError, listed
from pynative.patterns import literal_pattern, match_scope
from pynative.precision.findings import format_number
from pynative.precision.grouping import exact_patterns, pattern_for, sibling_groups
from pynative.precision.progress import progress
from pynative.precision.trials import Candidate, ScopedOp, Trials
from pynative.scopes import autocast

_TRIALS_TO_NARROW = 24  # Per pattern. After that, the whole pattern is kept in float32.
_TRIALS_TO_SAVE_WORK = 32  # After that, no further search for a cheaper fix is started.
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
        progress("tune_autocast", "")
    policy = trials.policy_for(kept)
    for note in _notes(trials, policy):
        print(f"tune_autocast: {note}", file=sys.stderr)
    return policy


def _check_reference(trials: Trials) -> None:
    if not trials.reference:
        raise DispatchValueError("tune_autocast: fn must return tensors or numbers, to compare.")
    if not trials.work and not trials.other_threads.gaps:
        raise DispatchValueError(
            "tune_autocast: no op of pynative was called, so there is nothing to tune. Torch's "
            "ops are seen if fn is a module, or comes from pn.torch.wrap."
        )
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
    """Finds a fix among the scopes with the largest values, and then looks for cheaper fixes."""

    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.peaks: dict[str, float] = {}
        for (scope, _), peak in trials.peaks.items():
            self.peaks[scope] = max(peak, self.peaks.get(scope, 0))
        self.order = {scope: i for i, scope in enumerate(self.peaks)}
        self.members: dict[Candidate, list[str]] = {}
        """The scopes that each candidate names."""
        self._covered: dict[Candidate, set[ScopedOp]] = {}

    def find(self) -> list[Candidate]:
        """Return what to keep in float32, in the order of the run."""
        kept = self._minimal_candidates()
        for outer in [each for each in kept if each.what == "scope"]:  # Inner scopes cover less.
            inner = [each for each in self._candidates() if self._is_inside(each, outer)]
            rest = [each for each in kept if each != outer]
            if inner and self.trials.passes(rest + inner):
                kept = rest + (self._minimal_subset(inner, rest) or [])
        kept = self._cheapest(self._all_narrowed(kept, []))
        return sorted(kept, key=lambda each: _first_covered(each, list(self.order)))

    def _cheapest(self, best: list[Candidate]) -> list[Candidate]:
        """Search by branch and bound for a fix with less work than ``best``.

        A cheaper fix must leave out some part of a known fix. So each part has a branch, which
        leaves that part out and requires the parts before it. One trial, which keeps everything
        that the branch can afford, shows whether the branch holds any fix.
        """
        max_trials = len(self.trials.errors) + _TRIALS_TO_SAVE_WORK
        has_rules = any(each.what == "op" for each in best)
        scopes = dict.fromkeys(scope for scope, _ in self.trials.low_ops if scope)
        pool = [self._named([scope]) for scope in scopes]
        pool += [each for each in self._candidates() if each.what == "op" and has_rules]
        fixes: deque[tuple[list[Candidate], ...]] = deque([(best, [], pool)])
        while fixes:
            parts, required, pool = fixes.popleft()
            for part in sorted(parts, key=lambda each: -self._work([each])):
                if len(self.trials.errors) >= max_trials:
                    return best
                affordable = self._affordable(pool, part, required, self._work(best))
                groups = self._cheapest_first(affordable)
                if groups and self.trials.passes(required + groups):
                    needed = self._minimal_subset(groups, required) or []
                    found = self._all_narrowed(needed, required)
                    best = min(best, required + found, key=self._work)
                    fixes.append((found, required, affordable))
                required = [*required, part]
        return best

    def _affordable(
        self, pool: list[Candidate], left_out: Candidate, required: list[Candidate], limit: int
    ) -> list[Candidate]:
        """List what can join ``required`` for less work than ``limit``, without ``left_out``."""
        covered, spare = self._ops_of(required), limit - self._work(required)
        scopes = self.members.get(left_out, [])
        return [
            each
            for each in pool
            if each != left_out
            and not (each.what == "scope" and any(match_scope(each.names, x) for x in scopes))
            and 0 < self._work_of_ops(self._ops_of([each]) - covered) < spare
        ]

    def _cheapest_first(self, pool: list[Candidate]) -> list[Candidate]:
        """Join single scopes into groups of siblings, and sort those and the ops by their work."""
        pool = sorted(pool, key=lambda each: self._work([each]))
        scopes = [self.members[each][0] for each in pool if each.what == "scope"]
        whole = {frozenset(self.members.get(each, ())): each for each in self._candidates()}
        groups = [whole.get(frozenset(x)) or self._named(x) for x in sibling_groups(scopes)]
        ops = [each for each in pool if each.what == "op"]
        return sorted(groups + ops, key=lambda each: self._work([each]))

    def _work(self, kept: list[Candidate]) -> int:
        """Return the work that these candidates move from 16 bits to float32."""
        return self._work_of_ops(self._ops_of(kept))

    def _work_of_ops(self, ops: set[ScopedOp]) -> int:
        """Even a view counts as 1, so that a scope always costs more than the scopes inside it."""
        return sum(max(self.trials.work[each], 1) for each in ops)

    def _ops_of(self, kept: list[Candidate]) -> set[ScopedOp]:
        """Return the ops that would run in 16 bits but for these candidates."""
        for each in kept:
            if each not in self._covered:
                self._covered[each] = {x for x in self.trials.low_ops if _covers(each, x)}
        return set().union(*(self._covered[each] for each in kept))

    def _named(self, scopes: list[str]) -> Candidate:
        """Return the candidate that lists these scopes by name, in the order of the run."""
        ordered = sorted(scopes, key=lambda each: self.order.get(each, len(self.order)))
        candidate = Candidate("scope", tuple(map(literal_pattern, ordered)))
        self.members[candidate] = scopes
        return candidate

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

    def _all_narrowed(self, groups: list[Candidate], required: list[Candidate]) -> list[Candidate]:
        kept = groups
        for group in groups:
            rest = [each for each in kept if each != group]
            kept = rest + self._narrowed(group, required + rest)
        return kept

    def _narrowed(self, group: Candidate, rest: list[Candidate]) -> list[Candidate]:
        """Return a group's needed scopes. If most are needed, the rest soon will be: keep all."""
        members = self.members.get(group, [])
        limit = FLOATS[self.trials.dtype].overflows
        overflowing = [scope for scope in members if self.peaks.get(scope, 0) >= limit]

        def is_most(some: list[Candidate]) -> bool:
            count = sum(len(self.members[each]) for each in some)
            return 2 * count > len(members) and 2 * self._work(some) > self._work([group])

        together = [self._named(overflowing)]
        if len(members) < 2 or is_most(together):
            return [group]
        if len(overflowing) > _MAX_PROVEN and self.trials.passes(rest + together):
            return together  # Proving that each scope is needed would take two runs per scope.
        each_alone = [self._named([scope]) for scope in members]
        try:
            needed = self._minimal_subset(
                each_alone, rest, len(self.trials.errors) + _TRIALS_TO_NARROW
            )
        except _OutOfTrials:
            return [group]
        return [group] if needed is None or is_most(needed) else needed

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


def _covers(candidate: Candidate, scoped_op: ScopedOp) -> bool:
    scope, op = scoped_op
    if candidate.what == "op":
        return op in candidate.names
    return bool(scope and match_scope(candidate.names, scope))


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
