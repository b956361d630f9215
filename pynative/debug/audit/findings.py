"""What an audit reports: findings, gaps and ranges. And which elements of a result are wrong."""

import enum
from typing import Any, NamedTuple

import attrs
import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, Number, bfloat16, float8_e4m3fn, float8_e5m2, float16
from pynative.debug.audit.measures import far_from, is_exact
from pynative.debug.tables import printable
from pynative.run_info import FrontendOpRunInfo, Location, OpGradInfo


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
    """Of the worst element."""
    count: int
    true_value: Any
    """That element in the float32 run."""
    value: Any
    """That element as it came."""
    serial: int
    """That of its call."""
    op_grad_info: OpGradInfo | None = None
    """In a backward pass, the forward call, whose scope and location this has too."""
    is_torchs: bool = False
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
        true, came = self.figures
        return (
            f"{self.kind} in {self.what} at {self.location}{scope}: element {list(self.index)}"
            f"{others}, truly {true}, came as {came}"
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


def finding_in(
    info: FrontendOpRunInfo,
    kind: Kind,
    dtype: Number,
    mask: Array,
    *,
    came: Array,
    true: Array,
    arg: str | None = None,
) -> Finding:
    """The elements under a mask. The worst is the most wrong, or the greatest one out of range."""
    is_by_error = kind is Kind.INACCURATE and not is_exact(true)
    worst, count = _greatest(came - true if is_by_error else true, mask)
    return Finding(
        kind=kind,
        op_name=info.op_name,
        scope=info.scope,
        location=info.location,
        arg=arg,
        dtype=dtype,
        index=worst,
        count=count,
        true_value=true[worst].item(),
        value=came[worst].item(),
        serial=info.serial,
        op_grad_info=info.op_grad_info,
        is_torchs=info.op_def.is_torch,
    )


def _greatest(values: Array, mask: Array) -> tuple[tuple[int, ...], int]:
    """The index of the greatest size under a mask, or of a NaN, and how many are under it."""
    if mask.flags.f_contiguous and not mask.flags.c_contiguous:  # As a transposed weight is.
        index, count = _greatest(values.T, mask.T)
        return index[::-1], count
    count = int(np.count_nonzero(mask))
    if count > mask.size // 16 and not is_exact(values):
        place = np.argmax(np.where(mask, np.abs(values), -1))
    else:
        places = np.flatnonzero(mask)
        place = places[np.argmax(np.abs(np.asarray(values).flat[places]))]
    return tuple(map(int, np.unravel_index(place, mask.shape))), count


def out_of_range(values: Array, dtype: Number) -> dict[Kind, Array]:
    """The elements that a cast to a narrow float takes out of range, or to 0."""
    limits = FLOATS[dtype]
    sizes = np.abs(values.astype(np.float64) if is_exact(values) else values)
    masks = {}
    if not sizes.max(initial=0) < limits.overflows:
        masks[Kind.OVERFLOW] = np.isfinite(sizes) & (sizes >= limits.overflows)
    if (tiny := sizes <= limits.smallest / 2).any():
        masks[Kind.UNDERFLOW] = tiny & (sizes > 0)
    return {kind: np.asarray(mask) for kind, mask in masks.items() if mask.any()}


Cause = Kind | list[Finding]
"""What is wrong with a result's elements, or the findings in the casts that made them wrong."""


def wrong_elements(
    came: Array, due: Array, dtype: Number, in_casts: list[Finding]
) -> list[tuple[Cause, Array]]:
    """Where a result is not what was ``due`` from its own inputs, by cause."""
    limits, finite, sizes = FLOATS[dtype], np.isfinite(due), np.abs(due)
    far = far_from(came, due, TOLERANCE[dtype])
    zeroed = (came == 0) & (due != 0) & finite
    if not far.any() and not zeroed.any():
        return []
    lots: list[tuple[Cause, Array]]
    if overflowed := [each for each in in_casts if each.kind is Kind.OVERFLOW]:
        lots = [(overflowed, far | zeroed)]
    else:
        infinite = (np.isinf(came) if limits.has_inf else np.isnan(came)) & finite
        too_great = infinite & (sizes >= limits.overflows) if in_casts else infinite
        too_small = zeroed & (sizes <= limits.smallest / 2)
        rest = (far | zeroed if in_casts else far) & ~too_great & ~too_small
        lots = [(Kind.OVERFLOW, too_great), (Kind.UNDERFLOW, too_small)]
        if in_casts:
            lots.append((in_casts, rest))
        elif not is_exact(due):  # Some comparisons always flip by rounding: their share is judged.
            lots += [(Kind.NAN, rest & np.isnan(came)), (Kind.INACCURATE, rest & ~np.isnan(came))]
    return [(cause, np.asarray(mask)) for cause, mask in lots if mask.any()]
