"""The end of an audit: the five conditions that must all be shown for a report to be ok."""

import gc
import math
import sys
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from ops.device import CPU
from ops.dtype import Number
from ops.errors import a_or_an, listed
from pynative.debug.torch_objects import as_pynative, why_unfollowed
from pynative.layer_recipes import LayerRecipes
from pynative.precision.adapters import adapters_in_use
from pynative.precision.audited import AuditedStorage
from pynative.precision.escapes import EscapeTracker, is_opaque, outputs_of
from pynative.precision.findings import Condition
from pynative.precision.gradients import GradientTracker
from pynative.precision.measures import has_nan
from pynative.precision.state import AuditState
from pynative.precision.writes import check_writes
from pynative.run_info import Location
from pynative.tensor import Tensor


@attrs.define
class Coverage:
    """What a run was asked to test, and what it ran."""

    asked: dict[Number, None] = attrs.Factory(dict)
    """The 16-bit dtypes of the autocast around the run, and of the first one that an op ran in."""
    has_calls: bool = False
    keeps_float32: bool = False
    """Whether a policy deliberately kept some call in float32."""
    has_float16_rnn: bool = False
    """Whether autocast ran a recurrent layer, which CUDA does in float16 for either dtype."""
    has_other_products: bool = False
    """Whether a product ran in low precision outside such a layer."""
    asked_recipes: dict[LayerRecipes, None] = attrs.Factory(dict)
    recipes: dict[str, Location] = attrs.Factory(dict)
    """For each recipe that has quantised a product, the first line at which it did."""


def check_conditions(
    state: AuditState,
    coverage: Coverage,
    escapes: EscapeTracker,
    gradients: GradientTracker,
    result: Any,
    has_returned: bool,
) -> dict[str, float]:
    """Add a harmful finding or a gap for each condition that fails, and return the errors.

    1. Something was tested in low precision, in the dtype that was asked for.
    2. Every low-precision value was followed.
    3. Each result is within its tolerance of the reference run's. Ints and bools are exact.
    4. No result is NaN.
    5. No result depends on what a cast before the audit may have done to weights and buffers.

    ``AuditState.find_cause`` checks the last three for each result. Values that Python read, and
    gradients, were checked in the same way during the run.
    """
    outputs = outputs_of(result)
    escapes.finish(outputs.values())
    _check_outputs_were_followed(state, outputs.values())
    gradients.check_steps()
    errors, checked = _check_outputs(state, outputs)
    for storage in state.storages:
        if storage.is_checked_gradient:
            state.reset_shadows(storage)
    written = set(check_writes(state))
    if not checked:  # Then the tensors that no op has used count as the result.
        for cause in state.unused.values():
            state.mark_harmful(cause)
    if has_returned:
        _check_surviving_tensors(state, checked | written)
    if coverage.recipes:
        names, first = listed(coverage.recipes, "and"), next(iter(coverage.recipes.values()))
        gap = f"the error of the recipe {names} was taken as given. pn.sensitivity measures it"
        state.add_gap(first, gap, Condition.ACCURATE)
    elif reason := _why_untested(state, coverage):
        state.add_gap(state.location, reason, Condition.TESTED)
    return errors or dict(state.errors)


def _why_untested(state: AuditState, coverage: Coverage) -> str | None:
    if coverage.asked_recipes:
        names = dict.fromkeys(x for each in coverage.asked_recipes for x in each.names)
        recipe = f"the recipe {listed(names, 'and')}" if names else "the recipe"
        return f"{recipe} quantised nothing"
    if not coverage.has_calls and not state.gaps:
        hint = ". Torch's are seen inside pn.torch.wrap, or with --torch"
        reason = "no op of pynative was called, so nothing was followed"
        return reason + (hint if "torch" in sys.modules else "")
    missing = [each for each in coverage.asked if each not in state.low_dtypes]
    is_as_asked = coverage.has_float16_rnn and not coverage.has_other_products
    if state.low_dtypes and missing and not is_as_asked:
        ran = listed(map(str, state.low_dtypes), "and")
        return f"{missing[0]} was asked for, but it never ran. The program ran in {ran}"
    if state.low_dtypes or coverage.keeps_float32:
        return None
    if missing:
        return f"{missing[0]} was asked for, but autocast cast no op's inputs to it"
    hint = ". For a GPU script, use pn.torch.emulate_cuda() or --cuda" * ("torch" in sys.modules)
    return f"no op ran in 16 bits. Run it inside pn.autocast(...), or with --autocast{hint}"


def _check_outputs_were_followed(state: AuditState, outputs: Iterable[Any]) -> None:
    for leaf in outputs:
        if why := why_unfollowed(leaf):
            state.add_gap(state.location, f"the result holds {why}")
        elif is_opaque(leaf):
            reason = f"the result holds {a_or_an(type(leaf).__name__)}, which cannot be opened"
            state.add_gap(state.location, reason)


def _check_outputs(
    state: AuditState, outputs: dict[str, Any]
) -> tuple[dict[str, float], set[AuditedStorage]]:
    """Check what the function returned. Return the errors by path, and the tensors' storages."""
    errors, checked = {}, set()
    for path, leaf in outputs.items():
        leaf, name = as_pynative(leaf), "the result" if path == "result" else f"the output {path}"
        if isinstance(leaf, Tensor) and leaf.device is CPU:
            state.sync_external_writes(leaf, state.location)
            runs = state.check_output(leaf, name)
            state.check_used_gradients(runs)
            is_lost = runs.storage.may_be_skipped and not np.isfinite(runs.actual).all()
            errors[path] = math.inf if is_lost else state.measured_error(runs)
            checked.add(runs.storage)
        elif type(leaf) in (int, float) and leaf in state.numbers:
            errors[path] = state.numbers.error_of(leaf)
        elif isinstance(leaf, float | complex | np.ndarray | np.inexact):
            _check_cancellation(state, leaf, name)
            is_explained = any(each.harmful for each in state.findings) or state.unless_skipped
            if has_nan(np.asarray(leaf)) and not is_explained:
                state.add_gap(state.location, f"{name} is NaN", Condition.NO_NAN)
    return {path: math.inf if math.isnan(x) else x for path, x in errors.items()}, checked


def _check_cancellation(state: AuditState, output: Any, name: str) -> None:
    """A float that Python has computed may be a small difference of numbers that it read."""
    if type(output) is float and state.numbers.subtracted is not None:
        error, location = state.numbers.subtracted
        if error > (state.criteria.rtol or state.criteria.tolerances[state.dtype]) * abs(output):
            reason = f"Python subtracts with the number read here, whose error may spoil {name}"
            state.add_gap(location, reason, Condition.ACCURATE)


def _check_surviving_tensors(state: AuditState, checked: set[AuditedStorage]) -> None:
    """Add a gap for each wrong tensor that is still alive, as on an object or in a global."""
    created = [each for each in state.storages if each.created_at and each not in checked]
    wrong = list(filter(state.is_wrong, created))
    if wrong:
        gc.collect()
    owners = {each: each.owner() for each in wrong}
    alive = [each for each in owners.values() if each is not None]
    held = set(map(id, alive)).difference(*(each.unreachable(alive) for each in adapters_in_use()))
    reason = "a wrong tensor that was made here outlives the function, outside its result"
    for storage, owner in owners.items():
        if id(owner) in held and storage.created_at is not None:
            state.add_gap(storage.created_at, reason)
