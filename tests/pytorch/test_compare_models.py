"""`pn.compare` on torch's ops, with the planted bugs of benchmarks/planted/."""

import copy
import sys

import pytest
import torch
import transformers
from subprocesses import ROOT, run_python
from torch import nn
from torch.nn import functional

import pynative as pn

sys.path.append(str(ROOT / "benchmarks"))
import compare_gpt2
from planted import pairs

CASES = [
    pytest.param(family, dtype, bug, module, id=f"{family.__name__}, {bug}, {dtype}")
    for family, bugs in pairs.BUGS.items()
    for bug, module in {None: None, **bugs}.items()
    for dtype in (torch.float32, torch.bfloat16)
    if dtype is torch.float32 or bug in (None, "epsilon", "rotary pairs")
]


@pytest.mark.parametrize(("family", "dtype", "bug", "module"), CASES)
def test_planted_bugs(family, dtype, bug, module):
    result = pn.compare(*family(dtype, bug)[:3])
    if (family, dtype, bug) == (pairs.folded_batch_norm, torch.bfloat16, "epsilon"):
        assert result.resolution > 2**-8 and "compare in float32" in str(result)
    elif bug is None:
        assert result.ok, result
    else:
        assert result.verdict == "different" and pairs.is_in(result.culprit.scope, module), result


def small(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Linear(16, 4))


X = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


def test_both_sides_draw_the_same_masks_and_keep_their_bits():
    model, outputs = small(nn.Dropout(0.5)), []
    model.register_forward_hook(lambda module, args, output: outputs.append(output))
    assert pn.compare(model, model, X.requires_grad_() * 1).verdict == "identical"
    torch.manual_seed(1)
    pn.compare(model, model, X)
    torch.manual_seed(1)
    assert torch.equal(model(X), outputs[-2])


@pytest.mark.parametrize("autocast", [torch.autocast("cpu"), pn.autocast(pn.float16)])
def test_autocast_on_one_side_is_rounding(autocast):
    def under_autocast(model):
        return pn.torch.wrap(model, autocast(lambda x: model(x)))

    reference = small(nn.GELU())
    result = pn.compare(reference, under_autocast(reference), X)
    assert (result.verdict, result.resolution) == ("rounding", 1e-6)
    assert pn.compare(reference, under_autocast(small(nn.GELU("tanh"))), X).culprit.scope == "1"


def test_a_narrower_reference_module_runs_first():
    wide = nn.Sequential(nn.Embedding(9, 8), small(nn.GELU()))
    result = pn.compare(copy.deepcopy(wide).bfloat16(), wide, torch.arange(9))
    assert (result.verdict, result.resolution) == ("rounding", 1e-6)


def test_max_poolings_unused_indices_do_not_count():
    def pooled(scale):
        return lambda x: functional.max_pool2d((1 + x * 1e-3).bfloat16(), 2) * scale

    assert pn.compare(pooled(1), pooled(1.01), X[None]).verdict == "different"


def test_complex_views_of_real_tensors():
    angles = torch.arange(4.0)

    def by_complex(x):
        turned = torch.view_as_complex(x.sin().view(5, 4, 2)) * torch.polar(angles**0, angles)
        return torch.view_as_real(turned)

    def by_pairs(x):
        (a, b), cos, sin = x.sin().view(5, 4, 2).unbind(-1), angles.cos(), angles.sin()
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1)

    result = pn.compare(by_complex, by_pairs, X.bfloat16().float())
    assert result.ok and result.resolution == 1e-6


def test_a_16_bit_number_is_not_rounded_in_float64():
    def scaled(x):
        return x * torch.tensor(3**0.5, dtype=x.dtype)

    assert pn.compare(lambda x: x * 3**0.5, scaled, X.bfloat16()).resolution == 1e-6


def test_an_lstm_against_its_cells():
    lstm, cell = nn.LSTM(8, 6), nn.LSTMCell(8, 6)
    cell.load_state_dict({name[:-3]: each for name, each in lstm.state_dict().items()})

    def by_cells(x):
        states = [cell(x[0])]
        for row in x[1:]:
            states.append(cell(row, states[-1]))
        return torch.stack([each[0] for each in states])

    assert pn.compare(lstm, by_cells, X).ok


def test_channels_last_aligns_with_channels_first():
    torch.manual_seed(0)
    weights = torch.randn(3, 4, 4, 1, 1)

    def channels_first(x):
        for weight in weights:
            x = functional.conv2d(x, weight).tanh()
        return x

    def channels_last(x):
        x = x.permute(0, 2, 3, 1).contiguous()
        for i, weight in enumerate(weights[..., 0, 0]):
            with pn.scope(f"conv{i}"):
                x = (x @ (weight if i == 2 else weight.T)).tanh()
        return x.permute(0, 3, 1, 2)

    culprit = pn.compare(channels_first, channels_last, torch.randn(2, 4, 5, 6)).culprit
    assert culprit.scope == "conv2"


def test_a_mixture_of_experts_with_its_gradients():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.MixtralConfig(
        vocab_size=50, num_hidden_layers=1, num_key_value_heads=2, num_local_experts=4, **sizes
    )
    torch.manual_seed(0)
    grouped = transformers.MixtralModel(config)
    looped = copy.deepcopy(grouped)
    looped.set_experts_implementation("eager")

    def with_gradients(model):
        def run(ids):
            output = model(ids).last_hidden_state
            return output, torch.autograd.grad(output.sin().sum(), list(model.parameters()))

        return run

    result = pn.compare(with_gradients(looped), with_gradients(grouped), torch.arange(9)[None])
    assert result.ok and result.resolution == 1e-6, result


def test_a_bfloat16_argument_that_goes_through_float32_to_our_ops():
    def ours(x):
        return pn.gelu(pn.asarray(x.float()).astype(pn.bfloat16))

    result = pn.compare(functional.gelu, ours, X.detach().bfloat16())
    assert result.ok and result.resolution == 1e-6


def filled_by_other_code(x):
    (out := torch.empty_like(x)).numpy()[...] = x.numpy()
    return out


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: torch.from_numpy(x.numpy().copy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: x.to_sparse().to_dense(),
        lambda x: x.view(torch.int32).clone().view(torch.float32),
        filled_by_other_code,
    ],
)
def test_values_that_pass_out_of_sight_are_never_ok(middle):
    result = pn.compare(lambda x: x.sin().cos(), lambda x: middle(x.sin()).cos(), X.detach())
    assert result.verdict == "inconclusive", result


SCRIPT = """
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16, float(sys.argv[1])), nn.Linear(16, 4))
dtype = getattr(torch, sys.argv[2])
print(model.to(dtype)(torch.randn(5, 8).to(dtype)))
"""


def test_scripts_that_build_and_cast_their_models(tmp_path):
    (tmp_path / "run.py").write_text(SCRIPT)
    runs = {"a": ("1e-5", "float32"), "b": ("1e-5", "bfloat16"), "c": ("1e-4", "bfloat16")}
    for name, arguments in runs.items():
        command = ["record", "--torch", "--values", "-o", f"{name}.safetensors", "run.py"]
        assert run_python("-m", "pynative", *command, *arguments, cwd=tmp_path).returncode == 0
    a, b, c = (tmp_path / f"{name}.safetensors" for name in runs)
    assert (pn.compare(a, b).verdict, pn.compare(a, b).resolution) == ("rounding", 1e-6)
    assert pn.compare(a, c).culprit.scope == "1"


def test_the_example_on_a_tiny_model(tmp_path, capsys):
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    reference = transformers.GPT2LMHeadModel(config).eval()
    reference.save_pretrained(tmp_path)
    compare_gpt2.show_comparisons(reference, compare_gpt2.gpt2.load_model(str(tmp_path)), [3, 1, 4])
    correct, wrong = capsys.readouterr().out.split("\n\n")
    assert "Rounding: " in correct and "Candidate: layer_norm at gpt2.py" in wrong


@pytest.mark.download
def test_the_example(capsys):
    compare_gpt2.main([])
    correct, wrong = capsys.readouterr().out.split("\n\n")
    assert "Rounding: " in correct and "h.0.ln_1" in wrong
