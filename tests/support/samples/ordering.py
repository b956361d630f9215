import numpy as np

from .arrays import floats

UNIQUE = ["unique_all", "unique_counts", "unique_inverse", "unique_values"]

SAMPLES = {
    **{
        name: [(floats(2, 6),), (floats(6, 2), {"axis": 0, "descending": True})]
        for name in ["sort", "argsort"]
    },
    **{name: [(floats(2, 4),)] for name in UNIQUE},
    "isin": [(floats(2, 3), floats(2)), (floats(3), 4, {"invert": True}), (1, floats(3))],
    "nonzero": [(floats(2, 3) - 1.25,), (floats(3),)],
    "searchsorted": [
        (np.sort(floats(4)), floats(2, 3)),
        (np.sort(floats(4)), 3),
        (floats(3), floats(4), {"side": "right", "sorter": np.argsort(floats(3))}),
    ],
}
