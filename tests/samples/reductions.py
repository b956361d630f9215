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
}
