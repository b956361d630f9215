"""Pairing the results of two runs: by name where they have the same names, and else in order."""

import re
from typing import NamedTuple

from pynative.precision.comparing.runs import Result, Run, ancestors

Pair = tuple[Result, Result]
"""A result of the reference, and one of the candidate."""

_POSITION = re.compile(r"result|(\[\d+\])+")


class Pairing(NamedTuple):
    """All results of two runs."""

    pairs: list[Pair]
    """Both results of a pair are floating, or neither is."""
    unlike: list[Pair]
    """Results of one name, of which only one is floating."""
    missing_gradients: list[Pair]
    """Results of one name, of which one is a gradient and the other is None."""
    surplus: list[Result]


def pair_results(reference: Run, candidate: Run) -> Pairing:
    """Pair the results of two runs."""
    runs = reference, candidate
    by_name = [{x.name: x for x in run.results if not x.is_stand_in} for run in runs]
    has_same_names = by_name[0].keys() == by_name[1].keys()
    named = [
        (first, by_name[1][name])
        for name, first in by_name[0].items()
        if name in by_name[1] and (has_same_names or not _POSITION.fullmatch(name))
    ]
    pairs = [(first, second) for first, second in named if first.kind == second.kind != "none"]
    with_none = [each for each in named if "none" in (each[0].kind, each[1].kind)]
    for kind in ("float", "exact"):
        taken = {result for each in pairs + with_none for result in each}
        left = [[x for x in own.values() if x.kind == kind and x not in taken] for own in by_name]
        pairs += zip(*left, strict=False)
    if not any(first.kind == "float" for first, _ in pairs):
        pairs += _pair_stand_ins(reference, candidate)

    taken = {result for each in pairs for result in each}
    unlike = [each for each in named if each not in with_none and taken.isdisjoint(each)]
    missing = [each for each in with_none if any(map(_is_gradient, runs, each))]
    taken.update(*unlike, *missing)
    surplus = [x for own in by_name for x in own.values() if x not in taken and x.kind != "none"]
    return Pairing(pairs, unlike, missing, surplus)


def have_one_shape(first: Result, second: Result) -> bool:
    """Axes of length 1 do not count."""
    return [each for each in first.shape if each != 1] == [x for x in second.shape if x != 1]


def _pair_stand_ins(reference: Run, candidate: Run) -> list[Pair]:
    """A run's last tensor may be followed by its last view, such as one row of a padded batch."""
    first, second = (
        [x for x in run.results if x.is_stand_in] or [x for x in run.results if x.real][:1]
        for run in (reference, candidate)
    )
    alike = [each for each in zip(first, second, strict=False) if have_one_shape(*each)]
    crossed = [(x, y) for x in first for y in second]
    return alike or [each for each in crossed if have_one_shape(*each)][:1] or crossed[:1]


def _is_gradient(run: Run, result: Result) -> bool:
    """A gradient of zeros is as good as None."""
    is_nonzero = result.real is not None and result.real.norm > 0
    return is_nonzero and any(
        run.nodes[each].site.is_backward for each in ancestors(run.nodes, result.nodes, False)
    )
