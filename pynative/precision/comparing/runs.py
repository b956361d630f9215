"""``Run``: all that a comparison needs to know of one run. It holds sketches, and no tensors."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import attrs

from ops.casting import Array
from ops.dtype import FLOATS, as_dtype
from pynative.run_info import Location

FAILED = "the run ended with an error"
"""The gap of a saved run that did not finish."""


def rounding_unit(dtype_name: str) -> float:
    """Return the largest relative error of rounding to a float dtype."""
    return FLOATS[as_dtype(dtype_name)].eps / 2


class Site(NamedTuple):
    """Where an op was called."""

    op_name: str
    scope: str
    file: str
    line: int
    source: str
    """The text of the line."""
    is_backward: bool

    @property
    def location(self) -> Location:
        """The line of source."""
        return Location(self.file, self.line)


class Weight(NamedTuple):
    """A floating tensor that no op of the run computed: a weight, a buffer, an input or a draw."""

    name: str
    """Empty if it has none."""
    dtype: str
    size: int
    rank: int
    digest: int
    """The sum of its elements' hashes, which depends on no order."""
    is_parameter: bool
    export: str = ""
    """If values had left the ops before it came in, the line where they left. Unless the other run
    has this tensor too, other code may have computed it from those values."""
    is_surely_computed: bool = False
    """Whether it was made from an array or a list after rounded values had left the ops."""


class Rows(NamedTuple):
    """The sketch of an op's output, or of a view of that output."""

    sketch: Array
    width: int
    """The length of a row. It is negated for rows along the channels of an image."""
    size: int
    output_size: int
    """The size of the whole output, which also tells an op's outputs apart."""


@attrs.define(eq=False)
class Node:
    """An op's call, or the first use of a tensor that no op of the run computed."""

    site: Site
    parents: list[int] = attrs.Factory(list)
    """The positions of the nodes that made its floating inputs."""
    integer_parents: list[int] = attrs.Factory(list)
    can_be_blamed: bool = False
    """Whether it computes floats from the run's data, and not only from weights or constants."""
    rows: list[Rows] = attrs.Factory(list)
    own_error: float = 0.0
    """The relative distance of its real output from its float64 output."""
    weight: Weight | None = None
    rounded: tuple[str, str] | None = None
    """If its float64 output depends on a rounded value, that value's dtype and the reason."""
    flip: str = ""
    """If it uses an integer or a bool that depends on rounding, the op that made that value."""
    gap: str = ""
    """How its input passed out of sight, if it did."""


def ancestors(nodes: list[Node], starts: Iterable[int], through_integers: bool) -> list[int]:
    """Return the positions of some nodes and of all that they depend on, in order."""
    found, waiting = set[int](), list(starts)
    while waiting:
        if (position := waiting.pop()) not in found:
            found.add(position)
            node = nodes[position]
            waiting += node.parents + (node.integer_parents if through_integers else [])
    return sorted(found)


@attrs.frozen(eq=False)
class Values:
    """A floating result in the real run or in float64, without its masks, infs and NaNs."""

    sketch: Array
    """Its elements with random signs, which are folded if they are many."""
    norm: float
    pattern: int
    """A checksum of where the masks, infs and NaNs are."""


@attrs.frozen(eq=False)
class Result:
    """One tensor that a run returned."""

    name: str
    shape: tuple[int, ...]
    digest: str
    """Of the real values. It is equal for equal values of any dtype, and empty for None."""
    nodes: list[int]
    """The nodes that wrote it."""
    real: Values | None = None
    """None for integers, bools and text, which are compared exactly."""
    shadow: Values | None = None
    own_error: float = 0.0
    """The L2 distance between ``real`` and ``shadow``."""
    has_nan: bool = False
    is_stand_in: bool = False
    """Whether it is the run's last floating tensor, in place of a floating result."""
    has_mask: bool = False
    flip: str = ""
    gap: str = ""

    @property
    def kind(self) -> Literal["float", "exact", "none"]:
        """What it holds. Integers, bools and text are exact."""
        return "float" if self.real else "exact" if self.digest else "none"


@attrs.frozen(eq=False)
class Run:
    """The nodes that the results depend on, in the order of the run."""

    nodes: list[Node]
    results: list[Result]
    dtype: str
    """The narrowest float that the ops computed in."""
    gaps: list[str]
    first_roundings: dict[str, str]
    """For each dtype, the first op whose output it has rounded."""
    weights_rounded_to: str = ""
    """The dtype to which the float64 run rounded the weights, to follow the other run."""
    recipe: str = ""
    """The first recipe that has quantised a product, which the float64 run leaves out."""

    def pruned(self) -> "Run":
        """Return the run without the nodes that no result depends on."""
        kept = ancestors(self.nodes, (x for each in self.results for x in each.nodes), True)
        new = {old: position for position, old in enumerate(kept)}
        nodes = [
            attrs.evolve(
                self.nodes[old],
                parents=[new[each] for each in self.nodes[old].parents],
                integer_parents=[new[each] for each in self.nodes[old].integer_parents],
            )
            for old in kept
        ]
        results = [attrs.evolve(x, nodes=[new[each] for each in x.nodes]) for x in self.results]
        return attrs.evolve(self, nodes=nodes, results=results)
