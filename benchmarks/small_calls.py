"""The mix of small calls that the benchmarks time."""

import numpy as np

# Every library accepts the same spelling of each call.
CALLS = [
    "a + b",
    "a * 2.0",
    "a + i",
    "a + h",
    "h + h",
    "a < b",
    "exp(a)",
    "m @ m",
    "sum(m, axis=0)",
    "reshape(m, (4, 16))",
    "m[1]",
    "where(c, a, b)",
    "concat([a, b])",
]
FUNCTIONS = ["exp", "sum", "reshape", "where", "concat"]


def namespace(library) -> dict[str, object]:
    """The names that CALLS use, with the same values in every library."""
    rng = np.random.default_rng(0)
    arrays = {
        "a": rng.standard_normal(16, np.float32),
        "b": rng.standard_normal(16, np.float32),
        "i": np.arange(16, dtype=np.int32),
        "h": rng.standard_normal(16).astype(np.float16),
        "c": rng.random(16) < 0.5,
        "m": rng.standard_normal((8, 8), np.float32),
    }
    tensors = {name: library.asarray(array) for name, array in arrays.items()}
    return tensors | {name: getattr(library, name) for name in FUNCTIONS}
