"""Runs a function under an audit."""

import inspect
from collections.abc import Callable
from typing import Any

from ops.errors import DispatchTypeError, shown
from pynative.call_site import caller
from pynative.debug.torch_objects import wrap_if_torch
from pynative.precision.auditor import Auditor
from pynative.precision.report import Report


def call_through(
    name: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return ``fn``'s result. A generator is run to its end, and gives a list."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise DispatchTypeError(
            f"{name}: fn must be a plain function or a generator, not {shown(fn)}."
        )
    result = wrap_if_torch(fn)(*args, **kwargs)
    return list(result) if inspect.isgenerator(result) else result


def audit(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    """Implement ``pn.audit``."""
    auditor = Auditor(caller())
    try:
        with auditor.watching_threads, auditor:
            result = call_through("audit", fn, args, kwargs)
    except Exception as error:
        report = auditor.conclude(None, has_returned=False)
        if report.culprit:
            error.add_note(f"The audit, up to this error:\n{report}")
        raise
    return auditor.conclude(result)
