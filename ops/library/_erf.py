"""The error function and the normal distribution on arrays, which NumPy lacks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ops.blocks import BLOCK
from ops.casting import Array
from ops.library._compiled import compiled_as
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


def _in_blocks(write: Callable[[Array, Array], None], x: Array) -> Array:
    """An elementwise function with many temporaries, on vectors that keep those in cache."""
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        return _in_blocks(write, x.T).T
    result = np.empty(x.shape, x.dtype)
    vector, out = x.ravel(), result.ravel()
    for start in range(0, x.size, BLOCK):
        write(vector[start : start + BLOCK], out[start : start + BLOCK])
    return result


def _clip_to_table(x: Array) -> Array:
    """x within the range of ``Piecewise``. Checking is quicker than clipping, which is rare."""
    return x if np.minimum.reduce(x) > -END and np.maximum.reduce(x) < END else x.clip(-END, END)


def _write_erf(x: Array, out: Array) -> None:
    if x.dtype == np.float64:
        out[...] = _erf64(x)
    else:
        _erf32.write(_clip_to_table(x), out)


def _write_gelu(x: Array, out: Array) -> None:
    """x is clipped at the point where the probability is 0, since -inf times 0 must be 0."""
    if x.dtype == np.float64:
        np.multiply(np.maximum(x, -40), _normal_cdf64(x), out=out)
    else:
        clipped = _clip_to_table(x)
        _normal_cdf32.write(clipped, out)
        out *= x if clipped is x else x.clip(-END, np.inf)


@compiled_as("erf")
def erf(x: Array) -> Array:
    """The error function for float32 or float64."""
    return _in_blocks(_write_erf, x)


def times_normal_cdf(x: Array) -> Array:
    """x times the normal distribution's probability below x, for float32 or float64."""
    return _in_blocks(_write_gelu, x)
