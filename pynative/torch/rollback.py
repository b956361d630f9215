"""Announces the changes to torch that are not writes by ops, so that the tuner can undo them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pynative.context import emit
from pynative.events import StateWillChange


def announce_generator() -> None:
    """The random state is restored so that every trial draws the same dropout masks."""
    emit(StateWillChange("generator", _save_generator))


def announce_gradient(leaf: torch.Tensor) -> None:
    """A backward pass is about to store a leaf's gradient."""
    emit(StateWillChange(id(leaf), lambda: functools.partial(setattr, leaf, "grad", leaf.grad)))


def announce_optimizer(optimizer: Any) -> None:
    """An optimizer is taking a step."""
    emit(StateWillChange(id(optimizer), functools.partial(_save_optimizer, optimizer)))


def _save_generator() -> Callable[[], object]:
    return functools.partial(torch.set_rng_state, torch.get_rng_state())


def _save_optimizer(optimizer: Any) -> Callable[[], object]:
    before = {weight: dict(state) for weight, state in optimizer.state.items() if state}
    groups = [dict(each) for each in optimizer.param_groups]  # A scheduler changes these.

    def restore() -> None:
        for group, settings in zip(optimizer.param_groups, groups, strict=False):
            group.update(settings)
        optimizer.state.clear()
        optimizer.state.update(before)

    return restore
