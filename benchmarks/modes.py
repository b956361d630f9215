"""Calls whose arguments change, users' ops, autocast, new shapes and methods, beside PyTorch.

Run as `python benchmarks/modes.py`, with the `bench` extra installed.
"""

import itertools
import math
from functools import partial
from timeit import Timer

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import pynative as pn
from ops import Array, In, broadcast

STEPS = 64  # Each timed statement makes this many calls, with `i` from 0 to 63.
NEW_SHAPES = 6000  # More than any cache holds, so by its next turn a shape is new again.


@pn.op(infer=broadcast)
def axpy(x: In, y: In, *, alpha: float = 1.0) -> Array:
    return alpha * x + y


@torch.library.custom_op("benchmark::axpy", mutates_args=())
def torch_axpy(x: torch.Tensor, y: torch.Tensor, alpha: float = 1.0) -> torch.Tensor:
    return alpha * x + y


# For each row: our statement, and PyTorch's where it differs.
WORK = {
    "A scalar that changes": ("a * floats[i]", None),
    "An integer index that changes": ("m[i]", None),
    "A slice whose position changes": ("m[i : i + 4]", None),
    "An update in place": ("a.__iadd__(zero)", None),
    "A user's op": ("axpy(a, a)", None),
    "A user's op, its float attribute changing": ("axpy(a, a, alpha=floats[i])", None),
    "An 8 by 8 matmul under bfloat16 autocast": ("with low():\n for i in steps: s @ w", None),
    "A new shape, against a warm add": ("x = next(fresh); x + x", "x = next(fresh); a + a"),
    "`asarray` of a short list": ("asarray([1.0, 2.0, 3.0])", None),
    "Entering `autocast`": ("for i in steps:\n with low(): pass", None),
    "`a.ndim`": ("a.ndim", None),
    "`a.max()`": ("a.max()", None),
    "`a.sum()`": ("a.sum()", None),
    "`item()`": ("one.item()", None),
    "`s.T`": ("s.T", None),
}


def namespace(library) -> dict[str, object]:
    rng = np.random.default_rng(0)
    a, m, s = (library.asarray(rng.standard_normal(n, np.float32)) for n in (16, (68, 8), (8, 8)))
    ours = library is pn
    return {
        "a": a,
        "m": m,
        "s": s,
        "w": pn.Parameter(s) if ours else torch.nn.Parameter(s),
        "zero": library.zeros(16),
        "one": library.ones(()),
        "asarray": library.asarray,
        "steps": range(STEPS),
        "floats": rng.random(STEPS).tolist(),
        "axpy": axpy if ours else torch_axpy,
        "low": partial(pn.autocast, pn.bfloat16) if ours else partial(torch.autocast, "cpu"),
        "fresh": itertools.cycle([library.ones(shape) for shape in new_shapes()]),
    }


def new_shapes():
    """Shapes of at most 64 elements, all different."""
    every = itertools.chain.from_iterable(
        itertools.product(range(1, 9), repeat=n) for n in range(2, 8)
    )
    return itertools.islice((shape for shape in every if math.prod(shape) <= 64), NEW_SHAPES)


def timer(statement: str, space: dict[str, object]) -> Timer:
    looped = statement if "steps" in statement else f"for i in steps: {statement}"
    return Timer(looped, globals=space)


def main() -> None:
    torch.set_num_threads(1)
    ours, theirs = namespace(pn), namespace(torch)
    rows = []
    with threadpool_limits(1), torch.no_grad():
        for label, (statement, other) in WORK.items():
            timers = {
                "PyTorch": timer(other or statement, theirs),
                "pynative": timer(statement, ours),
            }
            times = interleaved(timers)
            figures = [f"{times[name] / STEPS * 1e6:.2f}" for name in timers]
            rows.append([label, *figures, f"{times['pynative'] / times['PyTorch']:.2f}"])
    header = ["Call", "PyTorch, µs", "pynative, µs", "pynative / PyTorch"]
    print(machine("numpy", "torch"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
