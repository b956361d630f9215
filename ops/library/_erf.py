"""The error function on arrays, which NumPy lacks."""

import functools
import math

import numpy as np

from ops.casting import Array

_MAX_Z = 26.5  # Past this, erfc is below the least normal float64.


@functools.cache
def _chebyshev_coefficients(terms: int) -> list[float]:
    """Chebyshev coefficients of erfc(z) * exp(z * z) / t, where t = 2 / (2 + z).

    That ratio is smooth and near 1 from z = 0 to infinity, so a short series has a small relative
    error everywhere. The coefficients are fitted to ``math.erfc`` on first use.
    """
    least = 2 / (2 + _MAX_Z)

    def ratio(u: Array) -> Array:
        t = least + (u + 1) * (1 - least) / 2
        z = np.round((2 / t - 2) * 2**20) / 2**20  # Few enough bits for z * z to be exact.
        return np.array(
            [z, [math.erfc(each) * math.exp(each * each) * (2 + each) / 2 for each in z]]
        )

    z, values = ratio(np.polynomial.chebyshev.chebpts1(4 * terms))
    return np.polynomial.chebyshev.chebfit(
        _to_chebyshev_domain(2 / (2 + z)), values, terms - 1
    ).tolist()


def _to_chebyshev_domain(t: Array) -> Array:
    least = 2 / (2 + _MAX_Z)
    return (t - least) * (2 / (1 - least)) - 1


def erfc(x: Array) -> Array:
    """1 - erf(x) for float32 or float64, with a small relative error in the tail too."""
    z = np.abs(x)
    t = 2 / (2 + np.minimum(z, _MAX_Z))
    u = _to_chebyshev_domain(t)
    first, *rest = _chebyshev_coefficients(24 if x.itemsize == 8 else 11)
    twice = 2 * u
    later, latest = np.zeros_like(u), np.zeros_like(u)
    for coefficient in reversed(rest):  # Clenshaw's recurrence.
        later, latest = twice * later - latest + coefficient, later
    tail = (u * later - latest + first) * t * np.exp(-z * z)
    return np.where(x < 0, 2 - tail, tail)


def erf(x: Array) -> Array:
    """The error function for float32 or float64. Near 0, 1 - erfc would lose its digits."""
    near, square = np.zeros_like(x), x * x
    for n in reversed(range(13 if x.itemsize == 8 else 7)):  # Taylor's series, by Horner's rule.
        near = near * square + (-1) ** n / (math.factorial(n) * (2 * n + 1))
    far = np.copysign(1 - erfc(np.abs(x)), x)
    return np.where(square < 0.25, 2 / math.sqrt(math.pi) * x * near, far)
