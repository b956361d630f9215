"""The public precision tools. Each loads its code on first use, to keep the import fast."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from ops.dtype import float16
from pynative.scopes import autocast

if TYPE_CHECKING:
    from pynative.precision.report import Report


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """Call ``fn`` once, under the current autocast, and find what 16-bit floats do to its result.

    ``report.ok`` means that every value was tracked and nothing harmful happened. Otherwise see
    ``report.culprit`` or ``report.gaps``. Tensors that ``fn`` writes end up as after one plain
    call. ``fn`` may be a ``torch.nn.Module``, or come from ``pn.torch.wrap``.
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
    """Find an autocast that keeps little in float32, with results within ``rtol`` of float32's.

    The policy keeps scopes, or ops where no scope is enough. It leaves no unabsorbed overflow, and
    prints as code to paste. ``fn`` is called several times, and its ops' writes are rolled back.
    """
    from pynative.precision.tuning import tune

    return tune(fn, args, kwargs, dtype, rtol, level)
