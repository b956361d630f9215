"""Seeded random tensors, from NumPy's generator and with its numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.attributes import check_for
from ops.casting import cast, check_holds
from ops.device import DASK, META
from ops.dtype import FLOATS, NARROW, Kind, Number, as_dtype, float32, int64
from ops.errors import (
    DispatchOverflowError,
    DispatchTypeError,
    DispatchValueError,
    as_dispatch_error,
    errors_of,
    reraise_if_from_signal,
    shown,
)
from ops.infer import checked_axis, checked_shape
from pynative.api.functions import asarray, assign, empty, take, where
from pynative.context import current_settings, emit
from pynative.events import StateWillChange
from pynative.scopes import device
from pynative.tensor import ReadKind, Tensor

__all__ = ["Generator", "default_rng"]

_Size = int | tuple[int, ...] | None
_check_size, _check_float, _check_int = check_for(_Size), check_for(float), check_for(int)
_check_bool = check_for(bool)


class Generator:
    """A stream of random tensors. The same seed gives the numbers of NumPy's ``default_rng``."""

    def __init__(self, seed: Any = None) -> None:
        try:
            self._source = np.random.default_rng(seed)
        except (TypeError, ValueError):
            raise DispatchValueError(
                f"Generator: seed must be None, or ints that are not negative, not {shown(seed)}."
            ) from None

    def normal(
        self, loc: float = 0.0, scale: float = 1.0, size: _Size = None, *, dtype: Any = None
    ) -> Tensor:
        """Floats from the normal distribution with mean ``loc`` and deviation ``scale``."""
        with errors_of("normal"):
            loc, scale, dtype = (
                _check_real("loc", loc),
                _check_real("scale", scale),
                _dtype(dtype, Kind.FLOAT),
            )
            if not scale >= 0:
                raise DispatchValueError(f"scale must be 0 or more, not {scale}.")
            _check_reaches(dtype, loc=loc, scale=scale)
            shape = _shape(size)
        return self._draw(
            "normal", lambda source, size: source.normal(loc, scale, size), shape, dtype
        )

    def uniform(
        self, low: float = 0.0, high: float = 1.0, size: _Size = None, *, dtype: Any = None
    ) -> Tensor:
        """Floats from ``low`` up to but not including ``high``."""
        with errors_of("uniform"):
            low, high, dtype = (
                _check_real("low", low),
                _check_real("high", high),
                _dtype(dtype, Kind.FLOAT),
            )
            if not 0 <= high - low < np.inf:
                raise DispatchValueError(
                    f"low to high must be a finite range, not {low} to {high}."
                )
            least, most = _values_within(low, high, dtype)
            shape = _shape(size)

        def within(source: Any, size: tuple[int, ...]) -> Any:  # Rounding could pass either end.
            return np.clip(source.uniform(low, high, size), least, most)

        return self._draw("uniform", within, shape, dtype)

    def random(self, size: _Size = None, dtype: Any = None, out: Tensor | None = None) -> Tensor:
        """Floats from 0 up to but not including 1. With ``out``, they are written into it."""
        return self._draw_standard("random", size, dtype, out)

    def standard_normal(
        self, size: _Size = None, dtype: Any = None, out: Tensor | None = None
    ) -> Tensor:
        """Normal floats with mean 0 and deviation 1. With ``out``, they are written into it."""
        return self._draw_standard("standard_normal", size, dtype, out)

    def integers(
        self, low: int, high: int | None = None, size: _Size = None, *, dtype: Any = None
    ) -> Tensor:
        """Ints from ``low`` up to but not including ``high``. With one bound, from 0."""
        with errors_of("integers"):
            low, dtype = _check_int("low", low), _dtype(dtype, Kind.INT)
            low, high = (0, low) if high is None else (low, _check_int("high", high))
            if low >= high:
                raise DispatchValueError(
                    f"high must be above low, not {shown(high)} and {shown(low)}."
                )
            check_holds(dtype, low, "low")
            check_holds(dtype, high - 1, "the range below high")
            shape = _shape(size)

        def within(source: Any, size: tuple[int, ...]) -> Any:
            return source.integers(low, high, size, dtype.dtype)

        return self._draw("integers", within, shape, dtype)

    def permutation(self, x: Any, axis: int = 0) -> Tensor:
        """A copy of x that is shuffled along an axis. An int stands for ``arange(x)``."""
        with errors_of("permutation"):
            population, count = _population("x", x, axis)
            shape = checked_shape((count,), "the result's shape")
        return self._select(
            "permutation", lambda source, _: source.permutation(count), shape, population, axis
        )

    def choice(
        self,
        a: Any,
        size: _Size = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Tensor:
        """A sample of ``a`` along an axis, with probabilities ``p``. An int means ``arange(a)``.

        Without ``replace``, no item is chosen twice, and ``shuffle=False`` skips the shuffling of
        the sample. No gradient flows to ``p``.
        """
        with errors_of("choice"):
            (population, count), shape = _population("a", a, axis), _shape(size)
            replace, shuffle = _check_bool("replace", replace), _check_bool("shuffle", shuffle)
            if math.prod(shape) > count and not (replace and count):
                why = " without replacement" if count else ""
                raise DispatchValueError(f"cannot take {math.prod(shape)} of {count} items{why}.")
            if isinstance(p, Tensor) and p.shape != (count,):  # On meta, NumPy will not see it.
                raise DispatchValueError(f"p must be a vector of {count} numbers, not a {p.spec}.")

        def indices(source: Any, shape: tuple[int, ...]) -> Any:
            return source.choice(count, shape, replace, _probabilities(p), shuffle=shuffle)

        return self._select("choice", indices, shape, population, axis)

    def _draw_standard(self, name: str, size: _Size, dtype: Any, out: Tensor | None) -> Tensor:
        """NumPy has other numbers for ``dtype=float32``, which only that argument selects."""
        with errors_of(name):
            if out is not None:
                if not isinstance(out, Tensor):
                    raise DispatchTypeError(f"out must be a Tensor, not {shown(out)}.")
                size = out.shape if size is None else size
                dtype = out.dtype if dtype is None else dtype
            shape, result_dtype = _shape(size), _dtype(dtype, Kind.FLOAT)
            if out is not None and (out.shape != shape or out.dtype is not result_dtype):
                raise DispatchValueError(f"size and dtype must be those of out, a {out.spec}.")
        is_float32 = dtype is not None and result_dtype is float32
        most = _values_within(0, 1, result_dtype)[1] if name == "random" else math.inf

        def values(source: Any, size: tuple[int, ...]) -> Any:  # Rounding must not give `random` 1.
            draw = getattr(source, name)
            return np.minimum(draw(size, np.float32 if is_float32 else np.float64), most)

        if out is None:
            return self._draw(name, values, shape, result_dtype)
        with device(out.device):
            drawn = self._draw(name, values, shape, result_dtype)
        return assign(out, drawn)

    def _select(
        self,
        name: str,
        indices: Callable[..., Any],
        shape: tuple[int, ...],
        population: Tensor | None,
        axis: int,
    ) -> Tensor:
        """The items of a population at random indices. With no population, the indices."""
        if population is None:
            return self._draw(name, indices, shape, _dtype(None, Kind.INT), can_be_chunked=False)
        with device(population.device):
            drawn = self._draw(name, indices, shape, int64, can_be_chunked=False)
        return take(population, drawn, axis=axis)

    def _draw(
        self,
        name: str,
        values: Callable[..., Any],
        shape: tuple[int, ...],
        dtype: Number,
        can_be_chunked: bool = True,
    ) -> Tensor:
        """``values(source, shape)`` on the default device. On meta, nothing is drawn."""
        if current_settings().device is META:
            return empty(shape, dtype=dtype)
        emit(StateWillChange(id(self._source.bit_generator), self._save))
        if current_settings().device is DASK and can_be_chunked:
            from pynative.backend.dask.creating import drawn

            if (chunked := drawn(name, values, self._source, shape, dtype)) is not None:
                return asarray(chunked)
        with errors_of(name):
            try:
                array = np.asarray(values(self._source, shape))
                # On the CPU an op rounds to 16 bits, so that an audit sees the draws that become 0.
                if dtype not in NARROW or current_settings().device is not None:
                    array = cast(array, dtype)
            except (MemoryError, TypeError, ValueError) as error:  # NumPy checks `p` of `choice`.
                reraise_if_from_signal(error)
                raise as_dispatch_error(error) or error from None
        return asarray(array, dtype=dtype)

    def _save(self) -> Callable[[], object]:
        bits = self._source.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)


def default_rng(seed: Any = None) -> Generator:
    """A new ``Generator``, under the name that NumPy gives this."""
    return Generator(seed)


def dropout(
    x: Any, p: float = 0.5, generator: Generator | None = None, *, training: bool = True
) -> Tensor:
    """x with each element zeroed by chance ``p``, and the others divided by ``1 - p``.

    The mask is drawn from ``generator``, which is needed when ``training``.
    """
    with errors_of("dropout"):
        p, training = _check_real("p", p), _check_bool("training", training)
        if not 0 <= p <= 1:
            raise DispatchValueError(f"p must be from 0 to 1, not {p}.")
        if training and not isinstance(generator, Generator):
            raise DispatchTypeError(
                f"generator must come from pn.random.default_rng, not be {shown(generator)}."
            )
    tensor = asarray(x)
    if generator is None or not training or p == 0:
        return tensor
    with device(tensor.device):
        is_kept = generator.uniform(size=tensor.shape) >= p
    return where(is_kept, tensor / (1 - p if p < 1 else 1.0), 0)


def _population(name: str, value: Any, axis: int) -> tuple[Tensor | None, int]:
    """The tensor to select from, or None for an int, and the number of its items."""
    axis = _check_int("axis", axis)
    if not isinstance(value, int | np.integer):
        tensor = asarray(value)
        if tensor.ndim:
            return tensor, tensor.shape[checked_axis(axis, tensor.ndim)]
    count = _check_int(f"a single number for {name}", value)
    if count < 0:
        raise DispatchValueError(f"{name} must be 0 or more, not {shown(count)}.")
    checked_axis(axis, 1)
    check_holds(_dtype(None, Kind.INT), count - 1, f"the range below {name}")
    return None, count


def _probabilities(p: Any) -> Any:
    """``p`` for NumPy, which allows an error of sqrt(eps) in the sum of the dtypes that it has."""
    if not isinstance(p, Tensor):
        return p
    values = p._values()
    if p.dtype not in FLOATS or values.dtype.type in (np.float16, np.float32, np.float64):
        return values
    values = values.astype(np.float64)
    return values / values.sum() if abs(values.sum() - 1) <= FLOATS[p.dtype].eps ** 0.5 else values


def _check_reaches(dtype: Number, **values: float) -> None:
    facts = FLOATS[dtype]
    for name, value in values.items():
        if facts.overflows <= abs(value) < np.inf:
            raise DispatchOverflowError(f"{name} is {value}, and {dtype} ends at {facts.max}.")


def _values_within(low: float, high: float, dtype: Number) -> tuple[float, float]:
    """The least and the greatest value of a float dtype from ``low`` up to below ``high``."""
    facts = FLOATS[dtype]
    _check_reaches(dtype, low=low)
    if high > facts.max * (1 + facts.eps):  # It is left out, so it may be the next power of 2.
        _check_reaches(dtype, high=high)
    if low == high:
        return low, high

    def gap_at(x: float) -> float:
        return max(math.ldexp(facts.eps, math.frexp(x)[1] - 1), facts.smallest)

    below = math.nextafter(high, -math.inf)
    least = max(math.ceil(low / gap_at(low)) * gap_at(low), -facts.max)
    most = min(math.floor(below / gap_at(below)) * gap_at(below), facts.max)
    if least > most:
        raise DispatchValueError(f"{dtype} has no value from {low} up to {high}.")
    return least, most


def _check_real(name: str, value: Any) -> float:
    if isinstance(value, Tensor):
        value = value._values(ReadKind.CONVERSION, f"{name} is a number, and")
    return float(_check_float(name, value))


def _dtype(dtype: Any, kind: Kind) -> Number:
    found = current_settings().rules.default_dtype(kind) if dtype is None else as_dtype(dtype)
    if found.category is not kind:
        raise DispatchTypeError(f"dtype must be of the kind {kind.name.lower()}, not {found}.")
    return found


def _shape(size: _Size) -> tuple[int, ...]:
    return checked_shape(_check_size("size", () if size is None else size), "size")
