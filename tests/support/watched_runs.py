"""Small training runs for the tests of `pn.torch.watch`, and a comparison of bits."""

import contextlib

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pynative as pn


def bits(tensor):
    """Equal for equal tensors. NaNs are all alike, since a kernel may give any of them."""
    if tensor is None:
        return None
    values = tensor.detach().to_dense().double()
    return [
        *(str(tensor.dtype), values.isnan().tolist(), values.nan_to_num().tolist()),
        values.nan_to_num().signbit().tolist(),
    ]


def gradient_bits(model):
    return [bits(each.grad) for each in model.parameters()]


def state_bits(model):
    return [bits(each) for each in model.state_dict().values()]


class Root(nn.Module):
    """Its gradient is NaN where `keep` is 0, in any dtype."""

    def forward(self, x, keep):
        return (x.abs() * keep).sqrt()


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first = nn.Linear(8, 16)
        self.norm = nn.BatchNorm1d(16)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.25), nn.Tanh()) for _ in range(2)
        )
        self.root = Root()
        self.last = nn.Linear(16, 4)
        self.reentrant = reentrant

    def forward(self, x, keep=1.0):
        x = self.norm(self.first(x))
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = x + (block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant))
        return self.last(self.root(x.abs() + 1, keep))


def seeded(make=Net, *args, seed=0):
    torch.manual_seed(seed)
    return make(*args)


def autocast(dtype, device="cpu"):
    return torch.autocast(device, dtype) if dtype else contextlib.nullcontext()


def mean_square(result):
    return result.float().square().mean()


def train(model, steps, change=None, *, dtype=None, loss=mean_square, scaler=None, **options):
    """Train on random batches. `change(step, inputs)` may edit the keyword arguments of a call.

    Returns, for each call, the result's bits and the bits of the gradients after its backward pass.
    """
    optimizer = options.get("optimizer") or torch.optim.SGD(model.parameters(), 1e-3)
    scaler, log = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    passes, device = options.get("passes", 1), options.get("device", "cpu")
    for step in range(steps):
        for i in range(passes):
            inputs = {"x": torch.randn(6, 8, device=device)}
            if change:
                change(step if passes == 1 else (step, i), inputs)
            with autocast(dtype, device):
                result = model(**inputs)
            if i == 0 and options.get("clears_late"):
                optimizer.zero_grad(options.get("set_to_none", True))
            scaler.scale(loss(result)).backward()
            log.append((bits(result), gradient_bits(model)))
        scaler.step(optimizer)
        scaler.update()
        if not options.get("clears_late"):
            optimizer.zero_grad(options.get("set_to_none", True))
    return log


def at(*steps, **values):
    """A `change` that passes these arguments at some steps."""
    return lambda step, inputs: inputs.update(values) if step in steps else None


def saved(path):
    contents = torch.load(path, weights_only=True)
    return contents["step"], contents["cause"]


def replayed(make, path):
    """The bits of the result and of the gradients of a saved step, in a model of other weights."""
    fresh = seeded(make, seed=1)
    step = pn.torch.replay(fresh, path)
    found = [(bits(step()), gradient_bits(fresh)) for _ in range(2)]
    assert found[0] == found[1]
    return found[0]
