from .arrays import floats, ints

SAMPLES = {
    "to_format": [
        (floats(2, 3), "FRACTAL_NZ"),
        (floats(2, 3, 2, 2), "NHWC"),
        (ints(2, 5, 1, 2), "NC1HWC0", {"c0": 4}),
        (floats(4, 3, 1, 2), "FRACTAL_Z", {"groups": 2}),
    ],
    "from_format": [
        (floats(2, 1, 16, 4), "FRACTAL_NZ", (3, 5), {"c0": 4}),
        (ints(24), "NHWC", (2, 3, 2, 2)),
    ],
}
