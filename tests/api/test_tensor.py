"""Making tensors, reading them and their operators."""

import copy
import operator
import pickle

import numpy as np
import pytest
from helpers import check, f16, f32, i32, ones, refused

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
BITWISE = ["and", "or", "xor", "lshift", "rshift"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def operands(name):
    dtype = "int32" if name in BITWISE else "float64"
    return np.array([[7, 2], [3, 4]], dtype), np.array([[2, 2], [5, 1]], dtype)


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE + COMPARISONS)
def test_binary_operators(name):
    apply, (a, b) = getattr(operator, f"__{name}__"), operands(name)
    x, y, expected = pn.Tensor(a), pn.Tensor(b), apply(a, b)
    for left, right in [(x, y), (x, b), (a, y)]:
        check(apply(left, right), expected.dtype.name, expected)
    if name != "matmul":
        check(apply(x, 3), expected.dtype.name, apply(a, 3))
        check(apply(3, x), expected.dtype.name, apply(3, a))


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE)
def test_in_place_operators_write(name):
    apply, (a, b) = getattr(operator, f"__i{name}__"), operands(name)
    expected = apply(a.copy(), b)
    x = pn.asarray(a)
    assert apply(x, pn.Tensor(b)) is x
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize("apply", [operator.neg, operator.pos, operator.invert, abs])
def test_unary_operators(apply):
    check(apply(i32([-1, 2])), "int32", apply(np.array([-1, 2])))


def test_an_in_place_operand_may_overlap_its_target():
    x = f16([1, 2, 4])
    x += x[::-1]
    check(x, "float16", [5, 4, 5])
    x[1:] = x[:-1]
    check(x, "float16", [5, 5, 4])


def test_every_operator_is_an_op():
    x = ones((2, 2))
    with pn.record() as calls:
        x[0] = -(x @ x)[1]
        x += 1
    names = [call.op_name for call in calls]
    assert names == ["matmul", "getitem", "negative", "setitem", "assign_add"]


def test_asarray_shares_and_the_constructors_copy():
    data = np.zeros(2, np.float32)
    shared, copied, converted = pn.asarray(data), pn.Tensor(data), pn.asarray(data, dtype="int8")
    data[0] = 1
    check(shared, "float32", [1, 0])
    check(copied, "float32", [0, 0])
    check(converted, "int8", [0, 0])
    with refused(ValueError, "asarray", "copy"):
        pn.asarray(data, dtype="int8", copy=False)


def test_reshaping_an_array_in_place_does_not_reach_its_tensor():
    data = np.zeros(4, np.float32)
    x = pn.asarray(data)
    data.resize((2, 2), refcheck=False)
    x.numpy().resize((4, 1), refcheck=False)
    check(x + 1, "float32", [1, 1, 1, 1])


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (True, "bool"),
        ([[1, True]], "int64"),
        ((1, 2.5), "float32"),
        ([1j], "complex64"),
        ([], "float32"),
        (np.float64(1), "float64"),
        (np.ones(2, np.uint16), "uint16"),
    ],
)
def test_the_dtype_of_data(data, dtype):
    check(pn.asarray(data), dtype, data)
    check(pn.Tensor(data), dtype, data)


def test_a_list_goes_straight_to_the_dtype_asked_for():
    check(pn.asarray([0.1], dtype=pn.float64), "float64", [0.1])
    assert pn.Tensor([2**64 - 1, 1], dtype=pn.uint64).tolist() == [2**64 - 1, 1]
    with refused(OverflowError, "256", "uint8"):
        pn.asarray([256], dtype=pn.uint8)


def test_reading_a_tensor():
    x = f16([[1.5, 2]])
    assert (x.shape, x.ndim, x.size, len(x)) == ((1, 2), 2, 2, 1)
    assert x.spec == pn.TensorSpec((1, 2), pn.float16, x.format)
    assert str(x.device).lower() == "cpu"
    assert x.tolist() == np.asarray(x).tolist() == [[1.5, 2.0]]
    assert [item.item() for item in x[0]] == [1.5, 2.0]
    for text in [repr(x), str(x)]:
        assert "1.5" in text
        assert "float16" in text


def test_python_conversions():
    assert (float(f32(1.5)), int(f32(1.5)), complex(f32(1)), bool(f32(0))) == (1.5, 1, 1, False)
    assert "abc"[i32(1)] == "b"
    for convert in [bool, float, pn.Tensor.item]:
        with pytest.raises((TypeError, ValueError)):
            convert(f32([1, 2]))
    for convert in [len, list, operator.index]:
        with pytest.raises(TypeError):
            convert(f32(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_clone_has_its_own_data(clone):
    x = f16([1])
    y = clone(x)
    y += 1
    check(x + y, "float16", [3])


@pytest.mark.parametrize("size", [3, 700])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_a_copy_is_in_c_order(size, dtype, twice):
    values = (np.arange(size * (size + 1)) % 100).astype(dtype).reshape(size, size + 1)
    copy = pn.asarray(values).T.copy().numpy()
    assert copy.flags.c_contiguous
    assert np.array_equal(copy, values.T)
