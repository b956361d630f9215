"""The function mode that answers questions about devices, and rewrites moves between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pynative.context import emit
from pynative.events import TrackingLost
from pynative.torch import cuda_marks, private
from pynative.torch.escapes import BACKWARD_PASSES
from pynative.torch.storages import tensors_in

CUDA = torch.device("cuda", 0)

_T = torch.Tensor
_ANSWERS: dict[Any, Any] = {
    _T.device.__get__: CUDA,
    _T.is_cuda.__get__: True,
    _T.is_cpu.__get__: False,
    _T.get_device: 0,
}
_FFT_DTYPES = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_MAY_SHARE_DATA = {torch.as_tensor, torch.asarray}


def check_device(device: Any) -> None:
    """Raise an error, as CUDA does, for any device but the first. None is the current device."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index > 0:
        raise RuntimeError(f"invalid device ordinal: emulate_cuda has only cuda:0, not {index}.")


def _names_cuda(device: Any) -> bool:
    is_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
    if is_cuda:
        check_device(device)
    return is_cuda


class CudaMode(TorchFunctionMode):
    """One thread's mode. It does nothing once ``is_active`` is false."""

    def __init__(self, is_active: Callable[[], bool], is_bridged: Callable[[], bool]) -> None:
        super().__init__()
        self._is_active, self._is_bridged = is_active, is_bridged

    @private.never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not self._is_active():
            return func(*args, **kwargs)
        if func in _ANSWERS:
            return _ANSWERS[func] if _is_marked(args[0]) else func(*args, **kwargs)
        if func == _T.grad.__get__:
            return _gradient_of(args[0])
        if name in ("__get__", "__set__", "untyped_storage"):
            return func(*args, **kwargs)
        if func in BACKWARD_PASSES:
            with self:  # A hook, a checkpoint or a custom backward may ask for devices too.
                return private.call_past_modes(func, args, kwargs)
        if func in _REWRITES:
            return _REWRITES[func](*args, **kwargs)
        if func is torch.device or func is private.parse_to:  # These raise for an int.
            if args and type(args[0]) is int:
                args = (f"cuda:{args[0]}", *args[1:])
            elif type(kwargs.get("device")) is int:
                kwargs = kwargs | {"device": f"cuda:{kwargs['device']}"}
            return func(*args, **kwargs)
        if name.startswith("fft_") and _is_half_fft(name, args):
            result = func(args[0].to(_FFT_DTYPES[args[0].dtype]), *args[1:], **kwargs)
            return result.to(torch.complex32 if result.is_complex() else torch.float16)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        device = kwargs.get("device")
        if device is None and func in private.device_constructors():
            device = private.default_device()
        if device is not None:
            return _create_on(device, func, args, kwargs)
        return self._call(func, name, args, kwargs)

    def _call(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        result, inputs = func(*args, **kwargs), [args, list(kwargs.values())]
        with private.without_function_modes():
            cuda_marks.pass_on_marks(name, inputs, result)
            is_uncast = torch.is_autocast_enabled("cuda") and not self._is_bridged()
            if is_uncast and cuda_marks.any_marked(inputs):
                emit(TrackingLost("CUDA's autocast is not emulated in this thread"))
        return result


def _is_marked(tensor: torch.Tensor) -> bool:
    with private.without_function_modes():
        return cuda_marks.is_marked(tensor)


def _gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Autograd sees only one device, so it does not move a gradient back to its tensor's."""
    if (gradient := tensor.grad) is not None:
        with private.without_function_modes():
            cuda_marks.set_marks([gradient], cuda_marks.is_marked(tensor))
    return gradient


def _is_half_fft(name: str, args: Any) -> bool:
    """CUDA has FFTs in float16. For a CPU tensor, torch rejects them before any op is called."""
    is_low = bool(args) and isinstance(args[0], torch.Tensor) and args[0].dtype in _FFT_DTYPES
    return is_low and not name.endswith("shift") and _is_marked(args[0])


def _create_on(device: Any, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function that takes ``device=``."""
    is_cuda = _names_cuda(device)
    result = func(*args, **kwargs | {"device": "cpu" if is_cuda else device})
    if func in _MAY_SHARE_DATA and _is_marked(result) != is_cuda:
        result = result.clone()
    with private.without_function_modes():
        cuda_marks.set_marks(cuda_marks.new_tensors(result, [args, list(kwargs.values())]), is_cuda)
    return result


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A move between devices copies. Any other move returns the tensor itself."""
    was_on_cuda, target = _is_marked(tensor), args[0] if args else kwargs.get("device")
    if other := list(tensors_in([args[:1], kwargs.get("other"), kwargs.get("tensor")])):
        target = CUDA if _is_marked(other[0]) else other[0].device
        args = (target, other[0].dtype, *args[1:])
        kwargs = {name: x for name, x in kwargs.items() if name not in ("other", "tensor")}
    is_on_cuda = was_on_cuda
    if isinstance(target, int | str | torch.device):
        is_on_cuda = _names_cuda(target)
        device = "cpu" if is_on_cuda else target
        args, kwargs = ((device, *args[1:]), kwargs) if args else ((), kwargs | {"device": device})
    result = tensor.to(*args, **kwargs)
    if result is tensor and is_on_cuda != was_on_cuda:
        result = tensor.to(tensor.dtype, copy=True)
    if result is not tensor:
        with private.without_function_modes():
            cuda_marks.set_marks([result], is_on_cuda)
    return result


def _cuda(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> torch.Tensor:
    return _to(tensor, CUDA if device is None else device, **options)


def _type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A tensor type, such as ``torch.cuda.FloatTensor`` or its name, includes a device."""
    if dtype is None:
        name = tensor.type()
        return name.replace("torch.", "torch.cuda.") if _is_marked(tensor) else name
    if not isinstance(dtype, torch.dtype):
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        tensor = _to(tensor, CUDA if ".cuda." in name else "cpu")
        dtype = name.replace(".cuda.", ".") if ".cuda." in name else dtype
    was_on_cuda, result = _is_marked(tensor), tensor.type(dtype, *args, **kwargs)
    with private.without_function_modes():
        cuda_marks.set_marks([result], was_on_cuda)
    return result


_REWRITES: dict[Any, Callable[..., Any]] = {
    _T.to: _to,
    _T.cuda: _cuda,
    _T.cpu: lambda tensor, **options: _to(tensor, "cpu", **options),
    _T.type: _type,
    _T.type_as: lambda tensor, other: _to(tensor, other),
    _T.pin_memory: lambda tensor, device=None: tensor.clone(),
}
