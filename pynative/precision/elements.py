"""Finds the wrong elements of a cast or a result, and the worst element among them."""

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
    reference: Array,
    arg: str | None = None,
) -> Finding:
    """Describe the masked elements. The worst has the largest error, or magnitude out of range."""
    is_by_error = kind is Kind.INACCURATE and not is_exact(reference)
    worst, count = _greatest(actual - reference if is_by_error else reference, mask)
    return Finding(
        kind=kind,
        op_name=info.op_name,
        scope=info.scope,
        location=info.location,
        arg=arg,
        dtype=dtype,
        index=worst,
        count=count,
        true_value=reference[worst].item(),
        value=actual[worst].item(),
        serial=info.serial,
        op_grad_info=info.op_grad_info,
        is_torchs=info.op_def.tags.external,
    )


def _greatest(values: Array, mask: Array) -> tuple[tuple[int, ...], int]:
    """Return the index of the largest masked magnitude (or of a NaN), and the masked count."""
    if mask.flags.f_contiguous and not mask.flags.c_contiguous:  # Such as a transposed weight.
        index, count = _greatest(values.T, mask.T)
        return index[::-1], count
    count = int(np.count_nonzero(mask))
    if count > mask.size // 16 and not is_exact(values):
        position = np.argmax(np.where(mask, np.abs(values), -1))
    else:
        positions = np.flatnonzero(mask)
        position = positions[np.argmax(np.abs(np.asarray(values).flat[positions]))]
    return tuple(map(int, np.unravel_index(position, mask.shape))), count


def out_of_range(values: Array, dtype: Number) -> dict[Kind, Array]:
    """Return masks of the elements that overflow or become 0 in a cast to a narrow float."""
    limits = FLOATS[dtype]
    sizes = np.abs(values.astype(np.float64) if is_exact(values) else values)
    masks = {}
    if not sizes.max(initial=0) < limits.overflows:
        masks[Kind.OVERFLOW] = np.isfinite(sizes) & (sizes >= limits.overflows)
    if (tiny := sizes <= limits.smallest / 2).any():
        masks[Kind.UNDERFLOW] = tiny & (sizes > 0)
    return {kind: np.asarray(mask) for kind, mask in masks.items() if mask.any()}


ElementCause = Kind | list[Finding]
"""The kind of error in some elements, or the findings in the input casts that caused it."""


def wrong_elements(
    actual: Array, expected: Array, dtype: Number, in_casts: list[Finding]
) -> list[tuple[ElementCause, Array]]:
    """Return a mask for each reason why a result differs from what its own inputs should give."""
    limits, finite, sizes = FLOATS[dtype], np.isfinite(expected), np.abs(expected)
    far = far_from(actual, expected, TOLERANCE[dtype])
    zeroed = (actual == 0) & (expected != 0) & finite
    if not far.any() and not zeroed.any():
        return []
    masks: list[tuple[ElementCause, Array]]
    if overflowed := [each for each in in_casts if each.kind is Kind.OVERFLOW]:
        masks = [(overflowed, far | zeroed)]
    else:
        infinite = (np.isinf(actual) if limits.has_inf else np.isnan(actual)) & finite
        too_large = infinite & (sizes >= limits.overflows) if in_casts else infinite
        too_small = zeroed & (sizes <= limits.smallest / 2)
        rest = (far | zeroed if in_casts else far) & ~too_large & ~too_small
        masks = [(Kind.OVERFLOW, too_large), (Kind.UNDERFLOW, too_small)]
        if in_casts:
            masks.append((in_casts, rest))
        elif not is_exact(expected):  # For ints and bools, only the share that differs counts.
            is_nan = np.isnan(actual)
            masks += [(Kind.NAN, rest & is_nan), (Kind.INACCURATE, rest & ~is_nan)]
    return [(cause, np.asarray(mask)) for cause, mask in masks if mask.any()]
