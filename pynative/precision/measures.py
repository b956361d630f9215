"""Measures of the distance between two arrays. Call these with NumPy's warnings off."""

import math
from collections.abc import Sequence

import numpy as np

from ops.blocks import block_keys
from ops.casting import Array, upcast
from ops.device import CPU
from pynative.tensor import Tensor

CHUNK = 2**16  # This many elements stay in the processor's cache.


def values_of(tensor: Tensor) -> Array:
    """Return a tensor's values, with narrow floats converted to float32."""
    is_plain = tensor.spec.layout is None and tensor.device is CPU
    return upcast(tensor._data if is_plain else tensor._values())


def is_exact(x: Array) -> bool:
    """Whether an array holds ints or bools."""
    return x.dtype.kind in "biu"


def shapes_of(arrays: Sequence[Array | Tensor]) -> list[tuple[int, ...]]:
    """Return the shape of each array or tensor."""
    return [each.shape for each in arrays]


def _sum_of_squares(x: Array) -> float:
    """This is the fastest pass over an array. The sum is finite only if every element is."""
    flat = x.ravel("K")
    return float(np.vdot(flat, flat).real)


def all_finite(x: Array) -> bool:
    """Whether no element is inf or NaN."""
    return is_exact(x) or math.isfinite(_sum_of_squares(x)) or bool(np.isfinite(x).all())


def has_nan(x: Array) -> bool:
    """Whether any element is NaN."""
    return not (is_exact(x) or math.isfinite(_sum_of_squares(x))) and bool(np.isnan(x).any())


def are_whole(x: Array) -> bool:
    """Whether every element is a whole number, and not only too large to have a fraction."""
    return is_exact(x) or bool(((x == np.round(x)) & (np.abs(x) < 2**23)).all())


def same(a: Array, b: Array) -> Array:
    """Elementwise equality, in which NaN equals NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def are_same(a: Array, b: Array) -> bool:
    """Whether two arrays are equal, where NaN equals NaN."""
    if a.shape != b.shape:
        return False
    return bool((a == b).all() or (has_nan(a) and same(a, b).all()))


def norm(x: Array) -> float:
    """Return the L2 norm, which is finite if every element is finite."""
    flat = np.ravel(x, "K")
    square = _sum_of_squares(flat)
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
    return finite_part(np.asarray(x.astype(np.float64) - y if is_exact(x) else x - y))


def finite_part(x: Array) -> Array:
    """Return ``x``, with 0 wherever it is not finite."""
    return x if all_finite(x) else np.where(np.isfinite(x), x, 0)


def joint_extent(extents: Sequence[tuple[float, float] | None]) -> tuple[float, float] | None:
    """Combine the ``magnitudes`` of an array's parts."""
    found = list(filter(None, extents))
    return (min(each[0] for each in found), max(each[1] for each in found)) if found else None


def magnitudes(x: Array) -> tuple[float, float] | None:
    """Return the smallest nonzero magnitude and the largest finite magnitude, if there are any."""
    flat = x.ravel("K")
    if flat.size > CHUNK:
        return joint_extent([magnitudes(flat[part]) for part in block_keys(flat.shape, CHUNK)])
    sizes = np.abs(flat)
    least, most = (float(sizes.min()), float(sizes.max())) if sizes.size else (0.0, 0.0)
    if math.isfinite(most) and sizes.dtype.kind == "f":
        if not least:
            sizes[sizes == 0] = most
        return (least or float(sizes.min()), most) if most else None
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (float(sizes.min()), float(sizes.max())) if sizes.size else None
