"""What a recording costs for each call and to save, and what a breakpoint costs other ops.

Run as `python benchmarks/recording.py`.
"""

import gc
import tempfile
import time
import tracemalloc
from pathlib import Path
from timeit import Timer

from timing import interleaved, machine, table

import pynative as pn

CALLS = 100_000
BATCH = 1000  # Calls in one timed recording, so that none reaches its limit.

a = pn.ones(16, dtype=pn.float32)
OPERANDS = {"a + b": pn.ones(16, dtype=pn.float32), "a + i": pn.ones(16, dtype=pn.int32)}


def adds(other, count):
    for _ in range(count):
        a + other


def recorded(other, count):
    with pn.record() as calls:
        adds(other, count)
    assert len(calls) == count
    return calls


def bytes_per_call(other, count=10_000):
    gc.collect()
    tracemalloc.start()
    calls = recorded(other, count)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / len(calls)


def cost_row(label, other):
    # timeit turns the collector off, which would hide part of the cost of keeping objects.
    best = interleaved(
        {
            "plain": Timer(lambda: adds(other, BATCH), gc.enable),
            "recorded": Timer(lambda: recorded(other, BATCH), gc.enable),
        }
    )
    plain, slow = (best[name] / BATCH * 1e6 for name in ("plain", "recorded"))
    held = bytes_per_call(other)
    return [f"`{label}`", f"{plain:.2f}", f"{slow:.1f}", f"{slow / plain:.1f}", f"{held:.0f}"]


def beside_a_breakpoint(other, count):
    with pn.break_on("conv2d"):
        adds(other, count)


def breakpoint_ratio():
    other = OPERANDS["a + b"]
    timers = {
        "plain": Timer(lambda: adds(other, 10 * BATCH)),
        "beside": Timer(lambda: beside_a_breakpoint(other, 10 * BATCH)),
    }
    best = interleaved(timers)
    return best["beside"] / best["plain"]


def saving_rows():
    start = time.perf_counter()
    calls = recorded(OPERANDS["a + i"], CALLS)
    recording = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as directory:
        for suffix in (".json", ".html"):
            path = Path(directory, "calls" + suffix)
            start = time.perf_counter()
            calls.save(path)
            took, size = time.perf_counter() - start, path.stat().st_size
            yield [f"`{suffix}`", f"{took:.1f}", f"{took / recording:.1f}", f"{size / 1e6:.1f}"]


def main() -> None:
    print(machine("numpy"), end="\n\n")
    header = ["Call", "Unrecorded, µs", "Recorded, µs", "Ratio", "Bytes kept"]
    print(table(header, [cost_row(*each) for each in OPERANDS.items()]), end="\n\n")
    print(table([f"{CALLS:,} calls", "Save, s", "Save / record", "File, MB"], list(saving_rows())))
    print(f'\nUnder break_on("conv2d"), an add takes {breakpoint_ratio():.2f} replays.')


if __name__ == "__main__":
    main()
