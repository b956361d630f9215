"""`pn.autocast(recipe=...)` on pynative's own ops."""

import json
import pickle

import numpy as np
import pytest
from recipe_cases import LINEAR_CASES, check_linear, generated, linear_inputs
from subprocesses import run_python

import pynative as pn
from ops.recipes import Quantization
from pynative.cli import main

X, WEIGHT = generated(0, 5, 40) / 8, generated(1, 7, 40) / 8


def q(x, name="mxfp4"):
    return pn.quantize(pn.asarray(x), name).numpy()


def under(recipe="mxfp4", dtype=pn.float32, **options):
    return pn.autocast(dtype, recipe=recipe, **options)


def recipes_of(calls):
    return {x.scope: {str(each) for each in x.quantizations.values()} for x in calls}


FORMS = {
    "linear": pn.linear,
    "matmul": lambda x, w: x @ w.T,
    "batched": lambda x, w: (x.reshape(2, -1, x.shape[1]) @ w.T).reshape(len(x), -1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "case"), LINEAR_CASES)
def test_a_layer_and_both_gradients(name, case, form):
    x, w, dy = linear_inputs(case)

    @under(name)
    def loss(x, w):
        y = FORMS[form](x, w)
        return pn.sum(y * dy), y

    (dx, dw), y = pn.grad(loss, (0, 1), has_aux=True)(pn.asarray(x), pn.Parameter(w))
    check_linear(case, y, dx, dw)


def test_operands_are_cast_then_quantised_and_only_the_result_is_rounded_again():
    bias = np.linspace(-1, 1, 7, dtype=np.float32)
    x, w, b = (each.astype(np.float16).astype(np.float32) for each in (X * 1.001, WEIGHT, bias))
    with under("fp8", pn.float16):
        y = pn.linear(X * 1.001, pn.Parameter(WEIGHT), bias)
        gradient = pn.grad(lambda b: pn.sum(pn.linear(X, WEIGHT, b)))(bias)
    expected = (q(x, "fp8") @ q(w, "fp8").T + b).astype(np.float16)
    assert y.dtype is pn.float16 and gradient.tolist() == [5] * 7
    np.testing.assert_array_equal(y.numpy(), expected)


def test_only_a_parameter_on_the_right_is_a_weight_whatever_ran_before():
    w, plain, x = pn.Parameter(WEIGHT.T.copy()), pn.Tensor(WEIGHT.T), pn.asarray(X)
    with under():
        for _ in range(40):
            np.testing.assert_allclose((x @ plain).numpy(), X @ WEIGHT.T, atol=1e-4)
            np.testing.assert_allclose((x @ w).numpy(), q(X) @ q(WEIGHT).T, atol=1e-4)
        np.testing.assert_allclose((w.T @ x.T).numpy(), WEIGHT @ X.T, atol=1e-4)
        np.testing.assert_allclose((x[0] @ w).numpy(), q(X[0]) @ q(WEIGHT).T, atol=1e-4)
        assert pn.linear(pn.arange(3), pn.eye(3, dtype=pn.int64) * 7).tolist() == [0, 7, 14]
        assert pn.linear(pn.asarray([5.1j]), pn.ones((1, 1))).item() == pytest.approx(5.1j)


def test_a_tiled_weight_is_quantised_in_its_logical_order():
    with under():
        y = pn.linear(X, pn.to_format(pn.Parameter(WEIGHT), "FRACTAL_NZ"))
    np.testing.assert_allclose(y.numpy(), q(X) @ q(WEIGHT).T, atol=1e-4)


def test_a_weight_is_quantised_once_for_each_view_and_again_after_a_write(monkeypatch):
    square = generated(3, 40, 40) / 8
    w, roles, call = pn.Parameter(square), [], Quantization.__call__
    expected = [q(X) @ q(each).T for each in (square, square.T, square + 1)]
    monkeypatch.setattr(Quantization, "__call__", lambda s, x: roles.append(s.role) or call(s, x))
    with under():
        found = [[pn.linear(X, w), pn.linear(X, w.T)] for _ in range(3)][-1]
        assert roles.count("weight") == 2
        w[...] += 1
        found.append(pn.linear(X, w))
    np.testing.assert_allclose(pn.stack(found).numpy(), expected, atol=1e-3)


def layers(*scopes):
    for name in scopes:
        with pn.scope(name):
            pn.linear(X, WEIGHT)


def test_the_first_pattern_wins_and_keep_float32_overrides_it():
    recipe = {"h.0.mlp": None, "h.0": "mxfp8", "*.attn": "nvfp4", "h": "mxfp4"}
    with under(recipe, keep_float32=["h.3"]), pn.record() as calls:
        layers("h.0.mlp.up", "h.0.attn", "h.1.attn.q", "h.2", "h.3.attn", "head")
    assert recipes_of(calls) == {
        "h.0.mlp.up": set(),
        "h.0.attn": {"mxfp8"},
        "h.1.attn.q": {"nvfp4"},
        "h.2": {"mxfp4"},
        "h.3.attn": set(),
        "head": set(),
    }
    assert "as the scope matches '*.attn'" in str(calls[2])


@pytest.mark.parametrize(
    ("options", "scopes", "words"),
    [
        ({}, [], "quantised nothing, since no linear layer ran"),
        ({"recipe": {"*": None}}, ["a"], "quantised nothing, since it keeps every layer"),
        ({"rules": {"linear": "float32"}}, ["a"], "quantised nothing"),
        ({"recipe": {"b": None, "a": "fp8"}}, ["a"], "'b' matched no layer.$"),
        ({"recipe": {"b": None, "*": "fp8"}}, ["a.b"], r"try '\*\.b'"),
        ({"recipe": {"*": "fp8", "a": None}}, ["a"], r"'a' has no effect, since '\*' is listed"),
    ],
)
def test_what_had_no_effect_is_reported_at_the_users_line(options, scopes, words):
    with pytest.warns(UserWarning, match=words) as caught, under(**options):
        layers(*scopes)
    assert [each.filename for each in caught] == [__file__]


def test_a_block_that_fails_gives_only_its_own_error():
    with pytest.raises(KeyError), under():
        raise KeyError


@pytest.mark.parametrize(
    ("dtype", "recipe", "words"),
    [
        (pn.float32, "mxfp5", "recipe must be 'fp8', "),
        (pn.float32, {"a": 4}, "recipe must be"),
        (pn.float32, {0: "fp8"}, "a pattern in recipe must be a string"),
        (None, "fp8", "a recipe needs a dtype"),
    ],
)
def test_bad_arguments(dtype, recipe, words):
    with pytest.raises(pn.DispatchError, match=f"autocast: {words}"):
        under(recipe, dtype)


def test_the_run_info_names_the_recipe_the_operand_and_the_axis(tmp_path):
    w = pn.Parameter(WEIGHT, name="w")
    with under("fp8", pn.float16), pn.record() as calls:
        pn.grad(lambda x: pn.sum(pn.linear(x, w)), weights=[w])(X)
    products = [each for each in calls if each.quantizations]
    assert [[(x.role, x.axis) for x in each.quantizations.values()] for each in products] == [
        [("input", 1), ("weight", 1)],
        [("gradient", 1), ("weight", 0)],
        [("gradient", 1), ("input", 0)],
    ]
    text = " ".join(products[0].render(ge=True).split())
    assert "-> fp8 mixed_precision: Parameter 'w', the weight, in e4m3 with one scale" in text
    assert "the gradient, in e5m2" in str(products[1])
    row = next(x for x in calls.casts() if (x.arg, str(x.target)) == ("weight", "fp8"))
    assert (row.bytes, row.note) == (WEIGHT.size, "can lose values: the weight, along axis 1")
    assert pickle.loads(pickle.dumps(row)) == row
    for suffix in ("html", "json"):
        calls.save(path := tmp_path / f"calls.{suffix}")
        assert "fp8" in path.read_text("utf-8")


def test_a_second_derivative_is_quantised_too():
    def slope(x):
        return pn.sum(pn.grad(lambda x: pn.sum(pn.linear(x, WEIGHT) ** 2))(x))

    with under(), pn.record() as calls:
        pn.grad(slope)(X)
    assert [len(x.quantizations) for x in calls if x.op_name in ("linear", "matmul")] == [2] * 4


@pytest.mark.parametrize("dtype", [pn.float32, pn.float16])
def test_no_audit_is_ok_and_the_recipes_error_is_no_finding(dtype):
    def model(x):
        return pn.linear(pn.tanh(pn.linear(x, WEIGHT)), WEIGHT[:, :7])

    with under(dtype=dtype):
        report = pn.audit(model, X)
    (gap,) = report.gaps
    assert not report.ok and report.culprit is None
    assert "mxfp4" in str(gap) and "pn.sensitivity" in str(gap)
    assert pickle.loads(pickle.dumps(report)).policy.recipe == "mxfp4"
    with pytest.warns(UserWarning), under(dtype=dtype):
        report = pn.audit(lambda x: pn.asarray(x) @ WEIGHT.T, X)
    assert not report.ok and "mxfp4 quantised nothing" in str(report)


@pytest.mark.parametrize(("of_input", "of_weight"), [(1e6, 1e-3), (1e3, 1e3)])
def test_an_audit_still_finds_an_overflow(of_input, of_weight):
    def model(x):
        with pn.scope("big"):
            h = pn.linear(x * of_input, WEIGHT * of_weight)
        return pn.linear(h.astype(pn.float32) / 1e6, WEIGHT[:, :7])

    with under("mxfp8", pn.float16):
        report = pn.audit(model, X)
    assert (report.culprit.kind, report.culprit.scope) == ("overflow", "big")
    assert "keep_float32=['big'], recipe='mxfp8')" in str(report)


def test_the_tuner_refuses_a_recipe():
    policy, weight = pn.autocast(pn.float32, recipe="mxfp4"), pn.Parameter(pn.ones((2, 2)))
    with policy, pytest.raises(pn.DispatchError, match="not the recipe that is open"):
        pn.tune_autocast(pn.linear, pn.linear(pn.ones(2), weight), weight)
    with pytest.raises(pn.DispatchError, match="opens its own autocast"):
        pn.tune_autocast(policy(pn.linear), pn.ones(2), weight)


def test_compare_names_the_recipe():
    pytest.importorskip("scipy")
    result = pn.compare(pn.linear, under()(pn.linear), X, WEIGHT)
    assert result.verdict == "different" and "the recipe mxfp4 moves the result" in str(result)


def test_explain_on_the_command_line(capsys):
    words = ["explain", "linear", "float32[2,?,64]", "float32[8,64]", "--recipe", "nvfp4"]
    assert main(words) == 0
    assert "the input, in e2m1 with blocks of 16 along axis 2" in capsys.readouterr().out
    assert main([*words, "--autocast", "float16", "--json"]) == 0
    casts = json.loads(capsys.readouterr().out)["casts"]
    assert [each["target"] for each in casts] == ["float16"] * 2 + ["nvfp4"] * 2
    assert main(["explain", "exp", "float32[2]", "--recipe", "fp8"]) == 0
    assert "quantised nothing" in capsys.readouterr().err
    assert main([*words, "--recipe", "fp8"]) == main([*words[:-1], "fp7"]) == 2


SCRIPT = """
import pynative as pn
for name in ("body", "head"):
    with pn.scope(name):
        print(pn.linear(pn.asarray([5.1]), pn.ones((1, 1))).item())
"""


@pytest.mark.parametrize(("command", "code"), [(["record"], 0), (["audit", "--check"], 1)])
def test_scripts_on_the_command_line(tmp_path, command, code):
    (tmp_path / "run.py").write_text(SCRIPT)
    options = ["--recipe", "mxfp4", "--recipe", "head=none", "--recipe", "tail=fp8"]
    done = run_python("-m", "pynative", *command, *options, "run.py", cwd=tmp_path)
    assert list(map(float, done.stdout.split()[:2])) == pytest.approx([6, 5.1])
    assert done.returncode == code and "mxfp4" in done.stdout
    assert done.stderr == f"pynative {command[0]}: the recipe's pattern 'tail' matched no layer.\n"
