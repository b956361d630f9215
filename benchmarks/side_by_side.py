"""Checking that pynative and PyTorch agree on some work, and printing the ratio of their times."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean
from timeit import Timer

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import machine, table

import pynative as pn

Times = dict[str, float]
"""Seconds, under the names "PyTorch" and "pynative"."""


def assert_agree(ours, theirs, label: str) -> None:
    """Compare two tensors, two numbers, or two sequences of them."""
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_agree(*pair, label)
        return
    if isinstance(theirs, torch.Tensor):
        ours, theirs = ours.numpy(), theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, strict=True, err_msg=label)


def timers(ours: str | Callable, theirs: str | Callable, spaces=(None, None)) -> dict[str, Timer]:
    """Timers of two functions, or of two statements with their globals."""
    return {"PyTorch": Timer(theirs, globals=spaces[1]), "pynative": Timer(ours, globals=spaces[0])}


def report(heading: str, measurements: Iterable[tuple[str, Times]]) -> None:
    """Take the measurements on one thread, and print them with their mean and worst ratio."""
    torch.set_num_threads(1)
    with threadpool_limits(1):
        times = dict(measurements)
    ratios = {label: row["pynative"] / row["PyTorch"] for label, row in times.items()}
    rows = [
        [label, f"{row['PyTorch'] * 1e6:.2f}", f"{row['pynative'] * 1e6:.2f}", f"{ratio:.2f}"]
        for (label, row), ratio in zip(times.items(), ratios.values(), strict=True)
    ]
    rows.append(
        [f"Geometric mean of {len(rows)}", "", "", f"{geometric_mean(ratios.values()):.2f}"]
    )
    rows.append(["Worst", "", "", f"{max(ratios.values()):.2f}"])
    header = [heading, "PyTorch, µs", "pynative, µs", "pynative / PyTorch"]
    replay = "The compiled replay" if pn.accelerated else "The Python replay"
    print(f"{replay}. {machine('numpy', 'torch')}", table(header, rows), sep="\n\n")
