"""Creation, chunk by chunk: each block is made from its position in the whole."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from ops.casting import Array, cast
from ops.dtype import Number
from ops.library import creation, fft
from pynative.backend.dask.dask_call import DaskCall, LoweringRule, Task
from pynative.backend.dask.free_axes import along_free_axes
from pynative.backend.dask.graphs import (
    Chunks,
    Shape,
    converted,
    even_chunks,
    from_tasks,
    operand,
    starts_of,
)


def contiguous_chunks(shape: Shape, most: int) -> Chunks:
    """Chunks of up to ``most`` elements, each of which is contiguous in C order."""
    return tuple(
        even_chunks(size, max(most // max(math.prod(shape[axis + 1 :]), 1), 1))
        for axis, size in enumerate(shape)
    )


def chunk_size(dtype: np.dtype[Any]) -> int:
    """Dask's ``array.chunk-size``, in elements."""
    return int(parse_bytes(dask.config.get("array.chunk-size"))) // dtype.itemsize


def default_chunks(shape: Shape, dtype: np.dtype[Any]) -> Chunks:
    """Whole rows, as many as a chunk holds."""
    return contiguous_chunks(shape, chunk_size(dtype))


def from_positions(task: Task, chunks: Chunks, dtype: Any, *inputs: da.Array) -> da.Array:
    """Each block is ``task(starts, shape, *blocks)``. An input is 0-d, or has these chunks."""
    starts = list(map(starts_of, chunks))

    def arguments(index: Shape) -> list[Any]:
        place = [tuple(map(operator.getitem, table, index)) for table in (starts, chunks)]
        return [*place, *((each.name, *index[: each.ndim]) for each in inputs)]

    return from_tasks(task, chunks, dtype, arguments, *inputs)


def _full_block(starts: Shape, shape: Shape, value: Array) -> Array:
    return np.full(shape, value)


def filled(value: da.Array, chunks: Chunks) -> da.Array:
    """A 0-d array, repeated."""
    return from_positions(
        Task(_full_block, "full", "", is_builtin=True), chunks, value.dtype, value
    )


def _full(call: DaskCall) -> da.Array:
    """The op makes one element. ``zeros_like`` and its kin follow the chunks of x."""
    if "x" not in call.values:
        return filled(along_free_axes(call.altered(shape=())).result, _chunks_for(call))
    if "fill_value" in call.values:
        value = converted(call, operand(call, 1), call.out.dtype)
    else:
        value = da.from_array(np.array(call.plan.op.name == "ones_like", call.out.dtype.dtype), ())
    return filled(value, call["x"].chunks if isinstance(call["x"], da.Array) else ())


def _chunks_for(call: DaskCall) -> Chunks:
    return default_chunks(call.out.shape, call.out.dtype.dtype)


def _range_block(part: Callable[..., Array], starts: Shape, shape: Shape) -> Array:
    return part(range(starts[0], starts[0] + shape[0]))


def _vector(part: Callable[..., Array], call: DaskCall) -> da.Array:
    """``part`` gives the elements in a range of indices."""
    attributes = {name: value for name, value in call.values.items() if name != "device"}
    task = call.task(partial(_range_block, partial(part, **attributes)))
    return from_positions(task, _chunks_for(call), call.out.dtype.dtype)


def _eye_block(k: int, dtype: Number, starts: Shape, shape: Shape) -> Array:
    (top, left), (height, width) = starts, shape
    return creation.eye.kernel(height, width, k=min(k + top - left, width), dtype=dtype)


def _eye(call: DaskCall) -> da.Array:
    task = call.task(partial(_eye_block, call["k"], call["dtype"]))
    return from_positions(task, _chunks_for(call), call.out.dtype.dtype)


def _random_block(
    draw: Callable[..., Any], seed: list[int], dtype: Number, starts: Shape, shape: Shape
) -> Array:
    source = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=starts))
    return cast(np.asarray(draw(source, shape)), dtype)


def drawn(name: str, draw: Callable[..., Any], source: Any, shape: Shape, dtype: Number) -> Any:
    """Random values, with a stream for each chunk. None if one chunk holds them all."""
    chunks = default_chunks(shape, dtype.dtype)
    if all(len(each) == 1 for each in chunks):
        return None
    seed = source.integers(1 << 63, size=2).tolist()
    task = Task(partial(_random_block, draw, seed, dtype), name, "", is_builtin=True)
    return from_positions(task, chunks, dtype.dtype)


_FILLED = "zeros ones empty full zeros_like ones_like empty_like full_like"
LOWERING_RULES: dict[str, LoweringRule] = {
    **dict.fromkeys(_FILLED.split(), _full),
    "arange": partial(_vector, creation.arange_part),
    "linspace": partial(_vector, creation.linspace_part),
    "fft.fftfreq": partial(_vector, partial(fft.frequencies, is_two_sided=True)),
    "fft.rfftfreq": partial(_vector, partial(fft.frequencies, is_two_sided=False)),
    "eye": _eye,
}
