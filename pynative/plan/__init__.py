"""A plan is what the stages decided about a call, as data. One function runs it."""

from pynative.plan.building import plan_of
from pynative.plan.plan import Plan
from pynative.plan.preparing import prepare
from pynative.plan.running import current_run_info, run_plan

__all__ = ["Plan", "current_run_info", "plan_of", "prepare", "run_plan"]
