"""`pn.compare` on pynative's own ops. tests/pytorch has the pairs of real models."""

import importlib.util
import inspect
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from subprocesses import run_python

import pynative as pn
from ops import Array, In, broadcast
from pynative.cli import main

pytest.importorskip("scipy")

STORED = Path(__file__).parents[1] / "data" / "run_1.safetensors"
RNG = np.random.default_rng(0)
X = pn.Tensor(RNG.standard_normal((6, 16), np.float32))
WEIGHTS = [RNG.standard_normal((16, 16), np.float32) / 4 for _ in range(3)]
W = [pn.Parameter(each, name=f"w{i}") for i, each in enumerate(WEIGHTS)]


def network(x, weights=W, scale=1.0, middle=lambda h: h):
    for i, weight in enumerate(weights):
        with pn.scope(f"layer{i}"):
            h = x @ weight
            h = middle(h * scale) if i == 1 else h
            x = x + pn.tanh(h)
    return x


def network_with(**options):
    return lambda x: network(x, **options)


def port(x, scale=1.0):
    """Other names, transposed weights and another formula for tanh."""
    for i, weight in enumerate(WEIGHTS):
        with pn.scope(f"block{i}"):
            h = pn.linear(x, weight.T.copy())
            h = h * scale if i == 1 else h
            x = 2 * pn.sigmoid(2 * h) + x - 1
    return x


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def saved(path, function, x=X):
    with pn.record(values=True) as calls:
        function(x)
    calls.save(path)
    return path


def test_the_verdicts_the_error_and_both_lines():
    assert pn.compare(network, network, X).verdict == "identical"
    correct = pn.compare(network, port, X)
    assert (correct.verdict, correct.ok, correct.resolution) == ("rounding", True, 1e-6)
    assert correct.culprit is None and "less than 1e-06 goes unseen" in str(correct)

    result = pn.compare(network, lambda x: port(x, 1.01), X)
    expected, found = network(X).numpy(), port(X, 1.01).numpy()
    assert result.error == pytest.approx(
        np.linalg.norm(found - expected) / np.linalg.norm(expected)
    )
    assert (result.verdict, result.ok, result.culprit.op_name) == ("different", False, "multiply")
    assert (result.culprit.scope, result.culprit.reference.scope) == ("block1", "layer1")
    assert result.culprit.location.line == line_of(port, "h * scale")
    assert f"multiply at {result.culprit.location}, in block1\n    > h = h * scale" in str(result)
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 9e-7, "rounding"), (1 + 2e-6, "different")])
def test_the_resolution_is_a_millionth(factor, verdict):
    assert pn.compare(network, lambda x: network(x) * factor, X).verdict == verdict


def test_a_bug_that_changes_no_bit_of_a_16_bit_run():
    with pn.autocast(pn.float16):
        assert network(X).tolist() == network(X, scale=1.0001).tolist()
        assert pn.compare(network, network_with(scale=1.0001), X).culprit.scope == "layer1"
        assert pn.compare(network, port, X).verdict == "rounding"


def test_each_side_has_its_own_arguments_and_the_same_random_numbers():
    def side(x, *, options):
        x += options.pop("shift") + random.random() + np.random.rand()  # noqa: NPY002
        return x

    before = X.tolist()
    assert pn.compare(side, side, X, options={"shift": 1}).verdict == "identical"
    assert X.tolist() == before


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda y: {"logits": y[None], "surplus": y.T},
        lambda y: y.numpy(),
        lambda y: y.tolist(),
        lambda y: pn.Tensor(y),
        lambda y: (pn.argmax(y), y, "text"),
    ],
)
def test_results_pair_in_order_however_they_are_wrapped(wrapped):
    assert pn.compare(network, lambda x: wrapped(network(x)), X).verdict == "identical"
    assert pn.compare(network, lambda x: wrapped(port(x, 1.01)), X).culprit.scope == "block1"


def test_results_with_the_same_names_pair_by_name():
    def both(**functions):
        return lambda x: {name: function(x) for name, function in functions.items()}

    reference = both(a=pn.sin, b=pn.cos)
    assert pn.compare(reference, both(b=pn.cos, c=pn.tan, a=pn.sin), X).verdict == "identical"
    assert pn.compare(reference, both(b=pn.sin, a=pn.cos), X).verdict == "different"
    assert pn.compare(reference, both(a=pn.sin, b=pn.argmax), X).verdict == "inconclusive"
    without = pn.compare(reference, both(a=pn.sin, b=lambda x: None), X)
    assert without.ok and "were not compared: b." in str(without)
    assert pn.compare(lambda x: (pn.argmax(x), -x), lambda x: (-x, pn.argmax(x), 1), X).ok


@pytest.mark.parametrize("factor", [0, 1])
def test_a_missing_gradient_is_a_difference_unless_it_is_zero(factor):
    def gradients(x):
        return list(pn.grad(lambda x, y: pn.sum(pn.sin(x) * factor + y * y), (0, 1))(x, x))

    result = pn.compare(gradients, lambda x: [None, gradients(x)[1]], X)
    assert ("[0] is a gradient in one run, but None in the candidate" in str(result)) == factor
    assert result.ok == (not factor)


def test_results_of_other_shapes():
    result = pn.compare(network, lambda x: network(x).reshape(16, 6), X)
    assert result.verdict == "different" and math.isnan(result.error)
    assert "[6, 16] in the reference, and [16, 6] in the candidate" in str(result)
    stand_in = pn.compare(network, lambda x: pn.argmax(network(x)[0] * 2), X)
    assert stand_in.verdict == "inconclusive"


def test_equal_tokens_alone_are_not_identical():
    def tokens(function):
        return lambda x: pn.argmax(function(x), axis=1).tolist()

    assert pn.compare(tokens(network), tokens(port), X).verdict == "rounding"
    result = pn.compare(tokens(network), tokens(lambda x: port(x, 1.001)), X)
    assert result.culprit.scope == "block1" and "last floating tensor" in str(result)
    other = pn.compare(tokens(network), lambda x: pn.argmin(network(x), axis=1), X)
    assert other.verdict == "different" and other.culprit.op_name == "argmin"


@pytest.mark.parametrize("nothing", [lambda x: None, lambda x: x[:0] * 2, lambda x: pn.arange(3)])
def test_a_run_with_no_floats_is_not_ok(nothing):
    assert "computed no floats" in str(pn.compare(nothing, nothing, X))


def test_wrong_tokens_are_traced_to_the_pass_that_chose_them():
    def generate(scale):
        def run(token):
            for _ in range(3):
                with pn.scope("embed"):
                    x = pn.embedding(pn.asarray([token]), W[0])
                logits = network(x, scale=scale)
                token = int(pn.argmax(logits))
            return logits

        return run

    assert pn.compare(generate(1), generate(-30), 3).culprit.scope == "layer1"


@pytest.mark.parametrize("is_used", [False, True])
def test_a_choice_that_rounding_has_flipped(is_used):
    def route(x):
        first = pn.argmax(pn.asarray([1.0, 1.0001]) * pn.abs(x[0, 0]).astype(pn.float32))
        rounded = pn.argmax((pn.asarray([1.0, 1.0001]) * (x[0, 0] * 0 + 1)).astype(pn.float16))
        return (x @ pn.stack(W)[rounded if is_used else first]) * (1 if is_used else 2)

    result = pn.compare(lambda x: x @ W[1], route, X)
    assert result.verdict == ("inconclusive" if is_used else "different")
    assert ("argmax at" in result.reason) == is_used


def test_a_bug_before_a_flipped_choice_is_still_a_bug():
    def chosen(scale, score):
        def run(x):
            scores = score(network(x, scale=scale)[0, 0] * 0 + pn.asarray([1.0, 1.0001]))
            return x @ pn.stack(W)[pn.argmax(scores)]

        return run

    def rounded(scores):
        return scores.astype(pn.float16)

    assert pn.compare(chosen(1, pn.exp), chosen(1, rounded), X).verdict == "inconclusive"

    def twice(scale):
        return lambda x: chosen(scale, rounded)(x) + network(x, scale=scale)

    result = pn.compare(twice(1), twice(1.01), X)
    assert (result.verdict, result.culprit.scope) == ("different", "layer1")


@pytest.mark.parametrize(("step", "verdict"), [(11, "rounding"), (1, "different")])
def test_a_cast_on_one_side_is_named_and_merged_positions_are_a_bug(step, verdict):
    def rotated(dtype):
        def run(x):
            positions = pn.arange(0, 3000, step).astype(dtype)
            return x[0] * pn.cos(positions.astype(pn.float32)[:, None] * 1e-3)

        return run

    result = pn.compare(rotated(pn.float32), rotated(pn.float16), X)
    assert result.verdict == verdict
    assert "Only the candidate rounds to float16, first in astype" in str(result)


def test_a_cast_of_an_argument_is_not_blamed():
    result = pn.compare(pn.sin, lambda x: pn.cos(x.astype(pn.float16)), X)
    assert result.culprit.op_name == "cos"


def test_a_wrong_weight_is_blamed_although_later_ops_match_within_its_rounding():
    def model(bias):
        def run(x):
            with pn.scope("first"):
                h = x + bias
            with pn.scope("second"):
                return (h + 100 * x) - 100 * x

        return run

    x, bias = X.astype(pn.float16), pn.Parameter(WEIGHTS[0][0] / 2, pn.float16)
    wrong = pn.Parameter(WEIGHTS[0][1] / 2, pn.float16)
    assert pn.compare(model(bias), model(wrong), x.astype(pn.float32) * 3).culprit.scope == "first"


def test_equal_formulas_with_an_overflow_are_different():
    def narrow(h):
        return (h * 1e5).astype(pn.float16).astype(pn.float32) / 1e5

    result = pn.compare(lambda x: x @ W[0], lambda x: narrow(x @ W[0]), X)
    assert result.verdict == "different" and "float16 puts an inf or a NaN" in result.reason
    assert result.culprit.op_name == "astype"


@pytest.mark.parametrize(("shift", "verdict"), [(1e3, "rounding"), (1e6, "different")])
def test_float32_may_lose_a_thousandth(shift, verdict):
    assert pn.compare(pn.tanh, lambda x: pn.tanh(x) + shift - shift, X).verdict == verdict


def test_nans_on_both_sides_prove_nothing():
    assert pn.compare(pn.log, pn.log, X).verdict == "inconclusive"
    assert pn.compare(pn.log, lambda x: pn.log(pn.abs(x)), X).verdict == "different"


@pytest.mark.parametrize("mask", [-math.inf, -1e4, -65504.0, -1e9, -3e38])
def test_a_mask_in_the_result_hides_no_bug(mask):
    def masked(function, value, k=0):
        return lambda x: pn.where(pn.tril(pn.ones((6, 16), dtype=pn.bool), k=k), function(x), value)

    reference = masked(network, -math.inf)
    assert pn.compare(reference, masked(port, mask), X).ok
    assert not pn.compare(reference, masked(port, mask, k=1), X).ok
    assert not pn.compare(masked(port, mask), masked(lambda x: port(x, 1.001), mask), X).ok


def test_large_negative_results_are_no_mask():
    assert not pn.compare(lambda x: x - 2e4 * (x > 0), lambda x: x - 3e4 * (x > 0), X).ok
    for values in ([-120.0, -3000, -9950, -9960], [-120.0, -30, -20, -9950]):
        x = pn.asarray(values)
        assert not pn.compare(pn.positive, lambda x: pn.where(x < -9000, x - 50, x), x).ok


def test_a_tensor_of_masks_clears_nothing():
    def with_masks(scale):
        return lambda x: pn.maximum((y := network(x, scale=scale)), y - 1e9) + 0 * (y - 1e9)

    assert pn.compare(with_masks(1), with_masks(1.01), X).culprit.scope == "layer1"


def test_fused_and_split_weights_have_counterparts():
    fused = pn.Parameter(np.concatenate(WEIGHTS[:2], axis=1).T, name="fused")
    table = pn.Parameter(WEIGHTS[2] * 3, name="table")

    def separate(x):
        return pn.tanh(x @ W[0]) * (x @ W[1])

    def together(x):
        first, second = pn.split(pn.linear(x, fused), 2, axis=1)
        return pn.tanh(first) * second

    for sides in [(separate, together), (together, separate)]:
        assert pn.compare(*sides, X).resolution == 1e-6
    result = pn.compare(lambda x: separate(x) @ W[2], lambda x: together(x) @ table / 3, X)
    assert (result.verdict, result.resolution) == ("rounding", 1e-5)
    assert "no exact counterpart: w2." in str(result) and "counterpart: table." in str(result)


def test_a_narrower_copy_is_checked_at_full_resolution():
    halves = [pn.Parameter(each, pn.float16) for each in WEIGHTS]

    def candidate(scale):
        return lambda x: network(x.astype(pn.float16), halves, scale)

    result = pn.compare(network, candidate(1), X)
    assert (result.verdict, result.resolution) == ("rounding", 1e-6) and result.error > 1e-4
    assert "reference's weights were rounded to float16" in str(result)
    assert pn.compare(network, candidate(1.0001), X).culprit.scope == "layer1"

    swapped = pn.compare(candidate(1.0001), network, X)
    assert swapped.verdict == "rounding" and 2**-10 <= swapped.resolution < 0.01
    assert "make the wider run the reference" in str(swapped)


def test_item_and_a_kernel_with_no_float64_widen_the_resolution():
    @pn.op(infer=broadcast, dtypes=(pn.float16, pn.float32), replace=True)
    def narrow_only(x: In) -> Array:
        return x + 0

    @pn.op(infer=broadcast, replace=True)
    def rounds_inside(x: In) -> Array:
        return x.astype(np.float32).astype(x.dtype)

    def through_item(h):
        return h / (peak := h.max()) * peak.item()

    with pn.autocast(pn.float16):
        for middle, words, least in [
            (through_item, "Python reads a rounded value at", 2**-10),
            (narrow_only, "cannot be repeated in float64", 2**-10),
            (rounds_inside, "may round inside", 1e-5),
        ]:
            result = pn.compare(network, network_with(middle=middle), X)
            assert result.ok and least <= result.resolution < 10 * least and words in str(result)


def written_by_numpy(h):
    h.numpy()[0] *= 1 + 1e-7
    return h


def in_a_thread(h):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(pn.multiply, h, 1).result()


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: pn.asarray(h.numpy() * 1),
        lambda h: pn.Tensor(h.tolist()),
        lambda h: h * np.ones_like(h.numpy() * 2) * 0 + h.numpy().copy(),
        written_by_numpy,
        in_a_thread,
    ],
)
def test_values_that_pass_out_of_sight_are_never_ok(middle):
    result = pn.compare(network, network_with(middle=middle), X)
    assert result.verdict == "inconclusive" and "out of sight" in result.reason
    assert pn.compare(network, network_with(middle=middle, scale=1.1), X).verdict == "different"


def test_a_result_from_numpy_is_never_ok_but_logging_is_harmless():
    assert pn.compare(pn.tanh, lambda x: np.tanh(x.numpy()), X).verdict == "inconclusive"
    through_numpy = pn.compare(pn.tanh, lambda x: pn.asarray(np.tanh(x.numpy())) * 1, X)
    assert through_numpy.verdict == "inconclusive"
    assert pn.compare(network, lambda x: network(pn.Tensor(x.numpy())), X).verdict == "identical"
    assert pn.compare(pn.tanh, lambda x: np.sin(x.numpy()), X).verdict == "different"
    assert pn.compare(network, network_with(middle=lambda h: (h.numpy(), h)[1]), X).ok


def test_a_side_that_raises():
    with pytest.raises(ZeroDivisionError) as caught:
        pn.compare(network, lambda x: 1 / 0, X)
    assert "the candidate raised" in caught.value.__notes__[0]
    with pytest.raises(TypeError, match="reference must be a function"):
        pn.compare(X, network)
    with pytest.raises(TypeError, match="a copy of the arguments"):
        pn.compare(sum, sum, (each for each in "ab"))


@pytest.mark.parametrize("size", [5, 100])
def test_writes_into_a_buffer(size):
    def filled(scale):
        def run(x):
            rows = pn.zeros((size, 16))
            for i in range(size):
                with pn.scope(f"row{i}"):
                    rows[i] = pn.sin(x[0] * (i + 1)) * (scale if i == 2 else 1)
            return rows

        return run

    def whole(x):
        return pn.sin(x[0] * pn.arange(1, size + 1)[:, None])

    assert pn.compare(whole, filled(1), X).ok
    assert pn.compare(whole, filled(1.01), X).culprit.scope == "row2"


def test_floats_that_are_made_from_integers_are_exact():
    def angles(positions):
        return lambda x: x * pn.sin(1000 * (positions / 3))

    assert pn.compare(angles(pn.arange(16)), angles(pn.arange(16.0)), X).resolution == 1e-6
    made_inside = [lambda x, n=n: angles(pn.arange(n))(x) for n in (16, 16.0)]
    assert pn.compare(*made_inside, X).verdict == "identical"


def test_gradients_and_one_that_is_zero_in_theory():
    def gradients(function):
        def loss(x, shift):
            return pn.sum(pn.softmax(function(x) + shift) ** 2)

        return lambda x: pn.grad(loss, (0, 1))(x, pn.asarray(0.5))

    assert pn.compare(gradients(network), gradients(port), X).verdict == "rounding"
    detached = network_with(middle=pn.stop_gradient)
    result = pn.compare(gradients(network), gradients(detached), X)
    assert result.verdict == "different" and result.culprit.is_backward


def test_a_matrix_that_is_widened_in_blocks():
    weight = pn.Parameter(RNG.standard_normal((270_000, 16), np.float32))
    bias, x = pn.Parameter(RNG.standard_normal(270_000, np.float32)), X[:2]
    assert pn.compare(lambda x: pn.linear(x, weight, bias), lambda x: x @ weight.T + bias, x).ok
    assert pn.compare(lambda x: pn.linear(x, weight), lambda x: (weight @ x.T).T, x).ok


@pytest.mark.parametrize("scale", [1, 1.001])
def test_saved_runs_give_the_verdict_of_a_live_comparison(tmp_path, scale):
    pytest.importorskip("safetensors")
    x = pn.Tensor(RNG.standard_normal((5000, 16), np.float32))  # Its result is saved compressed.
    sides = network, lambda x: port(x, scale)
    paths = [saved(tmp_path / f"{i}.safetensors", side, x) for i, side in enumerate(sides)]
    live = pn.compare(*sides, x)
    for result in (pn.compare(*paths), pn.compare(str(paths[0]), sides[1], x)):
        assert (result.verdict, result.culprit) == (live.verdict, live.culprit)
        assert result.error == pytest.approx(live.error, rel=0.02)


def test_what_serves_as_the_result_of_a_recording(tmp_path):
    pytest.importorskip("safetensors")

    def verdict(reference, candidate):
        paths = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
        return pn.compare(*map(saved, paths, (reference, candidate))).verdict

    signs = pn.asarray([[1.0]] * 5 + [[-1.0]])
    assert verdict(lambda x: network(x)[0], lambda x: (network(x) * signs)[0]) == "different"
    assert verdict(lambda x: network(x)[0], lambda x: network(x)[1]) == "different"
    assert verdict(lambda x: network(x[:2]), lambda x: network(x)[:2]) in ("identical", "rounding")
    assert verdict(lambda x: (network(x), -x), lambda x: (port(x, 2), -x)) != "identical"
    assert verdict(lambda x: (network(x), -x), lambda x: (-network(x), -x)) == "different"

    def two_heads(x):
        return x @ W[0], x @ W[1]

    assert verdict(two_heads, two_heads) == "inconclusive"
    assert pn.compare(*[lambda x: pn.argmax(two_heads(x)[1])] * 2, X).ok


def test_the_first_version_of_a_saved_run_opens():
    """`network(X)` wrote it."""
    pytest.importorskip("safetensors")
    assert pn.compare(STORED, port, X).ok
    assert pn.compare(STORED, lambda x: port(x, 1.01), X).culprit.reference.scope == "layer1"


def test_a_recording_with_values_is_still_a_recording(tmp_path):
    pytest.importorskip("safetensors")
    path = tmp_path / "run.safetensors"
    with pytest.raises(KeyError), pn.record(values=True) as calls:
        calls.why(network(X))
        raise KeyError
    assert len(calls.filter("tanh")) == 3
    calls.save(path)
    assert "the candidate ended with an error" in str(pn.compare(STORED, path))
    with pytest.raises(ValueError, match=r"values=True"):
        calls[:3].save(path)
    with pytest.raises(ValueError, match=r"pn\.torch\.wrap"):
        saved(path, lambda x: None)


def test_a_bad_file_is_named_as_what_it_is(tmp_path):
    pytest.importorskip("safetensors")
    data, path = STORED.read_bytes(), tmp_path / "run.safetensors"
    pn.save({"w": X}, path)
    for content, words in [
        (path.read_bytes(), "not a saved run"),
        (data[:-10], "cut short"),
        (b"", "cut short"),
        (pickle.dumps([1]), "a pickle"),
        (data[:-900] + bytes([data[-900] ^ 1]) + data[-899:], "checksum"),
        (data.replace(b'"version":"1"', b'"version":"2"'), "newer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(pn.DispatchError, match=f"run.safetensors.*{words}"):
            pn.compare(STORED, path)
    with pytest.raises(FileNotFoundError):
        pn.compare(STORED, tmp_path / "missing.safetensors")


@pytest.mark.parametrize("package", ["scipy", "safetensors"])
def test_a_missing_package_names_the_extra(package, monkeypatch):
    def find_spec(name):
        return None if name == package else importlib.util.find_spec(name)

    monkeypatch.setattr("pynative.precision.comparing.sides.find_spec", find_spec)
    with pytest.raises(ImportError, match=f"needs {package}.*compare extra"):
        pn.compare(STORED, STORED)


SCRIPT = """
import sys, numpy as np, pynative as pn
rng = np.random.default_rng(0)
x, w = pn.asarray(rng.standard_normal((4, 8))), pn.Parameter(rng.standard_normal((8, 8)))
print(pn.tanh(pn.layer_norm(x @ w, eps=float(sys.argv[1]))))
"""


def test_the_command_line(tmp_path, capsys, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(tmp_path)
    Path("run.py").write_text(SCRIPT)
    for name, eps in [("a", "1e-5"), ("b", "1e-3")]:
        command = ["record", "--values", "-o", f"{name}.safetensors", "run.py", eps]
        assert run_python("-m", "pynative", *command, cwd=tmp_path).returncode == 0
    assert main(["compare", "a.safetensors", "a.safetensors"]) == 0
    assert main(["compare", "a.safetensors", "b.safetensors"]) == 1
    assert "Candidate: layer_norm at run.py:5" in capsys.readouterr().out
    assert main(["compare", "a.safetensors", "run.py"]) == 2
    assert capsys.readouterr().err.startswith("pynative compare: run.py")
    assert main(["record", "--values", "run.py"]) == 2
    assert "--values and -o FILE.safetensors need each other" in capsys.readouterr().err
