"""Tuning a torch model, and carrying the policy back with `apply` and `snippet`."""

import collections
import copy
import dataclasses
import inspect
import linecache
import pickle

import pytest
import torch
import torch_t5
import transformers
from torch import nn

import pynative as pn

PROMPT = "Answer the question: What is the capital of France?"


class Layer(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.drop = nn.Dropout(0.1)
        self.up.weight.data *= 300
        self.down.weight.data *= gain

    def forward(self, x):
        return self.norm(self.drop(self.down(input=self.up(x))))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(Layer(1), Layer(3000), Layer(1)).eval()


X = torch.randn(5, 8, generator=torch.Generator().manual_seed(1))


def error_under_autocast(model, *inputs):
    true = model(*inputs)[0]
    with torch.autocast("cpu", torch.float16):
        return ((model(*inputs)[0] - true).norm() / true.norm()).item()


def paste(policy, model):
    exec(pn.torch.snippet(policy), {"model": model})


@pytest.mark.parametrize("carry", [lambda policy, model: pn.torch.apply(model, policy), paste])
def test_a_cure_works_in_plain_torch_and_in_copies_of_the_model(model, carry):
    policy = pn.tune_autocast(model, X)
    assert policy.keep_float32 == ("1.down",)
    assert not error_under_autocast(model, X) < 1
    keys = list(model.state_dict())
    carry(policy, model)
    assert error_under_autocast(model, X) < 0.01
    assert list(model.state_dict()) == keys
    assert list(inspect.signature(model[1].down.forward).parameters) == ["input"]
    twin = copy.deepcopy(model)
    model[1].down.weight.data.zero_()
    assert error_under_autocast(twin, X) < 0.01
    assert not torch.equal(twin(X), model(X))


def test_apply_is_audited_pickled_and_removed(model):
    first = pn.torch.apply(model, pn.autocast(keep_float32=["*.down"]))
    with pn.autocast(pn.float16):
        assert pn.audit(model, X).ok
    assert error_under_autocast(pickle.loads(pickle.dumps(model)), X) < 0.01
    with (
        pn.torch.apply(model, pn.autocast(keep_float32=["1"])),
        pytest.raises(ValueError, match="Undo that first"),
    ):
        first.remove()
    first.remove()
    first.remove()
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_model_that_was_pickled_with_the_former_module_names_loads(model):
    handle = pn.torch.apply(model, pn.autocast(keep_float32=["*.down"]))
    stored = pickle.dumps((model, handle), protocol=2)  # This protocol writes names as plain lines.
    for now, before in [
        (b"torch.float32_modules", b"torch.keeping"),
        (b"return_types\nHandle", b"torch.cures\nHandle"),
    ]:
        assert now in stored
        stored = stored.replace(now, before)
    restored, _ = pickle.loads(stored)
    assert error_under_autocast(restored, X) < 0.01


def test_the_audits_advice_can_be_pasted(model):
    with torch.autocast("cpu", torch.float16):
        advice = str(pn.audit(model, X))
    exec(advice.split("Fix: ")[1].split(", and then")[0], {"pn": pn, "model": model})
    assert error_under_autocast(model, X) < 0.01


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_a_kept_module_still_writes_its_callers_cache(grad_mode):
    class Caching(nn.Module):
        def forward(self, x, cache, history):
            cache[0] = 7
            history.append(x.dtype)

    model = nn.Sequential(Caching())
    pn.torch.apply(model, pn.autocast(keep_float32=["0"]))
    with grad_mode():
        cache, history = torch.zeros(2).half(), []
        model[0](torch.ones(1).half(), cache, history=history)
    assert (cache.tolist(), history) == ([7, 0], [torch.float32])


def test_a_kept_module_opens_records():
    Pair = dataclasses.make_dataclass("Pair", ["x", "named"], frozen=True)
    model = nn.Sequential(nn.Identity())
    pn.torch.apply(model, pn.autocast(keep_float32=["0"]))
    pair = model(Pair(X.half(), collections.OrderedDict(y=X.half())))
    assert (pair.x.dtype, pair.named["y"].dtype) == (torch.float32, torch.float32)


@torch.no_grad()
def test_a_cure_holds_in_a_layer_that_has_a_fused_path():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    layer.linear2.weight *= 1e6
    with pn.torch.apply(layer, pn.tune_autocast(layer, X[None])):
        assert error_under_autocast(layer, X[None]) < 0.01
    assert not error_under_autocast(layer, X[None]) < 1


def test_a_snippet_needs_only_torch_and_keeps_names_as_text():
    name = 'it\'s "odd"[0]\n'
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    policy = pn.autocast(keep_float32=[name])
    paste(policy, model)
    with torch.autocast("cpu"):
        assert model[name](torch.ones(2)).dtype is torch.float32
    assert "pynative" not in pn.torch.snippet(policy)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (pn.autocast(level="all"), "level='all'"),
        (pn.autocast(rules={"matmul": "float32"}), "rules for matmul"),
        (pn.autocast(None), "no 16-bit dtype"),
        (["1.down"], "must be a pn.autocast"),
    ],
)
def test_what_cannot_be_carried_is_refused(model, policy, words):
    for carry in (pn.torch.snippet, lambda policy: pn.torch.apply(model, policy)):
        with pytest.raises(pn.DispatchError, match=words):
            carry(policy)


def test_apply_changes_nothing_if_it_refuses(model):
    with pytest.raises(ValueError, match="'down' matches no module"):
        pn.torch.apply(model, pn.autocast(keep_float32=["0", "down"]))
    with pytest.raises(ValueError, match="has weights in torch.float16"):
        pn.torch.apply(model.half(), pn.autocast(keep_float32=["0"]))
    assert not any("forward" in vars(each) for each in model.modules())


def test_an_op_outside_any_submodule_gets_a_rule():
    policy = pn.tune_autocast(
        pn.torch.wrap(None, lambda x: (x @ x.T).log()), torch.full((2, 2), 3e2)
    )
    assert policy.rules == {"aten.matmul": "float32"}


def test_tuning_a_training_step_leaves_the_model_as_it_was(model):
    model.append(nn.BatchNorm1d(8)).train()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step():
        out = model(X)
        out[0].square().sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
        return out

    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert "1.down" in pn.tune_autocast(pn.torch.wrap(model, step), rtol=0.05).keep_float32
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [each.grad for each in model.parameters()] == [None] * 20
    assert (optimizer.state, optimizer.param_groups[0]["lr"]) == ({}, 1e-3)
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_tuner_needs_a_float32_run(model):
    own = torch.autocast("cpu", torch.bfloat16)(model.forward)
    with pytest.raises(ValueError, match="opens its own torch.autocast"):
        pn.tune_autocast(pn.torch.wrap(model, own), X)
    with pytest.raises(ValueError, match=r"Call model.float\(\) first"):
        pn.tune_autocast(model.half(), X.half())


@pytest.mark.download
def test_the_example(capsys):
    torch_t5.main([])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("error is nan.")
    assert float(lines[-1].split()[-1].rstrip(".")) < 2e-3


@pytest.mark.download
def test_flan_t5():
    name, wo = "google/flan-t5-small", "encoder.block.6.layer.1.DenseReluDense.wo"
    model = transformers.T5EncoderModel.from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    with pn.autocast(pn.float16):
        culprit = pn.audit(model, ids).culprit
    assert (culprit.scope, culprit.magnitude) == (wo, pytest.approx(201_600, rel=1e-3))
    assert "self.wo(" in linecache.getline(*culprit.location)
    with torch.autocast("cpu", torch.float16):
        assert model(ids)[0].isnan().all()

    policy, pasted = pn.tune_autocast(model, ids), copy.deepcopy(model)
    paste(policy, pasted)
    with pn.torch.apply(model, policy):
        assert max(error_under_autocast(each, ids) for each in (model, pasted)) < 2e-3

    true = model(ids)[0]
    report = pn.audit(model.half(), ids)
    assert ((report.result[0] - true).norm() / true.norm()).item() == pytest.approx(0.14, abs=0.01)
    assert (report.culprit.kind, report.culprit.scope) == ("overflow", wo)
