"""Kernels on a dispatch key above autograd, which run only in threads that include the key.

Torch's own autocast works the same way, so composite ops are cast just as they are on a GPU. The
kernels are registered only while some wrapped call needs them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from pynative.events import Cleanups
from pynative.settings import AutocastPolicy
from pynative.torch import lists, private
from pynative.torch.definitions import Schema, schema_for

KEY = private.Key.AutocastIPU
"""This key comes before the CPU's autocast, and torch itself has no kernel on it."""


def _schema_named(name: str) -> Schema:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return schema_for(getattr(getattr(torch.ops.aten, packet), overload or "default"))


def _with_kernel_for(key: str) -> frozenset[Schema]:
    names = private.ops_with_kernel_for(key)
    return frozenset(_schema_named(each) for each in names if each.startswith("aten::"))


@functools.cache
def cuda_autocast_ops() -> frozenset[Schema]:
    """Return the overloads that CUDA's autocast handles."""
    recurrent = [f"{each}.{overload}" for each in lists.RECURRENT for overload in ("input", "data")]
    return _with_kernel_for("AutocastCUDA") | set(map(_schema_named, recurrent))


@functools.cache
def cpu_autocast_ops() -> frozenset[Schema]:
    """Return the overloads that the CPU's autocast handles. The bridge must intercept them."""
    return _with_kernel_for("AutocastCPU")


@functools.cache
def _castable() -> list[Schema]:
    """Return the ops that neither write nor view their inputs."""
    names = [each for each in private.all_op_names() if each.startswith("aten::")]
    return [
        each
        for each in map(_schema_named, names)
        if not (each.written or each.is_view or each.stem in lists.UNDECLARED_WRITES)
    ]


@functools.cache
def _arithmetic() -> frozenset[Schema]:
    tags = {torch.Tag.pointwise, torch.Tag.reduction}
    return frozenset(
        each
        for each in _castable()
        if tags & set(each.func.tags) and not each.is_composite
        if each.stem not in lists.DATA_MOVEMENT and each.stem not in lists.COMPARISONS
    )


def name_in_rules(schema: Schema, policy: AutocastPolicy) -> str:
    """Return the op's name, or its alias if the policy's rules use the alias."""
    names = (schema.name, schema.stem, *lists.OUR_NAMES.get(schema.stem, ()))
    return next((each for each in names if each in policy.rules), schema.name)


def _needed_for(policy: AutocastPolicy) -> frozenset[Schema]:
    needed = cuda_autocast_ops() | cpu_autocast_ops()
    if policy.level == "all" or policy.keep_float32:
        needed |= _arithmetic()
    if policy.rules:
        needed |= {each for each in _castable() if name_in_rules(each, policy) in policy.rules}
    return needed


_original_init = torch.autocast.__init__


@functools.wraps(_original_init)
def _init_as_with_a_gpu(
    self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    """Keep ``torch.autocast("cuda")`` on without a GPU, or it would turn ``pn.autocast`` off."""
    is_ours = device_type == "cuda" and enabled and private.is_included(KEY)
    _original_init(self, device_type, dtype, enabled and not is_ours, cache_enabled)
    if is_ours:
        private.enable(self)


class AutocastKernels:
    """Sends the ops that a policy may cast to ``kernel(schema, *args, **kwargs)``."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self._kernel = kernel
        self._lock = threading.Lock()
        self._threads: set[int] = set()
        self._libraries: list[Any] = []
        self._registered: set[Schema] = set()

    def enable(self, cleanups: Cleanups) -> None:
        """Include the key in this thread, until ``cleanups`` are called."""
        cleanups.append(functools.partial(self._disable, threading.get_ident()))
        with self._lock:
            self._threads.add(threading.get_ident())
            if not self._libraries:
                torch.autocast.__init__ = _init_as_with_a_gpu
                self._libraries += [torch.library.Library(x, "IMPL") for x in ("aten", "_")]
                self._libraries[1].fallback(torch.library.fallthrough_kernel, KEY.name)
        private.set_included(KEY, True)
        private.set_excluded(KEY, False)

    def _disable(self, thread: int) -> None:
        private.set_excluded(KEY, True)  # Autocast keys are excluded by default.
        private.set_included(KEY, False)
        with self._lock:
            self._threads.discard(thread)
            if not self._threads:
                self._registered.clear()
                torch.autocast.__init__ = _original_init
                while self._libraries:
                    private.unregister(self._libraries[-1])
                    self._libraries.pop()

    def register(self, policy: AutocastPolicy) -> None:
        """Register the kernels that a policy needs. Call this after ``enable``."""
        with self._lock:
            for each in _needed_for(policy) - self._registered:
                self._libraries[0].impl(each.func, functools.partial(self._kernel, each), KEY.name)
                self._registered.add(each)
