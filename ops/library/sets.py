"""Unique elements and set membership. Every NaN counts as unique, and -0.0 equals 0.0."""

from typing import Any

import numpy as np

from ops.args import In
from ops.casting import Array, upcast
from ops.dtype import bool_, int64
from ops.library import _direct
from ops.library._grad import Namespace, Tensor, add_at
from ops.registry import Rules, builtin
from ops.return_types import UniqueAll, UniqueCounts, UniqueInverse
from ops.spec import TensorSpec, spec_of

UNIQUE: Rules = {"widen": True, "autocast": "never"}
_INT64_VECTOR = spec_of((None,), int64)


def _infer_unique_values(x: TensorSpec) -> TensorSpec:
    return spec_of((None,), x.dtype)


def _unique(x: Array, **wanted: Any) -> Any:
    return np.unique(x.ravel(), equal_nan=False, **wanted)


def _infer_unique_all(x: TensorSpec) -> tuple[TensorSpec, ...]:
    return _infer_unique_values(x), _INT64_VECTOR, x.with_dtype(int64), _INT64_VECTOR


def _grad_unique(xp: Namespace, g: Any, x: Tensor) -> Tensor:
    """A value's gradient goes to its first occurrence."""
    g_values = g[0] if isinstance(g, tuple) else g
    return xp.reshape(add_at(xp, g_values, xp.unique_all(x).indices, (x.size,)), x.shape)


@builtin(UNIQUE, infer=_infer_unique_all, grad={"x": _grad_unique})
def unique_all(x: In, /) -> UniqueAll[Array]:
    """The distinct elements, where each first occurs, which one each element is, and the counts."""
    values, first, inverse, counts = _unique(
        x, return_index=True, return_inverse=True, return_counts=True
    )
    return UniqueAll(values, first, inverse.reshape(x.shape), counts)


def _infer_unique_counts(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    return _infer_unique_values(x), _INT64_VECTOR


@builtin(UNIQUE, infer=_infer_unique_counts, grad={"x": _grad_unique})
def unique_counts(x: In, /) -> UniqueCounts[Array]:
    """The distinct elements, and how often each occurs."""
    return UniqueCounts(*_unique(x, return_counts=True))


def _infer_unique_inverse(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    return _infer_unique_values(x), x.with_dtype(int64)


@builtin(UNIQUE, infer=_infer_unique_inverse, grad={"x": _grad_unique})
def unique_inverse(x: In, /) -> UniqueInverse[Array]:
    """The distinct elements, and which of them each element of x is."""
    values, inverse = _unique(x, return_inverse=True)
    return UniqueInverse(values, inverse.reshape(x.shape))


@builtin(UNIQUE, infer=_infer_unique_values, grad={"x": _grad_unique})
def unique_values(x: In, /) -> Array:
    """The distinct elements, in order."""
    return _unique(x)


def _infer_isin(x1: TensorSpec) -> TensorSpec:
    return x1.with_dtype(bool_)


@builtin(infer=_infer_isin, promote="compare", whole_axes=lambda: {"x1": ()})
def isin(x1: In, x2: In, /, *, invert: bool = False) -> Array:
    """Whether each element of x1 is among those of x2."""
    if isinstance(x1, int) or isinstance(x2, int):  # An int that the other's dtype cannot hold.
        found = isinstance(x1, int) and isinstance(x2, int) and x1 == x2
        return np.full(np.shape(x1), not found if invert else found)
    x1, x2 = upcast(x1), upcast(x2)
    if x1.dtype != x2.dtype or x1.size * x2.size > _direct.SMALL:
        return np.isin(x1, x2, invert=invert)
    is_found: Array = np.logical_or.reduce(x1.ravel() == x2.reshape(x2.size, 1))
    return (~is_found if invert else is_found).reshape(x1.shape)
