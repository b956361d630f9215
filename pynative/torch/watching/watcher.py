"""``watch``: following the calls, backward passes and steps of a real run until one fails.

A read from a GPU waits for all its queued work. So the hooks only compute a scalar for each output
and each gradient, and the scalars are read together: once after a micro-batch's last call, and
once after its backward pass.
"""

import contextlib
import functools
import itertools
import math
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from ops.errors import DispatchValueError, reraise_if_from_signal
from pynative.rank import Rank
from pynative.torch.watching.arguments import Encoder
from pynative.torch.watching.calls import SavedCall, autocast_dtype, note_call
from pynative.torch.watching.checks import (
    can_check,
    is_nonfinite,
    peak,
    read,
    tensors_by_path,
    total,
)
from pynative.torch.watching.failures import Failure, describe_step, nan_flags
from pynative.torch.watching.hooks import Hook, Hooks, OptimizerHook, would_run_fused
from pynative.torch.watching.outputs import Part, hook_outputs
from pynative.torch.watching.step_file import check_model_and_path, write_step
from pynative.torch.watching.steps import MAX_SKIPS, BackwardPass, Call, Steps
from pynative.writing import check_can_write

_TRACKER = ModuleTracker()  # Its `is_bw` says whether this thread is in a backward pass.
_NO_CALL_SEEN = (
    "An optimizer has stepped, but no call of the model or of its children was seen, so a failure "
    "could not be replayed. Calls inside compiled code are not seen: use torch.compile(model), and "
    "watch what torch.compile returns."
)


def watch(model: nn.Module, path: str | os.PathLike[str]) -> "Watcher":
    """Save the first step of a run that gives an inf or a NaN, for ``pn.torch.replay``.

    The run may be on any device, and keeps its numbers. The watch ends when it has saved a step,
    on ``handle.remove()``, or at the end of a ``with`` block. The file holds the model's weights
    and the step's training data.
    """
    check_model_and_path("watch", model, path)
    check_can_write(path)
    if any(isinstance(each, torch.jit.ScriptModule) for each in (model, *model.children())):
        raise DispatchValueError("watch: a TorchScript module takes no hooks. Watch the original.")
    if any(hasattr(each, "placements") for each in model.parameters()):
        raise DispatchValueError("watch: the weights are sharded, so no one rank could save them.")
    return Watcher(model, Path(path).absolute())


class _OpenCall(threading.local):
    """The outermost call that is running in a thread."""

    module: nn.Module | None = None
    call: Call | None = None
    argument_nodes: set[Any] = set()  # noqa: RUF012  # It is replaced, and never changed.
    may_hide_autocast = False

    def close(self) -> None:
        self.module, self.call, self.argument_nodes = None, None, set()


class _CallCounter:
    """Predicts a micro-batch's last call, so that the outputs of all its calls are read at once."""

    def __init__(self) -> None:
        self._earlier = self._last = self._current = 0

    def note_call(self) -> None:
        self._current += torch.is_grad_enabled()

    def note_backward_pass(self) -> None:
        if self._current:
            self._earlier, self._last, self._current = self._last, self._current, 0

    def expects_another(self) -> bool:
        """Whether the last two micro-batches had the same number of calls, and more than this."""
        return torch.is_grad_enabled() and self._earlier == self._last > self._current


class _UnreadOutput(NamedTuple):
    call: SavedCall
    path: str
    peak: torch.Tensor


class Watcher:
    """What ``watch`` returns. As a context manager, it stops watching on exit."""

    def __init__(self, model: nn.Module, path: Path) -> None:
        self.is_active = True
        self._path, self._said = path, set[str]()
        self._hooks = Hooks(model, self)
        self._steps = Steps(self._hooks.weights)
        self._open, self._serials = _OpenCall(), itertools.count()
        self._has_seen_a_call = self._has_float16_autocast = False
        self._is_own_step = self._is_skipping = False
        self._unread: list[_UnreadOutput] = []
        self._pass: BackwardPass | None = None
        self._used_calls: list[Call] = []
        self._call_counter = _CallCounter()
        self._placeholders = nan_flags(self._hooks.model)
        self._optimized: set[str] = set()
        """The weights that an optimizer has been seen to hold."""
        self._hooks.refresh()

    def remove(self) -> None:
        """Stop watching."""
        Hook(self._check)()
        self._stop()
        self._hooks.remove_from_optimizers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Note an outermost call."""
        opened = self._open
        if module not in self._hooks.hooked:
            return
        if would_run_fused(module):
            self._hooks.remove_from_module(module)
        elif opened.module is not None and opened.module is not module:
            self._look_for_hidden_autocast()
        elif self._is_worth_noting(module):
            if not _TRACKER.is_bw:
                self._begin_forward_pass()
            if self.is_active:
                self._open_call(module, args, kwargs)

    def _is_worth_noting(self, module: nn.Module) -> bool:
        """A checkpoint repeats calls in the backward pass, which the model's replay repeats too."""
        if _TRACKER.is_bw and self._pass is not None:
            return all(each["module"] for each in self._pass.calls.values())
        # Under DDP, Lightning redirects `forward` to `training_step`, which a replay cannot call.
        return getattr(vars(module).get("forward"), "__name__", "") != "wrapped_forward"

    def _begin_forward_pass(self) -> None:
        if self._pass is not None:
            self._check()
        self._steps.notice_dropped_gradients()
        self._save_if_stuck()
        while self._used_calls:
            self._used_calls.pop().saved = None
        if self.is_active:
            self._hooks.refresh()
            self._call_counter.note_call()

    def _open_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._open.close()  # Ctrl-C may have left the last call open.
        encoder = Encoder(self._hooks.weight_names)
        self._open.module = module  # If noting the call fails, its children are still not noted.
        saved = note_call(self._hooks.hooked[module], module, args, kwargs, encoder)
        self._open.call = call = Call(next(self._serials), saved)
        self._open.may_hide_autocast = saved["autocast"] is None and "forward" in vars(module)
        self._has_seen_a_call = True
        computed = [x for x in encoder.tensors if x.grad_fn is not None and torch.is_grad_enabled()]
        self._open.argument_nodes = {each.grad_fn for each in computed}
        for tensor in computed:
            tensor.register_hook(functools.partial(Hook(self._on_argument_gradient), call))

    def _look_for_hidden_autocast(self) -> None:
        """Accelerate opens autocast inside a replaced ``forward``, so only a child can see it."""
        opened = self._open
        if opened.may_hide_autocast and opened.call and (saved := opened.call.saved):
            saved["autocast"] = autocast_dtype(saved["device"])
            saved["is_autocast_in_forward"], opened.may_hide_autocast = True, False

    def after_call(self, module: nn.Module, args: Any, result: Any) -> None:
        """Check an outermost call's outputs, and hook them. ``result`` is None after an error."""
        call, argument_nodes = self._open.call, self._open.argument_nodes
        if self._open.module is not module:
            return
        self._open.close()
        if call is None or call.saved is None:
            return
        tensors = tensors_by_path(result)
        self._has_float16_autocast |= call.saved["autocast"] is torch.float16
        if not _TRACKER.is_bw:
            checked = [(path, each) for path, each in tensors.items() if can_check(each)]
            self._unread += [_UnreadOutput(call.saved, path, peak(x)) for path, x in checked]
            if result is None or not self._call_counter.expects_another():
                self._check()
        if self.is_active:
            on_gradient = functools.partial(Hook(self._on_gradient), call)
            hook_outputs(tensors, argument_nodes, on_gradient, f"pn.torch.watch {id(self)}")

    def open_pass(self) -> BackwardPass:
        """Return the backward pass that is under way, or else note that a new one starts."""
        if self._pass is None:
            self._hooks.refresh()
            self._pass = self._steps.begin_pass()
            self._hooks.on_gradient.totals = self._pass.totals
            self._call_counter.note_backward_pass()
        return self._pass

    def _on_gradient(self, call: Call, path: str, part: Part, gradient: Any) -> None:
        if call.saved is None or gradient is None:
            return
        noted = self.open_pass().calls.get(call)
        if noted is not None and path in noted["gradients"]:
            if part is Part.FALLBACK:
                return
            self._check()  # A second backward pass through the same graph has begun.
        calls = self.open_pass().calls
        if call not in calls:
            calls[call] = {**call.saved, "gradients": {}, "inner_gradients": {}}
            self._used_calls.append(call)
        if part is Part.INNER:
            calls[call]["inner_gradients"].setdefault(path, []).append(gradient)
        else:
            calls[call]["gradients"][path] = gradient

    def _on_argument_gradient(self, call: Call, gradient: Any) -> None:
        if self._pass is not None and call in self._pass.calls:
            self._pass.argument_gradients.append((self._pass.calls[call], gradient))

    def _check(self, reduced: list[torch.Tensor] | None = None) -> None:
        """Read all the scalars that are waiting. ``reduced`` are gradients that all ranks share."""
        outputs, finished = self._unread, self._pass or BackwardPass()
        self._unread, self._pass, self._hooks.on_gradient.totals = [], None, None
        before = [] if finished.total_before is None else [finished.total_before]
        groups = [x.peak for x in outputs], before, [*finished.totals.values()], reduced or []
        values = iter(read([scalar for group in groups for scalar in group]))
        peaks, total_before, totals, shared = ([next(values) for _ in group] for group in groups)

        for output, value in zip(outputs, peaks, strict=True):
            if not math.isfinite(value):
                self._save(Failure(self._steps.step_of_forward_pass(), [output.call], output.path))
                return
        if finished.totals:
            names = map(self._hooks.weight_names.get, finished.totals)
            by_name = {name: x for name, x in zip(names, totals, strict=True) if name is not None}
            self._steps.end_pass(finished, by_name, total_before == [0], _rank().count > 1)
        if self._steps.first_bad is None and not all(map(math.isfinite, shared)):
            self._steps.first_bad = finished.as_failure(self._steps.count, None)
        self._save_if_stuck()

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Check the gradients that an optimizer is about to use."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._before_update(optimizer)
        check = functools.partial(OptimizerHook(self._before_update), optimizer)
        checked = functools.partial(_call_and_then, closure, check)  # It runs the backward pass.
        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked}

    def _before_update(self, optimizer: Any) -> None:
        own = self._names_in(optimizer)
        self._optimized |= own
        self._is_own_step = not _TRACKER.is_bw and bool(own or not self._optimized)
        if not self._is_own_step:
            return
        has_unseen_pass = self._pass is not None and not self._pass.calls
        if own and (has_unseen_pass or not self._has_seen_a_call):
            self._say_once(_NO_CALL_SEEN)
        self._hooks.refresh()
        is_shared = self._pass is not None and _rank().count > 1
        self._check([total(each) for each in self._gradients_of(own)] if is_shared else None)
        failure = self._steps.first_bad
        # A fused optimizer is called even for a step that its scaler skips.
        self._is_skipping = bool(failure) and getattr(optimizer, "found_inf", None) is not None
        if failure and not self._is_skipping:
            # Another optimizer's bad gradients count now, before this one changes the weights.
            # In float16 they do not, since a scaler may skip that optimizer alone.
            used = own if self._has_float16_autocast else self._optimized
            if any(map(is_nonfinite, self._gradients_of(used))):
                self._save(failure)

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Count a step of one of the model's optimizers."""
        if self._is_own_step:
            self._steps.end_step(self._is_skipping)
            self._save_if_stuck()

    def _names_in(self, optimizer: Any) -> set[str]:
        names, groups = self._hooks.weight_names, optimizer.param_groups
        return {names[id(x)] for group in groups for x in group["params"] if id(x) in names}

    def _gradients_of(self, names: set[str]) -> list[torch.Tensor]:
        gradients = [getattr(self._hooks.weights.get(name), "grad", None) for name in names]
        return [each for each in gradients if each is not None]

    def _save_if_stuck(self) -> None:
        if failure := self._steps.stuck_since():
            self._save(failure, f"It is the first of {MAX_SKIPS} steps in a row that were skipped.")

    def _save(self, failure: Failure, remark: str = "") -> None:
        self._stop()
        path, message = _rank().own_path(self._path), f"Step {failure.step} failed."
        try:
            step = describe_step(self._hooks.model, failure, self._placeholders, remark)
            message = step["message"]
            write_step(path, step)
        except Exception as error:
            reraise_if_from_signal(error)
            self._say_once(f"{message}\nThe step could not be saved to {path}: {error}")
        else:
            use = "for pn.torch.replay" if failure.calls else "but none of its calls was seen"
            self._say_once(f"{message}\nThe step is saved in {path}, {use}.")

    def _stop(self) -> None:
        self.is_active = False
        self._hooks.remove_from_model()
        self._hooks.on_gradient.totals = None
        self._steps, self._pass, self._unread = Steps({}), None, []
        self._open, self._used_calls = _OpenCall(), []

    def report_error(self, error: Exception) -> None:
        """Say that a hook has failed, once for each kind of error. The watch goes on."""
        if type(error).__name__ not in self._said:
            self._said.add(type(error).__name__)
            self._say_once(f"A call could not be watched. {type(error).__name__}: {error}")

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            with contextlib.suppress(OSError, ValueError):  # The run must survive a closed stderr.
                print(f"pn.torch.watch: {message}", file=sys.stderr, flush=True)


def _call_and_then(closure: Callable[[], Any], check: Callable[[], Any]) -> Any:
    loss = closure()
    check()
    return loss


def _rank() -> Rank:
    rank = Rank()
    rank.read_process_group()
    return rank
