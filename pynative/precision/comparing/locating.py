"""Finding the op at which one run leaves the values of another. Turn NumPy's warnings off.

A tensor *matches* the other run if all of its rows occur there. The culprit is the first op that
feeds a wrong result, and that has no match at or after it. So an op may compute something that the
other run never has, as long as the two runs meet again.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from ops.casting import Array
from pynative.precision.comparing.runs import Node, Run, ancestors
from pynative.precision.comparing.sketches import DIRECTIONS

SKETCH_TOLERANCE = 3e-7
"""The least relative distance that sketches in float32 can show."""
_REACH = 4  # No row of a matching tensor is farther than this many tolerances.
_NEAR_MISS = 0.025  # A tensor that matches at this tolerance is the same quantity, slightly wrong.
_SMALL_ROW = 0.1  # A row counts as at least this share of its tensor's median row.
_OWNERS_TRIED = 3
_MOST_MISSES = 64  # After this many tensors in a row with no row in common, the runs have parted.
_HASH_FACTORS = np.arange(3, 3 + DIRECTIONS, 2, dtype=np.uint64) ** np.uint64(17)


class _RowIndex:
    """Some sketches, in which the nearest row can be looked up."""

    def __init__(self, sketches: list[Array], tolerances: list[float]) -> None:
        self.sketches, self.tolerances = sketches, np.array([*tolerances, 0.0])
        rows = np.concatenate([np.empty((0, DIRECTIONS), np.float32), *sketches])
        owners = np.repeat(np.arange(len(sketches)), list(map(len, sketches)))
        # Many equal points would make a tree slow.
        _, firsts = np.unique(rows.view(np.uint64) @ _HASH_FACTORS, return_index=True)
        firsts.sort()
        self._tree = KDTree(rows[firsts], leafsize=64, balanced_tree=False, compact_nodes=False)
        self._owners = np.append(owners[firsts], len(sketches))  # The last stands for no row.

    def nearest(self, rows: Array, tolerance: float) -> tuple[Array, Array]:
        """Return each row's distance, in tolerances, and the sketch that has the nearest row."""
        norms = np.linalg.norm(rows.astype(np.float64), axis=1)
        norms = np.maximum(norms, _SMALL_ROW * np.median(norms))
        reach = _REACH * max(tolerance, self.tolerances.max())
        distances, found = np.empty(len(rows)), np.empty(len(rows), np.intp)
        scales = np.ceil(np.log2(norms + 1e-300))
        for scale in np.unique(scales):  # A wide search is slow, so small rows get a narrow one.
            some = scales == scale
            bound = reach * 2.0**scale
            distances[some], found[some] = self._tree.query(rows[some], distance_upper_bound=bound)
        owners = self._owners[found]
        return distances / norms / np.maximum(tolerance, self.tolerances[owners]), owners

    def lacks_largest_row(self, rows: Array, tolerance: float) -> bool:
        """A quick look, which settles most tensors that do not match."""
        largest = np.einsum("ij,ij->i", rows, rows).argmax()
        return bool(self.nearest(rows[largest : largest + 1], tolerance)[0][0] > _REACH)


def _are_all_near(distances: Array) -> bool:
    return bool(distances.max() <= _REACH and np.square(distances).mean() <= 1)


def _contains(outer: Array, inner: Array, tolerance: float) -> bool:
    return _are_all_near(_RowIndex([outer], [tolerance]).nearest(inner, tolerance)[0])


class Locator:
    """Aligns a run with another. Each has a tolerance for each of its nodes."""

    def __init__(
        self, run: Run, tolerances: list[float], other: Run, other_tolerances: list[float]
    ) -> None:
        self._run, self._tolerances, self._other = run, tolerances, other
        sketched = [
            (each.sketch, tolerance, node)
            for node, tolerance in zip(other.nodes, other_tolerances, strict=True)
            for each in node.rows
            if len(each.sketch)
        ]
        self._index = _RowIndex([x[0] for x in sketched], [x[1] for x in sketched])
        self._owner_nodes = [x[2] for x in sketched]
        self._matched_outputs = functools.cache(self._find_matched_outputs)

    def find_culprit(self, wrong: list[int]) -> int | None:
        """Return the node at which the run diverges, given the nodes that wrote wrong results."""
        suspects = self._without_later_match()
        culprit = self._first_feeding(wrong, suspects)
        if culprit is None:
            unmatched = [each for each in wrong if not self.matches(each)]
            return self._start_of_mismatch(unmatched or wrong[-1:], None)
        # Wrong tokens have come from an earlier pass, which may feed the result in no other way.
        while (
            earlier := self._first_feeding(self._behind_integers(culprit), suspects)
        ) is not None:
            culprit = earlier
        return self._start_of_mismatch([culprit], _NEAR_MISS)

    def _without_later_match(self) -> set[int]:
        """The dataflow is cut at integers, since equal tokens would make everything match again."""
        cleared, suspects = set[int](), set[int]()
        for position, node in reversed(list(enumerate(self._run.nodes))):
            if position in cleared or self._matched_outputs(position, 0.0):
                cleared.update(node.parents)
            if position not in cleared and _is_suspect(node) and not self.matches(position):
                suspects.add(position)
        return suspects

    def _first_feeding(self, starts: list[int], suspects: set[int]) -> int | None:
        return next(
            (each for each in ancestors(self._run.nodes, starts, False) if each in suspects), None
        )

    def _behind_integers(self, position: int) -> list[int]:
        """Return the activations from which a node's integer inputs were computed."""
        found, seen, waiting = [], set[int](), list(self._run.nodes[position].integer_parents)
        while waiting:
            if (each := waiting.pop()) not in seen:
                seen.add(each)
                found += self._run.nodes[each].parents
                waiting += self._run.nodes[each].integer_parents
        return found

    def _start_of_mismatch(self, starts: list[int], tolerance: float | None) -> int | None:
        """Go back through unmatched inputs. With a tolerance, only through those that nearly match.

        A later match can hide a small error, as when a softmax damps the error of its scores.
        """
        position = min(starts, default=None)
        while position is not None:
            earlier = [
                each
                for each in self._run.nodes[position].parents
                if self._run.nodes[each].can_be_blamed and not self.matches(each)
                if tolerance is None or self.matches(each, tolerance)
            ]
            if not earlier:
                break
            position = min(earlier)
        return position

    def matches(self, position: int, least_tolerance: float = 0.0) -> bool:
        """Whether a node's largest output matches. A norm's mean may match despite a wrong norm."""
        sizes = [each.output_size for each in self._run.nodes[position].rows]
        return max(sizes, default=0) in self._matched_outputs(position, least_tolerance)

    def _find_matched_outputs(self, position: int, least_tolerance: float) -> set[int]:
        """Return the sizes of the outputs that match, or that split into views which all do."""
        tolerance, matched = max(self._tolerances[position], least_tolerance), set[int]()
        covered: Counter[tuple[int, int]] = Counter()
        for each in self._run.nodes[position].rows:
            is_open = each.output_size not in matched and len(each.sketch)
            if is_open and self._sketch_matches(each.sketch, tolerance):
                covered[each.output_size, each.width] += each.size
                if covered[each.output_size, each.width] >= each.output_size:
                    matched.add(each.output_size)
        return matched

    def _sketch_matches(self, sketch: Array, tolerance: float) -> bool:
        if not self._has_surplus_rows and self._index.lacks_largest_row(sketch, tolerance):
            return False
        distances, owners = self._index.nearest(sketch, tolerance)
        if _are_all_near(distances):
            return True
        if not self._has_surplus_rows:
            return False
        tolerances, sketches = self._index.tolerances, self._index.sketches
        return any(
            _contains(sketch, sketches[each], max(tolerance, tolerances[each]))
            for each in _most_common(owners[distances <= 1])
        )

    @functools.cached_property
    def _has_surplus_rows(self) -> bool:
        """Whether this run computes more rows than the other, as a padded batch does than one row.

        Only then does a tensor also match by containing all of one of the other run's. Otherwise a
        tensor that is wrong at late positions would match the first step of a cached decoding.
        """
        misses = 0
        for node, tolerance in zip(self._run.nodes, self._tolerances, strict=True):
            if not node.rows or not len(sketch := _own_rows(node)):
                continue
            distances, owners = self._index.nearest(sketch, tolerance)
            is_near = distances <= 1
            misses = 0 if is_near.any() else misses + 1
            if misses > _MOST_MISSES:
                break
            if is_near.any() and not _are_all_near(distances):
                own = _rows_at(self._run.nodes, node)
                return any(
                    self._holds_line(own, x, tolerance) for x in _most_common(owners[is_near])
                )
        return False

    def _holds_line(self, rows: Array, owner: int, tolerance: float) -> bool:
        theirs = _rows_at(self._other.nodes, self._owner_nodes[owner])
        return _contains(rows, theirs, max(tolerance, self._index.tolerances[owner]))


def _is_suspect(node: Node) -> bool:
    """A node with no sketch has made only masks or constant rows."""
    return node.can_be_blamed and bool(node.rows)


def _own_rows(node: Node) -> Array:
    return max(node.rows, key=lambda each: each.size).sketch


def _most_common(owners: Array) -> Any:
    values, counts = np.unique(owners, return_counts=True)
    return values[np.argsort(-counts, kind="stable")[:_OWNERS_TRIED]]


def _rows_at(nodes: Iterable[Node], like: Node) -> Array:
    """Return the rows of all calls on one line of one scope, such as all steps of a decoding."""
    return np.concatenate([_own_rows(x) for x in nodes if x.site == like.site and x.rows])
