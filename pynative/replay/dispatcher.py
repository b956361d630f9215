"""``OpDispatcher``: how each call of one definition finds its plan, or goes to the pipeline."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import attrs

from ops.binding import bind
from ops.errors import DispatchError, reraise_if_from_signal
from ops.op_def import AnyOp
from pynative import pipeline
from pynative.backend.executable import Executable, GetRunInfo, run_executable
from pynative.call_site import caller
from pynative.context import Call, Chain, Context, current_context
from pynative.pipeline.execute import check_fits_in_memory, note_result, raise_for_call
from pynative.pipeline.mixed_precision import may_be_quantized
from pynative.replay.cache import Key, PlanCache
from pynative.replay.host_data import Reader, readers
from pynative.replay.keys import NO_KEY, KeyFunction, key_functions
from pynative.run_info import FrontendOpRunInfo

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Defers = Callable[..., bool]


@attrs.define(init=False, eq=False, repr=False)
class OpDispatcher:
    """Finds and runs the plans of one definition. A new definition gets a new dispatcher.

    For a Python operator, a call returns NotImplemented if ``defers(*args)`` is true.
    """

    op: AnyOp
    defers: Defers | None
    cache: PlanCache
    executables: dict[object, Any]
    key_functions: tuple[KeyFunction, ...]
    readers: list[tuple[int, Reader]]
    arity: int | None
    """How many positional arguments make a call that needs no binding."""
    defaults_after: dict[int, Args]
    """For each number of positional arguments that makes a whole call, the other values."""

    # Copies of the op's attributes, since the compiled replay can read only slots.
    positional: int
    defaults: Args
    keyword_positions: dict[str, int]
    numpy_kernel: bool
    writes: bool

    def __init__(self, op: AnyOp, defers: Defers | None) -> None:
        self.op, self.defers = op, defers
        self.cache = PlanCache(op)
        self.executables = self.cache.executables
        self.key_functions, self.readers = key_functions(op), readers(op)
        self.arity = op.positional if op.positional == len(op.args) else None
        least = max(op.required_positions, default=-1) + 1
        self.defaults_after = {n: op.defaults[n:] for n in range(least, op.positional + 1)}
        self.positional, self.defaults = op.positional, op.defaults
        self.keyword_positions = op.keyword_positions
        self.numpy_kernel, self.writes = op.tags.numpy_kernel, op.writes

    def bind(self, args: Args, kwargs: Kwargs) -> Sequence[Any]:
        """One value for each of the op's parameters."""
        defaults = None if kwargs else self.defaults_after.get(len(args))
        return bind(self.op, args, kwargs) if defaults is None else args + defaults

    def convert_host_arrays(self, values: Sequence[Any]) -> Sequence[Any]:
        """A call's values, with its arrays as tensors where that makes no difference."""
        settings = current_context().settings
        if settings.device is not None and self.op.takes_device:
            return values  # An array goes to the default device, where a tensor would stay.
        converted = list(values)
        for position, read in self.readers:
            converted[position] = read(values[position], values, settings.rules)
        return converted

    def run(self, executable: Executable, values: Sequence[Any], args: Args, kwargs: Kwargs) -> Any:
        """Run an executable whose kernel may ask for its run-info."""
        return run_executable(executable, values, self.run_info_getter(args, kwargs))

    def run_info_getter(self, args: Args, kwargs: Kwargs) -> GetRunInfo:
        """A function that builds this call's run-info, as of this context and this line."""
        return partial(_rebuild, self.op, current_context(), args, kwargs, sys._getframe().f_back)

    def find(self, values: Sequence[Any]) -> Executable | None:
        """The executable for just these sizes, if the stages have seen their dtypes and ranks."""
        key = self._key(values)
        return None if NO_KEY in key else self.cache.find(key, values, needs_sizes=True)

    def miss(self, chain: Chain | None, values: Sequence[Any], args: Args, kwargs: Kwargs) -> Any:
        """Run a call for which the first lookup found no executable."""
        try:
            key = self._key(values)
            if NO_KEY in key:
                values = self.convert_host_arrays(values)
                key = self._key(values)
            # Interceptors read the specs in a call's plan.
            executable = None if NO_KEY in key else self.cache.find(key, values, chain is not None)
            if executable is not None and chain is None:
                return self.run(executable, values, args, kwargs)
        except Exception as error:
            self.fail(error, args, kwargs)
        if executable is None or chain is None:
            return self.first_call(args, kwargs, values)
        return self.intercept(chain, executable, values, args, kwargs, None)

    def _key(self, values: Sequence[Any]) -> Key:
        key: list[object] = [current_context().key]
        for i, key_function in enumerate(self.key_functions):
            key.append(key_function(values[i]))
        return tuple(key)

    def first_call(self, args: Args, kwargs: Kwargs, values: Sequence[Any] | None = None) -> Any:
        """Run the whole pipeline, and cache its executable under the key of ``values``."""
        if self.defers and self.defers(*args):
            return NotImplemented
        context = current_context()
        key = None if values is None else self._key(values)
        info = pipeline.begin(self.op, args, kwargs, context)
        executable = pipeline.run(info, context)
        if may_be_quantized(info, context.settings):
            return info.result
        # The context's key changes if one of its scopes ends out of order during the call.
        if executable and key and NO_KEY not in key and key[0] and key[0] == context.key:
            self.cache.add(key, values or (), info, executable)
        return info.result

    def intercept(
        self,
        chain: Chain,
        executable: Executable,
        values: Sequence[Any],
        args: Args,
        kwargs: Kwargs,
        frame: FrameType | None,
    ) -> Any:
        """Replay a call through the interceptors that want it."""
        call = ReplayedCall(self.op, executable.plan, values, current_context(), frame)
        call.executable, call.args, call.kwargs, call.built_info = executable, args, kwargs, None
        try:
            return chain.run(call)
        except DispatchError as error:
            call.raise_with_info(error)

    def fail(self, error: Exception, args: Args, kwargs: Kwargs) -> NoReturn:
        """Make a replay fail as a first call would."""
        _fail(error, self.run_info_getter(args, kwargs))


class ReplayedCall(Call):
    """A call that skipped the stages, and takes them only if its run-info is asked for."""

    __slots__ = ("args", "built_info", "executable", "kwargs", "result")

    executable: Executable
    args: Args
    kwargs: Kwargs | None
    built_info: FrontendOpRunInfo | None
    result: Any

    @property
    def info(self) -> FrontendOpRunInfo:
        if self.built_info is None:
            self.built_info = _rebuild(self.op, self.context, self.args, self.kwargs, self.frame)
            if hasattr(self, "result"):
                note_result(self.built_info, self.result)
        return self.built_info

    def run(self) -> Any:
        try:
            self.result = run_executable(self.executable, self.values, lambda: self.info)
        except Exception as error:
            self.fail(error)
        if self.built_info is not None:
            note_result(self.built_info, self.result)
        return self.result

    def fail(self, error: Exception) -> NoReturn:
        """Raise the error of the kernel as a first call would."""
        _fail(error, lambda: self.info)

    def raise_with_info(self, error: Exception) -> NoReturn:
        """Raise the error of an interceptor as a first call would."""
        if isinstance(error, DispatchError) and error.run_info is None:
            pipeline.attach_run_info(error, self.info)
        raise error


def _rebuild(
    op: AnyOp, context: Context, args: Args, kwargs: Kwargs | None, frame: FrameType | None
) -> FrontendOpRunInfo:
    """Build the run-info of a replayed call, by running the stages before ``execute``."""
    info = pipeline.begin(op, args, kwargs or {}, context, caller(frame))
    return pipeline.run_without_data(info, context.settings)


def _fail(error: Exception, get_run_info: GetRunInfo) -> NoReturn:
    """Raise the error of a replay as a first call would, with the call's run-info."""
    reraise_if_from_signal(error)
    try:
        info = get_run_info()
    except DispatchError as earlier:  # A first call would have stopped in an earlier stage.
        raise earlier from earlier.__cause__
    try:
        if info.op_def.tags.checks_sizes:  # The replay may have skipped this check.
            check_fits_in_memory(info.op_def, info.out_specs)
        raise_for_call(error, info)
    except DispatchError as converted:
        if converted.run_info is not None:  # It comes from an op inside a kernel.
            raise
        # The traceback ends here, so a post-mortem debugger opens beside `info`.
        converted = pipeline.attach_run_info(converted, info).with_traceback(None)
        raise converted from converted.__cause__
