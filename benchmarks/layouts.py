"""Format conversions against a plain copy of the same tensor, in time and in peak memory."""

import timeit
import tracemalloc
from collections.abc import Callable

import numpy as np
from timing import interleaved, machine, table

import pynative as pn

CASES = [
    ("FRACTAL_NZ", (4096, 4096)),
    ("FRACTAL_NZ", (4090, 4090)),
    ("NC1HWC0", (32, 120, 56, 56)),
    ("FRACTAL_Z", (1024, 1024, 3, 3)),
]


def peak_over_output(convert: Callable[[], np.ndarray]) -> float:
    """The most memory that a call holds at once, as a multiple of its result."""
    tracemalloc.start()
    result = convert()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / result.nbytes


def measure(format: str, shape: tuple[int, ...]) -> list[str]:
    values = np.random.default_rng(0).random(shape, np.float32).astype(np.float16)
    plain = pn.asarray(values)
    tiled = pn.to_format(plain, format)
    np.testing.assert_array_equal(tiled.numpy().view(np.uint16), values.view(np.uint16))
    calls = {
        "copy": values.copy,
        "pack": lambda: pn.to_format(plain, format).device_array(),
        "unpack": tiled.numpy,
    }
    best = interleaved({name: timeit.Timer(call) for name, call in calls.items()}, rounds=9)
    return [
        f"{format} {list(shape)}",
        f"{best['copy'] * 1e3:.1f}",
        *(f"{best[name] / best['copy']:.1f}" for name in ("pack", "unpack")),
        *(f"{peak_over_output(calls[name]):.2f}" for name in ("pack", "unpack")),
    ]


def main() -> None:
    header = ["float16", "Copy, ms", "Pack / copy", "Unpack / copy", "Pack peak", "Unpack peak"]
    print(machine("numpy"))
    print(table(header, [measure(*case) for case in CASES]))


if __name__ == "__main__":
    main()
