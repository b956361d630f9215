"""The moved run: the reference run, with each value that is known only roughly moved a little.

All the 16-bit buffers share this one run. Each storage names the source of most of its change.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from ops.casting import Array
from ops.tags import Role
from pynative.precision.adapters import RerunError
from pynative.precision.audited import AuditedStorage
from pynative.precision.findings import Condition, Finding, Gap
from pynative.precision.measures import finite_difference, is_exact, norm, shapes_of
from pynative.precision.outputs import ShadowOutput
from pynative.precision.state import AuditState
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor, wrap

Run = Callable[[Callable[[Operand], Tensor], dict[Operand, float]], list[Array]]
"""Gives a call's results, from a function that supplies its tensors, and numbers to replace."""


def track_moved(
    info: FrontendOpRunInfo,
    state: AuditState,
    results: list[ShadowOutput],
    inputs: list[AuditedStorage],
    epsilons: dict[Operand, float],
    run: Run,
    in_reference_run: Callable[[Operand], Tensor],
) -> None:
    """Compute a call's results in the moved run. Do so before a write changes the reference run."""
    storages = state.storages
    if not epsilons and all(each.moved is None for each in inputs):
        return
    sources: dict[Finding | Gap | None, list[AuditedStorage]] = {}
    for each in inputs:
        if each.moved is not None:
            sources.setdefault(each.moved_by, []).append(each)
    if epsilons:
        reason = "may take a 16-bit dtype's epsilon, and with float32's the result differs"
        own_source = Gap(info.location, f"{info.op_name} {reason}", Condition.ACCURATE)
        sources.setdefault(own_source, [])

    # A whole number that is compared, or cast to an int or a bool, is a flag or a mask.
    are_exact = all(is_exact(each.actual) and not each.is_written for each in results)
    tests_values = are_exact and info.op_def.tags.role is not Role.SELECTION

    def with_moved(moved: Collection[AuditedStorage], operand: Operand) -> Tensor:
        storage = storages.find(operand.value)
        if storage is None or storage.moved is None or storage not in moved:
            return in_reference_run(operand)
        tensor = storage.view(storage.moved, operand.value)
        if not tests_values or tensor.spec.layout or is_exact(tensor._data):
            return tensor
        reference = storages.reference_values(operand.value)
        return wrap(np.where(reference == np.round(reference), reference, tensor._data))

    def trial(moved: Collection[AuditedStorage], numbers: dict[Operand, float]) -> list[Array]:
        """A run that writes no shadow."""
        return run(lambda x: storages.widened(with_moved(moved, x), x.input_rule.write), numbers)

    source = next(reversed(sources))
    try:
        # A trial of `x[i] = v` would copy all of x, so there the value's source is taken.
        if len(sources) > 1 and results[0].index is None:
            unmoved = trial([], {})
            changes = {
                each: _distance(trial(moved, epsilons if isinstance(each, Gap) else {}), unmoved)
                for each, moved in sources.items()
            }
            source = max(changes, key=changes.__getitem__)
        targets = [each.storage for each in results if each.is_written]
        for storage in targets:
            storage.ensure_moved()
        found = run(lambda operand: with_moved([*inputs, *targets], operand), epsilons)
        is_pure = isinstance(source, Finding) and not targets
        close_call = _close_call(info, state, found, with_moved, inputs, run) if is_pure else None
        if close_call and isinstance(source, Finding):
            reason = f"{info.op_name} makes a close call, which the rounding of {source.operand}"
            source = Gap(info.location, f"{reason} may decide", Condition.STORED_STATE)
            found = close_call
    except RerunError:
        found = []
    if shapes_of(found) != [each.actual.shape for each in results]:
        reason = f"{info.op_name} may depend on how a buffer was rounded"
        state.add_gap(info.location, reason, Condition.STORED_STATE)
        return
    for result, values in zip(results, found, strict=True):
        result.moved, result.storage.moved_by = values, source


def _close_call(
    info: FrontendOpRunInfo,
    state: AuditState,
    found: list[Array],
    with_moved: Callable[[Collection[AuditedStorage], Operand], Tensor],
    inputs: list[AuditedStorage],
    run: Run,
) -> list[Array] | None:
    """If a call hides the move only by luck, return the results of a larger move that shows.

    The call may be a selection that keeps its choice, or a saturated op, such as a sigmoid.
    """
    criteria, reach = state.criteria, state.criteria.close_call_reach
    tolerance = max(map(state.tolerance_of, inputs))
    selects = info.op_def.tags.role is Role.SELECTION and any(map(is_exact, found))

    def with_move_times(factor: float, operand: Operand) -> Tensor:
        reference, moved = with_moved([], operand), with_moved(inputs, operand)
        if is_exact(reference._data):
            return reference
        step = finite_difference(moved._data, reference._data)
        return wrap(np.asarray(reference._data + factor * step), reference.spec)

    is_far = any(each.is_moved_far for each in inputs)
    if not selects and (not is_far or any(map(is_exact, found))):
        return None
    unmoved = run(partial(with_moved, []), {})

    def change_in(results: list[Array]) -> float:
        pairs = zip(results, unmoved, strict=True)
        return max(criteria.relative_error(x, y) for x, y in pairs if is_exact(y) == selects)

    allowed = 0 if selects else tolerance
    if (change := change_in(found)) > allowed:
        return None
    # An op that is only linear in the move changes by `reach` times as much, which is no luck.
    tries = (run(partial(with_move_times, factor), {}) for factor in (reach, -reach))
    return next((x for x in tries if change_in(x) > max(allowed, reach**2 * change)), None)


def _distance(arrays: list[Array], others: list[Array]) -> float:
    if shapes_of(arrays) != shapes_of(others):
        return math.inf
    pairs = list(zip(arrays, others, strict=True))
    if any((np.isfinite(a) != np.isfinite(b)).any() for a, b in pairs):
        return math.inf
    return sum(norm(finite_difference(a, b)) for a, b in pairs)
