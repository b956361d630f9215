"""Putting a compiled kernel of ops/c/ in front of its NumPy reference."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from ops.casting import Array
from ops.extensions import compiled

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_FLOAT32 = np.dtype(np.float32)


def is_compiled_for(x: Array) -> bool:
    """Whether the C kernels are in use and x is float32, for the C functions that never decline."""
    return compiled is not None and x.dtype == _FLOAT32


def compiled_as(name: str, row_inputs: int = 1) -> Callable[[Kernel], Kernel]:
    """Decorate a NumPy kernel, so that the C function of this name gets its arguments first.

    The C function returns the result, or None to leave the call to the NumPy kernel, or the result
    and a mask of the rows that the NumPy kernel must redo. The mask selects from each of the first
    ``row_inputs`` arguments.
    """

    def decorate(reference: Kernel) -> Kernel:
        if compiled is None:
            return reference
        fast, count = getattr(compiled, name), reference.__code__.co_argcount

        @functools.wraps(reference)
        def kernel(*args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != count:
                args = _by_position(reference, args, kwargs)
            found = fast(*args)
            if found is None:
                return reference(*args)
            if type(found) is not tuple:
                return found
            result, mask = found
            same_rank = (None,) * (mask.ndim - 1)  # So that an axis keeps its meaning.
            rows = [each[mask][same_rank] for each in args[:row_inputs]]
            redone = reference(*rows, *args[row_inputs:])
            result[mask] = redone.reshape(-1, *result.shape[mask.ndim :])
            return result

        return cast(Kernel, kernel)

    return decorate


_signature = functools.cache(inspect.signature)


def _by_position(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args
