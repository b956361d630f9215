"""How the tools handle torch's modules and tensors. The bridge is imported only when needed."""

import sys
from collections.abc import Callable
from typing import Any

from pynative.foreign import is_torch_instance


def wrap_if_torch(fn: Any) -> Callable[..., Any]:
    """Wrap a torch module, a module's method, or any function called inside a wrapped call."""
    owner = getattr(fn, "__self__", fn)
    model = owner if is_torch_instance(owner, "nn.Module") else None
    if model is None and not (callable(fn) and _is_in_wrapped_call()):
        return fn  # type: ignore[no-any-return]
    from pynative.torch import wrap

    return wrap(model, fn)


def _is_in_wrapped_call() -> bool:
    bridge = sys.modules.get("pynative.torch.bridge")
    return bridge is not None and bool(bridge.is_in_wrapped_call())


def as_pynative(value: Any) -> Any:
    """Return a pynative Tensor over a torch tensor's memory if possible, or else the value."""
    if not is_torch_instance(value, "Tensor"):
        return value
    from pynative.torch.storages import tensor_over, why_untracked

    return value if why_untracked(value) else tensor_over(value)


def is_untracked_half(value: Any) -> bool:
    """Whether a value is a 16-bit torch tensor that no wrapped call has seen."""
    if (
        not is_torch_instance(value, "Tensor")
        or not value.is_floating_point()
        or value.itemsize != 2
    ):
        return False
    from pynative.torch.storages import find_torch_storage, why_untracked

    return bool(why_untracked(value)) or find_torch_storage(value) is None
