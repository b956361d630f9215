"""``run_plan``: the one way to run a call, be it a first call or a replay."""

import contextvars
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ops.casting import quiet
from pynative.backend.cpu import HostArray
from pynative.plan.loading import load_data
from pynative.plan.results import written_tensors
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor, new_object

if TYPE_CHECKING:
    from pynative.plan.plan import Plan

GetRunInfo = Callable[[], FrontendOpRunInfo]
"""Gives the run-info of a running call. A replay has none, and makes one only if it is asked."""

RUNNING: contextvars.ContextVar[GetRunInfo | None]
RUNNING = contextvars.ContextVar("pynative.running", default=None)


def run_plan(plan: "Plan", values: Sequence[Any], get_run_info: GetRunInfo | None = None) -> Any:
    """Load the arguments, call the kernel, and hold its result to the prediction.

    ``values`` has one item for each of the op's parameters.
    """
    kernel, arguments = plan.kernel, plan.arguments.copy()
    for position, load in plan.loaders:
        value = values[position]
        arguments[position] = value._data if load is load_data else load(value)

    if not plan.is_simple:
        result = _call_any_kernel(plan, arguments, values, get_run_info)
    elif not plan.needs_quiet:
        result = kernel(*arguments)
    elif len(arguments) == 2:  # Passing *arguments would cost half as much as a small add.
        result = quiet().run(kernel, arguments[0], arguments[1])
    elif len(arguments) == 1:
        result = quiet().run(kernel, arguments[0])
    elif len(arguments) == 3:
        result = quiet().run(kernel, arguments[0], arguments[1], arguments[2])
    else:
        result = quiet().run(kernel, *arguments)

    # Most often a built-in's array is just as predicted, and needs only a Tensor around it.
    if (
        type(result) is not HostArray
        or result.dtype is not plan.out_dtype
        or result.shape != plan.out_spec.shape
        or (plan.is_view and (values[0]._master is not None or values[0]._data is result))
    ):
        return plan.finish(plan, result, values)
    tensor = new_object(Tensor)
    tensor._data = result
    tensor._spec = plan.out_spec
    tensor._master = None
    return tensor


def _call_any_kernel(
    plan: "Plan", arguments: list[Any], values: Sequence[Any], get_run_info: GetRunInfo | None
) -> Any:
    """A built-in's kernel runs quietly, and a user's where ``current_run_info`` finds its call."""
    op, keywords = plan.op, {}
    first_keyword = len(arguments) - len(plan.keywords)
    for name in plan.keywords:
        keywords[name] = arguments.pop(first_keyword)
    outer = RUNNING.get()
    try:
        if op.trusted:
            return quiet().run(plan.kernel, *arguments, **keywords)
        RUNNING.set(get_run_info or outer)
        result = plan.kernel(*arguments, **keywords)
        RUNNING.set(outer)  # Not in `finally`, which an interrupt could cut short.
        return result
    except BaseException:
        RUNNING.set(outer)
        raise
    finally:
        if op.writes:  # Even a kernel that failed may have written.
            for tensor in written_tensors(op, values):
                if tensor._master is not None:
                    tensor._master.note_write()


def current_run_info() -> FrontendOpRunInfo | None:
    """Inside a user's kernel, the run-info of the call that it serves. Elsewhere, None."""
    get_run_info = RUNNING.get()
    return None if get_run_info is None else get_run_info()
