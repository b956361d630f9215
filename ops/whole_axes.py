"""Which axes a kernel must see whole. Along the others, a call can be made block by block."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ops.errors import DefinitionError, DispatchError, shown, suggest
from ops.infer import Axes, checked_axes, tensors_in
from ops.spec import TensorSpec

if TYPE_CHECKING:
    from ops.op_def import AnyOp


def along_axis(axis: Axes) -> Axes:
    """The ``whole_axes`` of an op that works along its attribute ``axis``."""
    return axis


def no_axes() -> Axes:
    """The ``whole_axes`` of a view or a cast that treats each element alone."""
    return ()


def last_axis() -> Axes:
    """The ``whole_axes`` of an op on rows."""
    return -1


def last_two_axes() -> Axes:
    """The ``whole_axes`` of an op on matrices or images."""
    return (-2, -1)


def free_axes(
    op: "AnyOp", inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> list[tuple[int, ...]]:
    """For each tensor and number, the axes along which it may be cut. They broadcast together."""
    whole: Any = None
    if op.whole_axes_call:
        whole = op.whole_axes_call.run(inputs, attributes, None)
    elif op.elementwise:
        whole = ()
    names = [arg.name for arg in op.inputs]
    by_name = whole if isinstance(whole, Mapping) else dict.fromkeys(names, whole)
    for name in by_name:
        if name not in names:
            hint = suggest(name, names)
            raise DefinitionError(f"whole_axes names {shown(name)}, which is no input.{hint}")
    return [
        _other_axes(name, spec, by_name.get(name))
        for name, given in zip(names, inputs, strict=True)
        for spec in tensors_in([given])
    ]


def _other_axes(name: str, spec: TensorSpec, whole: Axes) -> tuple[int, ...]:
    if not spec.shape:
        return ()
    try:
        axes = checked_axes(whole, len(spec.shape))
    except (DispatchError, TypeError):
        raise DefinitionError(
            f"whole_axes gives {shown(whole)} for {name}, which are no axes of {spec}."
        ) from None
    return tuple(axis for axis in range(len(spec.shape)) if axis not in axes)
