"""``Tensor`` and ``Parameter``: data with a spec. Other modules give them their ops."""

from collections.abc import Callable, Iterator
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
    as_refusal,
    reraise_if_from_signal,
    reworded,
    shown,
)
from ops.formats import Format
from ops.spec import TensorSpec, spec_of
from pynative.backend import BACKENDS, pickling
from pynative.backend.kept_casts import Master
from pynative.backend.reading import read
from pynative.mode import current_mode, run_unobserved

new_object = object.__new__

_Method = Callable[..., "Tensor"]
_Unary = Callable[["Tensor"], "Tensor"]
_Binary = Callable[["Tensor", Any], "Tensor"]


class Hints:
    """What people try on a tensor from habit. Each raises AttributeError, with our spelling."""

    __slots__ = ()


class Tensor(Hints):
    """An array whose every operation goes through the dispatcher.

    ``Tensor(data)`` copies its data. ``pn.asarray(data)`` shares it where it can.
    """

    __slots__ = ("__weakref__", "_data", "_master", "_origin", "_spec")

    _data: Any  # On the CPU an ndarray, on meta a MetaArray, and elsewhere a Cell.
    _spec: TensorSpec
    _master: Master | None  # Set if the data is a Parameter's.
    _origin: int | None  # The serial of the call that made it. Only a recording sets it.

    def __init__(self, data: Any, dtype: Any = None) -> None:
        try:
            dtype = None if dtype is None else as_dtype(dtype)
            watchers, tapes = current_mode().watchers, current_mode().tapes or ()
            is_followed = (watchers or tapes) and isinstance(data, Tensor)  # It is then no read.
            copy = run_unobserved(_copy_of, data, dtype) if is_followed else _copy_of(data, dtype)
        except (DispatchError, MemoryError) as error:
            reraise_if_from_signal(error)
            refusal = cast(DispatchError, as_refusal(error))
            raise reworded(refusal, before=f"{type(self).__name__}: ") from None
        self._data, self._spec, self._master = copy._data, copy._spec, None
        if isinstance(data, Tensor) and data.dtype is self.dtype:
            self._origin = getattr(data, "_origin", None)
        for watcher in watchers:
            watcher.copied(data, copy)
        for tape in tapes:
            tape.copied(data, self)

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
        """The values as an ndarray. On the CPU it shares their memory. A Parameter's is read-only.

        A format that moves the elements gives a copy.
        """
        return self._values(is_lent=True)

    def device_array(self) -> Any:
        """The buffer as it lies in memory, padding included, as an array of its device.

        On the CPU that is an ndarray, and a Parameter's is read-only.
        """
        if self._spec.device is CPU:
            return self._on_host(is_lent=True)
        return self._data if self._spec.device is META else self._data.array

    def _values(self, is_lent: bool = False) -> Array:
        layout, buffer = self._spec.layout, self._on_host(is_lent)
        return buffer if layout is None else layout.unpack(buffer, self.shape, buffer.itemsize)

    def _on_host(self, is_lent: bool = False) -> Array:
        mode = current_mode()
        for watcher in mode.watchers:
            watcher.read(self, is_lent)
        view = BACKENDS[self._spec.device].to_numpy(self._data).view()
        is_followed = is_lent and mode.tapes and any(tape.follows(self) for tape in mode.tapes)
        if is_followed:
            view = view.copy()  # A constant, which no write reaches and through which none comes.
        if is_followed or self._master is not None:
            view.setflags(write=False)
        return view

    def item(self) -> Any:
        """The only element, as a Python number."""
        spec = self._spec
        if spec.size != 1:
            raise DispatchValueError(
                f"item: only a tensor of one element is a number, and this one is {self._spec}."
            )
        if spec.device is CPU and spec.layout is None and not current_mode().watchers:
            return self._data.item()  # With no view made, which is most of the cost.
        return self._values().item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self._values().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self._check_is_constant("reading it as an array")
        values = self.numpy()
        if copy is False and self.device is not CPU:
            raise DispatchValueError(f"copy is False, but this tensor is on {self.device}.")
        if copy is False and self.size and not np.may_share_memory(values, self._data):
            raise DispatchValueError(f"copy is False, but {self.format} needs a copy to be read.")
        return np.array(values, dtype, copy=copy)

    def _check_is_constant(self, what: str) -> None:
        for tape in current_mode().tapes or ():
            tape.check_is_constant(self, what)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise DispatchValueError(
                f"bool: the truth of a {self._spec} is ambiguous. Use pn.any or pn.all."
            )
        return bool(self.item())

    def __int__(self) -> int:
        for watcher in current_mode().watchers:
            if self.dtype.category is Kind.FLOAT and self.size == 1:
                watcher.truncated(self)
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
        self._check_is_constant("a pickle, a copy.copy or a deepcopy")
        name = self.name if isinstance(self, Parameter) else None
        buffer = None if self.device is META else run_unobserved(self._on_host)
        state = pickling.pack(buffer, self._spec, name)
        for watcher in current_mode().watchers:
            watcher.pickled(self, state["data"])
        return _restore, (type(self), state), self.__getstate__()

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


def wrap(data: Any, spec: TensorSpec | None = None, master: Master | None = None) -> Tensor:
    """A Tensor around an array, with no copy and no check. Only an ndarray needs no ``spec``."""
    tensor = new_object(Tensor)
    tensor._data = data
    tensor._spec = spec_of(data.shape, from_numpy(data.dtype)) if spec is None else spec
    tensor._master = master
    return tensor


def _copy_of(data: Any, dtype: Number | None) -> Tensor:
    """A tensor keeps its device and its format. Other data goes to the default device."""
    is_tensor, mode = isinstance(data, Tensor), current_mode()
    if is_tensor and data.device is not CPU:  # Only its backend can copy it.
        return run_unobserved(data.astype, dtype or data.dtype)  # type: ignore[no-any-return]
    array = read("data", data, dtype, mode.rules)
    source = from_numpy(array.dtype)
    dtype = dtype or source
    casting.check_keeps_imaginary("data", source, dtype)
    if dtype is not source:
        array = casting.cast(array, dtype)
    if dtype is source or not array.flags.c_contiguous:
        array = array.copy()
    if is_tensor and data._spec.layout:
        return wrap(data._spec.layout.pack(array), data._spec.with_dtype(dtype))
    spec = spec_of(array.shape, dtype)
    if is_tensor or mode.device is None:
        return wrap(array, spec)
    return wrap(BACKENDS[mode.device].from_numpy(array), spec.with_device(mode.device))


def _restore(cls: type[Tensor], state: dict[str, Any]) -> Tensor:
    """Pickles name this function, so its name and its module are part of the stored format."""
    tensor = object.__new__(cls)
    tensor._data, tensor._spec, name = pickling.unpack(state)
    tensor._master = Master(tensor._data, name) if issubclass(cls, Parameter) else None
    for watcher in current_mode().watchers:
        watcher.unpickled(state["data"], tensor)
    for tape in current_mode().tapes or ():
        tape.copied(None, tensor)
    return tensor
