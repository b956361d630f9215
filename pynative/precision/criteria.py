"""``Criteria``: the thresholds by which an audit judges values. Turn NumPy's warnings off."""

import math
from collections.abc import Mapping

import attrs
import numpy as np

from ops.casting import Array
from ops.dtype import Number, bfloat16, float8_e4m3fn, float8_e5m2, float16
from pynative.precision.measures import all_finite, is_exact, norm, ratio, same

_MEDIAN_SAMPLE = 4096  # A median is taken from about this many elements.


@attrs.frozen(kw_only=True)
class Criteria:
    """The thresholds, and the measures of error that depend on them."""

    tolerances: Mapping[Number, float] = {
        float16: 1e-2,
        bfloat16: 5e-2,
        float8_e4m3fn: 0.125,
        float8_e5m2: 0.25,
    }
    """For each format, the relative error above which more than ordinary rounding has happened."""
    rtol: float | None = None
    """The user's tolerance, which replaces those of the formats and ``gradient_rounding``."""
    spread_share: float = 0.4
    """An error is spread over many ops if no line causes this share of the squared error."""

    mask_size: float = 1e4
    """A value at least this large may be a mask, so it does not count towards a typical size."""
    sure_mask_size: float = 1e8
    """A negative value at least this large is a mask, and not an activation that has overflowed."""
    mask_margin: float = 1e-3
    """A value within this share of float16's minimum is a mask, to which a score may be added."""
    large_share: float = 0.1
    """If each sign has more than this share of such large values, they are no mask."""
    outlier_ratio: float = 100
    """An element that is this many times the typical magnitude is an outlier."""
    least_ordinary_size: float = 0.01
    """When there are outliers, the other elements count as at least this large."""
    compensation_share: float = 1e-3
    """State may be a Kahan sum's compensation if its reference is below this share of its size."""
    reference_noise: float = 2.0**-20
    """A write that changes a tensor by less than this share is within float32's own rounding."""

    negligible_error: float = 2.0**-11
    """A fault is no longer followed once no element's relative error exceeds this..."""
    negligible_size: float = 1e-5
    """...apart from errors that are smaller than this share of the tensor's typical size."""
    clamp_near_limit: float = 0.9
    """The reference run ignores a clamp whose bound is at least this share of float16's limit."""

    close_call_reach: float = 3
    """An op makes a close call if it hides a buffer's random move, but not this many times it."""

    gradient_rounding: float = 0.1
    """The error that rounding may cause in a gradient, or in the update of a weight. A few flipped
    ReLUs cost several per cent."""
    gradient_noise_ratio: float = 10
    """An error of this many times a gradient means that the true gradient is about 0."""
    scaled_gradient_error: float = 0.002
    """At a safe loss scale, rounding to subnormal numbers changes no gradient by more than this."""

    @property
    def finite_mask(self) -> float:
        """The finite value that a shadow run uses in place of a mask of -inf."""
        return -10 * self.sure_mask_size

    def typical_size(self, x: Array) -> float:
        """Return the root mean square of the finite elements, ignoring mask values."""
        if x.size and x.real.min() > -self.mask_size and all_finite(x):
            return norm(x) / math.sqrt(x.size)
        finite = x[np.isfinite(x)]
        unmasked = finite[finite.real > -self.mask_size]
        counted = unmasked if unmasked.size else finite
        return norm(counted) / math.sqrt(counted.size) if counted.size else 0.0

    def relative_error(self, x: Array, reference: Array) -> float:
        """Return the relative L2 error, with or without the outliers, whichever is larger.

        The error is inf if only one array has an inf or a NaN in some position. For ints and bools,
        the error is the share of elements that differ.
        """
        if x.shape != reference.shape:
            return math.inf
        if is_exact(reference):
            return float(np.mean(x != reference)) if reference.size else 0.0
        errors = np.asarray(x - reference)
        if not all_finite(errors):
            finite = np.isfinite(errors)
            if not same(x, reference)[~finite].all():
                return math.inf
            errors, reference = errors[finite], reference[finite]
        error, size = norm(errors), norm(reference)
        if not error or size <= self.outlier_ratio:  # Then no element is an outlier.
            return ratio(error, size)
        sizes = np.abs(reference).ravel()
        ordinary = self._ordinary(sizes, reference.real)
        if ordinary is None:
            return error / size
        least = self.least_ordinary_size * math.sqrt(ordinary.sum())
        return max(error / size, norm(errors.ravel()[ordinary]) / max(norm(sizes[ordinary]), least))

    def _ordinary(self, sizes: Array, values: Array) -> Array | None:
        """Select the sizes that are not outliers, or None if all are. Most sizes may be a mask."""
        if not sizes.size or sizes.max() <= self.outlier_ratio:
            return None
        # A mask has one sign. Large values of both signs are only a tensor of large values.
        rarer_sign = min(np.count_nonzero(x >= self.mask_size) for x in (values, -values))
        unmasked = (
            sizes if rarer_sign > self.large_share * sizes.size else sizes[sizes < self.mask_size]
        )
        if not unmasked.size:
            return None
        typical = float(np.median(unmasked[:: 1 + unmasked.size // _MEDIAN_SAMPLE]))
        ordinary: Array = sizes <= self.outlier_ratio * max(typical, 1)
        return None if ordinary.all() else ordinary

    def far_from(self, x: Array, reference: Array, tolerance: float) -> Array:
        """Return where ``abs(x - reference) > tolerance * (abs(reference) + its typical size)``."""
        if is_exact(reference):
            return np.asarray(x != reference)
        errors = np.abs(x - reference)
        largest = errors.max(initial=0)
        if math.isfinite(largest) and largest <= tolerance * self.typical_size(reference):
            return np.zeros(errors.shape, bool)
        sizes = np.abs(reference)
        far = np.asarray(~(errors <= tolerance * sizes) | np.isinf(reference))
        if far.any():
            allowed = tolerance * (sizes + self.typical_size(reference))
            far &= ~((np.isfinite(reference) & (errors <= allowed)) | same(x, reference))
        return far

    def is_negligible(self, x: Array, reference: Array) -> bool:
        """Whether what remains of a fault is no larger than the rounding of 16-bit floats.

        A zero in place of a tiny value is not negligible, because a log or a division may follow.
        """
        if is_exact(reference):
            return False
        differing = ~same(x, reference)
        wrong, right = x[differing], reference[differing]
        errors = np.abs(wrong - right)
        if not np.isfinite(errors).all() or not wrong.all():
            return False
        large = errors[errors > self.negligible_error * np.abs(right)]
        return not large.size or bool(
            large.max() <= self.negligible_size * self.typical_size(reference)
        )
