"""Faults that users of other array libraries have met, each on a first call and on a replay."""

import asyncio
import itertools

import numpy as np
import pytest
from helpers import bf16, boolean, check, f16, f32, f64, i8, i32, i64, ones, refused, u8, u64

import ops
import pynative as pn
from ops import Array, In

pytestmark = pytest.mark.usefixtures("twice")
SERIAL = itertools.count()


@pn.op(infer=ops.broadcast)
def add_three(a: In, b: In, c: In) -> Array:
    return a + b + c


@pn.op(infer=ops.broadcast)
def secretly_double(x: In) -> Array:
    return x.astype(np.float64)


@pn.op
def secretly_writes(x: In) -> Array:
    x += 1
    return x


def product_dtype():
    return (ones((1, 1)) @ ones((1, 1))).dtype


def test_equality_with_a_scalar_holds():
    check(f16([0.1]) == 0.1, "bool", [True])


def test_a_scalar_does_not_pass_through_float32():
    check(f64([0]) + 0.1, "float64", [0.1])


def test_a_scalar_does_not_widen_bfloat16():
    check(pn.where(boolean([True, False]), 0.5, bf16([1])), "bfloat16", [0.5, 1])


def test_a_numpy_scalar_does_not_upcast():
    check(f32([1]) * np.float64(2), "float32", [2])
    check(np.float64(2) * f32([1]), "float32", [2])


def test_order_does_not_change_a_groups_dtype():
    for operands in itertools.permutations([i8([1]), 1.0, f16([1])]):
        check(add_three(*operands), "float16", [3])


def test_equal_scalars_of_different_types_share_no_plan():
    check(boolean([True]) + True, "bool", [True])
    check(boolean([True]) + 1, "int64", [2])
    check(boolean([True]) + 1.0, "float32", [2])


def test_the_sign_of_zero_is_not_cached():
    check(1 / (f32([1]) * 0.0), "float32", [np.inf])
    check(1 / (f32([1]) * -0.0), "float32", [-np.inf])


def test_a_0d_tensor_counts_in_promotion():
    check(i8([1]) + i32(1000), "int32", [1001])


def test_digits_are_not_lost_in_float64():
    with refused(TypeError, "add", "uint64", "int64"):
        u64([2**53 + 1]) + i64([0])


def test_small_ints_do_not_run_in_float16():
    check(pn.exp(u8([12])), "float32", [162754.8], rtol=1e-6)


def test_in_place_does_not_change_kind():
    x = i32([2])
    with refused(TypeError, "int32"):
        x += 2.5
    check(x, "int32", [2])


def test_a_write_does_not_land_in_a_cast_copy():
    p = same = pn.Parameter([1.0])
    with pn.autocast(pn.float16, level="all"):
        p += 0.1
    assert p is same
    check(p, "float32", [np.float32(1.1)])


def test_a_weights_cast_is_never_stale():
    x, w = f32([[1]]), pn.Parameter([[1.0]])
    with pn.autocast(pn.float16):
        check(x @ w, "float16", [[1]])
        w += 1
        check(x @ w, "float16", [[2]])


def test_a_scope_can_be_entered_twice():
    half = pn.autocast(pn.float16)
    with half:
        with half:
            assert product_dtype() == pn.float16
        assert product_dtype() == pn.float16
    assert product_dtype() == pn.float32


def test_a_scope_does_not_leak_through_an_exception():
    with pytest.raises(KeyError), pn.autocast(pn.float16):
        raise KeyError
    assert product_dtype() == pn.float32


def test_a_scope_does_not_leak_into_a_running_task():
    async def bystander(go):
        await go.wait()
        return product_dtype()

    async def main():
        go = asyncio.Event()
        task = asyncio.create_task(bystander(go))
        await asyncio.sleep(0)
        with pn.autocast(pn.float16):
            go.set()
            return await task

    assert asyncio.run(main()) == pn.float32


def test_a_list_under_autocast_keeps_its_dtype():
    with pn.autocast(pn.bfloat16):
        check(pn.concat([f16([1]), f16([2])]), "float16", [1, 2])


def test_a_wrong_infer_is_caught():
    with refused(Exception, "secretly_double", "float32", "float64"):
        secretly_double(f32([1]))


def test_prediction_and_execution_refuse_alike():
    for args in [(ones(2), ones(3)), (u64([1]), i8([1])), (u8([1]), 256)]:
        with pytest.raises(pn.DispatchError) as predicted:
            pn.explain(pn.add, *args)
        with pytest.raises(type(predicted.value)) as executed:
            pn.add(*args)
        assert str(predicted.value) == str(executed.value)


def fresh_kernel():
    def kernel(x):
        return x + 1

    kernel.__name__ = f"fresh_{next(SERIAL)}"
    return kernel


def test_a_late_registration_is_seen():
    kernel = fresh_kernel()
    assert pn.predict_out_type(kernel.__name__) is None
    pn.op(kernel)
    assert str(pn.predict_out_type(kernel.__name__)) == "Tensor"


def test_a_factorys_ops_do_not_replace_each_other():
    first, second = fresh_kernel(), fresh_kernel()
    second.__name__ = first.__name__
    pn.op(first)
    with refused(ValueError, first.__name__, "test_known_pitfalls.py"):
        pn.op(second)


def test_an_undeclared_write_is_an_error():
    x = f32([1])
    with pytest.raises(ValueError, match="read-only"):
        secretly_writes(x)
    check(x, "float32", [1])
    x += 1
    check(x, "float32", [2])


def test_byte_order_and_strides():
    for data in [np.array([1, 2, 3], ">f4"), np.array([3, 2, 1], "f4")[::-1]]:
        check(pn.asarray(data), "float32", [1, 2, 3])
        check(pn.Tensor(data), "float32", [1, 2, 3])
        check(pn.add(data, 1), "float32", [2, 3, 4])


def test_a_read_only_array_is_not_written():
    data = np.ones(2, np.float32)
    x = pn.asarray(np.ones(2, np.float32))
    x += 1  # The plan that the next write finds.
    data.flags.writeable = False
    x = pn.asarray(data)
    with refused(Exception, "read-only"):
        x += 1
    assert data.tolist() == [1, 1]


@pytest.mark.parametrize("take_in", [pn.asarray, pn.Tensor, pn.exp, lambda x: f32([1]) + x])
def test_a_mask_is_not_dropped(take_in):
    take_in(np.array([1.0, 2.0]))
    with pytest.raises(TypeError, match="mask"):
        take_in(np.ma.array([1.0, 2.0], mask=[False, True]))


def test_numpy_does_not_take_the_op():
    check(np.array([1], np.int32) + f16([1]), "float16", [2])


def self_containing():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("take_in", [pn.asarray, pn.Tensor, pn.exp])
@pytest.mark.parametrize(
    "value", ["1", ["a"], None, [1, None], [[1], [1, 2]], self_containing(), [2**64], [2**63, -1]]
)
def test_what_is_not_numbers_is_refused(take_in, value):
    with refused((TypeError, ValueError, OverflowError)):
        take_in(value)
