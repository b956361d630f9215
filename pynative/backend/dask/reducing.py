"""Reductions, scans and losses along axes that are cut.

A reduction gives each block a *state*, merges the states in a tree, and rounds only at the end.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from ops.casting import Array, cast, compute_dtype, upcast
from ops.dtype import Kind, Number, complex128, float64, from_numpy
from ops.infer import checked_axes
from ops.library import reductions
from ops.library._grad import along
from ops.library._summation import HEADROOM, count_along, scaled_up, without_overflow
from ops.library.losses import batch_size
from ops.library.scans import running_dtype
from ops.registry import get_op_def
from pynative.backend.dask.dask_call import DaskCall, LoweringRule
from pynative.backend.dask.free_axes import along_free_axes
from pynative.backend.dask.graphs import (
    Labels,
    aligned,
    blockwise,
    converted,
    from_tasks,
    merged,
    operand,
    starts_of,
)

Axes = tuple[int, ...]


def _if_axes_are_cut(rule: Callable[[DaskCall, da.Array, Axes], da.Array]) -> LoweringRule:
    """Use ``rule`` only if an axis is cut. Else the op's own kernel gives the CPU's bits."""

    def choose(call: DaskCall) -> Any:
        x = operand(call)
        axes = checked_axes(call["axis"], x.ndim) if x.ndim else ()
        if all(x.numblocks[axis] == 1 for axis in axes):
            return along_free_axes(call)
        return rule(call, x, axes)

    return choose


def _states(
    call: DaskCall, x: da.Array, axes: Axes, start: Callable[..., Any], *others: Any
) -> da.Array:
    """``start`` on each block. ``others`` are pairs of an array and its labels."""
    chunks = tuple((1,) * len(own) if i in axes else own for i, own in enumerate(x.chunks))
    arrays, labels = zip((x, range(x.ndim)), *others, strict=True)
    return blockwise(call.task(start), arrays, labels, range(x.ndim), chunks, x.dtype)


def _reduced(
    call: DaskCall,
    states: da.Array,
    axes: Axes,
    merge: Callable[..., Any],
    finish: Callable[[Any], Array] = np.asarray,
) -> da.Array:
    """The call's result: merge the states along ``axes``, and finish each state that is left."""
    for axis in axes:
        while states.numblocks[axis] > 1:
            states = merged(call.task(merge), states, axis)
    dropped = () if states.ndim == call.out.ndim else axes
    kept = [i for i in range(states.ndim) if i not in dropped]
    task = call.task(partial(_finish_block, finish, dropped, call.out.dtype))
    chunks = tuple(states.chunks[i] for i in kept)
    return blockwise(task, [states], [range(states.ndim)], kept, chunks, call.out.dtype.dtype)


def _finish_block(finish: Callable[[Any], Array], axes: Axes, dtype: Number, state: Any) -> Array:
    result = np.asarray(finish(state)).squeeze(axes)
    return cast(result.astype(compute_dtype(dtype).dtype), dtype)


def _by_kernel(name: str, axes: Axes, options: dict[str, Any], block: Array) -> Array:
    x, op = upcast(block), get_op_def(name)
    if "dtype" in op.by_name:
        options = {"dtype": from_numpy(x.dtype)}
    return np.asarray(op.kernel(x, axis=axes, keepdims=True, **options))


def _merge_by_kernel(name: str, options: dict[str, Any], *states: Array) -> Array:
    return _by_kernel(name, (0,), options, np.stack(states))[0, ...]


def total(call: DaskCall, x: da.Array, axes: Axes, name: str = "sum") -> da.Array:
    """The call's result, from partial results that a reduction merges along ``axes``."""
    return _reduced(call, x, axes, partial(_merge_by_kernel, name, {}))


def _in_parts(call: DaskCall, x: da.Array, axes: Axes) -> da.Array:
    """For a reduction of which the parts' results are reduced in the same way, or summed."""
    name, options = call.plan.op.name, {"ord": call["ord"]} if "ord" in call.values else {}
    if "dtype" in call.values:
        x = converted(call, x, call["dtype"])
    is_count = name == "count_nonzero" or options == {"ord": 0}
    merge = partial(_merge_by_kernel, "sum" if is_count else name, options)
    states = _states(call, x, axes, partial(_by_kernel, name, axes, options))
    return _reduced(call, states, axes, merge)


def _to_double(block: Array) -> Array:
    return cast(upcast(block), complex128 if block.dtype.kind == "c" else float64)


def _sums_of_block(axes: Axes, block: Array) -> Array:
    """The sum in double precision, stacked on the sum over ``HEADROOM``, which cannot overflow."""
    means = _to_double(np.asarray(reductions.unrounded_mean(block, axes, keepdims=True)))
    count: int = block.size // means.size
    return np.stack([means * count, means / HEADROOM * count])


def _quotient(count: int, state: Array) -> Array:
    sums, small_sums = state
    return np.where(np.isfinite(sums), sums / count, scaled_up(small_sums / count, HEADROOM))


def _mean_of(
    call: DaskCall, x: da.Array, axes: Axes, count: int, sums: Callable[..., Array] = _sums_of_block
) -> da.Array:
    """The sum along ``axes`` over a count, as the call's result."""
    states = _states(call, x, axes, partial(sums, axes))
    return _reduced(call, states, axes, partial(_fold, np.add), partial(_quotient, count))


def _mean(call: DaskCall, x: da.Array, axes: Axes) -> da.Array:
    return _mean_of(call, x, axes, count_along(x, axes))


_QUARTER = 0.25
"""Moments are those of this part of x, so that the distance between two elements is finite."""


class _Moments(NamedTuple):
    """The mean is ``origin + offset``. A standard deviation, unlike a variance, cannot overflow."""

    terms: int
    origin: Array
    """The mean, or one of the elements if the rounding of the mean would count as a deviation."""
    offset: Array
    std: Array


def _mean_and_std(x: Array, axes: Axes) -> Array:
    kernels = reductions.mean.kernel, reductions.std.kernel
    return np.stack([kernel(x, axis=axes, keepdims=True) for kernel in kernels])


def _moments(axes: Axes, block: Array) -> _Moments:
    x = _to_double(block)
    origin, std = _mean_and_std(x, axes) * _QUARTER
    offset = np.zeros_like(origin)
    needs_offset = (np.abs(origin) / reductions.HUGE_MEAN > std.real) | np.isinf(std)
    if needs_offset.any():
        first = x[tuple(slice(1 if i in axes else None) for i in range(x.ndim))] * _QUARTER
        about_first = first, *_mean_and_std(x * _QUARTER - first, axes)
        origin, offset, std = np.where(needs_offset, about_first, (origin, offset, std))
    return _Moments(x.size // origin.size, origin, offset, std.real)


def _merge_moments(a: _Moments, b: _Moments) -> _Moments:
    terms, shift = a.terms + b.terms, (b.origin - a.origin) + (b.offset - a.offset)
    share_a, share_b = a.terms / terms, b.terms / terms
    within = np.hypot(a.std * share_a**0.5, b.std * share_b**0.5)
    std = np.hypot(within, np.abs(shift) * (share_a * share_b) ** 0.5)
    std = np.where(np.isnan(a.std + b.std), np.nan, std)
    return _Moments(terms, a.origin, a.offset + shift * share_b, std)


def _fold(pairwise: Callable[[Any, Any], Any], *states: Any) -> Any:
    return reduce(pairwise, states)


def _finish_variance(correction: float, power: int, state: _Moments) -> Array:
    factor = state.terms / (state.terms - correction) if state.terms > correction else math.nan
    return scaled_up(state.std * factor**0.5, 1 / _QUARTER) ** power


def _variance(call: DaskCall, x: da.Array, axes: Axes) -> da.Array:
    states = _states(call, x, axes, partial(_moments, axes))
    finish = partial(_finish_variance, call["correction"], 2 if call.plan.op.name == "var" else 1)
    return _reduced(call, states, axes, partial(_fold, _merge_moments), finish)


def _extremes_of_block(
    name: str, axis: int | None, shape: Axes, block: Array, *starts: Array
) -> Any:
    """The extreme values, and their indices in the whole array."""
    x, offsets = upcast(block), [int(each[0]) for each in starts]
    places = getattr(x, name)(axis, keepdims=True)
    if axis is not None:
        return np.take_along_axis(x, places, axis), places + offsets[0]
    own = np.unravel_index(places, x.shape)
    return x[own], np.ravel_multi_index(tuple(map(np.add, own, offsets)), shape)


def _merge_extremes(
    name: str, a: tuple[Array, Array], b: tuple[Array, Array]
) -> tuple[Array, Array]:
    """NaN wins, and of equal values the first."""
    (value_a, index_a), (value_b, index_b) = a, b
    is_beyond = value_b > value_a if name == "argmax" else value_b < value_a
    a_is_nan, b_is_nan = value_a != value_a, value_b != value_b
    is_tied = (value_a == value_b) | (a_is_nan & b_is_nan)
    takes_b = np.where(is_tied, index_b < index_a, is_beyond | b_is_nan)
    return np.where(takes_b, value_b, value_a), np.where(takes_b, index_b, index_a)


def _arg_extremum(call: DaskCall, x: da.Array, axes: Axes) -> da.Array:
    name = call.plan.op.name
    starts = [(da.from_array(np.array(starts_of(x.chunks[i])[:-1]), 1), [i]) for i in axes]
    states = _states(
        call, x, axes, partial(_extremes_of_block, name, call["axis"], x.shape), *starts
    )
    merge = partial(_fold, partial(_merge_extremes, name))
    return _reduced(call, states, axes, merge, operator.itemgetter(1))


def _scan_block(
    ufunc: np.ufunc, axis: int, has_initial: bool, block: Array, before: Array | None = None
) -> Array:
    """A block's running results, which go on from the last of the block before."""
    terms = upcast(block)
    terms = terms.astype(running_dtype(from_numpy(terms.dtype)).dtype)
    if before is not None:
        first = terms[along(axis, terms.ndim, slice(1))]
        ufunc(before.take([-1], axis), first, out=first)
    elif has_initial:
        terms = np.insert(terms, 0, ufunc.identity, axis)
    return ufunc.accumulate(terms, axis, terms.dtype, out=terms)


def _scan(ufunc: np.ufunc, call: DaskCall, x: da.Array, axes: Axes) -> da.Array:
    (axis,), dtype, has_initial = axes, call["dtype"], call["include_initial"]
    x, task = converted(call, x, dtype), call.task(partial(_scan_block, ufunc, axis, has_initial))

    def keys(index: Axes) -> list[Any]:
        before = (task.name, *index[:axis], index[axis] - 1, *index[axis + 1 :])
        return [(x.name, *index), before] if index[axis] else [(x.name, *index)]

    first, *rest = x.chunks[axis]
    chunks = (*x.chunks[:axis], (first + has_initial, *rest), *x.chunks[axis + 1 :])
    running = from_tasks(task, chunks, running_dtype(dtype).dtype, keys, x)
    return converted(call, running, compute_dtype(dtype), dtype)


def _label_weights(ignore_index: int, labels: Array, weight: Array | None = None) -> Array:
    """What each item adds to the divisor of a mean. The loss checks the labels."""
    weights = 1.0 if weight is None else weight.take(labels.astype(np.intp), mode="clip")
    return np.where(labels != ignore_index, weights, 0).astype(np.float64)


def _divide(dtype: Number, summed: Array, divisor: Array) -> Array:
    return _finish_block(np.asarray, (), dtype, without_overflow(lambda x: x / divisor, summed))


def _weights_of_labels(call: DaskCall, axes: Axes) -> da.Array:
    inputs = [operand(call, 1)]
    labels: list[Labels] = [axes]
    if call["weight"] is not None:
        inputs.append(operand(call, 2))
        labels.append([None])
    inputs, _ = aligned(inputs, labels)
    task = call.task(partial(_label_weights, call["ignore_index"]))
    return blockwise(task, inputs, labels, axes, inputs[0].chunks, np.float64)


def _loss(call: DaskCall) -> Any:
    """Each item's loss, and then their sum or their mean."""
    if call["reduction"] == "none" or all(each.npartitions == 1 for each in call.arrays):
        return along_free_axes(call)
    losses = along_free_axes(call.altered(compute_dtype(call.out.dtype), reduction="none")).result
    axes = tuple(range(losses.ndim))
    if call["reduction"] == "sum":
        return _mean_of(call, losses, axes, 1)
    if call["reduction"] == "batchmean":
        return _mean_of(call, losses, axes, batch_size(operand(call)))
    if call.plan.op.name == "l1_loss" and call["weight"] is not None:
        weights = operand(call, 2)
    elif "ignore_index" in call.values and call.dtypes(1)[-1].category is not Kind.FLOAT:
        weights = _weights_of_labels(call, axes)
    else:
        return _mean_of(call, losses, axes, losses.size)

    count = 1 << losses.size.bit_length()  # Dividing by it is exact, and keeps both sums finite.
    in_float64 = call.altered(float64)
    sums = [_mean_of(in_float64, x, tuple(range(x.ndim)), count) for x in (losses, weights)]
    task = call.task(partial(_divide, call.out.dtype))
    return blockwise(task, sums, [(), ()], (), (), call.out.dtype.dtype)


def _difference(x: Array, target: Array) -> Array:
    return upcast(x) - upcast(target)


def _sums_of_squares(axes: Axes, block: Array) -> Array:
    state = _sums_of_block(axes, np.square(block))
    if np.isinf(state[1]).any():  # A square may overflow where the mean does not.
        state[1] = np.square(_to_double(block) / HEADROOM**0.5).sum()
    return state


def _mse_loss(call: DaskCall) -> Any:
    if call["reduction"] != "mean" or all(each.npartitions == 1 for each in call.arrays):
        return _loss(call)
    pair = [operand(call, 0), operand(call, 1)]
    labels = [range(-each.ndim, 0) for each in pair]
    pair, chunks = aligned(pair, labels)
    out, dtype = max(labels, key=len), compute_dtype(call.out.dtype).dtype
    out_chunks = tuple(chunks[label] for label in out)
    errors = blockwise(call.task(_difference), pair, labels, out, out_chunks, dtype)
    return _mean_of(call, errors, tuple(range(errors.ndim)), errors.size, _sums_of_squares)


_IN_PARTS = "sum prod max min any all count_nonzero logsumexp linalg.vector_norm"
_LOSSES = "cross_entropy nll_loss binary_cross_entropy_with_logits l1_loss huber_loss kl_div"
LOWERING_RULES: dict[str, LoweringRule] = {
    **dict.fromkeys(_IN_PARTS.split(), _if_axes_are_cut(_in_parts)),
    **dict.fromkeys(["var", "std"], _if_axes_are_cut(_variance)),
    **dict.fromkeys(["argmax", "argmin"], _if_axes_are_cut(_arg_extremum)),
    **dict.fromkeys(_LOSSES.split(), _loss),
    "mse_loss": _mse_loss,
    "mean": _if_axes_are_cut(_mean),
    "cumulative_sum": _if_axes_are_cut(partial(_scan, np.add)),
    "cumulative_prod": _if_axes_are_cut(partial(_scan, np.multiply)),
}
