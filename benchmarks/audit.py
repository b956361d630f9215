"""What an audit and the tuner cost on flan-t5-small, in forward passes and in memory.

Run as `python benchmarks/audit.py`, with the `bench` extra installed.
"""

import tracemalloc
from timeit import Timer

from threadpoolctl import threadpool_limits
from timing import interleaved, load_example, machine, table

import pynative as pn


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
    print(machine("numpy"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
