"""Variants of a sample with values that a short, hand-written sample seldom has."""

import numpy as np

from ops.casting import Array
from pynative.debug.check.case import Case, in_double, is_floating, largest_size
from pynative.debug.check.comparing import Tolerance

LARGE = 300
"""Its square overflows float16, and its exponential overflows float32 but not float64."""


def with_mixed_signs(case: Case) -> Case | None:
    """Negate every other element of each real tensor whose elements all have one sign.

    Return None if that leaves the op's domain, as it does for a logarithm.
    """

    def mixed(x: Array) -> Array:
        values = in_double(x)
        if np.iscomplexobj(x) or not ((values <= 0).all() or (values >= 0).all()):
            return values
        if 0 < values.max(initial=0) <= 1:  # These may be probabilities.
            return values
        return np.where(np.arange(x.size).reshape(x.shape) % 2, values, -values)

    variant = case.with_floats(mixed)
    is_in_domain = variant.outcome is not None and _non_finite(variant) <= _non_finite(case)
    return variant if is_in_domain else None


def gross_errors_only(tolerance: Tolerance) -> Tolerance:
    """Large values lose digits in any kernel, and push some results close to 0."""
    return Tolerance(max(tolerance.rtol or 0, 0.1), max(tolerance.atol or 0, 1e-3), sample_rtol=0)


def with_large_values(case: Case) -> Case:
    """Scale each float tensor up, until its largest element is ``LARGE``."""
    return case.with_floats(lambda x: in_double(x) * max(LARGE / (largest_size(x) or LARGE), 1))


def _non_finite(case: Case) -> int:
    results = filter(is_floating, (case.outcome or {}).values())
    return sum(int(np.count_nonzero(~np.isfinite(each))) for each in results)
