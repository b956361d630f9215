"""The mix of small calls on MindSpore, beside PyTorch in the same process.

MindSpore needs NumPy 1, so this runs in an environment of its own, without pynative:

    pip install mindspore==2.10.0 "numpy<2" torch==2.13.0
    python benchmarks/with_mindspore.py
"""

from statistics import geometric_mean
from time import perf_counter
from timeit import Timer
from types import SimpleNamespace

import mindspore
import torch
from mindspore import mint
from small_calls import CALLS, namespace
from timing import interleaved, machine, table

MINDSPORE = SimpleNamespace(
    asarray=mindspore.Tensor,
    sum=lambda x, axis: mint.sum(x, axis),
    **{name: getattr(mint, name) for name in ["exp", "reshape", "where", "concat"]},
)


class Drained(Timer):
    """MindSpore queues its kernels, so a round lasts until the last of them has run."""

    def timeit(self, number):
        seconds, start = super().timeit(number), perf_counter()
        mint.ones(1).asnumpy()
        return seconds + perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    mindspore_names, torch_names = namespace(MINDSPORE), namespace(torch)
    times = {}
    for call in CALLS:
        timers = {
            "PyTorch": Timer(call, globals=torch_names),
            "MindSpore": Drained(call, globals=mindspore_names),
        }
        times[f"`{call}`"] = interleaved(timers, rounds=15, round_seconds=0.02)
    ratios = {label: row["MindSpore"] / row["PyTorch"] for label, row in times.items()}
    ratios["geometric mean"] = geometric_mean(ratios.values())
    rows = [[label, f"{ratio:.1f}"] for label, ratio in ratios.items()]
    print(
        machine("numpy", "torch", "mindspore"),
        table(["Call", "MindSpore / PyTorch"], rows),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
