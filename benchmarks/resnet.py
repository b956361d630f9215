"""ResNet-18 on one image through the dispatcher, beside the same code on PyTorch.

Run as `python benchmarks/resnet.py [--model NAME_OR_FOLDER]`, with the `bench` extra installed.
"""

from contextlib import nullcontext
from functools import partial
from timeit import Timer
from types import SimpleNamespace

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import interleaved, load_example, machine, model_from_arguments, table

# Stands in for `pn` in a second copy of the example.
TORCH = SimpleNamespace(
    **{
        name: getattr(torch.nn.functional, name)
        for name in ["batch_norm", "conv2d", "linear", "max_pool2d", "relu"]
    },
    mean=torch.mean,
    scope=nullcontext,
)


def main() -> None:
    example, peer = load_example("resnet"), load_example("resnet")
    peer.pn = TORCH
    ours = model_from_arguments(example, __doc__)
    theirs = peer.ResNet(ours.config, {k: torch.tensor(w.numpy()) for k, w in ours.weights.items()})
    # Both read a row-major image, as timm's own preprocessing gives.
    pixels = example.preprocess(example.synthetic_picture(), ours.config).numpy().copy(order="C")
    passes = {
        "PyTorch": partial(theirs, torch.tensor(pixels)),
        "pynative": partial(ours, example.pn.asarray(pixels)),
    }

    torch.set_num_threads(1)
    with threadpool_limits(1), torch.inference_mode():
        expected, logits = (run().numpy() for run in passes.values())
        np.testing.assert_allclose(logits, expected, atol=1e-4, strict=True)
        times = interleaved({name: Timer(run) for name, run in passes.items()})

    header = ["Forward pass", *(f"{name}, ms" for name in passes), "pynative / PyTorch"]
    row = [
        f"1 image, {ours.config.size} by {ours.config.size}",
        *(f"{times[name] * 1e3:.1f}" for name in passes),
        f"{times['pynative'] / times['PyTorch']:.2f}",
    ]
    print(machine("numpy", "torch"), table(header, [row]), sep="\n\n")


if __name__ == "__main__":
    main()
