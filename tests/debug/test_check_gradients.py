"""check_op reports each kind of wrong gradient rule, and passes right ones."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pytest
from checked_ops import assert_fails, define, normal, problems

import pynative as pn
from ops import Array, In, Input

X, Y = normal(3, 4), normal(3, 4, seed=1)


def square(rule, **options):
    return define(lambda x: x * x, grad={"x": rule}, **options)


def scaled_at(index, factor, x):
    scale = np.ones(x.size)
    scale[index % max(x.size, 1)] = factor
    return pn.asarray(scale.reshape(x.shape), dtype=x.dtype)


WRONG_SQUARES = {
    "the sign": lambda g, x: -2 * g * x,
    "one percent": lambda g, x: 2.02 * g * x,
    "ignores the gradient": lambda g, x: 2 * x,
    "the gradient's sign": lambda g, x: 2 * abs(g) * x,
    "negative elements": lambda g, x: 2 * g * abs(x),
    "one element": lambda g, x: 2 * g * x * scaled_at(-1, 1.03, x),
    "errors that sum to 0": lambda g, x: 2 * g * x + 0.1 * (g - g.mean()),
    "elements in the wrong order": lambda xp, g, x: xp.flip(2 * g * x),
    "zero": lambda g: 0 * g,
}


@pytest.mark.parametrize("dtype", [pn.Float(), pn.float32])
@pytest.mark.parametrize("fault", WRONG_SQUARES)
def test_a_wrong_rule(fault, dtype):
    op = square(WRONG_SQUARES[fault], dtypes=dtype)
    assert_fails("gradient", "the gradient for x gives a slope of", op, (X,))


@pytest.mark.parametrize(("name", "factor"), [("float16", 1.03), ("bfloat16", 1.05)])
def test_an_op_that_takes_only_16_bits(name, factor):
    if name == "bfloat16":
        pytest.importorskip("ml_dtypes")
    dtype = getattr(pn, name)
    sample = (pn.asarray([1.0, 2.0, 3.0], dtype=dtype),)
    pn.check_op(square(lambda g, x: 2 * g * x, dtypes=dtype), sample)
    for wrong in (-1, factor):
        op = square(lambda g, x, by=2 * wrong: by * g * x, dtypes=dtype)
        assert_fails("gradient", "the gradient for x gives", op, sample)


@pytest.mark.slow
def test_a_large_reduction_in_16_bits():
    def mean_square(factor):
        options = {"infer": lambda x: x.with_shape(()), "dtypes": pn.float16, "widen": True}
        rule = {"x": lambda g, x: g * x * (factor / max(x.size, 1))}
        return define(lambda x: np.square(x).sum() / max(x.size, 1), grad=rule, **options)

    sample = (normal(2000, dtype=np.float16),)
    pn.check_op(mean_square(2), sample)
    assert_fails("gradient", "the gradient for x", mean_square(2.1), sample)


@pytest.mark.parametrize("dtype", [pn.Float(), pn.float32])
@pytest.mark.slow
def test_one_wrong_element_of_a_large_sample_is_named(dtype):
    op = square(lambda g, x: 2 * g * x * scaled_at(12345, 1.1, x), dtypes=dtype)
    sample = (normal(200, 200) + 5,)
    assert_fails("gradient", "for the result at [61, 145]", op, sample, skip=["dtypes", "layouts"])


def test_large_outputs_do_not_hide_a_wrong_slope_of_a_small_one():
    op = define(lambda x: np.exp(x), grad={"x": lambda g, x, out: g * out * (1 + 0.05 * (x < 0))})
    assert_fails("gradient", "for the result at [200]", op, (np.r_[np.linspace(1, 30, 200), -1],))


@pytest.mark.slow
def test_the_number_of_calls_does_not_grow_with_the_sample():
    def calls_for(size):
        sizes = []
        op = define(lambda x: sizes.append(x.size) or x * x, grad={"x": lambda g, x: 2 * g * x})
        pn.check_op(op, (normal(size),))
        return len(sizes)

    assert calls_for(20_000) <= calls_for(20) < 1000


def test_a_rule_that_is_right_only_on_a_sample_of_ones():
    op = square(lambda g, x: 2 * g * x * x)
    assert_fails("gradient", "gives a slope of", op, (np.ones(3),))


def test_a_rule_that_is_wrong_only_at_zero():
    op = define(lambda x: np.sin(x), grad={"x": lambda xp, g, x: g * xp.cos(x) * (x != 0)})
    assert_fails("gradient", "for the result at [1]", op, ([1.0, 0.0],))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda g, x: g * x / abs(x), "is nan where the input is 0"),
        (lambda xp, g, x: g * xp.where(x > 1, np.inf, xp.sign(x)), "is inf where the input is 2"),
    ],
)
def test_a_rule_that_is_not_finite(rule, words):
    assert_fails("gradient", words, define(lambda x: np.abs(x), grad={"x": rule}), ([2.0, 0.0],))


def test_only_the_wrong_input_is_named():
    op = define(lambda x, y: x * y, grad={"x": lambda g, y: g * y, "y": lambda g, y: g * y})
    for sample in [(X, Y), (X, X), (X, 2.0)]:
        (problem,) = problems(op, sample)
        assert "the gradient for y gives" in problem


def test_a_small_output_beside_a_large_one():
    def kernel(x) -> tuple[Array, Array]:
        return 1e3 * x, 1e-6 * x

    op = define(kernel, infer=lambda x: (x, x), dtypes=pn.float32, grad={"x": lambda g: 1e3 * g[0]})
    assert_fails("gradient", "for result 1", op, (X,))


def test_one_member_of_a_sequence():
    def total(xs: Sequence[In]) -> Array:
        return xs[0] + 2 * xs[1]

    op = define(total, grad={"xs": lambda g: [g, g]})
    assert_fails("gradient", "the gradient for xs[1]", op, ([X, Y],))


def test_a_rule_that_averages_over_a_broadcast():
    def for_y(g, y):
        return g.mean(axis=0, keepdims=True) if y.shape != g.shape else g

    op = define(lambda x, y: x + y, grad={"x": lambda g: g, "y": for_y})
    assert_fails("gradient", "with y broadcast", op, (X, Y))


def scaled(x, *, alpha: float = 1.0):
    return alpha * x


def negated(x, *, negate: bool = False):
    return -x if negate else +x


def flipped(x, *, axis: int = -1):
    return np.flip(x, axis) if x.ndim else x


@pytest.mark.parametrize(
    ("kernel", "rule", "words"),
    [
        (scaled, lambda g: g, "with alpha=0.75"),
        (negated, lambda g: g, "with negate=True"),
        (flipped, lambda xp, g: xp.flip(g, axis=-1), "with axis=0"),
    ],
)
def test_a_rule_that_ignores_an_attribute(kernel, rule, words):
    assert_fails("gradient", words, define(kernel, grad={"x": rule}, widen=True), (X,))


def test_a_rule_may_refuse_an_attribute_that_no_sample_gives():
    def rule(g, negate):
        if negate:
            raise NotImplementedError
        return g

    op = define(negated, grad={"x": rule})
    pn.check_op(op, (X,))
    assert_fails("gradient", "raised NotImplementedError", op, (X, {"negate": True}))


def test_the_rules_of_a_sample_of_ints_are_checked_in_floats():
    assert_fails(
        "gradient",
        "in float64",
        square(lambda g, x: g * x, dtypes=(pn.Int(), pn.Float())),
        (np.int32([1, 2]),),
    )


def test_a_complex_rule_without_its_conjugate():
    sample = (X + 1j * Y,)
    pn.check_op(square(lambda g, x: 2 * g * x.conj(), dtypes=pn.Complex()), sample)
    assert_fails("gradient", "slope", square(lambda g, x: 2 * g * x, dtypes=pn.Complex()), sample)


@pytest.mark.parametrize("dtype", [pn.float16, pn.float32])
def test_a_rule_that_is_wrong_in_one_dtype(dtype):
    op = square(lambda g, x: (2.1 if x.dtype is dtype else 2) * g * x)
    assert_fails("low_precision", "the gradient for x is", op, (X,))


@pytest.mark.parametrize(
    ("kernel", "rule", "values"),
    [
        (lambda x: np.abs(x), lambda xp, g, x: g * x / xp.sqrt(x * x), [300.0]),
        (lambda x: np.abs(x), lambda xp, g, x: g * x / xp.sqrt(x * x), [1.0, 1e-4]),
        (lambda x: np.log(x), lambda g, x: g * x / (x * x), [1.0, 1.0, 300.0]),
        (lambda x: x * x, lambda g, x: 2 * g * (x * x) / x, [1e-4, 2e-4]),
    ],
)
def test_a_rule_that_overflows_or_underflows_in_float16(kernel, rule, values):
    op = define(kernel, grad={"x": rule})
    assert_fails("low_precision", "in float16: the gradient for x is", op, (values,))


def test_a_second_derivative_that_numpy_makes_zero():
    for rule in (
        lambda g, x: g * pn.asarray(2 * x.numpy()),
        lambda g, x: 2 * x * pn.asarray(g.numpy()),
    ):
        assert_fails("second_derivative", "numpy()", square(rule), (X,))


def test_a_backward_kernel_needs_no_rule_but_must_not_claim_to_be_constant():
    def with_backward(**options):
        backward = define(lambda g, x: 2 * g * x, **options)
        return square(lambda g, x: backward(g, x))

    pn.check_op(with_backward(), (X,))
    assert_fails("second_derivative", "slope", with_backward(grad={"g": None, "x": None}), (X,))


def in_memory_order(x):
    return np.array(x, order="K").ravel("K").reshape(x.shape)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda g, x: 2 * g * in_memory_order(x), "with x in Fortran order"),
        (lambda g, x: 2 * in_memory_order(g) * x, "the gradient of the result in Fortran order"),
        (lambda g, x: 2 * g * x * (0 not in g.strides[:1] or g.size < 2), "as sum gives it"),
    ],
)
def test_a_backward_kernel_that_ignores_strides(kernel, words):
    backward = define(kernel)
    assert_fails("layouts", words, square(lambda g, x: backward(g, x)), (X,))


def test_a_rule_that_reads_what_the_last_forward_call_left():
    last = {}

    def relu(x):
        last["mask"] = x > 0
        return x * last["mask"]

    op = define(relu, grad={"x": lambda g: g * last["mask"]})
    assert_fails("repeatable", "after another forward call", op, (X,))


def product(rule):
    return define(lambda q, k, v: q * k * v, grad={("q", "k", "v"): rule})


def only_needed(g, q, k, v, needed):
    factors = (k * v, q * v, q * k)
    return [
        g * each if is_needed else None for each, is_needed in zip(factors, needed, strict=True)
    ]


def test_a_rule_for_several_inputs():
    sample = (X, Y, X + Y)
    pn.check_op(product(lambda g, q, k, v: (g * k * v, g * q * v, g * q * k)), sample)
    pn.check_op(product(only_needed), sample)
    swapped = product(lambda g, q, k, v: (g * k * v, g * q * k, g * q * v))
    assert_fails("gradient", "the gradient for k", swapped, sample)


@pytest.mark.parametrize("wrong_for", [(False, True, False), (True, True, False), (True,) * 3])
@pytest.mark.slow
def test_a_rule_that_is_wrong_when_some_inputs_are_needed(wrong_for):
    def rule(g, q, k, v, needed):
        return only_needed(g * (2 if tuple(needed) == wrong_for else 1), q, k, v, needed)

    assert_fails("gradient", "the gradient for", product(rule), (X, Y, X + Y))


def test_a_straight_through_quantiser_passes_the_other_checks():
    op = define(lambda x: np.round(x * 32) / 32, widen=True, grad={"x": lambda g: g})
    assert_fails("gradient", "where finite differences give 0", op, (X,))
    pn.check_op(op, (X,), skip="gradient")


def test_a_tolerance_admits_an_approximate_rule():
    op = square(lambda g, x: 2.004 * g * x)
    assert_fails("gradient", "slope", op, (X,))
    pn.check_op(op, (X,), rtol=1e-2)


def test_slopes_that_are_all_nan_are_no_pass():
    op = define(lambda x: np.where(x == 1, x, np.nan), grad={"x": lambda g: 7 * g})
    assert_fails("gradient", "no sample tests the gradient for x", op, ([1.0],))


def test_slopes_that_are_lost_in_rounding_are_no_pass():
    op = define(lambda x: x + 2000, dtypes=pn.float16, grad={"x": lambda g: 1.5 * g})
    assert_fails("gradient", "lost in rounding", op, (np.float16([0.5]),))


def dropout(scale):
    rng = np.random.default_rng(0)

    def kernel(x) -> tuple[Array, Array]:
        keep = rng.random(x.shape) < 0.5
        return 2 * x * keep, keep

    rule = {"x": lambda g, out: scale * g[0] * out[1]}
    return define(kernel, infer=lambda x: (x, x.with_dtype(pn.bool)), random=True, grad=rule)


def test_the_rule_of_a_random_op_is_checked_on_average():
    pn.check_op(dropout(2), (X,))
    assert_fails("gradient", "gives a mean slope of", dropout(1), (X,))


@pytest.mark.parametrize("values", [X, [1e-6], [1.0]])
@pytest.mark.slow
def test_stochastic_rounding_passes(values):
    rng = np.random.default_rng(0)

    def kernel(x):
        return np.floor(x + rng.random(x.shape)).astype(x.dtype)

    pn.check_op(define(kernel, widen=True, random=True, grad={"x": lambda g: g}), (values,))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def of_median(xp, g, x):
    return g * (xp.arange(x.size) == xp.argsort(x)[x.size // 2])


def scale_by(x: Annotated[Any, Input(write=True)], y: In) -> None:
    x *= y


ZEROS = np.float32([0, 0, 0, 0, 1, -1])
RIGHT = {
    "relu at its kink": (lambda x: x * (x > 0), {"x": lambda g, x: g * (x > 0)}, (ZEROS,)),
    "a sum of kinks": (lambda x: np.abs(x).sum(), {"x": lambda xp, g, x: g * xp.sign(x)}, (ZEROS,)),
    "a median of ties": (lambda x: np.sort(x)[x.size // 2], {"x": of_median}, (np.ones(3),)),
    "a constant": (lambda x: np.floor(x), {"x": lambda g: 0 * g}, (X,)),
    "a vertical tangent": (lambda x: np.cbrt(x), {"x": lambda g, out: g / (3 * out**2)}, (ZEROS,)),
    "some NaN": (lambda x: np.sqrt(x), {"x": lambda g, out: g / (2 * out)}, (ZEROS,)),
    "saturation": (lambda x: np.tanh(x), {"x": lambda g, out: g * (1 - out * out)}, ([3.0, 5.0],)),
    "a high frequency": (lambda x: np.sin(x), {"x": lambda xp, g, x: g * xp.cos(x)}, (1e3 * X,)),
    "float32 inside": (
        lambda x: np.exp(x.astype(np.float32)).astype(x.dtype),
        {"x": lambda g, out: g * out},
        (X * 1e-3,),
    ),
    "softmax": (
        softmax,
        {"x": lambda g, out: out * (g - (g * out).sum(axis=-1, keepdims=True))},
        (5 * normal(20, 100),),
    ),
    "a threshold": (
        lambda x, y: np.maximum(x * y - 0.3, x.dtype.type(0)),
        {"x": lambda g, y, out: g * y * (out > 0), "y": lambda g, x, out: g * x * (out > 0)},
        (normal(5000), normal(5000, seed=1)),
    ),
    "in place": (scale_by, {"x": lambda g, y: g * y, "y": lambda g, x: g * x}, (X, Y)),
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.slow
def test_a_right_rule_passes(name):
    kernel, rules, sample = RIGHT[name]
    pn.check_op(define(kernel, infer=None, grad=rules), sample, skip="shapes")
