"""Recipes and `pn.sensitivity` on unmodified torch models."""

import contextlib
import copy

import numpy as np
import pytest
import recipes_gpt2
import torch
import transformers
from recipe_cases import LINEAR_CASES, check_linear, generated, linear_inputs
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pynative as pn
from ops.recipes import Quantization

X, WEIGHT = (torch.from_numpy(each / 8) for each in (generated(0, 6, 40), generated(1, 7, 40)))


def under(recipe="mxfp4", dtype=pn.float32, **options):
    return pn.autocast(dtype, recipe=recipe, **options)


def q(x, name="mxfp4"):
    return torch.from_numpy(pn.quantize(pn.asarray(x.detach().float().numpy()), name).numpy())


def linear_with(weight, bias=False):
    layer = nn.Linear(*weight.shape[::-1], bias=bias)
    layer.weight.data = weight.clone()
    return layer


FORMS = {
    "Linear": lambda layer, x: layer(x),
    "batched": lambda layer, x: layer(x.view(2, -1, x.shape[1])).flatten(0, 1),
    "matmul": lambda layer, x: (x[None] @ layer.weight.T)[0],
    "mm": lambda layer, x: x.mm(layer.weight.t()).mul_(1),
    "addmm": lambda layer, x: torch.addmm(x[:1, :1] * 0, x, layer.weight.T, alpha=2, beta=3) / 2,
}


@pytest.mark.parametrize("is_inside", [False, True], ids=["backward outside", "backward inside"])
@pytest.mark.parametrize(
    ("name", "case", "form"),
    [
        pytest.param(*each.values, form, id=f"{each.id}, {form}")
        for each in LINEAR_CASES
        for form in (FORMS if each.values[0] == "fp8" else ["Linear"])
    ],
)
def test_a_layer_and_both_gradients(name, case, form, is_inside):
    x, w, dy = map(torch.from_numpy, linear_inputs(case))
    layer = linear_with(w)

    def step():
        y = FORMS[form](layer, x.requires_grad_())
        if is_inside:
            y.backward(dy)
        return y

    with under(name):
        y = pn.torch.wrap(layer, step)()
    if not is_inside:
        y.backward(dy)
    check_linear(case, y.detach(), x.grad, layer.weight.grad)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_operands_are_cast_then_quantised_and_only_the_result_is_rounded_again(name, mode):
    layer, dtype = linear_with(WEIGHT * 1.001, bias=True), getattr(torch, name)
    x, w, bias = (each.to(dtype).float() for each in (X * 1.001, layer.weight, layer.bias))
    expected = torch.addmm(bias, q(x, "fp8"), q(w, "fp8").T).to(dtype)
    with under("fp8", name), mode():
        y = pn.torch.wrap(layer)(X * 1.001)
        assert torch.equal(pn.torch.wrap(layer)(X[0] * 0), bias.to(dtype))
    torch.testing.assert_close(y, expected)
    if y.requires_grad:
        y.sum().backward()
        assert layer.bias.grad.tolist() == [6] * 7 and layer.weight.grad.dtype is torch.float32


def test_the_factors_of_addmm_and_a_bias_of_any_shape():
    w, bias = nn.Parameter(WEIGHT.clone()), torch.randn(2, 1, 7, requires_grad=True)
    with under():
        scaled = pn.torch.wrap(None, lambda: torch.addmm(bias[0], X, w.T, alpha=2, beta=3))()
        batched = pn.torch.wrap(None, functional.linear)(X.view(2, 3, 40), w, bias)
    product = q(X) @ q(w).T
    torch.testing.assert_close(scaled, 2 * product + 3 * bias[0])
    torch.testing.assert_close(batched, product.view(2, 3, 7) + bias)
    (scaled.sum() + batched.sum()).backward()
    assert bias.grad[:, 0, 0].tolist() == [3 * 6 + 3, 3]


def by_optimizer(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()


WRITES = {
    "optimizer": by_optimizer,
    "detach": lambda w: w.detach().mul_(3),
    "one element of data": lambda w: w.data[6, 39].add_(1),
    "permuted data": lambda w: w.data.copy_(w.data.roll(16, 1)),
    "replaced data": lambda w: setattr(w, "data", -w.data),
    "numpy": lambda w: np.negative(w.detach().numpy(), out=w.detach().numpy()),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("x", [X, X[:1]], ids=["several tokens", "one token"])
def test_a_cached_weight_is_never_stale(write, is_inside, x, monkeypatch):
    layer, roles, call = linear_with(WEIGHT), [], Quantization.__call__
    monkeypatch.setattr(Quantization, "__call__", lambda s, x: roles.append(s.role) or call(s, x))
    forward = layer if is_inside else pn.torch.wrap(layer)

    def run():
        before = [forward(x) for _ in range(3)][-1]
        WRITES[write](layer.weight)
        return before, forward(x)

    with under():
        before, after = pn.torch.wrap(layer, run)() if is_inside else run()
    assert roles.count("weight") == 2
    torch.testing.assert_close(before, q(x) @ q(WEIGHT).T)
    torch.testing.assert_close(after, q(x) @ q(layer.weight).T)


@pytest.mark.parametrize("name", ["fp8", "fp8_row", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("form", ["Linear", "addmm"])
def test_one_token_and_its_gradient_between_calls_on_several(name, form):
    layer, x = linear_with(WEIGHT * 1.37, bias=form == "Linear"), X[:1].clone().requires_grad_()
    forward, dy = pn.torch.wrap(layer, lambda x: FORMS[form](layer, x)), torch.ones(1, 7)
    with under(name):
        first, y, last = forward(X), forward(x), forward(X)
        y.backward(dy)
    bias = 0 if layer.bias is None else layer.bias
    torch.testing.assert_close(y, q(x, name) @ q(layer.weight, name).T + bias)
    torch.testing.assert_close(x.grad, q(dy, name) @ q(layer.weight.T, name).T)
    assert torch.equal(first, last)


def test_observers_see_one_call_for_each_product():
    model = nn.Sequential(linear_with(WEIGHT, bias=True))
    with under("fp8_block", pn.bfloat16), pn.record() as calls:
        pn.torch.wrap(model, lambda x: model(x).sum().backward())(X.clone().requires_grad_())
    products = [each for each in calls if "mm" in each.op_name]
    assert [[(x.role, x.axis) for x in each.quantizations.values()] for each in products] == [
        [("input", 1), ("weight", 0)],
        [("gradient", 1), ("weight", 0)],
        [("input", 1), ("gradient", 0)],
    ]
    assert {each.scope for each in products} == {"0"}
    assert "can lose values: the gradient, along axis 0" in str(calls.casts())
    assert [str(x.target) for x in products[0].casts] == ["bfloat16"] * 3 + ["fp8_block"] * 2
    assert "Parameter '0.weight', the weight, in e4m3 with tiles of 128x128" in str(products[0])


def test_the_fused_encoder_hides_no_layer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    with under({"linear2": None, "*": "mxfp8"}), torch.no_grad(), pn.record() as calls:
        pn.torch.wrap(layer)(torch.randn(2, 5, 32))
    assert [x.scope for x in calls if x.quantizations] == ["self_attn", "self_attn", "linear1"]
    assert not torch.overrides.has_torch_function([X])


# Torch 2.9 reopens CUDA's autocast for the second run, even if every tensor is on the CPU.
@pytest.mark.filterwarnings("ignore:User provided device_type of 'cuda'")
@pytest.mark.parametrize("backward", ["inside", "outside", "in another wrapped call"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "policy",
    [
        under({"outer.2": None, "*": "mxfp4"}),
        under(dtype=pn.bfloat16),
        pn.autocast(pn.float16, keep_float32=["outer.2"]),
    ],
    ids=repr,
)
def test_a_checkpoint_repeats_the_policy(policy, reentrant, backward):
    model = nn.Sequential(linear_with(WEIGHT), nn.Softmax(1), nn.Linear(7, 3))

    def gradients(forward, backward):
        def step():
            with policy, pn.scope("outer"):
                loss = forward(X.clone().requires_grad_()).float().square().sum()
                if backward == "inside":
                    loss.backward()
            return loss

        model.zero_grad()
        loss = pn.torch.wrap(model, step)()
        if backward != "inside":
            (loss.backward if backward == "outside" else pn.torch.wrap(None, loss.backward))()
        return [each.grad for each in model.parameters()]

    found = gradients(lambda x: checkpoint(model, x, use_reentrant=reentrant), backward)
    assert all(map(torch.equal, found, gradients(model, backward)))
    assert not torch.is_autocast_enabled("cuda")


WEIGHT_FORMS = {
    "view": lambda w: w.T,
    "cast": lambda w: w.to(torch.bfloat16).T,
    "contiguous": lambda w: w.T.contiguous(),
    "detached": lambda w: w.detach().T,
    "part": lambda w: w.chunk(1)[0].T,
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("form", WEIGHT_FORMS)
def test_a_view_or_a_copy_of_a_parameter_is_a_weight(form, mode):
    with mode(), under(dtype=pn.bfloat16):
        w = nn.Parameter(WEIGHT.clone())
        y = pn.torch.wrap(None, lambda: X @ WEIGHT_FORMS[form](w))()
    torch.testing.assert_close(y, (q(X.bfloat16()) @ q(WEIGHT.bfloat16()).T).bfloat16())


def test_what_is_no_layer_stays_as_it_is():
    w = nn.Parameter(WEIGHT.clone())

    def others():
        products = X @ WEIGHT.T, (w @ X.T).T, torch.einsum("ik,jk->ij", X, w)
        return *products, functional.linear(X.double(), w.double()).float()

    with pytest.warns(UserWarning, match="quantised nothing"), under():
        for each in pn.torch.wrap(None, others)():
            torch.testing.assert_close(each, X @ WEIGHT.T)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), under():
        pn.torch.wrap(None, functional.linear)(X[:, 1:], w)


def test_a_layer_for_which_the_model_turns_autocast_off_is_not_quantised():
    model = nn.Sequential(linear_with(WEIGHT), nn.Linear(7, 3))
    pn.torch.apply(model, pn.autocast(pn.float16, keep_float32=["1"]))
    warns = pytest.warns(UserWarning, match="left out '1', where the model turns autocast off")
    with warns, under("fp8", pn.float16), pn.record() as calls:
        assert pn.torch.wrap(model)(X).dtype is torch.float32
    assert [each.scope for each in calls if each.quantizations] == ["0"]


def test_what_is_refused():
    layer = linear_with(WEIGHT)
    with under():
        y = pn.torch.wrap(layer)(X)
        with pytest.raises(pn.DispatchError, match=r"cannot quantise .* torch\.func"):
            pn.torch.wrap(layer, torch.func.vmap(layer))(X)
        with pytest.raises(pn.DispatchError, match=r"takes a torch\.sparse_coo tensor"):
            pn.torch.wrap(layer)(X.to_sparse())
    with pytest.raises(pn.DispatchError, match="no second derivative"):
        torch.autograd.grad(y.sum(), layer.weight, create_graph=True)
    with pytest.raises(pn.DispatchError, match="nothing like a recipe"):
        pn.torch.apply(layer, under(dtype=pn.float16))


@pytest.mark.parametrize("gain", [1, 1e6])
def test_an_audit_of_a_training_step_is_never_ok_and_finds_an_overflow(gain):
    model = nn.Sequential(linear_with(WEIGHT * gain**0.5), nn.LayerNorm(7), nn.Linear(7, 3))
    step = pn.torch.wrap(model, lambda x: model(x).float().square().sum().backward())
    with under(dtype=pn.float16):
        report = pn.audit(step, X * gain**0.5)
    assert not report.ok and sum("pn.sensitivity" in str(each) for each in report.gaps) == 1
    assert (report.culprit and report.culprit.scope) == ("0" if gain > 1 else None)


def test_a_gpu_script_under_emulation():
    with pn.torch.emulate_cuda(), under():
        layer = linear_with(WEIGHT).cuda()
        y = layer(X.cuda())
        y.sum().backward()
        assert y.is_cuda and layer.weight.grad.is_cuda
        torch.testing.assert_close(y.cpu(), q(X) @ q(WEIGHT).T)


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 3, "n_head": 2, "n_embd": 32, "n_positions": 64, "vocab_size": 96}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.1)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_sensitivity_of_a_module_leaves_it_as_it_was(mode):
    model, ids = tiny_gpt2(), torch.randint(96, (8, 64))
    model.transformer.h[0].requires_grad_(False)
    with mode():
        table = pn.sensitivity(model, ids, recipe="mxfp6")
    assert (table.metric, len(table.layers)) == ("kl", 13)
    assert table.total == pytest.approx(recipes_gpt2.kl_under(model, ids, "mxfp6"), rel=1e-3)
    assert recipes_gpt2.rank_correlation(model, ids, table) > 0.9
    assert all(each.grad is None for each in model.parameters())


def test_sensitivity_with_writes_in_place_dropout_and_a_convolution():
    torch.manual_seed(0)
    layers = [nn.Conv1d(4, 4, 1), nn.Linear(32, 32), nn.ReLU(True), nn.Dropout(), nn.Linear(32, 8)]
    model, x = nn.Sequential(*layers), torch.randn(64, 4, 32)
    table = pn.sensitivity(model, x, recipe="mxfp8")
    assert table.metric == "l2" and table.total < 0.1
    assert table.left_out == ("0.weight (aten.conv1d)",)
    out_of_place = copy.deepcopy(model)
    out_of_place[2].inplace = False
    tables = [
        (torch.manual_seed(1), pn.sensitivity(m, x, recipe="mxfp8"))[1]
        for m in (model, out_of_place)
    ]
    assert tables[0] == tables[1]
    with pytest.raises(pn.DispatchError, match="1 runs under no_grad"):
        pn.sensitivity(torch.no_grad()(lambda x: model(x)), x, recipe="mxfp8")


def test_sensitivity_through_a_checkpoint():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    x = torch.randn(64, 64) * 10
    table = pn.sensitivity(lambda: checkpoint(model, x, use_reentrant=False), recipe="mxfp4")
    assert table == pn.sensitivity(model, x, recipe="mxfp4")


def test_both_passes_of_sensitivity_start_from_the_same_state_and_leave_it():
    model = nn.Sequential(nn.SiLU(inplace=True), linear_with(WEIGHT), nn.BatchNorm1d(7))
    generator, x = torch.Generator().manual_seed(0), X.clone()

    def step(cache):
        cache.append(torch.randn(7, generator=generator))
        return model(x) + sum(cache)

    table = pn.sensitivity(step, cache := [], recipe="mxfp8")
    assert torch.equal(x, X) and not cache and model[2].num_batches_tracked == 0
    hidden, noise = functional.silu(X), torch.randn(7, generator=generator)
    clean = model[2](hidden @ WEIGHT.T) + noise
    quantized = model[2](q(hidden, "mxfp8") @ q(WEIGHT, "mxfp8").T) + noise
    assert table.total == pytest.approx(((quantized - clean).norm() / clean.norm()).item(), 1e-3)


def test_sensitivity_copies_a_cache_and_an_inference_tensor():
    model, ids = tiny_gpt2(), torch.randint(96, (2, 8))
    cache = transformers.DynamicCache()
    with torch.inference_mode():
        table = pn.sensitivity(model, ids.clone(), cache=cache, recipe="mxfp8")
    assert cache.get_seq_length() == 0
    assert table.total == pn.sensitivity(model, ids, recipe="mxfp8").total


def test_sensitivity_lists_a_computed_weight_and_a_scope_with_several_weights():
    model = nn.Sequential(linear_with(WEIGHT))
    model.w, other = nn.Parameter(torch.randn(3, 7)), nn.Sequential(nn.Linear(3, 3))
    model.register_buffer("mask", torch.ones(3, 7))
    table = pn.sensitivity(lambda: other(model(X) @ (model.w * model.mask).T), recipe="mxfp4")
    assert table.left_out == ("w (aten.matmul)",)
    assert "several weights in one row: 0." in str(table)


def test_the_tuner_refuses_a_function_whose_ops_it_cannot_see():
    layer = linear_with(WEIGHT)
    with pytest.raises(pn.DispatchError, match="no op of pynative was called"):
        pn.tune_autocast(lambda: layer(X))


def test_the_example_on_a_tiny_model(capsys):
    recipes_gpt2.show(tiny_gpt2(), *torch.randint(96, (2, 1, 64)), checks=True)
    assert "nvfp4" in (text := capsys.readouterr().out) and "the plan" in text
    assert "rank correlation" in text


@pytest.mark.download
def test_distilgpt2():
    model, ids, held_out = recipes_gpt2.load(recipes_gpt2.DEFAULT_MODEL)
    for recipe in ("mxfp4", recipes_gpt2.all_but_head("mxfp4")):
        table = pn.sensitivity(model, ids, recipe=recipe)
        assert recipes_gpt2.rank_correlation(model, ids, table) >= 0.9
    planned = recipes_gpt2.kl_under(model, held_out, table.plan(bits=5.5))
    by_rule = recipes_gpt2.kl_under(model, held_out, recipes_gpt2.first_and_last_higher(table))
    assert planned <= 0.9 * by_rule
