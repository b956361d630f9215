"""Unwrapping inputs on the CPU: each becomes an ndarray in the dtype that the kernel gets."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ops.casting import Array, is_silent_cast
from ops.device import CPU
from ops.dtype import uint64
from ops.errors import DispatchValueError
from ops.library._direct import packed
from ops.op_def import AnyOp
from ops.recipes import Quantization
from pynative.backend.cpu import converting
from pynative.backend.inputs import Unwrap, moving_to, unchanged, unwrap_data
from pynative.backend.relayout import WriteTarget, needs_relayout, relayout
from pynative.backend.writeback import array_to_view
from pynative.cast_cache import Convert
from pynative.context import current_context
from pynative.plan import OperandCasts, overflow_rule
from pynative.tensor import Tensor


def operand_unwrapper(op: AnyOp, casts_in_kernel: bool, casts: OperandCasts) -> Unwrap:
    """The function that casts one tensor or number, and converts its format."""
    if casts.input_rule.write:
        return _target_unwrapper(casts)
    if casts_in_kernel and casts.kind == "tensor":
        return unwrap_data
    if casts.quantization and not casts.layouts:
        return QuantizedTensor(converting.cast_through(*casts.dtypes), casts.quantization).unwrap
    unwrap = casting_unwrapper(op, casts)
    if casts.layouts and not op.any_format and needs_relayout(*casts.layouts):
        given, wanted = casts.layouts
        if op.view and casts.name == op.inputs[0].name and unwrap is unwrap_data:
            unwrap = functools.partial(array_to_view, spec=wanted)
        else:
            unwrap = _then(unwrap, functools.partial(relayout, source=given, target=wanted))
    if casts.quantization:
        unwrap = _then(unwrap, casts.quantization)
    if casts.input_rule.contiguous:  # An int that is compared exactly is not an array yet.
        unwrap = _then(unwrap, np.asarray if casts.kind == "number" else packed)
    if op.tags.memory_safe:
        return unwrap
    return _unwrap_read_only if unwrap is unwrap_data else _then(unwrap, converting.read_only)


def _unwrap_read_only(tensor: Tensor) -> Any:
    view = tensor._data.view()
    view.setflags(False)  # The flag is `write`. By keyword, it costs three times as much.
    return view


def _then(unwrap: Unwrap, convert: Callable[[Any], Any]) -> Unwrap:
    return lambda value: convert(unwrap(value))


def casting_unwrapper(op: AnyOp, casts: OperandCasts) -> Unwrap:
    """For the op's own kernel, which gets ndarrays in their final dtypes."""
    dtypes = casts.dtypes
    if casts.kind == "number":
        overflow = overflow_rule(op, casts.input_rule, dtypes[-1])
        may_share = op.tags.memory_safe and op.elementwise
        return converting.number_converter(
            casts.name, dtypes[0].category, dtypes[-1], overflow, may_share
        )
    if casts.kind == "numpy scalar":
        return converting.numpy_scalar_converter(*dtypes)
    convert = converting.cast_through(*dtypes)
    if casts.input_rule.reads == "index" and dtypes[-1] is uint64:
        convert = converting.as_signed_index
    if casts.device is not CPU:
        return _then(moving_to(CPU, casts), convert)
    if convert is unchanged:
        return unwrap_data
    is_silent = len(dtypes) == 2 and is_silent_cast(*dtypes)
    return TensorCast(convert, dtypes[-1].dtype if is_silent else None).unwrap


@attrs.frozen
class TensorCast:
    """Casts a tensor on the CPU. Inside autocast, a Parameter's cast is made once.

    MindSpore's ``DoAutoCast``.
    """

    convert: Convert
    astype: Any
    """The NumPy dtype, if ``convert`` is a plain ``astype``. The compiled replay reads it."""

    def unwrap(self, tensor: Tensor) -> Array:
        """The tensor's data, cast."""
        convert, data, storage = self.convert, tensor._data, tensor._storage
        if storage is None or (cast_cache := current_context().cast_cache) is None:
            return convert(data)
        if data.base is None and (cached := storage.cache.get(convert)) is not None:
            return cached  # type: ignore[no-any-return]  # It is the whole Parameter.
        return cast_cache.cast(data, storage, convert)


@attrs.frozen
class QuantizedTensor:
    """Casts a tensor on the CPU, and rounds it by a recipe. A Parameter's view is rounded once."""

    convert: Convert
    quantization: Quantization

    def __call__(self, data: Array) -> Array:
        return self.quantization(self.convert(data))

    def unwrap(self, tensor: Tensor) -> Array:
        """The tensor's data, quantised."""
        if tensor._storage is None or (cast_cache := current_context().cast_cache) is None:
            return self(tensor._data)
        return cast_cache.cast_alone(tensor._data, tensor._storage, self)


@attrs.frozen
class WrittenTensor:
    """Unwraps a tensor that the kernel writes. The compiled replay knows the easiest case."""

    name: str

    def unwrap(self, tensor: Tensor) -> Array:
        """The tensor's data, which must be writable."""
        if not tensor._data.flags.writeable:
            raise DispatchValueError(
                f"{self.name} is read-only, as the array under it is. "
                "Write to a copy: pn.Tensor(...)."
            )
        if tensor._storage is not None:  # Now too, in case an interrupt cuts the call short.
            tensor._storage.note_write(is_done=False)
        return tensor._data  # type: ignore[no-any-return]


def _target_unwrapper(casts: OperandCasts) -> Unwrap:
    """For a tensor that the kernel writes, which is never cast or moved."""
    unwrap = WrittenTensor(casts.name).unwrap
    if casts.layouts and needs_relayout(*casts.layouts):
        given, wanted = casts.layouts
        return lambda tensor: WriteTarget(unwrap(tensor), given, wanted)

    def unwrap_contiguous(tensor: Tensor) -> Array | WriteTarget:
        array = unwrap(tensor)
        if array.flags.c_contiguous and array.flags.aligned:
            return array
        return WriteTarget(array, tensor._spec, tensor._spec)

    return unwrap_contiguous if casts.input_rule.contiguous else unwrap
