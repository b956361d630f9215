"""`pn.sensitivity` on pynative's own ops. tests/pytorch has torch's modules and real models."""

import pickle
import sys

import numpy as np
import pytest

import pynative as pn
from pynative.return_types import LayerShare, Sensitivity

RNG = np.random.default_rng(0)
X = pn.Tensor(RNG.standard_normal((512, 32), np.float32))
GAINS = {"a": 0.2, "b": 1.0, "c": 0.5}
W = {name: pn.Parameter(RNG.standard_normal((32, 32), np.float32) / 6) for name in GAINS}


def model(x):
    for name, gain in GAINS.items():
        with pn.scope(name):
            h = x @ W[name] if name == "a" else pn.linear(x, W[name])
            h *= gain
            x = x + pn.tanh(h)
    return x


def with_logits(x):
    return {"hidden": x, "logits": 2 * model(x)}


def distance(metric, recipe):
    clean = model(X).numpy().astype(float)
    with pn.autocast(pn.float32, recipe=recipe):
        found = model(X).numpy().astype(float)
    if metric == "l2":
        return np.linalg.norm(found - clean) / np.linalg.norm(clean)
    p, q = (np.exp(2 * x) / np.exp(2 * x).sum(1, keepdims=True) for x in (clean, found))
    return (p * np.log(p / q)).sum(1).mean()


@pytest.mark.parametrize(("fn", "metric", "power"), [(model, "l2", 2), (with_logits, "kl", 1)])
def test_the_total_is_measured_and_a_share_is_the_damage_of_that_layer_alone(fn, metric, power):
    table = pn.sensitivity(fn, X, recipe="mxfp6")
    assert (table.metric, table.total) == (metric, pytest.approx(distance(metric, "mxfp6"), 1e-4))
    alone = {name: distance(metric, {name: "mxfp6"}) ** power for name in GAINS}
    expected = {name: each / sum(alone.values()) for name, each in alone.items()}
    assert {each.scope: each.share for each in table.layers} == pytest.approx(expected, rel=0.2)
    assert [each.scope for each in table.layers] == ["b", "c", "a"]
    assert all(each.weight + each.input == pytest.approx(each.share) for each in table.layers)
    assert pickle.loads(pickle.dumps(table)) == table


def test_a_share_is_split_into_weight_and_input():
    exact_x, exact_w = (pn.quantize(each, "mxfp4") for each in (X, W["a"]))
    (of_weight,) = pn.sensitivity(pn.linear, exact_x, W["a"], recipe="mxfp4").layers
    (of_input,) = pn.sensitivity(pn.linear, X, exact_w, recipe="mxfp4").layers
    assert (of_weight.weight, of_weight.input, of_input.weight, of_input.input) == (1, 0, 0, 1)
    exact = pn.sensitivity(pn.linear, exact_x, exact_w, recipe="mxfp4")
    assert (exact.total, exact.layers[0].share) == (0, 0)
    assert exact.plan(bits=9) == {"": "mxfp8"}


def test_a_tiny_divergence_is_accurate():
    def logits(x):
        return {"logits": pn.linear(x, W["a"]) * 1e-4}

    with pn.autocast(pn.float32, recipe="mxfp8"):
        quantized = logits(X)["logits"]
    errors = (quantized - logits(X)["logits"]).numpy().astype(np.float64)
    expected = errors.var(-1).mean() / 2  # For nearly uniform probabilities.
    total = pn.sensitivity(logits, X, recipe="mxfp8").total
    assert total == pytest.approx(expected, rel=0.01, abs=0)


def test_every_column_of_a_wide_layer_counts():
    def two_heads(x):
        with pn.scope("narrow"):
            first = pn.linear(x, W["a"])
        with pn.scope("wide"):
            return first, pn.linear(x, pn.concat([pn.zeros((2040, X.shape[1])), W["a"]]))

    narrow, wide = pn.sensitivity(two_heads, X, recipe="mxfp4").layers
    assert wide.weight == pytest.approx(narrow.weight, rel=0.3)


def test_a_single_row_gets_more_backward_passes():
    def two_heads(x):
        with pn.scope("first"):
            first = pn.linear(x, W["a"])
        with pn.scope("second"):
            return first, pn.linear(x, W["a"])

    for row in X[:8]:
        assert pn.sensitivity(two_heads, row, recipe="mxfp4").layers[0].share < 0.65


def test_tokens_that_both_runs_mask_do_not_count():
    def masked(x):
        return {"logits": pn.concat([2 * model(x), pn.full((len(x), 3), -pn.inf)], axis=1)}

    total = pn.sensitivity(masked, X, recipe="mxfp4").total
    assert total == pytest.approx(distance("kl", "mxfp4"), 1e-4)


def test_both_passes_draw_the_same_random_numbers():
    def noisy(x):
        return pn.linear(x, W["a"]) + np.random.rand()  # noqa: NPY002

    assert pn.sensitivity(noisy, X, recipe="mxfp8").total < 0.05


@pytest.mark.parametrize("shape", [(-1, 1), (4, 8, 16, 32)])
def test_scores_and_images_are_measured_by_l2_although_they_are_called_logits(shape):
    table = pn.sensitivity(lambda: {"logits": model(X).reshape(shape)}, recipe="mxfp4")
    assert table.metric == "l2"
    assert table.total == pytest.approx(pn.sensitivity(model, X, recipe="mxfp4").total)


@pytest.mark.parametrize("mask", [-1e4, -3e38, -np.inf])
def test_a_mask_does_not_hide_the_l2_error(mask):
    table = pn.sensitivity(lambda: pn.where(pn.arange(32) < 24, model(X), mask), recipe="mxfp4")
    unmasked = pn.sensitivity(lambda: model(X)[:, :24], recipe="mxfp4")
    assert table.total == pytest.approx(unmasked.total)


@pytest.mark.parametrize("key", ["logits", "values"])
@pytest.mark.parametrize(("noise", "is_noted"), [(0, False), (0.1, False), (1, True)])
def test_a_total_that_the_layers_do_not_explain_is_noted(key, noise, is_noted):
    rng = np.random.default_rng(0)
    table = pn.sensitivity(
        lambda: {key: model(X) + noise * rng.standard_normal(X.shape, np.float32)}, recipe="mxfp4"
    )
    assert ("explain little of the total" in str(table)) == is_noted


def test_writes_are_rolled_back_and_parameters_among_the_arguments_are_not_copied():
    x, seen = X.copy(), []

    def doubling(weights):
        seen.append(weights["a"])
        x[...] *= 2
        return model(x)

    table = pn.sensitivity(doubling, W, recipe="mxfp4")
    assert table.total == pn.sensitivity(model, X * 2, recipe="mxfp4").total
    assert pn.all(x == X) and all(each is W["a"] for each in seen)


def test_the_table_lists_what_it_left_out_and_keeps_names_as_text():
    left = pn.Parameter(np.eye(512, dtype=np.float32), name="left")

    def fn(x):
        with pn.scope("<unused>"):
            pn.linear(x, W["a"])
        return left @ model(x)

    table = pn.sensitivity(fn, X, recipe={"c": None, "d": None, "*": "nvfp4"})
    assert [each.scope for each in table.layers] == ["b", "a", "<unused>"]
    for text in (str(table), table._repr_html_().replace("&#x27;", "'")):
        assert "no recipe: c." in text and "left out: left (matmul)." in text
        assert "'d' matched no layer" in text and "share counts as 0: " in text
    assert "<unused>" not in table._repr_html_()
    assert str(table).splitlines()[2].split()[:3] == ["b", "nvfp4", "1,024"]


def table_of(*rows, kept=()):
    layers = [LayerShare(scope, share, share, 0, name, size) for scope, share, name, size in rows]
    return Sensitivity(1.0, "kl", tuple(layers), kept)


@pytest.mark.parametrize(
    ("bits", "expected"),
    [
        (4.25, "444"),
        (4.65, "448"),
        (5.5, "448"),
        (5.85, "488"),
        (8.24, "488"),
        (8.25, "888"),
        (9.1, "88N"),
        (16, "NNN"),
    ],
)
def test_a_plan_raises_layers_by_share_for_each_added_bit(bits, expected):
    table = table_of(("a", 0.5, "mxfp4", 60), ("b", 0.3, "mxfp4", 30), ("c", 0.2, "mxfp4", 10))
    names = {"4": "mxfp4", "8": "mxfp8", "N": None}
    assert table.plan(bits=bits) == dict(zip("abc", map(names.get, expected), strict=True))


def test_a_plan_skips_a_layer_that_does_not_fit_and_refuses_too_few_bits():
    table = table_of(("a", 0.99, "fp8", 90), ("b", 0.01, "fp8", 10))
    assert table.plan(bits=9) == {"a": "fp8", "b": None}
    for bits in (7.9, float("nan"), "9"):
        with pytest.raises(pn.DispatchError, match=r"plan: .*bits"):
            table.plan(bits=bits)


def test_a_plan_gives_each_layer_its_own_recipe_even_inside_another_scope():
    rows = [("a", 0.9, "mxfp4", 1), ("a.b[0]", 0.1, "mxfp4", 1)]
    plan = table_of(*rows, kept=("a.b[0].c",)).plan(bits=6.5)
    with pn.autocast(pn.float32, recipe=plan), pn.record() as calls:
        for name in ("a", "a.b[0]", "a.b[0].c"):
            with pn.scope(name):
                pn.linear(X, W["a"])
    assert [str(each.quantizations.get("x")) for each in calls] == ["mxfp8", "mxfp4", "None"]


def test_a_long_table_prints_its_worst_layers():
    table = table_of(*((f"layer{i}", 0.04, "fp8", 1) for i in range(25)))
    assert "The other 5 layers in .layers share 20.0%." in str(table)
    assert "layer24" in table._repr_html_() and "layer24" not in str(table)


def growing():
    rows = []
    return lambda x: (rows.append(0), model(x)[: len(rows)])[1]


@pytest.mark.parametrize(
    ("fn", "recipe", "words"),
    [
        (model, "int4", "recipe must be"),
        (pn.tanh, "fp8", "no linear layer ran"),
        (model, {"*": None}, "keeps every layer"),
        (lambda x: pn.argmax(model(x)), "fp8", "must return floating tensors"),
        (lambda x: pn.stop_gradient(model(x)), "fp8", "no gradient flows"),
        (lambda x: pn.log(model(x)), "fp8", "an inf or a NaN"),
        (lambda x: pn.sqrt(model(x) * 0), "fp8", "gradient at .* not finite"),
        (growing(), "fp8", "other shapes on its second call"),
    ],
)
def test_errors(fn, recipe, words):
    with pytest.raises(pn.DispatchError, match=f"sensitivity: .*{words}"):
        pn.sensitivity(fn, X, recipe=recipe)


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    pn.sensitivity(model, X, recipe="fp8")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    pn.sensitivity(model, X, recipe="fp8")
    assert capsys.readouterr().err.endswith("sensitivity: backward pass 2 of 2\r\x1b[K")
