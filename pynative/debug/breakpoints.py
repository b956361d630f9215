"""``break_on``: enter the debugger inside the pipeline."""

from collections.abc import Callable
from typing import Any, Literal

from ops.attributes import check_for
from ops.registry import get_op_def
from pynative.pipeline import STAGES
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import errors_of, observe

_check_stage = check_for(Literal[tuple(stage.__name__ for stage in STAGES)])
_check_when = check_for(Callable | None)


def break_on(
    op: Any = None,
    stage: str = "predict",
    when: Callable[[FrontendOpRunInfo], object] | None = None,
) -> observe:
    """Enter ``breakpoint()`` after a stage of an op, in a frame where ``info`` is a local.

    With no ``op``, every op stops. With ``when``, only the calls whose run-info it is true of.
    """
    with errors_of("break_on"):
        name = None if op is None else get_op_def(op).name
        _check_stage("stage", stage)
        _check_when("when", when)

    def watch(info: FrontendOpRunInfo) -> None:
        if info.stage == stage and name in (None, info.op_name) and (when is None or when(info)):
            _stop(info)

    return observe(watch)


def _stop(info: FrontendOpRunInfo) -> FrontendOpRunInfo:
    breakpoint()
    return info  # `p info` shows the call, `up` leads to your line, and `c` goes on.
