"""One op's plans, by key."""

from collections.abc import Sequence
from typing import Any

import attrs

from ops.device import CPU
from ops.op_def import AnyOp
from ops.spec import spec_of
from pynative.plan import Plan, prepare
from pynative.replay.families import Family, family_key, has_family
from pynative.run_info import FrontendOpRunInfo

PLANS_PER_OP = 512
Key = tuple[object, ...]


class PlanCache:
    """Plans and families. A full table is emptied in one step, which is safe under threads."""

    def __init__(self, op: AnyOp) -> None:
        self.op = op
        self.plans: dict[object, Any] = {}
        """Dicts in dicts, one level for each part of the key: quicker to read than by a tuple."""
        self._count = 0
        self._families: dict[object, Family] = {}

    def clear(self) -> None:
        """Forget everything."""
        self.plans.clear()
        self._families.clear()

    def learn(self, key: Key, values: Sequence[Any], info: FrontendOpRunInfo, plan: Plan) -> None:
        """Keep the plan of a call that has been through the pipeline."""
        # A key leaves out the values of an index, and only the library's kernels check them.
        if self.op.indexes and not (self.op.trusted and plan.device is CPU):
            return
        if self._keep(key, plan) and has_family(info):
            if len(self._families) >= PLANS_PER_OP:
                self._families.clear()
            self._families[family_key(self.op, key, values)] = Family(plan, info.result_dtype)

    def find(self, key: Key, values: Sequence[Any]) -> Plan | None:
        """The plan under a key, or a new one if a call that differs in its sizes alone has one."""
        found: Any = self.plans
        for part in key:
            found = found.get(part)
            if found is None:
                return self._for_new_shapes(key, values)
        return found  # type: ignore[no-any-return]

    def _for_new_shapes(self, key: Key, values: Sequence[Any]) -> Plan | None:
        family = self._families.get(family_key(self.op, key, values))
        if family is None:
            return None
        plan = family.plan_for(values)
        self._keep(key, plan)
        return plan

    def _keep(self, key: Key, plan: Plan) -> bool:
        # A list in a plan would carry a user's kernel's changes to it into later calls.
        if not self.op.trusted and _holds_a_list(tuple(plan.attributes.values())):
            return False
        self._count += 1
        if self._count > PLANS_PER_OP:
            self._count = 1
            self.plans.clear()
        level = self.plans
        for part in key[:-1]:
            level = level.setdefault(part, {})
        level[key[-1]] = _for_any_slice(plan) if self.op.indexes else plan
        return True


def _holds_a_list(value: object) -> bool:
    return type(value) is list or (type(value) is tuple and any(map(_holds_a_list, value)))


def _for_any_slice(plan: Plan) -> Plan:
    """One plan serves slices of every length, so it leaves the result's shape to the kernel."""
    _, index, *_ = plan.input_specs
    if not plan.out_specs or slice not in map(type, index):
        return plan
    out_specs = tuple([spec_of(None, each.dtype) for each in plan.out_specs])
    return prepare(attrs.evolve(plan, out_specs=out_specs), plan)
