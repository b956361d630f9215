"""`pn.autocast` over torch's ops does what CUDA's autocast does."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import pynative as pn
from pynative.torch import lists
from pynative.torch.autocast_key import cuda_autocast_ops

CALLS = {
    "linear": lambda a, b: F.linear(a, b),
    "matmul": lambda a, b: a @ b,
    "einsum": lambda a, b: torch.einsum("ij,jk", a, b),
    "inner": torch.inner,
    "conv1d": lambda a, b: F.conv1d(a.unsqueeze(0), b.unsqueeze(2)),
    "conv1d, padded": lambda a, b: F.conv1d(a.unsqueeze(0), b.unsqueeze(2), padding="same"),
    "prelu": lambda a, b: F.prelu(a, b.select(0, 0)),
    "softmax": lambda a, b: a.softmax(-1),
    "softmax with a dtype": lambda a, b: a.softmax(-1, dtype=torch.float16),
    "sum": lambda a, b: a.sum(),
    "mean": lambda a, b: a.mean(),
    "norm": lambda a, b: a.norm(),
    "cumsum": lambda a, b: a.cumsum(0),
    "exp": lambda a, b: a.exp(),
    "square": lambda a, b: a.square(),
    "layer_norm": lambda a, b: F.layer_norm(a, [4]),
    "group_norm": lambda a, b: F.group_norm(a, 2),
    "gelu": lambda a, b: F.gelu(a),
    "softplus": lambda a, b: F.softplus(a),
    "mse_loss": F.mse_loss,
    "addcmul": lambda a, b: torch.addcmul(a, a, b),
    "atan2": torch.atan2,
    "cat": lambda a, b: torch.cat([a, b]),
    "trace": lambda a, b: a.trace(),
    "reflection pad": lambda a, b: F.pad(a, (1, 1), "reflect"),
    "interpolate": lambda a, b: F.interpolate(a.unsqueeze(0), scale_factor=2),
    "in place": lambda a, b: a.exp_(),
}
DTYPES = [
    (torch.float32, torch.float32),
    (torch.float16, torch.float16),
    (torch.float16, torch.float32),
    (torch.float64, torch.float64),
]


def dtype_on_cuda(call, dtypes):
    """Fake tensors take CUDA's real autocast kernels, with no GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            return call(*[torch.empty(4, 4, dtype=each, device="cuda") for each in dtypes]).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_dtypes_are_cudas(name, dtypes):
    inputs = [torch.ones(4, 4, dtype=each) for each in dtypes]
    with pn.autocast(pn.float16):
        result = pn.torch.wrap(None, CALLS[name])(*inputs)
    assert result.dtype == dtype_on_cuda(CALLS[name], dtypes)


def test_every_op_on_cudas_lists_has_a_rule():
    assert {each.stem for each in cuda_autocast_ops()} <= {*lists.AUTOCAST_RULES, lists.BANNED}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gradients_have_the_bits_of_torchs_autocast_where_the_lists_agree(dtype):
    ours, torchs, x = mlp(), mlp(), torch.randn(5, 8)
    with torch.autocast("cpu", getattr(torch, dtype)):
        loss = (torchs(x) * torchs(-x)).float().mean()
    loss.backward()
    with pn.autocast(dtype), pn.record():
        pn.torch.wrap(ours, lambda: (ours(x) * ours(-x)).float().mean().backward())()
    for a, b in zip(ours.parameters(), torchs.parameters(), strict=True):
        assert torch.equal(a.grad, b.grad)


def test_a_large_product_is_rounded_once():
    a, b = torch.randn(4, 300), torch.randn(300, 300)
    with pn.autocast(pn.float16):
        result = pn.torch.wrap(None, torch.mm)(a, b)
    assert torch.equal(result, (a.half().float() @ b.half().float()).half())


def test_casts_are_decisions_with_reasons():
    model = mlp()
    with pn.autocast(pn.float16), pn.record() as calls:
        out = pn.torch.wrap(model)(torch.randn(5, 8))
    first = calls.filter("linear")[0]
    assert (first.op_name, first.scope, first.location.file) == ("aten.addmm", "0", __file__)
    assert {(x.stage, x.arg, x.source, x.target) for x in first.casts} == {
        ("mixed_precision", arg, pn.float32, pn.float16) for arg in ("self", "mat1", "mat2")
    }
    assert "Parameter '0.weight', aten.linear runs low under autocast" in str(first)
    assert not calls.filter("aten._to_copy")
    assert sum(row.bytes for row in calls.casts()) == 2 * (5 * 8 + 9 * 16 + 17 * 4)
    assert calls.why(out).rule.startswith("autocast cast")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_can_ask_about_autocast_and_turn_it_off(device):
    def fn(x):
        with torch.autocast(device, enabled=False):
            wide = x @ x
        return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), wide, x @ x

    with pn.autocast(pn.bfloat16):
        is_on, dtype, wide, low = pn.torch.wrap(None, fn)(torch.eye(2))
    assert (is_on, dtype, wide.dtype, low.dtype) == (True, torch.bfloat16, torch.float32, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_code_that_was_written_for_a_gpu_runs_low(dtype):
    def fn(x):
        with torch.autocast("cuda", dtype=dtype):
            return x @ x

    with pn.autocast(pn.float16):
        assert pn.torch.wrap(None, fn)(torch.eye(2)).dtype is dtype


def test_autocast_opens_and_closes_inside_a_wrapped_function():
    def fn(x):
        results = [x @ x]
        with pn.autocast(pn.float16):
            results.append(x @ x)
            with pn.autocast(None):
                results.append(x @ x)
            results.append(x @ x)
        with torch.autocast("cpu", torch.bfloat16):
            results.append((x @ x).softmax(0))  # By the CPU's lists.
        return [str(each.dtype)[6:] for each in [*results, x @ x]]

    expected = ["float32", "float16", "float32", "float16", "bfloat16", "float32"]
    assert pn.torch.wrap(None, fn)(torch.eye(2)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [16, 16, 16]),
        ({"keep_float32": ["0"]}, [32, 32, 16]),
        ({"keep_float32": ["1"]}, [16, 32, 16]),
        ({"rules": {"linear": "float32"}}, [32, 32, 32]),
        ({"rules": {"aten.relu": "float32"}}, [16, 32, 16]),
    ],
)
def test_options(options, expected):
    model, bits = mlp(), []
    for layer in model:
        layer.register_forward_hook(lambda _, x, out: bits.append(out.itemsize * 8))
    with pn.autocast(pn.float16, **options):
        pn.torch.wrap(model)(torch.randn(5, 8))
    assert bits == expected


def test_level_all_runs_arithmetic_low():
    with pn.autocast(pn.float16, level="all"):
        results = pn.torch.wrap(None, lambda x: [x * 2, x.exp(), x.mean()])(torch.ones(3))
    assert {each.dtype for each in results} == {torch.float16}


def test_what_cuda_refuses_is_refused():
    with pn.autocast(pn.float16), pytest.raises(ValueError, match="BCEWithLogitsLoss"):
        pn.torch.wrap(nn.BCELoss())(torch.rand(2), torch.rand(2))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_recurrent_and_fused_layers_run_low(grad_mode):
    layers = [nn.LSTM(8, 8), nn.GRU(8, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)]
    for layer in layers:
        for weight in layer.parameters():
            weight.data.fill_(1)
        with grad_mode(), pn.autocast(pn.float16):
            report = pn.audit(layer.eval(), torch.full((1, 2, 8), 1e5))
        assert "overflow" in [each.kind for each in report.findings]


def test_a_weight_is_cast_again_after_it_is_written():
    layer = nn.Linear(1, 1, bias=False)

    def fn():
        results = []
        for value in (1.0, 2.0):
            layer.weight.data.fill_(value)
            results.append(layer(torch.ones(1)).item())
        return results

    with pn.autocast(pn.float16):
        assert pn.torch.wrap(layer, fn)() == [1, 2]


def test_a_source_that_is_written_no_longer_stands_for_its_cast():
    layer = nn.Linear(4, 4)

    def step():
        x = torch.randn(3, 4)
        out = layer(x)
        x.mul_(100)  # The backward pass uses the cast, which was made before this.
        out.float().sum().backward()

    with pn.autocast(pn.float16):
        report = pn.audit(pn.torch.wrap(layer, step))
    assert report.ok, report


def test_a_cast_that_an_op_returns_is_audited():
    with pn.autocast(pn.float16):
        report = pn.audit(pn.torch.wrap(None, torch.einsum), "ij->ji", torch.full((2, 2), 1e5))
    assert (report.culprit.kind, report.culprit.true_value) == ("overflow", 1e5)


def test_autocast_reaches_into_a_custom_op():
    @torch.library.custom_op("pynative_tests::gram", mutates_args=())
    def gram(x: torch.Tensor) -> torch.Tensor:
        return (x @ x.T).float()

    with pn.autocast(pn.float16):
        assert pn.audit(pn.torch.wrap(None, gram), torch.ones(2, 2)).ok
        report = pn.audit(pn.torch.wrap(None, gram), torch.full((2, 2), 300.0))
    assert report.result.isinf().all()
    assert (report.culprit.op_name, report.culprit.true_value) == ("pynative_tests.gram", 180_000)
