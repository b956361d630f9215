"""Calls the modules that a policy's ``keep_float32``, or ``--keep-float32``, keeps in float32."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from pynative.patterns import match_scope
from pynative.torch import private
from pynative.torch.float32_modules import call_with_float32_inputs, run_in_float32
from pynative.torch.sites import OpSite
from pynative.torch.storages import TORCH_HALVES
from pynative.tree import tree_leaves, tree_map


def call_under_policy(module: torch.nn.Module, site: OpSite, args: Any, kwargs: Any) -> Any:
    """Give a kept module float32 inputs, as ``apply`` does. The module may read their dtype.

    A module with 16-bit weights is left alone, since its ops may reject float32 inputs.
    """
    is_kept = site.policy and site.scope and match_scope(site.policy.keep_float32, site.scope)
    if not is_kept or any(each.dtype in TORCH_HALVES for each in module.parameters()):
        return private.call_module(module, *args, **kwargs)
    return call_with_float32_inputs(functools.partial(private.call_module, module), args, kwargs)


class ScriptPatterns:
    """The patterns of ``--keep-float32``, and what they have done in a run."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.patterns = patterns
        self.is_matched = dict.fromkeys(patterns, False)
        self.scopes: dict[str, bool] = {}
        """Whether each module that was called is kept."""
        self.has_overridden_autocast = False

    def keeps(self, scope: str) -> bool:
        """Whether the module with this scope is to run in float32."""
        if scope not in self.scopes:
            matches = [each for each in self.patterns if scope and match_scope((each,), scope)]
            self.is_matched |= dict.fromkeys(matches, True)
            self.scopes[scope] = bool(matches)
        return self.scopes[scope]

    def call(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a module as ``apply`` would make it run, and on float32 copies of 16-bit weights.

        With no autocast, the layers that follow need 16-bit inputs. So the result is cast back.
        """
        inputs = list(tree_leaves([args, list(kwargs.values())], torch.Tensor))
        tensors = [*inputs, *module.parameters()]
        devices = {each.device.type for each in tensors} & {"cpu", "cuda"}
        is_autocast = any(map(torch.is_autocast_enabled, devices))
        self.has_overridden_autocast |= is_autocast
        dtype = next((each.dtype for each in tensors if each.dtype in TORCH_HALVES), None)
        with _float32_state(module):
            result = run_in_float32(functools.partial(private.call_module, module), *args, **kwargs)
        return result if is_autocast or dtype is None else _cast_back(result, dtype)


@contextlib.contextmanager
def _float32_state(module: torch.nn.Module) -> Iterator[None]:
    """Replace 16-bit weights and buffers by float32 copies, through which gradients flow."""
    is_grad_enabled = torch.is_grad_enabled()
    # Inference tensors do not count their writes.
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        swaps = [
            (owner, table, name, tensor, tensor.float())
            for owner in module.modules()
            for table in (private.parameters_of(owner), private.buffers_of(owner))
            for name, tensor in table.items()
            if tensor is not None and tensor.dtype in TORCH_HALVES
        ]
    try:
        for _, table, name, _, widened in swaps:
            table[name] = widened
        yield
    finally:
        for _, table, name, original, widened in swaps:
            if name in table and table[name] is widened:
                table[name] = original
    for owner, table, _, original, widened in swaps:
        # Batch norm updates its statistics without counting the write.
        has_statistics = owner.training and table is private.buffers_of(owner)
        if has_statistics or private.was_written(widened):
            with torch.no_grad():
                original.copy_(widened)


def _cast_back(result: Any, dtype: torch.dtype) -> Any:
    """Return a module's result with its float32 tensors in ``dtype``."""

    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(dtype) if value.dtype is torch.float32 else value
        if isinstance(value, dict):
            value = copy.copy(value)
            for key, member in list(value.items()):
                value[key] = _cast_back(member, dtype)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                member = getattr(value, field.name, None)
                object.__setattr__(value, field.name, _cast_back(member, dtype))
        return value

    return tree_map(cast, result)
