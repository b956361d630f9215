"""Collectives, DDP and FSDP2 on two ranks, other ops with effects, and other processes."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from subprocesses import ENVIRONMENT, on_two_ranks
from torch import nn

import pynative as pn
from pynative.torch.effects import has_effects

JOBS = Path(__file__).parents[1] / "support" / "rank_jobs.py"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It names Linux's loopback device.")

OVERFLOW, UNDERFLOW = "overflow", "underflow to zero"
VERDICTS = {
    "every collective": ("ok", "ok"),
    "asynchronous": ("ok", "ok"),
    "functional": ("ok", "ok"),
    "absorbed overflow": ("ok", "ok"),
    "sent overflow": (OVERFLOW, "gap"),
    "overwritten fault": ("ok", "ok"),
    "half sum": ("ok", "ok"),
    "half sum overflows": ("gap", "gap"),
    "half sum cancels": ("gap", "gap"),
    "mask": ("ok", "ok"),
    "minus inf": ("ok", "gap"),
    "infinite buffer": ("ok", "ok"),
    "averaged weight": ("loss of accuracy", "loss of accuracy"),
    "custom ops": ("ok", "ok"),
    "custom op in float16": ("gap", "gap"),
    "collective only in float32": ("gap", "ok"),
    "ddp": ("ok", "ok"),
    "ddp no_sync": ("ok", "ok"),
    "ddp skips": ("ok", "ok"),
    "ddp views skip": ("ok", "ok"),
    "ddp compressed skips": ("ok", "ok"),
    "ddp overflow": (OVERFLOW, "gap"),
    "ddp gradient overflow": (OVERFLOW, "gap"),
    "ddp compressed overflow": (OVERFLOW, "gap"),
    "ddp underflow": (UNDERFLOW, "ok"),
    "fsdp": ("ok", "ok"),
    "fsdp pn.autocast": ("ok", "ok"),
    "fsdp bfloat16": ("ok", "ok"),
    "fsdp float32 sums": ("ok", "ok"),
    "fsdp one shard skips": ("ok", "ok"),
    "fsdp skips": ("ok", "ok"),
    "fsdp overflow": (OVERFLOW, "gap"),
    "fsdp underflow": (UNDERFLOW, "ok"),
    "fsdp sums underflow": (UNDERFLOW, "ok"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    printed = on_two_ranks(lambda rank: [JOBS, rank, folder], folder)
    assert not any("Traceback" in each for each in printed), printed
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    assert list(ranks[0]) == list(VERDICTS)
    return {name: [each[name] for each in ranks] for name in VERDICTS}


@on_linux
@pytest.mark.parametrize("job", VERDICTS)
def test_each_rank_has_its_verdict_and_the_bits_of_a_plain_run(outcomes, job):
    for outcome, verdict in zip(outcomes[job], VERDICTS[job], strict=True):
        assert outcome["has_same_bits"]
        assert outcome["verdict"] == verdict, outcome["text"]
        assert outcome["skipped_steps"] == int("skip" in job)


@on_linux
def test_the_reports_say_where_an_inf_comes_from(outcomes):
    assert outcomes["ddp overflow"][0]["scope"] == "module.1"
    assert outcomes["fsdp overflow"][0]["scope"] == "1"
    assert "the gradient of '3.weight'" in outcomes["fsdp underflow"][0]["text"]
    assert "Gap" not in outcomes["ddp overflow"][0]["text"]
    assert "that this rank did not send" in outcomes["ddp overflow"][1]["text"]
    assert "the sum overflowed float16" in outcomes["half sum overflows"][0]["text"]


SCRIPT = """
import sys, time, torch, torch.distributed as dist
if sys.argv[1:]:
    store = dist.FileStore("store", 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
else:
    dist.init_process_group("gloo")
rank = dist.get_rank()
dist.all_reduce(x := torch.ones(2))
dist.barrier()
dist.destroy_process_group()
print(((x * (200 if rank == 0 else 2)).half() ** 2).tolist())
time.sleep(rank)  # Torchrun would stop this rank as soon as the other has failed its check.
"""


@on_linux
def test_under_torchrun_each_rank_has_its_report(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
    audit = "-m pynative audit --torch --check -o report.json train.py"
    command = [sys.executable, *launcher.split(), str(port), *audit.split()]
    options = {"capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run(command, env=ENVIRONMENT, cwd=tmp_path, **options)
    assert done.returncode == 1
    assert "Rank 0 of 2:\nCulprit: overflow" in done.stdout, done.stderr
    assert "Rank 1 of 2:\nClean" in done.stdout
    reports = [json.loads((tmp_path / f"report.rank{i}.json").read_text()) for i in range(2)]
    assert [each["verdict"] for each in reports] == ["culprit", "clean"]


@on_linux
def test_a_script_that_makes_its_own_group_has_a_recording_for_each_rank(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    record = ["-m", "pynative", "record", "--torch", "-o", "calls.json", "train.py"]
    for rank, printed in enumerate(on_two_ranks(lambda rank: [*record, rank], tmp_path)):
        assert f"to calls.rank{rank}.json" in printed
        assert "c10d.allreduce_" in (tmp_path / f"calls.rank{rank}.json").read_text()


def rounded():
    return (torch.arange(1.0, 5.0).half() / 7).float()


def audit(fn):
    return pn.audit(pn.torch.wrap(None, fn))


def test_a_print_and_a_profiled_range_run_once(capfd):
    def run():
        with torch.profiler.record_function("block"):
            torch.ops.aten._print("once")
            return rounded()

    assert audit(run).ok
    assert capfd.readouterr().out.count("once") == 1


LOGGED = []


@torch.library.custom_op("effects::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    LOGGED.append(x.tolist())
    return x * 2


@pytest.mark.skipif(not hasattr(logged, "register_effect"), reason="It is newer than this torch.")
def test_an_effectful_custom_op_runs_once_and_its_inputs_are_checked():
    logged.register_effect(torch._library.effects.EffectType.ORDERED)
    assert audit(lambda: logged(rounded())).ok
    assert [rounded().tolist()] == LOGGED
    report = audit(lambda: logged((torch.full((1,), 300.0).half() ** 2).float()).clamp(max=1))
    assert report.culprit.kind == "overflow"


def test_an_op_that_takes_a_script_object_has_effects_unless_that_holds_packed_weights():
    with torch.library._scoped_library("objects", "DEF") as library:
        library.define("use(Tensor x, __torch__.torch.classes.c10d.ProcessGroup group) -> Tensor")
        assert has_effects(torch.ops.objects.use.default)
    assert not has_effects(torch.ops.quantized.linear.default)


def run_process():
    process = multiprocessing.get_context("fork").Process(target=int)
    process.start()
    process.join()


def run_fork():
    os.waitpid(os.fork() or os._exit(0), 0)


def load_data():
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork")
    assert len(list(loader)) == 2


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("start", "is_ok"),
    [
        (run_process, False),
        (run_fork, False),
        (lambda: subprocess.run([sys.executable, "-c", ""], check=True), False),
        (lambda: os.system(f"{sys.executable} -c ''"), False),
        (lambda: subprocess.run(["echo", "train.py"], check=True), True),
        (load_data, True),
    ],
)
def test_work_in_another_process_is_a_gap(start, is_ok):
    names = os.fork, os.system, subprocess.Popen.__init__, torch.UntypedStorage.resize_
    report = audit(lambda: (start(), rounded())[1])
    assert report.ok == is_ok, report
    assert is_ok or "whose ops are not seen" in str(report)
    assert names == (os.fork, os.system, subprocess.Popen.__init__, torch.UntypedStorage.resize_)


def test_a_weight_may_be_freed_until_the_backward_pass():
    """The cast that autograd saves must not be shown as its source, whose memory has gone."""
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 256), torch.randn(4, 256, requires_grad=True)

    def step():
        loss = layer(x).float().square().sum()
        layer.weight.untyped_storage().resize_(0)
        return torch.autograd.grad(loss, x)

    with pn.autocast(pn.float16):
        assert pn.audit(pn.torch.wrap(layer, step)).ok
