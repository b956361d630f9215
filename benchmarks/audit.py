"""What an audit and the tuner cost on flan-t5-small, and how an audit grows with the run.

Run as `python benchmarks/audit.py`, with the `bench` extra installed.
"""

import tracemalloc
from functools import partial
from timeit import Timer

from threadpoolctl import threadpool_limits
from timing import interleaved, load_example, machine, table

import pynative as pn


def overflows(count):
    """Each product overflows, and no fault is ever absorbed."""
    x, total = pn.full((1, 256), 300.0), pn.zeros(256)
    for _ in range(count):
        total = total + pn.full(1, 300.0) @ x
    return total


def writes(count):
    """A cache that is written row by row."""
    cache, w = pn.zeros((count, 256), dtype=pn.float16), pn.full((1, 256), 0.1)
    for i in range(count):
        cache[i] = pn.full(1, i + 1.0) @ w
    return cache


def live_views(count):
    """Each view is written while all are alive."""
    base = pn.zeros((count, 256), dtype=pn.float16)
    for view in [base[i] for i in range(count)]:
        view += 0.1
    return base


def growth() -> str:
    rows = []
    for model, usual in (
        (overflows, 300),
        (writes, 100),
        (writes, 1000),
        (live_views, 50),
        (live_views, 500),
    ):
        audits = {count: partial(pn.audit, model, count) for count in (usual, 10 * usual)}
        few, many = interleaved(
            {str(n): Timer(run) for n, run in audits.items()}, rounds=3
        ).values()
        peaks = []
        for run in audits.values():
            tracemalloc.start()
            run()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        label = f"{usual:,} to {10 * usual:,} {model.__name__.replace('_', ' ')}"
        rows.append([label, f"{many / few:.1f}", f"{peaks[1] / peaks[0]:.1f}"])
    return table(["Ten times the run", "Time, ratio", "Peak memory, ratio"], rows)


def main() -> None:
    example = load_example("t5_overflow")
    ids = example.load_tokenizer(example.DEFAULT_MODEL).encode(example.DEFAULT_PROMPT).ids
    passes = []

    def forward(ids):
        passes.append(ids)
        return encoder(ids)

    work = {
        "forward pass": lambda: forward(ids),
        "`pn.audit`": lambda: pn.audit(forward, ids),
        "`pn.tune_autocast`": lambda: pn.tune_autocast(forward, ids),
    }
    peaks, calls = {}, {}
    tracemalloc.start()
    encoder = example.load_encoder(example.DEFAULT_MODEL)
    with threadpool_limits(1), pn.autocast(pn.float16):
        for name, run in work.items():
            passes.clear()
            tracemalloc.reset_peak()
            run()
            peaks[name], calls[name] = tracemalloc.get_traced_memory()[1], len(passes)
        tracemalloc.stop()
        times = interleaved({name: Timer(run) for name, run in work.items()}, rounds=8)
        growth_table = growth()
    rows = [
        [
            name,
            f"{times[name] * 1e3:.0f}",
            f"{times[name] / times['forward pass']:.1f}",
            str(calls[name]),
            f"{peaks[name] / peaks['forward pass']:.2f}",
        ]
        for name in work
    ]
    header = ["Work", "ms", "Time in passes", "Calls of the model", "Peak memory / a pass's"]
    print(machine("numpy"), table(header, rows), growth_table, sep="\n\n")


if __name__ == "__main__":
    main()
