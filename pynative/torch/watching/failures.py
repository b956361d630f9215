"""A failed step, and finding its cause. This runs once, so it may read any tensor."""

import attrs
import torch
from torch import nn

from pynative.torch.watching.calls import SavedCall, describe_module, named_arguments
from pynative.torch.watching.checks import can_check, has_bad_peak, is_nonfinite
from pynative.torch.watching.modules import by_plain_name
from pynative.torch.watching.step_file import SavedStep
from pynative.tree import tree_leaves


@attrs.frozen
class Failure:
    """The calls of a forward or a backward pass that gave an inf or a NaN."""

    step: int
    calls: list[SavedCall]
    output: str | None = None
    """The path of the bad output, if the forward pass failed."""
    weight: str | None = None
    """The weight whose gradient went bad first. None if all were finite in the backward pass."""
    argument_gradients: list[tuple[SavedCall, torch.Tensor]] = attrs.Factory(list)
    """The gradients that the calls passed on to earlier code."""


def describe_step(model: nn.Module, failure: Failure, remark: str) -> SavedStep:
    """Return all that the file holds. ``remark`` is a further sentence for the message."""
    weights = by_plain_name(model.named_parameters(remove_duplicate=False))
    buffers = by_plain_name(model.named_buffers(remove_duplicate=False))
    for call in reversed(failure.calls):  # Go back to the buffers that the first call found.
        for name, buffer in call["buffers"].items():
            buffers[f"{call['module']}.{name}".lstrip(".")] = buffer
    cause, problem = _cause_in_inputs(model, failure, weights, buffers) or _cause_in_calls(failure)
    is_own = failure.output is not None or failure.weight is not None
    return {
        "step": failure.step,
        "cause": cause,
        "message": f"Step {failure.step} failed: {problem} {remark}".strip(),
        "can_recur": cause in ("forward", "backward") and is_own,
        "weights": weights,
        "trainable": [name for name, each in weights.items() if each.requires_grad],
        "buffers": buffers,
        "calls": failure.calls,
    }


def _cause_in_inputs(
    model: nn.Module,
    failure: Failure,
    weights: dict[str, torch.Tensor],
    buffers: dict[str, torch.Tensor],
) -> tuple[str, str] | None:
    bad = [name for name, each in weights.items() if is_nonfinite(each)]
    # An infinite buffer is usually a mask, or a running extreme that has yet to see data.
    bad += [name for name, x in buffers.items() if can_check(x) and x.float().isnan().any()]
    if bad:
        return "weights", (
            f"{bad[0]!r} held inf or NaN before the step began. An earlier update or a checkpoint "
            "is at fault, and a replay cannot show that."
        )
    modules = by_plain_name(model.named_modules(remove_duplicate=False))
    for call in failure.calls:
        for name, value in named_arguments(call, modules[call["module"]]).items():
            if any(map(has_bad_peak, tree_leaves(value, torch.Tensor))):
                problem = f"the argument {name!r} of {describe_module(call)} holds inf or NaN."
                return "arguments", problem
    return None


def _cause_in_calls(failure: Failure) -> tuple[str, str]:
    if failure.output is not None:
        output = f"output{failure.output} of {describe_module(failure.calls[-1])}"
        return "forward", f"the {output} holds inf or NaN, from finite weights and arguments."
    reached = [x for x in failure.calls if any(map(is_nonfinite, x["gradients"].values()))]
    is_from_a_later_call = any(
        is_nonfinite(gradient) and not any(call is each for each in reached)
        for call, gradient in failure.argument_gradients
    )
    if reached and not is_from_a_later_call:
        return "loss", (
            f"the gradient that reached {describe_module(reached[-1])} held inf or NaN already. "
            "The loss or other code outside the model is at fault, and a replay cannot show that."
        )
    if failure.weight is None:
        return "backward", (
            "this rank's own gradients were finite, but those that reached its optimizer were not. "
            "Look at the files of the other ranks."
        )
    return "backward", f"the backward pass put inf or NaN into the gradient of {failure.weight!r}."
