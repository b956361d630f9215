"""``Plan``: what the stages decided for one call signature. A backend compiles it."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs

from ops.args import Input
from ops.device import Device
from ops.dtype import Kind, Number
from ops.op_def import AnyOp
from ops.out_type import ANY, TENSOR, OutType
from ops.recipes import Quantization
from ops.spec import TensorSpec
from pynative.tree import tree_leaves

Overflow = Literal["raise", "saturate", "exact"]
"""What happens to a Python int that an integer dtype cannot hold."""


@attrs.frozen(eq=False, weakref_slot=False)
class OperandCasts:
    """The casts of one tensor or number. Without ``layouts``, they hold for any shape."""

    name: str
    input_rule: Input
    kind: Literal["tensor", "number", "numpy scalar"]
    device: Device
    """The device that the operand comes from."""
    dtypes: tuple[Number, ...]
    """The operand's own dtype, and then each dtype that it is cast to. The kernel gets the last."""
    layouts: tuple[TensorSpec, TensorSpec] | None
    """The operand's spec as given and as the kernel wants it, if either has a format."""
    quantization: Quantization | None = None
    """How a recipe rounds the operand, after all else."""


InputCasts = OperandCasts | tuple[OperandCasts | None, ...] | None
"""A tuple is for a sequence or an index. None is for an absent input, or an int or a slice."""


@attrs.frozen(eq=False)
class Plan:
    """The decisions for one call signature: device, casts, attributes and output specs."""

    op: AnyOp
    device: Device
    casts: tuple[InputCasts, ...]
    """For each of the op's inputs."""
    input_specs: tuple[Any, ...]
    """For each of the op's inputs, its spec after the casts, as ``infer`` got it."""
    attributes: dict[str, Any]
    """The static attributes, checked. The other attributes come with each call."""
    out_type: OutType | None
    out_specs: tuple[TensorSpec, ...] | None

    @property
    def operands(self) -> list[OperandCasts]:
        """The casts of each tensor and number, those in sequences and indices too."""
        return list(tree_leaves(self.casts))

    @property
    def has_known_shapes(self) -> bool:
        """Whether every size of every output is predicted."""
        specs = self.out_specs
        return specs is not None and all(x.shape is not None and None not in x.shape for x in specs)

    @property
    def returns_one_tensor(self) -> bool:
        """Whether the result is predicted to be a tensor, and not a sequence of them."""
        return self.out_type is TENSOR or (self.out_type is ANY and len(self.out_specs or ()) == 1)

    @property
    def returns_view(self) -> bool:
        """Whether the outputs share the first input's memory, as far as specs can tell."""
        op = self.op
        if not op.view or not self.out_specs:
            return False
        first, *others = self.operands
        if op.writes:
            return True
        is_converted = len(first.dtypes) > 1 or first.device is not self.device
        changes_dtype = self.out_specs[0].dtype is not first.dtypes[0]
        gathers = op.indexes and bool(others)
        return not (is_converted or changes_dtype or gathers or self.attributes.get("copy"))

    @property
    def returns_input(self) -> bool:
        """Whether the result is the first input itself: as for a write or a needless cast."""
        if not self.returns_view:
            return False
        op = self.op
        if op.writes and op.tags.memory_safe:
            return True
        return (op.writes or op.any_format) and self.out_specs == self.input_specs[:1]


def index_parts(index: Any) -> tuple[Any, ...]:
    """The values between the square brackets, as a tuple."""
    return index if type(index) is tuple else (index,)


def written_in(op: AnyOp, values: Sequence[Any]) -> list[Any]:
    """The tensors or arrays among a call's values that the op writes."""
    return list(tree_leaves([values[position] for position in op.written_positions]))


def overflow_rule(op: AnyOp, rule: Input, dtype: Number) -> Overflow:
    """What happens to a Python int that an input's dtype cannot hold."""
    if dtype.category is not Kind.INT:
        return "raise"
    if rule.reads == "bound":
        return "saturate"
    return "exact" if op.promote == "compare" else "raise"
