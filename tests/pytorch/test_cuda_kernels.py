"""16-bit ops give the results of CUDA's kernels, and a report says whose arithmetic it audited."""

import functools
import json
import math

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import pynative as pn
from pynative.torch import lists

aten = torch.ops.aten
HALVES = [torch.float16, torch.bfloat16]
STALLS = {torch.float16: 2048, torch.bfloat16: 256}  # Where x + 1 rounds to x.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def on_cuda(fn, *args, **kwargs):
    """Call a function with CUDA's kernels, and with no casts."""

    def uncast():
        with torch.autocast("cpu", enabled=False):
            return fn(*args, **kwargs)

    with pn.autocast(pn.float16):
        return pn.torch.wrap(None, uncast)()


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def with_gradients(fn, inputs, dtype):
    inputs = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
    result = fn(*inputs)
    return result, *torch.autograd.grad(result, inputs, torch.ones_like(result))


TOKENS = torch.arange(4096) % 2

ONE_KERNEL = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [4], w, b), [(4096, 4), (4,), (4,)]),
    "batch_norm": (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [(4096, 4), (4,), (4,)],
    ),
    "embedding": (lambda w: F.embedding(TOKENS, w), [(2, 4)]),
    "nll_loss": (lambda x: F.nll_loss(x, TOKENS), [(4096, 2)]),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), [(1, 1, 4, 4, 4)]),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 2), [(1, 1, 63, 63)]),
    "fold": (lambda x: F.fold(x, 15, 8), [(1, 64, 64)]),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        [(1, 1, 50, 50), (1, 9, 9, 2)],
    ),
    "conv1d": (F.conv1d, [(1024, 1, 1), (1, 1, 1)]),
    "mm": (torch.mm, [(3, 40), (40, 3)]),
    "add": (lambda x: x + 0.1234, [(99,)]),
    "mul": (lambda x: x * 0.1234, [(99,)]),
    "div": (lambda x: x / 1e5, [(99,)]),
    "weight_norm": (lambda v, g: aten._weight_norm_interface(v, g)[0], [(4, 99), (4, 1)]),
    "narrow rows": (lambda w: w[TOKENS], [(2, 32)]),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_results_and_gradients_are_rounded_once(name, dtype, threads):
    fn, shapes = ONE_KERNEL[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    found = on_cuda(with_gradients, fn, inputs, dtype)
    expected = with_gradients(fn, inputs, torch.float32)
    torch.testing.assert_close(found, [each.to(dtype) for each in expected], rtol=0, atol=0)


@pytest.mark.parametrize("bias_shape", [None, (), (9000,), (3, 1), (3, 9000)])
def test_a_large_matrix_is_widened_in_blocks(bias_shape):
    x, weight = (torch.randint(-9, 9, shape).half() for shape in [(3, 500), (9000, 500)])
    inputs = [x, weight.T] if bias_shape is None else [torch.randn(bias_shape).half(), x, weight.T]
    product = torch.mm if bias_shape is None else functools.partial(torch.addmm, beta=0, alpha=2)
    for fn in (product, *([] if bias_shape is None else [torch.addmm])):
        with torch.profiler.profile(profile_memory=True) as profile:
            found = on_cuda(fn, *inputs)
        torch.testing.assert_close(found, fn(*(each.float() for each in inputs)).half())
        assert max(each.self_cpu_memory_usage for each in profile.events()) < weight.nbytes


def test_a_long_softmax_does_not_overflow():
    found = on_cuda(torch.log_softmax, torch.zeros(128_256, dtype=torch.float16), 0)
    assert found[0] == half(-math.log(128_256))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", sorted(lists.ROUNDED_ONCE_ON_CPU))
def test_the_cpus_kernels_that_are_kept_round_once(name, dtype):
    fn = getattr(aten, name)
    is_binary = name in ("add", "div", "mul", "sub") or name.endswith("_backward")
    inputs = (torch.rand(2 if is_binary else 1, 999) + 0.1).to(dtype)
    differs = fn(*inputs) != fn(*inputs.float()).to(dtype)
    assert differs.sum() <= 2  # Two float32 formulas may fall on either side of a tie.


def test_numbers_stay_in_float32_in_every_form():
    expected = half(-60_000.0).float().add(1e5).half()
    assert on_cuda(torch.add, half(-60_000), 1e5) == expected
    assert on_cuda(torch.add, half(-60_000), half(1), alpha=1e5) == expected
    assert on_cuda(torch.add, half(-60_000), torch.tensor(1e5)) == expected
    assert on_cuda(torch.div, 1e5, half(4)) == half(25_000)
    assert on_cuda(torch.clamp, half(2), -1e5, 1e5) == 2

    x = half(-60_000, 7)
    view = x[:1]
    assert on_cuda(view.add_, 1e5) is view
    assert x.tolist() == [expected.item(), 7] and x._version == 1

    out = half()
    assert on_cuda(torch.add, half(-60_000), 1e5, out=out) is out
    assert torch.equal(out, expected)

    tensors = [half(-60_000), torch.tensor([1.0]), half(-60_000)]
    wanted = [expected, torch.tensor([100_001.0]), expected]
    torch.testing.assert_close(list(on_cuda(torch._foreach_add, tensors, 1e5)), wanted)
    on_cuda(torch._foreach_add_, tensors, [1e5] * 3)
    torch.testing.assert_close(tensors, wanted)


def test_a_product_may_ask_for_a_float32_result():
    x = half(300)[None]
    assert on_cuda(torch.mm, x, x, out_dtype=torch.float32).item() == 90_000


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_strides_and_promotion_are_torchs():
    x = torch.ones(2, 3, 4, 5).half().contiguous(memory_format=torch.channels_last)
    broadcast = torch.ones(5).half().expand(x.shape)
    for fn in (
        lambda: torch.add(broadcast, x, alpha=2),
        lambda: torch.add(x, 2, out=half()),
        lambda: torch.add(x, x.float(), alpha=2),
        lambda: torch.add(x, x.bfloat16(), alpha=2),
        lambda: torch.add(x[0, 0, 0, 0], torch.tensor(2.0)),
        lambda: torch.view_as_real(x * 2j),
        lambda: x.sum(0, dtype=torch.float32),
        lambda: x.sum(0, dtype=torch.float16),
        lambda: torch.mul(x.to_sparse(), 2).to_dense(),
    ):
        found, expected = on_cuda(fn), fn()
        torch.testing.assert_close(found, expected, check_stride=True)


def test_what_cuda_does_in_16_bits_stays_in_16_bits():
    assert on_cuda(torch.nan_to_num, half(math.inf)) == 65_504
    assert on_cuda(torch.nextafter, half(1), half(2)) == 1 + 2**-10
    assert on_cuda(torch.eq, half(0.1), 0.1)
    assert on_cuda(torch.sub, torch.tensor([2049]), half(2048)) == 0
    for fn in (
        lambda: half(1).masked_fill(torch.tensor([True]), -1e9),
        lambda: torch.mm(half(1)[None], torch.ones(1, 1)),
        lambda: torch.linalg.inv(half(1)[None]),
        lambda: torch.special.ndtri(half(0.5)),
    ):
        with pytest.raises(RuntimeError):
            on_cuda(fn)


def test_random_draws_are_torchs():
    expected = torch.empty(99).half().exponential_()
    torch.manual_seed(0)
    assert torch.equal(on_cuda(torch.empty(99).half().exponential_), expected)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: aten.native_layer_norm(x, [4], w, w, 1e-5),
        lambda x, w: aten.native_group_norm(x, w, w, 2, 4, 1, 2, 1e-5),
        lambda x, w: aten.native_batch_norm(x, w, w, w, w, False, 0.1, 1e-5),
    ],
)
def test_saved_statistics_have_cudas_dtypes(norm):
    def dtypes(device):
        x, w = (torch.ones(shape, dtype=torch.float16, device=device) for shape in [(2, 4), (4,)])
        return [each.dtype for each in norm(x, w)]

    with FakeTensorMode():
        expected = dtypes("cuda")
    assert on_cuda(dtypes, "cpu") == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_a_backward_pass_may_follow_the_wrapped_call(norm, dtype):
    layer = norm(4).to(dtype)
    on_cuda(layer, torch.randn(8, 4).half()).sum().backward()
    assert layer.bias.grad.tolist() == [8] * 4


def test_running_statistics_are_written():
    layer = nn.BatchNorm1d(1, momentum=0.5).half()
    on_cuda(layer, half(2, 6)[:, None])
    assert (layer.running_mean.item(), layer.running_var.item()) == (2, 4.5)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
def test_fused_optimizers(optimizer):
    def stepped(dtype):
        weights = [nn.Parameter(torch.ones(size, dtype=dtype)) for size in (64, 3)]
        for each in weights:
            each.grad = torch.ones_like(each)
        optimizer(weights, lr=0.5, fused=True).step()
        return [each.detach().bfloat16() for each in weights]

    found = on_cuda(stepped, torch.bfloat16)
    torch.testing.assert_close(found, stepped(torch.float32), rtol=0, atol=0)


INDEXED_SUMS = {
    "scatter_add": lambda out, i, x: out.scatter_add(0, i[:, None].expand_as(x), x),
    "scatter_add_": lambda out, i, x: out.scatter_add_(0, i[:, None].expand_as(x), x),
    "scatter_reduce": lambda out, i, x: out.scatter_reduce(0, i[:, None].expand_as(x), x, "sum"),
    "scatter": lambda out, i, x: out.scatter(0, i[:, None].expand_as(x), 1, reduce="add"),
    "index_add": lambda out, i, x: out.index_add(0, i, x),
    "index_add out": lambda out, i, x: torch.index_add(out, 0, i.int(), x, out=out.new_empty(0)),
    "index_put": lambda out, i, x: out.index_put((i,), x, accumulate=True),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", INDEXED_SUMS)
def test_sums_by_index_round_after_each_addition(name, dtype, threads):
    index = (torch.arange(3003) < 3).long()
    out, ones = torch.zeros(3, 33, dtype=dtype), torch.ones(3003, 33, dtype=dtype)
    found = on_cuda(INDEXED_SUMS[name], out, index, ones)
    assert found.tolist() == [[STALLS[dtype]] * 33, [3] * 33, [0] * 33]


@pytest.mark.parametrize(
    ("shape", "place", "expected"),
    [
        ((40, 1, 2), lambda i: (slice(None), i), 300),
        ((1, 40, 1), lambda i: (i, slice(None), i), 256),
        ((1, 1, 20), lambda i: (i, i), 300),
    ],
)
def test_index_put_stalls_only_on_long_rows(shape, place, expected):
    x = torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)
    on_cuda(lambda: x[place(torch.zeros(300, dtype=torch.long))].sum().backward())
    assert x.grad.unique().tolist() == [expected]


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_options_of_sums_by_index():
    start, index, x = half(10, 20), torch.tensor([0, 0]), half(1, 4, 9)
    assert on_cuda(start.index_add, 0, index, x[:2], alpha=2).tolist() == [20, 20]
    assert on_cuda(start.scatter_reduce, 0, index, x, "mean").tolist() == [5, 20]
    assert on_cuda(start.scatter_reduce, 0, index, x, "prod").tolist() == [40, 20]
    mean = on_cuda(start.index_reduce, 0, index, x[:2], "mean", include_self=False)
    assert mean.tolist() == [2.5, 20]
    assert on_cuda(start.scatter, 0, index[:1], x).tolist() == [1, 20]


def test_an_audit_finds_a_stalled_sum_only_in_cudas_arithmetic():
    def pooled(x):
        return x.new_zeros(1).scatter_add(0, torch.zeros(1024, dtype=torch.long), x)

    ones = torch.ones(1024, dtype=torch.bfloat16)
    assert pn.audit(pn.torch.wrap(None, pooled), ones).ok
    with pn.autocast(pn.bfloat16):
        culprit = pn.audit(pn.torch.wrap(None, pooled), ones).culprit
    assert (culprit.op_name, culprit.value, culprit.is_cpu_only) == ("aten.scatter_add", 256, False)


def audit_of_a_step(device):
    model = nn.Sequential(nn.Embedding(16, 32), nn.LayerNorm(32), nn.Linear(32, 16))
    model.to(device, torch.bfloat16)
    tokens = torch.randint(16, (4096,), device=device)

    def step():
        F.cross_entropy(model(tokens).float(), tokens).backward()

    return pn.audit(pn.torch.wrap(model, step))


def test_a_bfloat16_step_is_ok_under_autocast(threads):
    with pn.autocast(pn.bfloat16):
        report = audit_of_a_step("cpu")
    assert report.ok and report.arithmetic == "cuda", report
    assert "arithmetic was CUDA's" in str(report)


def test_a_bfloat16_step_is_ok_under_emulation(threads):
    with pn.torch.emulate_cuda():
        report = audit_of_a_step("cuda")
    assert report.ok and report.arithmetic == "cuda", report


def test_the_emulation_leaves_cpu_tensors_to_the_cpu():
    with pn.torch.emulate_cuda():
        x = half(-60_000)
        report = pn.audit(lambda: ((x.cuda() + 1e5).item(), (x + 1e5).item()))
    assert report.result == (40_000, math.inf) and report.arithmetic == "mixed"


def test_a_scalar_tensor_is_rounded_only_if_it_is_on_the_device():
    with pn.torch.emulate_cuda():
        x, scale = half(0.5).cuda(), torch.tensor(2.0**16)
        assert (x * scale).item() == 2**15
        assert (x * scale.cuda()).item() == math.inf


def test_a_fault_of_the_cpus_kernel_is_reported_as_such(tmp_path):
    report = audit_of_a_step("cpu")
    assert report.culprit.is_cpu_only and report.arithmetic == "cpu", report
    for words in ("Only the CPU's", "pn.torch.emulate_cuda()", "--cuda", "was the CPU's"):
        assert words in str(report)
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["arithmetic"] == "cpu" and saved["culprit"]["is_cpu_only"]


@pytest.mark.parametrize(
    ("fn", "x", "is_cpu_only"),
    [
        (lambda x: x + 1e5, half(-60_000), True),
        (lambda x: x + 1e5, half(1), False),
        (lambda x: x - 1.0004, half(1), True),
        (lambda x: x * 1e-4, half(1e-4), False),
        (lambda x: x * 3e-4, half(3e-4), False),  # A subnormal has few digits on any device.
        (lambda x: torch.tensor([2049]) - x, half(2048), False),
        (lambda x: x.clamp(max=60_000), half(65_000), False),
        (lambda x: x[:1].index_add(0, torch.zeros(4096).long(), x), torch.ones(4096).half(), False),
    ],
)
def test_a_fault_that_cuda_has_too_is_not_blamed_on_the_cpu(fn, x, is_cpu_only):
    report = pn.audit(pn.torch.wrap(None, fn), x)
    assert report.culprit.is_cpu_only is is_cpu_only
    assert ("emulate_cuda" in str(report)) is is_cpu_only


def test_a_run_with_no_16_bit_arithmetic_of_torchs_names_none():
    for report in (
        pn.audit(lambda x: x + x, pn.ones(2, dtype=pn.float16)),
        pn.audit(pn.torch.wrap(None, lambda x: (x + x).half()), torch.ones(2)),
    ):
        assert report.arithmetic is None and "arithmetic" not in str(report)


@pytest.mark.parametrize("has_head", [False, True])
def test_only_an_rnn_may_run_in_float16_when_bfloat16_was_asked_for(has_head):
    rnn, head = nn.GRU(4, 4), nn.Linear(4, 4)

    def run(x):
        with torch.autocast("cuda", torch.float16, enabled=has_head):
            x = head(x)
        return rnn(x)[0].tanh()

    with pn.autocast(pn.bfloat16):
        report = pn.audit(pn.torch.wrap(None, run), torch.randn(3, 4))
    assert report.ok is not has_head, report
