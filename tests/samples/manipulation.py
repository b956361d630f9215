from .arrays import floats, ints

SAMPLES = {
    "reshape": [(floats(2, 3), (3, 2)), (floats(2, 3), (-1,), {"copy": True})],
    "permute_dims": [(floats(2, 3, 4), (2, 0, 1))],
    "concat": [
        ([floats(2, 3), floats(1, 3)],),
        ([floats(2, 1), ints(2, 2)], {"axis": -1}),
        ((floats(2, 3), floats(2)), {"axis": None}),
    ],
    "stack": [([floats(2, 3), floats(2, 3)],), ([floats(3), ints(3)], {"axis": -1})],
    "split": [(floats(4, 3), 2), (floats(2, 3), 3, {"axis": 1}), (floats(3), 1)],
}
