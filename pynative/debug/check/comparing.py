"""Decides whether two runs agree, and describes the first element at which they do not."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ops.casting import Array, cast
from ops.dtype import FLOATS, Kind, bfloat16, float16, float32, float64, from_numpy, real_part
from pynative.debug.check.case import Case, Results, epsilon, in_double, median_size

_RTOLS = {bfloat16: 5e-2, float16: 1e-2, float32: 1e-4, float64: 1e-8}
_ROUNDINGS = 8  # The number of random ways in which the inputs are rounded.


class Tolerance(NamedTuple):
    """The options ``rtol`` and ``atol``, where None stands for the default."""

    rtol: float | None
    atol: float | None
    sample_rtol: float
    """The default rtol of the sample as given."""

    def allowed(self, default_rtol: float, expected: Any, typical: Any) -> Any:
        """``atol + rtol * abs(expected)``. By default ``atol`` is ``rtol * typical``."""
        rtol = default_rtol if self.rtol is None else self.rtol
        # Options that suit a float32 sample must not ask too much of the same sample in 16 bits.
        if default_rtol > self.sample_rtol:
            rtol = max(rtol, default_rtol)
            return np.maximum(self.atol or 0, rtol * typical) + rtol * np.abs(expected)
        return (rtol * typical if self.atol is None else self.atol) + rtol * np.abs(expected)


def default_rtol(case: Case, *results: Array) -> float:
    """The rtol of the least precise dtype among a call's inputs and some of its results."""
    dtypes = [each.spec.dtype for each in case.predicted.operands]
    dtypes += [from_numpy(each.dtype) for each in results]
    return max((_RTOLS.get(real_part(each), 0) for each in dtypes), default=0)


class Comparer(NamedTuple):
    """Compares the results of one case with expected ones."""

    case: Case
    tolerance: Tolerance
    source: str
    """Where the expected results come from, for messages."""
    recompute: Callable[[Case], Results] | None = None
    """Gives the expected results of a case. With it, an element also passes if rounding the
    inputs changes its expected value as much, as happens at a threshold or where terms cancel."""
    least_rtol: float = 0
    typical: Mapping[str, Any] = {}
    """For some results by name, the magnitude that the default ``atol`` is relative to."""

    def differences(self, actual: Results, expected: Results) -> Iterator[str]:
        """Describe each result that is wrong."""
        if len(actual) != len(expected):
            yield f"it gives {len(actual)} results, where {self.source} gives {len(expected)}"
            return
        for (name, got), wanted in zip(actual.items(), expected.values(), strict=True):
            if got.shape != wanted.shape:
                yield f"{name} has shape {got.shape}, where {self.source} gives {wanted.shape}"
            elif (is_wrong := self._wrong(name, got, wanted)).any():
                first = tuple(np.argwhere(is_wrong)[0].tolist())
                yield (
                    f"{name} is {got[first]!s} at {list(first)}, where {self.source} gives "
                    f"{wanted[first]!s}; {is_wrong.sum()} of {got.size} elements differ"
                )

    def _wrong(self, name: str, actual: Array, wanted: Array) -> Array:
        is_wrong = np.asarray(actual != wanted)
        if not is_wrong.any() or wanted.dtype.kind in "OSU":
            return is_wrong
        dtype, got, exact = from_numpy(actual.dtype), in_double(actual), in_double(wanted)
        if self.case.op.random and self.recompute:  # Two draws differ, but neither may overflow.
            return overflows(got) & ~overflows(in_double(cast(wanted, dtype))).any()
        allowed = 0.0
        if dtype.category >= Kind.FLOAT:
            rtol = max(default_rtol(self.case, actual), self.least_rtol)
            typical = self.typical[name] if name in self.typical else self._typical(exact)
            allowed = self.tolerance.allowed(rtol, exact, typical)
            allowed += FLOATS[real_part(dtype)].smallest
            is_close = np.isfinite(exact) & (np.abs(got - exact) <= allowed)
            rounded = in_double(cast(wanted, dtype))  # A result past the dtype's limit is inf.
            is_rounded = (got == rounded) & (np.iscomplexobj(actual) | (exact.imag == 0))
            is_wrong = np.asarray(~(is_close | is_rounded | (np.isnan(got) & np.isnan(exact))))
        others = self._after_rounding(name)
        while is_wrong.any() and (other := next(others, None)) is not None:
            if other.shape == exact.shape:
                change = np.nan_to_num(np.abs(in_double(other) - exact), posinf=0)
                is_wrong &= ~(np.abs(got - exact) <= allowed + change) | (change == 0)
        return is_wrong

    def _typical(self, exact: Array) -> float:
        # Cap it by the inputs, or a result that is mostly a mask's large fill would hide any error.
        typical = median_size(exact)
        return min(typical, max(map(median_size, self.case.arrays.values()), default=0) or typical)

    def _after_rounding(self, name: str) -> Iterator[Array]:
        """An expected result again, with each input element moved by about one rounding."""
        if self.recompute is None:
            return
        step = 2 * max((epsilon(x.spec.dtype) for x in self.case.predicted.operands), default=0)
        for seed in range(_ROUNDINGS):
            for signed_step in (step, -step):
                try:
                    yield self.recompute(_jittered(self.case, signed_step, seed))[name]
                except Exception:  # The moved values may lie outside the op's domain.
                    continue


def overflows(array: Array) -> Array:
    """The elements that are NaN or inf. A mask gives -inf on purpose."""
    return np.asarray(np.isnan(array) | (array == np.inf))


def _jittered(case: Case, step: float, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    return case.with_floats(lambda x: in_double(x) * (1 + step * rng.uniform(-1, 1, x.shape)))
