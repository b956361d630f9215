"""Checks an op's gradient rules."""

import itertools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ops.casting import Array, cast
from ops.dtype import Kind, bfloat16, float16, float32, float64
from pynative.api import functions
from pynative.debug.check.case import (
    Case,
    Results,
    epsilon,
    exact_weights,
    in_double,
    is_floating,
    largest_size,
    median_size,
)
from pynative.debug.check.comparing import Comparer, Tolerance
from pynative.debug.check.finite_differences import (
    VectorFunction,
    Verdict,
    compare_mean_slopes,
    compare_slopes,
)
from pynative.debug.check.memory import same_bits
from pynative.debug.check.values import FLOAT32_RTOL
from pynative.grad import grad, vjp
from pynative.grad.tape import ExportInRuleError
from pynative.tensor import Tensor, wrap

REAL_FLOATS = [float64, float32, float16, bfloat16]

Loss = Callable[[Tensor, Tensor], Tensor]
"""Weights an output, and so decides the gradient that the rules get, and its layout."""


def has_rule(case: Case, position: int) -> bool:
    """Whether the op has a gradient rule for an operand."""
    return bool(case.op.grad_rules.get(case.operands[position].name.partition("[")[0]))


def differentiable(case: Case) -> list[int]:
    """The positions of the float tensors that have a rule."""
    return [i for i, array in case.arrays.items() if has_rule(case, i) and is_floating(array)]


def with_float_tensors(case: Case) -> Case:
    """The case after its casts, with a 0-d tensor for each Python number that has a rule."""
    numbers = {
        i: cast(np.asarray(case.values[i]), operand.spec.dtype)
        for i, operand in enumerate(case.predicted.operands)
        if operand.given.weak and has_rule(case, i) and operand.spec.dtype.category >= Kind.FLOAT
    }
    return case.after_casts().replaced(numbers)


def widest(case: Case) -> Case:
    """The same values in the widest dtype in which the op runs."""
    return widest(case.widened[1]) if case.widened else case


def other_calls(case: Case) -> Iterator[tuple[str, Case]]:
    """The case with other values for its float attributes, and for those left at their default."""
    given = case.op.signature.bind(*case.sample.args, **case.sample.kwargs).arguments
    for arg in case.op.attributes:
        own = given.get(arg.name, arg.default)
        if arg.name in given and not (isinstance(own, float) or arg.annotation is float):
            continue
        usual = arg.default if isinstance(arg.default, float) else own
        for value in _other_values(arg.name, arg.annotation, usual):
            yield f"with {arg.name}={value!r}", attrs.evolve(case, attributes={arg.name: value})


def _other_values(name: str, annotation: Any, default: Any) -> list[Any]:
    if typing.get_origin(annotation) is typing.Literal:
        return [each for each in typing.get_args(annotation) if each != default]
    if isinstance(default, bool):
        return [not default]
    if name in ("axis", "dim"):
        return [-1 if default == 0 else 0]
    if not (isinstance(default, float) or float in (annotation, *typing.get_args(annotation))):
        return []
    if name.startswith("eps"):  # Beside a sample of ordinary size, a usual epsilon has no effect.
        return [0.01]
    return [0.75 * (default or 0.5)] if isinstance(default, int | float | None) else []


def _as_function(
    case: Case, positions: Sequence[int], tensors: Sequence[Any] | None = None
) -> Callable[..., dict[str, Tensor]]:
    """The op's float outputs, as a function of some of its inputs."""
    constants = case.tensors() if tensors is None else tensors

    def outputs(*variables: Tensor) -> dict[str, Tensor]:
        values = list(constants)
        for i, variable in zip(positions, variables, strict=True):
            values[i] = variable
        for i in case.arrays:
            values[i] = values[i].copy() if i in case.written_positions else values[i]
        found = case.outputs(values).items()
        return {name: x for name, x in found if isinstance(x, Tensor) and epsilon(x.dtype)}

    return outputs


def _vector_function(
    case: Case, function: Callable[..., dict[str, Tensor]], inputs: list[Array]
) -> VectorFunction:
    dtypes = [case.predicted.operands[i].spec.dtype for i in differentiable(case)]
    return VectorFunction(function, inputs, max(dtypes, key=epsilon))


def first_order(case: Case, position: int, tolerance: Tolerance, is_thorough: bool) -> Verdict:
    """Compare the rule for one input with finite differences, with the other inputs constant."""
    f = _vector_function(case, _as_function(case, [position]), [case.values[position]])
    if case.op.random:
        return compare_mean_slopes(f, tolerance)
    return compare_slopes(f, tolerance, is_thorough)


def second_order(case: Case, tolerance: Tolerance) -> Iterator[str]:
    """Compare the derivative of the rules with finite differences of the rules."""
    positions, weights = differentiable(case), _weights(case)

    def gradients(*tensors: Tensor) -> dict[str, Tensor]:
        variables, weights = tensors[: len(positions)], tensors[len(positions) :]
        return _gradients(case, positions, _as_function(case, positions), variables, weights)

    f = _vector_function(case, gradients, [*(case.values[i] for i in positions), *weights])
    try:
        f.pullback_at(f.point())(np.ones(f.size))
    except ExportInRuleError as error:
        yield str(error).replace("\n", " ").removesuffix(".")
        return
    except Exception:  # An op that has no rule for a second derivative misleads nobody.
        return
    if problem := compare_slopes(f, tolerance, is_thorough=False).problem:
        yield (
            f"the second derivative {problem}. What a rule computes from item() or "
            "stop_gradient is a constant. Use ops, or make the backward kernel an op of its own"
        )


def _weights(case: Case) -> list[Array]:
    """A gradient for each float output. They are equal in all dtypes, which hold them exactly."""
    rng, outputs = np.random.default_rng(0), filter(is_floating, (case.outcome or {}).values())
    return [exact_weights(rng, each.shape).astype(each.dtype) for each in outputs]


def _gradients(
    case: Case,
    positions: Sequence[int],
    function: Callable[..., dict[str, Tensor]],
    variables: Sequence[Tensor],
    weights: Sequence[Tensor],
    weighted: Loss = functions.multiply,
) -> dict[str, Tensor]:
    def loss(*variables: Tensor) -> Tensor:
        pairs = zip(function(*variables).values(), weights, strict=True)
        terms = [weighted(output, weight).sum().real.astype(float32) for output, weight in pairs]
        return sum(terms, functions.zeros(()))

    found = grad(loss, tuple(range(len(variables))))(*variables)
    names = [f"the gradient for {case.operands[i].name}" for i in positions]
    return dict(zip(names, found, strict=True))


def gradients_of(
    case: Case,
    tensors: Sequence[Any] | None = None,
    positions: Sequence[int] | None = None,
    weighted: Loss = functions.multiply,
) -> Results:
    """The gradients of a fixed weighted sum of the outputs, by default for all the inputs."""
    tensors, positions = tensors or case.tensors(), positions or differentiable(case)
    function, variables = _as_function(case, positions, tensors), [tensors[i] for i in positions]
    weights = list(map(wrap, _weights(case)))
    found = _gradients(case, positions, function, variables, weights, weighted)
    return {name: np.array(each) for name, each in found.items()}


def gradient_comparer(case: Case, tolerance: Tolerance, source: str, expected: Results) -> Comparer:
    """Allows for the rounding in a rule such as ``1 - out * out``, whose terms cancel."""
    outputs = list(filter(is_floating, (case.outcome or {}).values()))
    typical = {}
    for i, (name, gradient) in zip(differentiable(case), expected.items(), strict=True):
        x, size = np.abs(in_double(case.values[i])), np.abs(in_double(gradient))
        shares = [largest_size(y) * min(y.size / max(x.size, 1), 1) for y in outputs]
        share = max(shares, default=0)
        # The second bound is on the effect of an error, which is larger for a larger input.
        overall = largest_size(size) / 2 + share / (median_size(x) or 1)
        typical[name] = np.fmin(overall, (largest_size(size * x) / 2 + share) / x)
    return Comparer(case, tolerance, source, gradients_of, typical=typical)


def against_wider_gradients(case: Case, tolerance: Tolerance) -> Iterator[str]:
    """Compare with the same rules, run on the same values in the next wider float dtype."""
    if case.widened is None:
        return

    def in_wider_dtype(narrow: Case) -> Results:
        return gradients_of(narrow.widened[1]) if narrow.widened else {}

    actual = gradients_of(case)
    if not all(np.isfinite(x).all() for x in (case.outcome or {}).values()):
        return  # A rule that uses an output which has overflowed cannot be blamed.
    expected = in_wider_dtype(case)
    comparer = gradient_comparer(case, tolerance, str(case.widened[0]), expected)
    comparer = comparer._replace(recompute=in_wider_dtype, least_rtol=FLOAT32_RTOL)
    yield from comparer.differences(actual, expected)


def subset_problems(case: Case, tolerance: Tolerance) -> Iterator[str]:
    """A gradient must not depend on which of the other inputs need one."""
    positions, expected = differentiable(case), gradients_of(case)
    comparer = gradient_comparer(case, tolerance, "a pass for all the inputs", expected)
    subsets = (itertools.combinations(positions, count) for count in range(1, len(positions)))
    for subset in itertools.islice(itertools.chain(*subsets), 64):
        actual = gradients_of(case, positions=subset)
        for problem in comparer.differences(actual, {name: expected[name] for name in actual}):
            names = " and ".join(case.operands[i].name for i in subset)
            yield f"in a pass for {names} alone, {problem}"
            return


_GRADIENT_LAYOUTS: dict[str, Loss] = {
    "in Fortran order": lambda y, w: y.transpose() * w.transpose().copy(),
    "reversed": lambda y, w: functions.flip(y) * functions.flip(w).copy(),
}


def output_layout_problems(comparer: Comparer) -> Iterator[str]:
    """The gradient that a rule gets has the layout that the next op's rule gave it."""
    case = comparer.case
    expected = gradients_of(case)
    trials = [(name, weighted, expected) for name, weighted in _GRADIENT_LAYOUTS.items()]
    of_sum = gradients_of(case, weighted=lambda y, w: y * functions.ones_like(w))
    for layout, weighted, wanted in [
        *trials,
        ("broadcast, as sum gives it", lambda y, w: y, of_sum),
    ]:
        where = f"with the gradient of the result {layout}"
        try:
            actual = gradients_of(case, weighted=weighted)
        except Exception as error:
            yield f"{where}, it raised {error!r}"
            return
        for problem in comparer.differences(actual, wanted):
            yield f"{where}, {problem}"
            return


def saved_state_problems(case: Case) -> Iterator[str]:
    """A rule must give the same gradient again after another forward call."""
    positions = differentiable(case)
    function = _as_function(case, positions)
    variables = [wrap(case.values[i].copy()) for i in positions]
    _, pullback = vjp(lambda *xs: list(function(*xs).values()), *variables)

    def gradients() -> Results:
        found = pullback(list(map(wrap, _weights(case))))
        return {str(i): np.array(each) for i, each in enumerate(found)}

    first = gradients()
    if case.with_floats(np.negative).outcome is None:  # Each of these calls the op.
        case.with_distinct_values()
    if not same_bits(first, gradients()):
        yield (
            "a gradient changes if the backward pass is repeated after another forward call. "
            "A rule may use only its parameters, and must not write them"
        )
