"""One op's plans, and the families that plans for new shapes are made from."""

from typing import Any

from pynative.plan.plan import Plan
from pynative.replay.replan import Family, family_key
from pynative.run_info import FrontendOpRunInfo

PLANS_PER_OP = 512


class PlanCache:
    """Both tables are bounded, and emptied in one step, which is safe under threads."""

    def __init__(self) -> None:
        self.plans: dict[object, Any] = {}
        """Dicts in dicts, one level for each part of the key: quicker to read than by a tuple."""
        self._count = 0
        self._families: dict[object, Family] = {}

    def clear(self) -> None:
        """Forget everything."""
        self.plans.clear()
        self._families.clear()

    def learn(
        self, key: tuple[Any, ...], planned: tuple[Any, ...], info: FrontendOpRunInfo, plan: Plan
    ) -> None:
        """Keep the plan of a call that has been through the pipeline."""
        if self._keep(key, plan) and not info.has_formats:
            if len(self._families) >= PLANS_PER_OP:
                self._families.clear()
            self._families[family_key(key[0], info.values, planned)] = Family.of(info, plan)

    def replan(
        self, key: tuple[Any, ...], values: tuple[Any, ...], planned: tuple[Any, ...]
    ) -> Plan | None:
        """A plan for new shapes, if a call with these dtypes has been through the pipeline."""
        family = self._families.get(family_key(key[0], values, planned))
        if family is None:
            return None
        try:
            plan = family.plan_for(values, planned)
        except Exception:  # The pipeline meets the same refusal, and has a run-info for it.
            return None
        return plan if plan and self._keep(key, plan) else None

    def _keep(self, key: tuple[Any, ...], plan: Plan) -> bool:
        try:
            hash(plan.attributes)
        except TypeError:  # A list in a plan would carry a kernel's changes to it into later calls.
            return False
        self._count += 1
        if self._count > PLANS_PER_OP:
            self._count = 1
            self.plans.clear()
        level = self.plans
        for part in key[:-1]:
            level = level.setdefault(part, {})
        level[key[-1]] = plan
        return True
