"""Building Dask graphs: a function on matching blocks, and a tree that merges blocks."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from ops.casting import Array
from ops.dtype import Number, from_numpy
from pynative.backend.cpu.converting import cast_through
from pynative.backend.dask.dask_call import DaskCall, Task, new_name

Shape = tuple[int, ...]
Chunks = tuple[tuple[int, ...], ...]
Labels = Sequence[Hashable]
"""One for each axis. Axes of one label are cut alike, and an axis labelled None is not cut."""

_BRANCHES = 8  # How many blocks one task of a tree merges.


def from_tasks(
    task: Task, chunks: Chunks, dtype: Any, arguments: Callable[..., Any], *inputs: da.Array
) -> da.Array:
    """An array whose block at an index is ``task(*arguments(index))``, of keys and of numbers."""
    name, indices = task.name, itertools.product(*(range(len(each)) for each in chunks))
    tasks = {(name, *index): (task, *arguments(index)) for index in indices}
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=inputs)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def starts_of(chunks: tuple[int, ...]) -> list[int]:
    """Where each chunk of an axis starts, and then where the last one ends."""
    return list(itertools.accumulate(chunks, initial=0))


def even_chunks(size: int, most: int) -> tuple[int, ...]:
    """An axis in chunks of up to ``most``."""
    count, rest = divmod(size, most)
    return (most,) * count + ((rest,) if rest or not size else ())


def rechunked(x: da.Array, chunks: Sequence[tuple[int, ...]]) -> da.Array:
    """x in other chunks, by plain tasks, which a scheduler can run again if a worker is lost."""
    if tuple(chunks) == x.chunks:
        return x
    if not x.size:  # Dask would leave it as it is.
        return da.from_array(np.empty(x.shape, x.dtype), tuple(chunks), new_name("empty"))
    return x.rechunk(tuple(chunks), method="tasks")


def _chunks_with_whole_axes(x: da.Array, labels: Labels) -> list[tuple[int, ...]]:
    """Chunks with each unlabelled axis whole, and the others finer, so a block keeps its size."""
    chunks = [
        own if label is not None else (sum(own),)
        for own, label in zip(x.chunks, labels, strict=True)
    ]
    for axis, label in enumerate(labels):
        excess = math.prod(map(max, chunks)) / max(math.prod(x.chunksize), 1)
        if label is not None and excess > 1:
            chunks[axis] = even_chunks(x.shape[axis], max(int(max(chunks[axis]) / excess), 1))
    return chunks


def aligned(
    arrays: Sequence[da.Array], labels: Sequence[Labels]
) -> tuple[list[da.Array], dict[Hashable, tuple[int, ...]]]:
    """The arrays, cut wherever any is along the same label, and each label's chunks."""
    wanted = list(map(_chunks_with_whole_axes, arrays, labels))
    borders: dict[Hashable, set[int]] = {}
    for chunks, own_labels in zip(wanted, labels, strict=True):
        for own, label in zip(chunks, own_labels, strict=True):
            if label is not None:  # A size of 1 broadcasts, and has no say.
                borders.setdefault(label, set()).update(starts_of(own) if sum(own) != 1 else ())
    common = {
        label: tuple(np.diff(sorted(ends)).tolist()) or (1,) for label, ends in borders.items()
    }
    cut = []
    for x, own_labels in zip(arrays, labels, strict=True):
        pairs = zip(x.shape, own_labels, strict=True)
        cut.append(
            rechunked(x, [(n,) if label is None or n <= 1 else common[label] for n, label in pairs])
        )
    return cut, common


def blockwise(
    task: Task,
    arrays: Sequence[da.Array],
    labels: Sequence[Labels],
    out_labels: Labels,
    out_chunks: Chunks,
    dtype: Any,
) -> da.Array:
    """``task`` on matching blocks of ``aligned`` arrays. Labels not in the result are not cut."""
    fresh = (f"whole {i}" for i in itertools.count())

    def named(some: Labels) -> tuple[str, ...]:
        return tuple(next(fresh) if each is None else f"axis {each}" for each in some)

    def keys(index: tuple[int, ...]) -> list[Any]:
        at = dict(zip(out_labels, index, strict=True))
        found = []
        for x, own in zip(arrays, labels, strict=True):
            block = [at[label] if n > 1 else 0 for label, n in zip(own, x.numblocks, strict=True)]
            found.append((x.name, *block))
        return found

    # Dask fuses a new axis of size 1 wrongly with an axis that it is then broadcast along.
    if not arrays or (None, (1,)) in zip(out_labels, out_chunks, strict=True):
        return from_tasks(task, out_chunks, dtype, keys, *arrays)
    pairs = [each for x, own in zip(arrays, labels, strict=True) for each in (x, named(own))]
    out = named(out_labels)
    chunks = dict(zip(out, out_chunks, strict=True))
    return da.blockwise(
        task,
        out,
        *pairs,
        name=task.name,
        new_axes={name: chunks[name] for name, x in zip(out, out_labels, strict=True) if x is None},
        adjust_chunks=chunks,
        align_arrays=False,
        meta=np.empty((0,) * len(out), dtype),
    )


def _cast_block(dtypes: tuple[Number, ...], block: Array) -> Array:
    return cast_through(*dtypes)(block)


def converted(call: DaskCall, x: da.Array, *dtypes: Number) -> da.Array:
    """x cast through dtypes in turn."""
    chain = [each for each, _ in itertools.groupby([from_numpy(x.dtype), *dtypes])]
    if len(chain) == 1:
        return x
    task, axes = call.task(partial(_cast_block, tuple(chain))), range(x.ndim)
    return blockwise(task, [x], [axes], axes, x.chunks, chain[-1].dtype)


def operand(call: DaskCall, index: int = 0) -> da.Array:
    """An operand as the op's own kernel would get it. A number becomes 0-d."""
    x = call.operands[index]
    if not isinstance(x, da.Array):
        x = da.from_array(np.array(x), (), new_name("number"))
    # Dask's backward slices are wrong beside an empty chunk, and our trees have no use for one.
    x = rechunked(x, [tuple(filter(None, own)) or (0,) for own in x.chunks])
    return converted(call, x, *call.dtypes(index)[1:])


def merged(task: Task, states: da.Array, axis: int) -> da.Array:
    """One level of a tree: ``task`` merges each few neighbouring blocks along an axis."""
    blocks = range(states.numblocks[axis])
    groups = [blocks[start : start + _BRANCHES] for start in blocks[::_BRANCHES]]

    def keys(index: tuple[int, ...]) -> list[Any]:
        return [(states.name, *index[:axis], i, *index[axis + 1 :]) for i in groups[index[axis]]]

    chunks = (*states.chunks[:axis], (1,) * len(groups), *states.chunks[axis + 1 :])
    return from_tasks(task, chunks, states.dtype, keys, states)
