"""What makes one run's float64 values uncertain, in the light of the other run."""

from collections.abc import Iterator

from ops.dtype import NARROW, as_dtype
from pynative.debug.tables import some_of
from pynative.precision.comparing.runs import Node, Result, Run, Site, ancestors, rounding_unit
from pynative.precision.comparing.weights import unmatched_weights, weights_of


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
        self.units = self._units(unmatched)
        """For each node, the rounding unit of the roughest value that its shadow depends on."""
        weights = weights_of(run)
        self.strict_units = self._units({x for x in unmatched if not weights[x].is_parameter})
        """The same, if a parameter with no counterpart is wrong, and not only rounded."""

    def _units(self, rounded_weights: set[int]) -> list[float]:
        units: list[float] = []
        for position, node in enumerate(self.run.nodes):
            dtypes = [node.rounded[0]] if node.rounded else []
            dtypes += [node.weight.dtype] if node.weight and position in rounded_weights else []
            dtypes += [self.run.dtype] if self._gap_at(position) else []
            inherited = (units[each] for each in node.parents)
            units.append(max([0.0, *map(rounding_unit, dtypes), *inherited]))
        return units

    def _gap_at(self, position: int) -> str:
        node = self.run.nodes[position]
        weight = node.weight
        if weight and weight.export and (weight.is_surely_computed or position in self._unmatched):
            return (
                f"a tensor is read at {weight.export}, and one that no op has computed is used "
                f"at {node.site.location}, so NumPy or Python may have computed in between"
            )
        return node.gap

    def is_before_flips(self, position: int) -> bool:
        """Whether a node feeds an op on a shared weight, before rounding has changed a choice.

        Two correct runs meet again at such an op, so a mismatch there is a bug.
        """
        nodes, flipped, fed, weights = self.run.nodes, set[int](), {position}, set[int]()
        for each, node in enumerate(nodes):
            inputs = node.parents + node.integer_parents
            if node.flip or not flipped.isdisjoint(inputs):
                flipped.add(each)
            elif (node.weight and each not in self._unmatched) or (
                not node.can_be_blamed and not weights.isdisjoint(inputs)
            ):
                weights.add(each)
            elif each == position or not fed.isdisjoint(node.parents):
                if not weights.isdisjoint(node.parents):
                    return True
                fed.add(each)
        return False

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

    def notes(self, other: "Side", results: list[Result]) -> Iterator[str]:
        """Yield sentences on the compared results, and on why the resolution is no finer."""
        run = self.run
        for result in [each for each in results if each.is_stand_in][:1]:
            if site := self.site_of(result):
                yield (
                    f"The {self.name}'s last floating tensor serves as its result. It has the "
                    f"shape {list(result.shape)}, and is from {site.op_name} at {site.location}. "
                    "What does not feed it was not compared."
                )
        if run.weights_rounded_to:
            yield (
                f"In float64, the {self.name}'s weights were rounded to {run.weights_rounded_to}, "
                "as those of the other run are."
            )
        unit = max(map(rounding_unit, [other.run.dtype, *other.run.first_roundings]))
        for dtype, call in run.first_roundings.items():
            if rounding_unit(dtype) > unit and not other.run.weights_rounded_to:
                yield (
                    f"Only the {self.name} rounds to {dtype}, first in {call}. Check that this is "
                    "meant, since most casts count as rounding."
                )
        used = ancestors(run.nodes, (x for each in results for x in each.nodes), False)
        if weights := [run.nodes[each] for each in used if each in self._unmatched]:
            yield (
                f"These tensors of the {self.name} have no exact counterpart: "
                f"{some_of(map(_name_of, weights))}. One of them may be wrong or missing in the "
                f"{other.name}, and a bug as small as their rounding could hide."
                + self._advice_on(weights, other)
            )
        if reasons := [rounded[1] for each in used if (rounded := run.nodes[each].rounded)]:
            yield f"The resolution is coarser, since in the {self.name}, {some_of(reasons)}."

    def _advice_on(self, weights: list[Node], other: "Side") -> str:
        if not any(x.weight and as_dtype(x.weight.dtype) in NARROW for x in weights):
            return ""
        if self.name == "reference" and as_dtype(other.run.dtype) not in NARROW:
            return " For a finer resolution, make the wider run the reference."
        return " For a finer resolution, compare in float32."


def sides_of(reference: Run, candidate: Run) -> tuple[Side, Side]:
    """Return the reference and the candidate."""
    unmatched = unmatched_weights(reference, candidate)
    return Side("reference", reference, unmatched[0]), Side("candidate", candidate, unmatched[1])


def _name_of(node: Node) -> str:
    assert node.weight is not None
    return node.weight.name or f"a {node.weight.dtype} tensor at {node.site.location}"
