"""Short ways to make tensors, compare them and read reference data."""

import inspect
import json
import sys
import tracemalloc
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import pynative as pn


def reference(name):
    return json.loads((Path(__file__).parents[1] / "data" / f"{name}.json").read_text())


ALL_DTYPES = reference("promotion")["dtypes"]
# The dtypes that can hold data here: bfloat16 needs an extra.
DTYPES = [name for name in ALL_DTYPES if name != "bfloat16" or find_spec("ml_dtypes")]
INTEGERS = [name for name in DTYPES if "int" in name]
HALVES = ["float16", "bfloat16"]


def numpy_dtype(name):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def tensor(values, dtype):
    """A tensor whose values NumPy has converted, so that they owe nothing to our casts."""
    return pn.Tensor(np.array(values, numpy_dtype(dtype)))


def ones(shape, dtype="float32"):
    return tensor(np.ones(shape), dtype)


boolean = partial(tensor, dtype="bool")
i8 = partial(tensor, dtype="int8")
i32 = partial(tensor, dtype="int32")
i64 = partial(tensor, dtype="int64")
u8 = partial(tensor, dtype="uint8")
u64 = partial(tensor, dtype="uint64")
f16 = partial(tensor, dtype="float16")
bf16 = partial(tensor, dtype="bfloat16")
f32 = partial(tensor, dtype="float32")
f64 = partial(tensor, dtype="float64")


def check(result, dtype, values, *, rtol=0.0, atol=0.0):
    """The result is a Tensor of this dtype, in spec and in data, with this shape and values."""
    assert isinstance(result, pn.Tensor)
    data = result.numpy()
    assert (result.dtype.name, data.dtype) == (dtype, numpy_dtype(dtype))
    assert result.shape == data.shape == np.shape(values)
    expected = np.asarray(values)
    if dtype in HALVES:
        data, expected = data.astype(np.float64), expected.astype(np.float64)
    if rtol or atol:
        np.testing.assert_allclose(data, expected, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(data, expected)


@contextmanager
def refused(kind, *words):
    """The block raises a DispatchError that is also `kind` and says each of the words."""
    with pytest.raises(pn.DispatchError) as caught:
        yield caught
    assert isinstance(caught.value, kind), repr(caught.value)
    assert [word for word in words if word not in str(caught.value)] == [], str(caught.value)


def dtype_or_none(function, *args):
    """The name of the dtype that a call gives, or None if it is refused for its types."""
    try:
        result = function(*args)
    except pn.DispatchError as error:
        if isinstance(error, TypeError):
            return None
        raise
    return (result.dtype if isinstance(result, pn.Tensor) else result).name


def full_pipeline():
    """A scope in which no plan is replayed."""
    return pn.observe(lambda info: None)


def functions_run(call):
    """The names of the Python functions that a call enters."""
    names = set()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, arg: names.add(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(previous)
    return names


def lines_run(call):
    """A measure of work that, unlike time, is the same on every run."""
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return count


def peak_of(call):
    """The most bytes that a call holds at once."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def this_line():
    return inspect.currentframe().f_back.f_lineno
