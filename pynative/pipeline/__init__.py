"""The dispatcher: every call becomes a run-info, which passes five stages in order.

The middle three read specs and never values. So they can run with no data, which is ``explain``,
and what they decide can be kept as a plan, which ``pynative.replay`` runs on the next call with
the same specs.
"""

import itertools
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

from ops.errors import DispatchError, reworded
from ops.op_def import AnyOp
from pynative.mode import MODE, Mode
from pynative.pipeline.execute import execute
from pynative.pipeline.implicit_cast import implicit_cast
from pynative.pipeline.location import caller
from pynative.pipeline.mixed_precision import mixed_precision
from pynative.pipeline.predict import predict
from pynative.pipeline.signature_cast import signature_cast
from pynative.plan.plan import Plan
from pynative.run_info import FrontendOpRunInfo, Location

_serials = itertools.count()

Stage = Callable[[FrontendOpRunInfo, Mode], Plan | None]

STAGES: tuple[Stage, ...] = (
    implicit_cast,  # Bind the arguments. Arrays and lists become tensors; attributes are checked.
    mixed_precision,  # Inside autocast, cast the floating inputs.
    signature_cast,  # Bring each dtype group to one dtype, which the op must accept.
    predict,  # Predict the structure of the result, then infer the spec of each output.
    execute,  # Apply the casts, run the kernel and hold its result to the prediction.
)
WITHOUT_DATA = STAGES[: STAGES.index(execute)]


def begin(
    op: AnyOp,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mode: Mode,
    where: Location | None = None,
) -> FrontendOpRunInfo:
    """The run-info of a call, before any stage."""
    where, serial, now = where or caller(), next(_serials), perf_counter_ns()
    return FrontendOpRunInfo(op, args, kwargs, mode.scope, mode.rules.name, where, serial, now)


def run(info: FrontendOpRunInfo, mode: Mode, stages: Sequence[Stage] = STAGES) -> Plan | None:
    """Take a call through the stages. The last one gives the plan that it ran."""
    plan = None
    for stage in stages:
        try:
            plan = stage(info, mode)
        except DispatchError as error:
            if error.run_info is not None:  # An op inside a kernel has refused.
                raise
            # The traceback ends here, so a post-mortem debugger opens beside `info`.
            raise sign(error, info).with_traceback(None) from error.__cause__
        info.stage = stage.__name__
        if info.stage in mode.observed_stages:
            _notify(info, mode)
    return plan


def sign(error: DispatchError, info: FrontendOpRunInfo) -> DispatchError:
    """Give a refusal its op's name and its run-info."""
    reworded(error, before=f"{info.op_name}: ").run_info = info
    info.refusal = str(error)
    return error


def _notify(info: FrontendOpRunInfo, mode: Mode) -> None:
    token = MODE.set(mode.unobserved())
    try:
        for observer, stages in mode.observers:
            if info.stage in stages:
                observer(info)
    finally:
        MODE.reset(token)
