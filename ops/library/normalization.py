"""Normalisation layers."""

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.infer import check_fits, check_min_rank
from ops.library.activations import IN_FLOAT32
from ops.library.reductions import average
from ops.registry import builtin
from ops.spec import TensorSpec, spec_of


def _over_last_axis(
    x: TensorSpec, weight: TensorSpec | None, bias: TensorSpec | None
) -> TensorSpec:
    check_min_rank("x", x, 1)
    for name, spec in (("weight", weight), ("bias", bias)):
        if spec is not None and x.shape is not None:
            check_fits(name, spec.shape, x.shape[-1:])
    return spec_of(x.shape, x.dtype)


@builtin(IN_FLOAT32, infer=_over_last_axis, aliases=["LayerNorm"])
def layer_norm(x: In, weight: In = None, bias: In = None, eps: float = 1e-5) -> Array:
    """x brought to mean 0 and variance 1 along its last axis, times weight, plus bias."""
    centred = x - average(x, -1, True)
    centred /= np.sqrt(average(centred * centred, -1, True) + eps)
    if weight is not None:
        centred *= weight
    if bias is not None:
        centred += bias
    return centred
