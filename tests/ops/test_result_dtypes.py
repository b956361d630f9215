"""An op's result dtype is the Array API standard's, and torch's where that is silent."""

import pytest
from helpers import ALL_DTYPES, DTYPES, dtype_or_none, ones, reference

import pynative as pn

TORCH = {
    name: dict(zip(ALL_DTYPES, row, strict=True))
    for name, row in reference("op_dtypes")["torch"].items()
}
TORCH_NAMES = {
    "negative": "neg",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "floor_div",
    "cumulative_sum": "cumsum",
    "equal": "eq",
    "not_equal": "ne",
}
UNARY = """sqrt rsqrt exp log sin cos tanh reciprocal abs negative sign square floor ceil round
    isnan isfinite logical_not softmax relu sigmoid"""
REDUCTIONS = "sum prod mean var std all any max min argmax argmin"
BINARY = """add subtract multiply divide floor_divide remainder pow maximum minimum equal not_equal
    less less_equal greater greater_equal logical_and logical_or bitwise_and matmul atan2"""
ARGUMENTS = {
    **dict.fromkeys(f"{UNARY} {REDUCTIONS}".split(), lambda x: (x,)),
    **dict.fromkeys(BINARY.split(), lambda x: (x, x)),
    **dict.fromkeys(["concat", "stack"], lambda x: ([x, x],)),
    "where": lambda x: (ones(2, "bool"), x, x),
    "cumulative_sum": lambda x: (x[0],),
    "clip": lambda x: (x, x, x),
}
UINTS = ["uint8", "uint16", "uint32", "uint64"]
STANDARD = {
    **{name: dict.fromkeys(UINTS, "uint64") for name in ["sum", "prod", "cumulative_sum"]},
    "any": {"uint8": "bool"},
    "all": {"uint8": "bool"},
}


def result_dtype(name, dtype):
    return dtype_or_none(getattr(pn, name), *ARGUMENTS[name](ones((2, 2), dtype)))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_result_dtype(name, twice):
    row = TORCH[TORCH_NAMES.get(name, name)]
    # torch lacks kernels for the wide uints; the standard treats them as it does uint8.
    gaps = {u: row["uint8"] and row["uint8"].replace("uint8", u) for u in UINTS if not row[u]}
    row = row | gaps | STANDARD.get(name, {})
    expected = {dtype: row[dtype] for dtype in DTYPES if row[dtype]}
    assert {dtype: result_dtype(name, dtype) for dtype in expected} == expected


@pytest.mark.parametrize("name", ["mean", "var", "std", "softmax"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64"])
def test_float_only_ops_take_ints_to_the_default_float(name, dtype, twice):
    assert result_dtype(name, dtype) == "float32"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(
            (name, "complex64")
            for name in ["less", "maximum", "max", "argmax", "remainder", "clip"]
        ),
        ("bitwise_and", "float32"),
        ("subtract", "bool"),
        ("negative", "bool"),
    ],
)
def test_meaningless_dtypes_are_refused(name, dtype, twice):
    assert result_dtype(name, dtype) is None
