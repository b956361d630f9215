"""Activations, norms, cross_entropy and attention with their backward passes, beside PyTorch's.

Run as `python benchmarks/backward_kernels.py`, with the `bench` extra installed.
"""

import argparse
import statistics
from timeit import Timer

import numpy as np
import torch
from common_kernels import KERNELS, namespaces
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import pynative as pn

CALLS = KERNELS | {
    "gelu, tanh": ("pn.gelu(x, 'tanh')", "F.gelu(x, approximate='tanh')"),
    "log_softmax": ("pn.log_softmax(x)", "torch.log_softmax(x, -1)"),
    "logsumexp": ("pn.logsumexp(x, -1)", "torch.logsumexp(x, -1)"),
}
# The inputs whose gradients are taken.
INPUTS = {
    "relu": "x",
    "sigmoid": "x",
    "gelu": "x",
    "gelu, tanh": "x",
    "silu": "x",
    "softmax": "x",
    "log_softmax": "x",
    "logsumexp": "x",
    "layer_norm": "x, w, b",
    "rms_norm": "x, w",
    "cross_entropy": "x",
    "causal attention": "q, k, v",
}


def ratio(name: str, spaces: list[dict[str, object]], rounds: int) -> float:
    """Our time over PyTorch's, for a forward and a backward pass that are first seen to agree."""
    ours, theirs = (
        eval(f"lambda {INPUTS[name]}: {call}", space)
        for call, space in zip(CALLS[name], spaces, strict=True)
    )
    tensors = [spaces[0][each] for each in INPUTS[name].split(", ")]
    leaves = [spaces[1][each].requires_grad_() for each in INPUTS[name].split(", ")]
    g = np.random.default_rng(1).standard_normal(ours(*tensors).shape, np.float32)
    our_g, their_g = pn.asarray(g), torch.tensor(g)

    def on_pynative():
        _, pullback = pn.vjp(ours, *tensors)
        return pullback(our_g)

    def on_torch():
        return torch.autograd.grad(theirs(*leaves), leaves, their_g)

    for actual, expected in zip(on_pynative(), on_torch(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * expected.abs().max())
    times = interleaved({"ours": Timer(on_pynative), "theirs": Timer(on_torch)}, rounds=rounds)
    return times["ours"] / times["theirs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[4_000, 300_000])
    parser.add_argument("--width", type=int, default=500, help="the length of a row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Once glibc has freed a large block, as in any real program, it stops returning smaller ones to
    # the system. Until then, either side's time may be mostly page faults.
    np.ones(2_000_000)
    columns = []
    with threadpool_limits(1):
        for size in options.sizes:
            spaces = namespaces(size, options.width, "float32")
            ratios = [ratio(name, spaces, rounds=20) for name in INPUTS]
            columns.append(
                [f"{x:.2f}" for x in (*ratios, statistics.geometric_mean(ratios), max(ratios))]
            )
    header = ["Forward and backward", *(f"{size:,} elements" for size in options.sizes)]
    rows = list(zip([*INPUTS, "geometric mean", "worst"], *columns, strict=True))
    print(machine("numpy", "torch"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
