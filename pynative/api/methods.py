"""The methods of ``Tensor`` that are ops under a shorter spelling."""

import sys
from collections.abc import Callable
from numbers import Integral
from types import ModuleType
from typing import Any

from ops.errors import DispatchTypeError, DispatchValueError, listed, shown
from ops.migration_hints import BY_NAME
from ops.spec import MAX_RANK
from pynative.api import functions
from pynative.api.inspection import API_VERSIONS
from pynative.tensor import Tensor

_AS_THEY_ARE = ("astype", "clip", "conj", "round", "exp", "log", "sqrt", "tanh", "abs")
_REVERSED = [tuple(reversed(range(rank))) for rank in range(MAX_RANK + 1)]
_IN_ORDER = ((0, 1), (0, -1), (-2, 1), (-2, -1))
_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all")


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: Any = None, **options: Any) -> Tensor:
        if axis is None and not options:  # Passing keywords costs a tenth of a small reduction.
            return function(self)
        return function(self, axis=axis, **options)

    method.__name__ = method.__qualname__ = function.__name__
    method.__doc__ = function.__doc__
    return method


def _sequence(items: tuple[Any, ...]) -> Any:
    """``f(2, 3)`` and ``f((2, 3))`` are the same."""
    return items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items


def reshape(self: Tensor, *shape: Any, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, given as a sequence or as sizes."""
    if not shape or type(shape[0]) is not int:
        shape = _sequence(shape)
    return functions.reshape(self, shape, copy=copy)


def transpose(self: Tensor, *axes: Any) -> Tensor:
    """A view with the axes in this order, as in NumPy. With none given, reversed.

    On a matrix, ``x.transpose(0, 1)`` is an error, because in PyTorch it swaps the axes.
    """
    order = _sequence(axes)
    if len(order) == 2 and self.ndim > 2:
        raise DispatchValueError(
            f"transpose: 2 axes are given for a {self.spec}. {BY_NAME['transpose']}"
        )
    if self.ndim == 2 and all(isinstance(each, Integral) for each in axes) and axes in _IN_ORDER:
        raise DispatchValueError(
            f"transpose: the axes {axes[0]} and {axes[1]} would leave a matrix as it is, because "
            "transpose puts the axes in the given order, as in NumPy.\n"
            "To swap them, as PyTorch and MindSpore do, write x.T or pn.swapaxes(x, 0, 1). "
            "To keep their order, pass them as one tuple."
        )
    return functions.permute_dims(self, order) if order else _reversed_axes(self)


def _reversed_axes(self: Tensor) -> Tensor:
    return functions.permute_dims(self, _REVERSED[self.ndim])


def squeeze(self: Tensor, axis: Any = None) -> Tensor:
    """A view without some axes of size 1. With none given, without all of them."""
    ones = tuple(i for i, size in enumerate(self.shape) if size == 1)
    return functions.squeeze(self, ones if axis is None else axis)


def flatten(self: Tensor) -> Tensor:
    """A copy with one axis."""
    return functions.reshape(self, (-1,), copy=True)


def copy(self: Tensor) -> Tensor:
    """A Tensor with memory of its own, in C order."""
    return functions.asarray(self, copy=True)


def to_device(self: Tensor, device: Any, /, *, stream: Any = None) -> Tensor:
    """The tensor itself if it is on that device, and else a copy there."""
    if stream is not None:
        raise DispatchTypeError(f"to_device: stream must be None, not {shown(stream)}.")
    return functions.asarray(self, device=device)


def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """``pynative``, which is a namespace of the Array API standard."""
    if api_version is not None and api_version not in API_VERSIONS:
        raise DispatchValueError(
            f"api_version must be {listed(API_VERSIONS)}, not {shown(api_version)}."
        )
    return namespace()


def namespace() -> ModuleType:
    """The module ``pynative``, which imports this one and so cannot be imported here."""
    return sys.modules["pynative"]


def install() -> None:
    """Bind every method that ``Tensor`` declares."""
    own = (reshape, transpose, squeeze, flatten, copy, to_device, __array_namespace__)
    members: dict[str, Any] = {
        **{method.__name__: method for method in own},
        **{name: getattr(functions, name) for name in _AS_THEY_ARE},
        **{name: _reduction(getattr(functions, name)) for name in _REDUCTIONS},
        "T": property(_reversed_axes, doc="A view with the axes reversed."),
        "mT": property(functions.matrix_transpose),
        "real": property(functions.real),
        "imag": property(functions.imag),
    }
    for name, member in members.items():
        if getattr(member, "__module__", None) == __name__:  # So that pickle finds the method.
            member.__module__, member.__qualname__ = "pynative", f"Tensor.{name}"
        setattr(Tensor, name, member)
