"""These ops copy elements to new positions, as ``repeat``, ``roll``, ``tril`` and ``pad`` do."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError, shown
from ops.infer import (
    Axes,
    check_min_rank,
    checked_axis,
    checked_shape,
    same_size,
    shape_of_rank,
    with_size,
)
from ops.library import _direct
from ops.library._grad import Namespace, Spec, Tensor, grad_of_copy
from ops.library._rules import MOVING, Fill, as_fill
from ops.registry import Rules, builtin
from ops.spec import Size, TensorSpec, spec_of
from ops.whole_axes import along_axis

Counts = int | tuple[int, ...]


def _with_checked_shape(x: TensorSpec, sizes: list[Size] | tuple[Size, ...]) -> TensorSpec:
    checked_shape([size or 0 for size in sizes], "the result's shape")
    return x.with_shape(sizes)


def _infer_repeat(x: TensorSpec, repeats: Counts, axis: int | None) -> TensorSpec:
    counts = (repeats,) if isinstance(repeats, int) else repeats
    if min(counts, default=0) < 0:
        raise DispatchValueError(f"repeats {shown(repeats)} has a negative count.")
    checked_shape(max(counts, default=0), "repeats")
    shape = (x.size,) if axis is None else x.shape
    if shape is None:
        return x
    axis = checked_axis(axis or 0, len(shape))
    size = shape[axis]
    if len(counts) == 1:
        return _with_checked_shape(
            x, with_size(shape, axis, None if size is None else size * counts[0])
        )
    same_size("the length of repeats and the size of x along the axis", len(counts), size)
    return _with_checked_shape(x, with_size(shape, axis, sum(counts)))


@builtin(
    MOVING,
    infer=_infer_repeat,
    whole_axes=along_axis,
    grad={
        "x": lambda xp, g, x_spec, repeats, axis: grad_of_copy(
            xp, g, x_spec, lambda x: xp.repeat(x, repeats, axis=axis)
        )
    },
)
def repeat(x: In, repeats: Counts, /, *, axis: int | None = None) -> Array:
    """Each element repeated, by one count or by its own. With no axis, x is flattened first."""
    return x.repeat(np.asarray(repeats, np.intp), axis)


def _infer_tile(x: TensorSpec, repetitions: tuple[int, ...]) -> TensorSpec:
    checked_shape(repetitions, "repetitions")
    if x.shape is None:
        return x
    extra = len(repetitions) - len(x.shape)
    pairs = zip((1,) * extra + x.shape, (1,) * -extra + repetitions, strict=True)
    return _with_checked_shape(x, [None if size is None else size * count for size, count in pairs])


@builtin(
    MOVING,
    infer=_infer_tile,
    aliases=["Tile"],
    grad={
        "x": lambda xp, g, x_spec, repetitions: grad_of_copy(
            xp, g, x_spec, lambda x: xp.tile(x, repetitions)
        )
    },
)
def tile(x: In, repetitions: tuple[int, ...], /) -> Array:
    """x repeated whole along each axis. The shorter of the two shapes gets 1s in front."""
    return np.tile(x, repetitions)


def _infer_roll(x: TensorSpec, shift: Counts, axis: Axes) -> TensorSpec:
    axes = axis if isinstance(axis, tuple) else (axis,)
    if isinstance(shift, tuple):
        same_size("the lengths of shift and axis", len(shift), len(axes))
    for each in axes:
        if each is not None and x.shape is not None:
            checked_axis(each, len(x.shape))
    return x


def _grad_roll(xp: Namespace, g: Tensor, shift: Counts, axis: Axes) -> Tensor:
    back = -shift if isinstance(shift, int) else tuple(-each for each in shift)
    return xp.roll(g, back, axis=axis)


@builtin(MOVING, infer=_infer_roll, aliases=["Roll"], grad={"x": _grad_roll})
def roll(x: In, /, shift: Counts, *, axis: Axes = None) -> Array:
    """The elements moved along axes, and round from the end. With no axis, in flat order."""
    shifts = shift if isinstance(shift, tuple) else (shift,)
    if axis is None:
        return rolled(x.ravel(), shifts, (0,)).reshape(x.shape)
    axes = axis if isinstance(axis, tuple) else (axis,)
    return rolled(x, shifts if isinstance(shift, tuple) else shifts * len(axes), axes)


def rolled(x: Array, shifts: Sequence[int], axes: Sequence[int]) -> Array:
    """A copy of x, rolled along each axis by that axis's shift."""
    if not axes or not x.size:
        return x.copy()
    if x.size > _direct.SMALL:  # NumPy copies each element once, however many axes there are.
        return np.roll(x, [each % x.size for each in shifts], axes)
    for shift, axis in zip(shifts, axes, strict=True):
        before, cut = (slice(None),) * (axis % x.ndim), -shift % x.shape[axis]
        x = _direct.concatenate((x[(*before, slice(cut, None))], x[(*before, slice(cut))]), axis)
    return x


def _infer_triangle(x: TensorSpec) -> TensorSpec:
    """The same spec, for an op on the last two axes."""
    check_min_rank("x", x, 2)
    return x


TRIANGLE: Rules = {**MOVING, "infer": _infer_triangle}


def clamp_diagonal(x: Array, k: int) -> int:
    """Limit a diagonal's offset to just outside the matrix. A huge one overflows in NumPy."""
    return max(-x.shape[-2] - 1, min(k, x.shape[-1] + 1)) if k else 0


_small_triangle = _direct.cached(np.tri)


def _lower_triangle(x: Array, k: int) -> Array:
    """The mask of the elements of a matrix of x that are on or below the k-th diagonal."""
    rows, columns = x.shape[-2:]
    make = _small_triangle if rows * columns <= _direct.SMALL else np.tri
    return make(rows, columns, k, bool)


@builtin(TRIANGLE, aliases=["Tril"], grad={"x": lambda xp, g, k: xp.tril(g, k=k)})
def tril(x: In, /, *, k: int = 0) -> Array:
    """Each matrix with zeros above its k-th diagonal."""
    return _direct.where(_lower_triangle(x, clamp_diagonal(x, k)), x, np.zeros((), x.dtype))


@builtin(TRIANGLE, aliases=["Triu"], grad={"x": lambda xp, g, k: xp.triu(g, k=k)})
def triu(x: In, /, *, k: int = 0) -> Array:
    """Each matrix with zeros below its k-th diagonal."""
    return _direct.where(_lower_triangle(x, clamp_diagonal(x, k) - 1), np.zeros((), x.dtype), x)


Mode = Literal["constant", "reflect", "replicate", "circular"]
Widths = list[tuple[int, int]]
_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _pad_widths(pad: tuple[int, ...], rank: int) -> Widths:
    """(before, after) for each axis, first axis first."""
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise DispatchValueError(
            f"pad {shown(pad)} must hold two widths for each of up to {rank} axes."
        )
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


def _infer_pad(
    x: TensorSpec, pad: tuple[int, ...], mode: Mode, value: TensorSpec | None
) -> TensorSpec:
    if value is not None:
        shape_of_rank("value", value, 0)
        if mode != "constant":
            raise DispatchValueError(f"value is for the mode 'constant', not {mode!r}.")
    if x.shape is None:
        return x
    sizes: list[Size] = []
    for axis, (size, ends) in enumerate(zip(x.shape, _pad_widths(pad, len(x.shape)), strict=True)):
        if size is not None:
            kept = size + sum(min(each, 0) for each in ends)  # What cropping leaves.
            max_width = {
                "constant": math.inf,
                "reflect": max(size - 1, 0),
                "replicate": math.inf if size else 0,
                "circular": kept,
            }[mode]
            if kept < 0 or max(ends) > max_width:
                raise DispatchValueError(
                    f"pad {shown(ends)} is too wide for axis {axis} of x, of size {size}."
                )
        sizes.append(None if size is None else size + sum(ends))
    return _with_checked_shape(spec_of(None, x.dtype), sizes)


def _grad_pad(xp: Namespace, g: Tensor, x_spec: Spec, pad: tuple[int, ...], mode: Mode) -> Tensor:
    if mode == "constant":
        return xp.pad(g, tuple(-each for each in pad))
    return grad_of_copy(xp, g, x_spec, lambda x: xp.pad(x, pad, mode))


def _grad_pad_value(xp: Namespace, g: Tensor, x_spec: Spec, pad: tuple[int, ...]) -> Tensor:
    return xp.where(xp.pad(xp.ones(x_spec.shape, dtype=xp.bool), pad), 0, g)


@builtin(
    MOVING,
    infer=_infer_pad,
    whole_axes=lambda x, pad: tuple(
        i for i, ends in enumerate(_pad_widths(pad, x.ndim)) if any(ends)
    ),
    grad={"x": _grad_pad, "value": _grad_pad_value},
)
def pad(x: In, pad: tuple[int, ...], mode: Mode = "constant", value: Fill = None) -> Array:
    """x with widths (before, after) added to its last axis, then to the one before, and so on.

    A negative width crops. value is for the mode "constant", is by default 0, and takes the dtype
    of x.
    """
    if mode == "constant":
        shape, inner, kept = _constant_padding(x.shape, pad)
        if value is None:
            whole = np.zeros(shape, x.dtype)
        else:
            whole = _direct.filled(shape, as_fill("value", value, x))
        whole[inner] = x
        return whole[kept]
    widths = _pad_widths(pad, x.ndim)
    added = _added(widths)
    if mode == "circular":  # It wraps what is left after cropping. The others pad first.
        x = x[_cropping_key(x.shape, widths)]
        widths = added
    if x.size > _direct.SMALL:
        whole = np.pad(x, added, _NUMPY_MODES[mode])
    elif x.size:
        whole = _padded_by_take(x, added, mode)
    else:
        whole = np.zeros(_padded_shape(x.shape, added), x.dtype)
    return whole[_cropping_key(whole.shape, widths)]


def _padded_by_take(x: Array, widths: Widths, mode: Mode) -> Array:
    """``np.pad`` without its long set-up. This copies the elements once for each padded axis."""
    x = x.copy()
    for axis, (before, after) in enumerate(widths):
        if before or after:
            last = x.shape[axis] - 1
            places = np.arange(-before, last + 1 + after)
            if mode == "reflect":
                places = last - abs(last - abs(places))
            x = x.take(places, axis, None, "wrap" if mode == "circular" else "clip")
    return x


def _added(widths: Widths) -> Widths:
    return [(max(before, 0), max(after, 0)) for before, after in widths]


def _padded_shape(shape: tuple[int, ...], widths: Widths) -> tuple[int, ...]:
    return tuple(size + sum(ends) for size, ends in zip(shape, widths, strict=True))


def _cropping_key(shape: tuple[int, ...], widths: Widths) -> Any:
    """The key that leaves out the elements that negative widths remove."""
    ends = zip(shape, widths, strict=True)
    return (*(slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in ends), ...)


@_direct.cached
def _constant_padding(shape: tuple[int, ...], pad: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The shape before cropping, the key of the input in that shape, and the key that crops."""
    widths = _pad_widths(pad, len(shape))
    added = _added(widths)
    whole = _padded_shape(shape, added)
    inner = tuple(slice(a, a + size) for size, (a, _) in zip(shape, added, strict=True))
    return whole, inner, _cropping_key(whole, widths)
