"""``break_on``: enter the debugger inside the pipeline."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ops.attributes import check_for
from ops.casting import upcast, without_fp_warnings
from ops.device import META
from ops.dtype import NARROW
from ops.errors import errors_of
from ops.op_def import AnyOp
from pynative.call_site import debugger_depth
from pynative.context import Interceptor
from pynative.foreign import name_of_op
from pynative.host_arrays import is_array
from pynative.pipeline import STAGES
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes.base import intercepting

_OfRunInfo = Callable[[FrontendOpRunInfo], object]

_check_stage = check_for(Literal[tuple(stage.__name__ for stage in STAGES)])
_check_when = check_for(Callable | None)


def nonfinite(info: FrontendOpRunInfo) -> bool:
    """Whether a finished call made an inf or a NaN that its inputs did not have.

    ``break_on(when=pn.nonfinite)`` stops after the kernel of such a call.
    """
    is_uninitialized = info.op_def.tags.reproducible and info.op_def.random  # As torch.empty is.
    if info.device is META or is_uninitialized:
        return False
    written = [each.value for each in info.operands if each.input_rule.write]
    read = [each.value for each in info.operands if not each.input_rule.write]
    if info.args and isinstance(info.args[0], list) and info.op_name == "asarray":
        read = [np.asarray(info.args[0])]  # The list may have overflowed as it was read.
    made, had = (without_fp_warnings(_specials, x) for x in ([*info.outputs, *written], read))
    if made - had == {"NaN"} or not had:
        return bool(made)
    # An inf may change sign. Yet in 16 bits, +inf beside a mask of -inf is an overflow.
    is_low = any(each.dtype in NARROW for each in (*info.outputs, *written))
    return "NaN" not in had and ("NaN" in made or (is_low and "inf" in made - had))


def _specials(values: list[Any]) -> set[str]:
    """Which of NaN, inf and -inf there are among tensors and numbers."""
    found = set()
    for value in (each for each in values if is_array(each) or isinstance(each, float)):
        x = upcast(np.asarray(value))
        if x.dtype.kind in "fc" and not np.isfinite(x).all():
            tests = {
                "NaN": np.isnan(x),
                "inf": np.isinf(x) & (x.real >= 0),
                "-inf": x.real == -np.inf,
            }
            found |= {name for name, mask in tests.items() if mask.any()}
    return found


class _Breakpoint(Interceptor):
    follows_values = False

    def __init__(
        self, name: str | None, stage: str, when: _OfRunInfo | None, stop: _OfRunInfo
    ) -> None:
        self.stages, self._name, self._when, self._stop = frozenset([stage]), name, when, stop
        self._debugger_depth = debugger_depth()

    def intercepts(self, op: AnyOp) -> bool:
        return super().intercepts(op) and (self._name is None or op.answers_to(self._name))

    def after_stage(self, info: FrontendOpRunInfo) -> None:
        if debugger_depth() > self._debugger_depth:
            return
        if self._when is None or self._when(info):
            self._stop(info)


def break_on(
    op: Any = None,
    stage: str = "predict",
    when: Callable[[FrontendOpRunInfo], object] | None = None,
) -> intercepting:
    """Enter the debugger after a stage of an op, in a frame where ``info`` is a local.

    With no ``op``, every op stops. With ``when``, a call stops only if ``when(info)`` is true.
    """
    from pynative.debug.prompt import stop  # Its pdb would add to `import pynative`.

    with errors_of("break_on"):
        name = None if op is None else name_of_op(op)
        _check_stage("stage", stage)
        _check_when("when", when)
    if when is nonfinite:  # It looks at outputs, which no earlier stage has.
        stage = "execute"

    return intercepting(_Breakpoint(name, stage, when, stop))
