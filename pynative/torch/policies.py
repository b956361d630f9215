"""Applies a tuned autocast policy to a plain PyTorch model."""

import inspect
from typing import Self

import torch

from ops.dtype import HALVES
from ops.errors import DispatchTypeError, DispatchValueError, listed, shown
from pynative.return_types import return_type
from pynative.scopes import autocast
from pynative.torch import float32_modules
from pynative.torch.storages import TORCH_HALVES


@return_type
class Handle:
    """What ``apply`` returns. As a context manager, a handle removes the policy on exit."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        before = [vars(each).get("forward") for each in modules]
        self._hooks = float32_modules.keep_in_float32(modules)
        self._changes = [(x, old, x.forward) for x, old in zip(modules, before, strict=True)]

    def remove(self) -> None:
        """Restore the model to its state before ``apply``."""
        if any(vars(module).get("forward") is not new for module, _, new in self._changes):
            raise DispatchValueError(
                "remove: a module's forward has been replaced since apply. Undo that first."
            )
        while self._changes:
            module, before, _ = self._changes.pop()
            self._hooks.pop().remove()
            del module.forward
            if before is not None:
                module.forward = before

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def apply(model: torch.nn.Module, cure: autocast) -> Handle:
    """Change a model in place, so that ``torch.autocast`` keeps in float32 what ``cure`` keeps.

    ``cure`` is a ``pn.autocast``. The model's weights and state dict do not change.
    """
    if not isinstance(model, torch.nn.Module):
        raise DispatchTypeError(f"apply: model must be a torch.nn.Module, not {shown(model)}.")
    patterns = _patterns_of("apply", cure)
    try:
        modules = float32_modules.modules_matching(model, patterns)
    except ValueError as error:
        raise DispatchValueError(
            f"apply: {error} Patterns are paths in the module that was tuned, so put any "
            "other module that the function calls inside that one, and tune again."
        ) from None
    for module in modules:
        for weight in module.parameters(recurse=False):
            if weight.dtype in TORCH_HALVES:
                raise DispatchValueError(
                    f"apply: a {type(module).__name__} that is to run in float32 has weights in "
                    f"{weight.dtype}. Call float() on it, or on the model, first."
                )
    return Handle(modules)


def snippet(cure: autocast) -> str:
    """Return code that does what ``apply`` does to a module named ``model``, using only torch."""
    patterns = _patterns_of("snippet", cure)
    advice = f"# Run the model under torch.autocast('cuda', dtype=torch.{cure.dtype})."
    if not patterns:
        return f"{advice}\n# Nothing needs to be kept in float32.\n"
    _, _, code = inspect.getsource(float32_modules).partition("\n\n")
    listing = "".join(f"    {each!r},\n" for each in patterns)
    return (
        f"{code}\n\npatterns = [\n{listing}]\n"
        f"keep_in_float32(modules_matching(model, patterns))\n{advice}\n"
    )


def _patterns_of(tool: str, policy: autocast) -> list[str]:
    if not isinstance(policy, autocast):
        raise DispatchTypeError(
            f"{tool}: cure must be a pn.autocast, as pn.tune_autocast gives, not {shown(policy)}."
        )
    if policy.recipe is not None:
        raise DispatchValueError(f"{tool}: torch.autocast has nothing like a recipe.")
    if policy.dtype not in HALVES:
        raise DispatchValueError(
            f"{tool}: {policy} has no 16-bit dtype, so there is nothing to apply."
        )
    if policy.level == "all":
        raise DispatchValueError(
            f"{tool}: torch.autocast has nothing like level='all'. Tune at level='auto'."
        )
    if policy.rules:
        raise DispatchValueError(
            f"{tool}: this policy has rules for {listed(policy.rules, 'and')}, and "
            "torch.autocast's lists cannot be changed. "
            "The tuner gives rules for ops outside any submodule.\n"
            "Move the line that pn.audit names into a submodule and tune again, or put it inside "
            "torch.autocast(device, enabled=False), with .float() on its inputs."
        )
    return list(policy.keep_float32)
