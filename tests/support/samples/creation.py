from .arrays import floats, ints

SAMPLES = {
    "asarray": [(floats(2, 3),), (ints(3), {"dtype": "float64"}), (floats(3), {"copy": True})],
    "zeros": [((2, 3),), (3, {"dtype": "int8"}), ((),)],
    "ones": [((2, 3),), ((0, 2), {"dtype": "float16"})],
    "full": [((2, 3), 1.5), (2, 7), ((2,), True), ((2,), 3, {"dtype": "float64"})],
    "arange": [(5,), (1, 7, 2), (0.0, 1.0, 0.25), (3, {"dtype": "float16"}), (3, 0)],
    "astype": [(floats(2, 3), "complex64"), (ints(3), "bool"), (floats(3), "complex128")],
    "empty": [((2, 3),), (0, {"dtype": "int8"})],
    **{
        name: [(floats(2, 3),), (ints(3), {"dtype": "float16"})]
        for name in ["zeros_like", "ones_like", "empty_like"]
    },
    "full_like": [(floats(2, 3), 2), (ints(3), 1.5, {"dtype": "float64"})],
    "eye": [(3,), (2, 4, {"k": 1, "dtype": "int8"}), (2, {"k": -5}), (0,)],
    "linspace": [(0, 1, 5), (1.0, 2j, 3), (0, 8, 4, {"endpoint": False, "dtype": "int32"})],
}
