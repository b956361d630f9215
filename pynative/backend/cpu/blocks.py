"""Running a kernel block by block, so that no input is cast whole and the work stays in cache."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ops import halves
from ops.blocks import BLOCK, block_keys
from ops.casting import Array, is_narrow
from ops.dtype import HALVES
from ops.spec import TensorSpec
from pynative.backend.inputs import unchanged
from pynative.cast_cache import Convert

Kernel = Callable[..., Array]

_ROWS_BLOCK = 2 * BLOCK  # A kernel on rows makes more NumPy calls for each block.


def by_elements(kernel: Kernel, converts: Mapping[int, Convert], out: TensorSpec) -> Kernel:
    """Wrap an elementwise kernel to take uncast arrays. ``converts`` has each position's cast."""
    shape: Any = out.shape

    def run_whole(*args: Any, **kwargs: Any) -> Array:
        arguments = list(args)
        for position, convert in converts.items():
            arguments[position] = convert(args[position])
        result = kernel(*arguments, **kwargs)
        return halves.narrow(result, out.dtype.dtype) if out.dtype in HALVES else result

    def run(*args: Any, **kwargs: Any) -> Array:
        arguments, to_cut = list(args), {}
        for position, convert in converts.items():
            x = args[position]
            if x.shape == shape:
                to_cut[position] = x, convert
            elif x.size > BLOCK:
                to_cut[position] = np.broadcast_to(x, shape), convert
            elif x.ndim:
                to_cut[position] = np.broadcast_to(convert(x), shape), unchanged
            else:
                arguments[position] = convert(x)
        template = next((args[each] for each in converts if args[each].shape == shape), None)
        if template is None or template.flags.c_contiguous or 0 in template.strides:
            result = in_order = np.empty(shape, out.dtype.dtype)
        else:  # As for a transposed matrix: the blocks follow its memory.
            result = np.empty_like(template, out.dtype.dtype)
            axes = sorted(range(result.ndim), key=result.strides.__getitem__, reverse=True)
            in_order = result.transpose(axes)
            to_cut = {i: (x.transpose(axes), convert) for i, (x, convert) in to_cut.items()}
        for key in block_keys(in_order.shape):
            for position, (x, convert) in to_cut.items():
                arguments[position] = convert(x[key])
            _store(in_order[key], kernel(*arguments, **kwargs))
        return result

    return run if math.prod(shape) > BLOCK else run_whole


def by_rows(kernel: Kernel, converts: Mapping[int, Convert], out: TensorSpec, rank: int) -> Kernel:
    """Like ``by_elements``, for a kernel whose first argument starts with ``rank`` batch axes."""
    shape: Any = out.shape

    def run(x: Array, *args: Any, **kwargs: Any) -> Array:
        others = [converts.get(i, unchanged)(each) for i, each in enumerate(args, 1)]
        result = np.empty(shape, out.dtype.dtype)
        for key in block_keys(x.shape[:rank], _ROWS_BLOCK // math.prod(x.shape[rank:])):
            key = (*(slice(i, i + 1) if type(i) is int else i for i in key), ...)  # Axes must stay.
            _store(result[key], kernel(converts[0](x[key]), *others, **kwargs))
        return result

    return run


def then_written(kernel: Kernel) -> Kernel:
    """The result goes into the first argument in one step, which no interrupt can split."""

    def run(target: Array, *args: Any) -> Array:
        target[...] = kernel(target, *args)
        return target

    return run


def _store(target: Array, block: Array) -> None:
    if block.dtype != target.dtype and is_narrow(target):
        halves.narrow_into(target, block)
    else:
        target[...] = block
