"""Tensors among other libraries: NumPy's ufuncs and functions, DLPack, and torch's functions."""

import ctypes
import opcode
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ops.casting import Array
from ops.device import CPU
from ops.dtype import FROM_ML_DTYPES, Number
from ops.errors import (
    DispatchError,
    DispatchTypeError,
    ExchangeError,
    NotDLPackError,
    reraise_if_from_signal,
    shown,
)
from pynative.api import functions
from pynative.backend.writeback import writes_whole_buffer
from pynative.call_site import users_frame
from pynative.foreign import WAY_TO_TORCH, is_torch_instance, why_torch_keeps
from pynative.host_arrays import NESTING, is_special_ndarray
from pynative.tensor import ReadKind, Tensor
from pynative.tree import tree_leaves, tree_map

_READ_NO_VALUES = ("shape", "ndim", "size", "result_type", "may_share_memory", "shares_memory")

_CPU = (1, 0)  # DLPack's kDLCPU, device 0.
_READ_ONLY = 1  # DLPACK_FLAG_BITMASK_READ_ONLY.
_RENAMED = {
    "absolute": "abs",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "power": "pow",
    "rint": "round",
    "arctan2": "atan2",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}


def _as_arrays(arguments: Any, function_name: str) -> Any:
    """The arguments of a NumPy function, with each tensor as its values."""
    kind = ReadKind.PYTHON if function_name in _READ_NO_VALUES else ReadKind.NUMPY_FUNCTION

    def as_array(value: Any) -> Any:
        is_tensor = isinstance(value, Tensor)
        return value._values(kind, f"NumPy's {function_name}") if is_tensor else value

    return tree_map(as_array, arguments, dicts=type(arguments) is dict)


def __array_ufunc__(
    self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
) -> Any:
    """A plain call of a ufunc runs our op, if we have it. Otherwise NumPy works on the values."""
    known = (Tensor, np.ndarray, np.generic, int, float, complex, *NESTING)
    if any(not isinstance(each, known) and hasattr(each, "__array_ufunc__") for each in inputs):
        return NotImplemented
    name = ufunc.__name__
    op = getattr(functions, _RENAMED.get(name, name), None)
    is_plain_call = method == "__call__" and not options and getattr(np, name, None) is ufunc
    # A subclass of ndarray that has its own rules answers below, once it is given only arrays.
    if op and is_plain_call and not any(map(is_special_ndarray, inputs)):
        first, *others = inputs
        if op.op_def.promote == "compare" and type(first) is np.ndarray and not first.ndim:
            first = first[()]  # NumPy makes an array of the scalar in `scalar < tensor`.
        return op(first, *others)
    # What NumPy writes reaches a tensor through `assign`, which knows of Parameters and formats.
    targets = options.get("out", inputs[:1] if method == "at" else ())
    copies = {
        id(each): _as_arrays(each, name).copy() for each in targets if isinstance(each, Tensor)
    }
    if "out" in options:
        options["out"] = tuple(copies.get(id(each), each) for each in targets)
    inputs = tuple(copies.get(id(each), each) for each in inputs)
    result = getattr(ufunc, method)(*_as_arrays(inputs, name), **_as_arrays(options, name))
    written = {
        id(copies[id(x)]): functions.assign(x, copies[id(x)]) for x in targets if id(x) in copies
    }
    if isinstance(result, tuple):
        return tuple(written.get(id(each), each) for each in result)
    return written.get(id(result), result)


def __array_function__(
    self: Tensor,
    function: Callable[..., Any],
    types: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Any other NumPy function works on the values, and gives NumPy's result."""
    # Asked again, with arrays in place of our tensors, NumPy lets another library answer. But it
    # also finds tensors in containers that are not converted here, and would then ask us forever.
    others = {each.__array_function__ for each in types if not issubclass(each, Tensor)}
    has_others = bool(others - {np.ndarray.__array_function__})
    asks_again = has_others and any(x is self for x in tree_leaves([args, [*kwargs.values()]]))
    implementation = function if asks_again else getattr(function, "_implementation", function)
    name = function.__name__
    copies: dict[int, tuple[Tensor, bytes, Array]] = {}

    def export(value: Any) -> Any:
        """Where a tensor's array cannot be written, NumPy gets a copy, which is written back."""
        array = _as_arrays(value, name)
        if not isinstance(value, Tensor) or array.flags.writeable or not writes_whole_buffer(value):
            return array
        copy = array.copy()
        return copies.setdefault(id(value), (value, copy.tobytes(), copy))[2]

    result = implementation(*map(export, args), **{key: export(x) for key, x in kwargs.items()})
    for tensor, before, copy in copies.values():
        if copy.tobytes() != before:
            functions.assign(tensor, copy)
        for each in tree_leaves(result, np.ndarray):
            if np.may_share_memory(each, copy):  # A later write to this view would be lost.
                each.setflags(write=False)
    return result


def __torch_function__(
    cls: type[Tensor], function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> NoReturn:
    """Torch calls this when one of its functions is given a Tensor.

    For an operator, torch takes a TypeError as ``NotImplemented``. So ``t + x`` runs our op, as
    ``x + t`` does. But ``t += x`` would then rebind ``t`` and write nothing.
    """
    name, frame = getattr(function, "__name__", "torch"), users_frame(sys._getframe())
    is_operator = frame.f_code.co_code[frame.f_lasti] == opcode.opmap["BINARY_OP"]
    writes = name.startswith("__i") if name.endswith("__") else name.endswith("_")
    error = ExchangeError if is_operator and writes else DispatchTypeError
    raise error(f"{name}: {WAY_TO_TORCH}")


def __dlpack__(
    self: Tensor,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Lend the values. They are copied if sharing is unsafe or impossible, unless ``copy=False``.

    PyTorch ignores DLPack's read-only flag, and aborts on a negative stride.
    """
    __dlpack_device__(self)
    if self.dtype in FROM_ML_DTYPES:
        raise ExchangeError(_way_round(self.dtype))
    if stream is not None or dl_device not in (None, _CPU):
        raise ExchangeError("a tensor is on the CPU: stream must be None, and dl_device the CPU.")
    values = self._values(ReadKind.CONVERSION, "DLPack")
    obstacles = {
        f"it is in {self.format}": values.size and not np.may_share_memory(values, self._data),
        "it is read-only": not values.flags.writeable,
        "it has a negative stride": min(values.strides, default=0) < 0,
        "a stride is not a whole number of elements": not values.flags.c_contiguous
        and any(stride % values.itemsize for stride in values.strides),
    }
    obstacle = next((words for words, applies in obstacles.items() if applies), None)
    if obstacle and copy is False:
        raise ExchangeError(f"copy is False, but this tensor cannot be shared: {obstacle}.")
    # NumPy makes the copy, so that the capsule carries DLPack's flag for one.
    capsule = values.__dlpack__(max_version=max_version, copy=bool(copy or obstacle))
    if obstacle and not copy and max_version is not None and max_version[0] >= 1:
        _mark_read_only(capsule)  # The caller did not ask for a copy, so a write would be lost.
    return capsule


def _mark_read_only(capsule: object) -> None:
    """Set a flag in a ``DLManagedTensorVersioned``, which NumPy never sets for a copy."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    flags_offset = 8 + 2 * ctypes.sizeof(ctypes.c_void_p)  # After the version and two pointers.
    ctypes.c_uint64.from_address(address + flags_offset).value |= _READ_ONLY


def _way_round(dtype: Number) -> str:
    bits = f"uint{dtype.nbits}"
    return (
        f"NumPy does not pass {dtype} through DLPack. Send it as float32, which is exact, or send "
        f"its bits: torch.from_numpy(x.numpy().view('{bits}')).view(torch.{dtype}) going out, and "
        f"pn.asarray(t.view(torch.{bits}).numpy().view(pn.{dtype})) coming in."
    )


def __dlpack_device__(self: Tensor, /) -> tuple[int, int]:
    """The CPU, in DLPack's terms. A tensor on another device is refused."""
    if self.device is not CPU:
        raise ExchangeError(f"only a tensor on the CPU can be lent, not one on {self.device}.")
    return _CPU


def _borrowed(x: Any, device: Any, copy: bool | None) -> Any:
    """Only the lender can move its data to the CPU, and only it knows whether it had to copy."""
    try:
        return np.from_dlpack(
            x, device=None if device is None else "cpu", copy=False if copy is False else None
        )
    except TypeError as error:  # A lender from before DLPack 1.0 takes neither argument.
        reraise_if_from_signal(error)
        return np.from_dlpack(x)


def _resolved(tensor: Any) -> Any:
    """A torch tensor with its values in memory. DLPack omits a lazy negation, or lazy zeros."""
    if tensor.numel() and not tensor.data_ptr():
        return tensor.new_zeros(tensor.shape)
    return tensor.resolve_neg().resolve_conj()


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of any array that speaks DLPack, or with ``copy`` over a copy."""
    if not hasattr(x, "__dlpack__"):
        raise NotDLPackError(f"from_dlpack: x must have __dlpack__, and {shown(x)} does not.")
    if isinstance(x, Tensor):
        return functions.asarray(x, device=device, copy=copy)
    target = CPU if device is None else device  # Not the default device: the data stays put.
    if isinstance(x, np.ndarray):
        if copy is False and not x.dtype.isnative:
            raise ExchangeError("from_dlpack: copy is False, but x has a foreign byte order.")
        return functions.asarray(x, device=target, copy=copy)
    try:
        resolved = _resolved(x) if is_torch_instance(x, "Tensor") else x
        if resolved is not x and copy is False:
            raise ExchangeError(
                "from_dlpack: copy is False, but torch computes this tensor's values lazily, so "
                "they are not in its memory."
            )
        array = _borrowed(resolved, device, copy)
        if resolved is not x:  # A write to the copy would not reach x.
            array.setflags(write=False)
    except DispatchError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reraise_if_from_signal(error)
        name = str(getattr(x, "dtype", "")).rpartition(".")[2]
        why = next((_way_round(each) for each in FROM_ML_DTYPES if each.name == name), None)
        why = why or why_torch_keeps(x) or str(error)
        raise ExchangeError(f"from_dlpack: cannot read x: {why}") from error
    return functions.asarray(array, device=target, copy=copy)


def install() -> None:
    """Bind the protocols that ``Tensor`` declares."""
    for method in (__array_ufunc__, __array_function__, __dlpack__, __dlpack_device__):
        setattr(Tensor, method.__name__, method)
    Tensor.__torch_function__ = classmethod(__torch_function__)
