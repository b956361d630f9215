"""Moving data between memory formats, on the way into a kernel and out of it."""

import contextlib
from collections.abc import Iterator

from ops.casting import Array
from ops.layouts import Layout
from ops.spec import TensorSpec, element_count
from pynative.plan.plan import Loader
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor, wrap


def relayout(buffer: Array, source: TensorSpec, target: TensorSpec) -> Array:
    """A buffer that lies as ``source`` says, laid out as ``target`` says. Its dtype stays."""
    if source.layout is not None:
        buffer = source.layout.unpack(buffer, source.shape or (), source.dtype.nbits // 8)
    if target.layout is None:
        return buffer
    return Layout(target.format, target.c0, target.groups).pack(buffer)


def is_padded(spec: TensorSpec) -> bool:
    """Whether the buffer has cells that hold no element."""
    return spec.layout is not None and element_count(spec.device_shape) != spec.size


def then_relayout(load: Loader, source: TensorSpec, target: TensorSpec) -> Loader:
    """A loader that also converts the format. Packing zeroes the padding, which a dump may not."""
    if source.lies_as(target) and not is_padded(target):
        return load
    return lambda tensor: relayout(load(tensor), source, target)


def needs_stand_in(operand: Operand) -> bool:
    """Whether the kernel writes this input, and wants another format or clean padding."""
    return operand.mark.write and (operand.spec is not operand.given or is_padded(operand.spec))


@contextlib.contextmanager
def writing_through(info: FrontendOpRunInfo) -> Iterator[dict[int, Array]]:
    """Let the kernel write converted copies of its targets, then put them in the real buffers.

    It gives those buffers by the ``id`` of their copies.
    """
    targets = {each: each.value for each in info.operands if needs_stand_in(each)}
    stand_ins: dict[object, Tensor] = {}  # One tensor passed twice gets one.
    for operand, tensor in targets.items():
        copy = relayout(tensor._data, operand.given, operand.spec).copy()
        copy.setflags(write=tensor._data.flags.writeable)
        operand.value = stand_ins.setdefault((id(tensor), operand.spec), wrap(copy, operand.spec))
    try:
        yield {id(operand.value._data): tensor._data for operand, tensor in targets.items()}
        for operand, tensor in targets.items():
            tensor._data[...] = relayout(operand.value._data, operand.spec, operand.given)
    finally:
        for operand, tensor in targets.items():
            operand.value = tensor
