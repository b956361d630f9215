"""Products: the op on each pair of blocks, and a sum over those along the axes that it sums."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from ops.casting import Array, compute_dtype
from ops.library.einsum import parse_equation
from ops.library.products import paired_axes
from pynative.backend.cpu.numpy_call import Outcome
from pynative.backend.dask.dask_call import DaskCall, LoweringRule
from pynative.backend.dask.graphs import Labels, aligned, blockwise
from pynative.backend.dask.reducing import total


def _product_of_blocks(call: Callable[..., Outcome], summed: int, *blocks: Array) -> Array:
    result: Array = call(*blocks).result
    return result.reshape(result.shape + (1,) * summed)


def _contract(call: DaskCall, labels: list[Labels], out: Labels, merge: str = "sum") -> da.Array:
    """``labels`` are those of the operands. Those that ``out`` lacks are summed."""
    labels = [own for own, x in zip(labels, call.operands, strict=False) if isinstance(x, da.Array)]
    arrays, chunks = aligned(call.arrays, labels)
    summed = [label for label in chunks if label not in out and len(chunks[label]) > 1]
    part = call.altered(compute_dtype(call.out.dtype)) if summed else call
    task = call.task(partial(_product_of_blocks, part.on_blocks(), len(summed)))
    pairs = zip(out, call.out.shape, strict=True)
    out_chunks = (
        *((size,) if x is None else chunks[x] for x, size in pairs),
        *((1,) * len(chunks[x]) for x in summed),
    )
    products = blockwise(task, arrays, labels, [*out, *summed], out_chunks, part.out.dtype.dtype)
    if not summed:
        return products
    return total(call, products, tuple(range(len(out), products.ndim)), merge)


def _from_end(rank: int) -> list[Hashable]:
    """Labels under which axes broadcast."""
    return list(range(-rank, 0))


def _matmul(call: DaskCall) -> da.Array:
    a, b = call["x1"].ndim, call["x2"].ndim
    rows, columns = ["row"] * (a > 1), ["column"] * (b > 1)
    labels: list[Labels] = [
        [*_from_end(a - 2), *rows, "inner"],
        [*_from_end(b - 2), "inner", *columns],
    ]
    return _contract(call, labels, [*_from_end(max(a, b) - 2), *rows, *columns])


def _linear(call: DaskCall) -> da.Array:
    """With a bias, which must be added once, blocks hold the inner axis whole."""
    out, inner = _from_end(call.out.ndim), "inner" if call["bias"] is None else None
    bias = _from_end(np.ndim(call["bias"]))
    return _contract(call, [[*out[:-1], inner], [-1, inner], bias], out)


def _tensordot(call: DaskCall) -> da.Array:
    ranks = np.ndim(call["x1"]), np.ndim(call["x2"])
    labels: list[Any] = [
        [f"x{side + 1} {i}" for i in range(rank)] for side, rank in enumerate(ranks)
    ]
    for pair, (first, second) in enumerate(zip(*paired_axes(call["axes"], *ranks), strict=True)):
        labels[0][first] = labels[1][second] = pair
    return _contract(call, labels, [x for own in labels for x in own if isinstance(x, str)])


def _vecdot(call: DaskCall) -> da.Array:
    out = _from_end(call.out.ndim + 1)
    del out[call["axis"]]
    return _contract(call, [_from_end(each.ndim) for each in call.arrays], out)


def _einsum(call: DaskCall) -> da.Array:
    labels, out = parse_equation(call["equation"], tuple(map(np.ndim, call.operands)))
    return _contract(call, list(labels), out)


def _conv2d_weight_backward(call: DaskCall) -> da.Array:
    """Blocks hold whole images, and only the batch is summed."""
    return _contract(call, [["batch", None, None, None]] * 2, [None] * 4)


def _allclose(call: DaskCall) -> da.Array:
    return _contract(call, [_from_end(np.ndim(each)) for each in call.operands], [], merge="all")


LOWERING_RULES: dict[str, LoweringRule] = {
    "matmul": _matmul,
    "linear": _linear,
    "tensordot": _tensordot,
    "vecdot": _vecdot,
    "einsum": _einsum,
    "linalg.outer": lambda call: _contract(call, [["row"], ["column"]], ["row", "column"]),
    "conv2d_weight_backward": _conv2d_weight_backward,
    "allclose": _allclose,
}
