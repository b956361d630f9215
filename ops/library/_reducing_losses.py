"""How all the losses are weighted and reduced."""

import math
from typing import Any, Literal

import numpy as np

from ops.casting import Array
from ops.library._summation import accurate_sum, without_overflow

Reduction = Literal["none", "mean", "sum"]


def reduce_losses(losses: Array, reduction: str, count: Any) -> Array:
    """The losses as they are, their sum, or for any other reduction their sum over ``count``."""
    if reduction == "none":
        return losses
    summed = accurate_sum(np.asarray(losses), None)
    if reduction == "sum":
        return summed
    mean: Array = summed / count
    if math.isfinite(mean):
        return mean
    return without_overflow(lambda terms: accurate_sum(terms, None) / count, np.asarray(losses))


def weighted(costs: Array, weights: Any) -> Array:
    """Their product, in which a weight of 0 cancels an infinite cost."""
    product = costs * weights
    if np.count_nonzero(np.isnan(product)):
        return np.where((weights == 0) & np.isinf(costs), 0, product)
    return product
