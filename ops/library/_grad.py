"""What the gradient rules of several families share.

A rule works on Tensors through the namespace ``xp``, so it is dispatched and can be differentiated
in turn. For complex numbers it follows PyTorch: the gradient times the conjugate of the derivative.
"""

from collections.abc import Callable
from typing import Any

from ops.device import CPU
from ops.dtype import complex64, complex128
from ops.grad_rule import Grad
from ops.infer import Axes, checked_axes, same_size, shape_of_rank
from ops.spec import TensorSpec

Namespace = Any
Tensor = Any
Spec = Any
"""A ``TensorSpec`` whose sizes are all known."""
Needed = tuple[bool, ...]
"""For each input of a joint rule, whether its gradient is needed."""
Gradients = tuple[Tensor, ...]
"""What a joint rule returns. It need not compute a gradient that is not needed."""

_COMPLEX = frozenset({complex64, complex128})


def unchanged(g: Tensor) -> Tensor:
    """The rule of an input that the op passes on, maybe broadcast or cast."""
    return g


def is_complex(x: Tensor | Spec) -> bool:
    """Whether a tensor or a spec has a complex dtype."""
    return x.dtype in _COMPLEX


def conj(xp: Namespace, x: Tensor) -> Any:
    """The conjugate, with no call where it is real."""
    dtype = getattr(x, "dtype", None)
    if dtype is None:
        return x.conjugate()
    return xp.conj(x) if dtype in _COMPLEX else x


def adjoint(xp: Namespace, x: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return conj(xp, x).mT


def slope_from_x(slope: Callable[[Namespace, Tensor], Tensor]) -> Grad:
    """The rule of an elementwise op, from its derivative as a function of x."""
    return {"x": lambda xp, g, x: g * conj(xp, slope(xp, x))}


def slope_from_out(slope: Callable[[Namespace, Tensor], Tensor]) -> Grad:
    """The same, from its derivative as a function of the result."""
    return {"x": lambda xp, g, out: g * conj(xp, slope(xp, out))}


def fused(
    xp: Namespace, name: str, formula: Callable[..., Tensor], g: Tensor, *saved: Any
) -> Tensor:
    """``formula(xp, g, *saved)``, which on the CPU is one call of the op that has this name.

    Another device may have kernels only for the usual ops, so there the formula calls those.
    """
    return xp.run_op(name, g, *saved) if g.device is CPU else formula(xp, g, *saved)


def check_is_gradient_of(
    grad: TensorSpec, x: TensorSpec, name: str = "grad", what: str = "the sizes of grad and x"
) -> None:
    """Refuse a gradient whose shape is not that of x. ``name`` and ``what`` word the error."""
    if x.shape is not None:
        for sizes in zip(shape_of_rank(name, grad, len(x.shape)), x.shape, strict=True):
            same_size(what, *sizes)


def grad_of_formula(
    xp: Namespace, g: Tensor, formula: Callable[..., Tensor], inputs: Gradients, *attributes: Any
) -> Gradients:
    """The joint rule of a ``fused`` op, from differentiating the formula that it stands for."""
    _, pullback = xp.vjp(lambda *tensors: formula(xp, *tensors, *attributes), *inputs)
    return pullback(g)


def safe_divide(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    """a / b, where 0 / 0 is 0."""
    return a / xp.where((a == 0) & (b == 0), 1, b)


def with_reduced_axes(xp: Namespace, reduced: Tensor, shape: tuple[int, ...], axis: Axes) -> Tensor:
    """A reduction's result or its gradient, as with ``keepdims``."""
    axes = checked_axes(axis, len(shape))
    return xp.reshape(reduced, tuple(1 if i in axes else size for i, size in enumerate(shape)))


def shared_among_ties(xp: Namespace, g: Tensor, x: Tensor, out: Tensor, axis: Axes) -> Tensor:
    """The gradient of a greatest or least element, which equal ones share evenly."""
    g, out = (with_reduced_axes(xp, each, x.shape, axis) for each in (g, out))
    is_chosen = (x == out) | (x != x)
    ties = xp.sum(is_chosen, axis=axis, keepdims=True, dtype=xp.float32)  # Too many for 16 bits.
    return xp.where(is_chosen, g / ties, 0)


def along(axis: int, rank: int, part: Any) -> tuple[Any, ...]:
    """The key that takes ``part`` along one axis."""
    return (*[slice(None)] * (axis % rank), part)


def add_at(xp: Namespace, g: Tensor, key: Any, shape: tuple[int, ...]) -> Tensor:
    """Zeros of a shape, with ``g`` added where ``key`` selects."""
    return xp.run_op("add_at", g, key, shape)


def grad_of_copy(
    xp: Namespace, g: Tensor, x_spec: Spec, move: Callable[[Tensor], Tensor]
) -> Tensor:
    """The gradient of an op that only copies. ``move`` on indices finds each element's source."""
    positions = move(xp.reshape(xp.arange(x_spec.size), x_spec.shape))
    return xp.reshape(add_at(xp, g, positions, (x_spec.size,)), x_spec.shape)


def crop_or_pad(xp: Namespace, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """x with the end of each axis cut off, or padded with zeros."""
    if x.shape == shape:
        return x
    extra = [wanted - size for wanted, size in zip(shape, x.shape, strict=True)]
    return xp.pad(x, tuple(width for each in reversed(extra) for width in (0, each)))
