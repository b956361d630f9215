"""The shape that an index selects, by NumPy's rules."""

from typing import Any

from ops.dtype import bool_
from ops.errors import DispatchIndexError, DispatchValueError, shown
from ops.infer import broadcast_shapes
from ops.spec import MAX_RANK, Shape, Size, TensorSpec, shape_text


def selected_shape(shape: Shape | None, key: tuple[Any, ...]) -> Shape | None:
    """The shape of ``x[key]``. The parts of the key are ints, slices, None, ``...`` and specs."""
    if sum(part is ... for part in key) > 1:
        raise DispatchIndexError("key may hold one ellipsis (...), not more.")
    arrays = [part for part in key if isinstance(part, TensorSpec)]
    if shape is None or any(each.shape is None for each in arrays):
        return None
    ellipsis_rank = len(shape) - sum(map(axes_indexed, key))
    if ellipsis_rank < 0:
        raise DispatchIndexError(
            f"key indexes {len(shape) - ellipsis_rank} axes, but x has {len(shape)}."
        )

    sizes: list[Size] = []  # From the basic parts.
    advanced_shape: Shape | None = ()  # From the arrays, which broadcast together.
    key_positions = []  # Where each array or int stands in the key.
    result_axes = []  # Where each stands among `sizes`.
    axis = 0
    for position, part in enumerate(key):
        taken = ellipsis_rank if part is ... else axes_indexed(part)
        covered = shape[axis : axis + taken]
        if part is None:
            sizes.append(1)
        elif part is ...:
            sizes += covered
        elif isinstance(part, slice):
            size = covered[0]
            if size:  # An unknown size stays unknown, and an empty axis stays empty.
                size = len(range(*part.indices(size)))
            sizes.append(size)
        else:
            key_positions.append(position)
            result_axes.append(len(sizes))
            advanced_shape = _broadcast_indices(
                advanced_shape, _advanced_index_shape(part, covered, axis)
            )
        axis += taken
    sizes += shape[axis:]
    # The axes of adjacent arrays stay in place. Those of separated arrays go first.
    at = 0
    if key_positions and key_positions[-1] - key_positions[0] == len(key_positions) - 1:
        at = result_axes[0]
    result = (*sizes[:at], *(advanced_shape or ()), *sizes[at:])
    if len(result) > MAX_RANK:
        raise DispatchIndexError(f"key makes {len(result)} axes, and the limit is {MAX_RANK}.")
    return result


def axes_indexed(part: Any) -> int:
    """How many axes a part of a key indexes. A mask may be a spec or an array; ``...`` gives 0."""
    if hasattr(part, "dtype") and part.dtype.name == "bool":
        return part.ndim or 0
    return 0 if part is None or part is ... else 1


def _advanced_index_shape(part: int | TensorSpec, covered: Shape, axis: int) -> Shape | None:
    """The shape that an int, an array of ints or a mask adds to the broadcast."""
    if isinstance(part, int):
        size = covered[0]
        if size is not None and not -size <= part < size:
            raise out_of_bounds("key", part, axis, size)
        return ()
    if part.dtype is not bool_:
        return part.shape
    for have, need in zip(part.shape or (), covered, strict=True):
        if have not in (need, 0, None) and need is not None:  # The standard allows a size of 0.
            raise DispatchIndexError(
                f"key has a mask of shape {shape_text(part.shape)}, "
                f"where x has {shape_text(covered)} from axis {axis} on."
            )
    return (None,)


def _broadcast_indices(a: Shape | None, b: Shape | None) -> Shape | None:
    try:
        return broadcast_shapes(a, b)
    except DispatchValueError as error:
        raise DispatchIndexError(f"the arrays in key do not fit together: {error}") from None


def out_of_bounds(name: str, index: int, axis: int, size: int) -> DispatchIndexError:
    """The error for an index that its axis does not have."""
    return DispatchIndexError(
        f"{name} has the index {shown(index)}, out of bounds for axis {axis} of size {size}."
    )
