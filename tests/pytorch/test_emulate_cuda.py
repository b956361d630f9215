"""Code that was written for a GPU runs under `emulate_cuda` as it would there."""

import contextlib
import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_names import torch_names

import pynative as pn

F16, BF16, CUDA = torch.float16, torch.bfloat16, torch.device("cuda", 0)


@pytest.fixture
def emulated():
    with pn.torch.emulate_cuda():
        yield


def layer(value=300.0):
    """On two inputs of 300 it gives 180,000, which float16 cannot hold."""
    made = nn.Linear(2, 1, bias=False)
    nn.init.constant_(made.weight, value)
    return made


def on_default_device():
    with torch.device("cuda"):
        return torch.ones(2)


def saved_and_loaded(x, **options):
    torch.save(x, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


ON_CUDA = {
    "cuda": lambda x: x.cuda(),
    "cuda, by index": lambda x: x.cuda(0, non_blocking=True),
    "to": lambda x: x.to("cuda:0", F16),
    "to, by keyword": lambda x: x.to(device=CUDA, non_blocking=True),
    "to an int": lambda x: x.to(0),
    "to a tensor": lambda x: x.to(x.cuda().half()),
    "to a dtype": lambda x: x.cuda().to(F16),
    "type_as": lambda x: x.type_as(x.cuda()),
    "a device from an int": lambda x: x.to(torch.device(0)),
    "a factory": lambda x: torch.arange(2, device="cuda"),
    "a tensor from data": lambda x: torch.tensor([1, 2], device=0),
    "as_tensor": lambda x: torch.as_tensor(x, device="cuda"),
    "a template": lambda x: x.cuda().new_zeros(2),
    "a default device": lambda x: on_default_device(),
    "an op": lambda x: (x.cuda() * 2)[:1],
    "a composite op": lambda x: F.one_hot(x.cuda().long()),
    "a module": lambda x: layer().to(0).weight,
    "a module from meta": lambda x: nn.Linear(1, 1, device="meta").to_empty(device="cuda").bias,
    "a gradient": lambda x: torch.autograd.grad((y := x.cuda().requires_grad_())[[0]].sum(), y)[0],
    "a deep copy": lambda x: copy.deepcopy(x.cuda()),
    "a saved tensor": lambda x: saved_and_loaded(x.cuda()),
    "map_location": lambda x: saved_and_loaded(x, map_location="cuda"),
    "a moved storage": lambda x: saved_and_loaded(x, map_location=lambda each, _: each.cuda()),
    "a tensor type": lambda x: x.type(torch.cuda.HalfTensor),
    "a tensor type's name": lambda x: x.type(x.cuda().type()),
    "a tensor type's constructor": lambda x: torch.cuda.FloatTensor([1, 2]),
    "type, with a dtype": lambda x: x.cuda().type(F16),
    "another thread": lambda x: in_a_thread(lambda: x.cuda() + 1),
    "a generator": lambda x: torch.Generator("cuda"),
}
ON_CPU = {
    "cpu": lambda x: x.cuda().cpu(),
    "to": lambda x: x.cuda().to("cpu", F16),
    "type_as": lambda x: x.cuda().type_as(x),
    "a template": lambda x: torch.ones_like(x.cuda(), device="cpu"),
    "as_tensor": lambda x: torch.as_tensor(x.cuda(), device="cpu"),
    "a copy into it": lambda x: x.copy_(x.cuda()),
    "pinned": lambda x: torch.ones(2, pin_memory=True).pin_memory(),
    "a pinned loader": lambda x: next(iter(DataLoader(x, pin_memory=True))),
    "map_location": lambda x: saved_and_loaded(x.cuda(), map_location="cpu"),
    "a tensor type": lambda x: x.cuda().type(torch.HalfTensor),
    "a gradient": lambda x: (x.requires_grad_().cuda().square().sum().backward(), x.grad)[1],
    "lengths": lambda x: nn.utils.rnn.pack_padded_sequence(x.cuda()[:, None], [2]).batch_sizes,
    "a generator": lambda x: torch.Generator(),
}


@pytest.mark.parametrize("name", ON_CUDA)
def test_what_is_on_cuda(name, emulated):
    x = torch.ones(2)
    assert (ON_CUDA[name](x).device, x.device.type) == (CUDA, "cpu")


@pytest.mark.parametrize("name", ON_CPU)
def test_what_is_on_the_cpu(name, emulated):
    assert ON_CPU[name](torch.ones(2)).device.type == "cpu"


def test_only_a_move_between_devices_copies(emulated):
    x = torch.ones(2)
    on_cuda = x.cuda()
    snapshot, from_numpy = on_cuda.cpu(), torch.as_tensor(x.numpy(), device="cuda")
    assert x.cpu() is x and on_cuda.cuda() is on_cuda and on_cuda.to(CUDA) is on_cuda
    on_cuda += 1
    from_numpy += 1
    assert x.tolist() == snapshot.tolist() == [1, 1]
    assert (on_cuda.is_cuda, on_cuda.is_cpu, on_cuda.get_device()) == (True, False, 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1).to("cuda:1"),
        lambda: torch.ones(1).cuda(1),
        lambda: torch.ones(1, device=1),
        lambda: torch.cuda.set_device(1),
    ],
)
def test_there_is_only_one_device(use, emulated):
    assert (torch.cuda.device_count(), torch.cuda.is_bf16_supported()) == (1, True)
    with pytest.raises(RuntimeError, match="only cuda:0"):
        use()


def test_generators_and_seeds(emulated):
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator | None)
    assert isinstance(torch.default_generator, torch.Generator)
    first = torch.rand(2, generator=generator, device="cuda")
    torch.cuda.manual_seed(1)
    state = torch.cuda.get_rng_state()
    assert torch.equal(torch.rand(2, device="cuda"), first)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(2, device="cuda"), first)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_each_autocast_touches_only_its_own_devices_tensors(dtype, emulated):
    x = torch.ones(2, 2)
    on_cuda = x.cuda()
    with torch.autocast("cuda", dtype):
        assert ((on_cuda @ on_cuda).dtype, (x @ x).dtype) == (dtype, torch.float32)
        assert (on_cuda @ on_cuda).softmax(0).dtype is torch.float32
    with torch.autocast("cpu", dtype):
        assert ((on_cuda @ on_cuda).dtype, (x @ x).dtype) == (torch.float32, dtype)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_the_device_has_ffts_in_float16(emulated):
    spectrum = torch.fft.rfft(torch.ones(4, dtype=F16, device="cuda"))
    assert (spectrum.dtype, spectrum.cfloat().tolist()) == (torch.complex32, [4, 0, 0])
    assert torch.fft.irfft(spectrum).dtype is F16


def test_tensors_keep_their_device_inside_torch_func(emulated):
    seen = []

    def loss(x):
        seen.append((x.device, F.linear(x, x[None]).dtype))
        return x.sum()

    with torch.autocast("cuda"):
        torch.vmap(torch.func.grad(loss))(torch.ones(3, 2, device="cuda"))
    assert seen == [(CUDA, F16)]


def test_a_hook_can_copy_a_gradient_to_the_cpu(emulated):
    x, host = torch.ones(2, device="cuda", requires_grad=True), torch.zeros(2)
    x.register_hook(lambda gradient: host.copy_(gradient).cuda())
    x.sum().backward()
    assert (host.device.type, host.tolist()) == ("cpu", [1, 1])


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_module_trains_under_autocast(emulated):
    model = torch.jit.script(nn.Sequential(layer(1.0), nn.ReLU(), nn.Linear(1, 1)).cuda())
    for _ in range(4):
        with torch.autocast("cuda"):
            y = model(torch.ones(1, 2, device="cuda"))
        y.float().sum().backward()
    assert (y.dtype, list(model.parameters())[-1].grad.item()) == (F16, 4)


def test_a_default_tensor_type_sets_the_device_until_the_block_ends():
    with pn.torch.emulate_cuda():
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        assert torch.ones(1).device == CUDA
    assert torch.ones(1).device.type == "cpu"


def test_a_weight_is_cast_again_in_each_autocast(emulated):
    model, x = layer(1.0).cuda(), torch.ones(2, device="cuda")
    for value in (1, 2):
        model.weight.data.numpy()[:] = value  # No op sees this write.
        with torch.autocast("cuda"):
            assert model(x).item() == 2 * value


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_repeats_its_casts_and_its_dropout(use_reentrant, emulated):
    def gradient(call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)).cuda()
        x = torch.randn(4, 8, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            y = call(model, x)
        y.sum().backward()
        return x.grad

    expected = gradient(lambda model, x: model(x))
    assert torch.equal(
        gradient(lambda f, x: checkpoint(f, x, use_reentrant=use_reentrant)), expected
    )


def train(scale):
    model = layer(scale).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    for _ in range(10):
        with torch.autocast("cuda"):
            loss = model(torch.full((1, 2), 30.0, device="cuda")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return loss


@pytest.mark.parametrize("is_inside", [False, True])
def test_it_works_inside_and_around_an_audit(is_inside):
    def audit(scale):
        if is_inside:
            return pn.audit(pn.torch.emulate_cuda()(train), scale)
        with pn.torch.emulate_cuda(), pn.torch.emulate_cuda():
            return pn.audit(train, scale)

    # The gradient is 30 times the scale, which fits float16 from 2**11 on.
    report = audit(1.0)
    assert (report.ok, report.dtype, report.skipped_steps) == (True, pn.float16, 5)
    assert audit(3000.0).culprit.kind == "overflow"


def test_each_audit_in_a_block_names_its_own_model(emulated):
    outer, x = nn.Sequential(nn.Sequential(layer())).cuda(), torch.full((2,), 300.0).cuda()
    with torch.autocast("cuda"):
        assert [pn.audit(each, x).culprit.scope for each in (outer, outer[0])] == ["0.0", "0"]


def test_autocast_in_another_thread_is_a_gap(emulated):
    x = torch.ones(2, 2, device="cuda")
    report = pn.audit(lambda: in_a_thread(torch.autocast("cuda")(lambda: x @ x)) + x.half() * 2)
    assert "autocast is not emulated in this thread" in str(report)


@pytest.mark.parametrize(
    "use", [lambda: torch.cuda.CUDAGraph(), lambda: nn.DataParallel(layer())(torch.ones(1, 2))]
)
def test_what_cannot_run_is_never_clean(use, emulated):
    def program():
        with contextlib.suppress(RuntimeError):
            use()
        return torch.ones(1, device="cuda").half() * 2

    assert "cannot run under emulate_cuda" in pn.audit(program).gaps[0].reason


@pytest.mark.parametrize("fails", [False, True])
def test_every_name_is_restored(fails):
    def block():
        with contextlib.suppress(ZeroDivisionError), pn.torch.emulate_cuda():
            kept = torch.cuda.is_available
            assert (kept(), os.environ["USE_HUB_KERNELS"]) == (True, "NO")
            torch.set_default_device("cuda")
            checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)
            assert 1 / (not fails)
        return kept

    block()  # Torch imports more of itself on first use.
    before = torch_names()
    assert block()() is torch.cuda.is_available()
    assert torch.get_default_device() == torch.device("cpu")
    assert torch_names() == before


def test_a_function_is_also_replaced_in_its_own_submodule(emulated):
    assert torch.equal(
        torch.cuda.random.get_rng_state(), torch.cuda.default_generators[0].get_state()
    )
    assert torch.cuda.memory.max_memory_allocated() == 0


def test_attention_runs_with_only_a_kernel_that_the_cpu_lacks(emulated):
    x = torch.ones(1, 1, 2, 8, device="cuda")
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(F.scaled_dot_product_attention(x, x, x), x)


def test_activations_can_be_offloaded_to_pinned_memory(emulated):
    x = torch.ones(2, device="cuda", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        x.square().sum().backward()
    assert x.grad.tolist() == [2, 2]
