"""``Tensor`` and ``Parameter``: data with a spec. Other modules give them their ops."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, SupportsIndex, cast

import numpy as np

from ops import casting
from ops.attributes import Device
from ops.casting import Array
from ops.dtype import Kind, Number, as_dtype, bfloat16, float32, from_numpy
from ops.errors import (
    DispatchError,
    DispatchTypeError,
    DispatchValueError,
    as_refusal,
    reworded,
    shown,
)
from ops.formats import Format
from ops.spec import TensorSpec, spec_of
from pynative.backend import pickling
from pynative.backend.kept_casts import Master
from pynative.backend.reading import read
from pynative.mode import current_mode

new_object = object.__new__

_Method = Callable[..., "Tensor"]
_Unary = Callable[["Tensor"], "Tensor"]
_Binary = Callable[["Tensor", Any], "Tensor"]


class Tensor:
    """An array whose every operation goes through the dispatcher.

    ``Tensor(data)`` copies its data. ``pn.asarray(data)`` shares it where it can.
    """

    __slots__ = ("__weakref__", "_data", "_master", "_origin", "_spec")

    _data: Array
    _spec: TensorSpec
    _master: Master | None  # Set if the data is a Parameter's.
    _origin: int | None  # The serial of the call that made it. Only a recording sets it.

    def __init__(self, data: Any, dtype: Any = None) -> None:
        try:
            dtype = None if dtype is None else as_dtype(dtype)
            array = read("data", data, dtype, current_mode().rules)
            source = from_numpy(array.dtype)
            casting.check_keeps_imaginary("data", source, dtype or source)
            array = array.copy() if dtype in (None, source) else casting.cast(array, dtype)
        except (DispatchError, MemoryError) as error:
            refusal = cast(DispatchError, as_refusal(error))
            raise reworded(refusal, before=f"{type(self).__name__}: ") from None
        self._data = array if array.flags.c_contiguous else array.copy()
        self._spec = spec_of(array.shape, dtype or source)
        self._master = None
        if isinstance(data, Tensor) and data.dtype is self.dtype:
            self._origin = getattr(data, "_origin", None)
        if isinstance(data, Tensor) and (layout := data._spec.layout):
            self._data, self._spec = layout.pack(self._data), data._spec.with_dtype(self.dtype)

    @property
    def spec(self) -> TensorSpec:
        """The shape, the dtype and the format."""
        return self._spec

    @property
    def shape(self) -> tuple[int, ...]:
        """The size along each axis."""
        return cast("tuple[int, ...]", self._spec.shape)

    @property
    def dtype(self) -> Number:
        """The type of the elements."""
        return self._spec.dtype

    @property
    def format(self) -> Format:
        """How the elements lie in memory."""
        return self._spec.format

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return cast(int, self._spec.size)

    @property
    def device(self) -> Device:
        """Where the data lives: always the CPU."""
        return Device.CPU

    def numpy(self) -> Array:
        """The values as an ndarray over the same memory. A Parameter's is read-only.

        A format that moves the elements gives a copy.
        """
        layout, buffer = self._spec.layout, self.device_array()
        return buffer if layout is None else layout.unpack(buffer, self.shape, buffer.itemsize)

    def device_array(self) -> Array:
        """The buffer as it lies in memory, padding included. A Parameter's is read-only."""
        if (on_read := current_mode().on_read) is not None:
            on_read(self)
        view = self._data.view()
        if self._master is not None:
            view.setflags(write=False)
        return view

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise DispatchValueError(
                f"item: only a tensor of one element is a number, and this one is {self._spec}."
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = self.numpy()
        if copy is False and self.size and not np.may_share_memory(values, self._data):
            raise DispatchValueError(f"copy is False, but {self.format} needs a copy to be read.")
        return np.array(values, dtype, copy=copy)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise DispatchValueError(
                f"bool: the truth of a {self._spec} is ambiguous. Use pn.any or pn.all."
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.category is not Kind.INT:
            raise DispatchTypeError(f"only a 0-d integer tensor is an index, not a {self._spec}.")
        return int(self)

    def __len__(self) -> int:
        if not self.shape:
            raise DispatchTypeError("len: a 0-d tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        opening, values = f"{type(self).__name__}(", self.numpy()
        if self.dtype is bfloat16:  # NumPy does not print it as a float.
            values = casting.cast(values, float32)
        text = np.array2string(values, separator=", ", prefix=opening)
        return f"{opening}{', '.join([text, *self._details()])})"

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if not self.shape:
            return format(self.item(), spec)
        values = self.numpy().astype(object)
        return np.array2string(values, separator=", ", formatter={"all": lambda x: format(x, spec)})

    def _details(self) -> list[str]:
        hidden = self.size > np.get_printoptions()["threshold"] or (self.ndim > 1 and not self.size)
        details = {
            "shape": hidden and self.shape,
            "dtype": self.dtype,
            "format": self._spec.layout and self.format,
        }
        return [f"{name}={value}" for name, value in details.items() if value]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        name = self.name if isinstance(self, Parameter) else None
        state = pickling.pack(self.device_array(), self._spec, name)
        return _restore, (type(self), state), getattr(self, "__dict__", None) or None

    __hash__: ClassVar[Any] = None  # As for any type whose == is elementwise.

    # These call ops, and ops make Tensors. So `exchange`, `methods` and `operators` bind them.
    __array_ufunc__: ClassVar[Callable[..., Any]]
    __array_function__: ClassVar[Callable[..., Any]]
    __array_namespace__: ClassVar[Callable[..., Any]]
    __dlpack__: ClassVar[Callable[..., Any]]
    __dlpack_device__: ClassVar[Callable[["Tensor"], tuple[int, int]]]

    T: "Tensor"
    mT: "Tensor"
    real: "Tensor"
    imag: "Tensor"
    reshape: ClassVar[_Method]
    transpose: ClassVar[_Method]
    squeeze: ClassVar[_Method]
    flatten: ClassVar[_Method]
    copy: ClassVar[_Method]
    to_device: ClassVar[_Method]
    astype: ClassVar[_Method]
    clip: ClassVar[_Method]
    conj: ClassVar[_Method]
    round: ClassVar[_Method]
    exp: ClassVar[_Method]
    log: ClassVar[_Method]
    sqrt: ClassVar[_Method]
    tanh: ClassVar[_Method]
    abs: ClassVar[_Method]
    sum: ClassVar[_Method]
    prod: ClassVar[_Method]
    mean: ClassVar[_Method]
    var: ClassVar[_Method]
    std: ClassVar[_Method]
    max: ClassVar[_Method]
    min: ClassVar[_Method]
    argmax: ClassVar[_Method]
    argmin: ClassVar[_Method]
    any: ClassVar[_Method]
    all: ClassVar[_Method]

    __getitem__: ClassVar[_Binary]
    __setitem__: ClassVar[Callable[["Tensor", Any, Any], None]]
    __contains__: ClassVar[Callable[["Tensor", Any], bool]]
    __neg__: ClassVar[_Unary]
    __pos__: ClassVar[_Unary]
    __abs__: ClassVar[_Unary]
    __invert__: ClassVar[_Unary]
    __eq__: ClassVar[_Binary]  # type: ignore[assignment]
    __ne__: ClassVar[_Binary]  # type: ignore[assignment]
    __lt__: ClassVar[_Binary]
    __le__: ClassVar[_Binary]
    __gt__: ClassVar[_Binary]
    __ge__: ClassVar[_Binary]
    __add__: ClassVar[_Binary]
    __radd__: ClassVar[_Binary]
    __iadd__: ClassVar[_Binary]
    __sub__: ClassVar[_Binary]
    __rsub__: ClassVar[_Binary]
    __isub__: ClassVar[_Binary]
    __mul__: ClassVar[_Binary]
    __rmul__: ClassVar[_Binary]
    __imul__: ClassVar[_Binary]
    __truediv__: ClassVar[_Binary]
    __rtruediv__: ClassVar[_Binary]
    __itruediv__: ClassVar[_Binary]
    __floordiv__: ClassVar[_Binary]
    __rfloordiv__: ClassVar[_Binary]
    __ifloordiv__: ClassVar[_Binary]
    __mod__: ClassVar[_Binary]
    __rmod__: ClassVar[_Binary]
    __imod__: ClassVar[_Binary]
    __pow__: ClassVar[_Binary]
    __rpow__: ClassVar[_Binary]
    __ipow__: ClassVar[_Binary]
    __matmul__: ClassVar[_Binary]
    __rmatmul__: ClassVar[_Binary]
    __imatmul__: ClassVar[_Binary]
    __and__: ClassVar[_Binary]
    __rand__: ClassVar[_Binary]
    __iand__: ClassVar[_Binary]
    __or__: ClassVar[_Binary]
    __ror__: ClassVar[_Binary]
    __ior__: ClassVar[_Binary]
    __xor__: ClassVar[_Binary]
    __rxor__: ClassVar[_Binary]
    __ixor__: ClassVar[_Binary]
    __lshift__: ClassVar[_Binary]
    __rlshift__: ClassVar[_Binary]
    __ilshift__: ClassVar[_Binary]
    __rshift__: ClassVar[_Binary]
    __rrshift__: ClassVar[_Binary]
    __irshift__: ClassVar[_Binary]


class Parameter(Tensor):
    """A weight. It keeps its dtype and owns its memory, so ``autocast`` casts it only once."""

    __slots__ = ()
    _master: Master
    __hash__ = object.__hash__

    def __init__(self, data: Any, dtype: Any = None, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise DispatchTypeError(f"Parameter: name must be a string, not {shown(name)}.")
        super().__init__(data, dtype)
        self._master = Master(self._data, name)

    @property
    def name(self) -> str | None:
        """What run-infos call it."""
        return self._master.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._master.name = name

    def _details(self) -> list[str]:
        return super()._details() + ([] if self.name is None else [f"name={self.name!r}"])


def wrap(data: Array, spec: TensorSpec | None = None, master: Master | None = None) -> Tensor:
    """A Tensor around a native array, with no copy and no check."""
    tensor = new_object(Tensor)
    tensor._data = data
    tensor._spec = spec or spec_of(data.shape, from_numpy(data.dtype))
    tensor._master = master
    return tensor


def _restore(cls: type[Tensor], state: dict[str, Any]) -> Tensor:
    """Pickles name this function, so its name and its module are part of the stored format."""
    tensor = object.__new__(cls)
    tensor._data, tensor._spec, name = pickling.unpack(state)
    tensor._master = Master(tensor._data, name) if issubclass(cls, Parameter) else None
    return tensor
