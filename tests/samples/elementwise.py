from .arrays import bools, floats, ints

UNARY = ["abs", "exp", "isfinite", "isnan", "log", "negative", "positive", "sqrt", "tanh"]
ARITHMETIC = ["add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]

SAMPLES = {
    **{name: [(floats(2, 3),)] for name in UNARY},
    **{
        name: [(floats(2, 3), floats(3)), (floats(3), 2), (1.5, ints(3))]
        for name in [*ARITHMETIC, *COMPARISONS, "maximum", "minimum"]
    },
    **{name: [(ints(2, 3), ints(3)), (ints(3), 1)] for name in BITWISE},
    **{name: [(bools(2, 3), bools(3)), (bools(3), True)] for name in LOGICAL},
    "bitwise_invert": [(ints(2, 3),)],
    "logical_not": [(bools(2, 3),)],
    "where": [(bools(2, 3), floats(3), floats(2, 1)), (bools(3), 0.5, ints(3))],
    "clip": [(floats(2, 3), 2, 4), (floats(2, 3), {"max": floats(3)}), (ints(3),)],
}
