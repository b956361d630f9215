"""``break_on``: enter the debugger inside the pipeline."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ops.attributes import check_for
from ops.registry import get_op_def
from pynative.pipeline import STAGES
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import errors_of, observe
from pynative.tensor import Tensor

_check_stage = check_for(Literal[tuple(stage.__name__ for stage in STAGES)])
_check_when = check_for(Callable | None)


def nonfinite(info: FrontendOpRunInfo) -> bool:
    """Whether a finished call made an inf or a NaN that its inputs did not have.

    ``break_on(when=pn.nonfinite)`` stops after the kernel of such a call.
    """
    written = [each.value for each in info.operands if each.mark.write]
    made = _worst([*info.outputs, *written])
    return made > 0 and made > _worst([each.value for each in info.operands if not each.mark.write])


def _worst(values: list[Any]) -> int:
    """2 if there is a NaN among tensors and numbers, else 1 if there is an inf, else 0."""
    arrays = [
        np.asarray(each)
        for each in values
        if isinstance(each, Tensor | float | complex | np.inexact)
    ]
    with np.errstate(all="ignore"):
        return max(
            (1 + int(np.isnan(x).any()) for x in arrays if not np.isfinite(x).all()), default=0
        )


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
    if when is nonfinite:  # It looks at outputs, which no earlier stage has.
        stage = "execute"

    def watch(info: FrontendOpRunInfo) -> None:
        if info.stage == stage and name in (None, info.op_name) and (when is None or when(info)):
            _stop(info)

    return observe(watch)


def _stop(info: FrontendOpRunInfo) -> FrontendOpRunInfo:
    breakpoint()
    return info  # `p info` shows the call, `up` leads to your line, and `c` goes on.
