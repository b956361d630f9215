"""``replay``: loading a saved step into a fresh model, and repeating the step's calls."""

import contextlib
import functools
import itertools
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ops.errors import DispatchValueError
from pynative.context import current_settings, emit
from pynative.events import TrackingLost
from pynative.scopes import autocast
from pynative.torch.float32_modules import run_in_float32
from pynative.torch.watching.arguments import Decoder, UnsavedError
from pynative.torch.watching.calls import (
    SavedCall,
    autocast_dtype,
    describe_module,
    inner_gradient,
    named_arguments,
    random_state,
    set_random_state,
)
from pynative.torch.watching.checks import has_bad_peak, is_nonfinite, tensors_by_path
from pynative.torch.watching.loading import check_matches, copies_on, load_state, set_buffers
from pynative.torch.watching.modules import (
    device_of,
    modules_by_name,
    plain_name,
    unwrapped,
    weights_by_name,
)
from pynative.torch.watching.outputs import outer_part
from pynative.torch.watching.step_file import SavedStep, check_model_and_path, read_step
from pynative.torch.wrapping import wrap

_SEEDS = 32


def replay(model: nn.Module, path: str | os.PathLike[str]) -> Callable[[], Any]:
    """Load the step that ``pn.torch.watch`` saved into a model, and return a function that runs it.

    The function takes no arguments, returns the step's outputs and sets each ``.grad`` afresh.
    Pass it to ``pn.audit`` or ``pn.tune_autocast``.
    """
    check_model_and_path("replay", model, path)
    step, model = read_step(path), unwrapped(model)
    check_matches(model, step)
    repeater = _Repeater(model, step)
    repeater.prepare()  # An argument that was not saved is refused before the model changes.
    if not step["calls"]:
        raise DispatchValueError(
            f"replay: the watch saw no call of the model behind this failure. {step['message']}"
        )
    load_state(model, step)
    _say(step["message"])
    if step["can_recur"]:
        with autocast(None):
            repeater.make_failure_recur()
        load_state(model, step)

    def replay_step() -> Any:
        return repeater.run()

    return replay_step


def _say(message: str) -> None:
    print(f"pn.torch.replay: {message}", file=sys.stderr)


class _PreparedCall(NamedTuple):
    """A saved call, with new copies of all that the call may write."""

    saved: SavedCall
    module: nn.Module
    args: list[Any]
    kwargs: dict[str, Any]
    buffers: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]
    """Those that the backward pass starts from."""
    hooks: dict[str, Callable[[torch.Tensor], torch.Tensor]]
    """For an output that both the caller and another output used, what adds the caller's part."""


class _Repeater:
    """Repeats the calls of a step, and then their backward pass."""

    def __init__(self, model: nn.Module, step: SavedStep) -> None:
        self._model, self._calls = model, step["calls"]
        self._seed: int | None = None
        """If it is set, it takes the place of the saved state of torch's generator."""
        self._has_drawn = self._is_trial = False
        self._has_backward_pass = step["cause"] != "loss"
        outside = f"the fault is outside the replay. {step['message']}"
        self._gap = None if step["can_recur"] else outside
        """Why an audit of the replay cannot clear the step."""

    def prepare(self) -> list[_PreparedCall]:
        """Make the calls' inputs. This is done outside the wrapped call, so no tool sees it."""
        modules = modules_by_name(self._model)
        weights = weights_by_name(self._model)
        device, prepared = device_of(self._model), []
        for call in self._calls:
            module, decoder, values = modules[call["module"]], Decoder(weights, device), []
            for name, encoded in named_arguments(call, module).items():
                try:
                    values.append(decoder.decode(encoded))
                except UnsavedError as error:
                    raise DispatchValueError(
                        f"replay: the argument {name!r} of {describe_module(call)} holds a "
                        f"{error}, which the watch cannot save. It saves tensors and numbers, "
                        "also inside containers and dataclasses."
                    ) from None
            args, named = values[: len(call["args"])], values[len(call["args"]) :]
            kwargs = dict(zip(call["kwargs"], named, strict=True))
            buffers = copies_on(device, call["buffers"])
            backward = _prepare_backward(call, device) if self._has_backward_pass else ({}, {})
            prepared.append(_PreparedCall(call, module, args, kwargs, buffers, *backward))
        return prepared

    def run(self) -> Any:
        """Return the call's result, or a list of results if the step has several calls."""
        device = device_of(self._model)
        callers_states = random_state(device), _other_random_states()
        self._model.zero_grad()
        try:
            with torch.enable_grad():
                results = wrap(self._model, self._run_calls)(self.prepare(), device)
        finally:
            set_random_state(callers_states[0], device)
            _set_other_random_states(*callers_states[1])
        return results[0] if len(results) == 1 else results

    def _run_calls(self, calls: list[_PreparedCall], device: Any) -> list[Any]:
        if self._gap is not None:
            emit(TrackingLost(self._gap.removesuffix(".")))
        has_autocast = current_settings().autocast or autocast_dtype(device.type)
        is_in_force = bool(has_autocast) and not self._is_trial
        cast_calls = [each.saved for each in calls if each.saved["autocast"] is not None]
        is_moved = bool(cast_calls) and cast_calls[0]["device"] != device.type
        policy = autocast(cast_calls[0]["autocast"]) if is_moved and not is_in_force else None
        results = []
        with policy or contextlib.nullcontext():
            for dtype, group in _autocast_regions(calls):
                is_left_alone = is_in_force and (dtype is not None or not cast_calls)
                region = torch.autocast(device.type, dtype, enabled=dtype is not None)
                with contextlib.nullcontext() if is_left_alone else region:
                    results += [self._run_call(each, device) for each in group]
            _run_backward(calls, results)
        return results

    def _run_call(self, call: _PreparedCall, device: Any) -> Any:
        set_buffers(call.module, call.buffers)
        flags = call.saved["training"]
        for name, module in call.module.named_modules():
            module.training = flags.get(plain_name(name), flags[""])
        set_random_state(call.saved["random"], device)
        position = next(i for i, each in enumerate(self._calls) if each is call.saved)
        seed = (self._seed or 0) + _SEEDS * position
        if self._seed is not None:
            torch.default_generator.manual_seed(seed)
        _set_other_random_states(
            random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        )
        before = _fingerprint_of_generators()
        with torch.set_grad_enabled(call.saved["is_grad_enabled"]):
            result = call.module(*call.args, **call.kwargs)
        self._has_drawn |= before != _fingerprint_of_generators()
        return result

    def make_failure_recur(self) -> None:
        """Run the step, try other random numbers if it stays finite, and say what happened."""
        if self._fails():
            return
        for seed in range(_SEEDS) if self._has_drawn else ():
            self._seed = seed
            if self._fails():
                _say(
                    "The step stays finite with the random numbers that can be drawn here. It "
                    f"fails with the seed {seed}, which the replay now uses."
                )
                return
        self._seed = None
        tried = f", also with {_SEEDS} other seeds" if self._has_drawn else ""
        if _has_applied_policy(self._model):
            _say(f"The step stays finite with the model's policy{tried}.")
            return
        self._gap = "the real step failed, but its replay stays finite"
        _say(
            f"The step stays finite here{tried}, so an audit cannot clear it. The fault may be in "
            "a term of the loss that is not computed from the outputs, in a sum of gradients, in "
            "another device's kernel, or in code or an attribute that differs in this model."
        )

    def _fails(self) -> bool:
        try:
            self._is_trial = True
            outputs = tensors_by_path(self.run()).values()
        finally:
            self._is_trial = False
        gradients = [each.grad for each in self._model.parameters()]
        return any(map(has_bad_peak, outputs)) or any(map(is_nonfinite, gradients))


def _has_applied_policy(model: nn.Module) -> bool:
    forwards = [vars(each).get("forward") for each in model.modules()]
    return any(getattr(each, "func", None) is run_in_float32 for each in forwards)


def _other_random_states() -> tuple[Any, Any]:
    """The watch leaves out Python's and NumPy's generators, whose states are slow to read."""
    return random.getstate(), np.random.get_state()  # noqa: NPY002


def _set_other_random_states(python: Any, numpy: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)  # noqa: NPY002


def _fingerprint_of_generators() -> tuple[Any, ...]:
    python, (_, keys, *rest) = _other_random_states()
    return bytes(torch.get_rng_state().numpy()), python, keys.tobytes(), rest


def _autocast_regions(calls: list[_PreparedCall]) -> Iterator[tuple[Any, Any]]:
    """Calls in one autocast share their casts of the weights, which shows in the gradients."""

    def region_of(call: _PreparedCall) -> tuple[Any, int]:
        return call.saved["autocast"], id(call) if call.saved["is_autocast_in_forward"] else 0

    return ((dtype, group) for (dtype, _), group in itertools.groupby(calls, region_of))


def _prepare_backward(call: SavedCall, device: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    gradients, hooks = {}, {}
    for path, total in call.get("gradients", {}).items():
        inner = inner_gradient(call, path)
        if inner is None:
            gradients[path] = total.to(device)
        elif (outer := outer_part(total, inner)).any():
            parts = [each.to(device) for each in (inner, outer, total)]
            hooks[path] = functools.partial(_add_outer_part, *parts)
    return gradients, hooks


def _add_outer_part(inner: Any, outer: Any, total: Any, gradient: torch.Tensor) -> torch.Tensor:
    """``inner + outer`` may round differently from the real run, so prefer that run's total."""
    return torch.where(gradient == inner, total, gradient + outer).to(gradient.dtype)


def _run_backward(calls: list[_PreparedCall], results: list[Any]) -> None:
    outputs, gradients = [], []
    for call, result in zip(calls, results, strict=True):
        tensors = tensors_by_path(result)
        for path in (*call.gradients, *call.hooks):
            output, shape = tensors.get(path), call.saved["gradients"][path].shape
            if output is None or output.shape != shape or not output.requires_grad:
                raise DispatchValueError(
                    f"replay: in the real run, the output{path} of {describe_module(call.saved)} "
                    f"had the shape {tuple(shape)} and a gradient, but here it does not. "
                    "The model's code or its configuration differs."
                )
            if path in call.hooks:
                output.register_hook(call.hooks[path])
            else:  # Accelerate casts the outputs to float32.
                outputs.append(output.to(call.gradients[path].dtype))
                gradients.append(call.gradients[path])
    if outputs:
        torch.autograd.backward(outputs, gradients)
