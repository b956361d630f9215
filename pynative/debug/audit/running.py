"""Running a function under an audit."""

import dataclasses
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from ops.errors import DispatchTypeError, shown
from pynative.debug.audit.auditor import Auditor
from pynative.debug.audit.report import Report
from pynative.tensor import Tensor


def call_through(
    name: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """``fn``'s result. A generator is run to its end, and gives a list."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise DispatchTypeError(
            f"{name}: fn must be a plain function or a generator, not {shown(fn)}."
        )
    result = fn(*args, **kwargs)
    return list(result) if inspect.isgenerator(result) else result


def leaves(result: Any, within: tuple[int, ...] = ()) -> Iterator[Any]:
    """What is inside nested tuples, lists, dicts and plain records."""
    members: Any = result.values() if isinstance(result, Mapping) else result
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        members = [getattr(result, each.name) for each in dataclasses.fields(result)]
    elif attrs.has(type(result)):
        members = attrs.astuple(result, recurse=False)
    elif isinstance(result, types.SimpleNamespace):
        members = vars(result).values()
    elif not isinstance(result, Mapping | list | tuple):
        yield result
        return
    for each in () if id(result) in within else members:
        yield from leaves(each, (*within, id(result)))


def audit(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    """What ``pn.audit`` does."""
    auditor = Auditor()
    try:
        with auditor:
            result = call_through("audit", fn, args, kwargs)
    except Exception as error:
        report = conclude(auditor, None)
        if report.culprit:
            error.add_note(f"The audit, up to this error:\n{report}")
        raise
    return conclude(auditor, result)


def conclude(auditor: Auditor, result: Any) -> Report:
    """The report on a run that has ended."""
    auditor.conclude(each for each in leaves(result) if isinstance(each, Tensor))
    return Report(
        tuple(auditor.findings), result, auditor.dtype, tuple(auditor.ranges), auditor.policy
    )
