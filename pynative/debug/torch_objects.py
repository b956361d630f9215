"""What the tools do with torch's modules and tensors. The bridge is imported when one turns up."""

from collections.abc import Callable
from typing import Any

from ops.casting import Array
from pynative.foreign import is_torchs
from pynative.mode import current_mode


def wrap_if_torch(fn: Any) -> Callable[..., Any]:
    """A module, a method of one, or any function inside a wrapped one, is wrapped."""
    owner = getattr(fn, "__self__", fn)
    model = owner if is_torchs(owner, "nn.Module") else None
    if model is None and (current_mode().bridge is None or not callable(fn)):
        return fn  # type: ignore[no-any-return]
    from pynative.torch import wrap

    return wrap(model, fn)


def as_ours(value: Any) -> Any:
    """Our Tensor over a torch tensor's memory, where there can be one. Anything else as it is."""
    if not is_torchs(value, "Tensor"):
        return value
    from pynative.torch.storages import tensor_over, why_not_followed

    return value if why_not_followed(value) else tensor_over(value)


def is_untracked_half(value: Any) -> bool:
    """Whether it is a torch tensor in 16 bits that no wrapped call has had."""
    if not is_torchs(value, "Tensor") or not value.is_floating_point() or value.itemsize != 2:
        return False
    from pynative.torch.storages import find_storage_info, why_not_followed

    return bool(why_not_followed(value)) or find_storage_info(value) is None


def held_by_python(roots: list[Array]) -> set[int]:
    """The ``id`` of each of torch's storages that more than autograd's graph holds."""
    if not roots:
        return set()
    from pynative.torch import storages

    return storages.held_by_python(roots)
