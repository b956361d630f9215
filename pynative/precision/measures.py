"""How far one array is from another. Call these with NumPy's warnings off."""

import math

import numpy as np

from ops.casting import Array, widen
from pynative.tensor import Tensor

_MASK = 1e4  # From this size up, a value may be a mask and not a magnitude.
_HUGE = 100  # How many times the typical size makes an element huge.
_NEGLIGIBLE = 0.01  # Beside huge elements, the others are taken to be at least this large.
_SAMPLE = 4096  # About how many elements a median is taken from.


def values_of(tensor: Tensor) -> Array:
    """A tensor's values, with narrow floats in float32."""
    return widen(tensor._values())


def is_exact(x: Array) -> bool:
    """Whether it holds ints or bools."""
    return x.dtype.kind in "biu"


def same(a: Array, b: Array) -> Array:
    """Elementwise equality, in which NaN equals NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def norm(x: Array) -> float:
    """The L2 norm, which is finite if every element is."""
    flat = np.ravel(x, "K")
    square = float(np.vdot(flat, flat).real)
    if not 1e-30 < square < math.inf and flat.any():  # The squares left the dtype's range.
        largest = float(np.abs(flat).max())
        scaled = flat.astype(np.promote_types(flat.dtype, np.float64)) / largest
        return largest * math.sqrt(float(np.vdot(scaled, scaled).real))
    return math.sqrt(square)


def ratio(error: float, size: float) -> float:
    """An error relative to a size. Beside a size of 0, any error but 0 is infinite."""
    if not error:
        return 0.0
    return error / size if size else math.inf


def finite_difference(x: Array, y: Array) -> Array:
    """``x - y`` in floats, and 0 where that is not finite."""
    difference = np.asarray(x.astype(np.float64) - y if is_exact(x) else x - y)
    is_finite = np.isfinite(difference)
    return difference if is_finite.all() else np.where(is_finite, difference, 0)


def _ordinary(sizes: Array) -> Array | None:
    """Which of some finite sizes are not huge, if a few are. A mask may be most of them."""
    if not sizes.size or sizes.max() <= _HUGE:
        return None
    unmasked = sizes[sizes < _MASK]
    if not unmasked.size:
        return None
    typical = float(np.median(unmasked[:: 1 + unmasked.size // _SAMPLE]))
    ordinary: Array = sizes <= _HUGE * max(typical, 1)
    return None if ordinary.all() else ordinary


def typical_size(x: Array) -> float:
    """The root mean square of the finite elements, masks aside."""
    if x.size and x.real.min() > -_MASK and np.isfinite(x).all():
        return norm(x) / math.sqrt(x.size)
    finite = x[np.isfinite(x)]
    unmasked = finite[finite.real > -_MASK]
    counted = unmasked if unmasked.size else finite
    return norm(counted) / math.sqrt(counted.size) if counted.size else 0.0


def relative_error(x: Array, true: Array) -> float:
    """The relative L2 error: of all elements, or if it is greater, of those that are not huge.

    It is inf if only one of them has some inf or NaN. For ints and bools it is the share of
    elements that differ.
    """
    if x.shape != true.shape:
        return math.inf
    if is_exact(true):
        return float(np.mean(x != true)) if true.size else 0.0
    errors, sizes = np.ravel(x - true), np.abs(true).ravel()
    if not np.isfinite(errors).all():
        finite = np.isfinite(errors)
        if not same(x, true).ravel()[~finite].all():
            return math.inf
        errors, sizes = errors[finite], sizes[finite]
    error, size = norm(errors), norm(sizes)
    if not error or not size:
        return ratio(error, size)
    ordinary = _ordinary(sizes)
    if ordinary is None:
        return error / size
    least = _NEGLIGIBLE * math.sqrt(ordinary.sum())
    return max(error / size, norm(errors[ordinary]) / max(norm(sizes[ordinary]), least))


def far_from(x: Array, true: Array, tolerance: float) -> Array:
    """The elements that are wrong by more than ``tolerance`` of their own or the typical size."""
    if is_exact(true):
        return np.asarray(x != true)
    errors, sizes = np.abs(x - true), np.abs(true)
    far = np.asarray(~(errors <= tolerance * sizes) | np.isinf(true))
    if far.any():
        is_negligible = np.isfinite(true) & (errors <= tolerance * (sizes + typical_size(true)))
        far &= ~(is_negligible | same(x, true))
    return far


def has_faded(x: Array, true: Array) -> bool:
    """Whether what is left of a fault is no more than the rounding of 16-bit floats.

    A zero in place of a tiny value has not faded yet: a logarithm or a division may follow.
    """
    if is_exact(true):
        return False
    differing = ~same(x, true)
    wrong, right = x[differing], true[differing]
    errors = np.abs(wrong - right)
    if not np.isfinite(errors).all() or not wrong.all():
        return False
    large = errors > 2.0**-11 * np.abs(right)
    return not large.any() or bool(errors[large].max() <= 1e-5 * typical_size(true))


def magnitudes(x: Array) -> tuple[float, float] | None:
    """The least size above 0 and the greatest finite one, if there are any."""
    sizes = np.abs(x).ravel()
    least, most = (float(sizes.min()), float(sizes.max())) if sizes.size else (0.0, 0.0)
    if least > 0 and math.isfinite(most):
        return least, most
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (float(sizes.min()), float(sizes.max())) if sizes.size else None
