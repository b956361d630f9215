from .arrays import bools, floats


def along_axes(make):
    return [
        (make(2, 3),),
        (make(2, 3), {"axis": -1, "keepdims": True}),
        (make(2, 3, 2), {"axis": (0, 2)}),
    ]


SAMPLES = {
    **{name: along_axes(floats) for name in ["mean", "max", "min"]},
    **{name: along_axes(bools) for name in ["any", "all"]},
    "sum": [*along_axes(floats), (floats(3), {"dtype": "complex128"})],
    "var": [*along_axes(floats), (floats(4), {"correction": 1})],
    "argmax": [(floats(2, 3),), (floats(2, 3), {"axis": 0, "keepdims": True})],
    "top_k": [(floats(2, 4), 2), (floats(3, 2), 1, {"axis": 0, "largest": False})],
    "prod": [*along_axes(floats), (floats(3), {"dtype": "complex128"})],
    "std": [*along_axes(floats), (floats(4), {"correction": 1})],
    "count_nonzero": along_axes(lambda *shape: floats(*shape) - 1.25),
    "argmin": [(floats(2, 3),), (floats(2, 3), {"axis": 0, "keepdims": True})],
    **{
        name: [
            (floats(4),),
            (floats(2, 3), {"axis": -1, "include_initial": True}),
            (floats(3), {"dtype": "complex128"}),
        ]
        for name in ["cumulative_sum", "cumulative_prod"]
    },
    "diff": [
        (floats(2, 4), {"n": 2}),
        (floats(2, 3), {"axis": 0, "prepend": floats(1, 3), "append": floats()}),
        (floats(3), {"n": 0}),
    ],
}
