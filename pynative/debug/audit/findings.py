"""Findings, and spotting them in one cast or one result."""

import enum
from typing import NamedTuple

import attrs
import numpy as np

from ops.casting import Array
from ops.dtype import Number, bfloat16, float16
from pynative.debug.audit.measures import far_from
from pynative.debug.tables import printable
from pynative.run_info import FrontendOpRunInfo, Location


class Kind(enum.StrEnum):
    """What went wrong."""

    OVERFLOW = "overflow"
    NAN = "NaN"
    UNDERFLOW = "underflow to zero"
    INACCURATE = "loss of accuracy"


class Limits(NamedTuple):
    """Where a 16-bit float gives out."""

    overflows: float
    """Sizes from here up round to inf."""
    vanishes: float
    """Sizes from here down round to 0."""
    tolerance: float
    """A relative error above this is more than ordinary rounding."""


LIMITS = {
    float16: Limits(65520.0, 2.0**-25, 1e-2),
    bfloat16: Limits(511 * 2.0**119, 2.0**-134, 5e-2),
}


@attrs.define(eq=False, repr=False)
class Finding:
    """Some elements of one cast or one result that a wider computation gets otherwise."""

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
    magnitude: float
    """The size of that element's true value, computed wide."""
    serial: int
    """That of its call."""
    harmful: bool = False
    """Whether it changes the function's result."""

    @property
    def what(self) -> str:
        """The cast or the result, in words."""
        return f"the cast of {self.arg} for {self.op_name}" if self.arg else self.op_name

    def __repr__(self) -> str:
        scope = f" in {printable(self.scope)}" if self.scope else ""
        others = f" and {self.count - 1:,} more" if self.count > 1 else ""
        return (
            f"{self.kind} in {self.what} at {self.location}{scope}: element {list(self.index)}"
            f"{others}, truly {figure(self.magnitude)}"
        )


class Range(NamedTuple):
    """The true magnitudes in one result."""

    op_name: str
    scope: str
    location: Location
    serial: int
    least: float
    most: float
    is_low: bool


def figure(size: float) -> str:
    """A size with the digits that a reader wants."""
    return f"{size:,.0f}" if 1e3 <= size < 1e9 else f"{size:.3g}"


class Spot(NamedTuple):
    """A finding, but for its call."""

    kind: Kind
    place: tuple[int, ...]
    elements: int
    magnitude: float

    def at(self, info: FrontendOpRunInfo, arg: str | None, dtype: Number) -> Finding:
        """The finding."""
        return Finding(
            self.kind,
            info.op_name,
            info.scope,
            info.location,
            arg,
            dtype,
            self.place,
            self.elements,
            self.magnitude,
            info.serial,
        )


def spot(kind: Kind, mask: Array, true: Array, badness: Array | None = None) -> Spot:
    """The elements under a mask. The worst is by default the one that is truly greatest."""
    places = np.flatnonzero(mask)
    ranks = np.abs((true if badness is None else badness).flat[places])
    worst = places[np.argmax(np.nan_to_num(ranks, nan=np.inf))]
    index = tuple(map(int, np.unravel_index(worst, true.shape)))
    return Spot(kind, index, len(places), float(np.abs(true.flat[worst])))


def spots_in_cast(values: Array, dtype: Number) -> list[Spot]:
    """What a cast to a 16-bit float takes to inf or to 0."""
    limits = LIMITS[dtype]
    sizes = np.abs(values.astype(np.float64) if values.dtype.kind in "biu" else values)
    masks = {Kind.UNDERFLOW: sizes <= limits.vanishes}
    if masks[Kind.UNDERFLOW].any():
        masks[Kind.UNDERFLOW] &= sizes > 0
    if not sizes.max(initial=0) < limits.overflows:
        masks = {Kind.OVERFLOW: np.isfinite(sizes) & (sizes >= limits.overflows), **masks}
    return [spot(kind, mask, values) for kind, mask in masks.items() if mask.any()]


def faults_in_result(
    actual: Array, true: Array, dtype: Number, in_casts: list[Finding]
) -> list[tuple[Kind | list[Finding], Array]]:
    """The wrong elements of a result, each lot with its kind or with the casts that caused it."""
    limits, finite, sizes = LIMITS[dtype], np.isfinite(true), np.abs(true)
    far = far_from(actual, true, limits.tolerance)
    infinite, zeroed = np.isinf(actual) & finite, (actual == 0) & (true != 0) & finite
    overflowed = [each for each in in_casts if each.kind is Kind.OVERFLOW]
    lots: list[tuple[Kind | list[Finding], Array]]
    if overflowed:
        lots = [(overflowed, far | zeroed)]
    else:
        too_great, too_small = (
            infinite & (sizes >= limits.overflows),
            zeroed & (sizes <= limits.vanishes),
        )
        lots = [(Kind.OVERFLOW, too_great if in_casts else infinite), (Kind.UNDERFLOW, too_small)]
        if in_casts:
            lots.append((in_casts, (far | zeroed) & ~too_great & ~too_small))
        else:
            lots.append((Kind.NAN, np.isnan(actual) & ~np.isnan(true)))
            lots.append((Kind.INACCURATE, zeroed & far & ~too_small))
    return [(cause, mask) for cause, mask in lots if mask.any()]
