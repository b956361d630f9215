"""Time and peak memory on large arrays, beside NumPy. Run as `python benchmarks/large.py`."""

import math
import tracemalloc
from timeit import Timer

import numpy as np
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import pynative as pn

SIZES = {"1 million": 10**6, "10 million": 10**7}
FLOAT32 = ["a + b", "a * 2.0", "a < b", "xp.exp(a)", "xp.where(c, a, b)", "a @ w"]
FLOAT32 += ["xp.sum(a)", "xp.sum(a, axis=0)", "xp.sum(a, axis=1)", "xp.mean(a, axis=0)"]
FLOAT32 += ["xp.var(a, axis=0)", "xp.max(a, axis=1)"]
FLOAT16 = ["h * 2.0", "xp.exp(h)", "xp.gelu(h)", "xp.sum(h, axis=0)", "xp.var(h)"]


def namespace(size: int) -> dict[str, object]:
    """Square matrices of about `size` elements. `w` has 64 columns."""
    n, rng = math.isqrt(size), np.random.default_rng(0)
    a, b = rng.standard_normal((2, n, n), np.float32)
    arrays = {"a": a, "b": b, "c": a < b, "w": b[:, :64].copy(), "h": a.astype(np.float16)}
    return arrays | {"xp": np}


def peak(call: str, space: dict[str, object]) -> int:
    """Bytes, the result included and the inputs not."""
    eval(call, space)
    tracemalloc.start()
    eval(call, space)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def main() -> None:
    rows = {call: [] for call in FLOAT32}
    with threadpool_limits(1):
        for size in SIZES.values():
            theirs = namespace(size)
            # The same memory for both, so that neither is favoured by alignment or caches.
            ours = {name: pn.asarray(x) for name, x in theirs.items() if name != "xp"} | {"xp": pn}
            inputs = theirs["a"].nbytes
            for call, row in rows.items():
                timers = {"NumPy": Timer(call, globals=theirs), "ours": Timer(call, globals=ours)}
                times = interleaved(timers, rounds=20)
                memory = (inputs + peak(call, ours)) / (inputs + peak(call, theirs))
                row += [f"{times['ours'] / times['NumPy']:.2f}", f"{memory:.2f}"]
        halves = [
            [f"`{call.replace('xp.', '')}`", f"{peak(call, ours) / inputs:.2f}"] for call in FLOAT16
        ]
    header = ["float32", *(f"{what}, {size}" for size in SIZES for what in ("Time", "Memory"))]
    body = [[f"`{call.replace('xp.', '')}`", *row] for call, row in rows.items()]
    low = table(["float16, 10 million", "Peak memory / a float32 copy"], halves)
    print(machine("numpy"), table(header, body), low, sep="\n\n")


if __name__ == "__main__":
    main()
