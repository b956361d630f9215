"""Stand-ins for the names of ``torch.cuda`` and ``torch.accelerator`` that need a real device."""

import contextlib
import functools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint

from pynative.context import emit
from pynative.events import TrackingLost
from pynative.torch import cuda_marks, private
from pynative.torch.cuda.mode import CUDA, check_device
from pynative.torch.patches import Patch

_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_MEMORY = 80 * 2**30
_PROPERTIES = SimpleNamespace(
    name="Emulated CUDA device",
    major=8,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    is_integrated=False,
    gcnArchName="",
)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Context(contextlib.ContextDecorator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class _OnDevice(_Context):
    def __init__(self, device: Any) -> None:
        check_device(device)


class Event(_Context):
    """All work is synchronous, so an event is only a time."""

    _time = 0.0
    synchronize = wait = _nothing

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._time - self._time)


class Stream(_Context):
    """All work is synchronous, so a stream has nothing to wait for."""

    device, device_index, cuda_stream = CUDA, 0, 0
    synchronize = wait_event = wait_stream = _nothing

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


_RealGenerator: Any = torch.Generator


class _CudaGenerator(_RealGenerator):
    device = CUDA


class _AnyGenerator(type(_RealGenerator)):  # type: ignore[misc]
    def __call__(cls, device: Any = "cpu") -> Any:
        is_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
        return _CudaGenerator() if is_cuda else _RealGenerator(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _RealGenerator)


class Generator(_RealGenerator, metaclass=_AnyGenerator):
    """Makes the CPU's generators. One that was made for ``cuda`` says that it is there."""


class _TensorType(type):
    """The class of the stand-ins for ``torch.cuda.FloatTensor`` and its like."""

    is_cuda = True

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device", None)
        return getattr(torch, cls.__name__)(*args, **kwargs).cuda()

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, getattr(torch, cls.__name__)) and value.is_cuda


def _tensor_type(name: str) -> type:
    return _TensorType(name, (), {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype})


def _cannot_run(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        reason = f"{what} cannot run under emulate_cuda"
        emit(TrackingLost(reason))  # The program may catch the error.
        raise RuntimeError(f"{reason}. Turn that feature off for this run.")

    return refuse


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def _set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    if state.shape == torch.get_rng_state().shape:  # A real GPU's state does not fit the CPU.
        torch.set_rng_state(state.cpu())


def _restore_on_cuda(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    check_device(location)
    cuda_marks.MARKED[storage] = None
    return storage


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    """A tensor type, such as ``torch.cuda.FloatTensor`` or its name, includes a device."""
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    torch.set_default_dtype(getattr(torch, name.rpartition(".")[2]).dtype)
    private.set_default_device("cuda" if ".cuda." in name else None)


def _move_storage(move: Any, storage: Any, device: torch.device, *rest: Any) -> Any:
    if device.type != "cuda":
        return move(storage, device, *rest)
    return storage if _tag_of(storage) else _restore_on_cuda(storage.clone(), str(device))


def _tag_of(storage: Any) -> str | None:
    return str(CUDA) if storage in cuda_marks.MARKED else None


_SHARED_RESULTS = {
    "is_available": True,
    "device_count": 1,
    "synchronize empty_cache set_stream reset_peak_memory_stats": None,
    "reset_accumulated_memory_stats": None,
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": 0,
    "current_stream": Stream(),
}
_RESULTS: dict[Any, dict[str, Any]] = {
    torch.cuda: {
        **_SHARED_RESULTS,
        "is_initialized is_bf16_supported is_tf32_supported": True,
        "is_current_stream_capturing": False,
        "init ipc_collect set_per_process_memory_fraction set_sync_debug_mode": None,
        "reset_max_memory_allocated reset_max_memory_cached": None,
        "current_device memory_cached max_memory_cached utilization memory_usage": 0,
        "default_stream": _SHARED_RESULTS["current_stream"],
        "get_device_name": _PROPERTIES.name,
        "get_device_properties": _PROPERTIES,
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_summary": "",
        "memory_snapshot": (),
    },
    torch.accelerator: {
        **_SHARED_RESULTS,
        "current_accelerator": torch.device("cuda"),
        "current_device_index current_device_idx": 0,
        "get_memory_info": (_MEMORY, _MEMORY),
    },
    torch.cuda.profiler: {"start stop": None},
    torch.cuda.nvtx: {"range_push range_pop mark": None},
    # With "medium", the CPU would multiply float32 matrices in bfloat16.
    torch: {"set_float32_matmul_precision": None},
    torch.Tensor: {"record_stream": None},
    torch.nn.RNNBase: {"flatten_parameters": None},
}
"""By their owners, the functions that only return a constant."""

_FUNCTIONS: dict[Any, dict[str, Callable[..., Any]]] = {
    torch.cuda: {
        "set_device": check_device,
        "stream": _Context,
        "memory_stats": lambda *args, **kwargs: defaultdict(int),
        "manual_seed manual_seed_all": _seed,
        "seed seed_all": torch.default_generator.seed,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state": _set_rng_state,
        "set_rng_state_all": lambda states: _set_rng_state(next(iter(states))),
        "make_graphed_callables": _cannot_run("A CUDA graph"),
    },
    torch.accelerator: {
        "set_device_index set_device_idx": check_device,
        "memory_stats": lambda *args, **kwargs: defaultdict(int),
    },
    torch.cuda.CUDAGraph: {"__new__": _cannot_run("A CUDA graph")},
    torch.nn.DataParallel: {"forward": _cannot_run("DataParallel")},
}

_CLASSES: dict[Any, dict[str, type]] = {
    torch.cuda: {"Stream": Stream, "Event": Event, "device": _OnDevice, "device_of": _Context}
    | {f"{each}Tensor": _tensor_type(f"{each}Tensor") for each in _TENSOR_TYPES.split()},
    torch.accelerator: {"device_index": _OnDevice},
    torch: {"Generator": Generator},
}


def _entries(table: dict[Any, dict[str, Any]]) -> list[tuple[Any, str, Any]]:
    """List each owner, name and value, for the names that this version of torch has.

    A function is also replaced in the submodule that defines it, such as ``torch.cuda.random``.
    """
    entries = []
    for owner, values in table.items():
        for names, value in values.items():
            for name in filter(functools.partial(hasattr, owner), names.split()):
                entries.append((owner, name, value))
                home = getattr(getattr(owner, name), "__module__", None) or ""
                if home.startswith(f"{owner.__name__}.") and not home.startswith("torch._"):
                    entries.append((sys.modules[home], name, value))
    return entries


def _returning(value: Any) -> Callable[..., Any]:
    return lambda original, *args, **kwargs: value


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda original, *args, **kwargs: function(*args, **kwargs)


PATCHES = [
    *(Patch.around(owner, name, _returning(x)) for owner, name, x in _entries(_RESULTS)),
    *(Patch.around(owner, name, _calling(x)) for owner, name, x in _entries(_FUNCTIONS)),
    *(Patch(*entry) for entry in _entries(_CLASSES)),
    Patch.around(
        torch, "get_device_module", lambda original, device=None: original(device or CUDA)
    ),
    Patch.wrapping(*private.LOCATION_REGISTRY, lambda old: [(0, _tag_of, _restore_on_cuda), *old]),
    Patch.around(torch, "set_default_tensor_type", _set_default_tensor_type),
    Patch.around(*private.STORAGE_MOVE, _move_storage),
    Patch(torch.cuda, "default_generators", (torch.default_generator,)),
    # A program may allow only attention kernels that the CPU lacks. The math kernel stands in.
    Patch.around(*private.MATH_ATTENTION_SWITCH, lambda switch, enabled: switch(True)),
    Patch(*private.CHECKPOINT_DEVICE_TYPE, "cuda"),
    # A checkpoint reads a saved tensor's device once with the mode off, and once with it on.
    Patch(private.DETERMINISM_CHECKS, "default", lambda x: {"shape": x.shape, "dtype": x.dtype}),
    # On a GPU, transformers would otherwise download kernels that cannot run here.
    Patch.wrapping(os.environ, "USE_HUB_KERNELS", lambda old: old or "NO"),
]
