"""The dask device gives the CPU's results, lazily and without gathering."""

import copy
import pickle
import sys
from contextlib import contextmanager
from typing import Annotated, Any

import numpy as np
import pytest
from helpers import check, f32, refused
from on_devices import ALL_SAMPLES, FLOATS, in_uneven_chunks, placed, run_sample, tensors_in
from samples import SAMPLES, split_sample
from subprocesses import SUPPORT, run_python

import pynative as pn
from ops import Array, In, Input, broadcast, get_op_def

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
Callback = pytest.importorskip("dask.callbacks").Callback

RNG = np.random.default_rng(0)
TALL = RNG.standard_normal((600, 8)).astype(np.float32)
LABELS = RNG.integers(8, size=600)
FORMATS = {"to_format", "from_format"}
SPLIT_SUMS = {"sum", "prod", "mean", "var", "std", "logsumexp", "linalg.vector_norm"}
SPLIT_SUMS |= {"matmul", "linear", "tensordot", "vecdot", "einsum", "assign_matmul"}
SPLIT_SUMS |= {"cross_entropy", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits"}
SPLIT_SUMS |= {"l1_loss", "huber_loss", "kl_div"}
NEED_VALUES = {"getitem", "nonzero", "one_hot", "users_ops.unpredicted"}
NEED_VALUES |= {f"unique_{name}" for name in ("all", "counts", "inverse", "values")}


@pytest.fixture(autouse=True)
def tiny_chunks():
    with dask.config.set({"array.chunk-size": "16B", "scheduler": "sync"}):
        yield


def lazy(array, chunks):
    return pn.asarray(da.from_array(np.asarray(array), chunks, name=False), device="dask")


@contextmanager
def blocks_made():
    """The number of elements of each array that a task gives."""
    sizes = []
    with Callback(posttask=lambda key, result, *rest: sizes.append(getattr(result, "size", 0))):
        yield sizes


@pytest.mark.parametrize("name", sorted(ALL_SAMPLES.keys() - FORMATS))
def test_every_op_gives_the_cpus_result(name):
    for sample in ALL_SAMPLES[name]:
        for dtype in FLOATS:
            expected, on_cpu = run_sample(name, sample, "cpu", dtype)
            with blocks_made() as sizes:
                found, on_dask = run_sample(name, sample, "dask", dtype)
            assert found == expected
            assert not sizes or name in NEED_VALUES
            inputs = 0 if get_op_def(name).writes else len(tensors_in(placed(sample, "cpu", dtype)))
            for ours, theirs in zip(on_cpu[: len(on_cpu) - inputs], on_dask, strict=False):
                x, y = ours.numpy(), theirs.numpy()
                assert (x.dtype, x.shape) == (y.dtype, y.shape)
                if name in SPLIT_SUMS:
                    rtol = 2 * pn.finfo(dtype).eps
                    np.testing.assert_allclose(y.astype(complex), x.astype(complex), rtol=rtol)
                else:
                    assert x.tobytes() == y.tobytes()


HAS_RULES = [x for x in SAMPLES if any(get_op_def(x).grad_rules.values()) and x not in FORMATS]


@pytest.mark.parametrize("name", HAS_RULES)
def test_every_gradient_is_the_cpus(name):
    sample = SAMPLES[name][-1 if name == "linalg.svd" else 0]  # Full matrices have no gradient.

    def gradients(device):
        args, kwargs = split_sample(placed(sample, device, "float64"))
        floats = [each for each in tensors_in(args) if each.dtype is pn.float64]

        def loss():
            first = [args[0].copy()] if get_op_def(name).writes else args[:1]
            result = pn.run_op(name, *first, *args[1:], **kwargs)
            outputs = tensors_in(first if result is None else result)
            return sum(pn.sum(pn.real(each * each.astype(pn.complex128))) for each in outputs)

        return pn.grad(loss, None, floats)() if floats else []

    with dask.config.set({"array.chunk-size": "1MB"}):
        for ours, theirs in zip(gradients("cpu"), gradients("dask"), strict=True):
            assert theirs.device == "dask"
            check(theirs, "float64", ours.numpy(), rtol=1e-9, atol=1e-9)


def test_our_promises_hold_where_dasks_do_not():
    with dask.config.set({"array.chunk-size": "4kB", "scheduler": "threads"}):
        check(pn.sum(pn.ones(20_000, dtype=pn.float16, device="dask")), "float16", 20_000)
        x = lazy(np.array([1e10, np.nan, 0], np.float32), 1)
        check(x.astype(pn.int8), "int8", [127, 0, 0])
        check(1 / x[2:], "float32", [np.inf])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_statistic_of_several_chunks_may_fit_where_a_sum_does_not(dtype, twice):
    most = float(np.finfo(dtype).max)
    x = lazy(np.array([[most, -most]] * 10, dtype), (3, 1))
    check(pn.mean(x, axis=0), dtype, [most, -most], rtol=1e-15)
    check(pn.mean(x, axis=1), dtype, [0] * 10)
    check(pn.std(x), dtype, most, rtol=1e-15)
    check(
        pn.std(lazy(np.array([most, -most] * 5, dtype), 3) * (0.5 + 0.5j)),
        dtype,
        most / 2**0.5,
        rtol=1e-6,
    )
    corners = np.array([1 + 1j, -1 - 1j, 0, 0], np.result_type(dtype, np.complex64)) * most
    check(pn.std(lazy(corners, 2)), dtype, most, rtol=1e-6)
    check(pn.nll_loss(x, [1] * 10), dtype, most, rtol=1e-15)
    check(pn.nll_loss(x, [1] * 10, reduction="sum"), dtype, np.inf)
    binary = pn.binary_cross_entropy_with_logits(x, pn.zeros_like(x))
    check(binary, dtype, most / 2, rtol=1e-15)
    errors = lazy(np.array([2 * most**0.5] + [0] * 7, dtype), 1)
    check(pn.mse_loss(errors, 0), dtype, most / 2, rtol=1e-6)


def test_the_rounding_of_each_chunks_mean_is_no_variance():
    check(pn.var(lazy(np.full(10, 0.1), ((3, 2, 5),))), "float64", 0)
    check(pn.var(lazy(2.0**52 + np.arange(10), 4)), "float64", 8.25, rtol=1e-15)


@pn.op(infer=lambda x: (x.with_shape(x.shape[:-1]), x), whole_axes=lambda: -1)
def peak_and_rest(x: In) -> tuple[Array, Array]:
    return x.max(-1), x - x.max(-1, keepdims=True)


@pn.op(elementwise=True)
def halved(x: In) -> Array:
    return x / 2


@pn.op(elementwise=True)
def momentum(
    w: Annotated[Any, Input(write=True)], m: Annotated[Any, Input(write=True)], g: In
) -> None:
    m += g
    w -= m


def updated(x, labels):
    w, m = x + 1, x * 2
    momentum(w, m, x[0])
    w[::-3, 2] = m[:200, 1]
    w[w > 1] = 0
    w[1] += 5
    return w


ON_A_TALL_ARRAY = {
    "sum": lambda x, labels: pn.sum(x, axis=0),
    "var": lambda x, labels: pn.var(x + 1000, correction=1),
    "max": lambda x, labels: pn.max(x, axis=0, keepdims=True),
    "norm": lambda x, labels: pn.linalg.vector_norm(x * 1e30),
    "argmax": lambda x, labels: pn.argmax(pn.round(x)),
    "argmin along": lambda x, labels: pn.argmin(pn.where(x > 2.5, pn.nan, pn.round(x)), axis=0),
    "matmul": lambda x, labels: x.T @ x,
    "linear": lambda x, labels: pn.linear(x, TALL[:5], TALL[0, :5]),
    "cross_entropy": pn.cross_entropy,
    "weighted": lambda x, labels: pn.cross_entropy(x, labels, abs(TALL[0]), ignore_index=2),
    "reshape": lambda x, labels: x.reshape(25, 3, 64),
    "softmax": lambda x, labels: pn.softmax(x),
    "softmax down": lambda x, labels: pn.softmax(x, 0),
    "sort": lambda x, labels: pn.sort(x),
    "top_k": lambda x, labels: pn.top_k(x, 3).indices,
    "cumulative_sum": lambda x, labels: pn.cumulative_sum(x.flatten(), include_initial=True),
    "diff": lambda x, labels: pn.diff(x.flatten(), n=2, prepend=1),
    "roll": lambda x, labels: pn.roll(x, 77),
    "layer_norm": lambda x, labels: pn.layer_norm(x, TALL[0]),
    "mask": lambda x, labels: x[x > 0],
    "rows": lambda x, labels: x[labels],
    "a user's op on rows": lambda x, labels: peak_and_rest(x)[1],
    "a user's op with no infer": lambda x, labels: halved(x),
    "gradient of a mean": pn.grad(lambda x, labels: pn.mean(x * 2)),
    "gradient of top_k": pn.grad(lambda x, labels: pn.top_k(x, 2).values.sum()),
    "writes": updated,
    "gradient": pn.grad(lambda x, labels: pn.cross_entropy(pn.gelu(x)[:, ::-1] @ x[:8], labels)),
}


@pytest.mark.parametrize("name", ON_A_TALL_ARRAY)
def test_a_tall_array_is_not_gathered(name):
    function = ON_A_TALL_ARRAY[name]
    expected = function(pn.asarray(TALL), pn.asarray(LABELS))
    with dask.config.set({"array.chunk-size": "3kB"}), blocks_made() as sizes:
        result = function(lazy(TALL, (70, 5)), lazy(LABELS, 110))
        blocks = result.device_array().to_delayed(optimize_graph=False).ravel()
        dask.compute(*blocks, optimize_graph=False)
    assert 0 < max(sizes) <= TALL.size / 4
    check(result, expected.dtype.name, expected.numpy(), rtol=2e-5, atol=2e-5)


def test_creation_makes_no_whole_array():
    with dask.config.set({"array.chunk-size": "128MB"}), pn.device("dask"):
        shape, rng = (100_000, 100_000), pn.random.default_rng(0)
        made = [pn.ones(shape), pn.eye(10**5), pn.arange(10**10), pn.linspace(0, 1, 10**10)]
        made += [pn.zeros_like(made[0]), rng.normal(size=shape)]
        assert all(each.size == 10**10 and each.device_array().npartitions > 100 for each in made)
    with dask.config.set({"array.chunk-size": "4kB"}), pn.device("dask"):
        check(pn.arange(10**6)[-2:], "int64", [999_998, 999_999])
        x = rng.uniform(size=4000)
        assert len(set(x.tolist())) > 3990 and x.tolist() == x.tolist()


def test_slices_read_and_write_as_numpys_do():
    rng, data = np.random.default_rng(0), np.arange(84.0).reshape(7, 3, 4)

    def part(size):
        ends = [None, *range(-size - 1, size + 2)]
        chosen = slice(rng.choice(ends), rng.choice(ends), rng.choice([None, 2, 3, -1, -2, 9]))
        return int(rng.integers(-size, size)) if rng.random() < 0.3 else chosen

    for _ in range(60):
        key = [part(size) for size in data.shape][: rng.integers(1, 4)]
        key.insert(rng.integers(len(key) + 1), None)
        key, x, expected = tuple(key), in_uneven_chunks(data), data.copy()
        check(x[key], "float64", data[key])
        expected[key] = value = -rng.random(data[key].shape[rng.integers(3) :])
        x[key] = value
        check(x, "float64", expected)


def test_an_empty_chunk_does_no_harm():
    x = lazy(np.arange(7), ((3, 0, 4),))
    check(x[3::-1], "int64", [3, 2, 1, 0])
    check(pn.max(x[x < 2] + 1), "int64", 2)


STEPS = [
    lambda x, y: x - y[:1] * 2,
    lambda x, y: x / (pn.std(y, axis=0, keepdims=True) + 1),
    lambda x, y: x * pn.mean(y, axis=1, keepdims=True),
    lambda x, y: pn.softmax(x, 0) + pn.max(y[:, :1]),
    lambda x, y: pn.tanh(x @ y.T),
    lambda x, y: pn.concat([x, y])[3:-3][::-1],
    lambda x, y: x.T.reshape(4, 9).reshape(6, 6),
    lambda x, y: pn.cumulative_sum(x, axis=1) / 6,
    lambda x, y: pn.broadcast_to(pn.sort(x)[2], (6, 6)) + y,
    lambda x, y: x + pn.sum(y[y > 99]) + x[0] @ y[1],
]


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_ops(seed):
    def chain(x):
        tensors, rng = [x, x.T], np.random.default_rng(seed)
        for step in rng.choice(STEPS, 4):
            tensors.append(step(tensors[-1], tensors[rng.integers(len(tensors))]))
        return pn.var(tensors[-1])

    data = TALL[:6, :6].astype(float)
    with dask.config.set({"array.chunk-size": "100B"}):
        found = pn.value_and_grad(chain)(lazy(data, (2, 4)))
    for ours, theirs in zip(pn.value_and_grad(chain)(data), found, strict=True):
        check(theirs, "float64", ours.numpy(), rtol=1e-9, atol=1e-12)


def test_results_with_no_axes_or_no_elements():
    x = pn.ones((3, 4), device="dask")
    check(x[0] @ x[1], "float32", 4)
    check(pn.allclose(x[0], 1), "bool", True)
    check(x[x > 9] * 2, "float32", [])
    check(x[:0, [True] * 4], "float32", np.ones((0, 4)))
    check(pn.cumulative_sum(x[0, 0], axis=0), "float32", [1])
    check(pn.mean(lazy(np.ones(49), 7)), "float64", 1)


def test_tensors_that_share_blocks_are_written_apart():
    w = pn.ones(4, device="dask")
    m = pn.concat([w])
    momentum(w, m, 1.0)
    assert (w.tolist(), m.tolist()) == ([-1] * 4, [2] * 4)
    with refused(ValueError, "passed twice"):
        momentum(w, m, m)


def test_a_write_may_read_a_view_of_its_target():
    x = pn.arange(5, device="dask")
    x[1:] += x[:-1]
    x[0] = last = x[4]
    assert x.tolist() == [7, 1, 3, 5, 7]
    with refused(ValueError, "Take the view again"):
        last.item()


def test_the_tools_stay_lazy():
    w, x = pn.Parameter(lazy(TALL[:8], 3), name="w"), lazy(TALL, 200)
    with blocks_made() as sizes, pn.autocast(pn.float16), pn.record() as calls:
        y = x @ w
        assert "on dask" in str(pn.explain(pn.matmul, x, w)) and "matmul" in str(calls.why(y))
        gradient = pn.grad(lambda: pn.mean(pn.tanh(x @ w)), None, w)()
        w -= gradient
        assert repr(w).startswith("Parameter(..., shape=(8, 8)")
    assert not sizes
    with pn.autocast(pn.float16):
        expected = pn.grad(lambda w: pn.mean(pn.tanh(TALL @ w)))(TALL[:8])
    check(w, "float32", TALL[:8] - expected.numpy(), atol=1e-4)
    with refused(ValueError, "audit", "dask"):
        pn.audit(pn.exp, x)


def test_a_dask_array_is_wrapped_only_when_asked():
    array = da.ones(4, chunks=2)
    x = pn.asarray(array, device="dask")
    assert x.device_array() is array and pn.asarray(array).device == "cpu"
    x += 1
    assert array.compute().tolist() == [1] * 4
    assert pickle.loads(pickle.dumps(x)).device == "dask"
    with refused(ValueError, "compute_chunk_sizes"):
        pn.asarray(array[array > 0], device="dask")


class Metres(np.ndarray):
    """A quantity with units, which has its own arithmetic."""

    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented

    def __array_function__(self, function, types, args, kwargs):
        return super().__array_function__(function, types, args, kwargs).view(Metres)


class Sparse:
    """Like SciPy's sparse arrays, it has no array of its values to lend."""

    def __init__(self, block):
        self.shape, self.ndim, self.dtype = block.shape, block.ndim, block.dtype


def masked(block):
    return np.ma.masked_greater(block, 2)


def from_blocks(function, *, meta=None, chunks=2):
    meta = np.empty(0) if meta is None else meta
    return da.arange(4.0, chunks=chunks).map_blocks(function, meta=meta)


WAYS_IN = {
    "asarray": pn.asarray,
    "Tensor": pn.Tensor,
    "Parameter": pn.Parameter,
    "in a list": lambda array: pn.asarray([array]),
    "operand": lambda array: pn.ones(4) + array,
    "operand on dask": lambda array: pn.ones(4, device="dask") + array,
    "wrapped": lambda array: pn.asarray(array, device="dask"),
    "wrapped mean": lambda array: pn.mean(pn.asarray(array, device="dask")),
    "wrapped view": lambda array: pn.broadcast_to(pn.asarray(array, device="dask"), (2, 4)),
    "wrapped Parameter": lambda array: pn.Parameter(pn.asarray(array, device="dask")),
}


@pytest.mark.parametrize("name", WAYS_IN)
def test_a_chunk_that_is_more_than_its_values_is_refused(name, twice):
    for array, words in [
        (masked_by_dask := da.ma.masked_greater(da.arange(4.0, chunks=2), 2), "lose its mask"),
        (from_blocks(masked), "lose its mask"),
        (da.concatenate([da.ones(2), masked_by_dask[2:]]), "lose its mask"),
        (from_blocks(lambda block: block.view(Metres)), "of type Metres"),
        (from_blocks(Sparse, chunks=4), "of type Sparse"),
    ]:
        with refused(TypeError, words):
            WAYS_IN[name](array).numpy()


def test_chunks_that_are_known_to_be_masked_are_refused_at_the_call():
    array = da.ma.masked_greater(da.arange(4.0, chunks=2), 2)
    for device in ("cpu", "dask"):
        with blocks_made() as sizes, refused(TypeError, "dask.array.ma.filled"):
            pn.asarray(array, device=device)
        assert not sizes


@pytest.mark.parametrize("device", ["cpu", "dask"])
def test_chunks_of_plain_values_are_read(device):
    for function in (pn.asarray, lambda block: block.view(np.memmap)):
        check(pn.asarray(from_blocks(function), device=device) + 1, "float64", [1, 2, 3, 4])
    number = da.from_delayed(dask.delayed(float)(2), (), float)
    check(pn.asarray(number, device=device) + 1, "float64", 3)


def test_a_kernel_may_not_return_a_masked_array(twice):
    @pn.op(infer=broadcast, elementwise=True, replace=True)
    def hide_large(x: In) -> Array:
        return masked(x)

    x = lazy(np.arange(4.0), 2)
    with refused(pn.DefinitionError, "lose its mask"):
        hide_large(x).numpy()


def test_a_numpy_array_has_the_value_that_it_had_at_the_call(twice):
    values, index, start = np.ones(3), np.array([0, 1]), np.array(1)
    x, written = lazy(np.arange(6.0).reshape(2, 3), 2), pn.zeros((2, 3), device="dask")
    written[index, start:] = f32([1, 1])
    results = [
        (pn.asarray(values, device="dask"), [1, 1, 1]),
        (pn.asarray(np.broadcast_to(values[:1], 3), device="dask"), [1, 1, 1]),
        (x[0] + values, [1, 2, 3]),
        (pn.concat([x[0], values]), [0, 1, 2, 1, 1, 1]),
        (x[index, start:], [[1, 2], [4, 5]]),
        (written, [[0, 1, 1], [0, 1, 1]]),
    ]
    values[:], index[:], start[...] = 9, 0, 2
    for result, expected in results:
        assert result.tolist() == expected


def test_a_redefined_op_gets_a_new_token(tmp_path):
    code = """if True:
        import dask.array as da, pynative as pn
        x, results = da.ones(2), []
        for step in (1, 2, 3):
            @pn.op
            def shifted(x, *, by: int = step):
                return x + by
            for function in (shifted, lambda block: shifted(block)):
                results.append(x.map_blocks(function, dtype=float).persist())
        print([each[0].item() for each in da.compute(*results)])
    """
    result = run_python("-c", code, cwd=tmp_path)
    assert result.stdout == "[2.0, 2.0, 3.0, 3.0, 4.0, 4.0]\n", result.stderr


def test_fused_tasks_of_ops_with_long_names_keep_their_own_keys():
    def kernel(x: In) -> Array:
        return x + 1

    kernel.__name__ = "long_name_" * 12
    long_name = pn.op(kernel, infer=broadcast, replace=True)
    chains = [long_name(lazy([i, i], 2))[::-1] for i in range(400)]
    found = dask.compute(*(each.device_array() for each in chains))
    assert [each[0] for each in found] == list(range(1, 401))


def count_calls(function, *args):
    """A function's result, and the number of Python and C functions that were called for it."""
    calls = 0

    def count(frame, event, arg):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        return function(*args), calls
    finally:
        sys.setprofile(None)


def test_the_work_for_a_chain_is_linear_in_its_length():
    def chain(length):
        x = lazy([0, 0], 2)
        for _ in range(length):
            x = x + 1
        return x

    chain(1).numpy()
    work = []
    for length in (60, 600):
        x, building = count_calls(chain, length)
        values, computing = count_calls(x.numpy)
        assert values.tolist() == [length, length]
        work.append(np.array([building, computing]))
    assert (work[1] < 11 * work[0]).all()


def test_a_long_chain_is_an_ordinary_dask_array():
    x = lazy([0, 0], 1)
    for _ in range(1100):  # More than Python's limit of recursion.
        x = x[::-1]
    array = x.device_array()
    for each in (array + 0, pickle.loads(pickle.dumps(array)), copy.deepcopy(array)):
        assert each.compute().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("length", "chunks", "annotations"), [(5, 1, {}), (60, 2, {}), (60, 1, {"retries": 2})]
)
def test_layers_are_kept_for_fusion_and_for_annotations(length, chunks, annotations):
    with dask.annotate(**annotations):
        x = lazy(np.zeros(chunks), 1)
    for _ in range(length):
        x = x + 1
    graphs = []
    with dask.config.set(array_optimize=lambda graph, keys: graphs.append(graph) or graph):
        x.numpy()
    assert len(graphs[0].layers) > length


def test_what_a_graph_holds_is_never_written():
    source = f32([1, 2])
    x = source.to_device("dask")
    y = x + source
    source += 10
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[:] = 0
    x *= 3
    assert (x.tolist(), y.tolist()) == ([3, 6], [2, 4])


@pytest.mark.parametrize("view", [lambda x: x[:1], lambda x: x.T, lambda x: x.reshape(4)])
def test_a_write_that_a_view_would_see_is_refused(view):
    x = pn.ones((2, 2), device="dask")
    seen = view(x)
    with refused(ValueError, "assign_add", "cannot reach views"):
        x += 1
    del seen
    x += 1
    x[0] *= 2
    with refused(ValueError, "cannot reach views"):
        x.T[0] = 0
    assert x.tolist() == [[4, 4], [2, 2]]


def test_formats_are_refused():
    with refused(ValueError, "no formats", "FRACTAL_NZ"):
        pn.to_format(pn.ones((2, 2), device="dask"), "FRACTAL_NZ")


def test_an_error_that_values_decide_names_the_op_and_the_line():
    x = pn.ones((4, 3), device="dask")
    for name, call in {
        "take": lambda: pn.take(x, [9], axis=0),
        "getitem": lambda: x[:, [9]],
        "cross_entropy": lambda: pn.cross_entropy(x, [0, 1, 9, 0]),
    }.items():
        result = call() + 1
        with refused(IndexError, f"{name}: ", "9", f"test_dask.py:{call.__code__.co_firstlineno}"):
            result.numpy()


def test_a_users_definition_is_checked():
    @pn.op(infer=broadcast, elementwise=True, replace=True)
    def first(x: In) -> Array:
        return x[:1]

    @pn.op(infer=lambda x: x.with_shape(()), whole_axes=lambda: (), replace=True)
    def total(x: In) -> Array:
        return x.sum()

    with refused(pn.DefinitionError, "first", "float32[4]", "float32[1]"):
        first(pn.ones(8, device="dask")).numpy()
    with refused(pn.DefinitionError, "whole_axes"):
        total(pn.ones(8, device="dask"))


def test_on_a_cluster_with_a_users_op_in_main(tmp_path):
    pytest.importorskip("distributed")
    pytest.importorskip("ml_dtypes")
    result = run_python(SUPPORT / "on_a_cluster.py", cwd=tmp_path)
    assert result.stdout.splitlines() == [
        "4.0 float16",
        "take: indices has the index 99",
        "__main__.nested: a worker cannot load its kernel",
        "astype: a cluster cannot send float8_e5m2",
    ], result.stderr


def test_without_dask_the_extra_is_named(tmp_path):
    code = "import sys; sys.modules['dask'] = None; import pynative as pn; print(pn.ones(1).item())"
    result = run_python("-c", f"{code}; pn.ones(1, device='dask')", cwd=tmp_path)
    assert result.stdout == "1.0\n" and "dask extra" in result.stderr
