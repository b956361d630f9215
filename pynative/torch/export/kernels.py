"""Runs an op for torch: on real tensors, on fake tensors, and for the casts of autocast.

No scope of ours applies in here, since a compiled graph may run under other scopes than those that
were open when its dtypes were predicted.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ops.errors import (
    DefinitionError,
    DispatchTypeError,
    DispatchValueError,
    listed,
    reraise_if_from_signal,
)
from ops.op_def import AnyOp
from ops.spec import SYMBOLIC_SIZES, TensorSpec, weak_spec
from pynative import pipeline
from pynative.context import current_context, untraced_with
from pynative.pipeline.implicit_cast import implicit_cast
from pynative.pipeline.mixed_precision import mixed_precision
from pynative.replay.function import function_of
from pynative.run_info import FrontendOpRunInfo
from pynative.settings import AutocastPolicy, Settings
from pynative.storage import view_of
from pynative.tensor import Tensor, wrap
from pynative.torch import private
from pynative.torch.export.schema import NUMBERS, OpSchema, Values, returns_target
from pynative.torch.storages import OUR_DTYPES, TORCH_DTYPES, tensor_over, why_untracked
from pynative.tree import tree_leaves, tree_map

SYMBOLIC_SIZES.add(torch.SymInt)

NO_SCOPES = Settings()

_function_of = functools.cache(function_of)


def call_op(op: AnyOp, values: Values) -> Any:
    """Call just this definition of an op, on arguments that hold our tensors."""
    args, kwargs = op.arrange([values.get(arg.name) for arg in op.args])
    return _function_of(op)(*args, **kwargs)


def run(schema: OpSchema, values: Values) -> Any:
    """The kernel for real tensors. Those of another device go to the CPU and back."""
    op, inputs = schema.op, schema.inputs_in(values)
    if op.random and private.is_recomputing():
        raise DispatchValueError(
            f"{op.name}: a checkpoint is running this random op again. It would draw other numbers "
            "than in the forward pass, so the gradient would be wrong.\n"
            "Call the op outside the checkpoint, or pass it the random numbers as an input."
        )
    for arg, tensor in inputs:
        if arg.input and arg.input.write and _repeats_elements(tensor):
            raise DispatchValueError(
                f"{op.name}: {arg.name} is written, but it is expanded, so that several of its "
                "elements share one place in memory.\nClone it first."
            )
    device = device_of(op, [tensor for _, tensor in inputs])
    on_cpu = [tensor.cpu() for _, tensor in inputs]
    arguments = schema.with_inputs(values, as_operands(op, on_cpu, values.get(NUMBERS, ())))
    result = untraced_with(NO_SCOPES, call_op, op, arguments)
    if returns_target(op) and view_of(result._data) != view_of(arguments[op.inputs[0].name]._data):
        raise DefinitionError(
            f"{op.name}: it has written {op.inputs[0].name} and returned another view of it, which "
            "torch's schema cannot express.\nReturn the written input itself, or None."
        )
    for (arg, tensor), copy in zip(inputs, on_cpu, strict=True):
        if arg.input and arg.input.write and copy is not tensor:
            tensor.copy_(copy)
    return as_result(schema, (to_torch(each, device) for each in tree_leaves(result, Tensor)))


def _repeats_elements(tensor: torch.Tensor) -> bool:
    strides = tensor.stride() if tensor.layout is torch.strided and tensor.numel() else ()
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=False))


def as_result(schema: OpSchema, outputs: Iterable[torch.Tensor]) -> Any:
    """Put the outputs in the structure that the schema returns."""
    if schema.returns == "()":
        return None
    if schema.returns == "Tensor":
        return next(iter(outputs))
    return list(outputs) if schema.returns == "Tensor[]" else tuple(outputs)


def device_of(op: AnyOp, tensors: Sequence[torch.Tensor]) -> torch.device:
    """The device of a call. As in torch, a 0-d tensor on the CPU may join any other device."""
    devices = {each.device for each in tensors if each.ndim or not each.is_cpu}
    if len(devices) > 1:
        names = listed(sorted(map(str, devices)), "and")
        raise DispatchValueError(f"{op.name}: its inputs must be on one device, not on {names}.")
    return devices.pop() if devices else torch.device("cpu")


def as_operands(op: AnyOp, on_cpu: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[Any]:
    """Our tensors over the memory of torch's, and Python numbers at the positions ``numbers``."""
    for tensor in on_cpu:
        if why := why_untracked(tensor):
            raise DispatchTypeError(f"{op.name}: it cannot read {why}.")
    # With no storage, none counts as a Parameter, whose cached casts would miss torch's writes.
    arrays = [tensor_over(each)._data for each in on_cpu]
    return [array.item() if i in numbers else wrap(array) for i, array in enumerate(arrays)]


def to_torch(tensor: Tensor, device: torch.device) -> torch.Tensor:
    """A contiguous copy, which has the strides of the fake output and shares no memory."""
    copy = torch.empty(tensor.shape, dtype=TORCH_DTYPES[tensor.dtype], device="cpu")
    np.copyto(tensor_over(copy)._data, untraced_with(NO_SCOPES, tensor._values))
    return copy.to(device)


def run_fake(schema: OpSchema, values: Values) -> Any:
    """The kernel for tensors without values, which asks ``infer``."""
    op = schema.op
    if op.infer is None and schema.returns != "()":
        raise DispatchValueError(
            f"{op.name}: it has no infer, so torch cannot trace it or run it on meta tensors.\n"
            "Give the op an infer function, or call it outside torch.compile and torch.export."
        )
    device = device_of(op, [tensor for _, tensor in schema.inputs_in(values)])
    specs = _infer_symbolically(schema, values)
    if specs is None:
        specs = _infer(schema, values, _as_constant)
    if schema.returns == "()":
        return None
    if specs is None or any(each.shape is None for each in specs):
        raise DispatchValueError(
            f"{op.name}: torch cannot trace it, because infer leaves the number of its outputs, "
            "or the rank of one, unknown."
        )
    return as_result(schema, (_fake_output(each, device) for each in specs))


def _fake_output(spec: Any, device: torch.device) -> torch.Tensor:
    shape = [torch.library.get_ctx().new_dynamic_size() if x is None else x for x in spec.shape]
    return torch.empty(shape, dtype=TORCH_DTYPES[spec.dtype], device=device)


def _infer_symbolically(schema: OpSchema, values: Values) -> Sequence[TensorSpec] | None:
    """Give ``infer`` torch's symbolic sizes, which note each comparison that is made on them.

    None if ``infer`` needs real ints: it fails, or gives other sizes than for this call's ints.
    """
    expected = _infer(schema, values, private.example_of)  # This raises the caller's errors.
    try:
        specs = _infer(schema, values, lambda size: size)
    except Exception as error:
        reraise_if_from_signal(error)
        return None
    return specs if _examples_of(specs) == _examples_of(expected) else None


def _examples_of(specs: Sequence[TensorSpec] | None) -> list[Any]:
    return [(each.dtype, tree_map(private.example_of, each.shape)) for each in specs or ()]


def _as_constant(size: Any) -> int | None:
    """Torch then compiles for just this size. A size that depends on data stays unknown."""
    return None if private.example_of(size) is None else int(size)


def _infer(schema: OpSchema, values: Values, convert: Callable[[Any], Any]) -> Any:
    static = schema.op.static_attributes
    constants = {name: _with_ints(values[name], int) for name in static if name in values}
    info = _explain(schema, values | constants, convert, NO_SCOPES, pipeline.WITHOUT_DATA)
    return info.out_specs


def autocast_dtypes(schema: OpSchema, values: Values, policy: AutocastPolicy) -> list[Any]:
    """For each input tensor, the dtype that a policy casts it to, or None."""
    stages = (implicit_cast, mixed_precision)
    info = _explain(schema, values, lambda _: None, Settings(autocast=policy), stages)
    return [
        None if each.spec.dtype is each.given.dtype else TORCH_DTYPES[each.spec.dtype]
        for each in info.operands
    ]


def _explain(
    schema: OpSchema,
    values: Values,
    convert_size: Callable[[Any], Any],
    settings: Settings,
    stages: Sequence[pipeline.Stage],
) -> FrontendOpRunInfo:
    """Take the specs of a call through some stages. They ignore ints that are still symbolic."""
    op, specs = schema.op, []
    for i, (arg, tensor) in enumerate(schema.inputs_in(values)):
        if (dtype := OUR_DTYPES.get(tensor.dtype)) is None:
            raise DispatchTypeError(f"{op.name}: {arg.name} is {tensor.dtype}, which it lacks.")
        shape = [convert_size(x) if isinstance(x, torch.SymInt) else x for x in tensor.shape]
        is_number = i in values.get(NUMBERS, ())
        specs.append(weak_spec(dtype.category) if is_number else TensorSpec(shape, dtype))
    arguments = schema.with_inputs(values, specs)
    args, kwargs = op.arrange([_with_ints(arguments.get(x.name), lambda _: 0) for x in op.args])
    info = pipeline.begin(op, tuple(args), kwargs, current_context())
    return untraced_with(NO_SCOPES, pipeline.run_without_data, info, settings, stages)


def _with_ints(value: Any, convert: Callable[[Any], int]) -> Any:
    """A value with an int in place of each symbolic int."""
    return tree_map(lambda x: convert(x) if isinstance(x, torch.SymInt) else x, value)
