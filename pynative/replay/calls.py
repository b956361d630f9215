"""The calls of one definition: how each finds its plan, or goes to the pipeline."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import attrs

from ops.binding import bind
from ops.errors import DispatchError, reraise_if_from_signal
from ops.op_def import AnyOp
from pynative import pipeline
from pynative.call_site import caller
from pynative.mode import TAPED, Mode, current_mode
from pynative.pipeline.execute import raise_for_call
from pynative.plan import Plan, run_plan
from pynative.plan.running import GetRunInfo
from pynative.replay.cache import Key, PlanCache
from pynative.replay.host_data import Reader, readers
from pynative.replay.keys import NO_KEY, KeyFunction, key_functions
from pynative.run_info import FrontendOpRunInfo

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Declines = Callable[..., bool]


@attrs.define(init=False, eq=False, repr=False)
class Calls:
    """All that a function needs to serve one definition. A new definition gets a new one.

    ``declines`` makes the function a Python operator, which answers NotImplemented for the
    arguments that ``declines`` is true of.
    """

    op: AnyOp
    declines: Declines | None
    cache: PlanCache
    plans: dict[object, Any]
    key_functions: tuple[KeyFunction, ...]
    readers: list[tuple[int, Reader]]
    arity: int | None
    """How many positional arguments make a call that needs no binding."""
    defaults_after: dict[int, Args]
    """For each number of positional arguments that makes a whole call, the other values."""

    # Copies of the op's attributes, since the compiled replay can read only slots.
    positional: int
    defaults: Args
    keyword_positions: dict[str, int]
    trusted: bool
    writes: bool

    def __init__(self, op: AnyOp, declines: Declines | None) -> None:
        self.op, self.declines = op, declines
        self.cache = PlanCache(op)
        self.plans = self.cache.plans
        self.key_functions, self.readers = key_functions(op), readers(op)
        self.arity = op.positional if op.positional == len(op.args) else None
        least = max(op.required_positions, default=-1) + 1
        self.defaults_after = {n: op.defaults[n:] for n in range(least, op.positional + 1)}
        self.positional, self.defaults = op.positional, op.defaults
        self.keyword_positions = op.keyword_positions
        self.trusted, self.writes = op.trusted, op.writes

    def bind(self, args: Args, kwargs: Kwargs) -> Sequence[Any]:
        """One value for each of the op's parameters."""
        defaults = None if kwargs else self.defaults_after.get(len(args))
        return bind(self.op, args, kwargs) if defaults is None else args + defaults

    def read(self, values: Sequence[Any]) -> Sequence[Any]:
        """A call's values, with its arrays as tensors where that makes no difference."""
        mode = current_mode()
        if mode.device is not None and self.op.takes_device:
            return values  # An array goes to the default device, where a tensor would stay.
        converted = list(values)
        for position, read in self.readers:
            converted[position] = read(values[position], values, mode.rules)
        return converted

    def run(self, plan: Plan, values: Sequence[Any], args: Args, kwargs: Kwargs) -> Any:
        """Run a plan, for a kernel that may ask for its run-info."""
        return run_plan(plan, values, self.run_info_getter(args, kwargs))

    def run_info_getter(self, args: Args, kwargs: Kwargs) -> GetRunInfo:
        """A function that makes this call's run-info, as of this mode and this line."""
        return partial(self._rebuild, current_mode(), args, kwargs, sys._getframe().f_back)

    def find(self, values: Sequence[Any]) -> Plan | None:
        """The plan for these values: a kept one, or one that inference alone can give."""
        key = self._key(values)
        return None if NO_KEY in key else self.cache.find(key, values)

    def miss(self, values: Sequence[Any], args: Args, kwargs: Kwargs) -> Any:
        """Serve a call for which a quick lookup found no plan."""
        try:
            plan = self.find(values)
            if plan is None and NO_KEY in self._key(values):
                values = self.read(values)
                plan = self.find(values)
            if plan is not None:
                return self.run(plan, values, args, kwargs)
        except Exception as error:
            self.fail(error, args, kwargs)
        return self.first_call(args, kwargs, values)

    def _key(self, values: Sequence[Any]) -> Key:
        key: list[object] = [current_mode().key]
        for i, key_function in enumerate(self.key_functions):
            key.append(key_function(values[i]))
        return tuple(key)

    def first_call(self, args: Args, kwargs: Kwargs, values: Sequence[Any] | None = None) -> Any:
        """Run the whole pipeline, and keep its plan under the key of ``values``."""
        if self.declines and self.declines(*args):
            return NotImplemented
        mode = current_mode()
        key = None if values is None else self._key(values)
        info = pipeline.begin(self.op, args, kwargs, mode)
        plan = pipeline.run(info, mode)
        if plan and key and NO_KEY not in key and _is_for_mode(plan, key[0], mode):
            self.cache.learn(key, values or (), info, plan)
        return info.result

    def fail(self, error: Exception, args: Args, kwargs: Kwargs) -> NoReturn:
        """Make a replay fail as a first call would, by taking its arguments through the stages."""
        reraise_if_from_signal(error)
        try:
            info = self._rebuild(current_mode(), args, kwargs)
        except DispatchError as refusal:
            raise refusal from refusal.__cause__
        try:
            raise_for_call(error, info)
        except DispatchError as refusal:
            if refusal.run_info is not None:  # An op inside a kernel has refused.
                raise
            # The traceback ends here, so a post-mortem debugger opens beside `info`.
            refusal = pipeline.attach_run_info(refusal, info).with_traceback(None)
            raise refusal from refusal.__cause__

    def _rebuild(
        self, mode: Mode, args: Args, kwargs: Kwargs, frame: FrameType | None = None
    ) -> FrontendOpRunInfo:
        """The run-info that a replay did without, as it stands just before ``execute``."""
        info = pipeline.begin(self.op, args, kwargs, mode, caller(frame))
        pipeline.run(info, mode, pipeline.WITHOUT_DATA)
        return info


def _is_for_mode(plan: Plan, mode_key: object, mode: Mode) -> bool:
    """False if the mode changed during the call, as when a scope or another thread's tape ended."""
    if not isinstance(mode_key, str) or mode_key != mode.key:
        return False
    return plan.is_taped == mode_key.endswith(TAPED)
