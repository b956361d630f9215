"""``pn.autocast`` over torch's ops: the casts that CUDA's autocast would make, on the CPU."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ops.dtype import HALVES, Number, float16, float32
from ops.errors import DispatchValueError
from pynative.events import Cleanups
from pynative.patterns import match_scope
from pynative.pipeline.mixed_precision import decide
from pynative.settings import AutocastPolicy
from pynative.torch import amp, lists, private
from pynative.torch.autocast_key import KEY, cuda_autocast_ops, name_in_rules
from pynative.torch.cuda_marks import any_marked
from pynative.torch.definitions import Schema
from pynative.torch.recipes import QuantizedProduct, RunProduct, Weights, call_layer, find_layer
from pynative.torch.sites import OpSite
from pynative.torch.storages import CASTABLE, OUR_DTYPES, TORCH_DTYPES, tensors_in
from pynative.tree import tree_map_with_path

_OUR_KEY = private.KeySet(KEY)
_OUR_KEY_AND_CPU_KEY = _OUR_KEY.add(private.Key.AutocastCPU)
_AUTOCAST_KEYS = (KEY, private.Key.AutocastCPU, private.Key.AutocastCUDA)
_TORCHS_POLICIES = {theirs: AutocastPolicy(ours) for theirs, ours in OUR_DTYPES.items()}

MakeCast = Callable[[torch.Tensor, Any, str, str], torch.Tensor]
"""A function of a tensor, a torch dtype, the argument's name and the reason for the cast."""


def set_torch_flags(policy: AutocastPolicy | None, cleanups: Cleanups) -> None:
    """Open torch's autocast, so that a model can query autocast and turn it off."""
    dtype = TORCH_DTYPES[policy.dtype] if policy is not None and policy.dtype in HALVES else None
    for device in amp.DEVICES:
        cleanups.append(functools.partial(amp.set_flags, *amp.flags_of(device)))
        amp.set_flags(device, dtype is not None, dtype or torch.get_autocast_dtype(device))
    cleanups.append(functools.partial(_leave_nesting, nesting_depth()))
    torch.autocast_increment_nesting()


def nesting_depth() -> int:
    """Return how many autocasts torch counts as open. Torch has no getter for this."""
    steps = (torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
    return int(list(map(operator.call, steps))[1])  # No interrupt can come between the two.


def _leave_nesting(depth: int) -> None:
    while nesting_depth() > depth:
        torch.autocast_decrement_nesting()
    if depth == 0:
        torch.clear_autocast_cache()


def call_with_casts(
    schema: Schema,
    args: Any,
    kwargs: dict[str, Any],
    make_cast: MakeCast,
    run_product: RunProduct,
    weights: Weights,
    site: OpSite,
    policy_depth: int,
    emulates_cuda: bool,
) -> Any:
    """Call an op that has reached the bridge's dispatch key, casting its inputs as needed.

    CUDA's autocast applies to every tensor under ``pn.autocast``, and otherwise to the tensors on
    the emulated device. ``policy_depth`` is the ``nesting_depth`` of the open ``pn.autocast``.
    """
    func = schema.func
    floats = [each for each in tensors_in([*args, *kwargs.values()]) if each.is_floating_point()]
    is_on_cuda = site.policy is not None or (emulates_cuda and any_marked(floats))
    if not is_on_cuda or not all(each.is_cpu for each in floats):
        return call_without_casts(schema, args, kwargs)
    policy = site.policy or _TORCHS_POLICIES[torch.get_autocast_dtype("cuda")]
    is_on = _is_on(site, policy_depth)
    if not schema.stem:
        with private.excluding(_OUR_KEY_AND_CPU_KEY if is_on else _OUR_KEY):
            has_rule = is_on and policy.dtype is not float32
            call = private.call_cuda_autocast_kernel if has_rule else _call
            return call(func, args, kwargs)
    dtype, reason = None, ""
    if is_on and not _names_dtype(schema, args, kwargs):
        dtype, reason = _dtype_for(schema, policy, site.scope, floats)
    if dtype is None and schema.is_composite and schema not in cuda_autocast_ops():
        return private.decompose(func, args, kwargs)  # Each inner op comes here in turn.

    is_forward = site.op_grad_info is None and site.optimizer is None
    if policy.recipes and is_forward and (layer := find_layer(schema, args, kwargs, weights)):
        is_low = policy.rules.get(name_in_rules(schema, policy), "low") == "low"
        is_kept = bool(site.scope and match_scope(policy.keep_float32, site.scope))
        product = policy.recipes.for_layer(site.scope, is_kept or not is_low, is_on)
        if product and dtype:
            quantized = QuantizedProduct(product, dtype, reason, policy.recipes, layer.parameter)
            with without_autocast():
                if policy.recipes.probe is not None:
                    return policy.recipes.probe(site.scope, layer, quantized)
                return call_layer(layer, quantized, run_product)

    def cast(value: Any, name: str) -> Any:
        is_castable = isinstance(value, torch.Tensor) and value.dtype in CASTABLE
        if is_castable and value.dtype is not target:
            return make_cast(value, target, name, reason)
        return value

    with without_autocast():
        if dtype is not None:
            target = TORCH_DTYPES[dtype]
            positional = zip(args, schema.positions, strict=False)
            args = [tree_map_with_path(cast, x, name) for x, name in positional]
            kwargs = {name: tree_map_with_path(cast, x, name) for name, x in kwargs.items()}
        return func(*args, **kwargs)


def without_autocast() -> Any:
    """Return a context in which neither the bridge nor the CPU's autocast casts an op's inputs."""
    return private.excluding(_OUR_KEY_AND_CPU_KEY)


def call_without_casts(schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an op as if it had not reached the bridge's dispatch key."""
    with private.excluding(_OUR_KEY):
        return schema.func(*args, **kwargs)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _is_on(site: OpSite, policy_depth: int) -> bool:
    """In a backward pass or an optimizer, only the program's own autocast counts."""
    is_forward = site.op_grad_info is None and site.optimizer is None
    if site.policy is not None and site.policy.dtype is float32:
        return is_forward
    may_cast = site.policy is None or is_forward or nesting_depth() > policy_depth
    return may_cast and bool(torch.is_autocast_enabled("cuda"))


def _names_dtype(schema: Schema, args: Any, kwargs: dict[str, Any]) -> bool:
    position = schema.positions.get("dtype")
    return position is not None and schema.bind(args, kwargs)[position] is not None


def _dtype_for(
    schema: Schema, policy: AutocastPolicy, scope: str, floats: list[torch.Tensor]
) -> tuple[Number | None, str]:
    """Return the dtype to cast the op's inputs to, if any, and the reason."""
    is_listed = schema in cuda_autocast_ops()
    rule = lists.AUTOCAST_RULES.get(schema.stem, "follow") if is_listed else "follow"
    pattern = match_scope(policy.keep_float32, scope) if scope else None
    dtype, reason = decide(name_in_rules(schema, policy), rule, None, policy, pattern)
    is_low = dtype in HALVES or (policy.dtype is float32 and rule == "low")
    if is_low and torch.is_autocast_enabled("cuda"):  # The program's own autocast may have chosen.
        dtype = OUR_DTYPES[torch.get_autocast_dtype("cuda")]
    if dtype in HALVES and schema.stem in lists.RECURRENT:
        return float16, f"cuDNN's autocast always runs {schema.name} in float16"
    if schema.stem == lists.BANNED and dtype is None:
        raise DispatchValueError(
            f"{schema.name}: CUDA's autocast rejects this op, whose gradient leaves float16's "
            "range.\nUse binary_cross_entropy_with_logits, or BCEWithLogitsLoss."
        )
    dtypes = {each.dtype for each in floats}
    if dtype is None and is_listed and torch.float32 in dtypes:
        return float32, f"{schema.name} runs in the widest dtype of its inputs under autocast"
    return dtype, reason


def run_under_autocast(kernel: Callable[[], Any]) -> Any:
    """Run a kernel with autocast back on, since torch turns it off inside a dispatch mode."""
    with private.with_callers_keys():
        keys = [each for each in _AUTOCAST_KEYS if not private.is_excluded(each)]
    try:
        for key in keys:
            private.set_excluded(key, False)
        return kernel()
    finally:
        for key in keys:
            private.set_excluded(key, True)
