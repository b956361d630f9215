"""Compares the gradient of a function of tensors with finite differences.

A probe moves all the inputs along one random direction, so its cost does not grow with the number
of elements beyond the cost of a call. It measures the slope of each output element, with a bound
on the error of that slope. A weighted sum of those slopes must equal the dot product of the
direction with the gradient for the same weights.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ops.casting import Array, cast
from ops.dtype import (
    FLOATS,
    HALVES,
    Number,
    bfloat16,
    float16,
    float32,
    float64,
    from_numpy,
    real_part,
)
from pynative.debug.check.case import epsilon, exact_weights, in_double, median_size, varied
from pynative.debug.check.comparing import Tolerance
from pynative.grad import vjp
from pynative.tensor import Tensor, wrap


class _Precision(NamedTuple):
    steps: tuple[float, ...]
    """Relative steps, from the smallest."""
    shift: float
    """How far a point is moved to see whether its slope holds nearby."""
    rtol: float
    probes: int
    """For a small sample. A noisy dtype needs more of them."""
    votes: int
    """How many probes must fail. In 16 bits, even the smallest step may cross a pole or a tie."""


_PRECISIONS = {
    float64: _Precision((2**-26, 2**-18, 2**-10), 2**-20, 1e-4, 4, 1),
    float32: _Precision((2**-15, 2**-10, 2**-5), 2**-11, 1e-3, 4, 1),
    float16: _Precision((2**-8, 2**-5, 2**-3), 2**-8, 5e-3, 24, 3),
    bfloat16: _Precision((2**-6, 2**-4, 2**-2), 2**-6, 1e-2, 40, 3),
}
_NEGLIGIBLE = 1e-9  # A slope whose terms cancel is known to be 0 if its noise is below this.
_SMALL = 2**14  # Elements. A larger sample gets fewer probes, and fewer sums for each probe.


def _as_vector(arrays: Sequence[Array]) -> Array:
    """All the elements in float64, with two entries for a complex number."""
    return np.concatenate([np.zeros(0), *(in_double(x).ravel().view(np.float64) for x in arrays)])


def _length(array: Array) -> int:
    return array.size * (2 if np.iscomplexobj(array) else 1)


def _as_arrays(vector: Array, like: Sequence[Array]) -> list[Array]:
    """The inverse of ``_as_vector``, which rounds to the dtypes of ``like``."""
    parts = np.split(vector, np.cumsum([_length(each) for each in like])[:-1])
    return [
        cast(part.view(complex) if np.iscomplexobj(x) else part, from_numpy(x.dtype)).reshape(
            x.shape
        )
        for part, x in zip(parts, like, strict=True)
    ]


class VectorFunction:
    """A function from tensors to named float tensors, seen as a function between real vectors."""

    def __init__(
        self, function: Callable[..., dict[str, Tensor]], inputs: list[Array], dtype: Number
    ) -> None:
        """``dtype`` is the least precise dtype that the function is known to compute in."""
        self._function, self.inputs = function, inputs
        named = function(*(wrap(each.copy()) for each in inputs))
        self.names, self.outputs = list(named), [each.numpy() for each in named.values()]
        ends = np.cumsum([0, *map(_length, self.outputs)]).tolist()
        self.ranges = [range(*pair) for pair in itertools.pairwise(ends)]
        """Where each output lies in the vector."""
        self.size = ends[-1]
        dtypes = [dtype, *(from_numpy(each.dtype) for each in (*inputs, *self.outputs))]
        self.dtype = real_part(max(dtypes, key=epsilon))

    def _tensors(self, point: Array) -> list[Tensor]:
        return list(map(wrap, _as_arrays(point, self.inputs)))

    def __call__(self, point: Array) -> Array:
        """The outputs at a point. They are all NaN outside the function's domain."""
        try:
            outputs = self._function(*self._tensors(point))
        except Exception:
            outputs = {}
        vector = _as_vector([each.numpy() for each in outputs.values()])
        return vector if vector.size == self.size else np.full(self.size, np.nan)

    def pullback_at(self, point: Array) -> Callable[[Array], Array]:
        """The function from weights of the outputs to the gradient that the rules give."""
        _, pullback = vjp(lambda *xs: list(self._function(*xs).values()), *self._tensors(point))

        def gradient(weights: Array) -> Array:
            found = pullback(list(map(wrap, _as_arrays(weights, self.outputs))))
            return _as_vector([each.numpy() for each in found])

        return gradient

    def point(self, rng: np.random.Generator | None = None) -> Array:
        """The sample itself or, with a generator, a random point near the sample."""
        return _as_vector([varied(x, rng) if rng else x for x in self.inputs])

    def direction(self, point: Array, rng: np.random.Generator, is_relative: bool) -> Array:
        """Random signs, times each element's magnitude or that plus its tensor's median one."""
        scale = np.abs(point)
        if not is_relative:
            scale += np.concatenate([np.full(_length(x), median_size(x) or 1) for x in self.inputs])
        # Few digits are set, so that 16 bits hold most steps exactly.
        power = np.where(np.isfinite(scale), np.exp2(np.floor(np.log2(scale))), 0)
        return power * rng.choice([-1, -0.75, -0.5, 0.5, 0.75, 1], point.size)  # type: ignore[no-any-return]

    def typical(self, vector: Array) -> Array:
        """For each output element, the median magnitude of a vector over that output."""
        medians = [median_size(vector[each.start : each.stop]) for each in self.ranges]
        return np.repeat(medians, [len(each) for each in self.ranges])

    def describe(self, elements: range) -> str:
        """Name some elements of one output."""
        i = next(i for i, each in enumerate(self.ranges) if elements.start in each)
        output, offset = self.outputs[i], elements.start - self.ranges[i].start
        if len(elements) > 1 or not output.ndim:
            return f"a weighted sum of {self.names[i]}" if output.ndim else self.names[i]
        index = np.unravel_index(offset * output.size // _length(output), output.shape)
        return f"{self.names[i]} at {list(map(int, index))}"


def _slopes(
    f: VectorFunction, point: Array, direction: Array, first_step: int = 0
) -> tuple[Array, Array]:
    """The slope of each output element, and a bound on its error, which is inf if it has none."""
    center, facts = f(point), FLOATS[f.dtype]
    size = np.abs(center) + f.typical(center) + facts.smallest_normal
    best, best_error = np.zeros(f.size), np.full(f.size, np.inf)
    was_flat = np.ones(f.size, bool)
    for step in _PRECISIONS[f.dtype].steps[first_step:]:
        far_left, left, right, far_right = (
            f(point + multiple * step * direction) - center for multiple in (-2, -1, 1, 2)
        )
        near, far = (right - left) / (2 * step), (far_right - far_left) / (4 * step)
        slope = (4 * near - far) / 3  # Richardson's extrapolation.
        # The third and fourth differences are large at a kink, and show noise inside the kernel.
        error = np.abs(near - far) + np.abs(far_left + far_right - 4 * (left + right)) / (2 * step)
        error += facts.eps * (size + np.abs(slope)) / (2 * step)
        # A larger step may jump over a feature, so it must agree with the smaller steps. But a
        # small step may be rounded away inside the kernel, and then it says nothing.
        is_better = (error < best_error) & (np.abs(slope - best) <= 3 * best_error)
        is_taken = np.isfinite(error) & (is_better | was_flat)
        best, best_error = np.where(is_taken, slope, best), np.where(is_taken, error, best_error)
        was_flat &= (left == 0) & (right == 0)
    return best, best_error


class _Sum(NamedTuple):
    """The slope of a weighted sum of some output elements, by the rules and as it is measured."""

    elements: range
    claimed: float
    measured: float
    noise: float
    """A bound on the error of the measurement."""
    allowed: float
    """The error that the rules may have."""

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured)

    @property
    def is_wrong(self) -> bool:
        return self.error > self.noise + self.allowed

    @property
    def is_conclusive(self) -> bool:
        """Whether the slope stands out from the noise, or is as good as 0."""
        is_zero = self.claimed == self.measured == 0 or self.noise < _NEGLIGIBLE
        return is_zero or self.noise < abs(self.measured)


class _Probe:
    """The slopes at one point along one direction."""

    def __init__(self, f: VectorFunction, tolerance: Tolerance, number: int) -> None:
        """Probes 0 and 1 are at the sample. The others are near it, and so off its ties."""
        self._f, self._tolerance = f, tolerance
        self._rng = rng = np.random.default_rng(number)
        self._point = f.point(rng if number > 1 else None)
        if np.isnan(f(self._point)).all():
            self._point = f.point()
        self._pullback, self._weights = f.pullback_at(self._point), exact_weights(rng, f.size)
        self._gradient = self._pullback(self._weights)
        direction = f.direction(self._point, rng, is_relative=number % 2 == 1)
        if number > 2:  # Along the gradient, the terms of a slope add up, and stand out from noise.
            direction = np.where(
                self._gradient == 0, direction, np.copysign(direction, self._gradient)
            )
        self._direction = np.where(np.isfinite(self._gradient), direction, 0)
        self._slopes, errors = _slopes(f, self._point, self._direction)
        self._weights[np.isinf(errors)] = 0
        self._errors = np.where(np.isinf(errors), 0, errors)
        if f.dtype not in HALVES:  # Large outputs and kinks must not drown out the other outputs.
            ratios = f.typical(errors) / errors
            self._weights *= np.where(ratios < 1, np.exp2(np.ceil(np.log2(ratios))), 1)
        self._typical = np.minimum(f.typical(self._slopes), median_size(direction) or 1) / 10

    def non_finite_gradient(self) -> str | None:
        """Describe a gradient that is NaN or inf where the function has a finite slope."""
        f, limit = self._f, FLOATS[self._f.dtype].max
        is_nan, is_inf = np.isnan(self._gradient), np.isinf(self._gradient)
        for is_bad in (is_nan, is_inf):
            if not is_bad.any():
                continue
            first = int(np.argmax(is_bad))
            direction = np.zeros(self._point.size)
            direction[first] = f.direction(self._point, self._rng, self._point[first] != 0)[first]
            slopes, errors = _slopes(f, self._point, direction)
            total = np.abs(slopes).sum()
            # An inf is right at a vertical tangent, and for a slope that the dtype cannot hold.
            is_finite = errors.max() <= total / 8 < limit * abs(direction[first]) / 16
            if direction[first] and np.isfinite(errors).all() and (is_bad is is_nan or is_finite):
                return f"is {self._gradient[first]} where the input is {self._point[first]:.6g}"
        return None

    def sums(self, elements: range, count: int) -> list[_Sum]:
        """Cut some output elements into at most ``count`` runs, and compare the sum of each."""
        length = -(-len(elements) // count) or 1
        runs = [elements[start : start + length] for start in range(0, len(elements), length)]
        return [each for each in map(self._sum, runs) if each is not None]

    def _sum(self, elements: range) -> _Sum | None:
        part, weights = slice(elements.start, elements.stop), np.zeros(self._f.size)
        weights[part] = self._weights[part]
        if not weights.any():
            return None
        terms = np.where(self._direction == 0, 0, self._pullback(weights) * self._direction)
        if not np.isfinite(terms).all():
            return None
        weights, dtype = weights[part], self._f.dtype
        # The weights have random signs, so the errors add as the sides of a right triangle do.
        slopes, typical, errors = (
            _norm(weights * each[part]) for each in (self._slopes, self._typical, self._errors)
        )
        noise = 3 * errors + FLOATS[dtype].smallest * _norm(self._direction)
        measured = float(weights @ self._slopes[part])
        size = max(slopes, abs(measured))
        allowed = self._tolerance.allowed(_PRECISIONS[dtype].rtol, size, typical)
        allowed += epsilon(dtype) * _norm(terms)
        return _Sum(elements, float(terms.sum()), measured, noise, allowed)

    def mismatch(self, sums: list[_Sum]) -> str | None:
        """Narrow the worst of some sums down to its worst element, and describe a wrong slope."""
        suspects = []
        while sums:
            worst = max(sums, key=lambda each: each.error / each.noise)
            suspects.append(worst)
            is_suspect = len(worst.elements) > 1 and worst.error > worst.noise / 2
            sums = self.sums(worst.elements, 4) if is_suspect else []
        wrong = [each for each in reversed(suspects) if each.is_wrong]
        if not wrong or not (wrong := self._confirmed(wrong)):
            return None
        elements, claimed, measured, *_ = wrong[0]
        weight = self._weights[elements.start] if len(elements) == 1 else 1
        return (
            f"gives a slope of {claimed / weight + 0:.6g}, where finite differences give "
            f"{measured / weight + 0:.6g}, for {self._f.describe(elements)} "
            "along a random direction"
        )

    def _confirmed(self, sums: list[_Sum]) -> list[_Sum]:
        """Keep the sums that are wrong by more than their slopes vary close to the point.

        Noise in the kernel makes a slope vary, and so does a tie, such as that of a median.
        """
        f, shift = self._f, _PRECISIONS[self._f.dtype].shift
        for number in range(6 if f.size <= _SMALL else 2):
            moved = self._point + shift * f.direction(self._point, self._rng, is_relative=False)
            # A kernel may compute a part of a float64 result in float32, which small steps miss.
            first_step = -1 if number == 0 and f.dtype is float64 else 0
            slopes, errors = _slopes(f, moved, self._direction, first_step)
            changes = np.where(np.isinf(errors), 0, self._weights * (slopes - self._slopes))
            spreads = [abs(changes[x.elements.start : x.elements.stop].sum()) for x in sums]
            pairs = zip(sums, spreads, strict=True)
            sums = [x for x, spread in pairs if x.error > x.allowed + 2 * spread]
        return sums


def _norm(vector: Array) -> float:
    largest = np.abs(vector).max(initial=0)  # The squares could overflow or underflow.
    return float(largest * np.linalg.norm(vector / largest)) if largest else 0.0


class Verdict(NamedTuple):
    """What finite differences say about a gradient."""

    problem: str | None
    is_conclusive: bool = True
    """False if every slope was NaN, or lost in rounding."""


def compare_slopes(f: VectorFunction, tolerance: Tolerance, is_thorough: bool) -> Verdict:
    """Probe the function near its sample and, if thorough, at it. At a kink either slope passes."""
    precision, input_size = _PRECISIONS[f.dtype], f.point().size
    if not f.size or not input_size:
        return Verdict(None, is_conclusive=False)
    size, least = max(f.size, input_size), precision.votes + 3
    count = max(precision.probes * _SMALL // max(size, _SMALL), least)
    is_conclusive, problems, pooled = False, [], []
    for number in range(count) if is_thorough else range(2, least):
        probe = _Probe(f, tolerance, number)
        if number == 0 and (problem := probe.non_finite_gradient()):
            return Verdict(f"{problem}, but finite differences give a finite slope")
        by_output = [probe.sums(each, 8 if size <= _SMALL else 1) for each in f.ranges]
        if problem := next(filter(None, map(probe.mismatch, by_output)), None):
            problems.append(problem)
        if len(problems) == precision.votes:
            return Verdict(problems[0])
        sums = list(itertools.chain(*by_output))
        is_conclusive = is_conclusive or any(each.is_conclusive for each in sums)
        pooled += sums if number > 1 else []
    is_noisy = precision.votes > 1
    return Verdict(_wrong_scale(pooled) if is_noisy and is_thorough else None, is_conclusive)


def _wrong_scale(sums: list[_Sum]) -> str | None:
    """Fit one factor between the slopes of many probes, in which the noise of each averages out."""
    rows = [(x.claimed / x.noise, x.measured / x.noise, x.allowed / x.noise) for x in sums]
    claimed, measured, allowed = np.reshape(rows, (-1, 3)).T
    norm = _norm(claimed)
    if not norm or abs(claimed @ (measured - claimed)) <= norm + np.abs(claimed) @ allowed:
        return None
    return (
        f"gives slopes that are {norm**2 / (claimed @ measured):.3g} times the finite differences"
    )


def compare_mean_slopes(f: VectorFunction, tolerance: Tolerance) -> Verdict:
    """For a random function, compare its mean change between two points with the rules' mean.

    The rules are evaluated all along the segment, so the points may lie far apart, as they must
    for the change to stand out from the randomness.
    """
    rng = np.random.default_rng(0)
    point, weights = f.point(rng), exact_weights(rng, f.size)
    runs = int(np.clip(2**18 // max(f.size, point.size, 1), 24, 256))
    signs = sum(f.pullback_at(point)(weights) for _ in range(8))
    for fraction in (0.75, 0.1):  # The longer segment may leave the function's domain.
        length = np.nan_to_num(fraction * point, posinf=0, neginf=0)
        direction = np.copysign(length, signs)
        start = point - (length + direction) / 2
        claimed, measured = np.zeros((2, runs))
        for run in range(runs):
            gradient = f.pullback_at(start + (run + 0.5) / runs * direction)(weights)
            before, after = f(start), f(start + direction)
            claimed[run] = gradient @ direction
            measured[run] = weights @ np.where(before == after, 0, after - before)
        if point.size and np.isfinite(claimed - measured).all():
            break
    else:
        return Verdict(None, is_conclusive=False)
    noise = 6 * np.std(claimed - measured) / np.sqrt(runs)
    allowed = noise + tolerance.allowed(0.05, measured.mean(), 0)
    # A stochastic rounding of tiny values may have moved in none of the runs.
    if abs(claimed.mean() - measured.mean()) <= allowed or not measured.any():
        return Verdict(None)
    return Verdict(
        f"gives a mean slope of {claimed.mean():.4g} in {runs} runs, where finite differences "
        f"give {measured.mean():.4g}"
    )
