"""All that can be seen of a call, for comparing a replay with the pipeline."""

import copy

import numpy as np
from helpers import DTYPES
from samples import SAMPLES, split_sample
from users_ops import USERS_SAMPLES

import pynative as pn
from ops import get_op_def
from pynative.defining import function

ALL_SAMPLES = SAMPLES | USERS_SAMPLES
LOWS = [name for name in ["float16", "bfloat16"] if name in DTYPES]


def bits(value):
    if isinstance(value, pn.Tensor | np.ndarray):
        data = np.asarray(value)
        return getattr(value, "spec", None), data.dtype, data.shape, data.tobytes()
    return [bits(item) for item in value] if isinstance(value, list | tuple) else None


def outcome(call, sample):
    """The call's result or error, and all that can be seen of it, on a copy of the sample."""
    args, kwargs = split_sample(copy.deepcopy(sample))
    before = bits(args)
    try:
        result = call(*args, **kwargs)
    except pn.DispatchError as error:
        assert bits(args) == before
        return error, (type(error), str(error), error.run_info and error.run_info.stage)
    return result, (type(result), bits(result), bits(args), aliases(result, args))


def aliases(result, args):
    """Whether the result is the first argument, or shares its memory."""
    if not (args and isinstance(result, pn.Tensor) and isinstance(args[0], pn.Tensor)):
        return None
    return result is args[0], np.shares_memory(result.device_array(), args[0].device_array())


def replays(name):
    """An op's function, and its Python twin where the function is compiled."""
    call = function(get_op_def(name))
    return call, getattr(call, "python_replay", call)
