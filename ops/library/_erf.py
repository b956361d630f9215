"""The error function on arrays, which NumPy lacks."""

import functools
import math

import numpy as np

from ops.casting import Array

_MAX_Z = 26.5  # Past this, erfc is below the least normal float64.
_MIN_T = 2 / (2 + _MAX_Z)


@functools.cache
def _chebyshev_coefficients(terms: int) -> list[float]:
    """Chebyshev coefficients of erfc(z) * exp(z * z) / t, where t = 2 / (2 + z).

    That ratio is smooth and near 1 from z = 0 to infinity, so a short series has a small relative
    error everywhere. The coefficients are fitted to ``math.erfc`` on first use.
    """
    nodes = np.polynomial.chebyshev.chebpts1(4 * terms)
    t = _MIN_T + (nodes + 1) * (1 - _MIN_T) / 2
    z = np.round((2 / t - 2) * 2**20) / 2**20  # Few enough bits for z * z to be exact.
    ratios = [math.erfc(each) * math.exp(each * each) * (2 + each) / 2 for each in z]
    u = _to_chebyshev_domain(2 / (2 + z))
    return np.polynomial.chebyshev.chebfit(u, ratios, terms - 1).tolist()


def _to_chebyshev_domain(t: Array) -> Array:
    """Map t from [_MIN_T, 1] to [-1, 1]."""
    return (t - _MIN_T) * (2 / (1 - _MIN_T)) - 1


def erfc(x: Array) -> Array:
    """1 - erf(x) for float32 or float64, with a small relative error in the tail too."""
    z = np.abs(x)
    t = 2 / (2 + np.minimum(z, _MAX_Z))
    u = _to_chebyshev_domain(t)
    first, *rest = _chebyshev_coefficients(24 if x.itemsize == 8 else 11)
    two_u = 2 * u
    b1, b2 = np.zeros_like(u), np.zeros_like(u)
    for coefficient in reversed(rest):  # Clenshaw's recurrence.
        b1, b2 = two_u * b1 - b2 + coefficient, b1
    tail = (u * b1 - b2 + first) * t * np.exp(-z * z)
    return np.where(x < 0, 2 - tail, tail)


def erf(x: Array) -> Array:
    """The error function for float32 or float64. Near 0, 1 - erfc would lose its digits."""
    near, square = np.zeros_like(x), x * x
    for n in reversed(range(13 if x.itemsize == 8 else 7)):  # Taylor's series, by Horner's rule.
        near = near * square + (-1) ** n / (math.factorial(n) * (2 * n + 1))
    far = np.copysign(1 - erfc(np.abs(x)), x)
    return np.where(square < 0.25, 2 / math.sqrt(math.pi) * x * near, far)
