"""What check_op finds from the small, positive samples that people type."""

import ctypes
from typing import Annotated, Any

import numpy as np
import pytest
from checked_ops import assert_fails, define, problems

import pynative as pn
from ops import In, Input

Written = Annotated[Any, Input(write=True)]
SAMPLE = ([1.0, 2.0, 3.0],)


def like_x(x):
    return x


def test_a_rule_that_is_wrong_for_negative_inputs():
    relu = define(lambda x: np.maximum(x, 0), grad={"x": lambda g: g})
    assert_fails("signs", 'pass skip="signs"', relu, SAMPLE)
    pn.check_op(relu, SAMPLE, skip="signs")
    pn.check_op(relu, SAMPLE, skip="gradient")


def test_a_kernel_that_is_wrong_for_one_sign():
    assert_fails("signs", "the reference", define(lambda x: x + 0), SAMPLE, reference=np.abs)
    assert_fails("signs", "the reference", define(lambda x: -x), ([-1.0, -2.0],), reference=np.abs)


def test_a_write_that_only_a_negative_input_reaches():
    def relu(x):
        if x.size and x.flat[0] < 0:
            ctypes.memset(x.ctypes.data, 0, x.itemsize)  # This ignores the read-only flag.
        return np.maximum(x, 0)

    assert_fails("signs", "it wrote x", define(relu, dtypes=pn.float32), SAMPLE)


def test_signs_are_kept_where_they_define_the_domain():
    clipped_log = define(lambda x: np.log(np.maximum(x, 1e-3)), grad={"x": lambda g, x: g / x})
    pn.check_op(clipped_log, ([0.2, 0.9],))
    pn.check_op(define(lambda x: np.log(x)), SAMPLE, reference=lambda x: np.log(np.abs(x)))


@pytest.mark.parametrize(
    ("words", "kernel", "options"),
    [
        ("in float32: the result is inf", lambda x: np.log1p(np.exp(x)), {"widen": True}),
        ("in float16: the result is 0.0", lambda x: x / np.sqrt(x * x + 1), {}),
        (
            "the gradient for x is nan",
            lambda x: np.logaddexp(x, 0),
            {"widen": True, "grad": {"x": lambda g, x: g * pn.exp(x) / (1 + pn.exp(x))}},
        ),
    ],
)
def test_an_overflow_that_the_sample_does_not_reach(words, kernel, options):
    op = define(kernel, **options)
    assert_fails("large_values", words, op, SAMPLE)
    for name in ("large_values", "low_precision", "dtypes"):
        pn.check_op(op, SAMPLE, skip=name)


def test_large_values_may_lose_digits_or_be_flushed_to_zero():
    pn.check_op(define(lambda x: x / (1 + np.exp(-x))), ([-10.0, -3.0, -3.0],), skip="signs")
    single = define(lambda x: x * (1.05 if x.itemsize < 8 and (x > 200).any() else 1))
    pn.check_op(single, SAMPLE)


def test_a_rule_that_ignores_eps():
    def soft_abs(x: In, *, eps: float = 1e-9):
        return np.sqrt(x * x + eps)

    op = define(soft_abs, widen=True, grad={"x": lambda g, x: g * pn.sign(x)})
    assert_fails("gradient", "with eps=0.01", op, SAMPLE)


@pytest.mark.parametrize("factor", [1, 1.0])
def test_a_rule_that_ignores_an_attribute_which_the_sample_sets_to_1(factor):
    def scale(x: In, factor: float):
        return x * factor

    op = define(scale, widen=True, grad={"x": lambda g: g})
    assert_fails("gradient", "with factor=0.75", op, ([1.0, 2.0], factor))


def test_an_update_that_is_lost():
    def rebinds(x: Written, y: In) -> None:
        x = x + y

    def reshapes(x: Written, y: In) -> None:
        x.reshape(-1)[:] = y.reshape(-1).astype(x.dtype)

    def relu_in_place(x: Written) -> None:
        x[...] = np.maximum(x, 0)

    sample = (pn.ones(3), pn.zeros(3) + 2)
    assert_fails("memory", "no sample changes x", define(rebinds, infer=None), sample)
    assert_fails("layouts", "Fortran order", define(reshapes, infer=None), sample)
    pn.check_op(define(relu_in_place, infer=None), (pn.asarray(SAMPLE[0]),))


def test_a_vector_is_also_tried_in_a_batch():
    def reverse(x: In, *, axis: int = -1):
        return np.flip(x, axis)

    op = define(reverse, infer=like_x, grad={"x": lambda g: pn.flip(g, axis=-1)})
    assert_fails("gradient", "with axis=0", op, SAMPLE)
    op = define(lambda x: x - x.sum(), infer=like_x, widen=True, whole_axes=lambda: -1)
    assert any(line.startswith("[blocks]") for line in problems(op, SAMPLE))


def test_weights_are_neither_stacked_nor_emptied():
    rules = {"w": lambda g, x: pn.sum((g * x).reshape(-1, 3), axis=0)}
    op = define(lambda x, w: x * w, infer=like_x, grad=rules)
    pn.check_op(op, SAMPLE * 2, ([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], *SAMPLE))


def test_only_an_op_that_broadcasts_must_run_on_scalars():
    def reverse(x):
        return x[..., ::-1].copy()

    pn.check_op(define(reverse, infer=like_x), SAMPLE)
    assert_fails("shapes", "raise a ValueError in infer", define(reverse), SAMPLE)
