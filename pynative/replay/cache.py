"""One op's plans by rank, and the executables that were made from them, by shape."""

import operator
from collections.abc import Sequence
from typing import Any

import attrs

from ops.device import CPU
from ops.op_def import AnyOp
from pynative.backend import compile_plan
from pynative.backend.executable import Executable
from pynative.replay.keys import rank_key_functions
from pynative.replay.shape_generic import ShapeGenericPlan, is_shape_generic, without_sizes
from pynative.run_info import FrontendOpRunInfo

# The compiled replay reads these two.
PLANS_PER_OP = 512
CALLS_BEFORE_SPECIALIZING = 16
"""An executable for known sizes is faster, and repays the cost of making it after so many calls."""
_CALL_IN_PYTHON = 8  # It counts as this many calls, since Python finds a plan far more slowly.

Key = tuple[object, ...]

Table = dict[object, Any]
"""Dicts in dicts, one level for each part of the key: faster to read than by a tuple."""


class PlanCache:
    """A full table is emptied in one step, which is safe under threads."""

    __slots__ = ("calls", "executables", "op", "plans", "rank_key_functions", "_filed", "_stored")

    def __init__(self, op: AnyOp) -> None:
        self.op, self.rank_key_functions = op, rank_key_functions(op)
        self.plans: Table = {}
        self.executables: Table = {}
        self.calls: dict[int, int] = {}
        """By the hash of its key, how often a call has run with no executable of its own."""
        self._filed = self._stored = 0

    def clear(self) -> None:
        """Forget everything."""
        for table in (self.plans, self.executables, self.calls):
            table.clear()

    def add(
        self, key: Key, values: Sequence[Any], info: FrontendOpRunInfo, executable: Executable
    ) -> None:
        """Cache the plan and the executable of a call that has been through the pipeline."""
        # A key leaves out the values of an index, and only the library's kernels check them.
        if self.op.indexes and not (self.op.tags.standard_name and info.device is CPU):
            return
        if not _has_given_attributes(info, values):
            return
        if self._store(key, executable) and is_shape_generic(info):
            plan = ShapeGenericPlan(executable, info.result_dtype, values)
            self._filed = _insert(self.plans, self._filed, self._rank_key(key, values), plan)

    def find(self, key: Key, values: Sequence[Any], needs_sizes: bool) -> Executable | None:
        """The executable under a key, or else one from the plan of the call's ranks.

        With ``needs_sizes``, the executable's plan has the sizes of the inputs.
        """
        executable: Executable | None = _look_up(self.executables, key)
        if executable is not None:
            return executable
        plan: ShapeGenericPlan | None = _look_up(self.plans, self._rank_key(key, values))
        if plan is None:
            return None
        executable = plan.without_inference(values)
        if executable is None or needs_sizes or self._is_frequent(hash(key)):
            executable = plan.specialize(values)
            self._store(key, executable)
        return executable

    def _rank_key(self, key: Key, values: Sequence[Any]) -> Key:
        return (key[0], *map(operator.call, self.rank_key_functions, values))

    def _is_frequent(self, key_hash: int) -> bool:
        """Count a call, and say whether its sizes have earned an executable of their own."""
        count = self.calls.pop(key_hash, 0) + _CALL_IN_PYTHON
        if count >= CALLS_BEFORE_SPECIALIZING:
            return True
        if len(self.calls) >= PLANS_PER_OP:
            self.calls.clear()
        self.calls[key_hash] = count
        return False

    def _store(self, key: Key, executable: Executable) -> bool:
        # A user's kernel could change a list attribute, and later calls would see the change.
        attributes = executable.plan.attributes
        if not self.op.tags.memory_safe and _holds_a_list(tuple(attributes.values())):
            return False
        stored = _for_any_slice(executable) if self.op.indexes else executable
        self._stored = _insert(self.executables, self._stored, key, stored)
        return True


def _look_up(table: Any, key: Key) -> Any:
    for part in key:
        table = table.get(part)
        if table is None:
            break
    return table


def _insert(table: Table, count: int, key: Key, value: object) -> int:
    """Put a value in a table that has ``count`` values, and return the new count."""
    if count >= PLANS_PER_OP:
        table.clear()
        count = 0
    for part in key[:-1]:
        table = table.setdefault(part, {})
    table[key[-1]] = value
    return count + 1


def _has_given_attributes(info: FrontendOpRunInfo, values: Sequence[Any]) -> bool:
    """False if a static attribute was edited at a debugger's own breakpoint inside a stage."""
    op = info.op_def
    for position in op.static_positions:
        arg, given = op.args[position], values[position]
        used = info.attrs[arg.name]
        is_settled_by_stage = given is None and arg.name in ("dtype", "device")
        if used is not given and not is_settled_by_stage and used != arg.check(arg.name, given):
            return False
    return True


def _holds_a_list(value: object) -> bool:
    return type(value) is list or (type(value) is tuple and any(map(_holds_a_list, value)))


def _for_any_slice(executable: Executable) -> Executable:
    """One plan serves slices of every length, so it leaves the result's sizes to the kernel."""
    plan = executable.plan
    _, index, *_ = plan.input_specs
    if not plan.out_specs or slice not in map(type, index):
        return executable
    out_specs = tuple(map(without_sizes, plan.out_specs))
    return compile_plan(attrs.evolve(plan, out_specs=out_specs), executable)
