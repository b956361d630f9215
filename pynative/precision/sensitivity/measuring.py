"""One quantised pass, one clean pass and a few backward passes give every layer's share."""

import contextlib
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ops.casting import Array, without_fp_warnings
from ops.dtype import Float
from ops.errors import DispatchValueError
from pynative.context import current_settings, untraced
from pynative.debug.tables import some_of
from pynative.debug.torch_objects import as_pynative, torch_bridge
from pynative.precision.auditor import call_through
from pynative.precision.escapes import leaves
from pynative.precision.measures import values_of
from pynative.precision.progress import progress
from pynative.precision.repeating import copied_arguments, save_random_state
from pynative.precision.rollback import Rollback
from pynative.precision.sensitivity import metrics
from pynative.precision.sensitivity.left_out import LeftOut
from pynative.precision.sensitivity.probes import LayerCall, Probes
from pynative.precision.sensitivity.table import LayerShare, Sensitivity
from pynative.scopes import autocast
from pynative.scopes.base import intercepting
from pynative.tensor import Tensor

_FEWEST_SEEDS = 2
_SAMPLES = 64  # With fewer tokens than half of this, more seeds make up for them.
_LEAST_EXPLAINED = 0.05  # Of the total, by the sum of the layers' estimates.
_UNEXPLAINED = (
    "The layers' own errors explain little of the total, so the shares may mislead. The function "
    "may keep state, draw from its own generator, or make choices that the recipe changes."
)


def measure(fn: Callable[..., Any], args: Any, kwargs: Any, scope: autocast) -> Sensitivity:
    """Return the table for a function, under an autocast to float32 that has a recipe."""

    def run() -> tuple[str, list[Any]]:
        restore_random_state()
        own_args, own_kwargs = untraced(copied_arguments, "sensitivity", (args, kwargs), True)
        with torch_bridge():
            return _results_in(call_through("sensitivity", fn, own_args, own_kwargs))

    restore_random_state, probes = save_random_state(), Probes()
    try:
        with scope, _torch_gradients():
            policy = current_settings().autocast
            assert policy is not None and policy.recipes is not None
            recipes, left_out = policy.recipes, LeftOut(policy.recipes)
            recipes.warns = False
            progress("sensitivity", "the quantised pass")
            with Rollback("sensitivity", left_out.note_call):
                quantized = [each.copy() for each in map(_values, run()[1])]
            notes = [f"{each[0].upper()}{each[1:]}" for each in recipes.problems()]
            if not recipes.has_quantized:
                raise DispatchValueError(f"sensitivity: {' '.join(notes)}")
            progress("sensitivity", "the clean pass")
            recipes.probe = probes.call_torchs
            with Rollback("sensitivity"):  # The backward passes need the values as they were left.
                with probes.tape, intercepting(probes):
                    metric, results = run()
                    probes.note_results(results)
                measured = untraced(
                    without_fp_warnings, _measure, probes, metric, results, quantized
                )
    finally:
        progress("sensitivity", "")
    total, damage, is_explained = measured
    layers = _layers(probes.calls, damage)
    if not is_explained:
        notes.append(_UNEXPLAINED)
    if merged := _with_several_weights(probes.calls):
        notes.append(f"Each of these scopes has several weights in one row: {some_of(merged)}.")
    unreached = tuple(each.scope for each in layers if each.scope not in damage)
    scopes = {each.scope for each in layers}
    kept = tuple(each for each in recipes.kept if each not in scopes)
    return Sensitivity(total, metric, layers, kept, tuple(left_out.names), unreached, tuple(notes))


@contextlib.contextmanager
def _torch_gradients() -> Iterator[None]:
    """Torch's layers need a graph, whatever the caller has turned off."""
    torch: Any = sys.modules.get("torch")
    with contextlib.ExitStack() as stack:
        if torch is not None:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
        yield


def _results_in(result: Any) -> tuple[str, list[Any]]:
    """Return the metric, and the tensors that it applies to."""
    logits = (
        result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    )
    tensors = [x for x in leaves(result if logits is None else logits) if _holds_floats(x)]
    if not tensors:
        raise DispatchValueError(
            "sensitivity: fn must return floating tensors on the CPU, such as logits."
        )
    # One logit is a score. With more than three axes, as for images, the classes may be on any.
    has_classes = all(0 < each.ndim <= 3 and each.shape[-1] > 1 for each in tensors)
    return "kl" if logits is not None and has_classes else "l2", tensors


def _holds_floats(value: Any) -> bool:
    tensor = as_pynative(value)
    return isinstance(tensor, Tensor) and isinstance(tensor.dtype, Float) and tensor.size > 0


def _values(result: Any) -> Array:
    return np.atleast_1d(values_of(as_pynative(result)).astype(np.float32, copy=False))


def _measure(
    probes: Probes, metric: str, results: list[Any], quantized: list[Array]
) -> tuple[float, dict[str, Array], bool]:
    """Return the total, each scope's damage, and whether the damage explains the total."""
    clean = list(map(_values, results))
    if [each.shape for each in clean] != [each.shape for each in quantized]:
        raise DispatchValueError(
            "sensitivity: fn's results have other shapes on its second call, so they cannot be "
            "compared. Give it no cache or state that grows."
        )
    if metric == "l2":
        pairs = list(map(metrics.without_masks, clean, quantized))
        clean, quantized = [x for x, _ in pairs], [x for _, x in pairs]
        total = metrics.relative_l2(clean, quantized)
    else:
        total = sum(map(metrics.kl_divergence, clean, quantized)) / len(clean)
    if math.isnan(total):
        raise DispatchValueError(
            "sensitivity: fn's results hold an inf or a NaN, so their distance is not defined."
        )
    damage = _damage(probes, metric, results, clean)
    squares = sum(each[0] for each in damage.values())
    return total, damage, squares >= _LEAST_EXPLAINED * metrics.as_squares(metric, total, clean)


def _damage(
    probes: Probes, metric: str, results: list[Any], clean: list[Array]
) -> dict[str, Array]:
    """For each scope, the squared effects of its whole error, its weight's and its input's."""
    damage: dict[str, Array] = defaultdict(lambda: np.zeros(3))
    rng, calls = np.random.default_rng(0), probes.calls
    tokens = max((len(each.weight_error) for each in calls), default=1)
    count = max(_FEWEST_SEEDS, _SAMPLES // max(tokens, 1))
    for number in range(count):
        progress("sensitivity", f"backward pass {number + 1} of {count}")
        seeds = [
            metrics.seed_for_kl(x, rng) if metric == "kl" else metrics.random_signs(x.shape, rng)
            for x in clean
        ]
        seeds = [seed.reshape(tuple(x.shape)) for x, seed in zip(results, seeds, strict=True)]
        for call, gradient in probes.gradients(results, seeds):
            rows = gradient.reshape(call.weight_error.shape)
            weight, input = (np.vecdot(rows, x) for x in (call.weight_error, call.input_error))
            effects = np.array([weight + input, weight, input], np.float64)
            damage[call.scope] += np.square(effects).sum(1) / count
    if not damage:
        raise DispatchValueError(
            "sensitivity: no gradient flows from fn's result to any layer. Return the tensors as "
            "the model gives them, and do not detach them."
        )
    if broken := [scope for scope, each in damage.items() if not np.isfinite(each).all()]:
        raise DispatchValueError(
            f"sensitivity: the values or the gradient at {broken[-1] or 'a layer'} are not finite."
        )
    return dict(damage)


def _with_several_weights(calls: list[LayerCall]) -> list[str]:
    weights = {(each.scope, each.weight_key): None for each in calls}
    counts = Counter(scope for scope, _ in weights)
    return [scope or "(no scope)" for scope, count in counts.items() if count > 1]


def _layers(calls: list[LayerCall], damage: dict[str, Array]) -> tuple[LayerShare, ...]:
    """The calls in one scope count as one layer, since no pattern can tell them apart."""
    total = sum(each[0] for each in damage.values()) or 1.0
    sizes: dict[tuple[str, str], dict[object, int]] = defaultdict(dict)
    for call in calls:
        sizes[call.scope, call.recipe.name][call.weight_key] = call.weight_size
    layers = []
    for (scope, recipe), weights in sizes.items():
        whole, weight, input = map(float, damage.get(scope, (0, 0, 0)))
        share = whole / total
        of_weight = share * weight / (weight + input or 1)
        size = sum(weights.values())
        layers.append(
            LayerShare(
                scope, float(share), float(of_weight), float(share - of_weight), recipe, size
            )
        )
    return tuple(sorted(layers, key=lambda each: -each.share))
