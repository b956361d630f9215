"""The ``fft`` extension. 16-bit floats are cast to float32, and the result is not cast back."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ops.args import In
from ops.attributes import DType
from ops.casting import Array, cast
from ops.device import Device
from ops.dtype import INEXACT, Float, Number, complex_for, real_part
from ops.errors import DispatchTypeError, DispatchValueError, shown
from ops.infer import Axes, checked_axes, checked_shape, infer_along_axis, same_size
from ops.library import _direct
from ops.library._grad import Namespace, Spec, Tensor, crop_or_pad
from ops.library.creation import default_dtype_float
from ops.library.rearranging import rolled
from ops.registry import Rules, builtin
from ops.spec import TensorSpec, spec_of
from ops.whole_axes import along_axis

Norm = Literal["backward", "ortho", "forward"]
OptionalInts = tuple[int, ...] | None
Sides = Literal["both", "to half", "from half"]
"""A real signal's spectrum is symmetric, so along the last axis one half of it is enough."""


@_direct.cached
def _transform_axes(s: OptionalInts, axes: OptionalInts, rank: int) -> tuple[int, ...]:
    """The axes to transform: with none given, the last that ``s`` covers, or all."""
    if axes is None and s is not None:
        axes = tuple(range(-len(s), 0))
    found = checked_axes(axes, rank)
    if s is not None:
        same_size("the lengths of s and axes", len(s), len(found))
    if not found:
        raise DispatchValueError("there must be an axis of x to transform.")
    return found


def _infer_transform(
    x: TensorSpec, s: OptionalInts, axes: OptionalInts, sides: Sides
) -> TensorSpec:
    dtype = real_part(complex_for(x.dtype)) if sides == "from half" else complex_for(x.dtype)
    if x.shape is None:
        return spec_of(None, dtype)
    sizes, axes = list(x.shape), _transform_axes(s, axes, len(x.shape))
    for axis, asked in zip(axes, s or [None] * len(axes), strict=True):
        n = sizes[axis] if asked in (None, -1) else asked
        is_last = axis == axes[-1]
        if n is not None:
            if is_last and sides == "from half" and asked is None:
                n = 2 * (n - 1)
            if n < 1:
                raise DispatchValueError(
                    f"the length along axis {axis} must be 1 or more, not {shown(n)}."
                )
            checked_shape(n, "the length")
            if is_last and sides == "to half":
                n = n // 2 + 1
        sizes[axis] = n
    return spec_of(tuple(sizes), dtype)


_ADJOINT_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _adjoint(
    xp: Namespace,
    g: Tensor,
    x_spec: Spec,
    name: str,
    s: OptionalInts,
    axes: OptionalInts,
    norm: str,
) -> Tensor:
    """A transform is linear, and its adjoint is the opposite one with the opposite scaling."""
    axes, adjoint_norm = _transform_axes(s, axes, x_spec.ndim), _ADJOINT_NORMS[norm]
    if name == "hfft":  # It is irfft(conj(x)) at the opposite scaling.
        return xp.conj(_adjoint(xp, g, x_spec, "irfft", s, axes, adjoint_norm))
    if name == "ihfft":
        return _adjoint(xp, xp.conj(g), x_spec, "rfft", s, axes, adjoint_norm)
    if name == "irfft":  # Each frequency but the first and the middle also stands for its mirror.
        half = xp.moveaxis(xp.fft.rfftn(g, axes=axes, norm=adjoint_norm), axes[-1], -1)
        frequencies = xp.arange(half.shape[-1])
        is_mirrored = (frequencies > 0) & (2 * frequencies < g.shape[axes[-1]])
        whole = xp.moveaxis(xp.where(is_mirrored, 2 * half, half), -1, axes[-1])
    else:
        lengths = [g.shape[axis] for axis in axes]
        if name == "rfft":
            lengths[-1] = x_spec.shape[axes[-1]] if s is None or s[-1] == -1 else s[-1]
        opposite = xp.fft.fftn if name == "ifft" else xp.fft.ifftn
        whole = opposite(g, s=tuple(lengths), axes=axes, norm=adjoint_norm)
    return crop_or_pad(xp, whole, x_spec.shape)


def _transform_rules(
    name: str, sides: Sides, infer: Callable[..., TensorSpec], grad: Callable[..., Tensor]
) -> Rules:
    dtypes = Float() if sides == "to half" else INEXACT
    return {
        "name": f"fft.{name}",
        "infer": infer,
        "promote": "to_float",
        "dtypes": dtypes,
        "widen": True,
        "grad": {"x": grad},
    }


def _one_axis_rules(name: str, sides: Sides) -> Rules:
    def infer_one_axis(x: TensorSpec, n: int | None, axis: int) -> TensorSpec:
        if n is not None and n < 1:
            raise DispatchValueError(f"n must be 1 or more, not {shown(n)}.")
        return _infer_transform(x, None if n is None else (n,), (axis,), sides)

    def grad(
        xp: Namespace, g: Tensor, x_spec: Spec, n: int | None, axis: int, norm: Norm
    ) -> Tensor:
        return _adjoint(xp, g, x_spec, name, None if n is None else (n,), (axis,), norm)

    return _transform_rules(name, sides, infer_one_axis, grad) | {"whole_axes": along_axis}


def _many_axes_rules(name: str, sides: Sides) -> Rules:
    def infer_many_axes(x: TensorSpec, s: OptionalInts, axes: OptionalInts) -> TensorSpec:
        return _infer_transform(x, s, axes, sides)

    def grad(
        xp: Namespace, g: Tensor, x_spec: Spec, s: OptionalInts, axes: OptionalInts, norm: Norm
    ) -> Tensor:
        return _adjoint(xp, g, x_spec, name.removesuffix("n"), s, axes, norm)

    def whole_axes(x: TensorSpec, s: OptionalInts, axes: OptionalInts) -> Axes:
        return _transform_axes(s, axes, x.ndim or 0)

    return _transform_rules(name, sides, infer_many_axes, grad) | {"whole_axes": whole_axes}


def _pad_if_empty(x: Array, axis: int) -> Array:
    """Pad an empty axis with one zero. On an empty axis, NumPy's irfft reads stray memory."""
    return x if x.shape[axis] else np.insert(x, 0, 0, axis)


@_direct.cached
def _lengths_and_axes(rank: int, s: OptionalInts, axes: OptionalInts) -> list[tuple[Any, int]]:
    """The arguments ``n`` and ``axis`` of each one-axis transform. None keeps the axis's size."""
    axes = _transform_axes(s, axes, rank)
    return list(zip(s or [None] * len(axes), axes, strict=True))


def _along_each(routine: Callable[..., Array], x: Array, steps: Any, norm: Norm) -> Array:
    """Transform one axis after another, as NumPy's ``fftn`` does with a slow set-up."""
    for n, axis in steps:
        x = routine(x, x.shape[axis] if n == -1 else n, axis, norm)
    return x


@builtin(_one_axis_rules("fft", "both"))
def fft(x: In, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The discrete Fourier transform along an axis, cut or padded to n."""
    return np.fft.fft(x, n, axis, norm)


@builtin(_one_axis_rules("ifft", "both"))
def ifft(x: In, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of fft."""
    return np.fft.ifft(x, n, axis, norm)


@builtin(_one_axis_rules("rfft", "to half"))
def rfft(x: In, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The n // 2 + 1 frequencies of a real signal that are not negative."""
    return np.fft.rfft(x, n, axis, norm)


@builtin(_one_axis_rules("irfft", "from half"))
def irfft(x: In, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of rfft: n real samples, by default an even number."""
    return np.fft.irfft(_pad_if_empty(x, axis), n, axis, norm)


@builtin(_one_axis_rules("hfft", "from half"))
def hfft(x: In, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The real spectrum of a Hermitian signal, given by its first half."""
    return np.fft.hfft(_pad_if_empty(x, axis), n, axis, norm)


@builtin(_one_axis_rules("ihfft", "to half"))
def ihfft(x: In, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of hfft."""
    return np.fft.ihfft(x, n, axis, norm)


@builtin(_many_axes_rules("fftn", "both"))
def fftn(
    x: In, /, *, s: OptionalInts = None, axes: OptionalInts = None, norm: Norm = "backward"
) -> Array:
    """fft along several axes, of lengths s. By default along all."""
    return _along_each(np.fft.fft, x, _lengths_and_axes(x.ndim, s, axes)[::-1], norm)


@builtin(_many_axes_rules("ifftn", "both"))
def ifftn(
    x: In, /, *, s: OptionalInts = None, axes: OptionalInts = None, norm: Norm = "backward"
) -> Array:
    """The inverse of fftn."""
    return _along_each(np.fft.ifft, x, _lengths_and_axes(x.ndim, s, axes)[::-1], norm)


@builtin(_many_axes_rules("rfftn", "to half"))
def rfftn(
    x: In, /, *, s: OptionalInts = None, axes: OptionalInts = None, norm: Norm = "backward"
) -> Array:
    """rfft along the last of several axes, and fft along the others."""
    *others, last = _lengths_and_axes(x.ndim, s, axes)
    return _along_each(np.fft.fft, _along_each(np.fft.rfft, x, [last], norm), others[::-1], norm)


@builtin(_many_axes_rules("irfftn", "from half"))
def irfftn(
    x: In, /, *, s: OptionalInts = None, axes: OptionalInts = None, norm: Norm = "backward"
) -> Array:
    """The inverse of rfftn."""
    *others, last = _lengths_and_axes(x.ndim, s, axes)
    x = _along_each(np.fft.ifft, _pad_if_empty(x, last[1]), others, norm)
    return _along_each(np.fft.irfft, x, [last], norm)


def frequencies(part: range, n: int, d: float, dtype: Number, is_two_sided: bool) -> Array:
    """The elements of ``fftfreq`` or ``rfftfreq`` in a range of indices."""
    cycles = np.arange(part.start, part.stop)
    if is_two_sided:
        cycles[max((n + 1) // 2 - part.start, 0) :] -= n
    return cast(cycles * (1 / (n * d)), dtype)


def _frequency_rules(name: str, count: Callable[[int], int]) -> Rules:
    def infer_frequencies(n: int, d: float, dtype: Number) -> TensorSpec:
        if not isinstance(dtype, Float):
            raise DispatchTypeError(f"dtype must be a real float, not {dtype}.")
        if n < 1 or d == 0:
            raise DispatchValueError(f"n must be 1 or more and d not 0, not {shown(n)} and {d}.")
        return spec_of(checked_shape(count(n), "n"), dtype)

    return {
        "name": f"fft.{name}",
        "infer": infer_frequencies,
        "default_dtype": default_dtype_float,
        "autocast": "never",
    }


@builtin(_frequency_rules("fftfreq", lambda n: n))
def fftfreq(
    n: int, /, *, d: float = 1.0, dtype: DType = None, device: Device | None = None
) -> Array:
    """The frequency of each element of fft's result, for n samples that are d apart."""
    return frequencies(range(n), n, d, dtype, is_two_sided=True)


@builtin(_frequency_rules("rfftfreq", lambda n: n // 2 + 1))
def rfftfreq(
    n: int, /, *, d: float = 1.0, dtype: DType = None, device: Device | None = None
) -> Array:
    """The frequency of each element of rfft's result, for n samples that are d apart."""
    return frequencies(range(n // 2 + 1), n, d, dtype, is_two_sided=False)


def _infer_shift(x: TensorSpec, axes: Axes) -> TensorSpec:
    return infer_along_axis(x, axes)


SHIFT: Rules = {"infer": _infer_shift, "autocast": "never", "whole_axes": lambda axes: axes}


def _roll_by_half(x: Array, axes: Axes, direction: int) -> Array:
    chosen = range(x.ndim) if axes is None else axes if isinstance(axes, tuple) else (axes,)
    return rolled(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


@builtin(SHIFT, name="fft.fftshift", grad={"x": lambda xp, g, axes: xp.fft.ifftshift(g, axes=axes)})
def fftshift(x: In, /, *, axes: Axes = None) -> Array:
    """x rolled so that frequency 0 is in the middle."""
    return _roll_by_half(x, axes, 1)


@builtin(SHIFT, name="fft.ifftshift", grad={"x": lambda xp, g, axes: xp.fft.fftshift(g, axes=axes)})
def ifftshift(x: In, /, *, axes: Axes = None) -> Array:
    """The inverse of fftshift."""
    return _roll_by_half(x, axes, -1)
