"""The gradient of an exported op. Its backward pass is a second op, so that torch can trace it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.autograd import forward_ad

from ops.errors import DispatchValueError
from ops.grad_rule import OUT
from ops.op_def import AnyOp
from ops.out_type import TENSOR
from pynative.context import Call, Interceptor, Proceed, untraced_with
from pynative.grad import vjp
from pynative.plan import written_in
from pynative.scopes.base import intercepting
from pynative.tensor import Tensor
from pynative.torch import private
from pynative.torch.export import kernels
from pynative.torch.export.schema import DRAW, NUMBERS, OpSchema, Values, returns_target
from pynative.torch.storages import tensors_in
from pynative.tree import tree_leaves

TorchOp = Callable[..., Any]


def differentiate(schema: OpSchema, forward: TorchOp, backward: TorchOp, values: Values) -> Any:
    """The op's kernel for autograd. A write is differentiated as a new value and a ``copy_``."""
    op, inputs = schema.op, schema.inputs_in(values)
    tensors = [tensor for _, tensor in inputs]
    _check_reverse_mode(op, tensors)
    if op.random:
        values = values | {DRAW: torch.empty(0, device="cpu")}
    if not torch.is_grad_enabled() or not any(each.requires_grad for each in tensors):
        with private.below_autograd():
            return forward(**values)
    if private.is_in_torch_func():
        raise DispatchValueError(
            f"{op.name}: torch.func cannot differentiate it. Use backward or torch.autograd.grad."
        )
    written = _written_positions(schema, values)
    before = [each.clone() if i in written else each for i, each in enumerate(tensors)]
    outputs = _Gradient.apply(schema, forward, backward, values, *before)
    for position, new_value in zip(written, outputs, strict=False):
        tensors[position].copy_(new_value)
    return kernels.as_result(schema, outputs[len(written) :])


def _check_reverse_mode(op: AnyOp, tensors: Sequence[torch.Tensor]) -> None:
    """Torch would take the tangent of a custom op's result to be zero."""
    if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise DispatchValueError(f"{op.name}: it has no derivative in forward mode.")


def _written_positions(schema: OpSchema, values: Values) -> list[int]:
    return [
        i for i, (arg, _) in enumerate(schema.inputs_in(values)) if arg.input and arg.input.write
    ]


class _Gradient(torch.autograd.Function):
    """Returns the new values of the written inputs, and then the op's outputs."""

    @staticmethod
    def forward(
        ctx: Any,
        schema: OpSchema,
        forward: TorchOp,
        backward: TorchOp,
        values: Values,
        *inputs: Any,
    ) -> tuple[torch.Tensor, ...]:
        written = _written_positions(schema, values)
        given = [each.clone() if i in written else each for i, each in enumerate(inputs)]
        with private.below_autograd():
            result = forward(**schema.with_inputs(values, given))
        outputs = (*(given[i] for i in written), *tensors_in(result))

        # Only what the rules name is saved, so all else may be freed, or written in place.
        names = [arg.name for arg, _ in schema.inputs_in(values)]
        ctx.needed = [i for i, needs in enumerate(ctx.needs_input_grad[4:]) if needs]
        rules = [schema.op.grad_rules.get(names[i]) for i in ctx.needed]
        saves = {name for rule in rules if rule for name in rule.saves}
        saved = [each if name in saves else None for name, each in zip(names, inputs, strict=True)]
        ctx.save_for_backward(*saved, *(outputs if OUT in saves else ()))
        ctx.layouts = [(each.shape, each.dtype, each.device) for each in inputs]
        ctx.schema, ctx.backward_op = schema, backward
        ctx.values = schema.with_inputs(values, range(len(inputs)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _check_reverse_mode(ctx.schema.op, grads)
        saved, count = ctx.saved_tensors, len(ctx.layouts)
        inputs = [
            torch.zeros((), dtype=dtype, device=device).expand(shape) if each is None else each
            for each, (shape, dtype, device) in zip(saved[:count], ctx.layouts, strict=True)
        ]
        values = {NUMBERS: []} | ctx.schema.with_inputs(ctx.values, inputs)
        values.pop(DRAW, None)
        found = ctx.backward_op(list(grads), list(saved[count:]), ctx.needed, **values)
        by_position = dict(zip(ctx.needed, found, strict=True))
        return (None, None, None, None, *map(by_position.get, range(count)))


def run_backward(schema: OpSchema, values: Values) -> list[torch.Tensor]:
    """The backward op's kernel, which runs the op's rules through ``vjp``."""
    op, tensors = schema.op, [tensor for _, tensor in schema.inputs_in(values)]

    def ours(theirs: Sequence[torch.Tensor], numbers: Sequence[int] = ()) -> list[Any]:
        return kernels.as_operands(op, [each.cpu() for each in theirs], numbers)

    inputs, grads, needed = (
        ours(tensors, values[NUMBERS]),
        ours(values["_grads"]),
        values["_needed"],
    )
    # If no rule reads the outputs, any tensors of their shapes and dtypes will do.
    outputs = ours(values["_outputs"] or values["_grads"])
    written = _written_positions(schema, values)

    def forward(*differentiated: Tensor) -> list[Tensor]:
        given = dict(enumerate(inputs)) | dict(zip(needed, differentiated, strict=True))
        given |= {i: given[i].copy() for i in written}
        result = kernels.call_op(op, schema.with_inputs(values, given.values()))
        made = () if returns_target(op) else tree_leaves(result, Tensor)
        return [*(given[i] for i in written), *made]

    def gradients() -> Any:
        with intercepting(_SavedOutputs(op, outputs)):
            _, pullback = vjp(forward, *(inputs[i] for i in needed))
        return pullback(grads)

    found = untraced_with(kernels.NO_SCOPES, gradients)
    return [kernels.to_torch(x, tensors[i].device) for i, x in zip(needed, found, strict=True)]


class _SavedOutputs(Interceptor):
    """Answers the op's call with the outputs of the forward pass, so its kernel runs only once."""

    def __init__(self, op: AnyOp, outputs: list[Tensor]) -> None:
        self._op, self._outputs = op, outputs

    def intercepts(self, op: AnyOp) -> bool:
        return op is self._op

    def call(self, call: Call, proceed: Proceed) -> Any:
        targets = written_in(call.op, call.values)
        for target, new_value in zip(targets, self._outputs, strict=False):
            np.copyto(target._data, new_value._data)
        made, out_type = self._outputs[len(targets) :], call.op.out_type
        if out_type is None or returns_target(call.op):
            return targets[0] if out_type else None
        return made[0] if out_type is TENSOR else in_container(out_type.container, made)


def in_container(container: Any, outputs: Sequence[Any]) -> Any:
    """Several outputs as a list, a tuple or a NamedTuple."""
    return container(outputs) if container in (list, tuple) else container(*outputs)


def run_fake_backward(schema: OpSchema, values: Values) -> list[torch.Tensor]:
    """The backward op's kernel for tensors without values."""
    tensors = [tensor for _, tensor in schema.inputs_in(values)]
    return [tensors[i].new_empty(tensors[i].shape) for i in values["_needed"]]


def reject_second_derivative(op: AnyOp, ctx: Any, *grads: Any) -> NoReturn:
    """The backward op's own gradient."""
    raise DispatchValueError(
        f"{op.name}: an exported op has no second derivative.\n"
        "Take it with pn.grad, or write this part of the model with torch's ops."
    )
