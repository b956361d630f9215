"""The dispatcher: every call becomes a run-info, which passes five stages in order.

The middle three read specs and never values. So they can run with no data, which is ``explain``,
and what they decide can be kept as a plan, which ``pynative.replay`` runs on the next call with
the same specs. The first three together are MindSpore's ``CastOperation::DoCast``.
"""

import itertools
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

from ops.errors import DispatchError, reworded
from ops.op_def import AnyOp
from pynative.call_site import caller
from pynative.mode import Mode, run_unobserved
from pynative.pipeline.execute import execute
from pynative.pipeline.implicit_cast import implicit_cast
from pynative.pipeline.mixed_precision import mixed_precision
from pynative.pipeline.predict import predict
from pynative.pipeline.signature_cast import signature_cast
from pynative.plan import Plan
from pynative.run_info import FrontendOpRunInfo, Location

_serials = itertools.count()

Stage = Callable[[FrontendOpRunInfo, Mode], Plan | None]

STAGES: tuple[Stage, ...] = (
    implicit_cast,  # Bind the arguments. Arrays and lists become tensors; attributes are checked.
    mixed_precision,  # Inside autocast, cast the floating inputs.
    signature_cast,  # Bring each dtype group to one dtype, and all inputs to one device.
    predict,  # Predict the structure of the result, then infer the spec of each output.
    execute,  # Make a plan of all this, and run it: casts, kernel, and a check of the result.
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
    info = FrontendOpRunInfo(op, args, kwargs, mode.scope, mode.rules.name, where, serial, now)
    if forward := mode.op_grad_info:
        info.op_grad_info, info.scope, info.location = forward, forward.scope, forward.location
    return info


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
            raise attach_run_info(error, info).with_traceback(None) from error.__cause__
        info.stage = stage.__name__
        if info.stage in mode.observed_stages:
            run_unobserved(_notify, info, mode)
    return plan


def attach_run_info(error: DispatchError, info: FrontendOpRunInfo) -> DispatchError:
    """Give a refusal its op's name and its run-info."""
    reworded(error, before=f"{info.op_name}: ").run_info = info
    info.refusal = str(error)
    return error


def _notify(info: FrontendOpRunInfo, mode: Mode) -> None:
    for observer, stages in mode.observers:
        if info.stage in stages:
            observer(info)
