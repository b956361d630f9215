"""The other libraries' answers for each recipe, under our names."""

import numpy as np
import pytest
from helpers import reference

DATA = reference("recipes")
NAMES = {
    "fp8_tensor": "fp8",
    "fp8_row": "fp8_row",
    "fp8_block": "fp8_block",
    "nvfp4": "nvfp4",
    "mxfp8_e4m3": "mxfp8",
    "mxfp6_e2m3": "mxfp6",
    "mxfp4_e2m1": "mxfp4",
}


def our_name(key):
    first, *rest = key.split()
    return NAMES[first] + ("_floor" if "floor" in rest else "")


def generated(seed, rows, columns):
    rng = np.random.RandomState(seed)
    whole = rng.randint(-2047, 2048, (rows, columns))
    exponents = rng.randint(-3, 4, (rows, 1)) + rng.randint(-3, 4, (1, columns)) - 11
    return (whole * 2.0**exponents).astype(np.float32)


def linear_inputs(case):
    return [generated(*case["gen"][name]) for name in ("x", "w", "dy")]


def check_linear(case, y, dx, dw):
    for name, found in {"y": y, "dx": dx, "dw": dw}.items():
        expected = np.array(case[name], np.float32)
        found = np.asarray(found).ravel()[:: case["step"]]
        np.testing.assert_allclose(found, expected, 0, 1e-5 * abs(expected).max(), err_msg=name)


LINEAR_CASES = [
    pytest.param(our_name(each["recipe"]), each, id=each["recipe"]) for each in DATA["linear"]
]
