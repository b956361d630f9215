"""A failed step, and finding its cause. This runs once, so it may read any tensor."""

import attrs
import torch
from torch import nn

from pynative.torch.watching.calls import (
    SavedCall,
    describe_module,
    inner_gradient,
    named_arguments,
)
from pynative.torch.watching.checks import can_check, has_bad_peak, is_nonfinite
from pynative.torch.watching.modules import buffers_by_name, modules_by_name, weights_by_name
from pynative.torch.watching.outputs import outer_part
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


def nan_flags(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return whether each buffer holds a NaN, with no read from its device."""
    buffers = buffers_by_name(model)
    return {name: x.isnan().any() for name, x in buffers.items() if _is_float_buffer(x)}


def _is_float_buffer(buffer: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(buffer) and not buffer.is_meta and can_check(buffer)


def describe_step(
    model: nn.Module, failure: Failure, placeholders: dict[str, torch.Tensor], remark: str
) -> SavedStep:
    """Return all that the file holds.

    ``placeholders`` are the ``nan_flags`` from the start of the run. ``remark`` is a further
    sentence for the message.
    """
    weights = weights_by_name(model)
    buffers = buffers_by_name(model)
    for call in reversed(failure.calls):  # Go back to the buffers that the first call found.
        for name, buffer in call["buffers"].items():
            buffers[f"{call['module']}.{name}".lstrip(".")] = buffer
    checked = {name: x for name, x in buffers.items() if not placeholders.get(name)}
    cause, problem = _cause_in_inputs(model, failure, weights, checked) or _cause_in_calls(failure)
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
    bad += [name for name, x in buffers.items() if _is_float_buffer(x) and x.isnan().any()]
    if bad:
        return "weights", (
            f"{bad[0]!r} held inf or NaN before the step began. An earlier update or a checkpoint "
            "is at fault, and a replay cannot show that."
        )
    modules = modules_by_name(model)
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
    reached = [each for each in failure.calls if _got_bad_gradient(each)]
    is_from_a_later_call = any(
        is_nonfinite(gradient) and not any(call is each for each in reached)
        for call, gradient in failure.argument_gradients
    )
    if reached and not is_from_a_later_call:
        return "loss", (
            f"the gradient that reached {describe_module(reached[-1])} held inf or NaN already. "
            "Look at the loss and other code outside the model, which a replay leaves out."
        )
    if failure.weight is None:
        return "backward", (
            "this rank's own gradients were finite, but those that reached its optimizer were not. "
            "Look at the files of the other ranks."
        )
    return "backward", f"the backward pass put inf or NaN into the gradient of {failure.weight!r}."


def _got_bad_gradient(call: SavedCall) -> bool:
    for path, total in call["gradients"].items():
        inner = inner_gradient(call, path)
        if is_nonfinite(total if inner is None else outer_part(total, inner)):
            return True
    return False
