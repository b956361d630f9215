from .arrays import floats, ints
from .elementwise import ARITHMETIC, BITWISE

SAMPLES = {
    "assign": [(floats(2, 3), floats(3)), (floats(3), 2)],
    **{f"assign_{name}": [(floats(2, 3), floats(3)), (floats(3), 2)] for name in ARITHMETIC},
    **{f"assign_{name}": [(ints(2, 3), ints(3)), (ints(3), 1)] for name in BITWISE},
    "assign_matmul": [(floats(2, 3), floats(3, 3))],
}
