"""`pn.torch.replay`: a saved step has the real step's bits, and its audit finds the fault."""

import collections
import dataclasses
import enum
import functools
import inspect
import math
import os
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint
from watched_runs import (
    Net,
    Root,
    at,
    bits,
    gradient_bits,
    mean_square,
    replayed,
    saved,
    seeded,
    state_bits,
    train,
)

import pynative as pn

STORED = Path(__file__).parents[1] / "data" / "watched_step_1.pt"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "failure.pt"


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def audited(make, path):
    return pn.audit(pn.torch.replay(seeded(make, seed=1), path))


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, gain=1.0):
        hidden = self.up(x)
        return self.down(hidden * gain).float()


def test_an_overflow_that_grows_slowly(path):
    model = seeded(Growing)
    optimizer = torch.optim.Adam(model.parameters(), lr=3.0, maximize=True)
    with pn.torch.watch(model, path):
        log = train(model, 60, dtype=torch.float16, optimizer=optimizer, loss=lambda y: y.std())
    first = next(i for i, (result, _) in enumerate(log) if "e+308" in str(result[2]))
    assert first > 10 and saved(path) == (first, "forward")
    assert replayed(Growing, path)[0] == log[first][0]

    step = pn.torch.replay(fresh := Growing(), path)
    culprit = pn.audit(step).culprit
    assert (culprit.kind, culprit.scope) == ("overflow", "down")
    assert culprit.location.line == line_of(Growing, "self.down(")
    policy = pn.tune_autocast(step)
    assert list(policy.keep_float32) == ["down"]
    with policy:
        assert pn.audit(step).ok and audited(Growing, path).ok
    pn.torch.apply(fresh, policy)
    assert step().isfinite().all() and pn.audit(pn.torch.replay(fresh, path)).ok


def test_one_bad_batch(path):
    with pn.torch.watch(model := seeded(), path):
        train(model, 30, at(20, x=torch.randn(6, 8) * 1e6), dtype=torch.float16)
    culprit = audited(Net, path).culprit
    assert saved(path) == (20, "forward") and (culprit.kind, culprit.scope) == ("overflow", "first")
    assert culprit.location.line == line_of(Net, "self.first(x)")


def test_a_nan_that_float32_has_too(path):
    with pn.torch.watch(model := seeded(), path):
        train(model, 30, at(20, keep=0.0), dtype=torch.bfloat16)
    culprit = audited(Net, path).culprit
    assert saved(path) == (20, "backward") and culprit.scope == "root"
    assert culprit.location.line == line_of(Root, "sqrt")


def test_an_overflow_only_in_the_backward_pass(path):
    model, inputs = seeded(Growing), {"x": torch.full((6, 8), 1e-2), "gain": 6e4}
    nn.init.zeros_(model.up.bias).requires_grad_(False)
    with pn.torch.watch(model, path):
        train(model, 12, at(10, **inputs), dtype=torch.float16)
    culprit = audited(Growing, path).culprit
    assert saved(path) == (10, "backward") and culprit.kind == "overflow"
    assert culprit.op_grad_info and culprit.location.line == line_of(Growing, "* gain")


@pytest.mark.parametrize("cause", ["loss", "weights", "arguments"])
def test_a_fault_outside_the_model_is_never_audited_as_ok(path, cause, capsys):
    model = seeded()
    model.first.weight.data[0, 0] = math.inf if cause == "weights" else 1
    change = at(0, x=torch.full((6, 8), math.inf)) if cause == "arguments" else None
    with pn.torch.watch(model, path):
        train(model, 1, change, dtype=torch.bfloat16, loss=lambda y: y.sum() / 0)
    message = capsys.readouterr().err.splitlines()[0]
    assert saved(path) == (0, cause) and not audited(Net, path).ok
    assert capsys.readouterr().err == message.replace("watch", "replay") + "\n"


class InParts(Net):
    def __call__(self, x, keep=1.0):
        return self.forward(x, keep)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("kind", [Net, InParts])
def test_the_bits_with_dropout_batch_norm_and_checkpoints(path, kind, reentrant, dtype, capsys):
    make, keep = functools.partial(kind, reentrant), torch.ones(6, 16)
    keep[0, 0] = 0
    expected = train(plain := seeded(make), 4, at(3, keep=keep), dtype=dtype)
    with pn.torch.watch(model := seeded(make), path):
        assert train(model, 4, at(3, keep=keep), dtype=dtype) == expected
    assert state_bits(model) == state_bits(plain) and saved(path) == (3, "backward")

    fresh = seeded(make, seed=1).eval()
    step = pn.torch.replay(fresh, path)
    for _ in range(2):
        result = step()
        assert bits(result if kind is Net else result[-1 - 2 * bool(reentrant)]) == expected[3][0]
        assert gradient_bits(fresh) == expected[3][1]
        assert bits(fresh.norm.running_var) == bits(model.norm.running_var)
    assert "stays finite" not in capsys.readouterr().err


def test_under_accumulation_the_first_bad_pass_is_saved(path):
    with pn.torch.watch(model := seeded(), path):
        log = train(model, 3, at((2, 1), (2, 2), keep=0.0), passes=4)
    assert saved(path) == (2, "backward") and replayed(Net, path)[0] == log[2 * 4 + 1][0]


class Spiked(nn.Module):
    """Its weight `spike` always gets a NaN, which leaves the other gradients worth comparing."""

    def __init__(self, body=None):
        super().__init__()
        self.layer, self.spike, self.body = nn.Linear(8, 8), nn.Parameter(torch.zeros(())), body

    def forward(self, x, *args, **kwargs):
        return self.body(self, x + self.spike.abs().sqrt(), *args, **kwargs)


def assert_replays(path, body, run):
    """`run(model)` makes the calls and the backward pass of a step."""
    make = functools.partial(Spiked, body)
    run(plain := seeded(make))
    with pn.torch.watch(model := seeded(make), path):
        run(model)
        expected = gradient_bits(model)
        torch.optim.SGD(model.parameters()).step()
    assert saved(path) == (0, "backward")
    fresh = seeded(make, seed=1)
    pn.torch.replay(fresh, path)()
    assert gradient_bits(fresh) == expected
    return gradient_bits(plain) == expected


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("uses_logits", [False, True])
def test_the_gradient_of_the_models_own_loss_counts_once(path, uses_logits, is_view):
    def body(self, x):
        logits = self.layer(x)
        return {"loss": logits[0, 0] if is_view else mean_square(logits + 1), "logits": logits}

    def run(model):
        result = model(torch.randn(6, 8))
        loss = result["loss"] * 3 if is_view else result["loss"].mul_(3)
        (loss + (result["logits"].sin().sum() if uses_logits else 0)).backward()

    assert assert_replays(path, body, run)


def test_an_output_that_is_a_view_and_is_written(path):
    def run(model):
        result = model(torch.randn(2, 1, 8))
        result /= 3
        mean_square(result).backward()

    assert assert_replays(path, lambda self, x: self.layer(x).squeeze(1), run)


def test_two_calls_that_share_a_cast_weight(path):
    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            mean_square(model(torch.randn(6, 8)) * model(torch.randn(6, 8))).backward()

    assert assert_replays(path, lambda self, x: self.layer(x), run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model(path, reentrant):
    def run(model):
        x = torch.randn(6, 8, requires_grad=True)
        mean_square(checkpoint(model, x, use_reentrant=reentrant)).backward()

    assert assert_replays(path, lambda self, x: nn.functional.dropout(self.layer(x)), run)


def test_an_earlier_pass_through_the_same_graph_is_left_out(path):
    def run(model):
        result = model(x := torch.randn(6, 8, requires_grad=True))
        torch.autograd.grad(result.sum(), x, retain_graph=True)
        mean_square(result).backward()

    assert assert_replays(path, lambda self, x: self.layer(x), run)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_pythons_and_numpys_random_numbers_are_searched_and_left_alone(path, draw, capsys):
    with pn.torch.watch(model := Spiked(lambda self, x: x / 0), path):
        model(torch.ones(8))
    step = pn.torch.replay(Spiked(lambda self, x: x / (draw() > 0.2)), path)
    assert "fails with the seed" in capsys.readouterr().err
    states = random.getstate(), torch.get_rng_state()
    assert not step().isfinite().any()
    assert random.getstate() == states[0] and torch.equal(torch.get_rng_state(), states[1])


Pair = collections.namedtuple("Pair", "left right")


class Mode(enum.IntEnum):
    DOUBLE = 2


@dataclasses.dataclass
class Batch:
    pair: Pair
    rows: slice


class Encoding(collections.UserDict):
    def __getattr__(self, name):
        return self.data[name]


def test_arguments_of_every_kind(path):
    def body(self, x, batch, encoding, *, weight, packed, like, numbers):
        assert batch.pair.left is batch.pair[1] and weight is self.layer.weight
        assert isinstance(packed, torch.nn.utils.rnn.PackedSequence)
        batch.pair.left.mul_(2)  # The file must hold the values from before this write.
        x = x[batch.rows] * batch.pair.right * encoding.scale * encoding["mode"] + packed.data.sum()
        x = x + torch.ones(like[0], dtype=like[1], device=like[2]) * torch.from_numpy(numbers[0])
        return self.layer(x) @ weight * numbers[1]

    def run(model):
        shared = torch.randn(8, requires_grad=True) * 1
        batch, encoding = Batch(Pair(shared, shared), slice(1, 3)), {"scale": 0.5, "mode": Mode(2)}
        options = {
            "weight": model.layer.weight,
            "packed": pack_sequence([torch.ones(2), torch.ones(1)]),
            "like": (torch.Size([8]), torch.float32, torch.device("cpu")),
            "numbers": [np.arange(8, dtype=np.float32)[::-1].copy(), np.float32(1.5)],
        }
        model(torch.randn(6, 8), batch, Encoding(encoding), **options).sum().backward()

    assert assert_replays(path, body, run)


def test_another_object_is_refused_by_the_arguments_name(path):
    with pn.torch.watch(model := seeded(Spiked, lambda self, x, cache: x / 0), path):
        model(torch.ones(8), cache={"layers": [random.Random()]})
    fresh = seeded(Spiked, seed=1)
    before = state_bits(fresh)
    with pytest.raises(ValueError, match="the argument 'cache' of the model holds a Random"):
        pn.torch.replay(fresh, path)
    assert saved(path) == (0, "forward") and state_bits(fresh) == before


class WithState(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.twin = nn.Linear(16, 4)
        self.twin.weight = self.last.weight


def test_dtypes_flags_ties_and_buffers_that_are_not_persistent(path):
    model = seeded(WithState).bfloat16()
    model.table = torch.arange(3.0)
    model.first.requires_grad_(False), model.blocks[0].eval()
    with pn.torch.watch(model, path):
        before = state_bits(model)
        model(torch.randn(6, 8).bfloat16(), -1.0)
    step = pn.torch.replay(fresh := WithState(), path)
    assert state_bits(fresh) == before and fresh.table.tolist() == [0, 1, 2]
    step()
    for kind, flag in [(nn.Module.parameters, "requires_grad"), (nn.Module.modules, "training")]:
        assert [getattr(x, flag) for x in kind(fresh)] == [getattr(x, flag) for x in kind(model)]


def test_a_run_on_a_gpu_replays_with_cudas_casts(path, capsys):
    change = at(2, gain=1e6)
    with pn.torch.emulate_cuda():
        model = seeded(Growing).cuda()
        scaler = torch.amp.GradScaler(init_scale=2.0**40)
        with pn.torch.watch(model, path):
            log = train(model, 3, change, dtype=torch.float16, device="cuda", scaler=scaler)
        assert bits(pn.torch.replay(Growing().cuda(), path)()) == log[2][0]
    assert saved(path) == (2, "forward") and "could not" not in capsys.readouterr().err
    report = audited(Growing, path)
    assert bits(report.result) == log[2][0] and report.arithmetic == "cuda"
    assert report.culprit.location.line == line_of(Growing, "* gain")


@pytest.mark.parametrize(
    ("rate", "words"), [(0.2, "fails with the seed"), (1e-9, "also with 32 other seeds")]
)
def test_masks_that_cannot_be_drawn_again(path, rate, words, capsys):
    def make(rate):
        return Spiked(lambda self, x: self.layer(x) / nn.functional.dropout(torch.ones(()), rate))

    with pn.torch.watch(model := make(1), path):
        torch.manual_seed(1)  # At the rates above, this state keeps the element.
        model(torch.ones(8))
    step = pn.torch.replay(make(rate), path)
    assert words in capsys.readouterr().err
    assert [bool(step().isfinite().all()) for _ in range(2)] == [rate < 0.1] * 2


def test_a_step_that_stays_finite_says_so(path, capsys):
    with pn.torch.watch(model := Spiked(lambda self, x: x / 0), path):
        model(torch.ones(8))
    pn.torch.replay(Spiked(lambda self, x: x), path)
    assert "The step stays finite here, so an audit cannot" in capsys.readouterr().err


def test_a_fault_in_a_term_that_is_not_replayed_is_never_audited_as_ok(path):
    with pn.torch.watch(model := seeded(Growing), path):
        loss = lambda y: mean_square(y) + (0 * model.up.bias).sqrt().sum()  # noqa: E731
        train(model, 1, dtype=torch.bfloat16, loss=loss)
    report = audited(Growing, path)
    assert not report.ok and "its replay stays finite" in str(report)


@pytest.mark.parametrize(("is_inside", "cause"), [(True, "backward"), (False, "loss")])
def test_whose_loss_spoils_the_gradient_of_the_logits(path, is_inside, cause):
    def body(self, x):
        logits = self.layer(x.detach())
        return logits, (logits * 0 + (not is_inside)).sqrt().sum()

    with pn.torch.watch(model := Spiked(body), path):
        logits, loss = model(torch.ones(8))
        (loss + (logits * 0 + is_inside).sqrt().sum()).backward()
        torch.optim.SGD(model.parameters()).step()
    assert saved(path) == (0, cause)


@pytest.mark.parametrize(
    ("make", "strides"),
    [
        (lambda x: x[:, ::2], (256, 2)),
        (lambda x: x[:1, :8].expand(6, 8), (0, 1)),
        (lambda x: x[:, :8], (8, 1)),  # Its gaps would take too much memory.
    ],
)
def test_an_argument_keeps_its_strides(path, make, strides):
    with pn.torch.watch(model := nn.Identity(), path):
        model(x := make(torch.randn(6, 256).index_fill(1, torch.tensor(0), math.inf)))
    result = pn.torch.replay(nn.Identity(), path)()
    assert torch.equal(result, x) and result.stride() == strides


def test_the_first_version_of_the_file_opens():
    """`Net` wrote it in bfloat16, at a step with `keep=0.0`."""
    assert saved(STORED) == (2, "backward") and audited(Net, STORED).culprit.scope == "root"


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("made by the file",)


def flipped(data):
    position = data.index(torch.load(STORED)["weights"]["last.weight"].numpy().tobytes())
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")


FILES = {
    "truncated": [
        lambda path, size=size: path.write_bytes(STORED.read_bytes()[:size])
        for size in (0, 2, 5000, -1)
    ],
    "a checksum is wrong": [lambda path: path.write_bytes(flipped(STORED.read_bytes()))],
    "not a file that pn.torch.watch wrote": [
        lambda path: path.write_text("step = 3"),
        lambda path: torch.save(Net().state_dict(), path),
        lambda path: torch.save([1], path),
        lambda path: torch.save(torch.load(STORED) | {"step": RunsCode()}, path),
        write_zip,
    ],
    "version 2 .* newer": [lambda path: torch.save(torch.load(STORED) | {"version": 2}, path)],
    "has no 'buffers'": [
        lambda path: torch.save({"format": "pynative.torch.watch", "version": 1}, path)
    ],
}


@pytest.mark.parametrize("words", FILES)
def test_a_bad_file_is_named_as_what_it_is(path, words, monkeypatch):
    monkeypatch.chdir(path.parent)
    for write in FILES[words]:
        write(path)
        with pytest.raises(pn.DispatchError, match=f"failure.pt.*{words}"):
            pn.torch.replay(Net(), path)
    assert list(path.parent.iterdir()) == [path]


def tie(model):
    model.blocks[1][0].weight = model.blocks[0][0].weight


MODELS = {
    r"weight 'last.weight' has the shape \(5, 16\), and the saved one \(4, 16\)": (
        lambda model: model.add_module("last", nn.Linear(16, 5))
    ),
    "it has no weight 'last.bias'": lambda model: setattr(model.last, "bias", None),
    "the file has no weight 'more.weight'": lambda model: model.add_module("more", nn.PReLU()),
    "it has no buffer 'norm.running_mean'": lambda model: setattr(model, "norm", nn.LayerNorm(16)),
    "the file has no buffer 'more'": lambda model: model.register_buffer("more", torch.ones(1)),
    "buffer 'norm.running_var' has the shape": (
        lambda model: setattr(model.norm, "running_var", torch.ones(1))
    ),
    "'blocks.1.0.weight' are tied": tie,
    "'first.weight' has no memory": lambda model: model.to("meta"),
}


@pytest.mark.parametrize("words", MODELS)
def test_a_model_that_does_not_match_is_refused_and_left_alone(words):
    model = Net()
    MODELS[words](model)
    addresses = [each.data_ptr() for each in model.parameters()]
    with pytest.raises(pn.DispatchError, match=words):
        pn.torch.replay(model, STORED)
    assert [each.data_ptr() for each in model.parameters()] == addresses


def test_a_model_with_other_outputs_is_refused():
    model = Net()
    model.forward = lambda x, keep: (Net.forward(model, x, keep),)
    with pytest.raises(pn.DispatchError, match=r"had the shape \(6, 4\) and a gradient"):
        pn.torch.replay(model, STORED)
