"""The meta device, and the seam that lets any backend run every op."""

import copy
import pickle

import numpy as np
import pytest
from helpers import check, f32, ones, refused
from on_devices import ALL_SAMPLES, FLOATS, Sealed, SealedBackend, run_sample
from users_ops import lerp, unpredicted

import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")

# Each has a sample whose result has a size that only values can tell.
SIZED_BY_VALUES = {"getitem", "nonzero", "one_hot", "users_ops.unpredicted"}
SIZED_BY_VALUES |= {f"unique_{name}" for name in ("all", "counts", "inverse", "values")}


pn.register_backend("sealed", SealedBackend())


@pytest.mark.parametrize("name", ALL_SAMPLES)
def test_every_op_runs_on_another_backend_and_on_meta(name):
    errors = 0
    for sample in ALL_SAMPLES[name]:
        for dtype in FLOATS:
            expected, on_cpu = run_sample(name, sample, "cpu", dtype)
            found, on_sealed = run_sample(name, sample, "sealed", dtype)
            assert found == expected
            assert [x.numpy().tobytes() for x in on_sealed] == [x.numpy().tobytes() for x in on_cpu]
            try:
                assert run_sample(name, sample, "meta", dtype)[0] == expected
            except pn.DispatchError as error:
                assert "meta device have no values" in str(error)
                errors += 1
    assert bool(errors) == (name in SIZED_BY_VALUES)


def meta(*shape, dtype=pn.float32):
    return pn.empty(shape, dtype=dtype, device="meta")


def test_a_device_is_its_name_and_part_of_the_spec():
    x = meta(2, 3)
    assert (str(x.device), x.device) == ("meta", "meta")
    assert x.spec == pn.TensorSpec((2, 3), pn.float32, device="meta") != ones((2, 3)).spec
    assert repr(x.spec) == "float32[2, 3] on meta"
    assert repr(x) == "Tensor(..., shape=(2, 3), dtype=float32, device='meta')"
    for wrong in (lambda: pn.device("cuda"), lambda: pn.ones(1, device="cuda")):
        with refused(ValueError, "'cuda' is not a device", "'meta'"):
            wrong()


@pytest.mark.parametrize("devices", [("cpu", "meta", "sealed"), ("sealed", "meta", "cpu")])
def test_a_plan_serves_one_device_even_for_a_new_shape(devices):
    for size, device in enumerate(devices * 2, 1):
        x = pn.ones(size, device=device)
        assert (x + x).spec == pn.TensorSpec((size,), pn.float32, device=device)
        assert type((x + x).device_array()) is type(x.device_array())


@pytest.mark.parametrize("other", [f32([1, 2]), np.array([1, 2], np.float32), [1.0, 2.0]])
def test_a_cpu_input_joins_the_others_with_a_reason(other):
    x = pn.ones(2, device="sealed")
    assert (other + x).device == "sealed"
    check(other + x, "float32", [2, 3])
    info = pn.explain(pn.add, other, x)
    assert info.casts == [("signature_cast", "x1", "cpu", "sealed", "x2 is on sealed")]
    assert "-> sealed" in info.render(ge=True)


def test_two_other_devices_do_not_mix():
    with refused(ValueError, "x1 is on meta", "x2 is on sealed", "to_device"):
        meta(2) + pn.ones(2, device="sealed")


@pytest.mark.parametrize("device", ["meta", "sealed"])
def test_nothing_is_written_from_another_device_into_the_cpu(device):
    x, other = f32([1, 2]), pn.ones(2, device=device)
    for write in (x.__iadd__, lambda value: x.__setitem__(..., value)):
        with refused(ValueError, "cannot write", "cpu", device):
            write(other)
    check(x, "float32", [1, 2])


def test_a_move_is_a_copy_unless_the_tensor_is_there():
    w = pn.Parameter([1.0, 2.0])
    moved = w.to_device("sealed")
    back = pn.astype(moved, pn.float32, copy=False, device="cpu")
    moved += 1
    assert (w.tolist(), moved.tolist(), back.tolist()) == ([1, 2], [2, 3], [1, 2])
    assert moved.to_device("sealed") is moved
    with refused(ValueError, "copy is False"):
        pn.asarray(w, device="meta", copy=False)


def test_a_backends_own_array_is_wrapped():
    array = Sealed(np.arange(3))
    assert pn.asarray(array, device="sealed", copy=False).device_array() is array


def test_the_default_device_is_for_creation():
    x, array = f32([1]), np.ones(1, np.float32)
    pn.asarray(array), pn.asarray([1.0])  # These plans are the CPU's.
    with pn.device("meta"):
        assert pn.asarray(x) is x
        made = [pn.ones(1), pn.asarray(array), pn.asarray([1.0]), pn.Tensor(array), pn.full(1, 2)]
        made += [pn.Parameter([1.0]), pn.random.default_rng(0).normal(size=(10**6, 10**6))]
        stayed = [x + 1, pn.zeros_like(x), pn.Parameter(x), pn.ones(1, device="cpu")]
        stayed += [pn.from_dlpack(array)]
        assert pn.__array_namespace_info__().default_device() == "meta"
    assert ({each.device for each in made}, {each.device for each in stayed}) == ({"meta"}, {"cpu"})
    assert pn.ones(1).device == "cpu"
    assert "meta" not in pn.__array_namespace_info__().devices()


READS = [
    *(pn.Tensor.numpy, pn.Tensor.item, pn.Tensor.tolist, bool, float, np.asarray, np.sort),
    *(np.from_dlpack, "{:.2f}".format, lambda x: x.to_device("cpu"), lambda x: pn.asarray([x])),
    lambda x: np.asarray(x.device_array()),
]


@pytest.mark.parametrize("read", READS)
def test_a_meta_tensor_has_no_values(read):
    with refused(Exception, "meta"):
        read(meta(1))


def test_a_meta_tensor_gives_its_shape_to_one_with_values():
    check(pn.ones_like(meta(2, dtype=pn.int8), device="cpu"), "int8", [1, 1])


def test_meta_refuses_a_size_that_values_decide():
    with refused(ValueError, "getitem", "depends on values"):
        meta(2)[meta(2) > 0]


def test_meta_refuses_what_the_cpu_refuses_without_values():
    x = meta(4, dtype=pn.int8)
    assert [x[:n].shape for n in (1, 3, 9)] == [(1,), (3,), (4,)]
    x[1], x + 1
    with refused(IndexError, "out of bounds"):
        x[4]
    with refused(OverflowError, "300"):
        x + 300
    with refused(ValueError, "no infer"):
        unpredicted(x)


def test_nothing_is_nonfinite_on_meta():
    with pn.break_on(when=pn.nonfinite):
        assert (meta(2) / 0).shape == (2,)


def test_only_the_cpu_checks_for_room():
    assert (meta(2**25, 2**25) + 1).shape == (2**25, 2**25)


def test_meta_records_the_casts_of_the_cpu():
    def casts_on(device):
        with pn.device(device):
            w, x = pn.Parameter(pn.ones((4, 4)), name="w"), pn.arange(4)
            with pn.autocast(pn.float16), pn.record() as calls:
                y = pn.softmax(lerp(x @ w.T, x @ w[x])) @ w
                w += y
        return [(call.op_name, call.casts) for call in calls]

    assert casts_on("meta") == casts_on("cpu")
    assert "a view of Parameter 'w'" in str(casts_on("meta"))


@pytest.mark.parametrize("device", ["meta", "sealed"])
@pytest.mark.parametrize(
    "clone", [pn.Parameter, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_stays_on_its_device(clone, device):
    w = pn.Parameter(pn.to_format(pn.ones((2, 3), device=device), "FRACTAL_NZ"))
    with pn.record() as calls:
        twin = clone(w)
    assert (type(twin), twin.spec, len(calls)) == (pn.Parameter, w.spec, 0)
    assert pickle.loads(pickle.dumps(w.spec)) == w.spec
    twin += 1
    assert device == "meta" or (w.tolist()[0], twin.tolist()[0]) == ([1] * 3, [2] * 3)


@pytest.mark.parametrize("tool", [pn.audit, pn.tune_autocast])
def test_the_tools_that_follow_values_refuse_other_devices(tool):
    with refused(ValueError, tool.__name__, "meta"):
        tool(pn.exp, meta(2))
