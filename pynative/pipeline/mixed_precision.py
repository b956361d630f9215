"""Stage 2: inside ``autocast``, cast the floating inputs."""

from ops.args import MAIN_GROUP
from ops.dtype import FLOAT8, Float, Number, accepts, float32
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.settings import AutocastPolicy, Settings
from pynative.tensor import Parameter


def mixed_precision(info: FrontendOpRunInfo, settings: Settings) -> None:
    """Cast every real floating tensor by the op's rule. Ints, complex and weak scalars stay.

    MindSpore's ``SetTensorMixPrecisionCast``.
    """
    policy, kept_by = settings.autocast, settings.kept_by
    if policy is not None and info.attrs.get("dtype") is None:
        for operand in info.operands:
            _cast_operand(info, operand, policy, kept_by)


def _cast_operand(
    info: FrontendOpRunInfo, operand: Operand, policy: AutocastPolicy, kept_by: str | None
) -> None:
    """MindSpore's ``DoParamMixPrecisionCast``, and its ``DoParamMixPrecisionCastTuple``."""
    op, spec, rule = info.op_def, operand.spec, operand.input_rule
    shares_memory = rule.write or (op.view and operand is info.bound[0])
    if spec.weak or shares_memory or not isinstance(spec.dtype, Float) or spec.dtype in FLOAT8:
        return
    dtype, reason = decide(op.name, op.autocast, rule.autocast, policy, kept_by)
    if dtype is None or dtype is spec.dtype or not accepts(rule.dtypes, dtype):
        return
    if rule.group != MAIN_GROUP or accepts(op.dtypes, dtype):
        info.cast(operand, "mixed_precision", dtype, _whose(operand) + reason)


def decide(
    name: str, ops_rule: str, own_rule: str | None, policy: AutocastPolicy, kept_by: str | None
) -> tuple[Number | None, str]:
    """The dtype to cast to, if any, and why. The more specific a setting, the more it counts."""
    asked = None if own_rule else policy.rules.get(name)
    rule = own_rule or asked or ops_rule
    if rule == "never":
        return None, ""
    if kept_by is not None:
        return float32, f"the scope matches keep_float32 {kept_by!r}"
    if policy.level == "all" and not (own_rule or asked):
        return policy.dtype, "every op runs low at level 'all'"
    by = "by the rules given to autocast" if asked else "under autocast"
    if rule == "low":
        return policy.dtype, f"{name} runs low {by}"
    if rule == "float32":
        return float32, f"{name} runs in float32 {by}"
    return None, ""


def _whose(operand: Operand) -> str:
    storage = getattr(operand.value, "_storage", None)
    if storage is None:
        return ""
    name = "a Parameter" if storage.name is None else f"Parameter {storage.name!r}"
    return f"{name}, " if isinstance(operand.value, Parameter) else f"a view of {name}, "
