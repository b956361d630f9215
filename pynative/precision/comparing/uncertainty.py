"""What makes one run's float64 values uncertain, in the light of the other run."""

from collections.abc import Iterable, Iterator

from ops.dtype import NARROW, as_dtype
from ops.errors import listed
from pynative.precision.comparing.runs import FAILED, Node, Result, Run, Site, rounding_unit
from pynative.precision.comparing.weights import unmatched_weights

_LISTED = 3


class Side:
    """One of the two runs. ``unmatched`` are the nodes of its weights with no exact counterpart."""

    def __init__(self, name: str, run: Run, unmatched: set[int]) -> None:
        self.name, self.run, self._unmatched = name, run, unmatched
        node_gaps = [self._gap_at(position) for position in range(len(run.nodes))]
        gaps = [*run.gaps, *node_gaps, *(each.gap for each in run.results)]
        self.gaps = list(dict.fromkeys(filter(None, gaps)))
        """The ways in which values passed out of sight."""
        flips = [each.flip for each in run.nodes] + [each.flip for each in run.results]
        self.flip = next(filter(None, flips), "")
        """The first op whose integers or bools rounding has changed, if they are used."""
        self.units: list[float] = []
        """For each node, the rounding unit of the roughest value that its shadow depends on."""
        for position, node in enumerate(run.nodes):
            dtypes = [node.rounded[0]] if node.rounded else []
            dtypes += [node.weight.dtype] if node.weight and position in unmatched else []
            dtypes += [run.dtype] if node_gaps[position] else []
            inherited = (self.units[each] for each in node.parents)
            self.units.append(max([0.0, *map(rounding_unit, dtypes), *inherited]))

    def _gap_at(self, position: int) -> str:
        node = self.run.nodes[position]
        weight = node.weight
        if weight and weight.export and (weight.is_imported or position in self._unmatched):
            return (
                f"they left the ops at {weight.export}, and others came in at {node.site.location}"
            )
        return node.gap

    def unit_of(self, result: Result) -> float:
        """Return the rounding unit of the roughest value that a result's shadow depends on."""
        own = max(rounding_unit(self.run.dtype), rounding_unit("float32")) if result.gap else 0.0
        return max([own, *(self.units[each] for each in result.nodes)])

    def site_of(self, result: Result) -> Site | None:
        """Return the last op that wrote a result."""
        return self.run.nodes[max(result.nodes)].site if result.nodes else None

    def start_of_error(self, result: Result, tolerance: float) -> Site | None:
        """Go back from a result through the ops whose real values are far from their shadows."""
        nodes, found, positions = self.run.nodes, None, result.nodes
        while wrong := [each for each in positions if nodes[each].own_error > tolerance]:
            found = nodes[max(wrong, key=lambda each: nodes[each].own_error)]
            positions = found.parents
        return found.site if found else self.site_of(result)

    def notes(self) -> Iterator[str]:
        """Yield sentences on what was compared, and on why the resolution is no finer."""
        run = self.run
        for result in run.results:
            if result.is_stand_in and (site := self.site_of(result)):
                yield (
                    f"The {self.name}'s last floating tensor serves as its result. It is from "
                    f"{site.op_name} at {site.location}. What does not feed it was not compared."
                )
        if run.weights_rounded_to:
            yield (
                f"In float64, the {self.name}'s weights were rounded to {run.weights_rounded_to}, "
                "as those of the other run are."
            )
        if weights := [run.nodes[each] for each in sorted(self._unmatched)]:
            is_narrow = any(x.weight and as_dtype(x.weight.dtype) in NARROW for x in weights)
            yield (
                f"These tensors of the {self.name} have no exact counterpart, so a bug as small as "
                f"their rounding could hide: {_some(map(_name_of, weights))}."
                + " For a finer resolution, compare in float32."
                * is_narrow
            )
        if reasons := [each.rounded[1] for each in run.nodes if each.rounded]:
            yield f"The resolution is coarser, since in the {self.name}, {_some(reasons)}."
        for gap in [each for each in self.gaps if each != FAILED]:
            yield f"In the {self.name}, values passed out of sight: {gap}."


def sides_of(reference: Run, candidate: Run) -> tuple[Side, Side]:
    """Return the reference and the candidate."""
    unmatched = unmatched_weights(reference, candidate)
    return Side("reference", reference, unmatched[0]), Side("candidate", candidate, unmatched[1])


def _name_of(node: Node) -> str:
    assert node.weight is not None
    return node.weight.name or f"a {node.weight.dtype} tensor at {node.site.location}"


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = [f"{len(distinct) - _LISTED} more"] if len(distinct) > _LISTED else []
    return listed(distinct[:_LISTED] + more, "and")
