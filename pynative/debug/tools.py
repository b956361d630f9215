"""The public debugging tools. Each loads its code on first use, to keep the import fast."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from ops.attributes import check_for
from ops.casting import without_fp_warnings
from ops.errors import DispatchTypeError, DispatchValueError, errors_of, listed, shown, suggest
from ops.registry import get_op_def
from pynative.scopes import autocast

if TYPE_CHECKING:
    from pynative.debug.compare import Comparison


def compare_rules(
    fn: Callable[..., object],
    /,
    *args: Any,
    rules: Sequence[str] = ("torch", "mindspore"),
    **kwargs: Any,
) -> "Comparison":
    """Run ``fn`` under each rule set, and list the lines where dtypes first differ or a call fails.

    A line that differs only because its inputs already differ is left out. Each run gets a deep
    copy of the arguments, so the caller's tensors are not written.
    """
    from pynative.debug.compare import compare

    return compare(fn, args, kwargs, rules)


def check_op(
    op: Any,
    *samples: tuple[Any, ...],
    reference: Callable[..., Any] | None = None,
    low_precision: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    skip: str | Collection[str] = (),
) -> None:
    """Test an op on samples, and raise an ``AssertionError`` that lists every mismatch.

    A sample is a tuple of arguments, and a dict at its end holds keyword arguments. Each sample is
    tried as given, and in other dtypes, shapes and memory layouts. The kernel must do what the
    definition declares, and the gradient rules must agree with finite differences.

    ``reference`` is a function on NumPy arrays that gives the right values. A float passes within
    ``atol + rtol * abs(expected)``, and the defaults depend on its dtype. Each mismatch starts with
    the name of its check, and ``skip`` names checks to leave out. ``low_precision=False`` is the
    same as ``skip="low_precision"``.
    """
    from pynative.debug.check import CHECKS, Checker

    op_def = get_op_def(op)
    with errors_of("check_op"):
        check_for(Callable | None)("reference", reference)
        check_for(bool)("low_precision", low_precision)
        rtol, atol = _checked_tolerance("rtol", rtol), _checked_tolerance("atol", atol)
        skipped = _checked_names(skip, CHECKS) + ([] if low_precision else ["low_precision"])
    if not samples or not all(isinstance(each, tuple) for each in samples):
        raise DispatchTypeError(
            f"check_op: {op_def.name} needs samples that are tuples, not {shown(samples)}."
        )
    checker = Checker(op_def, reference, rtol, atol, skipped)
    with autocast(None):
        problems = without_fp_warnings(checker.problems, samples)
    if problems:
        count = "1 check" if len(problems) == 1 else f"{len(problems)} checks"
        raise AssertionError("\n  ".join([f"{op_def.name} fails {count}:", *problems]))


def _checked_tolerance(name: str, value: Any) -> float | None:
    checked: float | None = check_for(float | None)(name, value)
    if checked is not None and not 0 <= checked < math.inf:
        raise DispatchValueError(f"{name} must be finite and 0 or more, not {shown(value)}.")
    return checked


def _checked_names(skip: Any, known: Sequence[str]) -> list[str]:
    if not isinstance(skip, Collection):
        raise DispatchTypeError(f"skip must be the name of a check or several, not {shown(skip)}.")
    names = [skip] if isinstance(skip, str) else list(skip)
    for name in names:
        if name not in known:
            raise DispatchValueError(
                f"skip has {shown(name)}, which is not a check that can be skipped."
                f"{suggest(name, known)}\nThose checks are {listed(known, 'and')}."
            )
    return names
