"""Integers never wrap or lose digits unnoticed, however large they are."""

import math
from math import inf, nan

import numpy as np
import pytest
from helpers import HALVES, INTEGERS, check, f16, f32, f64, i8, i64, refused, tensor, u8, u64

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")


def test_an_int_does_not_wrap_before_a_search():
    check(pn.isin(i8([0, 1]), 256), "bool", [False, False])
    check(pn.isin(i8([0, 1]), 1), "bool", [False, True])
    check(pn.isin(-1, u8([255]), invert=True), "bool", True)
    check(pn.isin(u64([2**53, 2**53 + 1]), 2**53 + 1), "bool", [False, True])
    for value, place in [(256, 2), (-300, 0), (2**70, 2), (1, 1)]:
        check(pn.searchsorted(i8([0, 1]), value), "int64", place)
    check(pn.searchsorted(i64([2**63 - 1]), 2**63), "int64", 1)


def test_an_int_does_not_wrap_before_a_comparison():
    check(i8([1]) < 256, "bool", [True])


def test_an_int_does_not_wrap_in_arithmetic():
    check(u8([1]) + 254, "uint8", [255])
    with refused(OverflowError, "add", "256", "uint8"):
        u8([1]) + 256


def test_a_float_op_has_room_for_a_large_int():
    check(u8([255]) / 256, "float32", [0.99609375])


def test_rounding_keeps_every_digit_of_an_int():
    for function in (pn.ceil, pn.floor, pn.trunc, pn.round):
        check(function(i64([2**62 + 1])), "int64", [2**62 + 1])


@pytest.mark.parametrize("target", INTEGERS)
@pytest.mark.parametrize("source", [*HALVES, "float32", "float64"])
def test_float_to_int_truncates_and_saturates(source, target):
    low, high = np.iinfo(target).min, np.iinfo(target).max
    with np.errstate(over="ignore"):
        x = tensor(
            [1.75, -1.75, np.nan, np.inf, -np.inf, high + 1.0, low - 1.0, high * 0.5], source
        )
    floats = x.numpy().astype(np.float64).tolist()
    expected = [0 if math.isnan(v) else int(min(max(v, low), high)) for v in floats]
    assert pn.astype(x, target).tolist() == expected
    assert pn.asarray(x, dtype=target).tolist() == expected
    assert pn.Tensor(x.numpy(), dtype=target).tolist() == expected


def test_float_to_int_is_the_same_on_every_platform():
    check(pn.astype(f32([np.nan, np.inf, -np.inf]), pn.int32), "int32", [0, 2**31 - 1, -(2**31)])


def test_a_fill_value_has_no_say_in_the_dtype():
    big = 2**24 + 1
    check(pn.pad(i64([big]), (1, 0), value=0.0), "int64", [0, big])
    check(pn.masked_fill(i64([1, big]), [True, False], 2.0), "int64", [2, big])
    check(pn.scatter(i64([1, big]), 0, [0], f32([2])), "int64", [2, big])
    check(pn.pad(f16([1]), (1, 0), value=f32(0.5)), "float16", [0.5, 1])
    check(pn.pad(f64([1]), (1, 0), value=0.1), "float64", [0.1, 1])
    check(pn.pad([True], (1, 0), value=0), "bool", [False, True])


def test_a_fill_value_must_fit():
    for call in (lambda: pn.full_like(u8([1]), 256), lambda: pn.pad(u8([1]), (1, 0), value=-1)):
        with refused(OverflowError, "uint8"):
            call()


@pytest.mark.parametrize("value", [0.5, -inf, nan, 128.0, i64(128)], ids=str)
def test_ints_refuse_a_fill_value_that_they_cannot_hold(value):
    with refused(ValueError, "masked_fill", "int8 cannot hold"):
        pn.masked_fill(i8([1]), [True], value)
    with refused(ValueError, "pad", "int8 cannot hold"):
        pn.pad(i8([1]), (1, 0), value=value)


def test_a_linspace_of_ints_is_exact():
    top = 2**53 + 1
    check(pn.linspace(0, top, 3, dtype=pn.int64), "int64", [0, top // 2, top])
    assert pn.linspace(0, 2**64 - 1, 2, dtype=pn.uint64).tolist() == [0, 2**64 - 1]
    check(pn.linspace(-5, 0, 3, dtype=pn.int8), "int8", [-5, -2, 0])
    check(pn.linspace(0, 256, 2, dtype=pn.uint8, endpoint=False), "uint8", [0, 128])
    for endpoint in (True, False):
        with refused(ValueError, "stop is inf", "int32"):
            pn.linspace(0, inf, 3, dtype=pn.int32, endpoint=endpoint)
    with refused(OverflowError, "the last value"):
        pn.linspace(0, 1000, 2, dtype=pn.uint8, endpoint=False)


def test_linspace_takes_any_int_that_a_float_holds():
    check(pn.linspace(0, 2**70, 3), "float32", [0, 2.0**69, 2.0**70])
    with refused(OverflowError, "stop"):
        pn.linspace(0, 10**400, 3)


def test_offsets_may_be_huge():
    x = f32([[1, 2], [3, 4]])
    for k in (2**70, -(2**70)):
        check(pn.eye(2, k=k), "float32", np.zeros((2, 2)))
        check(pn.tril(x, k=k) + pn.triu(x, k=k), "float32", x.numpy())
        check(pn.linalg.trace(x, offset=k), "float32", 0)
        check(pn.roll(x, k + 1, axis=0), "float32", [[3, 4], [1, 2]])


def test_bad_counts_and_tolerances_are_named():
    with refused(ValueError, "repeats"):
        pn.repeat(f32([]), 2**70)
    with refused(TypeError, "rtol"):
        pn.linalg.pinv(f32([[1]]), rtol=1j)
