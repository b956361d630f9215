"""The standard's ops on the inputs that NumPy, or a thin wrapper of it, gets wrong."""

import math
from math import inf, nan

import numpy as np
import pytest
from helpers import HALVES, check, f32, f64, i8, i64, refused, tensor, u8, u64

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")
FLOATS = [*HALVES, "float32", "float64"]


def check_signed(result, dtype, values):
    """As ``check``, but a zero's sign counts."""
    check(result, dtype, values)
    found, expected = result.numpy().astype("f8"), np.array(values, "f8")
    assert np.signbit(found[found == 0]).tolist() == np.signbit(expected[expected == 0]).tolist()


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_sorts_last_and_wins_every_choice(dtype):
    x = tensor([2, nan, -1, inf, nan, 0], dtype)
    check(pn.sort(x), dtype, [-1, 0, 2, inf, nan, nan])
    check(pn.sort(x, descending=True), dtype, [nan, nan, inf, 2, 0, -1])
    check(pn.argsort(x), "int64", [2, 5, 0, 3, 1, 4])
    check(pn.argsort(x, descending=True), "int64", [1, 4, 3, 0, 5, 2])
    check(pn.searchsorted(pn.sort(x), x), "int64", [2, 4, 0, 3, 4, 1])
    check(pn.unique_values(x), dtype, [-1, 0, 2, inf, nan, nan])
    check(pn.isin(x, x), "bool", [True, False, True, True, False, True])
    for position in (pn.argmin, pn.argmax):
        check(position(x), "int64", 1)
    for extreme in (pn.min, pn.max):
        check(extreme(x), dtype, nan)
    check(pn.clip(x, 0, 1), dtype, [1, nan, 0, 1, nan, 0])
    check(pn.clip(tensor(np.ones(6), dtype), x, inf), dtype, [2, nan, 1, inf, nan, 1])


@pytest.mark.parametrize("dtype", FLOATS)
def test_floor_divide_with_infinities(dtype):
    x1 = tensor([inf, inf, -inf, 1, -1, 1, inf, 7], dtype)
    x2 = tensor([2, -2, 2, inf, inf, -inf, inf, -2], dtype)
    expected = [inf, -inf, -inf, 0.0, -0.0, -0.0, nan, -4]
    check_signed(x1 // x2, dtype, expected)
    x1 //= x2
    check_signed(x1, dtype, expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_power_of_one_half_is_no_square_root(dtype):
    x = tensor([-inf, -0.0, 4, -4], dtype)
    for half in (0.5, tensor(0.5, dtype), tensor([0.5], dtype), tensor([0.5] * 4, dtype)):
        check_signed(x**half, dtype, [inf, 0.0, 2, nan])
    x **= 0.5
    check_signed(x, dtype, [inf, 0.0, 2, nan])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_expm1_at_the_edges(dtype):
    x = tensor([complex(inf, 0), complex(-inf, 1), complex(nan, 0), 1000, 1e-20], dtype)
    result = pn.expm1(x)
    real = "float32" if dtype == "complex64" else "float64"
    check(pn.real(result), real, [inf, -1, nan, inf, 1e-20], rtol=1e-6)
    check(pn.imag(result), real, [0] * 5)


@pytest.mark.parametrize(("dtype", "rtol"), [("complex64", 1e-6), ("complex128", 1e-14)])
def test_complex_log1p_keeps_small_numbers(dtype, rtol):
    z = np.array([1e-20, -1e-18 + 1e-20j, 1e-6 - 1e-6j])
    check(pn.log1p(tensor(z, dtype)), dtype, z - z**2 / 2 + z**3 / 3, rtol=rtol)
    far = np.array([-1, 1e30j, -2, 0.25 - 0.25j, inf])
    with np.errstate(all="ignore"):
        expected = np.log(1 + far)
    check(pn.log1p(tensor(far, dtype)), dtype, expected, rtol=rtol)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 5e-7), ("float64", 1e-14)])
def test_erf(dtype, rtol):
    x = np.array([*np.linspace(-6, 6, 193), 1e-30, 1e30, inf, -inf, nan], dtype)
    check(pn.erf(x), dtype, [math.erf(each) for each in x], rtol=rtol)


@pytest.mark.parametrize(("dtype", "digits"), [("float16", 10), ("bfloat16", 7)])
def test_nextafter_steps_in_its_own_dtype(dtype, digits):
    result = pn.nextafter(tensor([1, 1, 1], dtype), tensor([2, 0, 1], dtype))
    check(result, dtype, [1 + 2**-digits, 1 - 2 ** -(digits + 1), 1])


@pytest.mark.parametrize("dtype", HALVES)
def test_running_sums_and_products_do_not_stall(dtype):
    x = tensor(np.ones(4096), dtype)
    check(pn.cumulative_sum(x)[-1], dtype, 4096)
    check(pn.vecdot(x, x), dtype, 4096)
    check(pn.linalg.vector_norm(x * 256), dtype, 64 * 256)
    check(pn.prod(tensor([1024, 1024, 1 / 1024], dtype)), dtype, 1024)


def test_an_int_does_not_wrap_before_a_search():
    check(pn.isin(i8([0, 1]), 256), "bool", [False, False])
    check(pn.isin(i8([0, 1]), 1), "bool", [False, True])
    check(pn.isin(-1, u8([255]), invert=True), "bool", True)
    check(pn.isin(u64([2**53, 2**53 + 1]), 2**53 + 1), "bool", [False, True])
    for value, place in [(256, 2), (-300, 0), (2**70, 2), (1, 1)]:
        check(pn.searchsorted(i8([0, 1]), value), "int64", place)
    check(pn.searchsorted(i64([2**63 - 1]), 2**63), "int64", 1)


def test_rounding_keeps_every_digit_of_an_int():
    for function in (pn.ceil, pn.floor, pn.trunc, pn.round):
        check(function(i64([2**62 + 1])), "int64", [2**62 + 1])


def test_a_fill_value_must_fit():
    for call in (lambda: pn.full_like(u8([1]), 256), lambda: pn.pad(u8([1]), (1, 0), value=-1)):
        with refused(OverflowError, "uint8"):
            call()


def test_linspace_takes_any_int_that_a_float_holds():
    check(pn.linspace(0, 2**70, 3), "float32", [0, 2.0**69, 2.0**70])
    with refused(OverflowError, "stop"):
        pn.linspace(0, 10**400, 3)


def test_linspace_at_the_limits_of_its_dtype():
    check(pn.linspace(-1.5e308, 1.5e308, 3, dtype=pn.float64), "float64", [-1.5e308, 0, 1.5e308])
    with refused(OverflowError, "stop", "uint8"):
        pn.linspace(0, 256, 2, dtype=pn.uint8)


def test_an_empty_spectrum_is_padded_with_zeros():
    empty = f32([[], []])
    for length in range(1, 9):
        for transform in (pn.fft.irfft, pn.fft.hfft):
            pn.fft.irfft(f32([[7] * 5] * 2), n=length)  # Leaves numbers in the freed memory.
            check(transform(empty, n=length), "float32", np.zeros((2, length)))
        check(pn.fft.irfftn(empty, s=(2, length)), "float32", np.zeros((2, length)))


def test_bad_counts_and_tolerances_are_named():
    with refused(ValueError, "repeats"):
        pn.repeat(f32([]), 2**70)
    with refused(TypeError, "rtol"):
        pn.linalg.pinv(f32([[1]]), rtol=1j)


def test_offsets_may_be_huge():
    x = f32([[1, 2], [3, 4]])
    for k in (2**70, -(2**70)):
        check(pn.eye(2, k=k), "float32", np.zeros((2, 2)))
        check(pn.tril(x, k=k) + pn.triu(x, k=k), "float32", x.numpy())
        check(pn.linalg.trace(x, offset=k), "float32", 0)
        check(pn.roll(x, k + 1, axis=0), "float32", [[3, 4], [1, 2]])


@pytest.mark.parametrize(("dtype", "size"), [("float32", 2.0**100), ("float64", 2.0**600)])
def test_a_norm_that_fits_does_not_overflow_on_the_way(dtype, size):
    x = tensor([[3 * size, 4 * size], [3 / size, 4 / size], [0, 0], [inf, 1], [nan, inf]], dtype)
    check(pn.linalg.vector_norm(x, axis=1), dtype, [5 * size, 5 / size, 0, inf, nan], rtol=1e-6)
    check(pn.linalg.vector_norm(x[0, 0], ord=3), dtype, 3 * size, rtol=1e-6)
    check(pn.linalg.matrix_norm(x[:3]), dtype, 5 * size, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pn.linalg.inv(f64([[1, 2], [2, 4]])), "singular"),
        (lambda: pn.linalg.solve(f64([[0]]), f64([1])), "singular"),
        (lambda: pn.linalg.cholesky(f64([[-1]])), "positive definite"),
        (lambda: pn.linalg.svd(f64([[inf, 1], [1, 1]])), "inf"),
        (lambda: pn.linalg.eigh(f64([[nan, 1], [1, 1]])), "NaN"),
        (lambda: pn.linalg.eigvalsh(f64([[nan, 1], [1, 1]])), "NaN"),
    ],
)
def test_a_matrix_that_does_not_allow_it_is_refused(call, words):
    with refused(np.linalg.LinAlgError, words):
        call()


def test_circular_padding_wraps_what_a_crop_leaves():
    assert pn.pad([[1.0, 2, 3]], (-1, 1), "circular").tolist() == [[2, 3, 2]]  # As PyTorch gives.
