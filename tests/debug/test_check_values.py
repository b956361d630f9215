"""check_op's comparisons of values: with a reference, and of 16 bits with float32."""

from typing import Annotated, Any

import numpy as np
import pytest
from helpers import refused

import pynative as pn
from ops import Array, In, Input, broadcast

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


@pn.op(infer=broadcast, dtypes=pn.Float())
def round_trip(x: In) -> Array:
    return x * x / x


@pn.op(infer=broadcast, dtypes=pn.Float(), widen=True)
def wide_round_trip(x: In) -> Array:
    return x * x / x


@pn.op(infer=broadcast, promote="to_float", widen=True)
def scaled_sum(x: In, y: In, *, alpha: float = 1.0) -> Array:
    return alpha * (x + y)


@pn.op(dtypes=pn.Float())
def nudge(x: Annotated[Any, Input(write=True)], by: In) -> None:
    x += by * by / by


def problems(*args, **options):
    with pytest.raises(AssertionError) as caught:
        pn.check_op(*args, **options)
    return str(caught.value).splitlines()[1:]


def test_low_precision_is_checked_unless_it_is_turned_off():
    assert "in float16" in problems(round_trip, ([300.0],))[0]
    pn.check_op(round_trip, ([300.0],), low_precision=False)


@pytest.mark.parametrize(
    ("options", "check", "source"),
    [
        ({}, "low_precision", "float32"),
        ({"reference": lambda x: x, "low_precision": False}, "reference", "the reference"),
    ],
)
def test_an_overflow_on_the_way_is_found(options, check, source):
    assert problems(round_trip, ([2.0, 300.0],), **options) == [
        f"  [{check}] sample 1, in float16: the result is inf at [1], where {source} gives "
        "300.0; 1 of 2 elements differ"
    ]
    pn.check_op(wide_round_trip, ([2.0, 300.0],), **options)


def test_an_underflow_on_the_way_is_found():
    (problem,) = problems(round_trip, ([1e-4],))
    assert "in float16: the result is 0.0" in problem


@pn.op(infer=broadcast, dtypes=pn.Float())
def masked(x: In) -> Array:
    return np.where(x > 0, 1 / (1 + x * x) * x * x, x.dtype.type(-1e4))


def test_large_fills_do_not_hide_an_overflow():
    (problem,) = problems(masked, ([-1.0, -1.0, 300.0],))
    assert "in float16: the result is 0.0 at [2]" in problem


@pn.op(infer=broadcast, dtypes=pn.Float())
def at_least(x: In, least: In) -> Array:
    return np.where(x >= least, x, 0)


def test_a_python_number_is_rounded_as_the_kernel_gets_it():
    sample = ([0.1, 2.0], 0.1)
    pn.check_op(pn.equal, sample, reference=np.equal)
    pn.check_op(pn.less, sample, reference=np.less)
    pn.check_op(at_least, sample, reference=lambda x, t: x * (x >= t))


@pn.op(infer=broadcast, dtypes=pn.Float())
def times(x: In, by: In) -> Array:
    return x * by


def test_a_python_number_that_16_bits_lose_is_found():
    (problem,) = problems(times, ([1e4], 1e-8))
    assert "in float16: the result is 0.0" in problem


def test_a_reference_may_give_one_result_as_a_list():
    pn.check_op(wide_round_trip, ([2.0, 3.0],), reference=lambda x: x.tolist())


def test_a_result_that_16_bits_cannot_hold_is_no_fault():
    sample = ([6e4, 1e-9, np.inf, np.nan], [6e4, 0.0, 1.0, 1.0])
    pn.check_op(scaled_sum, sample, reference=np.add)


def test_the_reference_gets_the_samples_own_arguments():
    samples = [([1, 2], 0.5), ([[1.0], [2.0]], [3.0, 4.0], {"alpha": 2.0})]
    pn.check_op(scaled_sum, *samples, reference=lambda x, y, alpha=1: alpha * (x + y))
    found = problems(scaled_sum, *samples, reference=lambda x, y, alpha=1: alpha * x + y)
    assert (
        "sample 2, as given: the result is 8.0 at [0, 0], where the reference gives 5" in found[0]
    )


def test_a_written_input_is_a_result():
    sample = (pn.ones(1), [300.0])
    for options in ({}, {"reference": np.add, "low_precision": False}):
        (problem,) = problems(nudge, sample, **options)
        assert "in float16: the written x is inf" in problem
    assert sample[0].tolist() == [1.0]


def test_each_of_several_results_is_compared():
    def reference(x, k):
        return -np.sort(-x)[:k], np.argsort(x)[:k]

    found = problems("top_k", ([1.0, 3.0, 2.0], 2), reference=reference)
    assert "as given: result 1 is 1 at [0], where the reference gives 0" in found[0]
    assert not any("result 0" in each for each in found)


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: 1 / 0, "the reference raised ZeroDivisionError"),
        (lambda x: x[None], "shape (1,), where the reference gives (1, 1)"),
        (lambda x: (x, x), "1 results, where the reference gives 2"),
        (lambda x: None, "1 results, where the reference gives 0"),
        (lambda x: x + 1j, "where the reference gives (2+1j)"),
        (lambda x: x * np.nan, "where the reference gives nan"),
    ],
)
def test_a_reference_that_does_not_fit_is_a_mismatch(reference, words):
    assert words in problems(wide_round_trip, ([2.0],), reference=reference)[0]


def test_tolerances_replace_the_defaults_but_never_tighten_them_for_16_bits():
    sample, nearly = ([1.0, 100.0],), {"reference": lambda x: x * 1.001}
    nearly["skip"] = "large_values"
    assert problems(round_trip, sample, **nearly)
    pn.check_op(round_trip, ([1.1, 100.3],), rtol=2e-3, **nearly)
    pn.check_op(round_trip, sample, atol=0.2, **nearly)
    assert "at [1]" in problems(round_trip, sample, atol=0.01, **nearly)[0]
    assert "as given" in problems(round_trip, sample, reference=lambda x: x * 1.00001, rtol=1e-6)[0]


def test_a_random_op_must_not_overflow():
    noisy = pn.op(lambda x: x * x / x, name="noisy", dtypes=pn.Float(), random=True)
    assert "in float16: the result is inf" in problems(noisy, ([300.0],))[0]


def test_bad_options_are_refused():
    with refused(TypeError, "check_op", "reference"):
        pn.check_op(round_trip, ([1.0],), reference=[1.0])
    with refused(TypeError, "check_op", "low_precision"):
        pn.check_op(round_trip, ([1.0],), low_precision="yes")
