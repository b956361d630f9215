from .arrays import floats, ints

SAMPLES = {
    "matmul": [
        (floats(2, 3), floats(3, 4)),
        (floats(3), floats(3)),
        (floats(2, 1, 2, 3), ints(2, 3, 1)),
        (floats(3), floats(2, 3, 2)),
    ],
}
