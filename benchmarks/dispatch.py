"""Time per call on small tensors, beside NumPy and PyTorch eager on one thread.

Run as `python benchmarks/dispatch.py`, with the `bench` extra installed.
"""

from statistics import geometric_mean
from timeit import Timer

import numpy as np
import torch
from small_calls import CALLS, namespace
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import pynative as pn

LIBRARIES = {"NumPy": np, "PyTorch": torch, "pynative": pn}


def main() -> None:
    torch.set_num_threads(1)
    spaces = {name: namespace(library) for name, library in LIBRARIES.items()}
    times = {}
    with threadpool_limits(1):
        for call in CALLS:
            ours, theirs = (eval(call, spaces[name]).numpy() for name in ("pynative", "PyTorch"))
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
            timers = {name: Timer(call, globals=space) for name, space in spaces.items()}
            times[f"`{call}`"] = interleaved(timers)
    times["geometric mean"] = {
        name: geometric_mean(row[name] for row in times.values()) for name in LIBRARIES
    }

    header = ["Call", *(f"{name}, µs" for name in LIBRARIES), "pynative / PyTorch"]
    rows = [
        [
            label,
            *(f"{row[name] * 1e6:.2f}" for name in LIBRARIES),
            f"{row['pynative'] / row['PyTorch']:.2f}",
        ]
        for label, row in times.items()
    ]
    replay = "The compiled replay" if pn.accelerated else "The Python replay"
    print(f"{replay}. {machine('numpy', 'torch')}", table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
