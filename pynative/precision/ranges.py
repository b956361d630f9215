"""The magnitudes in each call of an audited run, and how near they come to a dtype's limit."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, NARROW, Number, float16
from ops.tags import Role
from pynative.precision.criteria import Criteria
from pynative.precision.describing import state_name
from pynative.precision.findings import Finding, describe_operand
from pynative.precision.measures import is_exact, magnitudes
from pynative.precision.outputs import ShadowOutput
from pynative.return_types import return_type
from pynative.run_info import FrontendOpRunInfo, Location
from pynative.tensor import Tensor

OPTIMIZER_PREFIX = "torch.optim."
"""The start of the scope that the bridge gives to an optimizer's ops."""
Phase = Literal["forward", "backward", "optimizer"]

Extent = tuple[float, float] | None
"""The least and the greatest magnitude, or None if all values are 0, masks or not finite."""


@return_type
class Range(NamedTuple):
    """The range of reference magnitudes in one call's result, or in an input that it casts."""

    op_name: str
    scope: str
    location: Location
    serial: int
    least: float
    most: float
    is_low: bool
    """Whether the values are rounded to a narrow float, perhaps inside a user's kernel."""
    dtype: Number | None = None
    """The narrow float that the values are rounded to, if it is known."""
    arg: str | None = None
    """The input that is cast, or None for the result."""
    phase: Phase = "forward"
    operand: str | None = None
    """``arg`` in plain words."""


@return_type
class Headroom(NamedTuple):
    """How near one op, on one line and in one scope, came to the limit of its dtype."""

    scope: str
    op_name: str
    location: Location
    ratio: float
    """The limit of ``dtype`` divided by ``magnitude``. Below 1, the values do not fit."""
    magnitude: float
    """The greatest magnitude in the reference run, apart from masks."""
    dtype: Number
    arg: str | None
    """The input whose cast had that magnitude, or None if the op's result had it."""
    phase: Phase
    operand: str | None
    """``arg`` in plain words, such as "the layer's weight" for ``mat2``."""


def headroom_of(ranges: Iterable[Range]) -> tuple[Headroom, ...]:
    """Return a row for each scope, op and line that rounds to a narrow float, least ratio first."""
    rows: dict[tuple[str, str, Location], Headroom] = {}
    for each in ranges:
        if each.dtype is not None:
            site = each.scope, each.op_name, each.location
            ratio = FLOATS[each.dtype].max / each.most
            if site not in rows or ratio < rows[site].ratio:
                details = (ratio, each.most, each.dtype, each.arg, each.phase, each.operand)
                rows[site] = Headroom(each.scope, each.op_name, each.location, *details)
    return tuple(sorted(rows.values(), key=lambda row: row.ratio))


def _is_constant(info: FrontendOpRunInfo, arg: str | None) -> bool:
    """A Python number or a clamp's bound needs no headroom, and counts only if it does not fit."""
    is_clamp = info.op_def.tags.role in (Role.CLIP, Role.MINIMUM, Role.MAXIMUM)
    given = (each.given for each in info.operands if each.name == arg)
    return any(spec.weak or (is_clamp and spec.shape == ()) for spec in given)


def _in_plain_words(info: FrontendOpRunInfo, arg: str) -> str:
    value = next(each.value for each in info.operands if each.name == arg)
    return describe_operand(arg, state_name(value), info.scope, info.op_def.tags.external)


class RangeLog:
    """The ranges of a run so far."""

    def __init__(self, criteria: Criteria) -> None:
        self._criteria = criteria
        self.ranges: list[Range] = []
        self._update_start: int | None = None
        """Between a backward pass and the next forward pass, the first range not yet in a phase."""

    def extent_of(self, values: Array, with_masks: Extent = None) -> Extent:
        """Return the extent of some values, without masks. Pass ``with_masks`` if it is known."""
        values = values.astype(np.float64) if is_exact(values) else values
        extent = with_masks or magnitudes(values)
        criteria, limit = self._criteria, FLOATS[float16].max
        margin = criteria.mask_margin * limit
        if extent is None or extent[1] < limit - margin:
            return extent
        is_mask = (values.real < -criteria.sure_mask_size) | (np.abs(values + limit) <= margin)
        return magnitudes(values[~is_mask])

    def note_cast(self, info: FrontendOpRunInfo, arg: str, dtype: Number, extent: Extent) -> None:
        """Add the range of a tensor that a call casts to a narrow float."""
        if not _is_constant(info, arg):
            self._add(info, extent, True, dtype, arg)

    def note_result(
        self,
        info: FrontendOpRunInfo,
        tensor: Tensor,
        reference: Array,
        in_casts: Iterable[Finding],
        is_low: bool,
    ) -> None:
        """Add the range of a tensor that a call made or wrote, from its reference values."""
        for each in in_casts:
            if _is_constant(info, each.arg):
                self._add(
                    info, self.extent_of(np.array(each.true_value)), True, each.dtype, each.arg
                )
        if is_exact(reference):
            return
        dtype = tensor.dtype if tensor.dtype in NARROW else None
        rounds_in_kernel = is_low and not info.op_def.tags.reproducible
        self._add(info, self.extent_of(reference), bool(dtype) or rounds_in_kernel, dtype, None)
        if info.op_def.writes and tensor._storage is not None:
            self._note_update()

    def note_untracked(self, info: FrontendOpRunInfo, result: ShadowOutput) -> None:
        """Of the results that are the same in every run, add only an optimizer's new weights."""
        is_weight = result.is_written and result.tensor._storage is not None
        if is_weight and self._update_start is not None:
            self.note_result(info, result.tensor, result.part_of(result.tensor), (), False)

    def _add(
        self,
        info: FrontendOpRunInfo,
        extent: Extent,
        is_low: bool,
        dtype: Number | None,
        arg: str | None,
    ) -> None:
        phase: Phase = "optimizer" if info.scope.startswith(OPTIMIZER_PREFIX) else "forward"
        if info.op_grad_info:
            phase = "backward"
        if extent is not None:
            operand = arg and _in_plain_words(info, arg)
            call_site = (info.op_name, info.scope, info.location, info.serial)
            self.ranges.append(Range(*call_site, *extent, is_low, dtype, arg, phase, operand))
        if phase == "backward":
            self._update_start = len(self.ranges)
        elif phase == "forward" and info.op_def.autocast == "low":  # Such as a matrix product.
            self._update_start = None

    def _note_update(self) -> None:
        """A Parameter was written, so the calls since the backward pass were an optimizer's."""
        if (start := self._update_start) is not None:
            self.ranges[start:] = [x._replace(phase="optimizer") for x in self.ranges[start:]]
            self._update_start = len(self.ranges)
