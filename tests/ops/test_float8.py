"""float8 is for storage: it is cast, moved, printed and stored, and never computed on."""

import math
import pickle

import numpy as np
import pytest
from helpers import check, f32, refused

import ops
import pynative as pn
from ops import In
from ops.dtype import FLOATS
from pynative.cli import main

ml_dtypes = pytest.importorskip("ml_dtypes")
E4M3, E5M2 = pn.float8_e4m3fn, pn.float8_e5m2


@pytest.fixture(params=[E4M3, E5M2], ids=str)
def dtype(request):
    return request.param


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.dtype).reshape(16, 16)


def same_bits(tensor, array):
    return tensor.numpy().dtype == array.dtype and tensor.numpy().tobytes() == array.tobytes()


def test_names_and_numbers():
    # MindSpore 2.10's TypeIds and spellings, and GE's numbers.
    assert [(x.type_id.value, x.label, x.dump_text) for x in (E4M3, E5M2)] == [
        (46, "Float8E4M3FN", "F8E4M3FN"),
        (47, "Float8E5M2", "F8E5M2"),
    ]
    assert [ops.ge.data_type(x) for x in (E4M3, E5M2)] == [36, 35]
    assert E4M3 in pn.Float() and pn.isdtype(E5M2, "real floating")
    with refused(ValueError, "Float takes"):
        pn.Float(8)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_limits_follow_from_each_floats_facts(dtype):
    ours, theirs = pn.finfo(dtype), ml_dtypes.finfo(dtype.dtype)
    for name in ("bits", "eps", "max", "min", "smallest_normal"):
        assert getattr(ours, name) == float(getattr(theirs, name))
    if dtype.nbits < 32:
        edge = np.float32(FLOATS[dtype].overflows)
        with np.errstate(all="ignore"):
            rounded = np.array([np.nextafter(edge, 0), edge]).astype(dtype.dtype)
        assert np.isfinite(rounded).tolist() == [True, False]


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32", "float64"])
def test_casts_are_ml_dtypes(source, dtype, twice):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        x = halves.astype(source)
        expected = x.astype(dtype.dtype)
    assert same_bits(pn.astype(x, dtype), expected)
    back = pn.astype(every_value(dtype), source).numpy()
    np.testing.assert_array_equal(back.astype("f4"), every_value(dtype).astype("f4"))


def test_a_cast_rounds_once_and_overflows_as_ml_dtypes_does(twice):
    assert pn.asarray([1.0625 + 2**-40, 464.0], dtype=E4M3).tolist() == [1.125, 448]
    assert math.isnan(f32(465).astype(E4M3).item()) and f32(1e5).astype(E5M2).item() == math.inf
    check(pn.asarray([-2.5, 448], dtype=E4M3).astype(pn.int8), "int8", [-2, 127])
    assert pn.asarray([1.125], dtype=E4M3).astype(E5M2).tolist() == [1]


def test_it_is_moved_bit_for_bit(dtype, twice):
    data = every_value(dtype)
    x = pn.Tensor(data)
    assert same_bits(x.T[1:, [3, 0]], data.T[1:, [3, 0]])
    assert same_bits(pn.concat([x, x.reshape(16, 16)]), np.concatenate([data, data]))
    assert same_bits(pn.embedding([2], x), data[[2]])
    assert same_bits(pn.to_format(x, "FRACTAL_NZ"), data)
    assert same_bits(pn.pad(x, (1, 0), value=1.5)[:, 1:], data)
    x[0], x[1, 0] = x[2], 1.5
    assert same_bits(x[0], data[2]) and x[1, 0].item() == 1.5
    for each in (x, pn.to_format(x, "FRACTAL_NZ"), pn.Parameter(x)):
        loaded = pickle.loads(pickle.dumps(each))
        assert loaded.spec == each.spec and same_bits(loaded, each.numpy())
    assert pickle.loads(pickle.dumps(dtype)) is dtype
    assert repr(pn.ones(2, dtype=dtype)) == f"Tensor([1., 1.], dtype={dtype})"


REFUSED = {
    "add": lambda x: x + x,
    "scalar": lambda x: x * 2,
    "in place": lambda x: x.__iadd__(1),
    "compare": lambda x: x == x,
    "sum": pn.sum,
    "sum to float32": lambda x: pn.sum(x, dtype=pn.float32),
    "sum to float8": lambda x: pn.sum(pn.ones(256), dtype=x.dtype),
    "matmul": lambda x: x @ pn.ones((2, 2)),
    "join": lambda x: pn.concat([x, pn.ones(2)]),
    "join of both": lambda x: pn.stack([x.astype(E4M3), x.astype(E5M2)]),
    "write": lambda x: x.__setitem__(0, pn.ones(())),
    "write into float32": lambda x: pn.ones(2).__setitem__(..., x),
    "result_type": lambda x: pn.result_type(x, pn.bool),
    "gradient": pn.grad(lambda x: x.astype(pn.float32).sum()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_arithmetic_and_promotion_are_refused(name, dtype, twice):
    x = pn.ones(2, dtype=dtype)
    scopes = [
        pn.autocast(pn.float16, level="all"),
        *map(pn.promotion, ["default", "torch", "numpy"]),
    ]
    for scope in scopes:
        with scope, refused(TypeError, "float8", "astype"):
            REFUSED[name](x)


def test_a_users_op_takes_it_only_by_name(twice):
    @pn.op(dtypes=E4M3, replace=True)
    def dequantize(x: In):
        return x.astype(np.float32) * 2

    @pn.op(dtypes=pn.Float(), replace=True)
    def any_float(x: In):
        return x.copy()

    check(dequantize(pn.ones(1, dtype=E4M3)), "float32", [2])
    for op in (dequantize, any_float):
        with refused(TypeError, "astype", "dtypes"):
            op(pn.ones(1, dtype=E5M2))


def test_a_gradient_passes_through_in_float32(dtype, twice):
    def loss(x):
        stored = x.astype(dtype)
        stored[0] = stored[1]
        return pn.sum(pn.concat([stored[[0, 1]], stored[2:]]).astype(pn.float32) * 1001)

    check(pn.grad(loss)(f32([1, 2, 3])), "float32", [0, 2002, 1001])


@pytest.mark.parametrize("suffix", [".npy", ".bin"])
def test_convert(dtype, suffix, tmp_path):
    data, (source, tiled, back) = (
        every_value(dtype),
        (str(tmp_path / f"{x}{suffix}") for x in "abc"),
    )
    np.save(source, data) if suffix == ".npy" else data.tofile(source)
    options = ["--dtype", dtype.name, "--shape", "16,16"]
    assert main(["convert", source, tiled, "--to", "FRACTAL_NZ", *options]) == 0
    assert main(["convert", tiled, back, "--from", "FRACTAL_NZ", *options]) == 0
    read = np.load(back) if suffix == ".npy" else np.fromfile(back, np.uint8)
    assert read.tobytes() == data.tobytes()


def test_a_recording(dtype, tmp_path):
    with pn.record() as recording:
        y = pn.ones(2).astype(dtype)[:1]
    assert "astype" in str(recording.why(y))
    for name in ("page.html", "trace.json"):
        recording.save(tmp_path / name)
        assert dtype.name in (tmp_path / name).read_text(encoding="utf-8")


def test_the_audit_sees_an_overflow_in_a_cast(dtype, tmp_path):
    def quantized(x):
        return x.astype(dtype)[::-1].astype(pn.float32) * 2

    x = pn.linspace(0.1, 3, 50)
    assert pn.audit(quantized, x).ok
    report = pn.audit(quantized, x * 30_000)
    culprit = report.culprit
    assert (culprit.kind, culprit.op_name, culprit.dtype) == ("overflow", "astype", dtype)
    assert culprit.true_value == 90_000 and "scale these values" in str(report)
    report.save(tmp_path / "audit.html")
    assert pn.audit(quantized, x * 1e-9).culprit.kind == "underflow to zero"
    with pn.autocast(pn.float16):
        from_half = pn.audit(lambda: quantized(pn.full((1, 4), 124.8) @ pn.full((4, 1), 124.8)))
    assert (from_half.culprit.kind, from_half.culprit.dtype) == ("overflow", dtype)
