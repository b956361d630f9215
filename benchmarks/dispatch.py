"""Time per call on small tensors, beside NumPy and PyTorch eager on one thread.

Run as `python benchmarks/dispatch.py`, with the `bench` extra installed.
"""

from statistics import geometric_mean
from timeit import Timer

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import pynative as pn

# The three libraries accept the same spelling of each call.
CALLS = [
    "a + b",
    "a * 2.0",
    "a + i",
    "a + h",
    "h + h",
    "a < b",
    "exp(a)",
    "m @ m",
    "sum(m, axis=0)",
    "reshape(m, (4, 16))",
    "m[1]",
    "where(c, a, b)",
    "concat([a, b])",
]
FUNCTIONS = ["exp", "sum", "reshape", "where", "concat"]
LIBRARIES = {"NumPy": np, "PyTorch": torch, "pynative": pn}


def namespace(library) -> dict[str, object]:
    """The names that CALLS use, with the same values in every library."""
    rng = np.random.default_rng(0)
    arrays = {
        "a": rng.standard_normal(16, np.float32),
        "b": rng.standard_normal(16, np.float32),
        "i": np.arange(16, dtype=np.int32),
        "h": rng.standard_normal(16).astype(np.float16),
        "c": rng.random(16) < 0.5,
        "m": rng.standard_normal((8, 8), np.float32),
    }
    tensors = {name: library.asarray(array) for name, array in arrays.items()}
    return tensors | {name: getattr(library, name) for name in FUNCTIONS}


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
    print(machine("numpy", "torch"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
