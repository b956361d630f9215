"""Checks that results do not depend on where and how the inputs lie in memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ops.casting import Array
from pynative.debug.check.case import Case, Results
from pynative.debug.check.comparing import Comparer

Run = Callable[[Case, Sequence[Any]], Results]
"""Gives a case's results, or its gradients, for one value of each operand."""


def _room(shape: Sequence[int], like: Array) -> Array:
    """New memory with a margin on each side, where a kernel that ignores strides does no harm."""
    return np.zeros((3, *shape), like.dtype)[1]  # type: ignore[no-any-return]


def _filled(view: Array, array: Array) -> Array:
    view[...] = array
    return view


def _stored_in_order(array: Array, order: Sequence[int]) -> Array:
    room = _room([array.shape[axis] for axis in order], array)
    return _filled(room.transpose(np.argsort(order)), array)


def _with_gaps(array: Array) -> Array:
    return _filled(_room((*array.shape, 2), array)[..., 0], array)


def _cut_from_larger(array: Array) -> Array:
    room = _room((*array.shape[:-1], array.shape[-1] + 1), array)
    return _filled(room[..., 1:], array)


def _broadcast(array: Array, axis: int) -> Array:
    """The first slice along an axis, repeated with a stride of 0."""
    first = _filled(_room(array.shape, array), array)[(slice(None),) * axis + (slice(1),)]
    return np.broadcast_to(first, array.shape)


_LAYOUTS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    # For each layout, the least rank at which it is new, and the function that makes it.
    "in Fortran order": (2, lambda x: _stored_in_order(x, range(x.ndim)[::-1])),
    "transposed": (3, lambda x: _stored_in_order(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])),
    "permuted": (3, lambda x: _stored_in_order(x, [1, 0, *range(2, x.ndim)])),
    "at an offset": (1, lambda x: _filled(_room(x.shape, x), x)),
    "reversed": (1, lambda x: _filled(np.flip(_room(x.shape, x)), x)),
    "with gaps": (1, _with_gaps),
    "cut from a larger array": (2, _cut_from_larger),
    "broadcast along the first axis": (1, lambda x: _broadcast(x, 0)),
    "broadcast along the last axis": (2, lambda x: _broadcast(x, x.ndim - 1)),
}


def layout_problems(comparer: Comparer, run: Run) -> Iterator[str]:
    """Give each input alone, and all together, each layout. Describe the first that matters."""
    case = comparer.case
    contiguous = run(case, case.tensors())
    for layout, (least_rank, lay_out) in _LAYOUTS.items():
        repeats = layout.startswith("broadcast")
        positions = [
            i
            for i, array in case.arrays.items()
            if array.ndim >= least_rank and not (repeats and i in case.written_positions)
        ]
        for chosen in [[i] for i in positions] + [positions] * (len(positions) > 1):
            arrays = {i: lay_out(case.values[i]) for i in chosen}
            same = case.replaced({i: x.copy() for i, x in arrays.items()}) if repeats else case
            try:
                expected = run(same, same.tensors()) if repeats else contiguous
            except Exception:  # The repeated values may lie outside the op's domain.
                continue
            who = case.operands[chosen[0]].name if len(chosen) == 1 else "all inputs"
            for problem in _compared(comparer._replace(case=same), run, arrays, expected):
                yield f"with {who} {layout}, {problem}"
                return


def _compared(
    comparer: Comparer, run: Run, arrays: dict[int, Array], expected: Results
) -> Iterator[str]:
    try:
        actual = run(comparer.case, comparer.case.tensors(arrays))
    except Exception as error:
        yield f"it raised {error!r}"
    else:
        yield from comparer.differences(actual, expected)


def as_matrices(case: Case) -> Case:
    """Stack a sample of vectors if the op takes that, since a vector cannot be transposed."""
    op, arrays = case.op, case.arrays.values()
    # A kernel may happen to run on a stack of its weights, which its other options do not expect.
    is_meant = case.broadcasts or (op.infer and len(arrays) == 1)
    if any(each.ndim > 1 for each in arrays) or ((op.grad or op.whole_axes) and not is_meant):
        return case
    stacked = case.mapped(lambda x: np.stack([x, x]) if x.ndim else x)
    return case if stacked.outcome is None else stacked


def aliasing_problems(comparer: Comparer) -> Iterator[str]:
    """Pass one tensor for two inputs, and compare with two equal tensors."""
    case = comparer.case
    written = case.written_positions
    pairs = itertools.combinations(case.arrays.items(), 2)
    for (i, first), (j, second) in itertools.islice(pairs, 64):  # A sequence may be long.
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            continue
        # No result is right if an op that writes several inputs gets one of them twice.
        is_written = bool({i, j} & written)
        equal = case.replaced({j: first})
        if (is_written and len(written) > 1) or equal.outcome is None:
            continue
        tensors = equal.tensors()
        tensors[j] = tensors[i]
        where = f"with one tensor for {case.operands[i].name} and {case.operands[j].name}"
        try:
            actual = equal.results(tensors)
        except Exception as error:
            # A kernel may refuse to write memory that it also reads.
            if not (is_written and isinstance(error, ValueError)):
                yield f"{where}, it raised {error!r}"
            continue
        for problem in comparer._replace(case=equal).differences(actual, equal.outcome):
            yield f"{where}, {problem}"
            return
