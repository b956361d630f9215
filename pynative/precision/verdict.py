"""What an audit found, as data."""

from typing import Any

import attrs

from ops.dtype import Number
from pynative.precision.findings import Finding, Gap, Kind, Range
from pynative.precision.gradients import Scales
from pynative.settings import AutocastPolicy


@attrs.frozen(repr=False, eq=False, kw_only=True)
class Verdict:
    """The fields of a ``Report``, which adds the text and the web page."""

    findings: tuple[Finding, ...]
    """The findings, in the order of the run."""
    gaps: tuple[Gap, ...]
    """The places where the audit could not track a value."""
    result: Any
    """What the function returned."""
    dtype: Number
    ranges: tuple[Range, ...]
    policy: AutocastPolicy | None
    unmatched: tuple[str, ...]
    """The patterns of ``keep_float32`` that covered no call."""
    scopes: tuple[str, ...]
    """The scopes that calls ran in."""
    scales: Scales | None
    """The safe loss scales, if a backward pass had gradients in float16."""
    has_16_bit_weights: bool
    gradient_error: float | None
    """The error of the worst layer's gradient, if there was a backward pass."""
    is_low: bool
    """Whether anything was computed in 16 bits."""

    @property
    def culprit(self) -> Finding | None:
        """The first harmful finding."""
        return next((each for each in self.findings if each.harmful), None)

    @property
    def ok(self) -> bool:
        """Whether every value was tracked, and nothing harmful happened."""
        return self.culprit is None and not self.gaps

    @property
    def loss_scale(self) -> float | None:
        """If scaling the loss is the fix, a safe power of two to multiply the loss by."""
        harmful = [each for each in self.findings if each.harmful]
        if self.scales is None or not any(each.op_grad_info for each in harmful):
            return None
        culprit = harmful[0]
        if culprit.op_grad_info is None and culprit.kind in (Kind.OVERFLOW, Kind.NAN):
            return None  # The forward pass has failed already.
        return 2.0**self.scales.best if self.scales.needs_scaling else None
