"""check_op reports each kind of wrong kernel or false declaration, and passes right ones."""

import itertools
import os
from typing import Annotated, Any

import numpy as np
import pytest
from checked_ops import assert_fails, define, normal, problems
from helpers import refused
from numpy.lib.stride_tricks import as_strided

import ops
import pynative as pn
from ops import Array, In, Input

Written = Annotated[Any, Input(write=True)]
VECTOR, MATRIX, CUBE = normal(6), normal(3, 4), normal(2, 3, 4)


def from_pointer(x):
    """What a C loop reads if it ignores the strides."""
    return as_strided(x, strides=np.empty(x.shape, x.dtype).strides).copy()


def misreading(is_misread):
    """A kernel that ignores the strides of its second input if `is_misread` says so."""
    return lambda x, y: x + (from_pointer(y) if y.size and is_misread(x, y) else y)


MISREAD = {
    "y in Fortran order": lambda x, y: y.flags.f_contiguous and x.flags.c_contiguous,
    "all inputs in Fortran order": lambda x, y: y.flags.f_contiguous and x.flags.f_contiguous,
    "y transposed": lambda x, y: y.ndim == 3 and y.strides[1] == y.itemsize,
    "y permuted": lambda x, y: y.ndim == 3 and y.strides[1] > y.strides[0] > y.strides[2] > 0,
    "y reversed": lambda x, y: min(y.strides, default=0) < 0,
    "y with gaps": lambda x, y: min(y.strides, default=0) > y.itemsize,
    "y cut from a larger array": lambda x, y: y.strides[-2:] == (5 * y.itemsize, y.itemsize),
    "y broadcast along the first axis": lambda x, y: y.strides[:1] == (0,),
    "y broadcast along the last axis": lambda x, y: y.strides[-1:] == (0,),
}


@pytest.mark.parametrize("layout", MISREAD)
def test_a_kernel_that_ignores_strides(layout):
    ones = np.ones((2, 3, 4), np.float32)  # Equal elements must not hide the fault.
    op = define(misreading(MISREAD[layout]), dtypes=pn.float32)
    assert_fails("layouts", f"with {layout}, the result is", op, (ones, ones))


def test_a_kernel_that_ignores_the_offset():
    def kernel(x):
        is_dense = x.flags.c_contiguous and x.size > 1
        return -x.base.ravel()[: x.size].reshape(x.shape) if is_dense else -x

    assert_fails("layouts", "at an offset", define(kernel, dtypes=pn.float32), (MATRIX,))


def test_a_sample_of_vectors_is_transposed_too():
    op = define(misreading(MISREAD["y in Fortran order"]), dtypes=pn.float32)
    assert_fails("layouts", "in Fortran order", op, (VECTOR, VECTOR))


def test_a_write_that_is_lost_in_a_copy_of_a_strided_input():
    def double(x: Written) -> None:
        x.reshape(-1)[:] *= 2

    assert_fails("layouts", "the written x is", define(double, infer=None), (MATRIX,))


def test_a_kernel_that_writes_an_input_before_it_reads_the_same_tensor():
    def axpby(y: Written, x: In) -> None:
        y *= 0.5
        y += x

    op = define(axpby, infer=None)
    assert_fails("aliasing", "one tensor for y and x", op, (VECTOR, VECTOR + 1))


def test_a_kernel_with_a_wrong_shortcut_for_the_same_tensor():
    op = define(lambda x, y: x + x if np.shares_memory(x, y) else x * y)
    assert_fails("aliasing", "where a copy gives", op, (VECTOR, VECTOR + 1))


@pytest.mark.parametrize("count", [1, 50])
def test_a_result_in_a_workspace(count):
    workspaces, turns = {}, itertools.cycle(range(count))

    def kernel(x):
        return np.multiply(
            x, 2, out=workspaces.setdefault((next(turns), x.shape), np.empty_like(x))
        )

    words = "two calls return the same memory" if count == 1 else "keeps the memory of its result"
    assert_fails("memory", words, define(kernel, dtypes=pn.float32), (VECTOR,))


def test_a_result_in_memory_that_numpy_does_not_own():
    arena = bytearray(1024)

    def kernel(x):
        return np.multiply(x, 2, out=np.frombuffer(arena, x.dtype, x.size).reshape(x.shape))

    assert_fails("memory", "the same memory", define(kernel, dtypes=pn.float32), (VECTOR,))


def test_a_second_result_that_is_a_cached_constant():
    constants = {}

    def kernel(x) -> tuple[Array, Array]:
        return -x, constants.setdefault((x.shape, x.dtype), np.ones_like(x))

    assert_fails("memory", "the same memory", define(kernel, infer=lambda x: (x, x)), (VECTOR,))


def test_a_kernel_that_keeps_its_input():
    last = {}
    op = define(lambda x: last.update(x=x) or -x, widen=True)
    assert_fails("memory", "keeps a reference to x", op, (VECTOR,))


def test_a_cycle_of_garbage_or_a_recording_is_not_a_kept_input():
    def kernel(x):
        cycle = [x]
        cycle.append(cycle)
        return -x

    pn.check_op(define(kernel, dtypes=pn.float32), (VECTOR,), skip="shapes")
    kept = []
    with pn.observe(kept.append):
        pn.check_op(define(lambda x: -x, dtypes=pn.float32), (VECTOR,))


def test_a_kernel_that_changes_after_some_calls():
    calls = itertools.count()
    op = define(lambda x: x * (1 + (next(calls) % 40 == 39)), dtypes=pn.float32)
    assert_fails("repeatable", "a later call", op, (VECTOR,), skip=["dtypes", "shapes"])


def test_a_kernel_that_remembers_the_largest_value():
    largest = [1.0]

    def kernel(x):
        largest[0] = max(largest[0], float(np.abs(x).max(initial=0)))
        return x / largest[0]

    op = define(kernel, dtypes=pn.float32)
    assert_fails("repeatable", "the values in an earlier call", op, (4 * VECTOR,))


def test_a_cache_by_address():
    cache = {}

    def kernel(x):
        key = x.ctypes.data, x.shape
        if cache.get("key") != key:
            cache.update(key=key, value=2 * x)
        return np.array(cache["value"])

    found = problems(define(kernel, dtypes=pn.float32), (VECTOR,))
    assert found[-1].startswith("[repeatable]")


def test_a_cache_by_shape_is_found_with_a_reference():
    cache = {}
    op = define(lambda x: np.array(cache.setdefault(x.shape, 2 * x)), dtypes=pn.float32)
    assert_fails("reference", "halved values", op, (VECTOR,), reference=lambda x: 2 * x)


@pytest.mark.parametrize("size", [6, 5000])
def test_uninitialised_memory(size):
    if size > 256 and "ASAN_OPTIONS" in os.environ:
        pytest.skip("AddressSanitizer does not hand freed memory out again")

    def kernel(x):
        out = np.empty_like(x)
        np.copyto(out, x, where=x > 0)
        return out

    found = problems(define(kernel, dtypes=pn.float32), (normal(size),))
    assert any(line.startswith("[repeatable]") for line in found)


def test_rare_randomness_must_be_declared():
    rng = np.random.default_rng(0)

    def dropout(x):
        return x * (rng.random(x.shape) > 0.02)

    assert "[repeatable]" in problems(define(dropout, dtypes=pn.float32), (VECTOR,))[0]
    pn.check_op(define(dropout, random=True), (VECTOR,))


def centered(x, *, axis: int = -1):
    return x - x.mean(axis, keepdims=True) if x.size and x.ndim else x - x


@pytest.mark.parametrize("sample", [VECTOR, np.ones(6, np.float32), VECTOR[:1]])
def test_a_false_elementwise(sample):
    op = define(centered, elementwise=True, widen=True)
    assert_fails("blocks", "elementwise=True lets axis 0 of x be cut", op, (sample,))


def test_an_elementwise_kernel_that_uses_positions():
    op = define(lambda x: x + np.arange(x.size, dtype=x.dtype).reshape(x.shape), elementwise=True)
    assert_fails("blocks", "where one call gives", op, (MATRIX,))


def test_whole_axes_that_ignore_an_attribute():
    op = define(centered, whole_axes=lambda: -1, widen=True)
    pn.check_op(op, (MATRIX,))
    assert_fails("blocks", "sample 2", op, (MATRIX,), (MATRIX, {"axis": 0}))
    pn.check_op(define(centered, whole_axes=lambda axis: axis, widen=True), (MATRIX, {"axis": 0}))


def test_a_free_axis_that_the_result_does_not_have():
    op = define(lambda x: x.sum(), infer=lambda x: x.with_shape(()), whole_axes=lambda: ())
    assert_fails("blocks", "is not one axis of the result", op, (VECTOR,))


def test_a_view_that_is_a_copy():
    assert_fails("view", "no result shares memory", define(lambda x: x + 0, view=True), (VECTOR,))

    def copy_if(x, *, copy: bool = False):
        return x.copy() if copy else x

    pn.check_op(define(copy_if, view=True), (VECTOR, {"copy": True}), (VECTOR,))


def halved_columns(x):
    rows, columns = ops.shape_of_rank("x", x, 2)
    return x.with_shape([rows, columns // 2])


def guessed_columns(x):
    rows, columns = ops.shape_of_rank("x", x, 2)
    return x.with_shape([rows, (columns or 2) // 2])


def columns_of_known_rank(x):
    rows, columns = x.shape
    return x.with_shape([rows, columns and columns // 2])


def columns_if_rows_are_known(x):
    rows, columns = ops.shape_of_rank("x", x, 2)
    return x.with_shape([rows, None if rows is None else columns // 2])


@pytest.mark.parametrize(
    ("infer", "words"),
    [
        (halved_columns, "with all sizes unknown, infer raised TypeError"),
        (guessed_columns, "infer gives (float32[?, 1],), and not (float32[3, 2],)"),
        (columns_of_known_rank, "with all ranks unknown"),
        (columns_if_rows_are_known, "with axis 1 of x unknown"),
    ],
)
def test_infer_on_unknown_shapes(infer, words):
    op = define(lambda x: x[:, : x.shape[1] // 2], infer=infer)
    assert_fails("infer", words, op, (MATRIX,))


def test_a_kernel_that_does_not_broadcast_as_infer_says():
    op = define(lambda x, y: (x.ravel() + y.ravel()).reshape(x.shape))
    assert_fails("shapes", "with x broadcast", op, (MATRIX, MATRIX))


def test_a_kernel_that_is_wrong_in_one_wide_dtype():
    op = define(lambda x: x * (3 if x.dtype == np.float64 else 2))
    assert_fails("low_precision", "where float64 gives", op, (VECTOR,))


def test_an_op_that_takes_both_16_bit_dtypes_and_nothing_wider():
    pytest.importorskip("ml_dtypes")
    halves, sample = (pn.float16, pn.bfloat16), (pn.asarray([1e-4, 3.0, 300.0], dtype=pn.bfloat16),)
    pn.check_op(define(lambda x: x * x, dtypes=halves), sample)
    op = define(lambda x: x if x.dtype == np.float16 else -x, dtypes=halves)
    assert_fails("low_precision", "where float16 gives", op, sample)
    assert_fails("low_precision", "in float16", define(lambda x: x * x / x, dtypes=halves), sample)


def test_a_kernel_that_gives_the_wrong_dtype():
    assert_fails("dtypes", "in float16", define(lambda x: x.astype(np.float32)), (VECTOR,))


def test_an_overflow_in_an_op_that_takes_only_float16():
    op, sample = define(lambda x: x * x / x, dtypes=pn.float16), (np.float16([300]),)
    assert_fails("low_precision", "takes no wider dtype", op, sample)
    square = define(lambda x: x * x, dtypes=pn.float16)
    pn.check_op(square, sample, reference=np.square)
    pn.check_op(
        define(lambda x: np.where(x > 0, x.dtype.type(-np.inf), x), dtypes=pn.float16), sample
    )


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (([1j],), "it is rejected"),
        ((pn.TensorSpec((2,), pn.float32),), "the call raised"),
        (([-1.0],), "every result is empty or NaN"),
        ((VECTOR[:0],), "every result is empty or NaN"),
    ],
)
def test_a_sample_that_shows_nothing(sample, words):
    assert_fails("sample", words, define(lambda x: np.sqrt(x)), sample)


def test_an_empty_sample_may_accompany_another():
    pn.check_op(define(lambda x: np.sqrt(x)), (VECTOR[:0],), ([4.0],))


def momentum(w: Written, velocity: Written, g: In) -> None:
    velocity *= 0.5
    velocity += g
    w -= velocity


def refuses_overlap(y: Written, x: In) -> None:
    if np.shares_memory(x, y):
        raise ValueError("x and y overlap")
    y *= 0.5
    y += x


def dense_only(x: Annotated[Any, Input(contiguous=True)]) -> Array:
    return from_pointer(x)


def twice(x) -> tuple[Array, Array]:
    return (-x,) * 2  # The dispatcher copies outputs that overlap.


RIGHT = {
    "sum": (
        lambda x: x.sum(),
        {"infer": None, "dtypes": pn.float32},
        (normal(50, 60) - normal(50, 60).mean(),),
    ),
    "threshold": (lambda x, y: np.floor(x * y * 4), {"elementwise": True}, (normal(3000),) * 2),
    "in place": (momentum, {"infer": None, "elementwise": True}, (VECTOR, VECTOR, VECTOR)),
    "refuses overlap": (refuses_overlap, {"infer": None}, (VECTOR, VECTOR)),
    "contiguous": (dense_only, {}, (CUBE,)),
    "overlapping outputs": (twice, {"infer": lambda x: (x, x)}, (VECTOR,)),
    "16 bits only": (lambda x: x * x, {"dtypes": pn.float16}, (np.float16([1, 2]),)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name):
    kernel, options, sample = RIGHT[name]
    pn.check_op(define(kernel, **options), sample)


def test_a_skipped_check_is_left_out_and_the_others_run():
    last = {}
    op = define(lambda x: last.update(x=x) or centered(x), elementwise=True, widen=True)
    assert_fails("blocks", "", op, (VECTOR,), skip="memory")
    pn.check_op(op, (VECTOR,), skip={"memory", "blocks"})


def test_bad_names_and_tolerances_are_refused():
    op = define(lambda x: -x)
    with refused(ValueError, "check_op", "'gradients'", "Did you mean 'gradient'"):
        pn.check_op(op, (VECTOR,), skip=["gradients"])
    with refused(ValueError, "'sample'", "can be skipped"):
        pn.check_op(op, (VECTOR,), skip="sample")
    with refused(TypeError, "skip"):
        pn.check_op(op, (VECTOR,), skip=True)
    for bad in (-1, np.nan, np.inf):
        with refused(ValueError, "rtol"):
            pn.check_op(op, (VECTOR,), rtol=bad)
    with refused(TypeError, "atol"):
        pn.check_op(op, (VECTOR,), atol="1e-3")
