"""Moving data between memory formats, on the way into a kernel and out of it."""

from collections.abc import Callable
from typing import Any

import attrs

from ops.casting import Array
from ops.layouts import Layout
from ops.spec import TensorSpec, element_count


def relayout(buffer: Array, source: TensorSpec, target: TensorSpec) -> Array:
    """A buffer in the format of ``source``, laid out in that of ``target``. Its dtype stays."""
    if source.layout is not None:
        buffer = source.layout.unpack(buffer, source.shape or (), source.dtype.nbits // 8)
    if target.layout is None:
        return buffer
    return Layout(target.format, target.c0, target.groups).pack(buffer)


def is_padded(spec: TensorSpec) -> bool:
    """Whether the buffer has cells that hold no element."""
    return spec.layout is not None and element_count(spec.device_shape) != spec.size


def needs_relayout(source: TensorSpec, target: TensorSpec) -> bool:
    """Whether the formats differ, or there is padding to clear, which in a dump may be garbage."""
    return not source.same_layout(target) or is_padded(target)


@attrs.frozen
class WriteTarget:
    """A buffer that a kernel writes, but wants in another format, contiguous, or cleanly padded."""

    buffer: Array
    given: TensorSpec
    wanted: TensorSpec


def writing_through(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """``kernel`` on a converted copy of each ``WriteTarget``, which is then written back."""

    def run(*args: Any, **kwargs: Any) -> Any:
        copies: dict[object, tuple[WriteTarget, Array]] = {}  # A buffer passed twice gets one.

        def copy_of(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(copy_of, value))
            if not isinstance(value, WriteTarget):
                return value
            key = (id(value.buffer), value.wanted)
            if key not in copies:
                copies[key] = value, relayout(value.buffer, value.given, value.wanted).copy()
            return copies[key][1]

        result = kernel(*copy_of(args), **{name: copy_of(each) for name, each in kwargs.items()})
        for target, copy in copies.values():
            target.buffer[...] = relayout(copy, target.wanted, target.given)
            if result is copy:
                result = target.buffer
        return result

    return run
