"""Ops with effects beyond their tensors, such as collectives. No tool may run one again."""

from collections.abc import Callable
from typing import Any

import torch

from pynative.context import emit
from pynative.events import KernelHasEffects
from pynative.torch import private
from pynative.torch.storages import tensors_in, why_untracked

COLLECTIVES = frozenset(
    {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}
    | {"_dtensor", "symm_mem"}
)
"""The namespaces of the ops that communicate with other ranks."""

_UNREAD = frozenset({"barrier", "monitored_barrier_", "wait_tensor", "_wrap_tensor_autograd"})
_IN_PLACE = ("allreduce", "all_reduce", "reduce_", "batch_p2p_ops")
_SUMS = ("sum", "avg", "premul_sum")


def has_effects(func: Any) -> bool:
    """Whether an op communicates, profiles, prints, or is otherwise known to have effects."""
    if func.namespace == "aten":
        return bool(private.schema_of(func).name == "aten::_print")
    if func.namespace in COLLECTIVES or func.namespace == "profiler":
        return True
    # As in torch, an op may change a script object, unless that only holds packed weights.
    types = [each.type for each in private.schema_of(func).arguments]
    objects = [str(each) for each in types if isinstance(each, torch.ClassType)]
    takes_object = any(not each.endswith(("PackedParamsBase", "OpContext")) for each in objects)
    return takes_object or private.is_registered_as_effectful(func)


def undeclared_writes(schema: Any) -> tuple[int, ...]:
    """Return the positions that a collective fills, although its schema does not say so."""
    namespace, _, name = schema.name.partition("::")
    if namespace == "c10d":
        return (0,) if name.endswith("_") and name not in _UNREAD else ()
    return {"irecv": (0,), "batch_p2p_ops": (3,)}.get(name, ()) if namespace in COLLECTIVES else ()


def reads_values(name: str, is_written: bool) -> bool:
    """Whether an op with effects reads an argument. A collective overwrites its receive buffer."""
    namespace, _, bare = name.partition(".")
    if namespace not in COLLECTIVES:
        return True
    if is_written and namespace != "c10d" and bare == "broadcast_":
        return True
    is_in_place = bare.startswith(_IN_PLACE) and not bare.startswith("reduce_scatter")
    return bare not in _UNREAD and (is_in_place or not is_written)


def is_source_of_broadcast(values: list[Any]) -> bool:
    """Whether this rank sends in a call of ``c10d.broadcast_``, and so keeps its tensors."""
    return bool(torch.distributed.ProcessGroup.unbox(values[1]).rank() == values[2])


def is_sum(reduce_op: Any) -> bool:
    """Whether a collective's ``reduce_op`` adds. A maximum, for example, rounds nothing."""
    if isinstance(reduce_op, str):
        return reduce_op in _SUMS
    if not hasattr(reduce_op, "op"):  # Torch 2.9 does not tell, and a sum is the careful guess.
        return True
    kinds = torch.distributed.ReduceOp.RedOpType
    return kinds(reduce_op.op()).name.lower() in _SUMS


def is_distributed() -> bool:
    """Whether this process has a process group."""
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def run_under(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op's kernel, so that a dispatch mode gets the ops inside it and not the op itself."""
    modes_before = private.count_dispatch_modes()
    try:
        private.push_dispatch_mode(mode)
        return private.call_cpu_kernel(func, args, kwargs)
    finally:
        while private.count_dispatch_modes() > modes_before:
            private.pop_dispatch_mode(None)


def run_custom_op(func: Any, args: Any, kwargs: dict[str, Any], is_repeat: bool = False) -> Any:
    """Run a kernel that may call a collective. Announce such a call, or in a repeat prevent it."""
    if not is_distributed() or not _runs_on_cpu(args, kwargs):
        return func(*args, **kwargs)
    return run_under(_Watcher(_refuse if is_repeat else _announce), func, args, kwargs)


def _runs_on_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    return not any(map(why_untracked, tensors_in([args, kwargs])))


def _announce(func: Any) -> None:
    emit(KernelHasEffects())


def _refuse(func: Any) -> None:
    raise RuntimeError(f"it would call {func}, which the real run did not")


class _Watcher(private.TorchDispatchMode):
    """Calls a function before each op with effects. A profiler's range may be repeated."""

    supports_higher_order_operators = True

    def __init__(self, before_effect: Callable[[Any], None]) -> None:
        super().__init__()
        self._before_effect = before_effect

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @private.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types:  # A subclass, such as DTensor, goes first, and its inner ops come back here.
            return NotImplemented
        if not isinstance(func, private.OpOverload) or func.namespace == "profiler":
            return func(*args, **kwargs)
        if has_effects(func):
            self._before_effect(func)
        elif func.namespace != "aten" and _runs_on_cpu(args, kwargs):
            return run_under(self, func, args, kwargs)
        return func(*args, **kwargs)
