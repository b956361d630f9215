"""``break_on``: enter the debugger inside the pipeline."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ops.attributes import check_for
from ops.casting import widen
from ops.device import META
from ops.dtype import NARROW
from ops.errors import errors_of
from pynative.backend.reading import is_array
from pynative.foreign import name_of_op
from pynative.pipeline import STAGES
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import observe

_check_stage = check_for(Literal[tuple(stage.__name__ for stage in STAGES)])
_check_when = check_for(Callable | None)


def nonfinite(info: FrontendOpRunInfo) -> bool:
    """Whether a finished call made an inf or a NaN that its inputs did not have.

    ``break_on(when=pn.nonfinite)`` stops after the kernel of such a call.
    """
    if info.device is META or (info.op_def.trusted and info.op_def.random):  # As torch.empty is.
        return False
    written = [each.value for each in info.operands if each.input_rule.write]
    read = [each.value for each in info.operands if not each.input_rule.write]
    if info.args and isinstance(info.args[0], list) and info.op_name == "asarray":
        read = [np.asarray(info.args[0])]  # The list may have overflowed as it was read.
    made, had = _specials([*info.outputs, *written]), _specials(read)
    if made - had == {"NaN"} or not had:
        return bool(made)
    # An inf may change sign. Yet in 16 bits, +inf beside a mask of -inf is an overflow.
    is_low = any(each.dtype in NARROW for each in (*info.outputs, *written))
    return "NaN" not in had and ("NaN" in made or (is_low and "inf" in made - had))


def _specials(values: list[Any]) -> set[str]:
    """Which of NaN, inf and -inf there are among tensors and numbers."""
    found = set()
    with np.errstate(all="ignore"):
        for value in (each for each in values if is_array(each) or isinstance(each, float)):
            x = widen(np.asarray(value))
            if x.dtype.kind in "fc" and not np.isfinite(x).all():
                tests = {
                    "NaN": np.isnan(x),
                    "inf": np.isinf(x) & (x.real >= 0),
                    "-inf": x.real == -np.inf,
                }
                found |= {name for name, mask in tests.items() if mask.any()}
    return found


def break_on(
    op: Any = None,
    stage: str = "predict",
    when: Callable[[FrontendOpRunInfo], object] | None = None,
) -> observe:
    """Enter the debugger after a stage of an op, in a frame where ``info`` is a local.

    With no ``op``, every op stops. With ``when``, only the calls whose run-info it is true of.
    """
    from pynative.debug.prompt import stop  # Its pdb would add to `import pynative`.

    with errors_of("break_on"):
        name = None if op is None else name_of_op(op)
        _check_stage("stage", stage)
        _check_when("when", when)
    if when is nonfinite:  # It looks at outputs, which no earlier stage has.
        stage = "execute"

    def watch(info: FrontendOpRunInfo) -> None:
        is_named = name is None or info.op_def.answers_to(name)
        if info.stage == stage and is_named and (when is None or when(info)):
            stop(info)

    return observe(watch)
