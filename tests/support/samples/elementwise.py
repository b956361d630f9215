from .arrays import bools, complexes, floats, ints

UNARY = [
    *["abs", "negative", "positive", "square", "sign", "round", "conj", "real", "imag"],
    *["sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "log2", "log10"],
    *["sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"],
    *["isfinite", "isinf", "isnan"],
]
SIGNED_REALS = ["ceil", "floor", "trunc", "signbit", "erf"]
WITHIN_ONE = ["asin", "acos", "atanh"]
BINARY = ["maximum", "minimum", "atan2", "hypot", "logaddexp", "copysign", "nextafter"]
ARITHMETIC = ["add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]

SAMPLES = {
    **{name: [(floats(2, 3),), (complexes(3),)] for name in UNARY},
    **{name: [(floats(2, 3) - 3,)] for name in SIGNED_REALS},
    **{name: [(floats(2, 3) / 3 - 1,)] for name in WITHIN_ONE},
    **{
        name: [(floats(2, 3), floats(3)), (floats(3), 2), (1.5, ints(3))]
        for name in [*ARITHMETIC, *COMPARISONS, *BINARY]
    },
    **{name: [(ints(2, 3), ints(3)), (ints(3), 1)] for name in BITWISE},
    **{name: [(bools(2, 3), bools(3)), (bools(3), True)] for name in LOGICAL},
    "bitwise_invert": [(ints(2, 3),)],
    "logical_not": [(bools(2, 3),)],
    "where": [(bools(2, 3), floats(3), floats(2, 1)), (bools(3), 0.5, ints(3))],
    "clip": [(floats(2, 3), 2, 4), (floats(2, 3), {"max": floats(3)}), (ints(3),)],
}
