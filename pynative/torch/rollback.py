"""Saves what a tuner's trial changes in torch, other than tensors' values, for the rollback."""

import functools
from typing import Any

import torch

from pynative.foreign import UNDO


def save_generator() -> None:
    """Save the random state, so that every trial draws the same dropout masks."""
    if (undo := UNDO.get()) is not None and "generator" not in undo:
        undo["generator"] = functools.partial(torch.set_rng_state, torch.get_rng_state())


def save_gradient(leaf: torch.Tensor) -> None:
    """Save a leaf's gradient, before a backward pass stores a new one."""
    if (undo := UNDO.get()) is not None and id(leaf) not in undo:
        undo[id(leaf)] = functools.partial(setattr, leaf, "grad", leaf.grad)


def save_optimizer(optimizer: Any) -> None:
    """Save an optimizer's state and settings, at the first op of its step."""
    if (undo := UNDO.get()) is None or id(optimizer) in undo:
        return
    before = {weight: dict(state) for weight, state in optimizer.state.items() if state}
    groups = [dict(each) for each in optimizer.param_groups]  # A scheduler changes these.

    def restore() -> None:
        for group, settings in zip(optimizer.param_groups, groups, strict=False):
            group.update(settings)
        optimizer.state.clear()
        optimizer.state.update(before)

    undo[id(optimizer)] = restore
