"""Checks what a kernel writes, what memory it keeps, and whether its calls are repeatable."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from pynative.context import is_intercepted
from pynative.debug.check.case import Case, Results, in_double
from pynative.storage import owner_of
from pynative.tensor import Tensor
from pynative.tree import tree_leaves

_RUNS, _ELEMENTS = 64, 2**12  # A small sample is run many times, since a random event may be rare.


def memory_problems(case: Case) -> Iterator[str]:
    """Describe undeclared writes and views, and memory that the kernel keeps after a call."""
    tensors = case.tensors()
    outputs = _tensors_in(case.call(tensors))
    for i, array in case.arrays.items():
        operand = case.operands[i]
        if not operand.input_rule.write and tensors[i].numpy().tobytes() != array.tobytes():
            yield f"it wrote {operand.name}, which is not marked write"
        if not case.op.view and _share_memory(outputs, [tensors[i]]):
            yield f"its result shares memory with {operand.name}, without view=True"

    tensors = case.tensors()
    later = _tensors_in(case.call(tensors))
    if _share_memory(outputs, later):
        yield "two calls return the same memory, so a call changes the results of earlier calls"
        return
    inputs = {case.operands[i].name: _watch(tensors[i]) for i in case.arrays}
    results = [_watch(each) for each in later]
    del tensors, later
    if is_intercepted():  # A recording may keep the tensors itself.
        return
    if any(each() is not None for each in (*inputs.values(), *results)):
        gc.collect()
    if kept := [name for name, each in inputs.items() if each() is not None]:
        yield f"the kernel keeps a reference to {kept[0]}, which the caller may write or free"
    elif any(each() is not None for each in results):
        yield "the kernel keeps the memory of its result, such as a workspace. Return a new array"


def changed_inputs(case: Case) -> dict[str, bool]:
    """For each argument that is marked ``write``, whether the call changes its values."""
    tensors, changed = case.tensors(), dict[str, bool]()
    case.call(tensors)
    for i, array in case.arrays.items():
        if i in case.written_positions:
            name = case.operands[i].name.partition("[")[0]
            changed[name] = changed.get(name) or tensors[i].numpy().tobytes() != array.tobytes()
    return changed


def returns_view(case: Case) -> bool:
    """Whether an output shares memory with the first input."""
    tensors = case.tensors()
    return _share_memory(_tensors_in(case.call(tensors)), _tensors_in(tensors[:1]))


def _tensors_in(result: Any) -> list[Tensor]:
    return list(tree_leaves(result, Tensor))


def _share_memory(some: list[Tensor], others: list[Tensor]) -> bool:
    return any(np.may_share_memory(a._data, b._data) for a in some for b in others)


def _watch(tensor: Tensor) -> "weakref.ref[Any]":
    return weakref.ref(owner_of(tensor._data) if tensor.device == "cpu" else tensor)


def replay_problems(case: Case) -> Iterator[str]:
    """Compare the first call of a plan with a replay of that plan."""
    if not same_bits(case.outcome or {}, case.results()):
        yield "a replay differs from the first call"


def state_problems(case: Case) -> Iterator[str]:
    """Repeat a call after other calls and with other contents of free memory."""
    first = case.outcome or {}
    size = max((each.size for each in (*case.arrays.values(), *first.values())), default=0)
    for _ in range(max(_RUNS * _ELEMENTS // max(size, _ELEMENTS), 1)):
        if not same_bits(case.results(), first):
            yield (
                "a later call with the same inputs gives another result, as if the kernel kept "
                "state or read uninitialised memory. If the op is random, declare random=True"
            )
            return

    for byte in (0x00, 0x47, 0xFF):
        tensors = case.tensors()
        held = _fill_free_memory([*case.arrays.values(), *first.values()], byte)
        if not same_bits(case.results(tensors), first):
            yield "the result depends on uninitialised memory, such as that of np.empty"
            return
        del held

    other = case.with_floats(lambda x: 2 * in_double(x) + 0.25)
    if other.outcome is None:  # The larger values lie outside the op's domain.
        other = case.with_distinct_values()
    # The kernel may cache what it computes from an array under the array's address.
    arrays = {i: array.copy() for i, array in case.arrays.items()}
    tensors = case.tensors(arrays)
    if not same_bits(case.results(tensors), first):
        yield "the result depends on the values in an earlier call"
    elif other.outcome is not None and not any(x.given.layout for x in case.operands):
        for i, array in arrays.items():
            array[...] = other.values[i]
        if not same_bits(case.results(tensors), other.outcome):
            yield "the result is stale after an input has been written in place"


def _fill_free_memory(arrays: list[Any], byte: int) -> list[Any]:
    """Fill and free blocks of the sizes that a kernel may allocate next, to be handed out again.

    The blocks that are returned lie between the freed ones, and stop the allocator from merging
    those and giving them back to the system.
    """
    widths = {(each.size, width) for each in arrays for width in (each.itemsize, 4)}
    sizes = [*range(4, 1024, 4), *sorted({size * width for size, width in widths}) * 4]
    filled = np.full(max(sizes), byte, np.uint8)
    blocks = [filled[:size].copy() for size in sizes for _ in range(2)]
    return blocks[1::2]


def same_bits(a: Results, b: Results) -> bool:
    """Whether two runs gave the same dtypes, shapes and bits."""
    return list(a) == list(b) and all(
        (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())
        for x, y in zip(a.values(), b.values(), strict=True)
    )
