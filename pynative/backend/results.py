"""From a kernel's result to Tensors: rounded once, and held to the prediction."""

import contextlib
from typing import Any

import numpy as np

from ops.casting import Array, cast, converter, widened
from ops.dtype import HALVES, float32, from_numpy
from ops.errors import DefinitionError, DispatchError, shown
from ops.op_def import AnyOp
from ops.out_type import ANY, TENSOR, OutType
from ops.spec import Shape, TensorSpec, shape_text, spec_of
from pynative.plan import Finish
from pynative.reading import borrow, is_array
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor, wrap

_new = object.__new__


def finisher(info: FrontendOpRunInfo, widen: bool) -> Finish:
    """How replays finish. A built-in was checked on its first run, so it is just wrapped."""
    op, out_type, specs = info.op_def, info.out_type, info.out_specs
    if op.builtin and out_type is None:
        return lambda result, values: result
    viewed = info.operands[0].value if op.view else None
    if not (op.builtin and out_type is TENSOR and specs and isinstance(viewed, Tensor | None)):
        if any(mark.reads == "index" for mark in op.marks):
            specs = specs and tuple([spec_of(None, each.dtype) for each in specs])
        return lambda result, values: deliver(op, out_type, specs, result, values)[0]

    dtype, shape = specs[0].dtype, specs[0].shape
    # One plan serves every position of an index, and every count of a mask.
    varies = shape is None or None in shape or (op.marks and op.marks[-1].reads == "index")
    spec = None if varies else specs[0]

    def new_tensor(result: Array, values: tuple[Any, ...]) -> Tensor:
        tensor = _new(Tensor)
        tensor._data = result
        tensor._spec = spec or spec_of(result.shape, dtype)
        tensor._master = None
        return tensor

    def view(result: Array, values: tuple[Any, ...]) -> Tensor:
        first: Tensor = values[0]
        if result is first._data:
            return first
        tensor = _new(Tensor)
        tensor._data = result
        tensor._spec = spec or spec_of(result.shape, dtype)
        tensor._master = first._master and first._master.if_viewed_by(result)
        return tensor

    finish = view if op.view else new_tensor
    if widen and dtype in HALVES and not op.writes:
        narrow = converter(float32, dtype)
        return lambda result, values: finish(narrow(np.asarray(result)), values)
    if not shape:  # NumPy gives a scalar for a 0-d result.
        return lambda result, values: finish(np.asarray(result), values)
    return finish


def deliver(
    op: AnyOp,
    out_type: OutType | None,
    specs: tuple[TensorSpec, ...] | None,
    result: Any,
    values: tuple[Any, ...],
) -> tuple[Any, tuple[Tensor, ...]]:
    """What the caller gets, and the tensors in it. Any mismatch with the definition is an error."""
    several = isinstance(result, list | tuple)
    if out_type is ANY:
        out_type = _structure_of(result)
    if out_type is None:
        if op.returns is None and result is not None:
            raise DefinitionError(
                f"it is declared to return None, but the kernel gave {shown(result)}."
            )
        if not specs:
            return result, ()
    if out_type is TENSOR and not several and (specs is None or len(specs) == 1):
        tensor = _output(op, "the output", result, specs[0] if specs else None, values)
        return tensor, (tensor,)

    count = len(specs) if specs is not None else out_type and out_type.count
    if out_type in (None, TENSOR) or not several or count not in (None, len(result)):
        gave = f"{len(result)} outputs" if several else f"one value, {shown(result)}"
        declared = f"{out_type}" + f" with {count} outputs" * (
            out_type != TENSOR and count is not None
        )
        raise DefinitionError(f"it is predicted to return {declared}, but the kernel gave {gave}.")
    outputs: list[Tensor] = []
    for i, each in enumerate(result):
        repeated = (
            not op.builtin and isinstance(each, np.ndarray) and any(each is x for x in result[:i])
        )
        each = each.copy() if repeated else each
        outputs.append(_output(op, f"output {i}", each, specs[i] if specs else None, values))
    container = out_type.container if out_type else tuple
    return getattr(container, "_make", container)(outputs), tuple(outputs)


def _structure_of(result: Any) -> OutType | None:
    if isinstance(result, list | tuple) and all(map(is_array, result)):
        return OutType("Tuple", None, type(result))
    return TENSOR if is_array(result) else None


def _output(
    op: AnyOp, name: str, result: Any, spec: TensorSpec | None, values: tuple[Any, ...]
) -> Tensor:
    array = result if op.builtin and type(result) is np.ndarray else _as_array(name, result)
    dtype = from_numpy(array.dtype)
    if spec is not None:
        if op.widen and dtype is not spec.dtype and dtype is widened(spec.dtype):
            array, dtype = cast(array, spec.dtype), spec.dtype
        if dtype is not spec.dtype or (array.shape != spec.shape and not _fits(array, spec.shape)):
            raise DefinitionError(
                f"infer says that {name} is {spec}, "
                f"but the kernel gave {dtype}{shape_text(array.shape)}."
            )
    if spec is None or array.shape != spec.shape:
        spec = spec_of(array.shape, dtype)

    first = values[0] if op.view and isinstance(values[0], Tensor) else None
    if first is not None:
        if result is first._data:
            return first
        if op.builtin or np.may_share_memory(array, first._data):
            if not op.builtin and first._data.flags.writeable and 0 not in array.strides:
                with contextlib.suppress(ValueError):  # NumPy keeps some views read-only.
                    array.setflags(write=True)
            return wrap(array, spec, first._master and first._master.if_viewed_by(array))
    # A user's kernel sees its inputs read-only, so any view of one is read-only too.
    if not op.builtin and (not array.flags.writeable or (op.writes and _aliases(array, values))):
        array = array.copy()
    return wrap(array, spec)


def _as_array(name: str, result: Any) -> Array:
    if not is_array(result) and not isinstance(result, int | float | complex):
        raise DefinitionError(f"{name} must be an array, but the kernel gave {shown(result)}.")
    try:
        return borrow(result)
    except DispatchError as error:
        raise DefinitionError(f"{name} of the kernel cannot be a tensor: {error}") from None


def _fits(array: Array, shape: Shape | None) -> bool:
    return shape is None or (
        len(shape) == array.ndim
        and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
    )


def _aliases(array: Array, values: Any) -> bool:
    return any(
        _aliases(array, each)
        if isinstance(each, list | tuple)
        else isinstance(each, Tensor) and np.may_share_memory(array, each._data)
        for each in values
    )
