"""A forward and a backward pass, beside PyTorch's.

Run as `python benchmarks/gradients.py`, with the `bench` extra installed.
"""

from timeit import Timer

import numpy as np
import torch
import transformers
from threadpoolctl import threadpool_limits
from timing import interleaved, load_example, machine, table
from torch import nn
from torch.nn import functional as F

import pynative as pn


def chain(xp, x, w):
    for _ in range(25):
        x = xp.tanh(x * w + w) * 0.9
    return x.sum()


def chains():
    x, w = np.random.default_rng(0).normal(size=(2, 16)).astype(np.float32)
    ours = [pn.asarray(x), pn.asarray(w)]
    theirs = [torch.tensor(a, requires_grad=True) for a in (x, w)]
    gradients = pn.grad(lambda x, w: chain(pn, x, w), (0, 1))
    return lambda: gradients(*ours), lambda: torch.autograd.grad(chain(torch, *theirs), theirs)


def mlp_loss(xp, weights, x, labels):
    for i in range(0, len(weights), 2):
        x = xp.linear(xp.relu(x) if i else x, weights[i], weights[i + 1])
    return xp.cross_entropy(x, labels)


def mlps():
    """Against torch's functions, with none of the cost of its modules."""
    example = load_example("train_digits")
    weights = example.MLP([64, 128, 128, 10], pn.relu).weights
    batch = example.IMAGES[:32], example.LABELS[:32]
    leaves = [torch.tensor(each.numpy(), requires_grad=True) for each in weights]
    theirs = [torch.tensor(each.numpy()) for each in batch]
    gradients = pn.grad(lambda: mlp_loss(pn, weights, *batch), None, weights)
    return gradients, lambda: torch.autograd.grad(mlp_loss(F, leaves, *theirs), leaves)


def mlps_as_modules():
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    model, x, labels = nn.Sequential(*layers), torch.rand(32, 64), torch.arange(32) % 10

    def on_torch():
        model.zero_grad()
        F.cross_entropy(model(x), labels).backward()

    return mlps()[0], on_torch


def gpt2s():
    example, ids = load_example("gpt2"), list(range(1000, 1033))
    ours = example.load_model(example.DEFAULT_MODEL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(example.DEFAULT_MODEL)
    tokens, leaves = torch.tensor(ids), list(theirs.parameters())

    def on_torch():
        logits = theirs(tokens[None, :-1], use_cache=False).logits[0]
        return torch.autograd.grad(F.cross_entropy(logits, tokens[1:]), leaves)

    return pn.grad(lambda: ours.loss(ids), None, ours.weights), on_torch


def main() -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    rows = []
    with threadpool_limits(1):
        for label, make, rounds in (
            ("100 ops on 16 elements", chains, 100),
            ("An MLP at batch 32, `torch.nn`", mlps_as_modules, 100),
            ("The same, `torch.nn.functional`", mlps, 100),
            ("distilgpt2, 32 tokens", gpt2s, 6),
        ):
            timers = dict(zip(("ours", "torch"), map(Timer, make()), strict=True))
            ours, theirs = interleaved(timers, rounds=rounds).values()
            rows.append([label, f"{theirs * 1e3:.2f}", f"{ours / theirs:.2f}"])
    header = ["Forward and backward", "PyTorch, ms", "Time / PyTorch's"]
    print(machine("numpy", "torch"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
