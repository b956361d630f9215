"""The dispatcher: every call becomes a run-info, which passes five stages in order.

The middle three read specs and never values. So they can run with no data, which is ``explain``,
and what they decide can be cached as a plan, which ``pynative.replay`` runs on the next call with
the same specs. The first three together are MindSpore's ``CastOperation::DoCast``.
"""

import itertools
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

from ops.errors import DispatchError, reworded
from ops.op_def import AnyOp
from pynative.backend.executable import Executable
from pynative.call_site import caller
from pynative.context import Context, Interceptor, untraced
from pynative.pipeline.edits import Edits
from pynative.pipeline.execute import execute
from pynative.pipeline.implicit_cast import implicit_cast
from pynative.pipeline.mixed_precision import mixed_precision
from pynative.pipeline.predict import predict
from pynative.pipeline.signature_cast import signature_cast
from pynative.run_info import FrontendOpRunInfo, Location
from pynative.settings import Settings

new_serial = itertools.count().__next__

Stage = Callable[[FrontendOpRunInfo, Settings], Executable | None]

STAGES: tuple[Stage, ...] = (
    implicit_cast,  # Bind the arguments. Arrays and lists become tensors; attributes are checked.
    mixed_precision,  # Inside autocast, cast the floating inputs, and quantise those of layers.
    signature_cast,  # Bring each dtype group to one dtype, and all inputs to one device.
    predict,  # Predict the structure of the result, then infer the spec of each output.
    execute,  # Compile a plan of these decisions, and run it: casts, kernel and output checks.
)
WITHOUT_DATA = STAGES[: STAGES.index(execute)]


def begin(
    op: AnyOp,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: Context,
    where: Location | None = None,
) -> FrontendOpRunInfo:
    """The run-info of a call, before any stage."""
    where, serial, now = where or caller(), new_serial(), perf_counter_ns()
    scope, rules = context.settings.scope, context.settings.rules.name
    info = FrontendOpRunInfo(op, args, kwargs, scope, rules, where, serial, now)
    if context.forward_call and (forward := context.forward_call()):
        info.op_grad_info, info.scope, info.location = forward, forward.scope, forward.location
    return info


def run(
    info: FrontendOpRunInfo, context: Context, stages: Sequence[Stage] = STAGES
) -> Executable | None:
    """Take a call through the stages, and show it to the interceptors that ask for them."""
    chain = context.stack.chain_for(info.op_def)
    return _run(info, context.settings, stages, chain.interceptors if chain else ())


def run_without_data(
    info: FrontendOpRunInfo, settings: Settings, stages: Sequence[Stage] = WITHOUT_DATA
) -> FrontendOpRunInfo:
    """Take a call through the stages before ``execute``, which no interceptor sees."""
    _run(info, settings, stages, ())
    return info


def _run(
    info: FrontendOpRunInfo,
    settings: Settings,
    stages: Sequence[Stage],
    interceptors: Sequence[Interceptor],
) -> Executable | None:
    executable = edits = None
    for stage in stages:
        try:
            executable = stage(info, settings)
        except DispatchError as error:
            if error.run_info is not None:  # It comes from an op inside a kernel.
                raise
            # The traceback ends here, so a post-mortem debugger opens beside `info`.
            raise attach_run_info(error, info).with_traceback(None) from error.__cause__
        info.stage = stage.__name__
        for interceptor in interceptors:
            if info.stage in interceptor.stages:
                edits = edits or Edits(info, settings, interceptors)
                edits.allow()
                untraced(interceptor.after_stage, info)
                try:
                    edits.apply(stages[: stages.index(stage) + 1])
                except DispatchError as error:
                    raise attach_run_info(error, info) from error.__cause__
    return executable


def attach_run_info(error: DispatchError, info: FrontendOpRunInfo) -> DispatchError:
    """Give an error its op's name and its run-info."""
    reworded(error, before=f"{info.op_name}: ").run_info = info
    info.error_message = str(error)
    return error
