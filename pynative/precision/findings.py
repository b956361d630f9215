"""What an audit reports: findings, gaps and ranges."""

import enum
from typing import Any, NamedTuple

import attrs

from ops.dtype import Number, bfloat16, float8_e4m3fn, float8_e5m2, float16
from pynative.debug.tables import printable
from pynative.run_info import Location, OpGradInfo


class Kind(enum.StrEnum):
    """What went wrong."""

    OVERFLOW = "overflow"
    NAN = "NaN"
    UNDERFLOW = "underflow to zero"
    INACCURATE = "loss of accuracy"


TOLERANCE = {float16: 1e-2, bfloat16: 5e-2, float8_e4m3fn: 0.125, float8_e5m2: 0.25}
"""A relative error above this is more than ordinary rounding."""


@attrs.define(eq=False, repr=False, kw_only=True)
class Finding:
    """Some elements of one cast or one result that differ from the float32 run's."""

    kind: Kind
    op_name: str
    scope: str
    location: Location
    arg: str | None
    """The input whose cast it is in. None for the op's result."""
    dtype: Number
    index: tuple[int, ...]
    """The index of the worst element."""
    count: int
    true_value: Any
    """That element in the float32 run."""
    value: Any
    """That element in the real run."""
    serial: int
    """The serial number of its call."""
    op_grad_info: OpGradInfo | None = None
    """In a backward pass, the forward call, whose scope and location this has too."""
    is_torchs: bool = False
    """Whether the op is PyTorch's."""
    harmful: bool = False
    """Whether it changes the function's result."""
    magnified_by: str | None = None
    """For digits that were lost, the later call at which the error passed the tolerance."""

    @property
    def magnitude(self) -> float:
        """The size of ``true_value``."""
        return float(abs(self.true_value))

    @property
    def what(self) -> str:
        """The cast or the result, in words."""
        what = f"the cast of {self.arg} for {self.op_name}" if self.arg else self.op_name
        forward = self.op_grad_info
        return f"{what}, in the backward pass of {forward.op_name}" if forward else what

    @property
    def figures(self) -> tuple[str, str]:
        """``true_value`` and ``value``, with enough digits to tell them apart."""
        texts = figure(self.true_value), figure(self.value)
        for digits in range(4, 10):
            if texts[0] != texts[1]:
                break
            texts = f"{self.true_value:,.{digits}g}", f"{self.value:,.{digits}g}"
        return texts

    def __repr__(self) -> str:
        scope = f" in {printable(self.scope)}" if self.scope else ""
        others = f" and {self.count - 1:,} more" if self.count > 1 else ""
        true, actual = self.figures
        return (
            f"{self.kind} in {self.what} at {self.location}{scope}: element {list(self.index)}"
            f"{others}, truly {true}, came as {actual}"
        )


@attrs.frozen(repr=False)
class Gap:
    """A place where the audit lost sight of a value."""

    location: Location
    reason: str

    def __repr__(self) -> str:
        return f"{self.location}: {printable(self.reason)}"


class Range(NamedTuple):
    """The true magnitudes in one call: in its result, and in the findings of its casts."""

    op_name: str
    scope: str
    location: Location
    serial: int
    least: float
    most: float
    is_low: bool


def figure(number: Any) -> str:
    """A number with the digits that a reader wants."""
    if isinstance(number, int):
        return str(number)
    return f"{number:,.0f}" if 1e3 <= abs(number) < 1e9 else f"{number:.3g}"
