"""A recording: the run-infos of the calls in a block, and the questions that they answer."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

from ops.attributes import check_for
from ops.errors import DispatchTypeError, DispatchValueError, errors_of, shown
from ops.op_def import AnyOp
from pynative.call_site import debugger_depth
from pynative.context import Call, Frame, Interceptor, Proceed
from pynative.debug.calls import RecordedCall, origin_of, recorded, set_origin
from pynative.debug.cast_summary import CastSummary, summarise_casts
from pynative.debug.repeats import Repeat, key_of, run_repeat
from pynative.debug.tables import counted, table
from pynative.debug.torch_objects import as_pynative
from pynative.debug.why import Why, trace_back
from pynative.foreign import name_of_op
from pynative.patterns import match_scope
from pynative.scopes.base import Scope
from pynative.tensor import COPY, READ, Tensor
from pynative.writing import checked_suffix, write_whole

_LISTED = 40  # A longer recording prints as a summary.
_check_scope = check_for(str | None)


class Recording(Sequence[RecordedCall]):
    """Finished run-infos, in order. Specs stand where the tensors were, so it holds no data."""

    def __init__(self, calls: Iterable[RecordedCall] = (), limit: int | None = None) -> None:
        self._calls: list[RecordedCall | Repeat] = list(calls)
        self._limit = limit
        self._dropped: Counter[str] = Counter()
        self._whole = self  # What it was filtered from.
        self._save_values: Callable[[str | os.PathLike[str]], None] | None = None

    @overload
    def __getitem__(self, index: int) -> RecordedCall: ...
    @overload
    def __getitem__(self, index: slice) -> "Recording": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(map(self._built, range(len(self._calls))[index]))
        return self._built(index)

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[RecordedCall]:
        return map(self._built, range(len(self._calls)))

    def _built(self, position: int) -> RecordedCall:
        call = self._calls[position]
        if isinstance(call, Repeat):
            call = self._calls[position] = call.build()
        return call

    @property
    def _is_full(self) -> bool:
        return self._limit is not None and len(self._calls) >= self._limit

    @property
    def dropped(self) -> int:
        """How many calls came after the limit."""
        return self._whole._dropped.total()

    @property
    def dropped_note(self) -> str:
        """What was dropped, in a sentence. Empty if nothing was."""
        if not self.dropped:
            return ""
        whole = self._whole
        ops = ", ".join(f"{count:,} {name}" for name, count in whole._dropped.most_common(5))
        return (
            f"Dropped {counted(self.dropped, 'call')} past the limit of {whole._limit:,} "
            f"({ops}{', ...' if len(whole._dropped) > 5 else ''}). Raise it with record(limit=...)."
        )

    def filter(self, op: Any = None, scope: str | None = None) -> "Recording":
        """The calls of an op, and those in a scope or below it. ``scope`` may hold ``*``.

        If no recorded path starts with ``scope``, it may start further down, as ``"mlp"`` does in
        ``layers.0.mlp``.
        """
        with errors_of("filter"):
            name = None if op is None else name_of_op(op)
            _check_scope("scope", scope)
        scopes = None if scope is None else _matching(scope, {call.scope for call in self._whole})
        return self._part(
            call
            for call in self
            if (name is None or call.op_def.answers_to(name))
            and (scopes is None or call.scope in scopes)
        )

    def why(self, tensor: Any) -> Why:
        """The call that decided a tensor's dtype: its rule, its argument and its line."""
        given, tensor = tensor, as_pynative(tensor)
        if not isinstance(tensor, Tensor):
            raise DispatchTypeError(f"why: tensor must be a Tensor, not {shown(tensor)}.")
        by_serial: dict[Any, RecordedCall] = {call.serial: call for call in self._whole}
        last = by_serial.get(origin_of(tensor, is_external=tensor is not given))
        if last is None:
            problem = f"why: no call in this recording made this {tensor.spec}."
            raise DispatchValueError(f"{problem} {self.dropped_note}".strip())
        return trace_back(tensor.dtype, last, by_serial)

    def casts(self) -> CastSummary:
        """The implicit casts by source line, with their counts and bytes, costliest first."""
        return summarise_casts(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace (``.json``), which Perfetto opens, or one web page (``.html``).

        A recording with ``values=True`` can also write the run for ``compare`` (``.safetensors``).
        """
        from pynative.debug.page import page_html
        from pynative.debug.trace import trace_json

        suffix = checked_suffix(path, ".json", ".html", ".safetensors")
        if suffix == ".safetensors":
            if self._save_values is None:
                raise DispatchValueError(
                    "save: a .safetensors file needs a whole recording of pn.record(values=True)."
                )
            self._save_values(path)
            return
        if suffix == ".json":
            text = trace_json(self, self.dropped_note)
        else:
            text = page_html(self, self.dropped_note, self._whole)
        write_whole(path, text.encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        body = self._listing() if len(self) <= _LISTED else self._summary()
        head = counted(len(self), "call")
        return "\n".join(part for part in (head, body if self else "", self.dropped_note) if part)

    def _repr_html_(self) -> str:
        from pynative.debug.page import notebook_html

        return notebook_html(self, self.dropped_note, self._whole)

    def _listing(self) -> str:
        rows = [
            (i, call.op_name, _inputs(call), _few(call.outputs), call.scope, call.location)
            for i, call in enumerate(self)
        ]
        return table(("#", "op", "inputs", "outputs", "scope", "line"), rows)

    def _summary(self) -> str:
        groups: dict[tuple[object, ...], list[RecordedCall]] = {}
        for call in self:
            dtypes = ", ".join(dict.fromkeys(spec.dtype.name for spec in call.outputs))
            groups.setdefault((call.op_name, dtypes, call.location), []).append(call)
        ranked = sorted(groups.items(), key=lambda item: -len(item[1]))
        rows = [
            (*key, len(calls), sum(len(c.casts) for c in calls)) for key, calls in ranked[:_LISTED]
        ]
        rest = f"\nand {len(ranked) - _LISTED:,} more rows" if len(ranked) > _LISTED else ""
        hint = "\nTo list calls one by one, slice the recording or filter it."
        return table(("op", "gives", "line", "calls", "casts"), rows) + rest + hint

    def _part(self, calls: Iterable[RecordedCall]) -> "Recording":
        part = Recording(calls)
        part._whole = self._whole
        return part


def _matching(pattern: str, scopes: set[str]) -> set[str]:
    """The scopes that match a pattern from their top, or else those that match it further down."""

    def matches_from(scope: str, depth: int) -> bool:
        return match_scope((pattern,), scope.split(".", depth)[-1]) is not None

    return {scope for scope in scopes if matches_from(scope, 0)} or {
        scope
        for scope in scopes
        if any(matches_from(scope, depth + 1) for depth in range(scope.count(".")))
    }


def _inputs(call: RecordedCall) -> str:
    texts = []
    for each in call.operands:
        is_cast = not each.given.weak and each.spec.dtype is not each.given.dtype
        texts.append(f"{each.given} -> {each.spec.dtype}" if is_cast else each.given)
    return _few(texts)


def _few(items: Sequence[object]) -> str:
    return ", ".join(map(str, items if len(items) <= 3 else [*items[:2], f"{len(items) - 2} more"]))


class _RecordingInterceptor(Interceptor):
    """Adds each call that finishes to a recording."""

    follows_values = False

    def __init__(self, recording: Recording) -> None:
        self._recording: Recording | None = recording
        self._debugger_depth = debugger_depth()
        self._by_key: dict[object, RecordedCall] = {}

    def intercepts(self, op: AnyOp) -> bool:
        return op is not READ

    def call(self, call: Call, proceed: Proceed) -> Any:
        recording = self._recording
        # An asyncio task may outlive the scope, and a debugger may evaluate ops inside it.
        if recording is None or debugger_depth() > self._debugger_depth:
            return proceed(call)
        if call.op is COPY:
            return _with_origin_of(call.values[0], proceed(call))
        result, record = (proceed(call), None) if recording._is_full else self._run(call, proceed)
        if record is None or recording._is_full:
            recording._dropped[call.op.name] += 1
        else:
            recording._calls.append(record)
        return result

    def _run(self, call: Call, proceed: Proceed) -> tuple[Any, RecordedCall | Repeat]:
        # Two recordings must give a call the same serial, which they get from its one run-info.
        key = key_of(call) if len(_open) == 1 else None
        if (earlier := self._by_key.get(key)) is not None:
            return run_repeat(call, proceed, earlier)
        info = call.info  # Its clock starts before the kernel.
        result, record = proceed(call), recorded(info)
        if key is not None:
            self._by_key[key] = record
        return result, record

    def close(self) -> None:
        self._recording = None
        _open.discard(self)


_open: set[_RecordingInterceptor] = set()


def _with_origin_of(source: Any, copy: Tensor) -> Tensor:
    """A copy in the same dtype owes that dtype to the call that made its source."""
    is_plain_copy = isinstance(source, Tensor) and source.dtype is copy.dtype
    if is_plain_copy and (origin := origin_of(source)) is not None:
        set_origin(copy, origin)
    return copy


class Recorder(Scope[Recording]):
    """The scope behind ``pn.record``. Each entry gives a new recording."""

    def __init__(self, limit: int | None, all_threads: bool = False) -> None:
        self._limit, self._all_threads = limit, all_threads

    def _open(self, frame: Frame) -> Recording:
        recording = Recording(limit=self._limit)
        frame.interceptor = interceptor = _RecordingInterceptor(recording)
        frame.is_process_wide = self._all_threads
        frame.cleanups.append(interceptor.close)
        _open.add(interceptor)
        return recording
