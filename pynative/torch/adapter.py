"""PyTorch's adapter for the shadow runs. ``precision.adapters.Adapter`` describes its functions."""

import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ops.dtype import Number
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.storage import ExternalMemory
from pynative.tensor import Tensor, wrap
from pynative.torch import private
from pynative.torch.storages import (
    TORCH_DTYPES,
    as_torch,
    find_torch_storage,
    tensor_over,
    why_untracked,
)
from pynative.tree import tree_map


def rerun(
    info: FrontendOpRunInfo, values: dict[Operand, Any], widen: Callable[[Number], Number]
) -> list[Tensor]:
    """Call torch's own kernel on torch tensors. Torch does its own promotion."""

    def for_torch(operand: Operand) -> Any:
        value = values[operand]
        if isinstance(value, Tensor):
            return as_torch(value._data)
        return torch.tensor(value, device="cpu") if isinstance(operand.value, Tensor) else value

    def widened(value: Any) -> Any:
        return TORCH_DTYPES[widen(value)] if isinstance(value, Number) else value

    attributes = {name: tree_map(widened, value) for name, value in info.attrs.items()}
    args, kwargs = info.call_with(for_torch, attributes)
    if info.op_name == "aten._grouped_mm" and args[0].dtype is torch.float64:
        return [_as_pynative(_grouped_mm(*args, **kwargs))]
    outputs = info.op_def.kernel(*args, **kwargs)
    return [_as_pynative(each.resolve_conj().resolve_neg()) for each in outputs]


def _grouped_mm(
    self: torch.Tensor,
    mat2: torch.Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> torch.Tensor:
    """Torch has no float64 kernel for the products of a mixture of experts. It takes no bias."""
    if offs is None:
        return self @ mat2
    groups = [slice(*each) for each in itertools.pairwise([0, *offs.tolist()])]
    if self.ndim == mat2.ndim == 2:
        return torch.stack([self[:, each] @ mat2[each] for each in groups])
    product = self.new_zeros(self.shape[-2], mat2.shape[-1])
    for i, each in enumerate(groups):
        if self.ndim == 2:
            product[each] = self[each] @ mat2[i]
        else:
            product[:, each] = self[i] @ mat2[:, each]
    return product


def _as_pynative(output: torch.Tensor) -> Tensor:
    """A shadow run's wide result needs no record of its storage, which takes time to make."""
    is_wide = output.dtype in (torch.float32, torch.float64)
    return wrap(output.numpy()) if is_wide else tensor_over(output)


def unreachable(owners: Sequence[Any]) -> set[int]:
    """Return the ``id`` of each of torch's storages that only autograd's graph holds."""
    wanted = {id(each) for each in owners if isinstance(each, ExternalMemory)}
    if not wanted:
        return wanted

    def root_of(each: Any) -> int | None:
        # A tensor that the collector has emptied may still be listed, and has not even a device.
        if not issubclass(type(each), torch.Tensor) or not private.has_storage(each):
            return None
        storage = None if why_untracked(each) else find_torch_storage(each)
        return None if storage is None else id(storage.owner)

    tensors = tuple(each for each in gc.get_objects() if root_of(each) in wanted)
    holders = [each for each in gc.get_referrers(*tensors) if each is not tensors]
    return wanted.difference(map(root_of, gc.get_referents(*holders)))
