"""Kernels on a dispatch key above autograd, which run only in threads that include the key.

Torch's own autocast works the same way, so composite ops are cast just as they are on a GPU. The
kernels are registered only while some wrapped call needs them.
"""

import functools
import threading
from collections.abc import Callable, Set
from typing import Any

import torch

from pynative.events import Cleanups
from pynative.settings import AutocastPolicy
from pynative.torch import lists, private
from pynative.torch.definitions import Schema, schema_for
from pynative.torch.patches import Patch

KEY = private.Key.AutocastIPU
"""This key comes before the CPU's autocast, and torch itself has no kernel on it."""

_REDUCTIONS = ("amax", "amin", "max", "mean", "min", "nansum", "std", "std_mean", "var", "var_mean")


def _schema_named(name: str) -> Schema:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    overloads = getattr(getattr(torch.ops, namespace), packet)
    return schema_for(getattr(overloads, overload or "default"))


def _with_kernel_for(key: str) -> frozenset[Schema]:
    names = private.ops_with_kernel_for(key)
    return frozenset(_schema_named(each) for each in names if each.startswith("aten::"))


@functools.cache
def cuda_autocast_ops() -> frozenset[Schema]:
    """Return the overloads that CUDA's autocast handles."""
    recurrent = [f"aten::{x}.{overload}" for x in lists.RECURRENT for overload in ("input", "data")]
    return _with_kernel_for("AutocastCUDA") | set(map(_schema_named, recurrent))


@functools.cache
def cpu_autocast_ops() -> frozenset[Schema]:
    """Return the overloads that the CPU's autocast handles. The bridge must intercept them."""
    return _with_kernel_for("AutocastCPU")


def _custom_autocast_ops() -> set[Schema]:
    """Return the custom ops that have their own rule for CUDA's autocast."""
    names = private.ops_with_kernel_for("AutocastCUDA")
    return {_schema_named(each) for each in names if not each.startswith("aten::")}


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
    tags = {torch.Tag.pointwise, getattr(torch.Tag, "reduction", None)}  # Torch 2.9 lacks one.
    return frozenset(
        each
        for each in _castable()
        if (tags & set(each.func.tags) or each.stem in _REDUCTIONS) and not each.is_composite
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


class AutocastKernels:
    """Sends the ops that a policy may cast to ``kernel(schema, *args, **kwargs)``."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self._kernel = kernel
        self._lock = threading.RLock()
        self._users: set[int] = set()
        """The ``id`` of each thread or list of cleanups that needs the kernels."""
        self._libraries: list[Any] = []
        self._registered: set[Schema] = set()
        self._later_rules = Patch.around(torch.library.Library, "impl", self._notice_rule)

    def enable(self, cleanups: Cleanups) -> None:
        """Include the key in this thread, until ``cleanups`` are called."""
        cleanups.append(functools.partial(self._disable, threading.get_ident()))
        with self._lock:
            self._users.add(threading.get_ident())
            if not self._libraries:
                self._libraries += [torch.library.Library(x, "IMPL") for x in ("aten", "_")]
                self._libraries[1].fallback(torch.library.fallthrough_kernel, KEY.name)
                self._register(_custom_autocast_ops())
        self._later_rules.install(cleanups)
        private.set_included(KEY, True)
        private.set_excluded(KEY, False)

    def _disable(self, thread: int) -> None:
        private.set_excluded(KEY, True)  # Autocast keys are excluded by default.
        private.set_included(KEY, False)
        self._release(thread)

    def keep_registered(self, cleanups: Cleanups) -> None:
        """Leave the kernels in place until ``cleanups`` are called. Without the key, none runs."""
        with self._lock:
            if id(cleanups) not in self._users:
                cleanups.insert(0, functools.partial(self._release, id(cleanups)))
                self._users.add(id(cleanups))

    def _release(self, user: int) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._registered.clear()
                while self._libraries:
                    private.unregister(self._libraries[-1])
                    self._libraries.pop()

    def register(self, policy: AutocastPolicy) -> None:
        """Register the kernels that a policy needs. Call this after ``enable``."""
        with self._lock:
            self._register(_needed_for(policy))

    def _notice_rule(self, impl: Any, *args: Any, **kwargs: Any) -> None:
        impl(*args, **kwargs)
        if "AutocastCUDA" in (*args[3:4], kwargs.get("dispatch_key")):
            with self._lock:
                self._register(_custom_autocast_ops())

    def _register(self, ops: Set[Schema]) -> None:
        for each in ops - self._registered if self._libraries else ():
            namespace = each.name.partition(".")[0]
            if namespace != "aten":
                self._libraries.append(torch.library.Library(namespace, "IMPL"))
            library = self._libraries[0 if namespace == "aten" else -1]
            library.impl(each.func, functools.partial(self._kernel, each), KEY.name)
            self._registered.add(each)
