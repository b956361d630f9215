"""Memory over a million calls that never repeat, and over 10,000 definitions of one op."""

import gc
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import pynative as pn
from ops import Array, In, broadcast

CALLS_PER_STEP = 10
WEIGHT = pn.Parameter(np.ones((4, 4), np.float32))


@pn.op(infer=lambda x, label: x)
def labelled(x: In, *, label: str) -> Array:
    """An op whose plans depend on a string."""
    return -np.asarray(x)


def new_calls(i: int) -> None:
    """Ten calls with shapes, scalars, attributes and scope names that no other step has."""
    x = pn.zeros((i + 1, 0, 4))
    with pn.scope(f"step{i}"), pn.autocast(pn.float16, keep_float32=[f"step{i}.head"]):
        y = (x + i) @ WEIGHT
        with pn.scope("head"):
            pn.leaky_relu(y, i / 7)
    pn.concat([pn.reshape(x, (0, i + 1)), pn.ones((0, i + 1))])
    labelled(WEIGHT[i % 4], label=str(i))
    try:
        pn.sum(x, axis=i + 3)
    except pn.DispatchError:
        return
    raise AssertionError("an axis that x does not have was accepted")


def new_definition(i: int) -> None:
    """Define one op again, with another attribute name, and call it twice."""
    names: dict[str, Callable[..., Array]] = {}
    by = f"by{i if sys.version_info < (3, 12) else i % 8}"  # Later Pythons never free a name.
    exec(f"def kernel(x, *, {by}=1.0): return x * {by}", names)
    scaled = pn.op(names["kernel"], name="soak.scaled", infer=broadcast, replace=True)
    scaled(WEIGHT)
    scaled(WEIGHT)


def resident_megabytes() -> float:
    """The memory in use. Where the system does not tell, the most that has been in use."""
    if (statm := Path("/proc/self/statm")).exists():
        return int(statm.read_text().split()[1]) * resource.getpagesize() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def soak(step: Callable[[int], None], count: int) -> Iterator[tuple[int, float, int]]:
    """Steps done, megabytes and Python's blocks: after a tenth, a half and all of the steps."""
    for i in range(1, count + 1):
        step(i)
        if i in (count // 10, count // 2, count):
            gc.collect()
            yield i, resident_megabytes(), sys.getallocatedblocks()


def main() -> None:
    print("| After | Resident MB | Python's blocks |\n|---|---|---|")
    for step, count, each, unit in (
        (new_calls, 1_000_000 // CALLS_PER_STEP, CALLS_PER_STEP, "calls"),
        (new_definition, 10_000, 1, "definitions"),
    ):
        for done, megabytes, blocks in soak(step, count):
            print(f"| {done * each:,} {unit} | {megabytes:.1f} | {blocks:,} |", flush=True)


if __name__ == "__main__":
    main()
