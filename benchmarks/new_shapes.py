"""Small calls whose shapes are new every time, beside PyTorch on the same shapes.

Run as `python benchmarks/new_shapes.py`, with the `bench` extra installed.
"""

import itertools
import math
import random

import numpy as np
import torch
from side_by_side import assert_agree, report, timers
from timing import interleaved

import pynative as pn

# There are more shapes than any cache holds, so a shape is new again by its next turn.
_SIZES = [range(1, 13)] * 3 + [range(2, 17)]
SHAPES = [each for each in itertools.product(*_SIZES) if math.prod(each) <= 300]
random.Random(0).shuffle(SHAPES)
BATCH = 200  # Shapes in one timed statement. A longer one would seldom run undisturbed.

# Our call, with PyTorch's after it where that differs. `v` and `w` match the last axis of `x`.
CALLS = [
    "x + x",
    "x * 2.0",
    "x + v",
    "xp.exp(x)",
    "xp.relu(x)",
    "xp.where(mask, x, 0.0)",
    "x @ w",
    "xp.sum(x, axis=-1)",
    "xp.softmax(x, -1)",
    ("xp.layer_norm(x, v, v)", "xp.layer_norm(x, v.shape, v, v)"),
    "xp.concat([x, x], axis=1)",
    "xp.reshape(x, (-1, n))",
    "xp.swapaxes(x, 1, 2)",
    "x[:, -1]",
    ("xp.astype(x, xp.float64)", "x.to(xp.float64)"),
    "xp.zeros((n, size))",
]
ARGUMENTS = "x, mask, v, w, n, size"


def samples(make) -> list[tuple[object, ...]]:
    rng, found = np.random.default_rng(0), []
    for shape in SHAPES:
        n = shape[-1]
        x, v, w = (rng.standard_normal(each, np.float32) for each in (shape, n, (n, 4)))
        found.append((make(x), make(x > 0), make(v), make(w), n, x.size))
    return found


def measurements():
    with torch.inference_mode():
        spaces = [{"xp": pn, "samples": samples(pn.Tensor)}]
        spaces.append({"xp": torch, "samples": samples(torch.tensor)})
        for call in CALLS:
            pair = (call, call) if isinstance(call, str) else call
            results = [f"[{each} for {ARGUMENTS} in samples[::50]]" for each in pair]
            assert_agree(*map(eval, results, spaces), pair[0])
            for space in spaces:
                space.update(islice=itertools.islice, fresh=itertools.cycle(space["samples"]))
            loops = [f"for {ARGUMENTS} in islice(fresh, {BATCH}): {each}" for each in pair]
            times = interleaved(timers(*loops, spaces), rounds=80, round_seconds=1e-6)
            yield f"`{pair[0]}`", {name: each / BATCH for name, each in times.items()}


if __name__ == "__main__":
    report(f"Call, on {len(SHAPES):,} shapes in turn", measurements())
