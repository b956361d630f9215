"""The fix that a report suggests: the most local change that removes its culprit."""

import math
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from ops.dtype import FLOAT8, FLOATS, float16
from pynative.grad.scaling import FLOOR
from pynative.patterns import match_scope
from pynative.precision.findings import Finding, Kind, Origin, format_number
from pynative.precision.gradients import Scales
from pynative.precision.grouping import Group, exact_patterns
from pynative.precision.ranges import OPTIMIZER_PREFIX, Range
from pynative.scopes import autocast
from pynative.settings import AutocastPolicy

_MASTER_WEIGHTS = "Keep the weights in float32, and run the forward pass under torch.autocast."
_NO_WAY_BACK = "Casting it back afterwards does not restore the values that were rounded."


class CommandOptions(NamedTuple):
    """The options of ``pynative audit``. A script's user has no function to give to a tool."""

    keep_float32: tuple[str, ...]
    has_autocast: bool


class Circumstances(NamedTuple):
    """The attributes of a ``Report`` that its fix depends on."""

    findings: tuple[Finding, ...]
    policy: AutocastPolicy | None
    scopes: tuple[str, ...]
    scales: Scales | None
    loss_scale: float | None
    gradient_error: float | None
    has_16_bit_weights: bool
    ranges: tuple[Range, ...]
    unmatched: tuple[str, ...]
    command: CommandOptions | None


def fix_for(report: Circumstances, group: Group) -> str:
    """Return the text that follows ``Fix:``."""
    culprit = group.first
    if culprit.is_cpu_only:
        return (
            "if the code will run on a GPU, audit it inside pn.torch.emulate_cuda(), or with "
            "--cuda.\n  If it will run on a CPU, compute this op in float32."
        )
    if fix := _fix_by_origin(culprit):
        return fix
    if report.loss_scale is not None:
        return _scale_the_loss(report)
    if culprit.dtype in FLOAT8 and culprit.kind is not Kind.INACCURATE:
        most = format_number(FLOATS[culprit.dtype].max)
        return f"scale these values before the cast, so that the largest is just under {most}."
    if culprit.scope.startswith(OPTIMIZER_PREFIX):
        if not report.has_16_bit_weights:
            return "this optimizer chooses 16 bits for itself. See whether it has a float32 option."
        return f"{_explain_optimizer(report, culprit)}\n  {_MASTER_WEIGHTS}"
    if culprit.is_spread:
        spread = "the error is spread over many ops, and this line only adds the most."
        if report.has_16_bit_weights and culprit.is_torchs:
            return f"{spread}\n  To narrow it down, {_load_in_float32(report)}"
        if report.command is not None:
            return f"{spread}\n  Try --keep-float32 on this line's module, and then on larger ones."
        return f"{spread}\n  pn.tune_autocast finds the least to keep in float32."
    if culprit.epsilon is not None:
        return f"{_raise_epsilon(culprit)}, or compute this line in float32."
    if culprit.is_torchs:
        return _fix_for_torch(report, group)
    if report.policy is None or culprit.origin is Origin.CAST or culprit.is_write:
        return "hold these values in float32, with pn.astype(x, pn.float32) before this line."
    if report.command is not None and report.command.has_autocast:
        in_script = "compute this line on float32 values, inside pn.autocast(None)."
        return _fix_by_option(report, _scopes_of(group)) or in_script
    return f"{_fixed_policy(report, group)}{_later_ops_note(report)}"


def unmatched_note(pattern: str, scopes: Iterable[str], is_option: bool) -> str:
    """Return the line that says that a ``keep_float32`` pattern covered none of the scopes."""
    quoted, inner = shlex.quote if is_option else repr, f"*.{pattern}"
    would_match = any(match_scope((inner,), scope) for scope in scopes)
    hint = f" A pattern starts at the outermost scope: try {quoted(inner)}." if would_match else ""
    what = "--keep-float32" if is_option else "the keep_float32 pattern"
    return f"Note: {what} {quoted(pattern)} matched nothing.{hint}"


def _load_in_float32(report: Circumstances) -> str:
    then = "pn.tune_autocast(model, ...) then finds the modules to keep in float32."
    if report.command is not None:
        then = "The audit then names the modules for --keep-float32."
    return f"load the model in float32, and run it under torch.autocast. {then}"


def _scopes_of(group: Group) -> list[str]:
    return list(dict.fromkeys(each.scope for each in group.findings))


def _fix_by_option(report: Circumstances, scopes: list[str]) -> str | None:
    """Return the options that also keep these scopes in float32, if options can add anything."""
    if report.command is None:
        return None
    given = tuple(each for each in report.command.keep_float32 if each not in report.unmatched)
    if not all(scopes) or all(match_scope(given, each) for each in scopes):
        return None
    added = exact_patterns(scopes, report.scopes)
    patterns = [*(each for each in given if not match_scope(added, each)), *added]
    options = " ".join(f"--keep-float32 {shlex.quote(each)}" for each in patterns)
    return f"run it again with {options}{_later_ops_note(report)}"


def _scope_whose_output_fits(report: Circumstances, culprit: Finding) -> str:
    """Return the innermost scope around a finding whose last result fits the dtype, or "".

    In a model that was cast, the output of a module that is kept in float32 is cast back.
    """
    scope, limits = culprit.scope, FLOATS[culprit.dtype]
    later: dict[int, Range] = {}
    for each in report.ranges:
        if each.serial >= culprit.serial and each.arg is None:
            later.setdefault(each.serial, each)  # A norm's further results are its statistics.
    while scope:
        most = math.inf
        for each in later.values():
            if not f"{each.scope}.".startswith(f"{scope}."):
                break
            most = each.most
        if limits.smallest_normal <= most <= limits.max:
            break
        scope = scope.rpartition(".")[0]
    return scope


def _raise_epsilon(culprit: Finding) -> str:
    least = format_number(FLOATS[culprit.dtype].smallest_normal)
    return f"raise the epsilon from {culprit.epsilon:g} to {least} or more"


def _fix_by_origin(culprit: Finding) -> str | None:
    match culprit.origin:
        case Origin.NOT_PRECISION if culprit.arg:
            return "find where this input got its NaN. A wider dtype will not help."
        case Origin.NOT_PRECISION:
            return "keep this op's inputs in its domain. A wider dtype will not help."
        case Origin.DRAW:
            return "draw these numbers in float32, and cast only what is computed from them."
        case Origin.ACCUMULATION:
            return f"sum the gradients in float32.\n  {_MASTER_WEIGHTS}"
        case Origin.STORED:
            return (
                f"leave {culprit.operand} in float32 when the model is cast. In a norm layer, "
                f"leave the whole layer.\n  {_NO_WAY_BACK}"
            )
    return None


def _later_ops_note(report: Circumstances) -> str:
    if report.command is not None:
        return "\n  Later ops may then fail in turn, and the next audit names them."
    proviso = "" if report.gradient_error is None else " if the function returns the gradients"
    return f"\n  Later ops may then fail in turn: pn.tune_autocast finds them all{proviso}."


def _fixed_policy(report: Circumstances, group: Group) -> autocast:
    """Return the current autocast, with the culprit's scopes (or else its op) kept in float32."""
    policy, culprit = report.policy, group.first
    rules, keep = (dict(policy.rules), list(policy.keep_float32)) if policy else ({}, [])
    if culprit.scope:
        keep += exact_patterns(_scopes_of(group), report.scopes)
    else:
        rules[(culprit.op_grad_info or culprit).op_name] = "float32"
    dtype, level = (policy.dtype, policy.level) if policy else (culprit.dtype, "auto")
    recipe = policy.recipe if policy else None
    return autocast(dtype, level=level, rules=rules, keep_float32=keep, recipe=recipe)


def _scale_the_loss(report: Circumstances) -> str:
    assert report.scales is not None
    least, most, best = *report.scales, report.scales.best
    safe = f"From 2**{least} to 2**{most} is safe."
    if least > most:
        safe = "A larger scale overflows, and at this scale the smallest gradients lose digits."
    advice = f"multiply the loss by 2**{best}, and divide the gradients by it. {safe}"
    then = "If you already use a scaler, multiply its init_scale."
    if not report.findings[-1].is_torchs:
        if 2.0**best < FLOOR:
            return advice
        return f"{advice}\n  pn.LossScaler(init_scale=2.0**{best}) does that. {then}"
    if report.has_16_bit_weights:
        return f"{advice}\n  {_MASTER_WEIGHTS} torch.amp.GradScaler needs that."
    if best < 0:
        return (
            f"{advice}\n  A torch.amp.GradScaler skips such steps, and lowers its scale by itself. "
            "To start at the safe scale, multiply its init_scale."
        )
    return f"{advice}\n  torch.amp.GradScaler(device, init_scale=2.0**{best}) does that. {then}"


def _fix_for_torch(report: Circumstances, group: Group) -> str:
    culprit = group.first
    if culprit.origin is Origin.CAST and not culprit.op_grad_info and not culprit.scope:
        return "keep these values in float32: drop this cast, or move it after their last use."
    if culprit.is_write and not culprit.state_name:
        return "store the tensor that this line writes in float32."
    if report.has_16_bit_weights:
        is_update = culprit.is_write and culprit.kind is Kind.INACCURATE
        if is_update and culprit.state_name and "batch_norm" not in culprit.op_name:
            return f"this update is too small for {culprit.dtype} weights.\n  {_MASTER_WEIGHTS}"
        if fix := _fix_cast_model_by_option(report, group):
            return fix
        if culprit.state_name:
            owner = culprit.state_name.rpartition(".")[0]
            layer = f"the layer {owner!r}" if owner else "this layer"
            return (
                f"leave {layer} in float32 when the model is cast, and give it float32 inputs.\n"
                f"  {_NO_WAY_BACK}\n  If other lines then fail, {_load_in_float32(report)}"
            )
        if culprit.origin is Origin.CAST:
            local = "keep these values in float32: drop this cast, or move it to a later line"
        else:
            local = "compute this line in float32: call .float() on its 16-bit operands"
        return (
            f"{local}. Cast back only where {culprit.dtype} can hold the values.\n"
            f"  If other lines then fail, {_load_in_float32(report)}"
        )
    by_hand = "compute this line on float32 tensors, outside any torch.autocast."
    if not culprit.scope or (culprit.origin is Origin.CAST and not culprit.op_grad_info):
        return by_hand
    if report.command is not None:
        return _fix_by_option(report, _scopes_of(group)) or by_hand
    fixed = _fixed_policy(report, group)
    fixed.level, fixed.rules = "auto", {}
    advice = f"pn.torch.apply(model, {fixed}), and then torch.autocast as usual."
    return advice + _later_ops_note(report)


def _fix_cast_model_by_option(report: Circumstances, group: Group) -> str | None:
    if report.command is None or group.first.op_grad_info or group.first.is_write:
        return None
    scope = _scope_whose_output_fits(report, group.first)
    depth = scope.count(".") + 1
    siblings = [".".join(each.split(".")[:depth]) for each in _scopes_of(group)]
    return _fix_by_option(report, list(dict.fromkeys(siblings))) if scope else None


def _explain_optimizer(report: Circumstances, culprit: Finding) -> str:
    name, dtype = culprit.scope.removeprefix(OPTIMIZER_PREFIX), culprit.dtype
    found = [each for each in report.findings if each.scope == culprit.scope]
    vanished = " ".join(each.op_name for each in found if each.kind is Kind.UNDERFLOW)
    if dtype is float16 and ("addcmul" in vanished or "fused_adam" in vanished):
        return (
            f"{name}'s second moment, the square of a gradient, vanishes in float16. So does an "
            "epsilon (eps) under 3e-08, and the update divides by what is left."
        )
    if culprit.epsilon is not None:
        return f"{name}'s epsilon vanishes in {dtype}: {_raise_epsilon(culprit)}."
    if culprit.kind is Kind.INACCURATE:
        return f"{name}'s updates are too small for {dtype} weights, and round away."
    return f"{name}'s state does not fit {dtype}."
