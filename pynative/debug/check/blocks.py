"""Checks ``elementwise=`` and ``whole_axes=``: a call in blocks must equal the whole call."""

import itertools
from collections.abc import Iterator

import numpy as np

from ops.casting import Array
from ops.whole_axes import free_axes
from pynative.debug.check.case import Case, Results
from pynative.debug.check.comparing import Comparer, Tolerance

Axes = dict[int, int]
"""One free axis of a call: its number in each tensor that has it, by the tensor's position."""


def block_problems(case: Case, tolerance: Tolerance) -> Iterator[str]:
    """Cut the call along each axis that the definition leaves free."""
    op = case.op
    if not (op.elementwise or op.whole_axes) or op.any_format:
        return
    claim = "elementwise=True" if op.elementwise else "whole_axes"
    for axes in _free_axes(case):
        whole = _lengthened(case, axes).with_distinct_values()
        cut = {i: axis for i, axis in axes.items() if whole.values[i].shape[axis] > 1}
        # An input that is written must be cut too, or several blocks would write it.
        written = case.written_positions
        if not cut or written - set(cut) or whole.outcome is None:
            continue
        i, axis = next(iter(cut.items()))
        where = f"{claim} lets axis {axis} of {case.operands[i].name} be cut into blocks, but then"
        try:
            actual = _in_blocks(whole, cut, whole.outcome)
        except Exception as error:
            yield f"{where} it raised {error!r}"
            return
        comparer = Comparer(whole, tolerance, "one call", Case.results)
        for difference in comparer.differences(actual, whole.outcome):
            yield f"{where} {difference}"
            return


def _free_axes(case: Case) -> list[Axes]:
    """The free axes of the inputs broadcast together, so they are matched from the end."""
    info, found = case.predicted, dict[int, Axes]()
    for i, axes in enumerate(free_axes(case.op, info.inputs, info.attrs)):
        for from_end, axis in enumerate(reversed(axes)):
            found.setdefault(from_end, {})[i] = axis
    return list(found.values())


def _lengthened(case: Case, axes: Axes) -> Case:
    """The case with a free axis of size 1, such as a batch of one, repeated so it can be cut."""
    if any(case.values[i].shape[axis] != 1 for i, axis in axes.items()):
        return case
    return case.replaced({i: np.repeat(case.values[i], 4, axis) for i, axis in axes.items()})


def _in_blocks(case: Case, axes: Axes, whole: Results) -> Results:
    sizes = {case.values[i].shape[axis] for i, axis in axes.items()}
    if len(sizes) > 1:
        raise ValueError("the free axes of the inputs do not broadcast together")
    (size,) = sizes
    blocks = []
    for start, stop in itertools.pairwise(sorted({0, 1, size // 2 | 1, size})):
        parts = {i: case.values[i].take(range(start, stop), axis) for i, axis in axes.items()}
        blocks.append(case.replaced(parts).results())
    return {name: _joined(name, [x[name] for x in blocks], whole[name]) for name in whole}


def _joined(name: str, blocks: list[Array], whole: Array) -> Array:
    sizes = zip(blocks[0].shape, whole.shape, strict=False)
    shortened = [axis for axis, (part, size) in enumerate(sizes) if part != size]
    if not whole.size:
        return whole
    if len(shortened) != 1:
        raise ValueError(f"the axis that is cut is not one axis of {name}")
    return np.concatenate(blocks, shortened[0])
