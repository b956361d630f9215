"""One op's plans, by key."""

from collections.abc import Sequence
from typing import Any

import attrs

from ops.device import CPU
from ops.op_def import AnyOp
from ops.spec import spec_of
from pynative.backend import compile_plan
from pynative.backend.executable import Executable
from pynative.replay.shape_generic import ShapeGenericPlan, is_shape_generic, shape_generic_key
from pynative.run_info import FrontendOpRunInfo

PLANS_PER_OP = 512

Key = tuple[object, ...]


class PlanCache:
    """Compiled plans by key. A full table is emptied in one step, which is safe under threads."""

    def __init__(self, op: AnyOp) -> None:
        self.op = op
        self.executables: dict[object, Any] = {}
        """Dicts in dicts, one level for each part of the key: faster to read than by a tuple."""
        self._count = 0
        self._generic: dict[object, ShapeGenericPlan] = {}

    def clear(self) -> None:
        """Forget everything."""
        self.executables.clear()
        self._generic.clear()

    def add(
        self, key: Key, values: Sequence[Any], info: FrontendOpRunInfo, executable: Executable
    ) -> None:
        """Cache the executable of a call that has been through the pipeline."""
        # A key leaves out the values of an index, and only the library's kernels check them.
        if self.op.indexes and not (self.op.tags.standard_name and info.device is CPU):
            return
        if not _has_given_attributes(info, values):
            return
        if self._store(key, executable) and is_shape_generic(info):
            if len(self._generic) >= PLANS_PER_OP:
                self._generic.clear()
            generic = ShapeGenericPlan(executable, info.result_dtype)
            self._generic[shape_generic_key(self.op, key, values)] = generic

    def find(self, key: Key, values: Sequence[Any]) -> Executable | None:
        """The executable under a key, or a new one if a call of other sizes has a plan."""
        found: Any = self.executables
        for part in key:
            found = found.get(part)
            if found is None:
                return self._for_new_shapes(key, values)
        return found  # type: ignore[no-any-return]

    def _for_new_shapes(self, key: Key, values: Sequence[Any]) -> Executable | None:
        generic = self._generic.get(shape_generic_key(self.op, key, values))
        if generic is None:
            return None
        executable = generic.specialize(values)
        self._store(key, executable)
        return executable

    def _store(self, key: Key, executable: Executable) -> bool:
        # A user's kernel could change a list attribute, and later calls would see the change.
        attributes = executable.plan.attributes
        if not self.op.tags.memory_safe and _holds_a_list(tuple(attributes.values())):
            return False
        self._count += 1
        if self._count > PLANS_PER_OP:
            self._count = 1
            self.executables.clear()
        level = self.executables
        for part in key[:-1]:
            level = level.setdefault(part, {})
        level[key[-1]] = _for_any_slice(executable) if self.op.indexes else executable
        return True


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
    """One plan serves slices of every length, so it leaves the result's shape to the kernel."""
    plan = executable.plan
    _, index, *_ = plan.input_specs
    if not plan.out_specs or slice not in map(type, index):
        return executable
    out_specs = tuple([spec_of(None, each.dtype) for each in plan.out_specs])
    return compile_plan(attrs.evolve(plan, out_specs=out_specs), executable)
