"""The audit blames the op that caused an error, and takes rounding noise for no error at all."""

import operator

import pytest
from helpers import f32

import pynative as pn


def audited(fn, *args):
    with pn.autocast(pn.float16):
        return pn.audit(fn, *args)


def product_in_float16(scope, a, b=1.0):
    """``a * b`` as a float32 tensor of one element, computed in float16 inside a named scope."""
    with pn.scope(scope):
        return pn.astype(pn.linear(f32([a]), f32([[b]])), pn.float32)


def overflow(scope):
    """It should be 90,000, but float16's limit is 65,504, so it is inf."""
    return product_in_float16(scope, 300.0, 300.0)


def harmful(report):
    return [(each.kind, each.scope) for each in report.findings if each.harmful]


@pytest.mark.parametrize("used", [0, 1, 9])
def test_the_oldest_and_the_newest_of_many_faults_are_tested_alone(used):
    # Ten faults are more than the audit can follow one by one, so some are tested as a group.
    def model():
        return pn.concat([overflow(f"layers.{i}") for i in range(10)])[used] * 2

    report = audited(model)
    assert len(report.findings) == 10
    assert harmful(report) == [("overflow", f"layers.{used}")]


def test_faults_that_have_become_negligible_are_not_grouped_with_the_culprit():
    # Each overflow loses weight / 90,000 of a total of about 1, so only the large weight matters.
    weights = [1, 1, 90_000, 1, 1, 1, 1, 1, 1, 1]

    def model():
        total = f32([1])
        for i, weight in enumerate(weights):
            total = total + weight / overflow(f"layers.{i}")
        return total

    report = audited(model)
    assert len(report.findings) == 10
    assert harmful(report) == [("overflow", "layers.2")]


@pytest.mark.parametrize("combine", [operator.add, operator.sub, operator.iadd, operator.isub])
def test_a_sum_inherits_the_larger_absolute_error(combine):
    def model():
        large = product_in_float16("large", 1000.2)  # It becomes 1,000: off by 0.2, or 0.02%.
        small = product_in_float16("small", 1e-7)  # It becomes 2 ** -23: off by 2e-8, or 19%.
        return combine(large, small) - 1000

    assert harmful(audited(model)) == [("loss of accuracy", "large")]


def test_an_overflow_that_a_wrong_input_causes_is_blamed_on_that_input():
    def model():
        # It should be 0, and is -200. Its square times 2 is then beyond float16's limit.
        residue = (product_in_float16("rounds", 1000.2) - 1000.2) * 1000
        with pn.scope("overflows"):
            return pn.linear(residue, 2 * residue[None])

    report = audited(model)
    assert pn.isinf(report.result)
    assert [(each.kind, each.scope) for each in report.findings] == [("loss of accuracy", "rounds")]


def test_an_underflow_that_a_wrong_input_causes_is_blamed_on_that_input():
    def model():
        # It should be 0.2001, and is 0.0001. Its square is then too small for float16.
        residue = product_in_float16("rounds", 1000.2) - 1000 + 1e-4
        with pn.scope("underflows"):
            return pn.linear(residue, residue[None])

    report = audited(model)
    assert report.result.item() == 0
    assert [(each.kind, each.scope) for each in report.findings] == [("loss of accuracy", "rounds")]


@pytest.mark.parametrize(("size", "is_ok"), [(1e-5, True), (1e-2, False)])
def test_beside_a_huge_element_only_an_error_that_is_not_negligible_counts(size, is_ok):
    # The small elements should be 0.2 * size, and are 0. The huge one is exact.
    def model():
        small = (product_in_float16("rounds", 1000.2) - 1000) * size
        return pn.concat([f32([30_000]), small, small])

    assert audited(model).ok is is_ok


@pytest.mark.parametrize(("size", "is_ok"), [(1e-2, True), (10, False)])
def test_a_gradient_that_is_zero_but_for_rounding_counts_only_if_it_is_large(size, is_ok):
    # The gradient of w is 1. The gradient of b should be 0, and is -0.2 * size.
    def loss(w, b):
        residue = (product_in_float16("rounds", 1000.2) - 1000.2) * size
        return pn.sum(w + b * residue)

    def step():
        w, b = pn.grad(loss, (0, 1))(f32([1]), f32([0]))
        return w - b

    assert audited(step).ok is is_ok
