"""Stage 2: inside ``autocast``, cast the floating inputs, and quantise those of layers."""

from ops.args import MAIN_GROUP
from ops.device import CPU, META
from ops.dtype import FLOAT8, Float, Kind, Number, accepts, float32
from ops.errors import DispatchValueError
from ops.recipes import Quantization, Role
from pynative.layer_recipes import Product
from pynative.run_info import Cast, FrontendOpRunInfo, Operand
from pynative.settings import AutocastPolicy, Settings
from pynative.storage import ExternalMemory
from pynative.tensor import Parameter


def mixed_precision(info: FrontendOpRunInfo, settings: Settings) -> None:
    """Cast every real floating tensor by the op's rule. Ints, complex and weak scalars stay.

    MindSpore's ``SetTensorMixPrecisionCast``.
    """
    policy, pattern = settings.autocast, settings.keep_float32_match
    if policy is not None and info.attrs.get("dtype") is None:
        for operand in info.operands:
            _cast_operand(info, operand, policy, pattern)
        if may_be_quantized(info, settings):
            _quantize(info, settings)


def may_be_quantized(info: FrontendOpRunInfo, settings: Settings) -> bool:
    """Whether a call is a product by a matrix, under a recipe.

    The decision then depends on the scope and on whether the matrix is a Parameter. No key holds
    those, so no plan is kept.
    """
    policy = settings.autocast
    if policy is None or (policy.recipes is None and policy.product is None):
        return False
    return info.op_name in ("linear", "matmul") and info.operands[1].given.ndim == 2


def layer_product(info: FrontendOpRunInfo, settings: Settings) -> Product | None:
    """The recipe of such a call, if it is a layer that the policy quantises."""
    policy, (x, weight, *_) = settings.autocast, info.operands
    assert policy is not None
    is_real = all(each.spec.dtype.category < Kind.COMPLEX for each in info.operands)
    if not is_real or not isinstance(weight.spec.dtype, Float) or x.spec.ndim == 0:
        return None
    if policy.recipes is None:
        return policy.product
    if info.op_name == "matmul" and getattr(weight.value, "_storage", None) is None:
        return None
    is_kept = settings.keep_float32_match is not None
    is_low = policy.rules.get(info.op_name, "low") == "low"
    return policy.recipes.for_layer(settings.scope, is_kept or not is_low)


def _quantize(info: FrontendOpRunInfo, settings: Settings) -> None:
    product, policy = layer_product(info, settings), settings.autocast
    if product is None or (policy and policy.recipes and policy.recipes.probe):
        return
    if others := {each.given.device for each in info.operands} - {CPU, META}:
        raise DispatchValueError(f"a recipe runs only on the CPU, and not on {others.pop()}.")
    left, right, *_ = info.operands
    last_axis = -1 if left.spec.ndim is None else left.spec.ndim - 1
    add_quantization(info, left, product, product.left, last_axis)
    add_quantization(info, right, product, product.right, int(info.op_name == "linear"))


def add_quantization(
    info: FrontendOpRunInfo, operand: Operand, product: Product, role: Role, axis: int
) -> None:
    """Decide that a recipe rounds one factor of a product, along the axis that is summed over."""
    target = Quantization(product.recipe, role, axis)
    by = "" if product.pattern == "*" else f", as the scope matches {product.pattern!r}"
    reason = f"{_parameter_label(operand)}{target.describe()}{by}"
    info.casts.append(Cast("mixed_precision", operand.name, operand.spec.dtype, target, reason))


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
    is_whole = isinstance(operand.value, Parameter) or type(storage.owner) is ExternalMemory
    return f"{name}, " if is_whole else f"a view of {name}, "
