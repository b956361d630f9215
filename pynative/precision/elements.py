"""Finding the elements of a cast or a result that are wrong, and the worst of them."""

import numpy as np

from ops.casting import Array
from ops.dtype import FLOATS, Number
from pynative.precision.findings import TOLERANCE, Finding, Kind
from pynative.precision.measures import far_from, is_exact
from pynative.run_info import FrontendOpRunInfo


def finding_in(
    info: FrontendOpRunInfo,
    kind: Kind,
    dtype: Number,
    mask: Array,
    *,
    actual: Array,
    true: Array,
    arg: str | None = None,
) -> Finding:
    """The elements under a mask. The worst is the most wrong, or the greatest one out of range."""
    is_by_error = kind is Kind.INACCURATE and not is_exact(true)
    worst, count = _greatest(actual - true if is_by_error else true, mask)
    return Finding(
        kind=kind,
        op_name=info.op_name,
        scope=info.scope,
        location=info.location,
        arg=arg,
        dtype=dtype,
        index=worst,
        count=count,
        true_value=true[worst].item(),
        value=actual[worst].item(),
        serial=info.serial,
        op_grad_info=info.op_grad_info,
        is_torchs=info.op_def.is_torch,
    )


def _greatest(values: Array, mask: Array) -> tuple[tuple[int, ...], int]:
    """The index of the greatest size under a mask, or of a NaN, and how many are under it."""
    if mask.flags.f_contiguous and not mask.flags.c_contiguous:  # As a transposed weight is.
        index, count = _greatest(values.T, mask.T)
        return index[::-1], count
    count = int(np.count_nonzero(mask))
    if count > mask.size // 16 and not is_exact(values):
        place = np.argmax(np.where(mask, np.abs(values), -1))
    else:
        places = np.flatnonzero(mask)
        place = places[np.argmax(np.abs(np.asarray(values).flat[places]))]
    return tuple(map(int, np.unravel_index(place, mask.shape))), count


def out_of_range(values: Array, dtype: Number) -> dict[Kind, Array]:
    """The elements that a cast to a narrow float takes out of range, or to 0."""
    limits = FLOATS[dtype]
    sizes = np.abs(values.astype(np.float64) if is_exact(values) else values)
    masks = {}
    if not sizes.max(initial=0) < limits.overflows:
        masks[Kind.OVERFLOW] = np.isfinite(sizes) & (sizes >= limits.overflows)
    if (tiny := sizes <= limits.smallest / 2).any():
        masks[Kind.UNDERFLOW] = tiny & (sizes > 0)
    return {kind: np.asarray(mask) for kind, mask in masks.items() if mask.any()}


Cause = Kind | list[Finding]
"""What is wrong with a result's elements, or the findings in the casts that made them wrong."""


def wrong_elements(
    actual: Array, expected: Array, dtype: Number, in_casts: list[Finding]
) -> list[tuple[Cause, Array]]:
    """Where a result is not what was ``expected`` from its own inputs, by cause."""
    limits, finite, sizes = FLOATS[dtype], np.isfinite(expected), np.abs(expected)
    far = far_from(actual, expected, TOLERANCE[dtype])
    zeroed = (actual == 0) & (expected != 0) & finite
    if not far.any() and not zeroed.any():
        return []
    masks: list[tuple[Cause, Array]]
    if overflowed := [each for each in in_casts if each.kind is Kind.OVERFLOW]:
        masks = [(overflowed, far | zeroed)]
    else:
        infinite = (np.isinf(actual) if limits.has_inf else np.isnan(actual)) & finite
        too_great = infinite & (sizes >= limits.overflows) if in_casts else infinite
        too_small = zeroed & (sizes <= limits.smallest / 2)
        rest = (far | zeroed if in_casts else far) & ~too_great & ~too_small
        masks = [(Kind.OVERFLOW, too_great), (Kind.UNDERFLOW, too_small)]
        if in_casts:
            masks.append((in_casts, rest))
        elif not is_exact(expected):  # Rounding flips some comparisons: their share is judged.
            is_nan = np.isnan(actual)
            masks += [(Kind.NAN, rest & is_nan), (Kind.INACCURATE, rest & ~is_nan)]
    return [(cause, np.asarray(mask)) for cause, mask in masks if mask.any()]
