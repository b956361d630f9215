"""Find the line that turns a float32 model into a float64 one.

Run as `python examples/stray_float64.py [calls.html] [calls.json]` to save the recording too.
"""

import sys

import numpy as np

import pynative as pn

TOKENS, WIDTH = 64, 32

rng = np.random.default_rng(0)
x = pn.asarray(rng.standard_normal((TOKENS, WIDTH), np.float32))
embed, up, down = (
    pn.Parameter(rng.standard_normal(shape, np.float32) / WIDTH, name=name)
    for name, shape in [("embed", (WIDTH, WIDTH)), ("up", (WIDTH, 128)), ("down", (128, WIDTH))]
)
# The fault: NumPy makes float64 unless it is told otherwise.
POSITIONS = np.sin(np.arange(TOKENS)[:, None] / 100 ** np.linspace(0, 1, WIDTH))


def model(x, positions):
    with pn.scope("embed"):
        h = x @ embed
        h = h + positions
    with pn.scope("block"):
        with pn.scope("up"):
            inner = pn.tanh(h @ up)
        with pn.scope("down"):
            h = h + inner @ down
    with pn.scope("pool"):
        return pn.mean(h, axis=0)


def main() -> None:
    with pn.record() as calls:
        y = model(x, pn.asarray(POSITIONS))
    print(f"The result is {y.dtype}.", calls.why(y), calls.casts(), sep="\n\n")
    for path in sys.argv[1:]:
        calls.save(path)

    with pn.record() as calls:
        y = model(x, pn.asarray(POSITIONS, dtype=pn.float32))
    print(f"\nWith float32 positions the result is {y.dtype}, after {len(calls.casts())} casts.")


if __name__ == "__main__":
    main()
