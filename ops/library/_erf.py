"""The error function and the normal distribution on arrays, which NumPy lacks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ops.blocks import BLOCK
from ops.casting import Array
from ops.library._piecewise import END, Piecewise

_MAX_Z = 27.3  # Past this, erfc is below the least float64.
_FITTED_Z = 26.5  # And past this, below the least normal one.
_MIN_T = 2 / (2 + _FITTED_Z)
_TERMS = 24


@functools.cache
def _chebyshev_coefficients() -> list[float]:
    """Chebyshev coefficients of erfc(z) * exp(z * z) / t, where t = 2 / (2 + z).

    That ratio is smooth and near 1 from z = 0 to infinity, so a short series has a small relative
    error everywhere. The coefficients are fitted to ``math.erfc`` on first use.
    """
    nodes = np.polynomial.chebyshev.chebpts1(4 * _TERMS)
    t = _MIN_T + (nodes + 1) * (1 - _MIN_T) / 2
    z = np.round((2 / t - 2) * 2**20) / 2**20  # Few enough bits for z * z to be exact.
    ratios = [math.erfc(each) * math.exp(each * each) * (2 + each) / 2 for each in z]
    u = _to_chebyshev_domain(2 / (2 + z))
    return np.polynomial.chebyshev.chebfit(u, ratios, _TERMS - 1).tolist()


def _to_chebyshev_domain(t: Array) -> Array:
    """Map t from [_MIN_T, 1] to [-1, 1]."""
    return (t - _MIN_T) * (2 / (1 - _MIN_T)) - 1


def _erfc64(x: Array) -> Array:
    """1 - erf(x), with a small relative error in the tail too."""
    z = np.abs(x)
    t = 2 / (2 + np.minimum(z, _MAX_Z))
    u = _to_chebyshev_domain(t)
    first, *rest = _chebyshev_coefficients()
    two_u = 2 * u
    b1, b2 = np.zeros_like(u), np.zeros_like(u)
    for coefficient in reversed(rest):  # Clenshaw's recurrence.
        b1, b2 = two_u * b1 - b2 + coefficient, b1
    tail = (u * b1 - b2 + first) * t * np.exp(-z * z)
    return np.where(x < 0, 2 - tail, tail)


def _erf64(x: Array) -> Array:
    """Near 0, 1 - erfc would lose its digits."""
    near, square = np.zeros_like(x), x * x
    for n in reversed(range(13)):  # Taylor's series, by Horner's rule.
        near = near * square + (-1) ** n / (math.factorial(n) * (2 * n + 1))
    far = np.copysign(1 - _erfc64(np.abs(x)), x)
    return np.where(square < 0.25, 2 / math.sqrt(math.pi) * x * near, far)


def _normal_cdf64(x: Array) -> Array:
    return 0.5 * _erfc64(x * -math.sqrt(0.5))


_erf32 = Piecewise(_erf64)
_normal_cdf32 = Piecewise(_normal_cdf64)


def _in_blocks(function: Callable[[Array], Array], x: Array) -> Array:
    """An elementwise function with many temporaries, on vectors that keep those in cache."""
    if x.size <= BLOCK // 2 and x.flags.c_contiguous:
        return function(x.ravel()).reshape(x.shape)
    result = np.empty_like(x)
    flags, uses = ["external_loop", "buffered", "zerosize_ok"], [["readonly"], ["writeonly"]]
    with np.nditer([x, result], flags, uses, buffersize=BLOCK // 2) as blocks:  # type: ignore[arg-type]
        for block, out in blocks:
            out[...] = function(block)
    return result


def _erf_of_vector(x: Array) -> Array:
    if x.dtype == np.float64:
        return _erf64(x)
    return _erf32(x.clip(-END, END))


def _gelu_of_vector(x: Array) -> Array:
    if x.dtype == np.float64:
        return np.maximum(x, -40) * _normal_cdf64(x)  # -inf times 0 must be 0.
    if x.size and x.min() > -END and x.max() < END:
        result = _normal_cdf32(x)
        result *= x
        return result
    return np.maximum(x, -END) * _normal_cdf32(x.clip(-END, END))


def erf(x: Array) -> Array:
    """The error function for float32 or float64."""
    return _in_blocks(_erf_of_vector, x)


def times_normal_cdf(x: Array) -> Array:
    """x times the normal distribution's probability below x, for float32 or float64."""
    return _in_blocks(_gelu_of_vector, x)
