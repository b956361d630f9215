"""The error that a recipe adds to a product, which an audit takes as given."""

import numpy as np

from ops.casting import Array, cast
from ops.dtype import float32
from pynative.precision.adapters import Widen, rerun
from pynative.precision.measures import values_of
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import wrap


def recipe_error(info: FrontendOpRunInfo, widen: Widen) -> Array:
    """Return the product of the quantised factors minus that of the factors, in float32.

    It is 0 where it is not finite, so that an overflow still shows against the float32 run.
    """
    quantizations = info.quantizations
    factors = {
        each: cast(cast(values_of(each.value), each.spec.dtype), float32)
        for each in info.operands
        if each.name in quantizations
    }
    biases = {
        x: wrap(np.zeros(x.value.shape, np.float32)) for x in info.operands if x not in factors
    }
    plain = {each: wrap(values) for each, values in factors.items()}
    quantized = {each: wrap(quantizations[each.name](values)) for each, values in factors.items()}
    with_recipe, without = (
        values_of(rerun(info, x | biases, widen)[0]) for x in (quantized, plain)
    )
    error = with_recipe - without
    return np.where(np.isfinite(error), error, 0)
