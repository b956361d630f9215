"""Takes one of torch's ops through the five stages, for the interceptors that want it.

Torch has made the casts and will check the arguments, so the stages only record its decisions. They
never reject a call, and the caller gets torch's own result.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs
import torch

from ops.binding import bind
from ops.dtype import Number
from ops.errors import DispatchError
from ops.out_type import OPEN_TUPLE, TENSOR
from ops.promotion import RULE_SETS
from pynative import pipeline
from pynative.context import current_context, intercept
from pynative.pipeline.implicit_cast import implicit_cast
from pynative.pipeline.mixed_precision import add_quantization
from pynative.pipeline.predict import predict
from pynative.pipeline.signature_cast import signature_cast as our_signature_cast
from pynative.run_info import FrontendOpRunInfo
from pynative.settings import Settings
from pynative.tensor import Tensor
from pynative.torch.definitions import Schema, op_for, outputs_in
from pynative.torch.recipes import QuantizedProduct
from pynative.torch.sites import OpSite
from pynative.torch.storages import (
    CAST_OF,
    OUR_DTYPES,
    PARAMETERS,
    local_part,
    source_view,
    tensor_over,
    tensors_in,
    torch_storage_of,
    why_untracked,
)
from pynative.tree import tree_map

_TORCH_RULES = Settings(rules=RULE_SETS["torch"])

NameOf = Callable[[torch.Tensor], str | None]


def operand_for(tensor: torch.Tensor, name_of: NameOf) -> Tensor:
    """Return a pynative Tensor for a torch tensor, and name a Parameter's or a buffer's storage."""
    name_storage(tensor, name_of)
    return tensor_over(local_part(tensor))


def name_storage(tensor: torch.Tensor, name_of: NameOf) -> None:
    """Note whether a tensor's memory is a Parameter's, and its name in the model."""
    if isinstance(tensor, torch.nn.Parameter):
        PARAMETERS[torch_storage_of(local_part(tensor))] = None
    if name := name_of(tensor):
        torch_storage_of(local_part(tensor)).name = name


@attrs.define(eq=False)
class TorchCall:
    """A call whose tensors can all be tracked. ``kernel`` runs the real op."""

    schema: Schema
    values: list[Any]
    kernel: Callable[[], Any]
    name_of: NameOf
    is_cuda: bool = False
    """Whether ``kernel`` gives the results of CUDA's 16-bit kernels."""
    quantized: QuantizedProduct | None = None
    """The decisions that ``kernel`` carries out, if the call is a product under a recipe."""
    result: Any = None
    _casts: dict[int, tuple[Number, str]] = attrs.Factory(dict)
    """The dtype that autocast gave each input, and the reason, by the ``id`` of the Tensor."""

    def run(self, site: OpSite, part_of: str | None) -> Any:
        """Take the call through the stages."""
        op = op_for(self.schema, self.values, part_of, self.is_cuda)
        context = current_context()
        if context.stack.chain_for(op) is None:
            if op.view:  # A later op may get only the view, which has no name of its own.
                name_storage(self.values[0], self.name_of)
            return self.kernel()
        given = [
            tree_map(self._input, _flattened(value) if type(value) is list else value)
            if arg.input
            else tree_map(_attribute, value)
            for arg, value in zip(op.args, self.values, strict=True)
        ]
        args, kwargs = op.arrange(given)
        info = pipeline.begin(op, tuple(args), kwargs, context, site.location)
        info.scope, info.rules, info.op_grad_info = site.scope, "torch", site.op_grad_info
        stages = (implicit_cast, self.mixed_precision, signature_cast, predict, self.execute)
        pipeline.run(info, context, stages)
        return self.result

    def _input(self, value: Any) -> Any:
        """Convert an input. Autocast's copy of a tensor appears as the original plus a cast."""
        if not isinstance(value, torch.Tensor):
            return value
        cast_of = CAST_OF.get(torch_storage_of(value))
        if cast_of is None:
            return operand_for(value, self.name_of)
        source = source_view(value, cast_of.source)
        self._casts[id(source)] = cast_of.dtype, cast_of.reason
        return source

    def mixed_precision(self, info: FrontendOpRunInfo, settings: Settings) -> None:
        """Record the casts that were made above autograd."""
        for operand in info.operands:
            if cast := self._casts.get(id(operand.value)):
                info.add_cast(operand, "mixed_precision", *cast)
        if self.quantized is not None:
            product, dtype = self.quantized.product, self.quantized.dtype
            for operand in [each for each in info.operands if each.spec.dtype is not dtype]:
                info.add_cast(operand, "mixed_precision", dtype, self.quantized.reason)
            for operand, each in zip(info.operands[-2:], self.quantized.quantizations, strict=True):
                add_quantization(info, operand, product, each.role, each.axis)

    def execute(self, info: FrontendOpRunInfo, settings: Settings) -> None:
        """Pass the call through the interceptors, to torch's kernel."""
        values = bind(info.op_def, info.args, info.kwargs)
        intercept(info.op_def, values, lambda: self._run_kernel(info), info=info)

    def _run_kernel(self, info: FrontendOpRunInfo) -> Any:
        self.result = self.kernel()
        written = [each for each in info.operands if each.input_rule.write]
        targets = list(tensors_in([self.values[i] for i in info.op_def.written_positions]))
        for operand, target in zip(written, targets, strict=True):
            operand.value = tensor_over(target)  # An `out=` may have been resized.
            if operand.value._storage is not None:
                operand.value._storage.note_write()
        made = outputs_in(self.result, self.values if self.schema.has_effects else targets)
        info.outputs = tuple(tensor_over(each) for each in made if not why_untracked(each))
        info.out_specs = tuple(each.spec for each in info.outputs)
        is_one = len(info.outputs) == 1
        info.out_type = TENSOR if is_one else OPEN_TUPLE if info.outputs else None
        info.result = info.outputs[0] if is_one else info.outputs or None
        info.stage = "execute"
        return info.result


def signature_cast(info: FrontendOpRunInfo, settings: Settings) -> None:
    """Record the promotion that torch's kernel will make, if the kernel accepts the dtypes."""
    with contextlib.suppress(DispatchError):
        our_signature_cast(info, _TORCH_RULES)


def _flattened(members: list[Any]) -> tuple[Any, ...]:
    """A collective such as ``all_gather`` takes a list of lists of tensors."""
    is_nested = bool(members) and type(members[0]) is list
    return tuple(tensors_in(members) if is_nested else members)


def _attribute(value: Any) -> Any:
    if isinstance(value, torch.Tensor):  # An empty `out=`.
        return OUR_DTYPES[value.dtype]
    return OUR_DTYPES.get(value, value) if isinstance(value, torch.dtype) else value
