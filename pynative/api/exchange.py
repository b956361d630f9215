"""Tensors among other libraries: NumPy's ufuncs and functions, and DLPack."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops.device import CPU
from ops.dtype import FROM_ML_DTYPES, Number
from ops.errors import (
    DispatchError,
    ExchangeError,
    NotDLPackError,
    reraise_if_from_signal,
    shown,
)
from pynative.api import functions
from pynative.host_arrays import NESTING
from pynative.tensor import ReadKind, Tensor
from pynative.tree import tree_leaves, tree_map

_READ_NO_VALUES = ("shape", "ndim", "size", "result_type", "may_share_memory", "shares_memory")

_CPU = (1, 0)  # DLPack's kDLCPU, device 0.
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
    if op and method == "__call__" and not options and getattr(np, name, None) is ufunc:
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
    has_others = not all(issubclass(each, Tensor | np.ndarray) for each in types)
    asks_again = has_others and any(x is self for x in tree_leaves([args, [*kwargs.values()]]))
    implementation = function if asks_again else getattr(function, "_implementation", function)
    name = function.__name__
    copies: dict[int, tuple[Tensor, Any, bytes]] = {}

    def lend(value: Any) -> Any:
        """Where the values are a copy, what NumPy writes into it must be brought back."""
        array = _as_arrays(value, name)
        is_copy = isinstance(value, Tensor) and (value.spec.layout or value.device is not CPU)
        if is_copy and not (value.device is CPU and np.may_share_memory(array, value._data)):
            return copies.setdefault(id(value), (value, array, array.tobytes()))[1]
        return array

    result = implementation(*map(lend, args), **{key: lend(x) for key, x in kwargs.items()})
    for tensor, array, before in copies.values():
        if array.tobytes() != before:
            functions.assign(tensor, array)
    return result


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
        "it is read-only": not values.flags.writeable,
        "it has a negative stride": min(values.strides, default=0) < 0,
        "a stride is not a whole number of elements": not values.flags.c_contiguous
        and any(stride % values.itemsize for stride in values.strides),
        f"it is in {self.format}": values.size and not np.may_share_memory(values, self._data),
    }
    obstacle = next((words for words, applies in obstacles.items() if applies), None)
    if obstacle and copy is False:
        raise ExchangeError(f"copy is False, but this tensor cannot be shared: {obstacle}.")
    # NumPy makes the copy, so that the capsule carries DLPack's flag for one.
    return values.__dlpack__(max_version=max_version, copy=bool(copy or obstacle))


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
        array = _borrowed(x, device, copy)
    except DispatchError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reraise_if_from_signal(error)
        name = str(getattr(x, "dtype", "")).rpartition(".")[2]
        why = next((_way_round(each) for each in FROM_ML_DTYPES if each.name == name), error)
        raise ExchangeError(f"from_dlpack: cannot read x: {why}") from error
    return functions.asarray(array, device=target, copy=copy)


def install() -> None:
    """Bind the protocols that ``Tensor`` declares."""
    for method in (__array_ufunc__, __array_function__, __dlpack__, __dlpack_device__):
        setattr(Tensor, method.__name__, method)
