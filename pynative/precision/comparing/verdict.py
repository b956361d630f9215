"""Judging two runs by their float64 results. Turn NumPy's warnings off."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ops.dtype import NARROW, as_dtype
from pynative.precision.comparing.locating import SKETCH_TOLERANCE, Locator
from pynative.precision.comparing.report import Divergence, RunComparison, Verdict, number
from pynative.precision.comparing.runs import FAILED, Result, Run, Values, rounding_unit
from pynative.precision.comparing.sketches import distance, folded
from pynative.precision.comparing.uncertainty import Side, sides_of
from pynative.precision.criteria import Criteria
from pynative.precision.measures import ratio

TOLERANCE = 1e-6
"""The relative distance that float64 results may have. Constants in source code are this rough."""
_LEAST_WIDENED = 1e-5
_FLOAT32_TOLERANCE = 1e-3  # Of a real result from its shadow. The audit's criteria have the others.


class _Floats(NamedTuple):
    """A floating result of the reference, and the candidate's that is paired with it."""

    results: tuple[Result, Result]
    real_distance: float
    shadow_distance: float
    real_size: float
    shadow_size: float

    @classmethod
    def of(cls, first: Result, second: Result) -> "_Floats":
        assert first.real and first.shadow and second.real and second.shadow
        distances = _distance(first.real, second.real), _distance(first.shadow, second.shadow)
        return cls((first, second), *distances, first.real.norm, first.shadow.norm)


def _distance(first: Values, second: Values) -> float:
    if first.pattern != second.pattern:
        return math.inf
    length = min(first.sketch.size, second.sketch.size)
    return distance(folded(first.sketch, length), folded(second.sketch, length))


def _joint(values: Iterable[float]) -> float:
    return math.hypot(*values)


def judge(reference: Run, candidate: Run) -> RunComparison:
    """Compare two runs."""
    return _Judge(reference, candidate).compare()


class _Judge:
    def __init__(self, reference: Run, candidate: Run) -> None:
        self._sides = sides_of(reference, candidate)
        floats, exact = (
            list(
                zip(
                    *(
                        [x for x in run.results if bool(x.real) is is_float]
                        for run in (reference, candidate)
                    ),
                    strict=False,
                )
            )
            for is_float in (True, False)
        )
        self._exact = exact
        self._misshapen = [
            each for each in floats + exact if _squeezed(each[0]) != _squeezed(each[1])
        ]
        self._floats = [_Floats.of(*each) for each in floats if each not in self._misshapen]
        self._size = _joint(each.shadow_size for each in self._floats)
        self._growth = max(self._growth_of(i) for i in (0, 1))
        self._surplus = len(reference.results) + len(candidate.results) - 2 * len(floats + exact)

    def _growth_of(self, side: int) -> float:
        """Return how many times one rounding the error of a run's real results is."""
        run = self._sides[side].run
        errors = [each.results[side].own_error for each in self._floats]
        error = ratio(_joint(filter(math.isfinite, errors)), self._size)
        is_measure = not run.weights_rounded_to and math.isfinite(error)
        return max(1.0, error / rounding_unit(run.dtype) if is_measure else 0)

    def _tolerance(self, unit: float, least: float = TOLERANCE) -> float:
        """Return the tolerance downstream of a value that was rounded with this unit."""
        return max(2 * unit * self._growth, _LEAST_WIDENED) if unit else least

    def _unit_of(self, pair: _Floats) -> float:
        return max(side.unit_of(x) for side, x in zip(self._sides, pair.results, strict=True))

    def _is_wrong(self, pair: _Floats) -> bool:
        """A result that is 0 in theory, as a key's bias gradient is, has only noise for a size."""
        unit = self._unit_of(pair)
        size = max(pair.shadow_size, pair.real_size, TOLERANCE * self._size)
        allowed = self._tolerance(unit) * size
        for side, result in zip(self._sides, pair.results, strict=True):
            if math.isfinite(result.own_error) and not side.run.weights_rounded_to:
                allowed = max(allowed, 2 * result.own_error * unit / rounding_unit(side.run.dtype))
        return pair.shadow_distance > allowed

    def compare(self) -> RunComparison:
        verdict, reason, culprit = self._decide()
        apart = _joint(each.real_distance for each in self._floats)
        error = ratio(apart, _joint(each.real_size for each in self._floats))
        resolution = self._tolerance(max(map(self._unit_of, self._floats), default=0))
        notes = [note for side in self._sides for note in side.notes()]
        if self._surplus:
            notes.append(f"Results with no partner were not compared: there are {self._surplus}.")
        is_measured = self._floats and not self._misshapen
        error = error if is_measured else math.nan
        return RunComparison(verdict, error, resolution, reason, culprit, tuple(notes))

    def _decide(self) -> tuple[Verdict, str, Divergence | None]:
        flip = next((f"in the {x.name}, {x.flip}" for x in self._sides if x.flip), "")
        gap = next((f"in the {x.name}, {x.gaps[0]}" for x in self._sides if x.gaps), "")
        for side in self._sides:
            if FAILED in side.run.gaps:
                return "inconclusive", f"the {side.name} ended with an error.", None
        problem, culprit = self._find_problem()
        if problem and flip:
            advice = "Compare in float32, or give both runs the same tokens or choices."
            reason = f"{problem} But {flip} makes a choice that depends on rounding, so that"
            return "inconclusive", f"{reason} may be the cause. {advice}", culprit
        is_of_stand_in = any(x.is_stand_in for pair in self._misshapen[:1] for x in pair)
        if problem:
            return "inconclusive" if is_of_stand_in else "different", problem, culprit
        if inaccuracy := self._find_inaccuracy():
            return "different", *inaccuracy
        if gap:
            return "inconclusive", f"values passed out of sight: {gap}.", None
        if not self._floats or not any(math.prod(x.results[0].shape) for x in self._floats):
            names = [x.name for x in self._sides if not any(r.real for r in x.run.results)]
            return "inconclusive", f"the {(names or ['reference'])[0]} computed no floats.", None
        if any(each.has_nan for pair in self._floats for each in pair.results):
            return "inconclusive", "both runs give NaN, which may hide any difference.", None
        if all(first.digest == second.digest for (first, second), *_ in self._floats):
            return "identical", "the results are equal, element for element.", None
        return "rounding", "in float64, the two runs agree to within the resolution.", None

    def _find_problem(self) -> tuple[str, Divergence | None]:
        """Describe how the two runs differ in more than their precision, if they do."""
        for first, second in self._misshapen:
            shapes = f"{list(first.shape)} in the reference, and {list(second.shape)}"
            return f"{_name(first, second)} has the shape {shapes} in the candidate.", None
        if wrong := list(filter(self._is_wrong, self._floats)):
            worst = max(wrong, key=lambda each: each.shadow_distance)
            apart = ratio(worst.shadow_distance, worst.shadow_size)
            how = f"by {number(apart)}" if apart < math.inf else "in its zeros, infs or NaNs"
            problem = f"even in float64, {_name(*worst.results)} differs {how}."
            return problem, self._locate([each.results for each in wrong])
        for first, second in self._exact:
            if first.digest != second.digest:
                problem = f"{_name(first, second)} differs, although the floats agree."
                sites = [
                    side.site_of(x) for side, x in zip(self._sides, (first, second), strict=True)
                ]
                return problem, sites[1] and Divergence.at(
                    sites[1], sites[0] and Divergence.at(sites[0])
                )
        return "", None

    def _locate(self, wrong: list[tuple[Result, Result]]) -> Divergence | None:
        runs = [each.run for each in self._sides]
        tolerances = [[self._tolerance(x, SKETCH_TOLERANCE) for x in s.units] for s in self._sides]
        found: Divergence | None = None
        for own, other in ((0, 1), (1, 0)):
            locator = Locator(runs[own], tolerances[own], runs[other], tolerances[other])
            position = locator.find_culprit([x for pair in wrong for x in pair[own].nodes])
            found = (
                None if position is None else Divergence.at(runs[own].nodes[position].site, found)
            )
        return found

    def _find_inaccuracy(self) -> tuple[str, Divergence | None] | None:
        """The shadows compare only formulas, so each real result is also held to its shadow."""
        for index, side in reversed(list(enumerate(self._sides))):
            dtype = as_dtype(side.run.weights_rounded_to or side.run.dtype)
            criteria = Criteria()
            for pair in self._floats:
                result, size = pair.results[index], pair.shadow_size
                tolerance = criteria.tolerances.get(dtype, _FLOAT32_TOLERANCE)
                if any(side.run.nodes[each].site.is_backward for each in result.nodes):
                    size = self._size
                    tolerance = max(tolerance, criteria.gradient_rounding * (dtype in NARROW))
                if min(result.own_error, pair.real_distance) > tolerance * size:
                    return self._describe_inaccuracy(side, pair, result, tolerance)
        return None

    def _describe_inaccuracy(
        self, side: Side, pair: _Floats, result: Result, tolerance: float
    ) -> tuple[str, Divergence | None]:
        error = ratio(result.own_error, pair.shadow_size)
        effect = f"moves {_name(*pair.results)} by {number(error)}"
        effect = effect if error < math.inf else f"puts an inf or a NaN into {_name(*pair.results)}"
        reason = "the two runs agree in float64, but "
        if side.run.weights_rounded_to:
            return f"{reason}rounding the weights to {side.run.weights_rounded_to} {effect}.", None
        reason += f"in the {side.name}, {side.run.dtype} {effect}. pn.audit can say more."
        site = side.start_of_error(result, tolerance)
        return reason, site and Divergence.at(site)


def _squeezed(result: Result) -> list[int]:
    return [each for each in result.shape if each != 1]


def _name(first: Result, second: Result) -> str:
    if first.is_stand_in or second.is_stand_in:
        return "the last floating tensor"
    names = dict.fromkeys(each.name for each in (first, second) if each.name != "result")
    return f"the result {' or '.join(names)}".rstrip()
