"""From a kernel's result to Tensors: rounded once, and held to the prediction."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ops.casting import Array, cast, widened
from ops.device import CPU
from ops.dtype import HALVES, Number, bool_, from_numpy
from ops.errors import DefinitionError, DispatchError, shown
from ops.op_def import AnyOp
from ops.out_type import ANY, TENSOR, OutType
from ops.spec import Shape, TensorSpec, shape_text, spec_of
from pynative.backend import BACKENDS
from pynative.backend.cpu import HostArray, as_host_array
from pynative.backend.ownership import claim_view, may_overlap, overlapping
from pynative.backend.reading import borrow, is_array, is_native_array
from pynative.backend.relayout import is_padded, relayout
from pynative.mode import current_mode
from pynative.tensor import Tensor, wrap

if TYPE_CHECKING:
    from pynative.plan.plan import Plan

Values = Sequence[Any]


def is_plain(plan: "Plan") -> bool:
    """Whether ``finish_plain`` will do: one output on the CPU, with no format."""
    op, specs = plan.op, plan.out_specs
    if plan.device is not CPU or plan.out_type is not TENSOR or not specs or specs[0].layout:
        return False
    if not (op.view or op.writes or op.any_format):
        return True
    first: Any = plan.casts[0]
    return op.trusted and first.kind == "tensor" and first.device is CPU and not first.layouts


def finish_plain(plan: "Plan", result: Any, values: Values) -> Any:
    """``finish`` for its usual cases. It passes the others on."""
    spec = plan.out_spec
    if plan.op.trusted:
        array = as_host_array(result)  # NumPy gives a 0-d result as a scalar.
    elif type(result) is HostArray and result.flags.writeable:
        array = result.view()  # A user's kernel may keep the array itself.
    else:
        return finish(plan, result, values)
    shape = array.shape
    if spec.size is None and _fits(shape, spec.shape):
        spec = spec_of(shape, spec.dtype)
    if array.dtype is not spec.dtype.dtype or shape != spec.shape:
        return finish(plan, result, values)
    if not plan.is_view:
        return wrap(array, spec)
    first, master = values[0], values[0]._master
    if array is first._data:
        return first
    return wrap(array, spec, None if master is None else master.if_viewed_by(array))


def finish(plan: "Plan", result: Any, values: Values) -> Any:
    """What the caller gets. Any mismatch with the op's definition is an error."""
    op, specs = plan.op, plan.out_specs
    if result is None and plan.out_type is None and not specs:
        return None
    out_type = _structure_of(plan, result) if plan.out_type is ANY else plan.out_type
    is_several = isinstance(result, (list, tuple))
    if out_type is None and not specs:
        if (op.returns is None and result is not None) or isinstance(result, HostArray):
            raise DefinitionError(f"it is declared to return no tensor, but gave {shown(result)}.")
        return result
    if out_type is TENSOR and not is_several and (specs is None or len(specs) == 1):
        output = _output(plan, "the output", result, specs[0] if specs else None, values)
        if op.writes:
            _copy_overlapping(plan, [output], values)
        return output

    count = len(specs) if specs is not None else out_type and out_type.count
    if out_type is None or out_type is TENSOR or not is_several or count not in (None, len(result)):
        gave = f"a {type(result).__name__} of {len(result)}" if is_several else shown(result)
        counted = f" of {count}" if specs and (not out_type or out_type.count is None) else ""
        raise DefinitionError(
            f"it is predicted to return {out_type or 'Tuple'}{counted}, but the kernel gave {gave}."
        )
    outputs = [
        _output(plan, f"output {i}", each, specs[i] if specs else None, values)
        for i, each in enumerate(result)
    ]
    _copy_overlapping(plan, outputs, values)
    return getattr(out_type.container, "_make", out_type.container)(outputs)


def taped_finish(plan: "Plan") -> Callable[["Plan", Any, Values], Any]:
    """A plan's ``finish``, which then tells the tapes. A tape may swap it for a quicker one."""
    finish_alone = plan.finish

    def finish_and_record(plan: "Plan", result: Any, values: Values) -> Any:
        output = finish_alone(plan, result, values)
        for tape in current_mode().tapes or ():
            tape.record(plan, values, output)
        return output

    return finish_and_record


def written_tensors(op: AnyOp, values: Values) -> list[Tensor]:
    """The tensors among a call's values that the op writes."""
    tensors = []
    for position in op.written_positions:
        value = values[position]
        if isinstance(value, Tensor):
            tensors.append(value)
        elif value is not None:
            tensors += value
    return tensors


def _structure_of(plan: "Plan", result: Any) -> OutType | None:
    is_output = is_array if plan.device is CPU else BACKENDS[plan.device].describe
    if isinstance(result, (list, tuple)) and all(map(is_output, result)):
        return OutType("Tuple", None, type(result))
    return TENSOR if is_output(result) else None


def _output(
    plan: "Plan", name: str, result: Any, predicted: TensorSpec | None, values: Values
) -> Tensor:
    """One output, rounded and held to its spec."""
    op = plan.op
    first = values[op.input_positions[0]] if op.view or op.any_format else None
    if not isinstance(first, Tensor):
        first = None
    if plan.device is CPU:
        array = result if op.trusted and type(result) is HostArray else _as_array(name, result)
        predicted = predicted or _default_prediction(op, from_numpy(array.dtype), first)
        array = _rounded(op, array, predicted)
        if op.any_format:
            array, is_relaid = _laid_out(op, array, result, first, predicted)
            result = None if is_relaid else result
        found = spec_of(array.shape, from_numpy(array.dtype))
    else:
        array, found = result, _described(plan, name, result)
        predicted = predicted or _default_prediction(op, found.dtype, first)
    spec = _checked_spec(op, name, found, predicted).with_device(plan.device)

    viewed = first if op.view and first is not None and first.device is plan.device else None
    if viewed is not None and result is viewed._data and spec == viewed._spec:
        return viewed
    if plan.device is not CPU:
        return wrap(array, spec, viewed._master if viewed is not None and plan.gives_view else None)
    if viewed is not None and (op.trusted or claim_view(array, viewed._data)):
        master = viewed._master
        return wrap(array, spec, None if master is None else master.if_viewed_by(array))
    # A user's kernel sees the inputs that it does not write read-only, and so any view of them.
    is_borrowed = not op.trusted and not array.flags.writeable
    return wrap(array.copy() if is_borrowed else array, spec)


def _as_array(name: str, result: Any) -> Array:
    if is_native_array(result):
        return result.view()  # type: ignore[no-any-return]
    if not is_array(result) and not isinstance(result, int | float | complex):
        raise DefinitionError(f"{name} must be an array, but the kernel gave {shown(result)}.")
    try:
        return borrow(result)
    except DispatchError as error:
        raise DefinitionError(f"{name} of the kernel cannot be a tensor: {error}") from None


def _described(plan: "Plan", name: str, result: Any) -> TensorSpec:
    found = BACKENDS[plan.device].describe(result)
    if found is None:
        raise DefinitionError(
            f"{name} must be an array on {plan.device}, but the kernel gave {shown(result)}."
        )
    return found


def _default_prediction(op: AnyOp, dtype: Number, first: Tensor | None) -> TensorSpec:
    """What the definition of an op with no ``infer`` says of an output that came in ``dtype``."""
    dtype = bool_ if op.promote == "compare" else dtype
    if op.any_format and first is not None and first._spec.layout:
        return first._spec.with_dtype(dtype)
    return spec_of(None, dtype)


def _rounded(op: AnyOp, array: Array, predicted: TensorSpec) -> Array:
    """A result that was computed in float32, back in its 16 bits."""
    dtype = predicted.dtype
    is_wide = op.widen and dtype in HALVES and from_numpy(array.dtype) is widened(dtype)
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


def _checked_spec(op: AnyOp, name: str, found: TensorSpec, predicted: TensorSpec) -> TensorSpec:
    """The spec of an output whose buffer is ``found``, with no size left unknown."""
    expected = predicted.shape if predicted.layout is None else predicted.device_shape
    if found.dtype is predicted.dtype and found.shape == expected:
        return predicted
    if found.dtype is not predicted.dtype or not _fits(found.shape or (), expected):
        raise DefinitionError(
            f"{'infer' if op.infer else 'the definition'} says that {name} is {predicted}, "
            f"but the kernel gave {found.dtype}{shape_text(found.shape)}."
        )
    if predicted.layout is not None:
        raise DefinitionError(f"infer must know the shape of {name}, as it has a format.")
    return found


def _fits(shape: Shape, expected: Shape | None) -> bool:
    if expected is None:
        return True
    same_rank = len(shape) == len(expected)
    return same_rank and all(n in (None, m) for n, m in zip(expected, shape, strict=True))


def _copy_overlapping(plan: "Plan", outputs: list[Tensor], values: Values) -> None:
    """Copy those outputs of a user's kernel that share memory, but for declared views."""
    op = plan.op
    if op.trusted or plan.device is not CPU:
        return
    viewed = values[op.input_positions[0]] if op.view else None
    if isinstance(viewed, Tensor) and viewed.device is CPU:
        outputs = [each for each in outputs if not may_overlap(each._data, viewed._data)]
    arrays = [each._data for each in (*outputs, *written_tensors(op, values))]
    for i in overlapping(arrays):
        if i < len(outputs):
            outputs[i]._data = arrays[i].copy()
