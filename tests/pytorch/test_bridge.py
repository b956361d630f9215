"""`pn.torch.wrap`: what is seen inside, what an audit follows, and what is left behind."""

import copy
import gc
import inspect
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
import torch
from subprocesses import run_python
from torch import nn

import pynative as pn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(2, 2)

    def forward(self, x, *, gain=2):
        return self.up(x) * gain


LINE = inspect.getsourcelines(Block.forward)[1] + 1


def blocks():
    return nn.Sequential(Block(), Block())


def audit(fn, *args):
    with pn.autocast(pn.float16):
        return pn.audit(pn.torch.wrap(None, fn), *args)


def overflowing():
    """[90001, 301] in float32."""
    return torch.tensor([300.0, 1.0]) @ torch.tensor([[300.0, 1.0], [1.0, 1.0]])


def test_a_wrapped_model_takes_and_returns_what_it_did():
    model, x = Block(), torch.ones(2)
    wrapped = pn.torch.wrap(model)
    out = wrapped(x, gain=3)
    assert type(out) is torch.Tensor
    assert torch.equal(out, model(x, gain=3))
    assert inspect.signature(wrapped) == inspect.signature(model.forward)
    out.sum().backward()
    assert model.up.bias.grad.tolist() == [3, 3]


@pytest.mark.parametrize("is_given", [True, False])
def test_scopes_and_lines_are_the_models_own(is_given):
    model = blocks()
    with pn.record() as calls:
        pn.torch.wrap(model if is_given else None, lambda: model(torch.ones(1, 2)))()
    found = [(x.op_name, x.scope, x.location.line) for x in calls if x.scope and not x.op_def.view]
    assert found == [
        ("aten.addmm", "0.up", LINE),
        ("aten.mul", "0", LINE),
        ("aten.addmm", "1.up", LINE),
        ("aten.mul", "1", LINE),
    ]


def test_another_module_is_named_by_its_class_and_our_scopes_come_first():
    model, teacher = blocks(), Block()

    def fn(x):
        with pn.scope("distil"):
            return model[1](x) - teacher(x)

    with pn.record() as calls:
        pn.torch.wrap(model, fn)(torch.ones(1, 2))
    assert [call.scope for call in calls.filter("linear")] == ["distil.1.up", "distil.Block.up"]


def test_each_op_passes_the_five_stages_once_however_it_is_wrapped():
    stages = []
    with pn.observe(lambda info: stages.append(info.stage)):
        pn.torch.wrap(None, pn.torch.wrap(None, torch.ones))(2)
    assert stages == ["implicit_cast", "mixed_precision", "signature_cast", "predict", "execute"]


def test_why_names_a_promotion():
    def fn(x, double):
        with pn.record() as calls:
            y = (x + double).t().tanh()
        return calls.why(y)

    why = pn.torch.wrap(None, fn)(torch.ones(2), torch.ones(2).double())
    assert (why.dtype, why.call.op_name, why.argument) == (pn.float64, "aten.add", "other")


@pytest.mark.parametrize("op", ["linear", "addmm", "aten.addmm", torch.ops.aten.addmm.default])
def test_break_on(op, monkeypatch):
    stops = []
    monkeypatch.setattr(
        "sys.breakpointhook", lambda: stops.append(inspect.stack()[1].frame.f_locals["info"])
    )
    with pn.break_on(op):
        pn.torch.wrap(blocks())(torch.ones(1, 2))
    assert [info.scope for info in stops] == ["0.up", "1.up"]
    assert stops[0].values[1].tolist() == [[1, 1]]  # Its memory is still alive.
    with pytest.raises(ValueError, match="no op named 'aten.admm'"):
        pn.break_on("aten.admm")


def test_nonfinite_passes_over_masks_and_empty_tensors():
    def fn():
        torch.empty(999).fill_(0).masked_fill(torch.ones(999) > 0, -torch.inf)
        return overflowing() + 1

    seen = []
    with pn.autocast(), pn.observe(lambda x: pn.nonfinite(x) and seen.append((x.op_name, x.stage))):
        pn.torch.wrap(None, fn)()
    assert [name for name, stage in seen if stage == "execute"] == ["aten.mm"]


def test_a_recording_is_saved_and_holds_no_tensor(tmp_path):
    with pn.autocast(), pn.record() as calls:
        out = weakref.ref(pn.torch.wrap(blocks())(torch.ones(1, 2)).untyped_storage())
    assert out() is None
    calls.save(tmp_path / "a.html")
    calls.save(tmp_path / "a.json")
    assert "aten.addmm" in (tmp_path / "a.html").read_text()


def test_a_generators_steps_are_bridged_and_its_callers_code_is_not():
    def products(x):
        yield x @ x
        yield x @ x

    x = torch.eye(2)
    with pn.autocast(pn.float16):
        pairs = [(each.dtype, (x @ x).dtype) for each in pn.torch.wrap(None, products)(x)]
    assert pairs == [(torch.float16, torch.float32)] * 2


def test_torchs_errors_arrive_as_they_are():
    with pn.record(), pytest.raises(RuntimeError, match="can't be cast to the desired") as caught:
        pn.torch.wrap(None, lambda: torch.ones(2, dtype=torch.int64).add_(0.5))()
    assert not isinstance(caught.value, pn.DispatchError)


@pytest.mark.parametrize("args", [(len,), (None,), (None, 3), ("model", len)])
def test_wrap_refuses_what_it_cannot_wrap(args):
    with pytest.raises(TypeError, match="^wrap: "):
        pn.torch.wrap(*args)


def written_through_a_view():
    cache = torch.zeros(3, 2, dtype=torch.float16)
    cache[1].copy_(overflowing())
    return cache.t()[0]


def into_out(out):
    return torch.add(overflowing(), 1, out=out)


HARMFUL = {
    "item": lambda: overflowing()[0].item(),
    "tolist": lambda: overflowing().tolist(),
    "numpy": lambda: float(overflowing().float().numpy().sum()),
    "repr": lambda: repr(overflowing()),
    "a list as data": lambda: torch.tensor([overflowing()[0]]),
    "pickle": lambda: pickle.dumps(overflowing()),
    "deepcopy": lambda: copy.deepcopy(overflowing()) + 1,
    "a branch": lambda: torch.ones(1) if overflowing().max() < 1e5 else torch.zeros(1),
    "a mask": lambda: torch.ones(2)[overflowing() < 1e5].sum(),
    "a view": written_through_a_view,
    "out": lambda: into_out(torch.zeros(2, dtype=torch.float16)),
    "an empty out": lambda: into_out(torch.empty(0, dtype=torch.float16)),
    "a clamp": lambda: overflowing().clamp(max=65000),
    "a clamp in place": lambda: overflowing().clamp_(-65504, 65504),
    "a clamp by tensors": lambda: overflowing().clamp(torch.tensor(-65e3), torch.tensor(65e3)),
    "hardtanh": lambda: nn.functional.hardtanh(overflowing(), -65504.0, 65504.0),
    "nan_to_num": lambda: overflowing().nan_to_num(),
    "dropout": lambda: nn.functional.dropout(overflowing().repeat(20), 0.5),
    "foreach": lambda: torch._foreach_add([overflowing(), torch.ones(2)], 1),
    "resize": lambda: overflowing().resize_(9)[:2] + 1,
}


@pytest.mark.parametrize("name", HARMFUL)
def test_an_overflow_is_followed(name):
    culprit = audit(HARMFUL[name]).culprit
    assert (culprit.kind, culprit.op_name, culprit.true_value) == ("overflow", "aten.mm", 90_001)


def test_an_absorbed_overflow_is_clean_though_autograd_keeps_it():
    report = audit(
        lambda w: nn.functional.hardtanh(w @ w), torch.full((2, 2), 300.0).requires_grad_()
    )
    assert report.ok, report
    assert [each.kind for each in report.findings] == ["overflow"]


def test_a_wrong_tensor_that_a_module_keeps_is_a_gap():
    model = Block()
    report = audit(lambda: setattr(model, "last", overflowing()) or model.last.tanh())
    assert ["outlives" in each.reason for each in report.gaps] == [True]


def test_random_numbers_are_torchs_and_no_gap():
    def fn():
        torch.manual_seed(0)
        x = nn.functional.dropout(torch.randn(9, 9, dtype=torch.float16).t(), 0.5)
        return x, torch.multinomial(x.abs().float() + 1, 2), torch.rand(3)

    report = pn.audit(pn.torch.wrap(None, fn))
    assert report.ok, report
    torch.testing.assert_close(report.result, fn(), rtol=0, atol=0)


def half():
    return torch.ones(2, 2) @ torch.full((2, 2), 0.1)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda: half().to_sparse().to_dense(), "torch.sparse_coo"),
        (lambda: half().to(torch.float8_e4m3fnuz).float(), "torch.float8_e4m3fnuz"),
        (lambda: half().view(torch.int16) + 1, "bits"),
        (lambda: torch.from_numpy(np.square(half().numpy())) + 1, "NumPy"),
        (lambda: torch.native_dropout(half(), 0.5, True), "is random"),
        (lambda: ThreadPoolExecutor(1).submit(torch.square, half()).result(), "no wrapped"),
    ],
)
def test_gaps(fn, words):
    report = audit(fn)
    assert not report.ok
    assert words in report.gaps[0].reason
    assert report.gaps[0].location.file == __file__


@pytest.mark.parametrize(("factor", "culprit"), [(1, None), (1e6, "aten._to_copy")])
def test_float8_is_followed(factor, culprit):
    report = audit(lambda: (half().float() * factor).to(torch.float8_e5m2).float())
    assert (report.culprit and report.culprit.op_name, report.gaps) == (culprit, ())


def with_a_floor():
    x = torch.zeros(2).half()
    x[x == 0] = 1e-9
    return x.log()


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (with_a_floor, "underflow to zero"),
        (lambda: torch.tensor([1e5, 1], dtype=torch.float16) / 2, "overflow"),
        (lambda: 1e-9 / torch.ones(1).half().new_tensor(1e-8).float(), "underflow to zero"),
        (lambda: torch.tensor(range(999), dtype=torch.bfloat16).sin(), "loss of accuracy"),
    ],
)
def test_pythons_numbers_are_followed_as_torch_rounds_them(fn, kind):
    report = pn.audit(pn.torch.wrap(None, fn))
    assert (report.culprit.kind, report.culprit.location.file) == (kind, __file__)
    assert torch.equal(report.result, fn())


def test_a_module_in_another_thread_is_a_gap():
    model = Block().half()
    with ThreadPoolExecutor(1, "worker") as pool:
        report = audit(lambda: pool.submit(model, torch.ones(2).half()).result().float())
    assert "in the thread 'worker_0'" in report.gaps[0].reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_16_bit_functions_in_a_new_thread_are_a_gap(dtype):
    def square(x):
        return (x.to(dtype) * x.to(dtype)).float()

    with ThreadPoolExecutor(1, "worker") as pool:
        report = audit(lambda: pool.submit(square, torch.ones(2)).result() + half() * 1)
        assert pool.submit(sys.getprofile).result() is threading.getprofile() is None
    reasons = ["a 16-bit tensor was used in the thread 'worker_0'"] * (dtype is torch.float16)
    assert [each.reason for each in report.gaps] == reasons


def test_a_thread_that_inherits_the_scopes_is_followed_only_in_a_wrapped_call():
    model, x = Block().half(), torch.ones(2).half()

    def in_thread(fn):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(copy_context().run, fn, x).result().float()

    assert "a module ran in 16 bits" in str(audit(lambda: in_thread(model)))
    assert audit(lambda: in_thread(pn.torch.wrap(model))).ok


def test_an_unwrapped_function_is_told_of_wrap():
    assert "pn.torch.wrap" in pn.audit(lambda: Block()(torch.ones(2))).gaps[0].reason


def test_an_audit_inside_a_wrapped_function_sees_reads():
    with pn.autocast(pn.float16):
        report = pn.torch.wrap(None, pn.audit)(HARMFUL["tolist"])
    assert report.culprit.kind == "overflow"


def test_a_method_of_a_module_is_wrapped():
    model = Block()
    with pn.autocast(pn.float16):
        assert pn.audit(model.forward, torch.full((2,), 1e6)).culprit.scope == "up"


def test_memory_that_moves_is_never_read():
    def fn(x):
        x.add_(1)
        x.untyped_storage().resize_(0)
        gc.collect()
        return torch.ones(1)

    assert "resized" in audit(fn, torch.ones(10**6, dtype=torch.float16)).gaps[0].reason


def torchs_state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    flags = [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")]
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    kernels = torch._C._dispatch_dump_table("aten::mm")
    return str((keys, flags, modes, hooks, torch.autocast.__init__)), kernels


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "observer", "backward"])
def test_torch_is_as_it_was_after_an_error(error, where):
    def fail(place):
        if place == where:
            raise error

    def step():
        out = model(torch.ones(1, 2))
        out.register_hook(lambda g: fail("backward"))
        with pn.autocast(pn.bfloat16):
            fail("forward")
        out.sum().backward()

    model, before = blocks(), torchs_state()
    with pytest.raises(error), pn.autocast(), pn.observe(lambda info: fail("observer")):
        pn.audit(pn.torch.wrap(model, step))
    assert torchs_state() == before
    assert model(torch.ones(2)).dtype is torch.float32


def test_other_threads_are_untouched_and_may_be_wrapped_too():
    model, x, meeting = blocks(), torch.ones(1, 2), threading.Barrier(3, timeout=20)

    def forward():
        meeting.wait()
        dtype = model(x).dtype
        meeting.wait()
        return dtype

    def wrapped(dtype):
        with pn.autocast(dtype), pn.record() as calls:
            return pn.torch.wrap(model, forward)(), len(calls.filter("aten.addmm"))

    before = torchs_state()
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(forward), *(pool.submit(wrapped, x) for x in ("float16", "bfloat16"))]
    assert [x.result() for x in runs] == [torch.float32, (torch.float16, 2), (torch.bfloat16, 2)]
    assert torchs_state() == before


def test_importing_pynative_does_not_import_torch(tmp_path):
    result = run_python("-c", "import sys, pynative; print('torch' in sys.modules)", cwd=tmp_path)
    assert result.stdout == "False\n"


def test_a_torch_that_lacks_a_private_name_gets_one_clear_error(tmp_path):
    code = "import torch, pynative as pn; del torch._C._current_autograd_node; pn.torch.wrap"
    errors = run_python("-c", code, cwd=tmp_path).stderr
    assert errors.count("Traceback") == 1
    assert "ImportError: pn.torch needs torch._C:_current_autograd_node, which torch 2." in errors


SCRIPT = """
import sys
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), nn.Linear(4, 2))
optimizer = torch.optim.Adam(model.parameters())
for x, y in torch.utils.data.DataLoader([(torch.randn(4) * float(sys.argv[1]), 1)] * 4, 2):
    loss = nn.CrossEntropyLoss()(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss:.2f}")
"""


@pytest.mark.parametrize(
    ("words", "code", "expected"),
    [
        ("record --torch train.py 1", 0, "aten.addmm"),
        ("audit --check --torch --autocast float16 train.py 1", 0, "Clean. No culprit"),
        ("audit --check --torch --autocast float16 train.py 1e6", 1, "at train.py:10\n  in 0.0\n"),
    ],
)
def test_the_command_follows_a_script_that_knows_nothing_of_us(words, code, expected, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run_python("-m", "pynative", *words.split(), cwd=tmp_path)
    assert (result.returncode, result.stderr) == (code, "")
    assert expected in result.stdout


@pytest.mark.parametrize(
    ("stage", "edit"),
    [
        ("implicit_cast", lambda info: info.cast(info.operands[0], "", pn.float64, "")),
        ("predict", lambda info: info.attrs.update(alpha=2)),
        ("execute", lambda info: setattr(info, "result", info.values[0])),
    ],
)
def test_an_edit_of_torchs_call_is_an_error(stage, edit):
    x = torch.ones(2)
    editing = pn.observe(lambda info: info.stage == stage and edit(info))
    with pytest.raises(ValueError, match="PyTorch runs its ops as they were called"), editing:
        pn.torch.wrap(None, torch.add)(x, x)
