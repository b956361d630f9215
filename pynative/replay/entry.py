"""An op's entry: its function, its plans, and the way to the pipeline where no plan fits."""

import builtins
import linecache
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from ops.casting import quiet, run_quietly
from ops.errors import DispatchError
from ops.op_def import AnyOp
from pynative import pipeline
from pynative.backend.reading import PYTHON_KINDS
from pynative.mode import Mode, current_mode
from pynative.pipeline.location import caller
from pynative.plan.calling import after_write, blame, run_users_kernel
from pynative.plan.plan import attribute_key, keyed_index, keyed_members, keyed_operand
from pynative.replay.entry_source import entry_source
from pynative.replay.plan_cache import PlanCache
from pynative.run_info import FrontendOpRunInfo, Location
from pynative.tensor import Parameter, Tensor, new_object

ABSENT = type("Absent", (), {"__repr__": lambda self: "<not given>"})()

_SHARED = {
    "ABSENT": ABSENT,
    "Exception": Exception,
    "KeyError": KeyError,
    "NUMBERS": frozenset(PYTHON_KINDS),
    "Parameter": Parameter,
    "RuntimeError": RuntimeError,
    "Tensor": Tensor,
    "after_write": after_write,
    "attribute_key": attribute_key,
    "current_mode": current_mode,
    "int": int,
    "keyed_index": keyed_index,
    "keyed_members": keyed_members,
    "keyed_operand": keyed_operand,
    "new_object": new_object,
    "quiet": quiet,
    "run_quietly": run_quietly,
    "run_users_kernel": run_users_kernel,
    "tuple": tuple,
    "type": type,
}
_ENTRIES: weakref.WeakSet["Entry"] = weakref.WeakSet()
_lock = threading.RLock()


def _stub(*args: Any, **kwargs: Any) -> Any:
    """The code of an entry until it is first called. It runs with the entry's own globals.

    Callers hold the function before then, and a wrapper would cost every call. So the function
    stays, and its ``__code__`` is replaced on first use. If its op is defined again after that,
    this code returns for good, and passes each call on.
    """
    return globals()["entry object"].compile()(*args, **kwargs)


class Entry:
    """The function for one op. It stays one object while its code, and even its op, is replaced.

    ``declines`` makes it a Python operator: it has the op's exact parameters, and answers
    NotImplemented for arguments that ``declines`` is true of.
    """

    def __init__(self, op: AnyOp, declines: Callable[..., bool] | None = None) -> None:
        self.declines = declines
        self.globals = {"__name__": __name__, "__builtins__": builtins, "entry object": self}
        self.function = types.FunctionType(_stub.__code__, self.globals)
        self._globals_are_taken = False
        self.define(op)
        with _lock:
            _ENTRIES.add(self)

    def define(self, op: AnyOp) -> None:
        """Serve this definition from now on. The code is written on the first call."""
        with _lock:
            self.op = op
            self.calls = _Calls(op, self.declines)
            self._compiled: Callable[..., Any] | None = None
            function = self.function
            function.__code__ = _stub.__code__
            function.__name__ = function.__qualname__ = op.name.rpartition(".")[2]
            function.__doc__ = op.doc or None
            vars(function).update(op_def=op, __wrapped__=op)

    def compile(self) -> Callable[..., Any]:
        """Give the function its real code, with source that debuggers and tracebacks can show."""
        if compiled := self._compiled:
            return compiled
        with _lock:
            if self._compiled:
                return self._compiled
            function, name = self.function, self.function.__name__
            if self._globals_are_taken:  # A call of the old code may still be reading them.
                fresh = {"__name__": __name__, "__builtins__": builtins}
                function = types.FunctionType(_stub.__code__, fresh, name)
            self._globals_are_taken = True
            source, prefix, constants = entry_source(self.op, strict_signature=bool(self.declines))
            own = {
                name: getattr(self.calls, name)
                for name in ("op", "plans", "replan", "first_call", "fail", "rebuild")
            }
            names = function.__globals__
            names.update({prefix + k: v for k, v in (_SHARED | own | constants).items()})
            file = f"<{'operator' if self.declines else 'entry'} of {self.op.name!r}>"
            linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
            made: dict[str, Any] = {}
            exec(compile(source, file, "exec"), names, made)
            function.__defaults__ = made["entry"].__defaults__
            function.__kwdefaults__ = made["entry"].__kwdefaults__
            function.__code__ = made["entry"].__code__.replace(co_name=name, co_qualname=name)
            self._compiled = function
            return function


class _Calls:
    """What the generated code calls when it cannot go on alone."""

    def __init__(self, op: AnyOp, declines: Callable[..., bool] | None) -> None:
        self.op, self.declines = op, declines
        self.cache = PlanCache()
        self.plans, self.replan = self.cache.plans, self.cache.replan

    def first_call(
        self,
        key: tuple[Any, ...] | None,
        given: tuple[Any, ...],
        extra: tuple[Any, ...] = (),
        unknown: dict[str, Any] | None = None,
    ) -> Any:
        """Run the whole pipeline, and keep its plan."""
        if key is None and self.declines and self.declines(*given):
            return NotImplemented
        op, mode = self.op, current_mode()
        info = self._begin(mode, caller(2), given, extra, unknown)
        plan = pipeline.run(info, mode)
        if key and plan:
            planned = tuple([given[i] for i, arg in enumerate(op.args) if arg.name in op.planned])
            self.cache.learn(key, planned, info, plan)
        return info.result

    def rebuild(
        self, mode: Mode, given: tuple[Any, ...], beyond: types.CodeType | None = None
    ) -> FrontendOpRunInfo:
        """The run-info that a replay did without, as it stands just before ``execute``."""
        info = self._begin(mode, caller(beyond=beyond), given)
        pipeline.run(info, mode, pipeline.WITHOUT_DATA)
        return info

    def fail(self, error: Exception, mode: Mode, given: tuple[Any, ...]) -> NoReturn:
        """Make a replay fail as a first call would, by taking its arguments through the stages."""
        try:
            info = self.rebuild(mode, given)
        except DispatchError as refusal:
            raise refusal from refusal.__cause__
        try:
            blame(error, info)
        except DispatchError as refusal:
            error = refusal
        if isinstance(error, DispatchError) and error.run_info is None:
            raise pipeline.sign(error, info).with_traceback(None) from error.__cause__
        raise error  # From here, so that a post-mortem debugger finds `info` on the way up.

    def _begin(
        self,
        mode: Mode,
        where: Location,
        given: tuple[Any, ...],
        extra: tuple[Any, ...] = (),
        unknown: dict[str, Any] | None = None,
    ) -> FrontendOpRunInfo:
        """Turn the entry's parameters back into the arguments of the call."""
        if self.declines:  # An operator has them all, by position.
            return pipeline.begin(self.op, given, {}, mode, where)
        args: list[Any] = []
        kwargs = unknown or {}
        for i, value in enumerate(given):
            if value is ABSENT:
                continue
            if i == len(args) < self.op.positional:
                args.append(value)
            elif self.op.args[i].variadic:
                args += value
            else:
                kwargs[self.op.args[i].name] = value
        return pipeline.begin(self.op, (*args, *extra), kwargs, mode, where)


def forget_plans() -> None:
    """Empty every plan cache, so that each call is a first call again."""
    with _lock:
        for entry in _ENTRIES:
            entry.calls.cache.clear()
