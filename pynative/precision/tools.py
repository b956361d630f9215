"""The public precision tools. Each loads its code on first use, to keep the import fast."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from ops.attributes import check_for
from ops.dtype import HALVES, as_dtype, float16, float32
from ops.errors import DispatchValueError, errors_of, shown
from pynative.call_site import caller
from pynative.context import current_settings
from pynative.layer_recipes import checked_recipes
from pynative.scopes import autocast
from pynative.tree import copy_containers

if TYPE_CHECKING:
    from pynative.debug.recording import Recorder
    from pynative.precision.comparing.report import RunComparison
    from pynative.precision.report import Report
    from pynative.precision.sensitivity.table import Sensitivity

RECORDING_LIMIT = 200_000


def record(limit: int | None = RECORDING_LIMIT, *, values: bool = False) -> "Recorder":
    """``with pn.record() as calls:`` collects the run-info of each call that finishes inside.

    Calls beyond ``limit`` are only counted, and the recording says so. None means no limit. With
    ``values``, the run is also followed in float64, and can be saved for ``pn.compare``.
    """
    with errors_of("record"):
        checked: int | None = check_for(int | None)("limit", limit)
        if checked is not None and checked < 0:
            raise DispatchValueError(f"limit must be 0 or more, not {shown(limit)}.")
        has_values = check_for(bool)("values", values)
    if has_values:
        from pynative.precision.comparing.recording import ValueRecorder

        return ValueRecorder(checked)
    from pynative.debug.recording import Recorder

    return Recorder(checked)


def compare(reference: Any, candidate: Any, /, *args: Any, **kwargs: Any) -> "RunComparison":
    """Find where two runs diverge, and whether that is a bug or rounding.

    Each side is a torch module, a function on pynative's or torch's tensors, or the path of a run
    that ``pn.record(values=True)`` has saved. Each gets a copy of the arguments, and the same
    random state. The runs are aligned by their values, so names and op sequences may differ.
    """
    from pynative.precision.comparing.sides import compare_sides

    return compare_sides(reference, candidate, (args, kwargs), caller())


def checked_rtol(rtol: object) -> float:
    """Return a user's tolerance as a float, or raise an error."""
    number: float = check_for(float)("rtol", rtol)
    if not number >= 0:
        raise DispatchValueError(f"rtol must be 0 or more, not {number}.")
    return number


def audit(
    fn: Callable[..., Any], /, *args: Any, rtol: float | None = None, **kwargs: Any
) -> "Report":
    """Call ``fn`` once, under the current autocast, and find what 16-bit floats do to its result.

    ``report.ok`` means that something ran in low precision, every value was followed, and the
    results are close to float32's. Otherwise see ``report.culprit`` or ``report.gaps``. ``rtol``
    replaces the tolerance of each format. Tensors that ``fn`` writes end up as after one plain
    call. ``fn`` may be a ``torch.nn.Module``, or come from ``pn.torch.wrap``.
    """
    from pynative.precision.auditor import Auditor, call_through
    from pynative.precision.criteria import Criteria

    with errors_of("audit"):
        rtol = None if rtol is None else checked_rtol(rtol)
    auditor = Auditor(caller(), Criteria(rtol=rtol))
    try:
        with auditor.noting_other_threads, auditor:
            result = call_through("audit", fn, args, kwargs)
    except Exception as error:
        report = auditor.conclude(None, has_returned=False)
        if report.culprit:
            error.add_note(f"The audit, up to this error:\n{report}")
        raise
    return auditor.conclude(result)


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
    from pynative.precision.auditor import call_through
    from pynative.precision.tuning import tune

    with errors_of("tune_autocast"):
        low, rtol = as_dtype(dtype), checked_rtol(rtol)
        check_for(Literal["auto", "all"])("level", level)
        if low not in HALVES:
            raise DispatchValueError(f"dtype must be float16 or bfloat16, not {low}.")
        if (outer := current_settings().autocast) is not None and outer.recipes is not None:
            raise DispatchValueError(
                "it tunes 16-bit dtypes, and not the recipe that is open. Use pn.sensitivity."
            )

    def run() -> Any:  # The copies keep a trial from growing a cache that the caller passed.
        return call_through("tune_autocast", fn, copy_containers(args), copy_containers(kwargs))

    return tune(run, low, level, rtol)


def sensitivity(
    fn: Callable[..., Any], /, *args: Any, recipe: str | Mapping[str, str | None], **kwargs: Any
) -> "Sensitivity":
    """Measure how much a recipe moves ``fn``'s result, and each linear layer's share of that.

    ``recipe`` is as for ``autocast``. The table prints, and ``table.plan(bits=5.5)`` chooses the
    layers to keep higher. ``fn`` may be a ``torch.nn.Module``. It is called twice, on copies of the
    arguments, and its ops' writes are rolled back.
    """
    from pynative.precision.sensitivity.measuring import measure

    with errors_of("sensitivity"):
        checked_recipes(recipe)
    return measure(fn, args, kwargs, autocast(float32, recipe=recipe))
