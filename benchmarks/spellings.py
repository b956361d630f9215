"""Other ways to write a small call: indices, keywords, scalars, writes and reads, beside PyTorch.

Run as `python benchmarks/spellings.py`, with the `bench` extra installed.
"""

import numpy as np
import torch
from side_by_side import assert_agree, report, timers
from timing import interleaved

import pynative as pn

# Our statement, with PyTorch's after it where that differs. `xp` is the library.
CALLS = [
    "m[1, 2]",
    "m[:, 1]",
    "m[1:3, ::2]",
    "m[..., None]",
    "m[None]",
    "m[[3, 0]]",
    "m[[3, 0], [1, 2]]",
    "m[:, [3, 0]]",
    "m[rows]",
    "m[rows, rows]",
    "a[mask]",
    "a[a > 0]",
    "out[1] = 0.5",
    "out[1, 2] = 0.5",
    "out[:, 1] = v",
    "out[rows] = 0.5",
    "total[mask] = 0.0",
    "total += a",
    "total *= 1.0",
    "total -= 0.5 * a",
    "2.0 * a",
    "1 - a",
    "a / 3",
    "a**2",
    "-a",
    "a > 0",
    "a * numpy_scalar",
    "a * one",
    "m + v",
    "xp.where(mask, a, 0.0)",
    "xp.clip(a, min=-1.0, max=1.0)",
    "m.sum(axis=1, keepdims=True)",
    "m.mean(axis=-1)",
    "a.max()",
    "m.reshape(4, 16)",
    "m.reshape(-1)",
    "m.T",
    ("a.astype(xp.float64)", "a.to(xp.float64)"),
    "xp.concat([m, m], axis=1)",
    "xp.stack([a, a])",
    ("xp.split(m, 2)", "xp.chunk(m, 2)"),
    ("xp.top_k(a, 3)", "xp.topk(a, 3)"),
    "xp.zeros((4, 4), dtype=xp.float32)",
    "xp.asarray([1.0, 2.0, 3.0])",
    "one.item()",
    "float(one)",
    "bool(one > 0)",
    "a.tolist()",
]


def namespace(library) -> dict[str, object]:
    rng = np.random.default_rng(0)
    arrays = {
        "a": rng.standard_normal(16, np.float32),
        "v": rng.standard_normal(8, np.float32),
        "m": rng.standard_normal((8, 8), np.float32),
        "one": np.ones((), np.float32),
        "mask": rng.random(16) < 0.5,
        "rows": np.array([3, 0, 5]),
        "out": np.zeros((8, 8), np.float32),
        "total": np.ones(16, np.float32),
    }
    make = pn.Tensor if library is pn else torch.tensor
    tensors = {name: make(array) for name, array in arrays.items()}
    return tensors | {"xp": library, "numpy_scalar": np.float32(2)}


def outcome(statement: str, space: dict[str, object]):
    """The value of an expression, or the tensors that a statement may have written."""
    if "= " not in statement:
        return eval(statement, space)
    exec(statement, space)
    return space["out"], space["total"]


def measurements():
    with torch.inference_mode():
        for call in CALLS:
            ours, theirs = (call, call) if isinstance(call, str) else call
            spaces = namespace(pn), namespace(torch)
            assert_agree(outcome(ours, spaces[0]), outcome(theirs, spaces[1]), ours)
            pair = timers(f"global total; {ours}", f"global total; {theirs}", spaces)
            yield f"`{ours}`", interleaved(pair, rounds=20, round_seconds=0.001)


if __name__ == "__main__":
    report("Call", measurements())
