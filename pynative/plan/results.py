"""From a kernel's result to Tensors: rounded once, and held to the prediction."""

import functools
from collections.abc import Sequence
from typing import Any

from numpy import asarray, ndarray

from ops.casting import Array, cast, quiet, widened
from ops.dtype import HALVES, Number, bool_, from_numpy
from ops.errors import DefinitionError, DispatchError, shown
from ops.op_def import AnyOp
from ops.out_type import ANY, TENSOR, OutType
from ops.spec import Shape, TensorSpec, interned_specs, shape_text, spec_of
from pynative.backend.reading import NATIVE, borrow, is_array
from pynative.plan.ownership import as_tensor
from pynative.plan.plan import Finish
from pynative.plan.relayout import is_padded, relayout
from pynative.tensor import Tensor, new_object, wrap


def finishing(
    op: AnyOp,
    out_type: OutType | None,
    specs: tuple[TensorSpec, ...] | None,
    values: tuple[Any, ...],
    was_widened: bool,
) -> tuple[TensorSpec | None, Finish | None]:
    """A plan's ``spec`` and ``finish``. Built-ins are checked on a first call, not on replays."""
    if op.indexes and specs and slice in map(type, values[1]):  # One plan serves every slice.
        specs = tuple([spec_of(None, each.dtype) for each in specs])
    if op.builtin and out_type is None:
        return None, _as_it_is
    is_simple = out_type is TENSOR and (not op.view or isinstance(values[0], Tensor))
    is_relaid = op.any_format and _lies_as(values[0]).layout is not None
    if not (op.builtin and is_simple and specs) or is_relaid or specs[0].layout is not None:
        return None, lambda result, values: deliver(op, out_type, specs, result, values)[0]

    dtype, shape = specs[0].dtype, specs[0].shape
    spec = None if shape is None or None in shape else specs[0]
    if op.view:
        return spec, _first if op.writes else _view(dtype)
    if was_widened and dtype in HALVES:
        narrow = dtype.dtype
        if spec is not None and shape:
            return None, lambda result, values: wrap(quiet().run(result.astype, narrow), spec)
        return None, lambda result, values: wrap(quiet().run(asarray(result).astype, narrow), spec)
    if spec is None or not shape:  # NumPy gives a scalar for a 0-d result.
        return None, lambda result, values: wrap(asarray(result), spec)
    return spec, None


def _as_it_is(result: Any, values: tuple[Any, ...]) -> Any:
    return result


def _first(result: Any, values: tuple[Any, ...]) -> Any:
    return values[0]


@functools.cache
def _view(dtype: Number) -> Finish:
    interned = interned_specs(dtype)

    def finish(result: Array, values: tuple[Any, ...]) -> Tensor:
        first: Tensor = values[0]
        if result is first._data:
            return first
        tensor = new_object(Tensor)
        tensor._data = result
        tensor._spec = interned.get(result.shape) or spec_of(result.shape, dtype)
        tensor._master = first._master and first._master.if_viewed_by(result)
        return tensor

    return finish


def deliver(
    op: AnyOp,
    out_type: OutType | None,
    specs: tuple[TensorSpec, ...] | None,
    result: Any,
    values: tuple[Any, ...],
) -> tuple[Any, tuple[Tensor, ...]]:
    """What the caller gets, and the tensors in it. Any mismatch with the definition is an error."""
    if op.builtin and out_type is TENSOR and specs and not op.view and type(result) is ndarray:
        spec = specs[0]  # The usual case, first: the array is just what was predicted.
        if result.shape == spec.shape and result.dtype is spec.dtype.dtype:
            tensor = wrap(result, spec)
            return tensor, (tensor,)
    if out_type is ANY:
        out_type = _structure_of(result)
    several = isinstance(result, (list, tuple))
    if out_type is TENSOR and not several and (specs is None or len(specs) == 1):
        tensor = _output(op, "the output", result, specs[0] if specs else None, values, ())
        return tensor, (tensor,)
    if out_type is None and not specs:
        if (op.returns is None and result is not None) or isinstance(result, ndarray):
            raise DefinitionError(f"it is declared to return no tensor, but gave {shown(result)}.")
        return result, ()

    count = len(specs) if specs is not None else out_type and out_type.count
    if out_type is None or out_type is TENSOR or not several or count not in (None, len(result)):
        gave = f"a {type(result).__name__} of {len(result)}" if several else shown(result)
        counted = f" of {count}" if specs and (not out_type or out_type.count is None) else ""
        raise DefinitionError(
            f"it is predicted to return {out_type or 'Tuple'}{counted}, but the kernel gave {gave}."
        )
    outputs: list[Tensor] = []
    for i, each in enumerate(result):
        outputs.append(
            _output(op, f"output {i}", each, specs[i] if specs else None, values, outputs)
        )
    return getattr(out_type.container, "_make", out_type.container)(outputs), tuple(outputs)


def _structure_of(result: Any) -> OutType | None:
    if isinstance(result, list | tuple) and all(map(is_array, result)):
        return OutType("Tuple", None, type(result))
    return TENSOR if is_array(result) else None


def _output(
    op: AnyOp,
    name: str,
    result: Any,
    spec: TensorSpec | None,
    values: tuple[Any, ...],
    earlier: Sequence[Tensor],
) -> Tensor:
    """One output, rounded and held to its spec."""
    array = result if op.builtin and type(result) is ndarray else _as_array(name, result)
    dtype = from_numpy(array.dtype)
    if spec is None:
        own = bool_ if op.promote == "compare" else dtype
        is_tiled = op.any_format and _lies_as(values[0]).layout is not None
        spec = values[0]._spec.with_dtype(own) if is_tiled else spec_of(None, own)
    if dtype is not spec.dtype and op.widen and dtype is widened(spec.dtype):
        array, dtype = cast(array, spec.dtype), spec.dtype
    if op.any_format and array.shape == (source := _lies_as(values[0])).device_shape:
        is_new = result is not getattr(values[0], "_data", None)
        if not source.lies_as(spec) or (is_new and is_padded(spec) and not op.writes):
            result, array = None, relayout(array, source, spec)

    shape, expected = array.shape, spec.shape if spec.layout is None else spec.device_shape
    if dtype is not spec.dtype or (shape != expected and not _fits(array, expected)):
        raise DefinitionError(
            f"{'infer' if op.infer else 'the definition'} says that {name} is {spec}, "
            f"but the kernel gave {dtype}{shape_text(shape)}."
        )
    if shape != expected:
        if spec.layout is not None:
            raise DefinitionError(f"infer must know the shape of {name}, as it has a format.")
        spec = spec_of(shape, dtype)
    first = values[0] if op.view else None
    if isinstance(first, Tensor) and result is first._data and spec == first._spec:
        return first
    return as_tensor(op, array, spec, values, earlier)


def _lies_as(value: Any) -> TensorSpec:
    """The spec that tells how an input's elements lie. A number is 0-d and plain."""
    return value._spec if isinstance(value, Tensor) else spec_of((), bool_)


def _as_array(name: str, result: Any) -> Array:
    if type(result) is ndarray and result.dtype in NATIVE:
        return result.view()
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
