"""Mixed precision, and the cast that a Parameter keeps."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import HALVES, check, f16, f32, f64, i32, numpy_dtype, ones, peak_of, reference, tensor

import ops
import pynative as pn

pytestmark = pytest.mark.usefixtures("twice")

LISTS = reference("amp")["mindspore"]
LIST_RULES = {"auto_white": "low", "auto_black": "float32", "auto_promote": "follow"}
PRIMITIVES = {
    "matmul": "MatMul",
    "linear": "Dense",
    "pow": "Pow",
    "exp": "Exp",
    "log": "Log",
    "layer_norm": "LayerNorm",
    "softmax": "Softmax",
    "sum": "SumExt",
    "concat": "Concat",
}
# A call, and its dtype under float16: at level auto from float32 and from float16, then at all.
CALLS = {
    "matmul": (lambda x: x @ x, "float16", "float16", "float16"),
    "linear": (lambda x: pn.linear(x, x, x[0]), "float16", "float16", "float16"),
    "exp": (pn.exp, "float32", "float32", "float16"),
    "sum": (pn.sum, "float32", "float32", "float16"),
    "layer_norm": (pn.layer_norm, "float32", "float32", "float16"),
    "mean": (pn.mean, "float32", "float16", "float16"),
    "add": (lambda x: x + x, "float32", "float16", "float16"),
    "scalar": (lambda x: x * 2.0, "float32", "float16", "float16"),
    "list": (lambda x: pn.concat([x, x]), "float32", "float16", "float16"),
    "reshape": (lambda x: pn.reshape(x, (4,)), "float32", "float16", "float32"),
    "transpose": (lambda x: x.T, "float32", "float16", "float32"),
    "index": (lambda x: x[0], "float32", "float16", "float32"),
    "take": (lambda x: pn.take(x, [0], axis=0), "float32", "float16", "float32"),
    "asarray": (pn.asarray, "float32", "float16", "float32"),
    "creation": (lambda x: pn.ones(2), "float32", "float32", "float32"),
}


@pytest.mark.parametrize(("name", "primitive"), PRIMITIVES.items())
def test_builtins_follow_mindspores_lists(name, primitive):
    (rule,) = (rule for key, rule in LIST_RULES.items() if primitive in LISTS[key])
    assert ops.get_op_def(name).autocast == rule


@pytest.mark.parametrize("name", CALLS)
def test_each_rule_at_each_level(name):
    call, *expected = CALLS[name]
    found = []
    for level, dtype in [("auto", "float32"), ("auto", "float16"), ("all", "float32")]:
        with pn.autocast(pn.float16, level=level):
            found.append(call(ones((2, 2), dtype)).dtype.name)
    assert found == expected


@pytest.mark.parametrize("low", HALVES)
@pytest.mark.parametrize("make", [pn.Tensor, pn.Parameter])
def test_inputs_are_rounded_and_the_product_once_more(low, make):
    x, w = np.random.default_rng(0).uniform(1, 2, (2, 4, 4)).astype(np.float32)
    x_low, w_low = (a.astype(numpy_dtype(low)).astype(np.float32) for a in (x, w))
    weight = make(w)
    with pn.autocast(low):
        check(x @ weight, low, (x_low @ w_low).astype(numpy_dtype(low)))
        check(x @ weight.T, low, (x_low @ w_low.T).astype(numpy_dtype(low)))
        check(x @ weight[::-1, 1], low, (x_low @ w_low[::-1, 1]).astype(numpy_dtype(low)))
    check(weight, "float32", w)


def test_only_real_floats_are_cast():
    with pn.autocast(pn.float16, level="all"):
        check(f64([1]) + f64([1]), "float16", [2])
        check(i32([1]) + f32([1]), "float16", [2])
        check(f32([0.01]) * 65536.0, "float16", [655.5])
        for dtype in ["bool", "int32", "complex64"]:
            check(ones(1, dtype) * ones(1, dtype), dtype, [1])


def test_some_calls_are_never_cast():
    x = f32([1 + 2**-20, 1e30])
    with pn.autocast(pn.float16, level="all"):
        check(x > f32([1]), "bool", [True, True])
        check(pn.isfinite(x), "bool", [True, True])
        check(pn.astype(x, pn.float64), "float64", x.numpy())
        check(pn.sum(x[:1], dtype=pn.float32), "float32", 1 + 2**-20)
        target = f32([0, 0])
        pn.assign(target, x)
        check(target, "float32", x.numpy())


def test_rules_override_an_op():
    x = ones((2, 2))
    with pn.autocast(pn.float16, rules={"softmax": "low", "MatMul": "float32", "exp": "never"}):
        assert pn.softmax(x).dtype == pn.float16
        assert (x @ x).dtype == pn.float32
        assert pn.exp(f16([1])).dtype == pn.float16
    with pn.autocast(pn.float16):
        assert (pn.softmax(x).dtype, (x @ x).dtype) == (pn.float32, pn.float16)


@pytest.mark.parametrize("level", ["auto", "all"])
def test_keep_float32_covers_a_scope_and_those_below(level):
    x = ones((2, 2), "float16")
    with pn.autocast(pn.float16, level=level, keep_float32=["*.wo"]), pn.scope("block"):
        for name, dtype in [("wi", pn.float16), ("wo", pn.float32), ("word", pn.float16)]:
            with pn.scope(name):
                assert ((x @ x).dtype, (x + x).dtype, x[0].dtype) == (dtype, dtype, pn.float16)
                with pn.scope("inner"):
                    assert (x @ x).dtype == dtype
        assert (x @ x).dtype == pn.float16


def test_none_turns_autocast_off():
    x = ones((2, 2))
    with pn.autocast(pn.float16):
        with pn.autocast(None):
            assert (x @ x).dtype == pn.float32
        assert (x @ x).dtype == pn.float16


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"dtype": pn.int32}, "int32"),
        ({"level": "O2"}, "level"),
        ({"rules": {"sofmax": "low"}}, "softmax"),
        ({"rules": {"softmax": "half"}}, "half"),
    ],
)
def test_bad_options_are_refused(options, word):
    options = dict(options)
    with (
        pytest.raises((TypeError, ValueError), match=word),
        pn.autocast(options.pop("dtype", pn.float16), **options),
    ):
        pass


def test_a_parameter_owns_its_memory():
    data = np.ones((2, 2), np.float32)
    p = pn.Parameter(data, name="w")
    data[:] = 5
    for lent in [p.numpy(), np.asarray(p), p.T.numpy(), p[0].numpy(), pn.asarray(p).numpy()]:
        assert not lent.flags.writeable
    check(p, "float32", np.ones((2, 2)))


def test_a_parameter_hashes_by_identity():
    p, q = pn.Parameter([1.0, 2.0]), pn.Parameter([1.0, 2.0])
    state = {p: "p", q: "q"}
    p += 1
    assert (state[p], state[q]) == ("p", "q")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_cloned_parameter_is_its_own(clone):
    p = pn.Parameter([1.0], name="w")
    with pn.autocast(pn.float16):
        check(p @ p, "float16", 1)
        q = clone(p)
        q += 1
        check(p @ q, "float16", 2)
    assert (type(q), q.name) == (pn.Parameter, "w")


WRITES = {
    "assign": lambda w: pn.assign(w, 2.0),
    "operator": lambda w: w.__imul__(2),
    "item": lambda w: w.__setitem__(..., 2.0),
    "mask": lambda w: w.__setitem__(w > 0, 2.0),
    "transpose": lambda w: pn.assign(w.T, 2.0),
    "view of a view": lambda w: pn.assign(pn.reshape(w, (4,))[::-1], 2.0),
    "asarray": lambda w: pn.assign(pn.asarray(w), 2.0),
}


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.parametrize("inner", [pn.float16, None])
def test_any_write_drops_the_cast(how, inner):
    x, w = ones(2), pn.Parameter(np.ones((2, 2), np.float32))
    view = w.T
    with pn.autocast(pn.float16):
        check(x @ w, "float16", [2, 2])
        check(x @ view, "float16", [2, 2])
        with pn.autocast(inner):
            WRITES[how](w)
        check(x @ w, "float16", [4, 4])
        check(x @ view, "float16", [4, 4])


def test_each_dtype_has_its_own_cast():
    numpy_dtype("bfloat16")
    x, w = f32([1]), pn.Parameter([1 + 2**-10])
    with pn.autocast(pn.float16):
        check(x @ w, "float16", 1 + 2**-10)
        with pn.autocast(pn.bfloat16):
            check(x @ w, "bfloat16", 1)
        check(x @ w, "float16", 1 + 2**-10)


def test_the_cast_is_made_once_and_freed_on_leaving():
    x, w = tensor(np.ones(512), "float16"), pn.Parameter(np.ones((512, 512), np.float32))
    half_size = 512 * 512 * 2
    tracemalloc.start()
    try:
        with pn.autocast(pn.float16):
            with pn.autocast(pn.float16):
                x @ w
            kept, _ = tracemalloc.get_traced_memory()
            tracemalloc.reset_peak()
            x @ w, x @ w.T, x @ w[:, :400]
            _, peak = tracemalloc.get_traced_memory()
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept >= half_size
    assert peak - kept < half_size / 2
    assert left < half_size / 2


def test_using_and_writing_a_row_costs_a_row():
    x, w = ones(256), pn.Parameter(np.ones((4000, 256), np.float32))

    def steps():
        for i in (0, 1, 0):
            before = w[i, 0].item()
            check(x @ w[i], "float16", 256 * before)
            w[i] += 0.5

    with pn.autocast(pn.float16):
        assert peak_of(steps) < 100 * 256 * 4
    assert w[:3, 0].tolist() == [2, 1.5, 1]


def test_a_small_views_cast_is_kept_and_many_take_bounded_memory():
    x, w = ones(1000), pn.Parameter(np.ones((1000, 1000), np.float32))
    with pn.autocast(pn.float16):
        x @ w[:, :100]
        assert peak_of(lambda: x @ w[:, :100]) < 1000 * 100
        windows = peak_of(lambda: [x @ w[:, i : i + 400] for i in range(30)])
    assert windows < 4 * w.size * 4  # Keeping them all would take 12 times the Parameter.
