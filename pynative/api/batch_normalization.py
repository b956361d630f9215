"""``batch_norm``, which calls two ops, because an op always writes an input or never does."""

from typing import Any

from ops.attributes import check_for
from ops.errors import DispatchValueError, errors_of
from ops.library import batch_normalization
from pynative.defining import function
from pynative.tensor import Tensor

_normalise = function(batch_normalization.batch_norm)
_update_running_stats = function(batch_normalization.update_running_stats)
_check_bool = check_for(bool)


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """x of shape (N, C, ...) normalised by each channel's statistics, times weight, plus bias.

    In inference these are the running statistics. In training they are the mean and the variance
    of x, and each running statistic is updated in place to
    ``(1 - momentum) * running + momentum * of_batch``, with the unbiased variance. In training,
    running_mean and running_var may both be None.
    """
    if type(training) is not bool:
        with errors_of("batch_norm"):
            training = _check_bool("training", training)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise DispatchValueError(
            "batch_norm: give both running_mean and running_var. With training=True, both may be "
            "None."
        )
    if not training:
        return _normalise(x, running_mean, running_var, weight, bias, eps=eps)
    result = _normalise(x, None, None, weight, bias, eps=eps)
    if running_mean is not None:
        _update_running_stats(running_mean, running_var, x, momentum=momentum)
    return result


# Like any op's function, it stands for its op in `pn.explain`, `pn.register_kernel` and the like.
vars(batch_norm)["op_def"] = batch_normalization.batch_norm
