"""Convolution and pooling, beside PyTorch. Run as `python benchmarks/convolutions.py`."""

import argparse
import statistics
from timeit import Timer

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import pynative as pn

# The function, the shapes of its inputs, and its attributes.
CALLS = {
    "3x3": ("conv2d", [(1, 64, 56, 56), (64, 64, 3, 3), (64,)], {"padding": 1}),
    "3x3, batch 8": ("conv2d", [(8, 128, 14, 14), (128, 128, 3, 3)], {"padding": 1}),
    "3x3, batch 32": ("conv2d", [(32, 16, 16, 16), (32, 16, 3, 3), (32,)], {"padding": 1}),
    "1x1": ("conv2d", [(1, 256, 28, 28), (128, 256, 1, 1)], {}),
    "1x1, batch 8": ("conv2d", [(8, 64, 28, 28), (128, 64, 1, 1), (128,)], {}),
    "strided": ("conv2d", [(1, 64, 56, 56), (128, 64, 3, 3)], {"stride": 2, "padding": 1}),
    "7x7 stem": ("conv2d", [(1, 3, 224, 224), (64, 3, 7, 7)], {"stride": 2, "padding": 3}),
    "dilated": ("conv2d", [(1, 64, 32, 32), (64, 64, 3, 3)], {"padding": 2, "dilation": 2}),
    "grouped": ("conv2d", [(1, 128, 28, 28), (128, 16, 3, 3)], {"padding": 1, "groups": 8}),
    "depthwise": ("conv2d", [(1, 96, 56, 56), (96, 1, 3, 3)], {"padding": 1, "groups": 96}),
    "depthwise, strided, batch 8": (
        "conv2d",
        [(8, 96, 28, 28), (96, 1, 5, 5), (96,)],
        {"stride": 2, "padding": 2, "groups": 96},
    ),
    "conv1d, batch 8": ("conv1d", [(8, 64, 500), (64, 64, 3), (64,)], {"padding": 1}),
    "conv1d, 4,001 taps": ("conv1d", [(1, 1, 8000), (1, 1, 4001)], {}),
    "transposed": (
        "conv_transpose2d",
        [(1, 64, 28, 28), (64, 32, 4, 4), (32,)],
        {"stride": 2, "padding": 1},
    ),
    "max pool": ("max_pool2d", [(1, 64, 112, 112)], {"kernel_size": 3, "stride": 2, "padding": 1}),
    "max pool, batch 8": ("max_pool2d", [(8, 32, 32, 32)], {"kernel_size": 2}),
    "average pool": ("avg_pool2d", [(1, 64, 56, 56)], {"kernel_size": 3, "stride": 1}),
    "average pool, batch 8": ("avg_pool2d", [(8, 32, 32, 32)], {"kernel_size": 2}),
    "global average pool, batch 8": ("adaptive_avg_pool2d", [(8, 512, 7, 7)], {"output_size": 1}),
    "adaptive pool": ("adaptive_avg_pool2d", [(1, 256, 20, 20)], {"output_size": 7}),
}


def ratio(ours, theirs, rounds: int) -> float:
    """Our time over PyTorch's, for functions whose lists of results are first seen to agree."""
    for found, expected in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * expected.abs().max().item())
    times = interleaved({"ours": Timer(ours), "theirs": Timer(theirs)}, rounds=rounds)
    return times["ours"] / times["theirs"]


def ratios(name: str, shapes: list, attributes: dict, rounds: int) -> tuple[float, float]:
    """The ratio for the forward call, and for that call with the gradients of all its inputs."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    our_inputs, their_inputs = [*map(pn.Tensor, arrays)], [*map(torch.tensor, arrays)]
    our_function, their_function = getattr(pn, name), getattr(torch.nn.functional, name)

    def ours(*inputs):
        return our_function(*inputs, **attributes)

    def theirs(*inputs):
        return their_function(*inputs, **attributes)

    with torch.inference_mode():
        forward = ratio(lambda: [ours(*our_inputs)], lambda: [theirs(*their_inputs)], rounds)
    g = rng.standard_normal(ours(*our_inputs).shape, np.float32)
    our_g, their_g = pn.Tensor(g), torch.tensor(g)
    leaves = [each.requires_grad_() for each in their_inputs]
    return forward, ratio(
        lambda: pn.vjp(ours, *our_inputs)[1](our_g),
        lambda: torch.autograd.grad(theirs(*leaves), leaves, their_g),
        rounds,
    )


def against_correlate(rounds: int) -> float:
    """The time of conv1d with a long kernel, over that of np.correlate."""
    rng = np.random.default_rng(0)
    signal, taps = (rng.standard_normal(size, np.float32) for size in (20_000, 4001))
    x, weight = pn.Tensor(signal[None]), pn.Tensor(taps[None, None])
    return ratio(
        lambda: [pn.conv1d(x, weight)],
        lambda: [torch.from_numpy(np.correlate(signal, taps)[None])],
        rounds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(machine("numpy", "torch"))
    with threadpool_limits(1):
        found = {label: ratios(*call, rounds) for label, call in CALLS.items()}
        long_kernel = against_correlate(rounds)
    columns = list(zip(*found.values(), strict=True))
    found["geometric mean"] = tuple(map(statistics.geometric_mean, columns))
    found["worst"] = tuple(map(max, columns))
    rows = [(label, *(f"{x:.2f}" for x in pair)) for label, pair in found.items()]
    print(table(["pynative / PyTorch, float32", "Forward", "With backward"], rows))
    print(f"conv1d with 4,001 taps takes {long_kernel:.2f} times as long as np.correlate.")


if __name__ == "__main__":
    main()
