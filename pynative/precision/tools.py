"""The public precision tools. Each loads its code on first use, to keep the import fast."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from ops.dtype import float16
from pynative.scopes import autocast

if TYPE_CHECKING:
    from pynative.precision.report import Report


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """Call ``fn`` once, under the autocast in force, and find what 16-bit floats do to its result.

    ``report.ok`` says that every value was followed and nothing harmful happened. Otherwise there
    is a ``report.culprit``, or there are ``report.gaps``. What ``fn`` writes ends as after one
    plain call. ``fn`` may be a ``torch.nn.Module``, or come from ``pn.torch.wrap``.
    """
    from pynative.precision import running

    return running.audit(fn, args, kwargs)


def tune_autocast(
    fn: Callable[..., Any],
    /,
    *args: Any,
    dtype: Any = float16,
    rtol: float = 1e-2,
    level: Literal["auto", "all"] = "auto",
    **kwargs: Any,
) -> autocast:
    """An autocast that keeps little in float32, and ``fn``'s result within ``rtol`` of float32's.

    It keeps scopes, and ops where no scope will do, leaves no overflow that is not absorbed, and
    prints as code to paste. ``fn`` is called several times, and what its ops write is undone.
    """
    from pynative.precision.tuning import tune

    return tune(fn, args, kwargs, dtype, rtol, level)
