"""What a plan holds about each input."""

from collections.abc import Iterator
from typing import Any, Literal

import attrs

from ops.args import Input
from ops.device import Device
from ops.dtype import Number
from ops.spec import TensorSpec


@attrs.define(eq=False, weakref_slot=False)
class OperandCasts:
    """The casts of one tensor or number. Without ``layouts``, they hold for any shape."""

    name: str
    input_rule: Input
    kind: Literal["tensor", "number", "numpy scalar"]
    device: Device
    """The device that it comes from."""
    dtypes: tuple[Number, ...]
    """Its own dtype, and each that it is cast to. The op's kernel gets the last."""
    layouts: tuple[TensorSpec, TensorSpec] | None
    """Its spec as it comes and as the kernel wants it, if either has a format."""


InputCasts = OperandCasts | tuple[OperandCasts | None, ...] | None
"""A tuple is for a sequence or an index. None is for an absent input, or an index's basic part."""


def operands_in(casts: tuple[InputCasts, ...]) -> Iterator[OperandCasts]:
    """Each operand, those in sequences and indices too."""
    for each in casts:
        if isinstance(each, tuple):
            yield from filter(None, each)
        elif each is not None:
            yield each


def index_parts(index: Any) -> tuple[Any, ...]:
    """What stood between the square brackets, as a tuple."""
    return index if type(index) is tuple else (index,)
