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
    policy, pattern = settings.autocast, settings.keep_float32_match
    if policy is not None and info.attrs.get("dtype") is None:
        for operand in info.operands:
            _cast_operand(info, operand, policy, pattern)


def _cast_operand(
    info: FrontendOpRunInfo, operand: Operand, policy: AutocastPolicy, pattern: str | None
) -> None:
    """MindSpore's ``DoParamMixPrecisionCast``, and its ``DoParamMixPrecisionCastTuple``."""
    op, spec, rule = info.op_def, operand.spec, operand.input_rule
    shares_memory = rule.write or (op.view and operand is info.bound[0])
    if spec.weak or shares_memory or not isinstance(spec.dtype, Float) or spec.dtype in FLOAT8:
        return
    dtype, reason = decide(op.name, op.autocast, rule.autocast, policy, pattern)
    if dtype is None or dtype is spec.dtype or not accepts(rule.dtypes, dtype):
        return
    if rule.group != MAIN_GROUP or accepts(op.dtypes, dtype):
        info.add_cast(operand, "mixed_precision", dtype, _parameter_label(operand) + reason)


def decide(
    name: str, op_rule: str, input_rule: str | None, policy: AutocastPolicy, pattern: str | None
) -> tuple[Number | None, str]:
    """The dtype to cast to, if any, and why. A more specific setting overrides a more general one.

    ``pattern`` is the ``keep_float32`` pattern that matches the scope, if there is one.
    """
    asked = None if input_rule else policy.rules.get(name)
    rule = input_rule or asked or op_rule
    if rule == "never":
        return None, ""
    if pattern is not None:
        return float32, f"the scope matches keep_float32 {pattern!r}"
    if policy.level == "all" and not (input_rule or asked):
        return policy.dtype, "every op runs low at level 'all'"
    by = "by the rules given to autocast" if asked else "under autocast"
    if rule == "low":
        return policy.dtype, f"{name} runs low {by}"
    if rule == "float32":
        return float32, f"{name} runs in float32 {by}"
    return None, ""


def _parameter_label(operand: Operand) -> str:
    storage = getattr(operand.value, "_storage", None)
    if storage is None:
        return ""
    name = "a Parameter" if storage.name is None else f"Parameter {storage.name!r}"
    return f"{name}, " if isinstance(operand.value, Parameter) else f"a view of {name}, "
