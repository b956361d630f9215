"""``compare_rules``: run a function under several rule sets, and find where the dtypes part."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ops.attributes import check_for
from ops.errors import DispatchError, DispatchValueError
from ops.promotion import get_rule_set
from pynative.debug.recording import record
from pynative.debug.tables import printable
from pynative.location import Location
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import errors_of, promotion
from pynative.tensor import Tensor

_check_function, _check_names = check_for(Callable), check_for(tuple[str, ...])


@attrs.frozen(repr=False)
class Difference:
    """A line where the same input dtypes have different outcomes."""

    location: Location
    op_name: str
    inputs: str
    outcomes: Mapping[str, str]
    """By rule set: the dtypes of the outputs, or why it refuses."""

    def __repr__(self) -> str:
        width = max(map(len, self.outcomes))
        rows = [
            f"  {name:{width}}  {printable(outcome)}" for name, outcome in self.outcomes.items()
        ]
        return "\n".join([f"{self.location}  {self.op_name}({self.inputs})", *rows])


class Comparison(tuple[Difference, ...]):
    """The differences, in the order that they ran. It is empty if the rule sets agree."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "The dtypes are the same under each rule set."


@attrs.frozen
class _Event:
    """One call under one rule set."""

    info: FrontendOpRunInfo
    outcome: str
    refused: bool = False

    @property
    def inputs(self) -> tuple[object, ...]:
        return tuple((each.given.dtype, each.given.weak) for each in self.info.operands)


def compare_rules(
    fn: Callable[..., object],
    /,
    *args: Any,
    rules: Sequence[str] = ("torch", "mindspore"),
    **kwargs: Any,
) -> Comparison:
    """Run ``fn`` under each rule set, and list the lines where dtypes first part or one refuses.

    A line that differs only because its inputs already do is left out. Each run gets copies of
    the tensors and arrays among the arguments, so the caller's are not written.
    """
    with errors_of("compare_rules"):
        _check_function("fn", fn)
        names = [get_rule_set(name).name for name in dict.fromkeys(_check_names("rules", rules))]
        if len(names) < 2:
            raise DispatchValueError(f"rules must name two rule sets or more, not {rules!r}.")
    runs = {name: dict(_run(name, fn, args, kwargs)) for name in names}
    found: dict[object, Difference] = {}
    for place in dict.fromkeys(itertools.chain(*runs.values())):
        events = {name: run[place] for name, run in runs.items() if place in run}
        parts = any(
            a.inputs == b.inputs and a.outcome != b.outcome
            for a, b in itertools.combinations(events.values(), 2)
        )
        if parts or any(event.refused for event in events.values()):
            info = max(events.values(), key=lambda event: event.refused).info
            inputs = ", ".join(str(each.given) for each in info.operands)
            outcomes = {
                name: events[name].outcome if name in events else "not reached" for name in names
            }
            key = (info.location, info.op_name, *outcomes.values())
            found.setdefault(key, Difference(info.location, info.op_name, inputs, outcomes))
    return Comparison(found.values())


def _run(
    name: str, fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[object, _Event]]:
    """Each call by its line, its op and its turn there, which lines up runs that branch."""
    args, kwargs = _copied((args, kwargs), {})
    last = []
    with promotion(name), record(limit=None) as calls:
        try:
            fn(*args, **kwargs)
        except DispatchError as error:
            if error.run_info is None:
                raise
            last = [_Event(error.run_info, f"refuses: {str(error).splitlines()[0]}", refused=True)]
    events = [_Event(call, ", ".join(spec.dtype.name for spec in call.outputs)) for call in calls]
    turns: dict[object, Iterator[int]] = {}
    for event in events + last:
        place = (event.info.location, event.info.op_name)
        yield (place, next(turns.setdefault(place, itertools.count()))), event


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_copied(each, memo) for each in value)
    if type(value) is dict:
        return {key: _copied(each, memo) for key, each in value.items()}
    return copy.deepcopy(value, memo) if isinstance(value, Tensor | np.ndarray) else value
