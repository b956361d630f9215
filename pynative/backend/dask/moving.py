"""Views, joins and other moves, as Dask's own graphs between our casts."""

import itertools
import math
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from ops.casting import Array
from ops.library._grad import along
from ops.registry import get_op_def
from pynative.backend.dask.creating import chunk_size, contiguous_chunks, from_positions
from pynative.backend.dask.dask_call import DaskCall, LoweringRule
from pynative.backend.dask.free_axes import along_free_axes
from pynative.backend.dask.graphs import (
    Shape,
    aligned,
    blockwise,
    converted,
    from_tasks,
    operand,
    rechunked,
)


def _by_own_kernel(call: DaskCall) -> Any:
    """For a kernel that only calls what Dask's arrays have too."""
    args, kwargs = call.plan.op.arrange([operand(call), *list(call.values.values())[1:]])
    return call.plan.op.kernel(*args, **kwargs)


def _reshape_block(block: Array, *shape: int) -> Array:
    return block.reshape(shape)


def reshaped(call: DaskCall, x: da.Array, shape: Shape) -> da.Array:
    """Reshape by way of a vector of contiguous blocks, since Dask rejects uneven splits."""
    if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        bare = x[tuple(0 if n == 1 else slice(None) for n in x.shape)]
        return bare[tuple(None if n == 1 else slice(None) for n in shape)]
    most = math.prod(x.chunksize)
    if any(len(own) > 1 for own in x.chunks[1:]):
        x = rechunked(x, contiguous_chunks(x.shape, most))
    keys, sizes = list(np.ndindex(x.numblocks)), _block_sizes(x.chunks)
    task = call.task(_reshape_block)
    vector = from_tasks(task, (sizes,), x.dtype, lambda i: [(x.name, *keys[i[0]]), -1], x)

    chunks = contiguous_chunks(shape, most)
    vector, counts = rechunked(vector, [_block_sizes(chunks)]), list(map(len, chunks))

    def arguments(index: Shape) -> list[Any]:
        key = vector.name, int(np.ravel_multi_index(index, counts))
        return [key, *(own[i] for own, i in zip(chunks, index, strict=True))]

    return from_tasks(call.task(_reshape_block), chunks, x.dtype, arguments, vector)


def _block_sizes(chunks: tuple[Shape, ...]) -> Shape:
    return tuple(map(math.prod, itertools.product(*chunks)))


def _reshape(call: DaskCall) -> da.Array:
    return reshaped(call, operand(call), call.out.shape)


def _operands(call: DaskCall) -> list[da.Array]:
    return [operand(call, i) for i in range(len(call.operands))]


def joined(arrays: list[da.Array], axis: int) -> da.Array:
    """Concatenate. The arrays are cut alike first, or Dask would warn as it did so."""
    arrays = [each for each in arrays if each.shape[axis]] or arrays[:1]
    axis, rank = axis % arrays[0].ndim, arrays[0].ndim
    labels = [[f"part {n}" if i == axis else i for i in range(rank)] for n in range(len(arrays))]
    return da.concatenate(aligned(arrays, labels)[0], axis)


def _concat(call: DaskCall) -> da.Array:
    if call["axis"] is None:
        return joined([reshaped(call, x, (x.size,)) for x in _operands(call) if x.size], 0)
    return joined(_operands(call), call["axis"])


def _stack(call: DaskCall) -> da.Array:
    return joined([np.expand_dims(each, call["axis"]) for each in _operands(call)], call["axis"])


def _broadcast_to(call: DaskCall) -> da.Array:
    """The axes that are stretched are cut, so that the next op makes no huge block."""
    shape = call.out.shape
    x = operand(call)
    x = x[(None,) * (len(shape) - x.ndim)]
    stretched = [size if own == 1 else 1 for size, own in zip(shape, x.shape, strict=True)]
    cuts = contiguous_chunks(tuple(stretched), chunk_size(x.dtype) // math.prod(x.chunksize))
    chunks = [
        cut if size == 1 else own for size, own, cut in zip(x.shape, x.chunks, cuts, strict=True)
    ]
    return da.broadcast_to(x, shape, tuple(chunks))


def _broadcast_arrays(call: DaskCall) -> tuple[da.Array, ...]:
    arrays = _operands(call)
    labels = [range(-each.ndim, 0) for each in arrays]
    arrays, chunks = aligned(arrays, labels)
    whole = tuple(chunks[label] for label in sorted(chunks, key=int))  # type: ignore[arg-type]
    return tuple(da.broadcast_to(each, call.out.shape, whole) for each in arrays)


def _meshgrid(call: DaskCall) -> tuple[da.Array, ...]:
    arrays = _operands(call)
    axes = list(range(len(arrays)))
    if call["indexing"] == "xy":
        axes[:2] = axes[:2][::-1]
    chunks = tuple(arrays[i].chunks[0] for i in axes)
    keys = [tuple(slice(None) if i == axis else None for i in range(len(axes))) for axis in axes]
    return tuple(
        da.broadcast_to(x[key], call.out.shape, chunks) for x, key in zip(arrays, keys, strict=True)
    )


def _roll(call: DaskCall) -> da.Array:
    x, shift, axis = operand(call), call["shift"], call["axis"]
    rolled = reshaped(call, x, (x.size,)) if axis is None else x
    axes = axis if isinstance(axis, tuple) else (axis or 0,)
    shifts = shift if isinstance(shift, tuple) else (shift,) * len(axes)
    for one, steps in zip(axes, shifts, strict=True):
        cut = -steps % rolled.shape[one]
        ends = [rolled[along(one, rolled.ndim, part)] for part in (slice(cut, None), slice(cut))]
        rolled = joined(ends, one)
    return reshaped(call, rolled, x.shape)


def _tile(call: DaskCall) -> da.Array:
    x, counts = operand(call), call["repetitions"]
    x = x[(None,) * (len(counts) - x.ndim)]
    for axis, count in enumerate(counts, -len(counts)):
        x = joined([x] * count, axis)
    return x


def _diff(call: DaskCall) -> Any:
    x, axis, names = operand(call), call["axis"], [each.name for each in call.plan.operands]
    if call["n"] == 0 or x.numblocks[axis] == 1:
        return along_free_axes(call)
    edge = tuple(1 if i == axis % x.ndim else size for i, size in enumerate(x.shape))
    given = dict(zip(names, _operands(call), strict=True))
    parts = [given[name] for name in ("prepend", "x", "append") if name in given]
    x = joined([each if each.ndim else da.broadcast_to(each, edge) for each in parts], axis)
    labels = [range(x.ndim)] * 2
    for _ in range(call["n"]):
        pair, _ = aligned([x[along(axis, x.ndim, part)] for part in np.s_[1:, :-1]], labels)
        x = blockwise(call.task(np.subtract), pair, labels, labels[0], pair[0].chunks, x.dtype)
    return converted(call, x, call.out.dtype)


def _triangle_block(name: str, k: int, starts: Shape, shape: Shape, block: Array) -> Array:
    return get_op_def(name).kernel(block, k=k + starts[-2] - starts[-1])  # type: ignore[no-any-return]


def _triangle(call: DaskCall) -> da.Array:
    x, task = operand(call), call.task(partial(_triangle_block, call.plan.op.name, call["k"]))
    return from_positions(task, x.chunks, x.dtype, x)


_VIEWS = "permute_dims matrix_transpose swapaxes moveaxis flip split unstack"
LOWERING_RULES: dict[str, LoweringRule] = {
    **dict.fromkeys(_VIEWS.split(), _by_own_kernel),
    **dict.fromkeys(["reshape", "expand_dims", "squeeze"], _reshape),
    **dict.fromkeys(["tril", "triu"], _triangle),
    "concat": _concat,
    "stack": _stack,
    "broadcast_to": _broadcast_to,
    "broadcast_arrays": _broadcast_arrays,
    "meshgrid": _meshgrid,
    "roll": _roll,
    "tile": _tile,
    "diff": _diff,
}
