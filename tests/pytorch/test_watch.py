"""`pn.torch.watch`: which step is saved and why, and that the run itself never notices."""

import copy
import dataclasses
import gc
import io
import math
import re
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch
from subprocesses import ROOT, run_python
from torch import nn
from torch.overrides import TorchFunctionMode
from watched_runs import (
    Net,
    at,
    bits,
    gradient_bits,
    mean_square,
    saved,
    seeded,
    state_bits,
    train,
)

import pynative as pn

NAN_BATCH = torch.full((6, 8), math.nan)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "failure.pt"


def scaler_of(**options):
    return torch.amp.GradScaler("cpu", **options)


def hooks_of(model):
    on_modules = [[*x._forward_hooks, *x._forward_pre_hooks] for x in model.modules()]
    on_weights = [x._post_accumulate_grad_hooks or () for x in model.parameters()]
    return sum(map(len, on_modules + on_weights))


def test_the_first_failure_is_saved_and_said_once(path, capsys):
    model = seeded()
    pn.torch.watch(model, path)
    train(model, 5)
    assert not path.exists()
    train(model, 6, at(2, 4, x=NAN_BATCH))
    assert saved(path) == (7, "arguments")
    assert capsys.readouterr().err == (
        "pn.torch.watch: Step 7 failed: the argument 'x' of the model holds inf or NaN.\n"
        f"The step is saved in {path}, for pn.torch.replay.\n"
    )
    assert hooks_of(model) == 0


def test_a_bad_output_is_saved_before_the_call_returns(path):
    model = seeded()
    with pn.torch.watch(model, path), torch.no_grad():
        model.eval()(torch.ones(2, 8), -1.0)
        assert saved(path) == (0, "forward")


def test_a_loss_outside_the_model(path, capsys):
    model, steps = seeded(), iter(range(9))
    with pn.torch.watch(model, path):
        train(model, 9, loss=lambda y: mean_square(y) / (next(steps) - 6) ** 2)
    assert saved(path) == (6, "loss")
    assert "outside the model" in capsys.readouterr().err


def test_an_optimizer_that_spoils_the_weights(path, capsys):
    model = seeded()
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with pn.torch.watch(model, path):
        train(model, 5)
        train(model, 3, optimizer=optimizer, loss=lambda y: mean_square(y[:, 1:]))  # It gets 0 / 0.
    assert saved(path) == (6, "weights")
    assert re.search(r"'\w+\.(weight|bias)' held inf or NaN", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [(0.0, math.nan, "weights"), (0.0, math.inf, "forward"), (math.nan, math.nan, "forward")],
)
def test_only_a_new_nan_makes_a_buffer_the_cause(path, first, later, cause):
    model = seeded()
    model.register_buffer("extreme", torch.tensor(first))
    with pn.torch.watch(model, path):
        model.extreme.fill_(later)
        model(torch.randn(2, 8), -1.0)
    assert saved(path) == (0, cause)


@pytest.mark.parametrize(
    ("values", "is_saved"),
    [([-math.inf, 1], False), ([-math.inf] * 2, True), ([math.inf, 1], True), ([], False)],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.float8_e5m2])
def test_minus_inf_in_an_output_is_a_mask(path, values, is_saved, dtype, capsys):
    with pn.torch.watch(model := nn.Identity(), path):
        model(torch.tensor(values).to(dtype))
    assert path.exists() == is_saved
    assert "could not" not in capsys.readouterr().err


RUNS = {
    "plain": {},
    "in place": {"set_to_none": False},
    "late": {"clears_late": True},
    "late, in place": {"clears_late": True, "set_to_none": False},
    "accumulating": {"passes": 3},
    "accumulating, in place": {"passes": 2, "set_to_none": False},
    "fused": {"fused": True},
}


def with_scaler(model, steps, scaler, change=None, fused=False, **options):
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    options |= {"dtype": torch.float16, "scaler": scaler, "optimizer": optimizer}
    return train(model, steps, change, **options), optimizer


@pytest.mark.parametrize("run", RUNS)
def test_routine_skips_are_counted_and_are_no_failure(path, run, capsys):
    def start(model):
        scaler = scaler_of(init_scale=2.0**20, growth_interval=1, growth_factor=4.0)
        log, optimizer = with_scaler(model, 75, scaler, **RUNS[run])
        assert 75 - optimizer.state[model.last.bias]["step"] >= 40
        return log, state_bits(model)

    expected, model = start(seeded()), seeded()
    with pn.torch.watch(model, path):
        assert start(model) == expected
        assert not path.exists() and not capsys.readouterr().err
        with_scaler(model, 1, scaler_of(init_scale=2.0**60), **RUNS[run])  # This is skipped too.
        model(NAN_BATCH)
    assert saved(path) == (76, "arguments")


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("skips", [31, 32])
def test_after_32_skips_in_a_row_the_first_is_saved(path, run, skips, capsys):
    def change(step, inputs):
        step, i = step if isinstance(step, tuple) else (step, 1)
        inputs["keep"] = 0.0 if 3 <= step < 3 + skips and i >= 1 else 1.0

    model = seeded()
    with pn.torch.watch(model, path):
        with_scaler(model, 37, scaler_of(init_scale=256.0), change, **RUNS[run])
    assert path.exists() == (skips == 32)
    if skips == 32:
        assert saved(path) == (3, "backward")
        assert "first of 32 steps in a row" in capsys.readouterr().err


def test_gradients_that_the_program_repairs_are_no_failure(path):
    model = seeded()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pn.torch.watch(model, path):
        for _ in range(40):
            mean_square(model(torch.randn(6, 8), 0.0)).backward()
            for each in model.parameters():
                each.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
            optimizer.zero_grad()
    assert not path.exists()


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_backward_pass_inside_a_closure(path, kind, by_keyword):
    model = seeded()
    optimizer = kind(model.parameters(), 1e-3)

    def closure():
        optimizer.zero_grad()
        loss = mean_square(model(torch.randn(6, 8), float(step != 2)))
        loss.backward()
        return loss

    with pn.torch.watch(model, path):
        for step in range(3):  # noqa: B007
            loss = optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
            assert loss.isfinite()
    assert saved(path) == (2, "backward")


class Several:
    """Steps some optimizers in turn."""

    def __init__(self, *groups):
        self.optimizers = [torch.optim.SGD(each, 1e-3) for each in groups]

    def step(self):
        for each in self.optimizers:
            each.step()

    def zero_grad(self, set_to_none):
        for each in self.optimizers:
            each.zero_grad(set_to_none)


def test_two_optimizers_make_one_step_which_is_saved_before_either_writes(path):
    model, other = seeded(), nn.Linear(2, 2)
    *early, weight, bias = model.parameters()
    optimizers = Several(other.parameters(), [weight, bias], early)
    with pn.torch.watch(model, path):
        train(model, 4, optimizer=optimizers)
        before = bits(bias)
        train(model, 1, at(0, keep=0.0), optimizer=optimizers)
    assert saved(path) == (4, "backward")
    assert bits(torch.load(path)["weights"]["last.bias"]) == before


def test_a_scaler_may_skip_only_one_of_two_optimizers(path):
    model, scaler = seeded(), scaler_of(init_scale=4.0)
    *early, weight, bias = model.parameters()
    optimizers = Several([weight, bias], early).optimizers
    with pn.torch.watch(model, path):
        for keep in (1.0, 0.0, 1.0):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(mean_square(model(torch.randn(6, 8), keep))).backward()
            for each in optimizers:
                scaler.step(each)
                each.zero_grad()
            scaler.update()
    assert not path.exists()


def test_a_pass_that_trains_another_model_is_no_skipped_step(path):
    critic, generator = seeded(), nn.Linear(8, 8)
    with pn.torch.watch(critic, path):
        train(critic, 2)
        for _ in range(40):
            mean_square(critic(generator(torch.randn(6, 8)), 0.0)).backward()
            critic.zero_grad()
        train(critic, 2, at(1, keep=0.0))
    assert saved(path) == (3, "backward")


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_optimizer_step_is_seen(path):
    model = seeded()
    optimizer = Several(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with pn.torch.watch(model, path):
        train(model, 4, at(3, keep=0.0), optimizer=optimizer)
    assert saved(path) == (3, "backward")


def test_weights_and_modules_that_join_the_run_later(path):
    model = seeded().requires_grad_(False)
    model.last = nn.LazyLinear(4)
    with pn.torch.watch(model, path):
        model(torch.randn(6, 8))
        train(model, 2)
        model.first = nn.Linear(8, 16)
        train(model, 2, at(1, keep=0.0))
    assert saved(path) == (3, "backward")


@dataclasses.dataclass(frozen=True)
class Outputs:
    loss: torch.Tensor
    rest: dict


class ManyOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.unused = nn.GRU(8, 4), nn.Linear(8, 1)

    def forward(self, x):
        sequence, state = self.rnn(x)
        logits = sequence * 2
        rest = {"views": (logits, logits[0]), "state": [state * 1], "unused": self.unused(x)}
        return Outputs(mean_square(logits + 1) / 3, rest)


def test_a_program_can_do_anything_with_several_outputs(path, capsys):
    def run(model):
        result = model(torch.randn(6, 8))
        (logits, first), (state,) = result.rest["views"], result.rest["state"]
        loss = result.loss
        logits.register_hook(torch.neg)
        (inner,) = torch.autograd.grad(loss, logits, retain_graph=True)
        loss *= 3
        logits *= 5
        (loss + first.sum() + logits.mean() + state.sum()).backward()
        state.detach_()
        return gradient_bits(model), bits(first), bits(inner)

    expected, model = run(seeded(ManyOutputs)), seeded(ManyOutputs)
    with pn.torch.watch(model, path):
        assert run(model) == expected
    assert not capsys.readouterr().err


@pytest.mark.parametrize("is_root", [False, True])
def test_a_transformer_layer_keeps_its_fused_path(path, is_root):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = layer if is_root else nn.Sequential(layer)
    with pn.torch.watch(model, path):
        with torch.no_grad(), torch.profiler.profile() as profile:
            model.eval()(torch.randn(2, 3, 8))
        assert "aten::_transformer_encoder_layer_fwd" in {x.name for x in profile.events()}
        torch.optim.SGD(model.train().parameters()).step()
        layer(torch.full((2, 3, 8), math.nan))
    assert saved(path) == (0, "arguments")


def test_copies_and_pickles_of_the_model_are_not_watched(path):
    model, stream = seeded(), io.BytesIO()
    with pn.torch.watch(model, path):
        train(model, 1)
        torch.save(model, stream)
        stream.seek(0)
        for twin in (copy.deepcopy(model), torch.load(stream, weights_only=False)):
            train(twin, 2, at(0, x=NAN_BATCH))
    assert not path.exists() and b"pynative" not in stream.getvalue()


def test_remove_leaves_no_hook_and_a_dropped_model_is_freed_at_once(path):
    registry = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    model, count = seeded(), len(registry)
    with pn.torch.watch(model, path) as handle:
        train(model, 2)
    handle.remove()
    assert hooks_of(model) == 0 and len(registry) == count

    pn.torch.watch(model, path)
    mean_square(model(torch.randn(6, 8))).backward()
    weight = weakref.ref(model.last.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_program_that_keeps_its_losses_keeps_no_batches(path):
    def count_of_batches():
        return sum(type(x) is torch.Tensor and x.shape == (13, 8) for x in gc.get_objects())

    model, losses = seeded(), []
    with pn.torch.watch(model, path):
        for _ in range(10):
            model(torch.randn(13, 8))
            losses.append(mean_square(model(torch.randn(13, 8))))
            losses[-1].backward()
        assert count_of_batches() <= 2


class Spy(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads, self.copied = 0, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.reads += func.__name__ in ("item", "tolist", "__bool__", "__float__", "cpu", "numpy")
        self.copied += [args[0].numel()] if func.__name__ == "clone" else []
        return func(*args, **(kwargs or {}))


class InParts(Net):
    """Like a LightningModule's `training_step`, this calls only the children."""

    def __call__(self, x, keep=1.0):
        return self.forward(x, keep)


@pytest.mark.parametrize("make", [Net, InParts])
def test_two_reads_for_each_micro_batch_and_no_copy_of_a_weight(path, make):
    model = seeded(make)
    model.first.register_buffer("quantised", torch.zeros(2**16 + 1, dtype=torch.int8))
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        for _ in range(3):
            mean_square(model(torch.randn(2, 8))).backward()
        optimizer.step()

    with pn.torch.watch(model, path):
        step()
        with Spy() as spy:
            step()
    assert spy.reads == 2 * 3 and max(spy.copied) == 2 * 16 - 16 * (make is Net)


def test_an_early_call_that_fails_is_saved_by_the_end_of_the_forward_pass(path, capsys):
    model = seeded(InParts)
    with pn.torch.watch(model, path):
        train(model, 4)
        model(torch.randn(6, 8), -1.0)
        assert saved(path) == (4, "forward")
    assert "the output of the module 'root'" in capsys.readouterr().err


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_watch_outlives_an_error_in_the_model(path, error):
    def interrupt(module, args):
        raise error

    model = seeded()
    with pn.torch.watch(model, path):
        with model.last.register_forward_pre_hook(interrupt), pytest.raises(error):
            train(model, 1)
        train(model, 2, at(1, keep=0.0))
    assert saved(path) == (1, "backward")


def test_the_watch_outlives_its_own_error_and_says_it_once(path, capsys):
    model = nn.Linear(2, 2)
    with pn.torch.watch(model, path):
        for _ in range(2):
            assert torch.vmap(model)(torch.ones(3, 2)).shape == (3, 2)
        assert capsys.readouterr().err.count("A call could not be watched") == 1
        model(torch.full((2,), math.inf))
    assert saved(path) == (0, "arguments")


def test_a_signal_handlers_error_gets_through(path):
    class Timeout(dict):
        def keys(self):
            signal.raise_signal(signal.SIGINT)

    def handler(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGINT, handler)
    try:
        with pn.torch.watch(model := nn.Identity(), path), pytest.raises(TimeoutError):
            model(Timeout())
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.skipif(sys.platform != "linux", reason="It limits the size of files.")
def test_a_full_disk_costs_the_file_and_not_the_run(path, capsys):
    import resource

    path.write_text("older")
    model, limits = seeded(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pn.torch.watch(model, path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
        try:
            train(model, 3, at(1, keep=0.0))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.search(r"Step 1 failed: the backward.*\n.*File too large", capsys.readouterr().err)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "older"


def test_what_is_refused_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"folder.*missing"):
        pn.torch.watch(Net(), tmp_path / "missing" / "failure.pt")
    with pytest.raises(IsADirectoryError):
        pn.torch.watch(Net(), tmp_path)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        pn.torch.watch("failure.pt", Net())
    with pytest.raises(TypeError, match="path must be"):
        pn.torch.watch(Net(), None)


def test_a_relative_path_is_settled_when_the_watch_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pn.torch.watch(model := seeded(), "failure.pt"):
        monkeypatch.chdir(tmp_path.parent)
        model(NAN_BATCH)
    assert saved(tmp_path / "failure.pt") == (0, "arguments")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("watched", ["result", "original", "in a function"])
def test_a_compiled_model_keeps_its_graph(path, watched, capsys):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = seeded()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    if watched == "in a function":
        compiled = torch.compile(lambda **x: model(**x), backend=backend, fullgraph=True)
        compiled.parameters = model.parameters
    keep = torch.ones(())
    with pn.torch.watch(compiled if watched == "result" else model, path):
        train(compiled, 3, lambda step, inputs: inputs.update(keep=keep * (step != 2)))
    assert len(graphs) == 1 and saved(path) == (2, "backward")
    is_seen = "watch what torch.compile returns" not in capsys.readouterr().err
    assert is_seen == bool(torch.load(path)["calls"])
    assert is_seen or watched != "result"
    if is_seen:
        pn.torch.replay(Net(), path)
    else:
        with pytest.raises(ValueError, match="saw no call"):
            pn.torch.replay(Net(), path)


def test_it_needs_none_of_torchs_private_names(tmp_path):
    code = """if True:
        import torch, pynative as pn
        del torch._C._current_autograd_node
        pn.torch.watch(model := torch.nn.Linear(1, 1), "failure.pt")
        model(torch.tensor([torch.nan]))
    """
    assert "is saved in" in run_python("-c", code, cwd=tmp_path).stderr
    for file in Path(ROOT, "pynative/torch/watching").glob("*.py"):
        names = re.findall(r"(?<!self)\._[a-z]\w*", file.read_text(encoding="utf-8"))
        assert set(names) <= {"._fields"}, file
