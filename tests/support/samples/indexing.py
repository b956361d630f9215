import numpy as np

from .arrays import bools, floats

ROWS = np.array([1, 0, 1])

SAMPLES = {
    "take": [(floats(4), ROWS), (floats(2, 3), ROWS, {"axis": 1})],
    "getitem": [
        (floats(2, 3), 1),
        (floats(2, 3), (..., None, slice(None, None, -2))),
        (floats(2, 3), (ROWS, slice(1, None))),
        (floats(2, 3), bools(2, 3)),
    ],
    "setitem": [
        (floats(2, 3), 1, floats(3)),
        (floats(2, 3), (slice(None), ROWS[:2]), floats(2, 1)),
        (floats(2, 3), bools(2, 3), 2),
    ],
    "add_at": [
        (floats(3), 1, (2, 3)),
        (floats(3, 2), ROWS, (2, 2)),
        (floats(2, 3), (slice(None), ROWS), (2, 2)),
    ],
    "take_along_axis": [(floats(2, 3), ROWS[None]), (floats(2, 3), ROWS[None], {"axis": 0})],
}
