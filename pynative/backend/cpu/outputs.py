"""Wrapping outputs on the CPU: results are rounded once, and alias only what the op declares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.casting import Array, cast, compute_dtype
from ops.device import CPU
from ops.dtype import HALVES, bool_, from_numpy
from ops.errors import DefinitionError, DispatchError, shown
from ops.op_def import AnyOp
from ops.out_type import TENSOR
from ops.spec import TensorSpec, spec_of
from pynative.backend.cpu.ownership import claim_view, overlapping
from pynative.backend.executable import Executable
from pynative.backend.outputs import checked_spec, default_prediction, shape_fits, wrap_result
from pynative.backend.relayout import is_padded, relayout
from pynative.backend.writeback import copies_of
from pynative.host_arrays import borrow, is_array, is_native_array
from pynative.plan import Plan, written_in
from pynative.storage import find_storage, imported
from pynative.tensor import Tensor, wrap
from pynative.tree import tree_leaves

Values = Sequence[Any]


def has_plain_output(plan: Plan) -> bool:
    """Whether ``wrap_plain_output`` will do: there is one output, and it has no format."""
    op, specs = plan.op, plan.out_specs
    if plan.out_type is not TENSOR or not specs or specs[0].layout:
        return False
    return not (op.view or op.writes or op.any_format) or _views_plain_tensor(plan)


def _views_plain_tensor(plan: Plan) -> bool:
    first: Any = plan.casts[0]
    is_plain_tensor = first.kind == "tensor" and first.device is CPU and not first.layouts
    return plan.op.tags.memory_safe and is_plain_tensor


def wrap_plain_output(executable: Executable, result: Any, values: Values) -> Any:
    """The usual cases of ``wrap_outputs``. It passes the other cases on."""
    spec = executable.out_spec
    if executable.out_dtype is not None:  # NumPy gives a 0-d result as a scalar.
        array = result if type(result) is np.ndarray else np.asarray(result)
    elif type(result) is np.ndarray and result.flags.writeable:
        array = imported(result)  # A user's kernel may keep the array, and write it later.
    else:
        return wrap_outputs(executable, result, values)
    shape = array.shape
    if spec.size is None and shape_fits(shape, spec.shape):
        spec = spec_of(shape, spec.dtype)
    if array.dtype is not spec.dtype.dtype or shape != spec.shape:
        return wrap_outputs(executable, result, values)
    if not executable.is_view:
        return wrap(array, spec)
    viewed = values[0]
    if array is viewed._data:
        return viewed
    return wrap(array, spec) if viewed._storage is None else _wrap_view(array, spec, viewed)


def has_plain_outputs(plan: Plan) -> bool:
    """Whether ``wrap_plain_outputs`` will do: there is a sequence of outputs, with no formats."""
    op, specs = plan.op, plan.out_specs
    if not specs or plan.out_type is None or plan.out_type.kind != "Tuple" or op.writes:
        return False
    if op.any_format or any(each.layout for each in specs):
        return False
    return not op.view or _views_plain_tensor(plan)


def wrap_plain_outputs(executable: Executable, result: Any, values: Values) -> Any:
    """The usual cases of ``wrap_outputs``, for several outputs. It passes the other cases on."""
    plan: Any = executable.plan
    viewed = values[0] if executable.is_view else None
    is_whole = isinstance(result, (tuple, list)) and len(result) == len(plan.out_specs)
    if not is_whole or (viewed is not None and viewed._storage is not None):
        return wrap_outputs(executable, result, values)
    is_safe, outputs = plan.op.tags.memory_safe, []
    if not is_safe and not _own_their_memory(result):
        return wrap_outputs(executable, result, values)
    for array, spec in zip(result, plan.out_specs, strict=True):
        is_as_predicted = type(array) is np.ndarray and array.dtype is spec.dtype.dtype
        if is_as_predicted and array.shape != spec.shape:
            is_as_predicted = shape_fits(array.shape, spec.shape)
            spec = spec_of(array.shape, spec.dtype)
        if not is_as_predicted or (viewed is not None and array is viewed._data):
            return wrap_outputs(executable, result, values)
        outputs.append(wrap(array if is_safe else imported(array), spec))
    container = plan.out_type.container
    return outputs if container is list else tuple.__new__(container, outputs)


def _own_their_memory(arrays: Sequence[Any]) -> bool:
    """Whether these are different writable arrays and no views, so that none overlaps another."""
    for array in arrays:
        if type(array) is not np.ndarray or array.base is not None or not array.flags.writeable:
            return False
    return len(set(map(id, arrays))) == len(arrays)


def wrap_no_output(executable: Executable, result: Any, values: Values) -> Any:
    """``wrap_outputs`` for an op that returns nothing, such as ``setitem``."""
    return None if result is None else wrap_outputs(executable, result, values)


def _wrap_view(array: Array, spec: TensorSpec, viewed: Tensor) -> Tensor:
    """The result of an op that may view a Parameter, or may have had to copy."""
    storage = viewed._storage
    if storage is None or array.base is viewed._data:
        return wrap(array, spec, storage)
    return wrap(array, spec, storage if find_storage(array) is storage else None)


def wrap_outputs(executable: Executable, result: Any, values: Values) -> Any:
    """What the caller gets. Any mismatch with the op's definition is an error."""
    plan = executable.plan
    wrapped = wrap_result(plan, result, values, _output, is_array)
    may_overlap = plan.op.writes or not isinstance(wrapped, Tensor)
    if may_overlap and plan.out_type is not None and not plan.op.tags.memory_safe:
        _copy_overlapping(plan.op, list(tree_leaves(wrapped, Tensor)), values)
    return wrapped


def _output(
    plan: Plan, name: str, result: Any, predicted: TensorSpec | None, first: Tensor | None
) -> Tensor:
    """One output, rounded and checked against its spec."""
    op, is_safe = plan.op, plan.op.tags.memory_safe
    array = result if is_safe and type(result) is np.ndarray else _as_array(name, result)
    predicted = predicted or default_prediction(op, from_numpy(array.dtype), first)
    array = _rounded(op, array, predicted)
    if op.any_format:
        array, is_relaid = _laid_out(op, array, result, first, predicted)
        result = None if is_relaid else result
    found = spec_of(array.shape, from_numpy(array.dtype))
    spec = checked_spec(op, name, found, predicted).with_device(CPU)

    if op.view and first is not None and first.device is CPU:
        if result is first._data and (spec == first._spec or op.writes):
            return first
        if is_safe or any(claim_view(array, each) for each in _viewable_arrays(first)):
            is_detached = not is_safe and op.grad_rules.get(op.inputs[0].name, True) is None
            return _wrap_view(imported(array, True) if is_detached else array, spec, first)
    if is_safe:
        return wrap(array, spec)
    # A user's kernel sees the inputs that it does not write as read-only, and so are their views.
    return wrap(imported(array) if array.flags.writeable else array.copy(), spec)


def _viewable_arrays(first: Tensor) -> list[Array]:
    """The memory that a view of a tensor may lie in, with the tensor's own right to write."""
    arrays = [first._data, *(each._data.view() for each in copies_of(first))]
    for copy in arrays[1:]:
        copy.setflags(write=first._data.flags.writeable)
    return arrays


def _as_array(name: str, result: Any) -> Array:
    if is_native_array(result):
        return result.view()  # type: ignore[no-any-return]
    if not is_array(result) and not isinstance(result, int | float | complex):
        raise DefinitionError(f"{name} must be an array, but the kernel gave {shown(result)}.")
    try:
        return borrow(result)
    except DispatchError as error:
        raise DefinitionError(f"{name} of the kernel cannot be a tensor: {error}") from None


def _rounded(op: AnyOp, array: Array, predicted: TensorSpec) -> Array:
    """A result that was computed in float32, back in its 16 bits."""
    dtype = predicted.dtype
    is_wide = op.widen and dtype in HALVES and from_numpy(array.dtype) is compute_dtype(dtype)
    return cast(array, dtype) if is_wide else array


def _laid_out(
    op: AnyOp, array: Array, result: Any, first: Tensor | None, predicted: TensorSpec
) -> tuple[Array, bool]:
    """Convert an output from its input's format to the predicted one. Also say if it changed."""
    source = spec_of((), bool_) if first is None else first._spec  # A number is 0-d and plain.
    if array.shape != source.device_shape:
        return array, False
    is_new = first is None or result is not first._data
    has_dirty_padding = is_new and is_padded(predicted) and not op.writes
    if source.same_layout(predicted) and not has_dirty_padding:
        return array, False
    return relayout(array, source, predicted), True


def _copy_overlapping(op: AnyOp, outputs: list[Tensor], values: Values) -> None:
    """Copy those outputs of a user's kernel that share memory, except for declared views."""
    viewed = values[op.input_positions[0]] if op.view else None
    if isinstance(viewed, Tensor) and viewed.device is CPU:
        for memory in _viewable_arrays(viewed):
            outputs = [each for each in outputs if not np.may_share_memory(each._data, memory)]
    arrays = [each._data for each in (*outputs, *written_in(op, values))]
    for i in overlapping(arrays):
        if i < len(outputs):
            outputs[i]._data = arrays[i].copy()
