"""Nothing is lost or shared by accident: lists keep their digits, and results own their memory."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pytest
from helpers import check, f16, f32, f64, i8, i32, refused

import ops
import pynative as pn
from ops import Array, In, Input, broadcast


def test_a_list_beside_float64_keeps_its_digits(twice):
    check(f64([0]) + [0.1], "float64", [0.1])  # noqa: RUF005
    check(f64([0.1]) == [0.1], "bool", [True])
    check(pn.concat([f64([0]), [1e300]]), "float64", [0, 1e300])
    check(f16([1]) + [0.5], "float32", [1.5])  # noqa: RUF005


def test_a_list_is_read_as_the_ints_that_it_is_written_to(twice):
    x = i32([0, 0])
    x[:] = [3, 4]
    x += [1, 1]
    with refused(OverflowError, "value", "int32"):
        x[:] = [1, 2**40]
    check(x, "int32", [4, 5])


def test_an_empty_list_serves_as_indices(twice):
    check(pn.take(f32([1]), []), "float32", np.zeros(0))


@pn.op
def twins(x: In) -> tuple[Array, Array]:
    y = x + 1
    return y, y[:]


def test_two_outputs_never_share_memory(twice):
    a, b = twins(f32([1]))
    a += 1
    check(b, "float32", [2])


@pn.op
def count_calls(x: In, *, seen: list[int] = [1]) -> Array:  # noqa: B006
    seen.append(1)
    return x * len(seen)


def test_a_kernel_cannot_change_a_default():
    assert [count_calls(f32([1])).item() for _ in range(4)] == [2, 2, 2, 2]


@pn.op(view=True)
def as_row(x: In) -> Array:
    return x[None]


def test_a_view_with_a_new_axis_can_be_written(twice):
    x = f32([1, 2])
    row = as_row(x)
    row += 1
    check(x, "float32", [2, 3])


@pn.op(promote="compare")
def below(x: In, y: In) -> Array:
    return x.astype("f8") < y.astype("f8")


def test_a_comparing_kernel_gets_arrays_for_ints_out_of_range(twice):
    check(below(i8([1]), 300), "bool", [True])


@pn.op(infer=lambda x, key: x)
def whole(x: In, key: Annotated[Any, Input(group=None, reads="index")]) -> Array:
    return x[key]


def test_an_op_with_an_index_is_held_to_infer_on_every_call(twice):
    check(whole(f32([1, 2, 3]), slice(0, 3)), "float32", [1, 2, 3])
    with pytest.raises(ops.DefinitionError, match="whole"):
        whole(f32([1, 2, 3]), slice(0, 2))


@pn.op(infer=broadcast)
def add_all(xs: Sequence[In]) -> Array:
    return sum(xs)


def test_broadcasting_nothing_is_refused(twice):
    with refused(ValueError, "add_all", "at least one tensor"):
        add_all([])


@pytest.mark.parametrize("rules", ["default", "torch"])
def test_a_new_shape_gets_the_result_of_a_first_call(rules):
    """Later shapes reuse the first one's casts. Torch's rules tell 0-d from the others."""
    with pn.promotion(rules):
        for shape in [(2,), (3, 2), (), (1, 2)]:
            dtype = "int8" if rules == "torch" and shape == () else "int32"
            y = i32(np.ones(shape))
            check(i8([1, 2]) + y, dtype, np.array([1, 2]) + np.ones(shape))
        with refused(ValueError, "add", "x2 is int32[3]"):
            i8([1, 2]) + i32([1, 2, 3])
