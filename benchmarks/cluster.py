"""A user's op, a softmax and a mean on a local cluster, beside plain dask.array.

Run as `python benchmarks/cluster.py`, with the `bench` extra installed.
"""

import os
import resource
import signal
import threading
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from timing import machine, table

import pynative as pn
from ops import Array, In, broadcast

WIDTH, CHUNK = 1000, 2000  # A block of float32 has 8 MB.
ROWS_IN_2_GB = 500_000


@pn.op(infer=broadcast, elementwise=True, promote="to_float", widen=True)
def squash(x: In, *, gain: float) -> Array:
    return gain * x / (1 + np.abs(x))


def data(rows: int) -> da.Array:
    return da.random.default_rng(0).random((rows, WIDTH), np.float32, chunks=(CHUNK, WIDTH))


def ours(rows: int) -> np.ndarray:
    x = pn.asarray(data(rows), device="dask")
    return pn.mean(pn.softmax(squash(x, gain=5.0)), axis=0).numpy()


def plain(rows: int) -> np.ndarray:
    x = data(rows)
    y = 5.0 * x / (1 + abs(x))
    powers = da.exp(y - y.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True)).mean(0).compute()


def seconds(run, rows: int) -> float:
    start = time.perf_counter()
    run(rows)
    return time.perf_counter() - start


def peak_megabytes(client: Client) -> float:
    """The most that any worker has held since it started, by Linux's count."""
    peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return max(peaks.values()) / 1000


def main() -> None:
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="300MB", **options)
    with cluster, Client(cluster) as client:
        expected = ours(ROWS_IN_2_GB)
        peak_of_small = peak_megabytes(client)
        time_of_large = seconds(ours, 10 * ROWS_IN_2_GB)
        peak_of_large = peak_megabytes(client)

        np.testing.assert_allclose(expected, plain(ROWS_IN_2_GB), rtol=1e-4)
        rounds = [[seconds(run, ROWS_IN_2_GB) for run in (ours, plain)] for _ in range(4)]
        time_of_ours, time_of_plain = np.min(rounds, axis=0)

        victim = min(client.run(os.getpid).values())
        threading.Timer(time_of_ours / 2, os.kill, (victim, signal.SIGKILL)).start()
        start = time.perf_counter()
        np.testing.assert_array_equal(ours(ROWS_IN_2_GB), expected)
        time_with_kill = time.perf_counter() - start
        assert victim not in client.run(os.getpid).values()
    runs = {
        "dask.array, 2 GB": (time_of_plain, ""),
        "pynative, 2 GB": (time_of_ours, f"{peak_of_small:.0f}"),
        "pynative, 20 GB": (time_of_large, f"{peak_of_large:.0f}"),
        "pynative, 2 GB, a worker killed": (time_with_kill, ""),
    }
    rows = [
        [name, f"{t:.1f}", f"{t / time_of_plain:.2f}", peak] for name, (t, peak) in runs.items()
    ]
    header = ["Run", "Seconds", "Time / dask.array's", "A worker's peak, MB"]
    print(machine("numpy", "dask"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
