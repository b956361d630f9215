"""`grad`, `value_and_grad` and `vjp`: structure, precision, writes, and what is refused."""

import collections
import copy
import gc
import inspect
import math
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import numpy as np
import pytest
from helpers import peak_of, refused

import pynative as pn
from ops import Arg, Array, In, Input, OpDef, broadcast

pytestmark = pytest.mark.usefixtures("twice")
inf, nan = float("inf"), float("nan")


def of_sum(fn, x, dtype=None):
    return pn.grad(lambda x: pn.sum(fn(x)))(pn.asarray(x, dtype=dtype or pn.float32)).tolist()


def repeated_writes(v):
    y = pn.zeros(2)
    y[[0, 0]] = v
    return y


def with_a_later_write(x):
    c = pn.asarray(3.0)
    y = x * c
    c += 1
    return y


def with_a_moving_slice(x):
    i = pn.asarray(0)
    y = x[i : i + 1]
    i += 2
    return y


def blind_attention(x):
    q = pn.reshape(x, (2, 1))
    return pn.scaled_dot_product_attention(q, q, q, pn.zeros((2, 2), dtype=pn.bool))


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (lambda x: x[[0, 0, 1]], [1, 2], [2, 1]),
        (repeated_writes, [1, 2], [0, 1]),
        (pn.linalg.vector_norm, [3e20, 4e20], [0.6, 0.8]),
        (pn.linalg.vector_norm, [0, 0], [0, 0]),
        (lambda x: x ** [2, 0, 2], [0, 0, -3], [0, 0, -6]),
        (lambda x: pn.logaddexp(pn.logsumexp(x[:2]), x[2]), [-inf, -inf, 1], [0, 0, 1]),
        (blind_attention, [1, 2], [0, 0]),
        (pn.max, [5, 5, 1], [0.5, 0.5, 0]),
        (lambda x: pn.gelu(x.astype(pn.float16), "tanh"), [700], [1]),
        (with_a_later_write, [1], [3]),
        (lambda x: pn.where(x > 0, pn.sqrt(x), x), [-9, 4], [nan, 0.25]),
        (with_a_moving_slice, [1, 2, 3], [1, 0, 0]),
        (lambda x: pn.max(pn.tile(x.astype(pn.float16), (2**17,))), [1], [1]),
        (lambda x: copy.deepcopy(pn.ones(1)).__imul__(x), [3], [1]),
        (pn.prod, [0, 2, 3], [6, 0, 0]),
        (pn.cumulative_prod, [2, 0, 3], [1, 8, 0]),
        (lambda x: pn.linalg.det(pn.reshape(x, (2, 2))), [1, 2, 2, 4], [4, -2, -2, 1]),
        (lambda x: pn.linalg.eigh(pn.reshape(x, (2, 2)))[0], [1, 0, 0, 1], [1, 0, 0, 1]),
        (pn.std, [2, 2], [0, 0]),
        (lambda x: pn.relu(x) + pn.abs(x), [0], [0]),
        (lambda x: pn.maximum(x, 1) + pn.clip(x, 1, 2), [1], [1.5]),
        (lambda x: pn.gelu(x) + pn.silu(x), [-1e30, 1e30], [0, 2]),
        (lambda x: x * pn.stop_gradient(x) + x.item() * 0, [3], [3]),
        (lambda x: x * pn.asarray(x.numpy()), [3], [3]),
        (lambda x: pn.ones((1, 1)).flatten().__imul__(x), [3], [1]),
        (lambda x: pn.Tensor(x, pn.float64) * pn.Parameter(x), [3], [6]),
    ],
)
def test_edges(fn, x, expected):
    assert of_sum(fn, x) == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_the_line_of_a_nan_in_a_backward_pass_is_the_forward_one(monkeypatch):
    def root(x):
        return pn.sum(pn.where(x > 0, pn.sqrt(x), x))

    stops = []
    monkeypatch.setattr(
        "sys.breakpointhook", lambda: stops.append(inspect.stack()[1].frame.f_locals["info"])
    )
    with pn.break_on(when=pn.nonfinite), pn.scope("outer"):
        pn.grad(root)(pn.asarray([0.0, 4.0]))
    (info,) = stops
    line = (__file__, root.__code__.co_firstlineno + 1)
    assert (info.op_grad_info, info.location) == (("sqrt", "x", "outer", line), line)


def test_a_constant_does_not_pass_through_float32():
    gradient = of_sum(lambda x: 2.1**x, [1.0], pn.float64)
    assert gradient == pytest.approx([2.1 * np.log(2.1)], rel=1e-15)


def test_a_call_that_is_cast_block_by_block():
    gradient = pn.grad(lambda x: pn.sum(pn.sin(x) * 2, dtype=pn.float32))(
        pn.zeros(10**6, dtype=pn.float16)
    )
    assert pn.all(gradient == 2)


def test_gradients_add_up_in_float32():
    pytest.importorskip("ml_dtypes")
    w, table = pn.Parameter([[1.0]]), pn.Parameter([[1.0]], pn.bfloat16)
    with pn.autocast(pn.bfloat16):
        used = pn.grad(lambda: sum(pn.sum(pn.ones(1) @ w) for _ in range(1000)), None, w)()
    assert used.tolist() == [[1000]]
    at_once = pn.grad(lambda: pn.sum(pn.embedding([0] * 1000, table)), None, table)()
    in_turn = pn.grad(lambda: pn.sum(pn.stack([table[0] for _ in range(1000)])), None, table)()
    assert at_once.tolist() == in_turn.tolist() == [[1000]]


def test_a_product_uses_its_forward_dtype_and_other_rules_round_once():
    w, x = pn.Parameter(pn.ones((3, 3))), pn.ones((2, 3))

    def loss(x):
        with pn.autocast(pn.float16):
            return pn.sum(pn.tanh(x @ w))

    with pn.record() as calls, pn.autocast(pn.float16, level="all"):
        gradients = pn.grad(loss, 0, w)(x)
    assert [each.dtype for each in gradients] == [pn.float32] * 2
    backward = [call for call in calls if call.op_grad_info]
    assert {x.out_specs[0].dtype for x in backward if x.op_name == "matmul"} == {pn.float16}
    of_tanh = [x.out_specs[0].dtype for x in backward if x.op_grad_info.op_name == "tanh"]
    assert of_tanh == [pn.float32] * (len(of_tanh) - 1) + [pn.float16]


def test_structure():
    Pair = collections.namedtuple("Pair", "a b")
    w = {"scale": pn.Parameter(2.0), "unused": [pn.Parameter([1.0], pn.float64)]}

    def fn(pair, n, y, *, power):
        return w["scale"] * pair.a**power + n * pair.b[0] * y, "aux"

    args = Pair(pn.asarray(3.0), [np.array(5.0)]), 7, 0.5
    (value, aux), ((pair, y), weights) = pn.value_and_grad(fn, (0, 2), w, True)(*args, power=2)
    assert (value.item(), aux, type(pair), y.item()) == (35.5, "aux", Pair, 35)
    assert (pair.a.item(), pair.b[0].item(), pair.b[0].dtype) == (12, 3.5, pn.float64)
    assert (weights["scale"].item(), weights["unused"][0].tolist()) == (9, [0])
    gradients, aux = pn.grad(fn, None, w.values(), has_aux=True)(*args, power=1)
    assert (gradients[0].item(), aux) == (3, "aux")


def test_an_argument_is_not_the_same_tensor_reached_another_way():
    x = pn.Parameter(3.0)
    assert pn.grad(lambda a: a * x)(x).item() == 3
    assert [each.item() for each in pn.grad(lambda a, b: a * a * b, (0, 1))(x, x)] == [18, 9]
    assert [each.item() for each in pn.grad(lambda a: a * x, 0, x)(x)] == [3, 6]


def test_a_view_of_a_weight_that_was_made_earlier_counts():
    w = pn.Parameter([[1.0, 2.0], [3.0, 4.0]])
    column = w.T[1]
    assert pn.grad(lambda: pn.sum(column * w[0]), None, w)().tolist() == [[2, 5], [0, 2]]
    rows = pn.grad(lambda: pn.sum(w * w), None, [w[0], w[1]])()
    assert [each.tolist() for each in rows] == [[2, 4], [6, 8]]
    with_a_constant = pn.grad(lambda: pn.sum(column * pn.asarray(w.numpy())[0]), None, w)
    assert with_a_constant().tolist() == [[0, 1], [0, 2]]


def test_gradients_own_their_memory_and_have_their_inputs_format():
    x = pn.ones((2, 3))
    tiled = pn.to_format(x, "FRACTAL_NZ")
    gradients = pn.grad(lambda a, b, c: pn.sum(a + b + c * c), (0, 1, 2))(x, x, tiled)
    gradients[0][...] = 7
    assert [each.tolist()[0][0] for each in gradients] == [7, 1, 2]
    assert gradients[2].spec == tiled.spec


def test_higher_orders_do_not_confuse_their_variables():
    assert pn.grad(pn.grad(pn.grad(lambda x: x**4)))(2.0).item() == 48
    assert pn.grad(lambda x: x * pn.grad(lambda y: x + y)(1.0))(1.0).item() == 1
    assert pn.grad(lambda x: x * pn.grad(lambda y: x * y)(x))(3.0).item() == 6


def test_complex_gradients_are_torchs():
    assert pn.grad(lambda z: pn.abs(z) ** 2)(1 + 2j).item() == pytest.approx(2 + 4j)


@pytest.mark.parametrize(
    "scope", [pn.promotion("strict"), pn.promotion("numpy"), pn.device("meta")]
)
def test_under_other_scopes(scope):
    with scope:
        w, x = pn.Parameter(pn.ones((3, 3), dtype=pn.float32)), pn.ones((2, 3), dtype=pn.float32)

        def loss():
            y = pn.layer_norm(pn.gelu(x @ w))
            y += x
            return pn.cross_entropy(y, pn.zeros(2, dtype=pn.int64)) + pn.max(y)

        assert pn.grad(loss, None, w)().spec == w.spec


WRITES = [
    lambda a, b: a.__iadd__(b),
    lambda a, b: a.__imul__(b),
    lambda a, b: a.__imul__(a),
    lambda a, b: a[1].__isub__(b[:, 0]),
    lambda a, b: a.T[::-1].__itruediv__(2 + b * b),
    lambda a, b: a.__setitem__(0, b[1]),
    lambda a, b: a.__setitem__((slice(None), 1), 0.5),
    lambda a, b: a.__setitem__([1, 1], pn.sin(b)),
    lambda a, b: a.__imatmul__(b),
    lambda a, b: pn.assign(a, b.T),
]
VALUES = [
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: pn.reshape(a, (2, 2)),
    lambda a, b: pn.split(a, 1)[0],
    lambda a, b: a * b,
    lambda a, b: pn.tanh(a),
    lambda a, b: pn.ones((2, 2), dtype=pn.float64),
    lambda a, b: pn.stack(pn.unstack(a)[::-1]),
    lambda a, b: pn.Tensor(a),
]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_random_programs_of_views_and_writes(seed):
    def program(x):
        rng, tensors = random.Random(seed), [x * 1, pn.zeros((2, 2), dtype=pn.float64)]
        for _ in range(12):
            a, b = rng.choice(tensors), rng.choice(tensors)
            if rng.random() < 0.5:
                rng.choice(WRITES)(a, b)
            else:
                tensors.append(rng.choice(VALUES)(a, b))
        return sum(pn.sum(pn.sin(each + i) * [[1, 2], [3, 4]]) for i, each in enumerate(tensors))

    x, direction = np.random.default_rng(seed).uniform(0.2, 0.7, (2, 2, 2))
    for fn in (program, lambda x: pn.sum(pn.grad(program)(x) * direction)):
        ends = [fn(pn.asarray(x + step * direction)).item() for step in (1e-6, -1e-6)]
        slope = pn.sum(pn.grad(fn)(x) * direction).item()
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-4, abs=1e-6)


def test_a_write_into_what_the_function_did_not_make_is_refused_before_it_happens():
    outer, w = pn.zeros(2), pn.Parameter([1.0, 1.0])
    for write in (lambda x: outer[:].__iadd__(x), lambda x: x.__imul__(2), lambda x: w.__imul__(2)):
        with pytest.raises(ValueError, match=r"^assign_\w+: cannot .* x1 at test_grad.py:\d+"):
            pn.grad(lambda x, write=write: pn.sum(write(x)), 0, w)(pn.ones(2))
    with pytest.raises(ValueError, match="cannot differentiate the write"):
        pn.grad(lambda x: pn.sum(pn.assign(outer, 1) * x))(outer)
    assert (outer.tolist(), w.tolist()) == ([0, 0], [1, 1])
    assert of_sum(lambda x: x * outer.__iadd__(pn.stop_gradient(x)), [2, 3]) == [2, 3]


def test_a_pullback_can_be_called_again_whatever_is_written_but_a_parameter():
    w, x = pn.Parameter([2.0], name="w"), pn.asarray([3.0])
    out, pullback = pn.vjp(lambda x: {"y": pn.exp(x * w), "n": pn.argmax(x)}, x, weights=[w])
    x += 1
    out["y"] *= 0
    for g in (1.0, 2.0):
        (of_x,), (of_w,) = pullback({"y": [g]})
        assert [of_x.item(), of_w.item()] == pytest.approx([2 * g * np.exp(6), 3 * g * np.exp(6)])
    with pytest.raises(ValueError, match=r"gradient\['y'\] is float32\[2\]"):
        pullback({"y": [1, 1]})
    w += 1
    with pytest.raises(ValueError, match="the Parameter 'w' has been written"):
        pullback({"y": [1.0]})


@pytest.mark.parametrize(
    "leak",
    [
        copy.deepcopy,
        pickle.dumps,
        np.sum,
        np.asarray,
        np.from_dlpack,
        lambda x: pn.asarray([x, x]),
        lambda x: pn.Tensor([x]),
        lambda x: pn.ones(1) + [x],  # noqa: RUF005
        lambda x: pn.leaky_relu(-1.0, x),
        lambda x: pn.random.default_rng(0).normal(x),
    ],
)
def test_no_silent_zero(leak):
    with pytest.raises(TypeError, match=r"would lose the gradient .* at (test_grad|copy).py"):
        pn.grad(lambda x: pn.sum(leak(x)))(1.0)


def test_a_worker_threads_ops_are_differentiated_and_other_threads_are_free():
    w, outer = pn.Parameter(2.0), pn.zeros(())
    with ThreadPoolExecutor(2) as pool:

        def loss(x):
            assert pickle.loads(pool.submit(pickle.dumps, w).result()).item() == 2
            assert pool.submit(lambda: np.asarray(w * 2)).result() == 4
            with pytest.raises(TypeError, match="would lose"):
                pool.submit(lambda: np.asarray(w * x)).result()
            with pytest.raises(ValueError, match="cannot differentiate the write"):
                pool.submit(outer.__iadd__, x).result()
            assert pool.submit(pn.grad(lambda: w * w, None, w)).result().item() == 4
            return sum(pool.map(lambda k: x * w * k, [1, 2]))

        assert [each.item() for each in pn.grad(loss, 0, w)(5.0)] == [6, 15]
        cube = pn.grad(lambda y: y**3)
        assert pn.grad(lambda x: pool.submit(cube, x).result())(2.0).item() == 12


def test_a_pullback_is_differentiated_for_its_gradient_but_not_for_an_earlier_pass():
    w = pn.Parameter(2.0)
    _, pullback = pn.vjp(lambda: w * w * w, weights=w)
    assert pn.grad(lambda g: pullback(g)[1])(1.0).item() == 12
    with pytest.raises(ValueError, match="Call pn.vjp inside"):
        pn.grad(lambda: pullback(1.0)[1], None, w)()


def test_gradients_are_freed_without_the_collector():
    gc.disable()
    try:
        gradient = weakref.ref(pn.grad(pn.sin)(1.0))
        assert gradient() is None
    finally:
        gc.enable()


@pn.op(
    infer=broadcast,
    promote="to_float",
    widen=True,
    grad={"x": lambda g, alpha: alpha * g, "y": lambda g: g},
)
def axpy(x: In, y: In, *, alpha: float = 1.0) -> Array:
    return alpha * x + y


@pn.op(grad={"x": lambda xp, g, *, out, x_spec: g[0] * xp.cos(out[1]) + g[1] + x_spec.ndim * 0})
def sine_and_copy(x: In) -> tuple[Array, Array]:
    return np.sin(x), x.copy()


@pn.op(dtypes=pn.Float(), grad={"x": lambda g, y: g * y, "y": lambda g, x: g * x})
def scale_in_place(x: Annotated[Any, Input(write=True)], y: In) -> None:
    x *= y


def defined(grad, kernel=lambda x, y: x * x * y):
    args = [Arg("x", In), Arg("y", In)]
    return pn.op(OpDef("tests.square", args, kernel, grad=grad), replace=True)


def test_users_rules():
    x, y = pn.grad(lambda x, y: pn.sum(axpy(x, y, alpha=3)), (0, 1))(pn.ones(1), pn.ones((2, 4)))
    assert (x.tolist(), y.shape) == ([24], (2, 4))
    assert of_sum(lambda x: sine_and_copy(x)[0], [0.0]) == [1]
    with_constant_y = defined({"x": lambda g, x, y: 2 * g * x * y, "y": None})
    assert of_sum(lambda x: with_constant_y(x, x), [3]) == [18]
    values = np.array([0.5, 2.0], np.float32)
    pn.check_op(axpy, (values, values[:1], {"alpha": 2.0}))
    pn.check_op(scale_in_place, (values, values))


def test_check_op_finds_a_wrong_rule_and_bears_a_kink():
    values = np.array([0.0, 2.0], np.float32)
    with pytest.raises(AssertionError, match="the gradient for x gives a slope of") as caught:
        pn.check_op(
            defined({"x": lambda g, x, y: g * x * y, "y": lambda g, x: g * x * x}), (values, values)
        )
    assert "for y" not in str(caught.value)
    pn.check_op(
        defined({"x": lambda g, x: g * (x > 0)}, lambda x, y: x * (x.real > 0)), (values, values)
    )


@pytest.mark.parametrize(
    ("grad", "words"),
    [
        ({"z": None}, "'z', which is no input"),
        ({"x": 3}, "must be a function or None"),
        ({"x": lambda: 0}, "needs a parameter for the gradient"),
        ({"x": lambda g, outt: 0}, "takes outt, which the op does not have"),
        (lambda g: g, "grad must be"),
    ],
)
def test_a_rule_that_does_not_fit_its_op_is_refused_at_once(grad, words):
    with pytest.raises(pn.DefinitionError, match=words):
        defined(grad)


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (lambda x: x * 2, [1.0], r"real scalar, not the float32\[1\] from multiply at test_grad"),
        (lambda x: x * 1j, 1.0, r"real scalar, not the complex64\[\] from multiply"),
        (lambda x: x.item(), 1.0, "must be a Tensor, not 1.0, at test_grad"),
        (lambda x: (x, x), 1.0, "has_aux=True"),
        (pn.sum, {"n": 1}, r"argument 0\['n'\] is int64\[\], and only floats .* at test_grad"),
        (pn.sum, "x", "argument 0 must be a tensor of floats"),
        (lambda x: defined(None)(x, 1), 1.0, "square: it has no gradient rule for x.* test_grad"),
        (lambda x: defined({"x": lambda g: g.__imul__(2)})(x, 1), 1.0, "read-only"),
        (lambda x: defined({"x": lambda g: 1})(x, 1), 1.0, "test_grad.* for x must give a Tensor"),
        (
            lambda x: defined({"x": lambda g: g + pn.ones(2)})(x, 1),
            1.0,
            r"square: .* test_grad.* for x gives the shape \[2\], but x has \[\]",
        ),
        (
            lambda x: pn.sum(defined({"x": lambda g: pn.sum(g)})(x, 1)),
            np.ones(2),
            r"shape \[\], but x has",
        ),
        (lambda x: pn.sum(pn.linalg.svd(x).U), np.eye(3, 2), "(?s)full_matrices=False.*svd for x"),
    ],
)
def test_errors_name_the_op_the_argument_and_the_line(fn, x, words):
    with pytest.raises(pn.DispatchError, match=words):
        pn.grad(fn)(pn.asarray(x) if isinstance(x, list) else x)
    assert pn.grad(lambda x: x * x)(3.0).item() == 6


def test_an_op_with_no_rule_is_fine_where_no_gradient_comes():
    assert pn.grad(lambda x: (x * 2, defined(None)(x, x)), has_aux=True)(1.0)[0].item() == 2


def test_only_what_rules_name_is_saved():
    def chain(x):
        for _ in range(50):
            x = -(x + 1)
        return pn.sum(x)

    x = pn.ones(100_000)
    gc.collect()
    assert peak_of(lambda: pn.grad(chain)(x)) < 6 * 400_000


def test_dropout():
    x = pn.ones(10_000, dtype=pn.float16)
    out, pullback = pn.vjp(lambda x: pn.dropout(x, 0.2, pn.random.default_rng(0)), x)
    assert (set(out.tolist()), out.dtype) == ({0, 1.25}, pn.float16)
    assert pn.mean(out == 0).item() == pytest.approx(0.2, abs=0.02)
    assert pullback(x)[0].tolist() == out.tolist()
    assert pn.dropout(x, 1.0, pn.random.default_rng(0)).tolist() == [0] * 10_000
    assert pn.dropout(x, training=False) is x
    with pytest.raises(TypeError, match="dropout: generator must come from"):
        pn.dropout(x)


@pytest.mark.parametrize(
    "convert", [float, complex, math.exp, lambda x: np.zeros(1).__setitem__(..., x), "%f".__mod__]
)
def test_an_implicit_conversion_to_a_number_is_refused(convert, twice):
    with refused(TypeError, "would lose the gradient", "x.item()"):
        pn.grad(lambda x: (convert(x), x)[1])(1.0)
    constant = pn.asarray(1.0)
    assert pn.grad(lambda x: (convert(constant), x)[1])(1.0).item() == 1


def test_explicit_reads_and_steps_are_constants():
    def loss(x):
        assert f"{x:.1f}" == "2.5"
        return x * x.item() * int(x) * bool(x)

    assert pn.grad(loss)(2.5).item() == 5


def in_a_worker(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    "detour",
    [
        np.sum,
        math.exp,
        np.asarray,
        lambda w: pn.asarray([w]),
        lambda w: pn.Tensor([w]),
        lambda w: pn.Tensor(np.asarray(w)),
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: pn.leaky_relu(pn.asarray(-1), w),
    ],
)
def test_a_weight_that_a_worker_passes_to_other_code_cannot_come_back(detour):
    w = pn.Parameter(2.0)
    with refused(TypeError, "grad: at", "depends on a weight", "would be lost"):
        pn.grad(lambda: (w * in_a_worker(lambda: detour(w))).sum(), None, w)()


def test_a_thread_may_read_weights_explicitly_or_if_no_floats_follow():
    w = pn.Parameter(2.0)

    def loss(read, factor):
        in_a_worker(lambda: read(w))
        return (pn.Tensor(w) * factor).sum()

    assert pn.grad(loss, None, w)(pn.Tensor.numpy, 0.5).item() == 0.5
    assert pn.grad(loss, None, w)(np.asarray, np.array([3, 4])).item() == 7


def test_a_weight_cannot_come_back_from_a_worker_through_a_buffer_or_as_the_result():
    w, array = pn.Parameter([1.0, 2.0]), np.zeros(2, np.float32)
    buffer = pn.asarray(array)

    def through_a_buffer():
        in_a_worker(lambda: np.copyto(array, w))
        return (w * buffer).sum()

    for loss in (through_a_buffer, lambda: pn.Tensor(in_a_worker(lambda: np.sum(w)))):
        with refused(TypeError, "depends on a weight"):
            pn.grad(loss, None, w)()


def square_with(rule):
    def square(x: In) -> Array:
        return x * x

    return pn.op(square, infer=broadcast, grad={"x": rule}, replace=True)


def test_a_second_derivative_through_numpy_is_an_error():
    square, x = square_with(lambda g, x: g * pn.asarray(2 * x.numpy())), pn.asarray(3.0)
    assert pn.grad(square)(x).item() == 6
    with pytest.raises(TypeError, match=r"square calls numpy\(\).*second derivative"):
        pn.grad(pn.grad(square))(x)


def test_a_rule_may_export_constants_and_take_a_gradient_of_its_own():
    x = pn.asarray(3.0)
    masked = square_with(lambda g, x: 2 * g * x * pn.asarray(pn.stop_gradient(x).numpy() > 0))
    assert pn.grad(pn.grad(masked))(x).item() == 2
    nested = square_with(lambda g, x: g * pn.grad(lambda y: 2 * y * pn.asarray(y.numpy()))(x))
    assert pn.grad(nested)(x).item() == 6
