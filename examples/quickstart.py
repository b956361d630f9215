"""A first look at pynative: promotion, mixed precision, a new op and its run-info."""

import numpy as np

import pynative as pn
from ops import Array, In, broadcast


@pn.op(infer=broadcast, promote="to_float", widen=True)
def axpy(x: In, y: In, *, alpha: float = 1.0) -> Array:
    """alpha * x + y."""
    return alpha * x + y


def main() -> None:
    counts = pn.asarray([[1, 2, 3], [4, 5, 6]], dtype=pn.int32)
    half = pn.asarray([0.5, 0.25, 0.125], dtype=pn.float16)

    print("1. Mixed dtypes are promoted.")
    print(counts + half)

    print("\n2. Under autocast a product runs in float16, and its Parameter stays float32.")
    w = pn.Parameter(np.full((3, 2), 0.1, np.float32), name="w")
    with pn.autocast(pn.float16):
        print(pn.explain(pn.matmul, counts, w))
        print(counts @ w)
    print("w is still", w.dtype)

    print("\n3. A new op passes through the same stages as a built-in.")
    with pn.record() as calls:
        print(axpy(half, counts, alpha=2.0))

    print("\n4. Its run-info says what was cast, and why.")
    print(calls[0])


if __name__ == "__main__":
    main()
