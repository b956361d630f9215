"""``emulate_cuda``: runs code that was written for a GPU, with CUDA's casts and arithmetic.

Tensors stay plain CPU tensors, and ``cuda_marks.py`` says which of them are on the emulated device.
``mode.py`` rewrites the calls that name a device, and ``stand_ins.py`` replaces the functions that
need a real one. The bridge gives marked tensors CUDA's autocast and CUDA's 16-bit kernels.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from pynative.context import Frame
from pynative.torch import private
from pynative.torch.bridge import current_bridge
from pynative.torch.cuda.mode import CudaMode
from pynative.torch.patches import Patch
from pynative.torch.wrapping import bridged

_open_blocks: set[object] = set()


class emulate_cuda(bridged):
    """Run PyTorch code that was written for a GPU, as if the machine had one device, ``cuda:0``.

    The tensors on that device get CUDA's autocast and CUDA's 16-bit arithmetic. The block nests,
    works inside or around ``pn.audit``, and leaves torch as it was.
    """

    _is_a_call = False

    def __init__(self) -> None:
        super().__init__(None)

    def _open(self, frame: Frame) -> None:
        from pynative.torch.cuda.stand_ins import PATCHES  # This import is slow, so it waits.

        super()._open(frame)
        bridge, cleanups = current_bridge(), frame.cleanups
        assert bridge is not None
        if bridge.emulates_cuda:
            return
        cleanups.append(functools.partial(_open_blocks.discard, frame))
        _open_blocks.add(frame)
        for each in (*PATCHES, _NEW_THREADS):
            each.install(cleanups)
        bridge.emulate_cuda(cleanups)
        # TorchScript's optimiser would build backward graphs that lack autocast's casts.
        cleanups.append(functools.partial(private.set_jit_optimization, private.jit_optimizes()))
        private.set_jit_optimization(False)
        mode = _new_mode()
        cleanups.append(functools.partial(private.remove_function_mode, mode))
        private.insert_function_mode(mode)  # Beneath the audit's own, which must see each call.
        cleanups.append(functools.partial(_restore_default_device, private.default_device()))


def _new_mode() -> CudaMode:
    def is_bridged() -> bool:
        bridge = current_bridge()
        return bridge is not None and bridge.emulates_cuda

    return CudaMode(lambda: bool(_open_blocks), is_bridged)


def _restore_default_device(before: torch.device | None) -> None:
    now = private.default_device()
    if now is not None and now.type == "cuda" and now != before:
        private.set_default_device(before)


def _start_with_mode(start: Callable[[Any], None], thread: Any) -> None:
    """A new thread needs the mode too, as when it loads weights or pins memory."""
    run = thread.run

    def run_with_mode() -> None:
        with _new_mode():
            run()

    thread.run = run_with_mode
    start(thread)


_NEW_THREADS = Patch.around(threading.Thread, "start", _start_with_mode)
