"""Running the samples of every op on a device."""

import numpy as np
from helpers import DTYPES
from samples import SAMPLES, split_sample
from users_ops import USERS_SAMPLES

import pynative as pn
from ops import get_op_def

ALL_SAMPLES = SAMPLES | USERS_SAMPLES
FLOATS = [name for name in ("float32", "float16", "bfloat16") if name in DTYPES]


class Sealed:
    """An array that NumPy cannot read."""

    def __init__(self, values):
        self.values = values

    def __array__(self, *args, **kwargs):
        raise AssertionError("the dispatcher went past the backend")


class SealedBackend:
    def describe(self, array):
        is_ours = isinstance(array, Sealed)
        return pn.TensorSpec(array.values.shape, array.values.dtype) if is_ours else None

    def from_numpy(self, array):
        return Sealed(array.copy())

    def to_numpy(self, array):
        return array.values


def in_uneven_chunks(array, first=1):
    """A Dask tensor whose axes are cut after `first` elements, and then after every two."""
    import dask.array as da

    cuts = [np.diff([0, *range(first, size, 2), size]).tolist() for size in array.shape]
    return pn.asarray(da.from_array(array, tuple(map(tuple, cuts)), name=False), device="dask")


def placed(value, device, dtype):
    """A sample with its arrays as tensors on a device, and its floats in a dtype."""
    if isinstance(value, np.ndarray):
        x = pn.Tensor(value, dtype if value.dtype == np.float32 else None)
        return (
            in_uneven_chunks(x.numpy(), 1 + x.size % 4 // 3)
            if device == "dask"
            else x.to_device(device)
        )
    if isinstance(value, list | tuple):
        return type(value)(placed(each, device, dtype) for each in value)
    if isinstance(value, dict):
        return {name: placed(each, device, dtype) for name, each in value.items()}
    return value


def tensors_in(value):
    if isinstance(value, pn.Tensor):
        return [value]
    is_several = isinstance(value, list | tuple)
    return [tensor for each in value for tensor in tensors_in(each)] if is_several else []


def run_sample(name, sample, device, dtype):
    """The result's type, whether it is the first argument, and the tensors in and out."""
    args, kwargs = split_sample(placed(sample, device, dtype))
    with pn.device(device):
        result = pn.run_op(name, *args, **kwargs)
    tensors = tensors_in([result, args])
    has_tensors = bool(tensors_in(args)) or get_op_def(name).takes_device
    assert {each.device for each in tensors} == {device if has_tensors else "cpu"}
    specs = [each.spec.with_device(pn.ones(1).device) for each in tensors]
    is_given_back = name != "real" and bool(args) and result is args[0]  # That is NumPy's whim.
    return (type(result), is_given_back, specs), tensors


def assert_is_as_on_cpu(name, device):
    """Each sample of an op gives the CPU's specs on a device, and its values within rounding."""
    for sample in ALL_SAMPLES[name]:
        for dtype in FLOATS:
            expected, on_cpu = run_sample(name, sample, "cpu", dtype)
            found, on_device = run_sample(name, sample, device, dtype)
            assert found == expected
            for ours, theirs in zip(on_cpu, on_device, strict=True):
                values = (each.numpy().astype(complex) for each in (theirs, ours))
                np.testing.assert_allclose(*values, rtol=4 * pn.finfo(dtype).eps)
