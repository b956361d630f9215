"""One gradient rule for several inputs."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pytest

import ops
import pynative as pn
from ops import Array, In, Input, broadcast

pytestmark = pytest.mark.usefixtures("twice")


def product_with(grad, **options):
    def product(a: In, b: In, c: In | None = None) -> Array:
        return a * b * (1 if c is None else c)

    def infer(a, b, c):
        return broadcast(a, b, *([] if c is None else [c]))

    return pn.op(product, infer=infer, grad=grad, replace=True, **options)


def logged_product(**options):
    calls = []

    def rule(g, needed, a, b, c):
        calls.append(needed)
        c = 1 if c is None else c
        gradients = g * a * b, g * b * c, g * a * c
        return [
            each if is_needed else None for each, is_needed in zip(gradients, needed, strict=True)
        ]

    return product_with({("c", "a", "b"): rule}, **options), calls


def scalars(*values):
    return [pn.asarray(float(each)) for each in values]


@pytest.mark.parametrize(
    ("positions", "expected", "needed"),
    [
        ((0, 1, 2), [15, 10, 6], (True, True, True)),
        ((1,), [10], (False, False, True)),
        ((0, 2), [15, 6], (True, True, False)),
    ],
)
def test_the_rule_runs_once_in_the_order_of_its_names(positions, expected, needed):
    product, calls = logged_product()
    gradients = pn.grad(product, positions)(*scalars(2, 3, 5))
    assert [each.item() for each in gradients] == expected
    assert calls == [needed]


@pytest.mark.parametrize("rest", [(3,), (3.0, None), (pn.asarray(3),), ([3.0],)])
def test_absent_inputs_numbers_and_ints_are_not_needed(rest):
    product, calls = logged_product()
    assert pn.grad(lambda a: product(a, *rest).sum())(*scalars(2)).item() == 3
    assert calls == [(False, True, False)]


def test_the_rule_does_not_run_if_none_of_its_inputs_needs_it():
    product = product_with({("a", "b"): lambda g: 1 / 0, "c": lambda g, a, b: g * a * b})
    assert pn.grad(product, 2)(*scalars(2, 3, 5)).item() == 6


def test_each_gradient_is_summed_and_cast_for_its_own_input():
    product, _ = logged_product(autocast="low")
    a, b = pn.ones((2, 1), dtype=pn.float16), pn.full((3,), 2.0)
    with pn.autocast(pn.float16):
        g_a, g_b = pn.grad(lambda a, b: product(a, b).sum() * (1 + 2**-12), (0, 1))(a, b)
    assert (g_a.dtype, g_a.tolist()) == (pn.float16, [[6], [6]])
    assert (g_b.dtype, g_b.tolist()) == (pn.float32, [2, 2, 2])


def test_one_tensor_for_two_inputs_and_second_derivatives():
    product, _ = logged_product()
    slope = pn.grad(lambda x: product(x, x, x))
    assert (slope(*scalars(2)).item(), pn.grad(slope)(*scalars(2)).item()) == (12, 12)


def test_a_pullback_runs_the_rule_once_for_each_call():
    product, calls = logged_product()
    _, pullback = pn.vjp(product, *scalars(2, 3))
    for seed in (1, 2):
        assert [each.item() for each in pullback(*scalars(seed))] == [3 * seed, 2 * seed]
    assert calls == [(False, True, True)] * 2


def test_a_sequence_among_the_inputs():
    def rule(g, xs, scale, *, needed):
        return [g * scale for _ in xs] if needed[0] else None, g * sum(xs)

    @pn.op(grad={("xs", "scale"): rule}, replace=True)
    def scaled_sum(xs: Sequence[In], scale: In) -> Array:
        return sum(xs) * scale

    x, scale = scalars(2, 5)
    gradients = pn.grad(lambda x, scale: scaled_sum([x, 1.0, x], scale), (0, 1))(x, scale)
    assert [each.item() for each in gradients] == [10, 5]
    assert pn.grad(lambda scale: scaled_sum([x, x], scale))(scale).item() == 4


def test_an_op_that_writes_gives_its_rule_the_old_value():
    @pn.op(grad={("x", "y"): lambda g, x, y: (g * y, g * x)}, replace=True)
    def multiply_into(x: Annotated[Any, Input(write=True)], y: In) -> None:
        x *= y

    def loss(x, y):
        multiply_into(x := x.copy(), y)
        return x

    assert [each.item() for each in pn.grad(loss, (0, 1))(*scalars(2, 3))] == [3, 2]


def test_none_stops_the_gradients_of_all_the_names():
    product = product_with({("a", "b"): None, "c": lambda g, a, b: g * a * b})
    assert [each.item() for each in pn.grad(product, (0, 1, 2))(*scalars(2, 3, 5))] == [0, 0, 6]


def test_a_backward_op_names_the_forward_call_and_no_single_input():
    product, _ = logged_product()
    with pn.record() as calls:
        pn.grad(product, (0, 1))(*scalars(2, 3))
    forward = calls.filter("multiply")[0].op_grad_info
    assert (forward.op_name, forward.arg) == (product.op_def.name, None)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g: g, "rule for a and b must give 2 gradients, one for each input"),
        (lambda g: (g, g, g), "rule for a and b must give 2 gradients"),
        (lambda g: (g, None), "rule for b must give a Tensor, not None"),
        (lambda g: (np.ones(()), g), "rule for a must give a Tensor"),
        (lambda g: (g, pn.ones(7)), "rule for b gives the shape"),
    ],
)
def test_a_wrong_result_is_an_error(rule, message):
    with pytest.raises(ops.DefinitionError, match=message):
        pn.grad(product_with({("a", "b"): rule}), (0, 1))(*scalars(2, 3))


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        ({("a", "d"): None}, "'d', which is no input"),
        ({(): None}, r"\(\), which is no input"),
        ({("a", "a"): None}, "names a twice"),
        ({("a", "b"): None, "b": None}, "names b twice"),
        ({"a": lambda g, needed: g}, "Only a rule for a tuple of inputs"),
    ],
)
def test_a_wrong_definition_is_an_error(grad, message):
    with pytest.raises(ops.DefinitionError, match=message):
        product_with(grad)


def test_an_attribute_named_needed():
    def scale(x: In, needed: float = 2.0) -> Array:
        return x * needed

    scaled = pn.op(scale, grad={"x": lambda g, needed: g * needed}, replace=True)
    assert pn.grad(scaled)(*scalars(1)).item() == 2
    with pytest.raises(ops.DefinitionError, match="also a parameter of the op"):
        pn.op(scale, grad={("x",): lambda g, needed: [g]}, replace=True)
