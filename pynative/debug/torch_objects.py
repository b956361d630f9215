"""How the tools handle torch's modules and tensors. The bridge is imported only when needed."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from ops.dtype import Number, as_dtype
from pynative.foreign import is_torch_instance


def wrap_if_torch(fn: Any) -> Callable[..., Any]:
    """Wrap a torch module, a module's method, or any function called inside a wrapped call."""
    owner = getattr(fn, "__self__", fn)
    model = owner if is_torch_instance(owner, "nn.Module") else None
    if model is None and not (callable(fn) and _is_in_wrapped_call()):
        return fn  # type: ignore[no-any-return]
    from pynative.torch import wrap

    return wrap(model, fn)


def torch_bridge() -> contextlib.AbstractContextManager[None]:
    """Return a scope that follows torch's ops. Any function may call torch, if it is imported."""
    if "torch" not in sys.modules:
        return contextlib.nullcontext()
    from pynative.torch.wrapping import bridged

    return bridged(None)


def _is_in_wrapped_call() -> bool:
    wrapping = sys.modules.get("pynative.torch.wrapping")
    return wrapping is not None and bool(wrapping.is_in_wrapped_call())


def as_pynative(value: Any) -> Any:
    """Return a pynative Tensor over a torch tensor's memory if possible, or else the value."""
    if not is_torch_instance(value, "Tensor"):
        return value
    from pynative.torch.storages import local_part, tensor_over, why_untracked

    return value if why_untracked(local_part(value)) else tensor_over(local_part(value))


def why_unfollowed(value: Any) -> str | None:
    """Describe a torch tensor whose values no wrapped call can have followed. Else None."""
    if not is_torch_instance(value, "Tensor"):
        return None
    from pynative.torch.storages import find_torch_storage, local_part, why_untracked

    value = local_part(value)
    is_narrow = value.is_floating_point() and value.itemsize < 4
    if why := why_untracked(value):
        return why if is_narrow or value.is_meta else None
    is_unseen = is_narrow and find_torch_storage(value) is None
    return "a 16-bit torch tensor that no wrapped function made" if is_unseen else None


def torch_autocast_dtype() -> Number | None:
    """Return the dtype of torch's autocast for the CPU, if that is on."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not torch.is_autocast_enabled("cpu"):
        return None
    return as_dtype(str(torch.get_autocast_dtype("cpu")).removeprefix("torch."))
