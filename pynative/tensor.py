"""``Tensor`` and ``Parameter``: data with a spec. Other modules give them their ops."""

import enum
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex, cast

import numpy as np

from ops import casting
from ops.casting import Array
from ops.device import CPU, META, Device
from ops.dtype import FROM_ML_DTYPES, Kind, Number, as_dtype, float32, from_numpy
from ops.errors import (
    DispatchError,
    DispatchTypeError,
    DispatchValueError,
    as_dispatch_error,
    reraise_if_from_signal,
    reworded,
    shown,
)
from ops.formats import Format
from ops.op_def import AnyOp, OpDef
from ops.spec import TensorSpec, spec_of
from ops.tags import Tags
from pynative import pickling
from pynative.context import current_settings, intercept, is_intercepted, untraced
from pynative.devices import BACKENDS
from pynative.host_arrays import as_data, to_array
from pynative.storage import Storage, find_storage, storage_of

new_object = object.__new__

_Method = Callable[..., "Tensor"]
_Unary = Callable[["Tensor"], "Tensor"]
_Binary = Callable[["Tensor", Any], "Tensor"]


class ReadKind(enum.Enum):
    """How a tensor's values leave the dispatcher, in a call of ``READ``."""

    PYTHON = enum.auto()
    """As Python numbers or as text."""
    INTEGER = enum.auto()
    """As ``int(x)``, which drops the fraction."""
    FLOAT = enum.auto()
    """As ``float(x)`` or ``complex(x)``, which ``math`` and NumPy also call without being asked."""
    EXPORT = enum.auto()
    """As an ndarray that may share their memory, which the caller asked for by name."""
    CONVERSION = enum.auto()
    """As such an ndarray, which another library asked for through a protocol."""
    ADDRESS = enum.auto()
    """As the address of their memory, which is most often only compared with another."""
    NUMPY_FUNCTION = enum.auto()
    """As such an ndarray, on which a NumPy function computes at once."""
    PICKLE = enum.auto()
    """As the bytes of a pickle, which ``copy.copy`` and ``copy.deepcopy`` make too."""


EXPORTS = (ReadKind.EXPORT, ReadKind.CONVERSION, ReadKind.ADDRESS, ReadKind.NUMPY_FUNCTION)
"""The reads after which the reader may keep an array over the tensor's memory."""

_INTEGER, _FLOAT = ReadKind.INTEGER, ReadKind.FLOAT  # Looking up an enum's member is slow.


class Hints:
    """Holds other frameworks' method names. Each raises AttributeError with our spelling."""

    __slots__ = ()


class Tensor(Hints):
    """An array whose every operation goes through the dispatcher.

    ``Tensor(data)`` copies its data. ``pn.asarray(data)`` shares it where it can.
    """

    __slots__ = ("__weakref__", "_data", "_spec", "_storage")
    _annotates_an_input = True  # To `ops`, which cannot import this class, `x: Tensor` is `x: In`.

    _data: Any  # On the CPU an ndarray, on meta a MetaArray, and elsewhere a BufferRef.
    _spec: TensorSpec
    _storage: Storage | None  # Set only for a Parameter and its views, whose writes are counted.

    def __init__(self, data: Any, dtype: Any = None) -> None:
        def fill() -> Tensor:
            copy = _copy(as_data(data), dtype)
            self._data, self._spec, self._storage = copy._data, copy._spec, None
            return self

        try:
            dtype = None if dtype is None else as_dtype(dtype)
            intercept(COPY, (data, dtype), fill)
        except (DispatchError, MemoryError) as error:
            reraise_if_from_signal(error)
            dispatch_error = cast(DispatchError, as_dispatch_error(error))
            raise reworded(dispatch_error, before=f"{type(self).__name__}: ") from None

    if TYPE_CHECKING:  # The same properties as below, with their types.

        @property
        def spec(self) -> TensorSpec: ...
        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...
        @property
        def dtype(self) -> Number: ...
        @property
        def format(self) -> Format: ...
        @property
        def device(self) -> Device: ...

    else:
        spec = property(attrgetter("_spec"), doc="The shape, dtype, format and device.")
        shape = property(attrgetter("_spec.shape"), doc="The size along each axis.")
        ndim = property(attrgetter("_spec.ndim"), doc="The number of axes.")
        size = property(attrgetter("_spec.size"), doc="The number of elements.")
        dtype = property(attrgetter("_spec.dtype"), doc="The type of the elements.")
        format = property(attrgetter("_spec.format"), doc="How the elements lie in memory.")
        device = property(attrgetter("_spec.device"), doc="Where the data lives.")

    def numpy(self) -> Array:
        """The values as an ndarray, which for a plain tensor on the CPU shares its memory.

        The array is read-only if the tensor would miss a write to it: for a Parameter, a tiled
        tensor or a view of one, and a tensor on another device.
        """
        return self._values(ReadKind.EXPORT)

    def device_array(self) -> Any:
        """The buffer as it lies in memory, padding included, as an array of its device.

        On the CPU that is an ndarray. It is read-only for a Parameter, and while a view of a tiled
        tensor is alive.
        """
        if self._spec.device is CPU:
            return self._buffer(ReadKind.EXPORT)
        export = partial(BACKENDS[self._spec.device].export_array, self._data)
        return intercept(READ, (self, ReadKind.EXPORT, ""), export)

    def _values(self, kind: ReadKind = ReadKind.PYTHON, reader: str = "") -> Array:
        """The elements as an ndarray in the plain format."""
        layout, buffer = self._spec.layout, self._buffer(kind, reader)
        values = buffer if layout is None else layout.unpack(buffer, self.shape, buffer.itemsize)
        if values is not buffer:  # A copy, in which a write would be lost.
            values.setflags(write=False)
        return values

    def _buffer(self, kind: ReadKind, reader: str = "") -> Any:
        """Call ``READ``. Error messages use ``reader`` to say who wants the values."""
        buffer = intercept(READ, (self, kind, reader), lambda: _read(self, kind, reader))
        if kind in EXPORTS and buffer.flags.writeable:
            storage_of(self._data).is_exported = True
        return buffer

    def item(self) -> Any:
        """The only element, as a Python number."""
        spec = self._spec
        if spec.size != 1:
            raise DispatchValueError(
                f"item: only a tensor of one element is a number, and this one is {self._spec}."
            )
        if spec.device is CPU and spec.layout is None and not is_intercepted():
            return self._data.item()  # With no view made, which is most of the cost.
        return self._values().item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        spec = self._spec
        if spec.device is CPU and spec.layout is None and not is_intercepted():
            return self._data.tolist()
        return self._values().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = self._values(ReadKind.CONVERSION, "reading it as an array")
        if copy is False and self.device is not CPU:
            raise DispatchValueError(f"copy is False, but this tensor is on {self.device}.")
        if copy is False and self.size and not np.may_share_memory(values, self._data):
            raise DispatchValueError(f"copy is False, but {self.format} needs a copy to be read.")
        return np.array(values, dtype, copy=copy)

    def __bool__(self) -> bool:
        if self._spec.size != 1:
            raise DispatchValueError(
                f"bool: the truth of a {self._spec} is ambiguous. Use pn.any or pn.all."
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self._number(_INTEGER))

    def __float__(self) -> float:
        return float(self._number(_FLOAT))

    def __complex__(self) -> complex:
        return complex(self._number(_FLOAT))

    def _number(self, kind: ReadKind) -> Any:
        """``item()``, which interceptors see as a read of this kind."""
        spec = self._spec
        if spec.size != 1:
            return self.item()  # It raises the error.
        if spec.device is CPU and spec.layout is None and not is_intercepted():
            return self._data.item()
        return self._values(kind, "a conversion to a Python number").item()

    def __index__(self) -> int:
        if self.shape or self.dtype.category is not Kind.INT:
            raise DispatchTypeError(f"only a 0-d integer tensor is an index, not a {self._spec}.")
        return int(self)

    def __len__(self) -> int:
        shape: Any = self._spec.shape
        if not shape:
            raise DispatchTypeError("len: a 0-d tensor has no length.")
        return shape[0]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        opening = f"{type(self).__name__}("
        if self.device is not CPU:  # Its values may be costly to get, or not exist.
            return f"{opening}{', '.join(['...', *self._details()])})"
        values = self._values()
        if self.dtype in FROM_ML_DTYPES:  # NumPy does not print it as a float.
            values = casting.cast(values, float32)
        text = np.array2string(values, separator=", ", prefix=opening)
        return f"{opening}{', '.join([text, *self._details()])})"

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if not self.shape:
            return format(self.item(), spec)
        values = self._values().astype(object)
        return np.array2string(values, separator=", ", formatter={"all": lambda x: format(x, spec)})

    def _details(self) -> list[str]:
        hidden = self.size > np.get_printoptions()["threshold"] or (self.ndim > 1 and not self.size)
        details = [f"shape={self.shape}"] if hidden or self.device is not CPU else []
        details.append(f"dtype={self.dtype}")
        if self._spec.layout:
            details.append(f"format={self.format}")
        if self.device is not CPU:
            details.append(f"device={self.device!r}")
        return details

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        name = self.name if isinstance(self, Parameter) else None
        buffer = self._buffer(ReadKind.PICKLE, "a pickle, a copy.copy or a deepcopy")
        return _restore, (type(self), pickling.pack(buffer, self._spec, name)), self.__getstate__()

    def __getstate__(self) -> Any:
        """What a subclass adds, in its ``__dict__`` or its slots."""
        own, slots = cast(Any, super().__getstate__())
        added = {name: value for name, value in slots.items() if name not in Tensor.__slots__}
        return (own, added) if added else own

    __hash__: ClassVar[Any] = None  # As for any type whose == is elementwise.

    # These call ops, and ops make Tensors. So `exchange`, `methods` and `operators` bind them.
    __array_ufunc__: ClassVar[Callable[..., Any]]
    __array_function__: ClassVar[Callable[..., Any]]
    __array_namespace__: ClassVar[Callable[..., Any]]
    __torch_function__: ClassVar[Any]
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
    _storage: Storage
    __hash__ = object.__hash__

    def __init__(self, data: Any, dtype: Any = None, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise DispatchTypeError(f"Parameter: name must be a string, not {shown(name)}.")
        super().__init__(data, dtype)
        self._storage = _named_storage(self._data, name)

    @property
    def name(self) -> str | None:
        """What run-infos call it."""
        return self._storage.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._storage.name = name

    def _details(self) -> list[str]:
        return super()._details() + ([] if self.name is None else [f"name={self.name!r}"])


def wrap(data: Any, spec: TensorSpec | None = None, storage: Storage | None = None) -> Tensor:
    """A Tensor around an array, with no copy and no check. Only an ndarray needs no ``spec``."""
    tensor = new_object(Tensor)
    tensor._data = data
    tensor._spec = spec_of(data.shape, from_numpy(data.dtype)) if spec is None else spec
    tensor._storage = storage
    return tensor


def _named_storage(data: Any, name: str | None) -> Storage:
    storage = storage_of(data)
    storage.name = name
    return storage


def _read(x: Tensor, kind: ReadKind, reader: str) -> Any:
    """A tensor's buffer as an ndarray. The pickle of a meta tensor has no buffer."""
    if x._spec.device is META and kind is ReadKind.PICKLE:
        return None
    view = BACKENDS[x._spec.device].to_numpy(x._data).view()
    storage = find_storage(x._data)
    has_copies = storage is not None and storage.writeback_copies
    if x._storage is not None or x._spec.device is not CPU or has_copies:
        view.setflags(write=False)  # Only an op can make a write reach all that depends on it.
    return view


def _copy(data: Any, dtype: Number | None) -> Tensor:
    """A tensor that owns a copy of the data. A tensor's copy keeps its device and its format."""
    is_tensor, settings = isinstance(data, Tensor), current_settings()
    if is_tensor and data.device is not CPU:  # Only its backend can copy it.
        return untraced(data.astype, dtype or data.dtype)  # type: ignore[no-any-return]
    array = untraced(data._values) if is_tensor else to_array("data", data, dtype, settings.rules)
    source = from_numpy(array.dtype)
    dtype = dtype or source
    casting.check_keeps_imaginary("data", source, dtype)
    if dtype is not source:
        array = casting.cast(array, dtype)
    if dtype is source or array.base is not None or not array.flags.c_contiguous:
        array = array.copy()
    if is_tensor and data._spec.layout:
        return wrap(data._spec.layout.pack(array).copy(), data._spec.with_dtype(dtype))
    spec = spec_of(array.shape, dtype)
    if is_tensor or settings.device is None:
        return wrap(array, spec)
    return wrap(BACKENDS[settings.device].from_numpy(array), spec.with_device(settings.device))


_INTERNAL = Tags(prevalidated=True, internal=True)

READ: AnyOp = OpDef.with_tags("read", None, _read, tags=_INTERNAL)
"""The op that interceptors see when values leave a tensor. Its values are those of ``_read``."""

COPY: AnyOp = OpDef.with_tags("copy", None, _copy, tags=_INTERNAL)
"""The op that interceptors see when a tensor takes the values of some data, or of a pickle's bytes.
If the data is a tensor, the result may share its memory."""


def _restore(cls: type[Tensor], state: dict[str, Any]) -> Tensor:
    """Pickles name this function, so its name and its module are part of the stored format."""
    tensor = object.__new__(cls)
    tensor._data, tensor._spec, name = pickling.unpack(state)
    tensor._storage = _named_storage(tensor._data, name) if issubclass(cls, Parameter) else None
    return intercept(COPY, (state["data"], None), lambda: tensor)
