"""Finding inf and NaN in tensors, with few reads from their device."""

import math
from collections import defaultdict
from typing import Any

import torch

from pynative.tree import reachable_items


def tensors_by_path(value: Any) -> dict[str, torch.Tensor]:
    """Return each tensor in containers and dataclasses once, under a path such as ``.loss``."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, leaf in reachable_items(value, is_leaf=lambda _: True):
        if isinstance(leaf, torch.Tensor):
            found.setdefault(id(leaf), (path, leaf))
    return dict(found.values())


def can_check(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a dense one that could hold inf or NaN."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return bool(is_dense and tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()))


def peak(tensor: torch.Tensor) -> torch.Tensor:
    """Return the greatest element. It is finite despite some -inf, which is usually a mask."""
    values = tensor.detach()
    if values.is_complex():
        values = values.abs()
    return _widened(values).amax() if values.itemsize == 1 else _widened(values.amax())


def total(gradient: torch.Tensor) -> torch.Tensor:
    """Return a gradient's sum, which is the quickest number that shows any inf or NaN."""
    values = gradient.detach() if gradient.requires_grad else gradient
    if values.dtype is torch.float32:
        return values.sum()
    result = values.sum(dtype=torch.float32 if values.dtype is torch.float16 else None)
    return result.abs() if result.is_complex() else _widened(result)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


def read(scalars: list[torch.Tensor]) -> list[float]:
    """Return the values of 0-d tensors, with one read from each device."""
    positions = defaultdict(list)
    for position, scalar in enumerate(scalars):
        positions[scalar.device].append(position)
    values: dict[int, float] = {}
    for group in positions.values():
        values.update(zip(group, torch.stack([scalars[i] for i in group]).tolist(), strict=True))
    return [values[position] for position in range(len(scalars))]


def has_bad_peak(tensor: torch.Tensor) -> bool:
    """Whether an argument or an output holds NaN or +inf, or nothing but -inf."""
    return can_check(tensor) and not math.isfinite(peak(tensor).item())


def is_nonfinite(tensor: torch.Tensor | None) -> bool:
    """Whether a weight or a gradient holds any inf or NaN."""
    if tensor is None:
        return False
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    if not can_check(values):
        return False
    return not (values.float() if values.itemsize == 1 else values).isfinite().all().item()
