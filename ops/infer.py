"""Inference rules and checks that ops share. None stands for an unknown size or rank."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ops.dtype import Number, bool_, real_part
from ops.errors import AxisError, DispatchTypeError, DispatchValueError, listed, shown
from ops.spec import MAX_RANK, Shape, Size, TensorSpec, shape_text, spec_of

Axes = int | tuple[int, ...] | None


def broadcast(*specs: Any, result_dtype: Number | None = None) -> TensorSpec:
    """The inputs' common shape, with the dtype that promotion gives. Absent inputs are skipped."""
    first = specs[0] if specs else None
    if type(first) is not TensorSpec:
        tensors = tensors_in(specs)
        if not tensors:
            raise DispatchValueError(
                "its inputs must hold at least one tensor, to take a shape from."
            )
        first = tensors[0]
    shape, dtype = first.shape, result_dtype or first.dtype
    for spec in specs:
        if spec is not first:
            members = (spec,) if type(spec) is TensorSpec else tensors_in([spec])
            for each in members:
                if each.shape != shape and each.shape != ():
                    shape = broadcast_shapes(shape, each.shape)
    if shape != first.shape:
        return spec_of(shape, dtype)
    return first if dtype is first.dtype else first.with_dtype(dtype)


def infer_predicate(*specs: TensorSpec) -> TensorSpec:
    """The common shape, as bool."""
    return broadcast(*specs, result_dtype=bool_)


def infer_real_valued(x: TensorSpec) -> TensorSpec:
    """The same shape, with a complex dtype taken to that of its parts."""
    return spec_of(x.shape, real_part(x.dtype))


def infer_along_axis(x: TensorSpec, axis: Axes) -> TensorSpec:
    """Check that the axis or axes exist, and return the shape and dtype of x."""
    if x.shape is not None:
        checked_axes(axis, len(x.shape))
    return spec_of(x.shape, x.dtype)


def tensors_in(inputs: Iterable[Any]) -> list[TensorSpec]:
    """The specs among inputs, those inside sequences too."""
    found = []
    for each in inputs:
        if isinstance(each, TensorSpec):
            found.append(each)
        elif isinstance(each, tuple):
            found += tensors_in(each)
    return found


def broadcast_shapes(a: Shape | None, b: Shape | None) -> Shape | None:
    """NumPy's broadcast. An unknown size with a known size other than 1 gives the known size."""
    if a is None or b is None:
        return None
    longer, shorter = (a, b) if len(a) >= len(b) else (b, a)
    sizes = list(longer)
    for axis, n in enumerate(shorter, len(longer) - len(shorter)):
        m = sizes[axis]
        if m == 1 or (m is None and n != 1):
            sizes[axis] = n
        elif n not in (1, m, None):
            raise DispatchValueError(
                f"cannot broadcast {shape_text(a)} with {shape_text(b)}: "
                f"sizes {m} and {n} must be equal, or one must be 1."
            )
    return tuple(sizes)


def check_fits(name: str, shape: Shape | None, target: Shape | None) -> None:
    """Refuse an input that does not broadcast to ``target`` without enlarging it."""
    if shape is None or target is None:
        return
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(n not in (1, m, None) and m is not None for n, m in pairs):
        raise DispatchValueError(
            f"{name} has shape {shape_text(shape)}, "
            f"which does not broadcast to {shape_text(target)}."
        )


def same_size(what: str, *sizes: Size) -> Size:
    """The one size that all of ``sizes`` must be. ``what`` names them in the error."""
    if not isinstance(what, str):
        raise DispatchTypeError(f"same_size: what must name the sizes, and is {shown(what)}.")
    known = [size for i, size in enumerate(sizes) if size is not None and size not in sizes[:i]]
    if len(known) > 1:
        raise DispatchValueError(f"{what} must be equal, not {listed(known, 'and')}.")
    return known[0] if known else None


def shape_of_rank(name: str, spec: TensorSpec, *ranks: int) -> Shape:
    """The shape of an input that must have one of ``ranks``. An unknown rank takes the first."""
    if not ranks:
        raise DispatchTypeError("shape_of_rank: give at least one rank.")
    if spec.shape is None:
        return (None,) * ranks[0]
    if len(spec.shape) not in ranks:
        raise DispatchValueError(
            f"{name} must have rank {listed(sorted(ranks))}, not {len(spec.shape)}."
        )
    return spec.shape


def check_min_rank(name: str, spec: TensorSpec, least: int) -> None:
    """Refuse an input of too low a rank."""
    if spec.shape is not None and len(spec.shape) < least:
        raise DispatchValueError(f"{name} must have rank {least} or more, not {len(spec.shape)}.")


def checked_shape(shape: int | Sequence[int], name: str = "shape") -> tuple[int, ...]:
    """Check a shape given as an attribute: no negative size, and not too large to address."""
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    if min(sizes, default=0) < 0:
        raise DispatchValueError(f"{name} {shown(shape)} has a negative size.")
    if len(sizes) > MAX_RANK:
        raise DispatchValueError(f"{name} has {len(sizes)} axes, and the limit is {MAX_RANK}.")
    # 2**59 elements of complex128 are 2**63 bytes. Sizes of 0 do not count.
    if math.prod(filter(None, sizes)) >= 2**59:
        raise DispatchValueError(f"{name} {shown(shape)} is too large for any memory.")
    return sizes


def checked_axis(axis: int, rank: int | None, name: str = "axis") -> int:
    """Check that an axis is in range, and count it from the front, unless the rank is unknown."""
    if rank is None:
        return axis
    if not -rank <= axis < rank:
        valid = f"It must be from {-rank} to {rank - 1}." if rank else "A 0-d tensor has no axes."
        raise AxisError(f"{name} {shown(axis)} is out of range for rank {rank}. {valid}")
    return axis % rank


def checked_axes(axes: Axes, rank: int, name: str = "axis") -> tuple[int, ...]:
    """Like ``checked_axis``, for several axes, which must be distinct. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    if isinstance(axes, int):
        return (checked_axis(axes, rank, name),)
    found = tuple([checked_axis(axis, rank, name) for axis in axes])
    if len(set(found)) < len(found):
        raise DispatchValueError(f"{name} {axes} names an axis twice.")
    return found


def reduced_shape(shape: Shape | None, axis: Axes, keepdims: bool) -> Shape | None:
    """The shape that a reduction leaves."""
    if shape is None:
        return () if axis is None and not keepdims else None
    axes = checked_axes(axis, len(shape))
    if keepdims:
        return tuple([1 if i in axes else size for i, size in enumerate(shape)])
    return tuple([size for i, size in enumerate(shape) if i not in axes])


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    """``shape`` with another size along one axis, which is counted from the front."""
    return (*shape[:axis], size, *shape[axis + 1 :])
