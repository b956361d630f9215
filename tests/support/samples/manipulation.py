from .arrays import floats, ints

SAMPLES = {
    "reshape": [(floats(2, 3), (3, 2)), (floats(2, 3), (-1,), {"copy": True})],
    "stop_gradient": [(floats(2, 3),)],
    "permute_dims": [(floats(2, 3, 4), (2, 0, 1))],
    "concat": [
        ([floats(2, 3), floats(1, 3)],),
        ([floats(2, 1), ints(2, 2)], {"axis": -1}),
        ((floats(2, 3), floats(2)), {"axis": None}),
    ],
    "stack": [([floats(2, 3), floats(2, 3)],), ([floats(3), ints(3)], {"axis": -1})],
    "split": [
        (floats(4, 3), 2),
        (floats(2, 3), 3, {"axis": 1}),
        (floats(3), 1),
        (floats(4, 3), (1, 0, 3)),
    ],
    "swapaxes": [(floats(2, 3, 4), 0, -1)],
    "unstack": [(floats(2, 3),), (floats(2, 3), {"axis": -1}), (floats(1),)],
    "matrix_transpose": [(floats(2, 3, 4),)],
    "moveaxis": [(floats(2, 3, 4), 0, -1), (floats(2, 3, 4), (0, 1), (2, 0))],
    "expand_dims": [(floats(2, 3), 1), (floats(3), {"axis": (0, -1)})],
    "squeeze": [(floats(2, 1), 1), (floats(1, 3, 1), (0, -1)), (floats(1), 0)],
    "flip": [(floats(2, 3),), (floats(2, 3), {"axis": -1}), (floats(3), {"axis": ()})],
    "broadcast_to": [(floats(3), (2, 3)), (floats(2, 1), (2, 0))],
    "broadcast_arrays": [(floats(2, 1), ints(3)), (floats(3),)],
    "meshgrid": [(floats(2), floats(3)), (floats(2), floats(3), floats(1), {"indexing": "ij"})],
    "repeat": [(floats(2, 3), 2), (floats(2, 3), (1, 0, 2), {"axis": 1})],
    "tile": [(floats(2, 3), (2,)), (floats(3), (2, 1))],
    "roll": [(floats(2, 3), -1), (floats(2, 3), (1, 8), {"axis": (0, 1)})],
    **{name: [(floats(3, 3),), (floats(2, 2, 3), {"k": 1})] for name in ["tril", "triu"]},
    "pad": [
        (floats(2, 3), (1, 2)),
        (floats(2, 3), (1, -1, 0, 1), {"value": 2}),
        *((floats(2, 3), (2, 1), mode) for mode in ["reflect", "replicate", "circular"]),
    ],
}
