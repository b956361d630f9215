"""What the pipeline knows of a tensor without its data: shape, dtype, format and device."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any, ClassVar

from ops.attributes import check_for
from ops.device import CPU, Device
from ops.dtype import ALL_DTYPES, Kind, Number, as_dtype, bool_, complex128, float64, int64
from ops.errors import DispatchTypeError, DispatchValueError, reraise_if_from_signal, shown
from ops.formats import Format, as_format
from ops.layouts import Layout

Size = int | None
Shape = tuple[Size, ...]

MAX_RANK = 64  # NumPy's own limit.
SYMBOLIC_SIZES: set[type] = set()
"""The types with which a compiler stands for sizes, such as torch's ``SymInt``. A spec keeps them.
They have the arithmetic of ints, but no hash."""
_SPECS_PER_DTYPE = 2048
_check_c0, _check_groups = check_for(int | None), check_for(int)


class TensorSpec:
    """A shape, a dtype, a format and a device. Immutable, and equal by value.

    A size of ``None`` or -1 is unknown, and so is the rank when ``shape`` is ``None``.
    """

    # Written by hand, not with attrs, because every new shape makes one on the way to a plan.
    __slots__ = ("shape", "ndim", "size", "dtype", "layout", "device", "key", "rank_key")
    __match_args__ = ("shape", "dtype", "format")

    shape: Shape | None
    ndim: int | None
    """The rank, if it is known."""
    size: int | None
    """The number of elements, if it is known."""
    dtype: Number
    layout: Layout | None
    """None for a plain tensor, whose format is the default."""
    device: Device
    key: str
    """The whole spec as a string, since a string remembers its hash. Cache keys are made of it."""
    rank_key: str
    """``key`` without the sizes, unless there is a format. Plans are filed under it."""

    weak: ClassVar[bool] = False

    def __new__(
        cls,
        shape: Iterable[Size] | None,
        dtype: object,
        format: Format | str = Format.DEFAULT,
        c0: int | None = None,
        groups: int = 1,
        device: Device | str = CPU,
    ) -> "TensorSpec":
        sizes, number = _checked_shape(shape), as_dtype(dtype)
        if format is Format.DEFAULT and c0 is None and groups == 1:
            return spec_of(sizes, number).with_device(Device(device))
        layout = Layout(as_format(format), _check_c0("c0", c0), _check_groups("groups", groups))
        if sizes is not None:
            layout.device_shape(sizes, number.nbits // 8)  # It refuses what does not fit.
        is_plain = layout.format is Format.DEFAULT
        return _build(TensorSpec, sizes, number, None if is_plain else layout, Device(device))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name}: a TensorSpec is immutable")

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, TensorSpec) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        c0 = self.layout.c0 if self.layout else None
        return TensorSpec, (self.shape, self.dtype, self.format.value, c0, self.groups, self.device)

    def __repr__(self) -> str:
        return self.describe(self.dtype.name, self.format if self.layout else None)

    def describe(self, dtype: str, format: str | None) -> str:
        """The spec as text, with these names for its dtype and its format."""
        text = f"{dtype}{shape_text(self.shape)}"
        if format is not None:
            text += f" {format}{shape_text(self.device_shape) if self.layout else ''}"
        if self.layout and self.layout.c0:
            text += f" with c0={self.c0}"
        if self.groups != 1:
            text += f" in {self.groups} groups"
        return text if self.device is CPU else f"{text} on {self.device}"

    @property
    def format(self) -> Format:
        """How the elements lie in memory."""
        return self.layout.format if self.layout else Format.DEFAULT

    @property
    def c0(self) -> int | None:
        """The width of a tile, if the format has tiles."""
        return self.layout.tile_width(self.dtype.nbits // 8) if self.layout else None

    @property
    def groups(self) -> int:
        """The groups of a convolution's weight in FRACTAL_Z. Otherwise 1."""
        return self.layout.groups if self.layout else 1

    @property
    def device_shape(self) -> Shape | None:
        """The shape of the buffer, padding included."""
        if self.layout is None or self.shape is None:
            return self.shape
        return self.layout.device_shape(self.shape, self.dtype.nbits // 8)

    def same_layout(self, other: "TensorSpec") -> bool:
        """Whether the two put each element in the same place."""
        return (self.format, self.c0, self.groups) == (other.format, other.c0, other.groups)

    def with_dtype(self, dtype: Number) -> "TensorSpec":
        """This spec after a cast, which keeps the format and the device."""
        if self.layout is None and self.device is CPU:
            return spec_of(self.shape, dtype)
        return _build(TensorSpec, self.shape, dtype, self.layout, self.device)

    def with_device(self, device: Device) -> "TensorSpec":
        """This spec on another device."""
        if device is self.device:
            return self
        return _build(TensorSpec, self.shape, self.dtype, self.layout, device)

    def with_shape(self, shape: Iterable[Size] | None) -> "TensorSpec":
        """A plain spec of this dtype and another shape."""
        return spec_of(_checked_shape(shape), self.dtype)


class WeakSpec(TensorSpec):
    """A Python number that has not met its group yet. Only the kind of its dtype counts."""

    __slots__ = ()
    weak = True

    def __reduce__(self) -> tuple[Any, ...]:
        return weak_spec, (self.dtype.category,)

    def __repr__(self) -> str:
        return f"Python {self.dtype.category.name.lower()}"


def element_count(shape: Shape | None) -> int | None:
    """The product of the sizes, or None where an unknown size leaves it open."""
    if shape is None:
        return None
    if None in shape:
        return 0 if 0 in shape else None
    return math.prod(shape)  # type: ignore[arg-type]


# The slots' own setters, since `__setattr__` refuses.
_set_shape, _set_ndim, _set_size, _set_dtype, _set_layout, _set_device, _set_key, _set_rank_key = (
    vars(TensorSpec)[name].__set__ for name in TensorSpec.__slots__
)


def _build(
    cls: type[TensorSpec], shape: Shape | None, dtype: Number, layout: Layout | None, device: Device
) -> TensorSpec:
    """``new_spec`` in pynative/replay/c/specs.h is this in C, for a plain spec on the CPU."""
    spec, ndim = object.__new__(cls), None if shape is None else len(shape)
    _set_shape(spec, shape)
    _set_ndim(spec, ndim)
    _set_size(spec, element_count(shape))
    _set_dtype(spec, dtype)
    _set_layout(spec, layout)
    _set_device(spec, device)
    key = f"{dtype.name}{'weak' if cls.weak else shape}{layout or ''}"
    _set_key(spec, key if device is CPU else f"{key} on {device}")
    _set_rank_key(spec, spec.key if layout else _rank_key(dtype, ndim, device))
    return spec


@functools.lru_cache(maxsize=1024)
def _rank_key(dtype: Number, ndim: int | None, device: Device) -> str:
    return f"{dtype.name} of rank {ndim} on {device}"


INTERNED: dict[Number, dict[Shape | None, TensorSpec]] = {dtype: {} for dtype in ALL_DTYPES}


def spec_of(shape: Shape | None, dtype: Number) -> TensorSpec:
    """The interned plain spec on the CPU. Unlike ``TensorSpec``, it trusts its arguments."""
    specs = INTERNED[dtype]
    try:
        spec = specs.get(shape)
    except TypeError as error:  # A size is symbolic.
        reraise_if_from_signal(error)
        return _build(TensorSpec, shape, dtype, None, CPU)
    if spec is None:
        if len(specs) >= _SPECS_PER_DTYPE:
            specs.clear()  # One step, so it is safe under threads.
        spec = specs[shape] = _build(TensorSpec, shape, dtype, None, CPU)
    return spec


_WEAK = [_build(WeakSpec, (), each, None, CPU) for each in (bool_, int64, float64, complex128)]


def weak_spec(kind: Kind) -> TensorSpec:
    """The spec of a Python number of this kind."""
    return _WEAK[kind]


def shape_text(shape: Shape | None) -> str:
    """``[2, ?, 3]``, or ``[...]`` for an unknown rank."""
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if size is None else shown(size) for size in shape)}]"


def _checked_shape(shape: Iterable[Size] | None) -> Shape | None:
    if shape is None:
        return None
    try:
        first = itertools.islice(shape, MAX_RANK + 1)  # It may have no end.
        sizes = [x if x is None or type(x) in SYMBOLIC_SIZES else operator.index(x) for x in first]
    except TypeError as error:
        reraise_if_from_signal(error)
        raise DispatchTypeError(
            f"a shape is a sequence of ints and Nones, not {shown(shape)}."
        ) from None
    if len(sizes) > MAX_RANK:
        raise DispatchValueError(f"a shape has at most {MAX_RANK} axes, and this one has more.")
    if any(size is not None and size < -1 for size in sizes):
        raise DispatchValueError(
            f"shape {shown(shape)} has a negative size. Unknown is None or -1."
        )
    return tuple([None if size == -1 else size for size in sizes])
