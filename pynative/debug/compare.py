"""``compare_rules``: runs a function under several rule sets, and finds where dtypes differ."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from ops.attributes import check_for
from ops.errors import DispatchError, DispatchValueError, errors_of
from ops.promotion import get_rule_set
from pynative.debug.recording import Recorder
from pynative.debug.tables import printable
from pynative.debug.why import names_dtype
from pynative.return_types import return_type
from pynative.run_info import FrontendOpRunInfo, Location
from pynative.scopes import observe, promotion

_check_function, _check_names = check_for(Callable), check_for(tuple[str, ...])


@return_type
@attrs.frozen(repr=False)
class Difference:
    """A line where the same input dtypes have different outcomes."""

    location: Location
    op_name: str
    inputs: str
    outcomes: Mapping[str, str]
    """For each rule set, the dtypes of the outputs, or the error."""

    def __repr__(self) -> str:
        width = max(map(len, self.outcomes))
        rows = [
            f"  {name:{width}}  {printable(outcome)}" for name, outcome in self.outcomes.items()
        ]
        return "\n".join([f"{self.location}  {self.op_name}({self.inputs})", *rows])


@return_type
class Comparison(tuple[Difference, ...]):
    """The differences, in the order of the run. Empty if the rule sets agree."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "The dtypes are the same under each rule set."


@attrs.frozen
class _Event:
    """One call under one rule set."""

    info: FrontendOpRunInfo
    outcome: str
    sources: tuple[object, ...]
    """The keys of the calls that created its inputs."""


def compare(
    fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], rules: Sequence[str]
) -> Comparison:
    """Implement ``pn.compare_rules``."""
    with errors_of("compare_rules"):
        _check_function("fn", fn)
        names = [get_rule_set(name).name for name in dict.fromkeys(_check_names("rules", rules))]
        if len(names) < 2:
            raise DispatchValueError(f"rules must name two rule sets or more, not {rules!r}.")
    runs, errors = {}, {}
    for name in names:
        runs[name], errors[name] = _run(name, fn, args, kwargs)
    found = Comparison(_differences(runs))
    for name, error in errors.items():
        if error is not None and (not found or all(errors.values())):
            error.add_note(f"Raised under the {name} rules. Before that:\n{found}")
            raise error
    if not any(runs.values()):
        raise DispatchValueError("compare_rules: fn ran no op, so there is nothing to compare.")
    return found


def _differences(runs: Mapping[str, Mapping[object, _Event]]) -> list[Difference]:
    found: dict[object, Difference] = {}
    diverged = set()
    for call_key in dict.fromkeys(itertools.chain(*runs.values())):
        events = {name: run[call_key] for name, run in runs.items() if call_key in run}
        failed = [each.info for each in events.values() if each.info.error_message]
        if len({each.outcome for each in events.values()}) == 1 and not failed:
            continue
        diverged.add(call_key)
        asked = {each.info.attrs["dtype"] for each in events.values() if names_dtype(each.info)}
        follows = len(asked) > 1 or any(
            diverged.intersection(each.sources) for each in events.values()
        )
        if failed or not follows:
            info = failed[0] if failed else next(iter(events.values())).info
            inputs = ", ".join(str(each.given) for each in info.operands)
            outcomes = {
                name: events[name].outcome if name in events else "not reached" for name in runs
            }
            key = (info.location, info.op_name, *outcomes.values())
            found.setdefault(key, Difference(info.location, info.op_name, inputs, outcomes))
    return list(found.values())


def _run(
    name: str, fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[object, _Event], Exception | None]:
    """Run ``fn``, and key each call by line, op and repeat count, which aligns branching runs."""
    memo: dict[int, Any] = {}
    args = tuple(_copied(each, memo) for each in args)
    kwargs = {key: _copied(each, memo) for key, each in kwargs.items()}
    unfinished: dict[int, FrontendOpRunInfo] = {}
    failure = None

    def note_stage(info: FrontendOpRunInfo) -> None:  # This also sees errors that fn catches.
        unfinished[info.serial] = info
        if info.stage == "execute":
            del unfinished[info.serial]

    with promotion(name), Recorder(None) as calls, observe(note_stage):
        try:
            fn(*args, **kwargs)
        except Exception as error:
            if isinstance(error, DispatchError) and error.run_info is not None:
                unfinished[error.run_info.serial] = error.run_info
            else:
                failure = error

    events: dict[object, _Event] = {}
    call_keys: dict[int, object] = {}
    repeats: Counter[object] = Counter()
    failed = [each for each in unfinished.values() if each.error_message]
    for info in sorted([*calls, *failed], key=lambda each: each.serial):
        repeats[line := (info.location, info.op_name)] += 1
        call_key = call_keys[info.serial] = (line, repeats[line])
        if info.error_message:
            events[call_key] = _Event(info, f"refuses: {info.error_message.splitlines()[0]}", ())
        else:
            outcome = ", ".join(spec.dtype.name for spec in info.outputs)
            sources = tuple(call_keys.get(each.value) for each in info.operands)
            events[call_key] = _Event(info, outcome, sources)
    return events, failure


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except TypeError:  # Such as an open file, a lock or a module.
        return value
