"""The fix that a report suggests for a culprit, in pynative's API or in torch's."""

from ops.dtype import FLOAT8, FLOATS, float16
from pynative.grad.scaling import FLOOR
from pynative.precision.findings import Finding, Kind, format_number
from pynative.precision.grouping import Group
from pynative.precision.patterns import exact_patterns
from pynative.precision.verdict import Verdict
from pynative.scopes import autocast

OPTIMIZERS = "torch.optim."
_MASTER_WEIGHTS = "Keep the weights in float32, and run the forward pass under torch.autocast."


def fix_for(report: Verdict, group: Group) -> str:
    """Return the text that follows ``Fix:``."""
    if report.loss_scale is not None:
        return _scale_the_loss(report)
    if group.first.dtype in FLOAT8 and group.first.kind is not Kind.INACCURATE:
        most = format_number(FLOATS[group.first.dtype].max)
        return f"scale these values before the cast, so that the largest is just under {most}."
    if group.first.is_torchs:
        return _fix_for_torch(report, group)
    name = group.first.op_name
    is_stored = name in ("astype", "asarray", "setitem") or name.startswith("assign")
    if report.policy is None or is_stored:
        return "hold these values in float32, with pn.astype(x, pn.float32) before this line."
    return f"{_fixed_policy(report, group)}{_later_ops_note(report)}"


def _later_ops_note(report: Verdict) -> str:
    proviso = "" if report.gradient_error is None else " if the function returns the gradients"
    return f"\n  Later ops may then fail in turn: pn.tune_autocast finds them all{proviso}."


def _fixed_policy(report: Verdict, group: Group) -> autocast:
    """Return the current autocast, with the culprit's scopes (or else its op) kept in float32."""
    policy, culprit = report.policy, group.first
    rules, keep = (dict(policy.rules), list(policy.keep_float32)) if policy else ({}, [])
    if culprit.scope:
        keep += exact_patterns(list(dict.fromkeys(x.scope for x in group.findings)), report.scopes)
    else:
        rules[(culprit.op_grad_info or culprit).op_name] = "float32"
    dtype, level = (policy.dtype, policy.level) if policy else (culprit.dtype, "auto")
    return autocast(dtype, level=level, rules=rules, keep_float32=keep)


def _scale_the_loss(report: Verdict) -> str:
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


def _fix_for_torch(report: Verdict, group: Group) -> str:
    culprit = group.first
    if culprit.scope.startswith(OPTIMIZERS):
        if not report.has_16_bit_weights:
            return "this optimizer chooses 16 bits for itself. See whether it has a float32 option."
        return f"{_explain_optimizer(report, culprit)}\n  {_MASTER_WEIGHTS}"
    if report.has_16_bit_weights:
        return (
            "load the model in float32, and run it under torch.autocast.\n"
            "  pn.tune_autocast(model, ...) then finds the modules to keep in float32."
        )
    if not culprit.scope or (culprit.op_name == "aten._to_copy" and not culprit.op_grad_info):
        return "compute this line on float32 tensors, with any torch.autocast turned off."
    fixed = _fixed_policy(report, group)
    fixed.level, fixed.rules = "auto", {}
    advice = f"pn.torch.apply(model, {fixed}), and then torch.autocast as usual."
    return advice + _later_ops_note(report)


def _explain_optimizer(report: Verdict, culprit: Finding) -> str:
    found = [each for each in report.findings if each.scope == culprit.scope]
    name, dtype = culprit.scope.removeprefix(OPTIMIZERS), culprit.dtype
    vanished = " ".join(each.op_name for each in found if each.kind is Kind.UNDERFLOW)
    if dtype is float16 and ("addcmul" in vanished or "fused_adam" in vanished):
        return (
            f"{name}'s second moment, the square of a gradient, vanishes in float16. So does an "
            "epsilon (eps) under 3e-08, and the update divides by what is left."
        )
    if culprit.kind is Kind.INACCURATE:
        return f"{name}'s updates are too small for {dtype} weights, and round away."
    return f"{name}'s state does not fit {dtype}."
