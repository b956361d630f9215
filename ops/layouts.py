"""Where each element lies in an Ascend buffer.

A layout is a short sequence of reshapes, paddings and transposes. Run forwards it packs
logical values into a buffer, run backwards it unpacks them, and its last shape is the device shape.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from ops.casting import Array
from ops.errors import DispatchValueError, shown
from ops.formats import Format

Sizes = tuple[Any, ...]  # Ints. An unknown size is NaN, which arithmetic passes along.

ROWS = 16
"""The height of a tile, for every dtype."""


class _Step(NamedTuple):
    forwards: Callable[[Array], Array]
    backwards: Callable[[Array], Array]


class _Packing:
    """The steps from a logical shape to ``shape``. Each method adds one."""

    def __init__(self, shape: Sizes) -> None:
        self.shape = shape
        self.steps: list[_Step] = []

    def reshape(self, *shape: Any) -> "_Packing":
        before, self.shape = self.shape, shape
        self.steps.append(_Step(lambda x: x.reshape(shape), lambda x: x.reshape(before)))
        return self

    def transpose(self, *axes: int) -> "_Packing":
        self.shape = tuple(self.shape[i] for i in axes)
        undo = tuple(np.argsort(axes))
        self.steps.append(_Step(lambda x: _transposed(x, axes), lambda x: _transposed(x, undo)))
        return self

    def pad(self, *shape: Any) -> "_Packing":
        """Add zeros at the end of each axis, up to ``shape``."""
        if shape != self.shape:
            corner = tuple(map(slice, self.shape))
            self._embed(shape, lambda x: x[corner])
        return self

    def insert_zeros(self, at: Any, width: Any) -> "_Packing":
        """Put zeros inside the last axis."""
        self.shape = (*self.shape[:-1], self.shape[-1] + width)
        self.steps.append(
            _Step(
                lambda x: np.insert(x, [at] * width, 0, -1),
                lambda x: np.delete(x, slice(at, at + width), -1),
            )
        )
        return self

    def diagonal(self) -> "_Packing":
        """Spread the last axis along the diagonal of a square."""

        def diagonal(x: Array) -> Array:
            *outer, row, column = x.strides
            return np.lib.stride_tricks.as_strided(
                _as_raw_bytes(x), x.shape[:-1], (*outer, row + column)
            ).view(x.dtype)

        return self._embed((*self.shape, self.shape[-1]), diagonal)

    def _embed(self, shape: Sizes, part: Callable[[Array], Array]) -> "_Packing":
        def among_zeros(x: Array) -> Array:
            whole = np.zeros(shape, x.dtype)
            part(whole)[...] = x
            return whole

        self.shape = shape
        self.steps.append(_Step(among_zeros, part))
        return self


def _as_raw_bytes(x: Array) -> Array:
    """The same memory under a dtype that every NumPy function knows, unlike bfloat16."""
    return x.view(f"V{x.itemsize}")


def _transposed(x: Array, axes: tuple[int, ...]) -> Array:
    """A transposed array. Rows that stay whole are moved as single items, which is much quicker."""
    if axes[-1] != x.ndim - 1 or not x.size or x.strides[-1] != x.itemsize:
        return x.transpose(axes)
    rows = x.view(f"V{x.itemsize * x.shape[-1]}").transpose(axes)
    return rows.copy().view(x.dtype)


def _tile_count(size: Any, tile: Any) -> Any:
    """How many tiles cover ``size``."""
    return -(-size // tile)


def _lift_to_rank(shape: Sizes, rank: int) -> _Packing:
    """Extend a shape of lower rank as MindSpore does: one 1 in front, and the other 1s behind."""
    if len(shape) > rank:
        axes = "NCHW" if rank == 4 else "NCDHW"
        raise DispatchValueError(f"takes rank {rank} ({axes}) or lower, not {len(shape)}.")
    lifted = shape if len(shape) == rank else (1, *shape, *[1] * rank)[:rank]
    return _Packing(shape).reshape(*lifted)


def _permutation_packing(logical: str, device: str) -> Callable[..., _Packing]:
    """The packing of a format that only reorders axes, such as NCHW to NHWC."""
    axes = [logical.index(letter) for letter in device]
    return lambda shape, c0, groups: _lift_to_rank(shape, len(logical)).transpose(*axes)


def _channel_tiles(shape: Sizes, rank: int, c0: int) -> _Packing:
    """(N, C, ...) as (N, C1, C0, ...)."""
    packing = _lift_to_rank(shape, rank)
    n, c, *space = packing.shape
    c1 = _tile_count(c, c0)
    return packing.pad(n, c1 * c0, *space).reshape(n, c1, c0, *space)


def _matrix_tiles(packing: _Packing, c0: int) -> _Packing:
    """(..., M, K) as (..., K1, M1, 16, C0). Every fractal format uses this tiling."""
    *outer, m, k = packing.shape
    m1, k1 = _tile_count(m, ROWS), _tile_count(k, c0)
    packing.pad(*outer, m1 * ROWS, k1 * c0).reshape(math.prod(outer), m1, ROWS, k1, c0)
    return packing.transpose(0, 3, 1, 2, 4).reshape(*outer, k1, m1, ROWS, c0)


def _fractal_nz(shape: Sizes, c0: int, groups: int) -> _Packing:
    if not 1 <= len(shape) <= 62:
        raise DispatchValueError(f"takes a rank from 1 to 62, not {len(shape)}.")
    matrix_shape = (1, *shape) if len(shape) == 1 else shape
    return _matrix_tiles(_Packing(shape).reshape(*matrix_shape), c0)


def _filter_tiles(packing: _Packing, c0: int) -> _Packing:
    """(outer, inner, N, C) as (outer * C1 * inner, N1, 16, C0)."""
    outer, inner, c1, *tiles = _matrix_tiles(packing, c0).shape
    return packing.transpose(0, 2, 1, 3, 4, 5).reshape(outer * c1 * inner, *tiles)


def _fractal_z(shape: Sizes, c0: int, groups: int) -> _Packing:
    packing = _lift_to_rank(shape, 4)
    n, c, h, w = packing.shape
    if n % groups > 0:
        raise DispatchValueError(f"needs groups that divide N, and {groups} does not divide {n}.")
    p = n // groups  # The outputs of one group.
    e: float  # How many groups share a block, along its diagonal.
    if groups == 1:
        e = 1
    elif math.isnan(p + c):
        e = math.nan
    else:
        e = min(groups, math.lcm(c0 // math.gcd(c, c0), ROWS // math.gcd(p, ROWS)))
    blocks = _tile_count(groups, e)
    packing.reshape(groups, p, c, h * w).pad(blocks * e, p, c, h * w)
    packing.reshape(blocks, e, p, c, h * w).transpose(0, 4, 2, 3, 1).diagonal()
    packing.transpose(0, 1, 4, 2, 5, 3).reshape(blocks, h * w, e * p, e * c)
    return _filter_tiles(packing, c0)


def _fractal_z_3d(shape: Sizes, c0: int, groups: int) -> _Packing:
    packing = _lift_to_rank(shape, 5)
    n, c, d, h, w = packing.shape
    return _filter_tiles(packing.reshape(n, c, d, h * w).transpose(2, 3, 0, 1), c0)


def _fractal_z_c04(shape: Sizes, c0: int, groups: int) -> _Packing:
    packing = _lift_to_rank(shape, 4)
    n, c, h, w = packing.shape
    if c > 4:
        raise DispatchValueError(f"takes a C of at most 4, not {c}.")
    return _matrix_tiles(packing.transpose(0, 2, 3, 1).pad(n, h, w, 4).reshape(n, h * w * 4), c0)


def _fractal_zn_lstm(shape: Sizes, c0: int, groups: int) -> _Packing:
    if not 2 <= len(shape) <= 4 or any(size > 1 or size == 0 for size in shape[2:]):
        raise DispatchValueError("takes a weight of rank 2, or of rank 4 with H and W of 1.")
    n, c = shape[:2]
    hidden = n // 4
    if n % 4 > 0 or c < hidden:
        raise DispatchValueError(
            f"takes a weight of shape (4 * hidden, input + hidden), and ({n}, {c}) is not one."
        )
    inputs = c - hidden
    tiled_inputs, tiled_hidden = _tile_count(inputs, ROWS) * ROWS, _tile_count(hidden, ROWS) * ROWS
    packing = _Packing(shape).reshape(4, hidden, c).insert_zeros(inputs, tiled_inputs - inputs)
    packing.pad(4, tiled_hidden, tiled_inputs + tiled_hidden)
    return _matrix_tiles(packing.reshape(4 * tiled_hidden, tiled_inputs + tiled_hidden), ROWS)


def _identity(shape: Sizes, c0: int, groups: int) -> _Packing:
    return _Packing(shape)


_UNTILED: dict[Format, Callable[..., _Packing]] = {
    **dict.fromkeys((Format.DEFAULT, Format.ND, Format.NCHW, Format.NCDHW), _identity),
    **{each: _permutation_packing("NCHW", each) for each in (Format.NHWC, Format.HWCN)},
    **{
        each: _permutation_packing("NCDHW", each)
        for each in (Format.NDHWC, Format.DHWCN, Format.DHWNC)
    },
}
_PACKINGS: dict[Format, Callable[..., _Packing]] = {
    **_UNTILED,
    Format.NC1HWC0: lambda shape, c0, _: _channel_tiles(shape, 4, c0).transpose(0, 1, 3, 4, 2),
    Format.NC1HWC0_C04: lambda shape, c0, _: _channel_tiles(shape, 4, c0).transpose(0, 1, 3, 4, 2),
    Format.NDC1HWC0: lambda shape, c0, _: _channel_tiles(shape, 5, c0).transpose(0, 3, 1, 4, 5, 2),
    Format.C1HWNCoC0: lambda shape, c0, _: (
        _channel_tiles(shape, 4, c0).transpose(1, 3, 4, 0, 2).diagonal()
    ),
    Format.FRACTAL_NZ: _fractal_nz,
    Format.FRACTAL_Z: _fractal_z,
    Format.FRACTAL_Z_3D: _fractal_z_3d,
    Format.FRACTAL_Z_C04: _fractal_z_c04,
    Format.FRACTAL_ZN_LSTM: _fractal_zn_lstm,
}
_FIXED_C0 = {Format.NC1HWC0_C04: 4, Format.FRACTAL_ZN_LSTM: ROWS}


@attrs.frozen
class Layout:
    """A format with its settings."""

    format: Format
    c0: int | None = None
    """The width of a tile. With None it follows the dtype."""
    groups: int = 1

    def __attrs_post_init__(self) -> None:
        format, c0, groups = self.format, self.c0, self.groups
        if format not in _PACKINGS:
            raise DispatchValueError(
                f"format {format} has no public definition: it has a GE number, but no layout."
            )
        if c0 is not None and format in _UNTILED:
            raise DispatchValueError(f"c0 must be None, since {format} has no tiles.")
        if c0 is not None:
            is_valid = c0 == _FIXED_C0[format] if format in _FIXED_C0 else 1 <= c0 <= 2**14
            if not is_valid:
                expected = _FIXED_C0.get(format, f"from 1 to {2**14}")
                raise DispatchValueError(f"c0 must be {expected} for {format}, not {shown(c0)}.")
        if not 1 <= groups < 2**16 or (groups > 1 and format is not Format.FRACTAL_Z):
            expected = f"from 1 to {2**16 - 1}" if format is Format.FRACTAL_Z else "1"
            raise DispatchValueError(
                f"groups must be {expected} for {format}, not {shown(groups)}."
            )

    def tile_width(self, itemsize: int) -> int | None:
        """C0 for elements of so many bytes. None if the format has no tiles."""
        if self.format in _UNTILED:
            return None
        return self.c0 or _FIXED_C0.get(self.format, 32 if itemsize == 1 else 16)

    def device_shape(self, shape: tuple[int | None, ...], itemsize: int) -> tuple[int | None, ...]:
        """The shape of the buffer. It refuses a logical shape that the format cannot take."""
        sizes = self._packing([math.nan if n is None else n for n in shape], itemsize).shape
        return tuple(None if isinstance(n, float) else n for n in sizes)

    def pack(self, values: Array) -> Array:
        """A new buffer, in C order, with zeros where no element lies."""
        buffer = values
        for step in self._packing(values.shape, values.itemsize).steps:
            buffer = step.forwards(buffer)
        is_new = buffer.flags.c_contiguous and not np.may_share_memory(buffer, values)
        return buffer if is_new and buffer.size else buffer.copy()

    def unpack(self, buffer: Array, shape: Sizes, itemsize: int) -> Array:
        """The logical values of a buffer that was tiled for elements of ``itemsize`` bytes.

        They are a copy, unless the format leaves every element in place.
        """
        steps = self._packing(shape, itemsize).steps
        values = buffer
        for step in reversed(steps):
            values = step.backwards(values)
        return values.copy() if steps and np.may_share_memory(values, buffer) else values

    def _packing(self, shape: Any, itemsize: int) -> _Packing:
        try:
            return _PACKINGS[self.format](tuple(shape), self.tile_width(itemsize), self.groups)
        except DispatchValueError as error:
            raise DispatchValueError(f"format {self.format} {error}") from None
