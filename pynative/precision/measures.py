"""Measures of the distance between two arrays. Call these with NumPy's warnings off."""

import math

import numpy as np

from ops.casting import Array, upcast
from pynative.tensor import Tensor

_MASK_SIZE = 1e4  # A value at least this large may be a mask.
_OUTLIER_RATIO = 100  # An element this many times the typical magnitude is an outlier.
_MIN_ORDINARY_SIZE = 0.01  # When there are outliers, the other elements count as at least this.
_MEDIAN_SAMPLE = 4096  # A median is taken from about this many elements.


def values_of(tensor: Tensor) -> Array:
    """Return a tensor's values, with narrow floats converted to float32."""
    return upcast(tensor._values())


def is_exact(x: Array) -> bool:
    """Whether an array holds ints or bools."""
    return x.dtype.kind in "biu"


def same(a: Array, b: Array) -> Array:
    """Elementwise equality, in which NaN equals NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def norm(x: Array) -> float:
    """Return the L2 norm, which is finite if every element is finite."""
    flat = np.ravel(x, "K")
    square = float(np.vdot(flat, flat).real)
    if not 1e-30 < square < math.inf and flat.any():  # The squares left the dtype's range.
        largest = float(np.abs(flat).max())
        scaled = flat.astype(np.promote_types(flat.dtype, np.float64)) / largest
        return largest * math.sqrt(float(np.vdot(scaled, scaled).real))
    return math.sqrt(square)


def ratio(error: float, size: float) -> float:
    """Return ``error / size``, where ``0 / 0`` is 0 and any other division by 0 is inf."""
    if not error:
        return 0.0
    return error / size if size else math.inf


def finite_difference(x: Array, y: Array) -> Array:
    """Return ``x - y`` in floats, with 0 wherever the difference is not finite."""
    difference = np.asarray(x.astype(np.float64) - y if is_exact(x) else x - y)
    is_finite = np.isfinite(difference)
    return difference if is_finite.all() else np.where(is_finite, difference, 0)


def _ordinary(sizes: Array) -> Array | None:
    """Select the sizes that are not outliers, or None if all are. Most sizes may be a mask."""
    if not sizes.size or sizes.max() <= _OUTLIER_RATIO:
        return None
    unmasked = sizes[sizes < _MASK_SIZE]
    if not unmasked.size:
        return None
    typical = float(np.median(unmasked[:: 1 + unmasked.size // _MEDIAN_SAMPLE]))
    ordinary: Array = sizes <= _OUTLIER_RATIO * max(typical, 1)
    return None if ordinary.all() else ordinary


def typical_size(x: Array) -> float:
    """Return the root mean square of the finite elements, ignoring mask values."""
    if x.size and x.real.min() > -_MASK_SIZE and np.isfinite(x).all():
        return norm(x) / math.sqrt(x.size)
    finite = x[np.isfinite(x)]
    unmasked = finite[finite.real > -_MASK_SIZE]
    counted = unmasked if unmasked.size else finite
    return norm(counted) / math.sqrt(counted.size) if counted.size else 0.0


def relative_error(x: Array, reference: Array) -> float:
    """Return the relative L2 error, with or without the outliers, whichever is larger.

    The error is inf if only one array has an inf or a NaN in some position. For ints and bools, the
    error is the share of elements that differ.
    """
    if x.shape != reference.shape:
        return math.inf
    if is_exact(reference):
        return float(np.mean(x != reference)) if reference.size else 0.0
    errors, sizes = np.ravel(x - reference), np.abs(reference).ravel()
    if not np.isfinite(errors).all():
        finite = np.isfinite(errors)
        if not same(x, reference).ravel()[~finite].all():
            return math.inf
        errors, sizes = errors[finite], sizes[finite]
    error, size = norm(errors), norm(sizes)
    if not error or not size:
        return ratio(error, size)
    ordinary = _ordinary(sizes)
    if ordinary is None:
        return error / size
    least = _MIN_ORDINARY_SIZE * math.sqrt(ordinary.sum())
    return max(error / size, norm(errors[ordinary]) / max(norm(sizes[ordinary]), least))


def far_from(x: Array, reference: Array, tolerance: float) -> Array:
    """Return where ``abs(x - reference) > tolerance * (abs(reference) + its typical size)``."""
    if is_exact(reference):
        return np.asarray(x != reference)
    errors, sizes = np.abs(x - reference), np.abs(reference)
    far = np.asarray(~(errors <= tolerance * sizes) | np.isinf(reference))
    if far.any():
        is_close = np.isfinite(reference) & (
            errors <= tolerance * (sizes + typical_size(reference))
        )
        far &= ~(is_close | same(x, reference))
    return far


def is_negligible(x: Array, reference: Array) -> bool:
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
    large = errors > 2.0**-11 * np.abs(right)
    return not large.any() or bool(errors[large].max() <= 1e-5 * typical_size(reference))


def magnitudes(x: Array) -> tuple[float, float] | None:
    """Return the smallest nonzero magnitude and the largest finite magnitude, if there are any."""
    sizes = np.abs(x).ravel()
    least, most = (float(sizes.min()), float(sizes.max())) if sizes.size else (0.0, 0.0)
    if least > 0 and math.isfinite(most):
        return least, most
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (float(sizes.min()), float(sizes.max())) if sizes.size else None
