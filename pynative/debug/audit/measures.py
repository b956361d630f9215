"""How far one array is from another. Call these with NumPy's warnings off."""

import math

import numpy as np

from ops.casting import Array
from ops.device import CPU
from ops.dtype import HALVES
from ops.errors import DispatchValueError
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor

_MASKED = -1e4  # At or below this, a value is taken for an attention mask, not for a magnitude.


def check_on_cpu(tool: str, info: FrontendOpRunInfo) -> None:
    """Refuse a call whose values cannot be followed."""
    for device in (info.device, *(each.given.device for each in info.operands)):
        if device is not CPU:
            raise DispatchValueError(
                f"{tool}: it follows values on the CPU, but {info.op_name} at {info.location} "
                f"works on {device}."
            )


def values_of(tensor: Tensor) -> Array:
    """A tensor's values, with 16-bit floats in float32."""
    values = tensor.numpy()
    return values.astype(np.float32) if tensor.dtype in HALVES else values


def same(a: Array, b: Array) -> Array:
    """Elementwise equality, in which NaN equals NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def typical_size(x: Array) -> float:
    """The root mean square of the finite elements, masks aside."""
    counted = np.isfinite(x) & (x.real > _MASKED)
    sizes = np.abs(x[counted] if counted.any() else x[np.isfinite(x)]).astype(np.float64)
    return math.sqrt(float(sizes @ sizes) / sizes.size) if sizes.size else 0.0


def relative_error(x: Array, true: Array) -> float:
    """The relative L2 error, inf if only one of them has some inf or NaN.

    For ints and bools, the share of elements that differ.
    """
    if x.shape != true.shape:
        return math.inf
    if true.dtype.kind in "biu":
        return float(np.mean(x != true)) if true.size else 0.0
    gap, size = _norm(x - true), _norm(true)
    if not math.isfinite(gap + size):
        finite = np.isfinite(x) & np.isfinite(true)
        if not same(x, true)[~finite].all():
            return math.inf
        wide = np.promote_types(true.dtype, np.float64)
        gap, size = _norm(x[finite].astype(wide) - true[finite]), _norm(true[finite].astype(wide))
    return gap / size if size else math.inf if gap else 0.0


def _norm(x: Array) -> float:
    flat = np.ravel(x)
    square = float(np.vdot(flat, flat).real)
    if square < 1e-30:  # Squares so small may have underflowed.
        flat = flat.astype(np.promote_types(flat.dtype, np.float64))
        square = float(np.vdot(flat, flat).real)
    return math.sqrt(square)


def far_from(x: Array, true: Array, tolerance: float) -> Array:
    """The elements that are wrong by more than ``tolerance`` of their own or the typical size."""
    if true.dtype.kind in "biu":
        return np.asarray(x != true)
    near = np.isfinite(true) & (np.abs(x - true) <= tolerance * (np.abs(true) + typical_size(true)))
    return np.asarray(~(near | same(x, true)))


def is_absorbed(x: Array, true: Array) -> bool:
    """Whether what is left of a fault is no more than the rounding of 16-bit floats.

    A zero in place of a tiny value is not absorbed yet: a logarithm or a division may follow.
    """
    differing = ~same(x, true)
    if not differing.any():
        return True
    if true.dtype.kind in "biu":
        return False
    wrong, right = x[differing], true[differing]
    gaps = np.abs(wrong - right)
    if not np.isfinite(gaps).all() or not wrong.all():
        return False
    large = gaps > 2.0**-11 * np.abs(right)
    return not large.any() or bool(gaps[large].max() <= 1e-5 * typical_size(true))


def magnitudes(x: Array) -> tuple[float, float] | None:
    """The least size above 0 and the greatest finite one, if there are any."""
    sizes = np.abs(x).ravel()
    least, most = (float(sizes.min()), float(sizes.max())) if sizes.size else (0.0, 0.0)
    if least > 0 and math.isfinite(most):
        return least, most
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (float(sizes.min()), float(sizes.max())) if sizes.size else None
