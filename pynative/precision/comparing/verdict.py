"""Judging two runs by their float64 results. Turn NumPy's warnings off."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ops.dtype import NARROW, as_dtype
from pynative.debug.tables import some_of
from pynative.precision.comparing.locating import SKETCH_TOLERANCE, Locator
from pynative.precision.comparing.pairing import Pair, have_one_shape, pair_results
from pynative.precision.comparing.report import (
    Divergence,
    RunComparison,
    Verdict,
    number,
    result_named,
)
from pynative.precision.comparing.runs import FAILED, Result, Run, Site, Values, rounding_unit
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

    results: Pair
    real_distance: float
    shadow_distance: float
    real_size: float
    shadow_size: float

    @classmethod
    def of(cls, first: Result, second: Result) -> "_Floats":
        assert first.real and first.shadow and second.real and second.shadow
        distances = _distance(first.real, second.real), _distance(first.shadow, second.shadow)
        return cls((first, second), *distances, first.real.norm, first.shadow.norm)


class _Problem(NamedTuple):
    """How the two runs differ in more than their precision."""

    text: str
    culprit: Divergence | None = None
    is_before_flips: bool = False
    """Whether no choice that rounding has changed can be its cause."""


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
        self._pairing = pair_results(reference, candidate)
        self._misshapen = [each for each in self._pairing.pairs if not have_one_shape(*each)]
        alike = [each for each in self._pairing.pairs if have_one_shape(*each)]
        self._floats = [_Floats.of(*each) for each in alike if each[0].real]
        self._exact = [each for each in alike if not each[0].real]
        self._size = _joint(each.shadow_size for each in self._floats)
        self._growth = max(self._growth_of(i) for i in (0, 1))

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
        is_measured = self._floats and not self._misshapen
        error = error if is_measured else math.nan
        notes = tuple(each for each in self._notes() if each.lower()[:-1] not in reason.lower())
        return RunComparison(verdict, error, resolution, reason, culprit, notes)

    def _notes(self) -> Iterator[str]:
        for index, side in enumerate(self._sides):
            results = [each[index] for each in self._pairing.pairs]
            yield from side.notes(self._sides[1 - index], results)
        yield from (f"{each[0].upper()}{each[1:]}." for each in self._gaps())
        if any(result.has_mask for each in self._floats for result in each.results):
            yield "In the results, masks such as -1e4 and -inf count as equal to each other."
        if surplus := [each.name for each in self._pairing.surplus]:
            yield f"These results have no partner, and were not compared: {some_of(surplus)}."

    def _gaps(self) -> list[str]:
        reference, candidate = (set(side.gaps) for side in self._sides)
        gaps = [
            ("both runs" if gap in reference & candidate else f"the {side.name}", gap)
            for side in self._sides
            for gap in side.gaps
            if gap != FAILED
        ]
        return [f"in {where}, values passed out of sight: {x}" for where, x in dict.fromkeys(gaps)]

    def _decide(self) -> tuple[Verdict, str, Divergence | None]:
        for side in self._sides:
            if FAILED in side.run.gaps:
                return "inconclusive", f"the {side.name} ended with an error.", None
        if problem := self._find_problem():
            return self._weigh(problem)
        if inaccuracy := self._find_inaccuracy():
            return "different", *inaccuracy
        if gaps := self._gaps():
            return "inconclusive", f"{gaps[0]}.", None
        for pair in self._pairing.unlike:
            return "inconclusive", f"{_name(*pair)} holds floats in only one run.", None
        if not self._floats or not any(math.prod(x.results[0].shape) for x in self._floats):
            names = [x.name for x in self._sides if not any(r.real for r in x.run.results)]
            return "inconclusive", f"the {(names or ['reference'])[0]} computed no floats.", None
        if any(each.has_nan for pair in self._floats for each in pair.results):
            return "inconclusive", "both runs give NaN, which may hide any difference.", None
        if all(first.digest == second.digest for (first, second), *_ in self._floats):
            return "identical", "the results are equal, element for element.", None
        return "rounding", "in float64, the two runs agree to within the resolution.", None

    def _weigh(self, problem: _Problem) -> tuple[Verdict, str, Divergence | None]:
        side = next((each for each in self._sides if each.flip), None)
        if side is not None and not problem.is_before_flips:
            reason = (
                f"{problem.text} But in the {side.name}, {side.flip} makes a choice that depends "
                "on rounding, so that may be the cause. Give both runs the same tokens or choices"
            )
            is_narrow = as_dtype(side.run.dtype) in NARROW
            reason += ", or compare in float32." if is_narrow else "."
            return "inconclusive", reason, problem.culprit
        is_of_stand_in = any(x.is_stand_in for pair in self._misshapen[:1] for x in pair)
        return "inconclusive" if is_of_stand_in else "different", problem.text, problem.culprit

    def _find_problem(self) -> _Problem | None:
        for first, second in self._misshapen:
            shapes = f"{list(first.shape)} in the reference, and {list(second.shape)}"
            return _Problem(f"{_name(first, second)} has the shape {shapes} in the candidate.")
        problem = None
        if wrong := list(filter(self._is_wrong, self._floats)):
            worst = max(wrong, key=lambda each: each.shadow_distance)
            apart = ratio(worst.shadow_distance, worst.shadow_size)
            how = f"by {number(apart)}" if apart < math.inf else "in its zeros, infs or NaNs"
            text = f"even in float64, {_name(*worst.results)} differs {how}."
            problem = _Problem(text, *self._locate([each.results for each in wrong]))
        for first, second in self._pairing.missing_gradients:
            side = self._sides[first.real is not None].name
            text = f"{_name(first, second)} is a gradient in one run, but None in the {side}."
            return problem._replace(text=text) if problem else _Problem(text)
        for first, second in [] if problem else self._exact:
            if first.digest != second.digest:
                culprit = _divergence(self._sides[0].site_of(first), self._sides[1].site_of(second))
                text = f"{_name(first, second)} differs, although the floats agree."
                return _Problem(text, culprit)
        return problem

    def _locate(self, wrong: list[Pair]) -> tuple[Divergence | None, bool]:
        """Return the culprit, and whether it comes before all flipped choices."""
        starts = [[x for pair in wrong for x in pair[index].nodes] for index in (0, 1)]
        locators = self._locators([side.units for side in self._sides])
        positions = list(map(Locator.find_culprit, locators, starts))
        if any(side.units != side.strict_units for side in self._sides):
            # A wrong weight widens the tolerance after itself, so that later ops may match again.
            strict = self._locators([side.strict_units for side in self._sides])
            firsts = list(map(Locator.find_culprit, strict, starts))
            pairs = zip(locators, firsts, strict=True)
            if all(x is not None and not locator.matches(x) for locator, x in pairs):
                positions = firsts
        found = list(zip(self._sides, positions, strict=True))
        sites = [None if x is None else side.run.nodes[x].site for side, x in found]
        return _divergence(*sites), all(x is not None and s.is_before_flips(x) for s, x in found)

    def _locators(self, units: list[list[float]]) -> list[Locator]:
        """Return a locator for each side, given the rounding unit of each node."""
        reference, candidate = (
            (side.run, [self._tolerance(each, SKETCH_TOLERANCE) for each in own])
            for side, own in zip(self._sides, units, strict=True)
        )
        return [Locator(*reference, *candidate), Locator(*candidate, *reference)]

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
        if side.run.recipe:
            cause = f"the recipe {side.run.recipe} {effect}"
            return f"{reason}in the {side.name}, {cause}. pn.sensitivity can say more.", None
        reason += f"in the {side.name}, {side.run.dtype} {effect}. pn.audit can say more."
        site = side.start_of_error(result, tolerance)
        return reason, site and Divergence.at(site)


def _divergence(reference: Site | None, candidate: Site | None) -> Divergence | None:
    return candidate and Divergence.at(candidate, reference and Divergence.at(reference))


def _name(first: Result, second: Result) -> str:
    if first.is_stand_in or second.is_stand_in:
        return "the last floating tensor"
    return result_named(first.name, second.name)
