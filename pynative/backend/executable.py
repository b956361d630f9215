"""``Executable``, a compiled plan, and the one function that runs a first call or a replay."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from numpy import ndarray

from ops.casting import ignore_fp_errors
from ops.spec import TensorSpec
from pynative.backend.inputs import Unwrap, unwrap_data
from pynative.backend.writeback import write_whole_buffers, writes_whole_buffer
from pynative.plan import Plan, written_in
from pynative.run_info import FrontendOpRunInfo
from pynative.tensor import Tensor, new_object

Kernel = Callable[..., Any]

GetRunInfo = Callable[[], FrontendOpRunInfo]
"""Gives the run-info of a running call. A replay builds one only if it is asked to."""

RUNNING: contextvars.ContextVar[GetRunInfo | None]
RUNNING = contextvars.ContextVar("pynative.running", default=None)
"""Set while a user's kernel runs."""


@attrs.define(eq=False, init=False, weakref_slot=False)
class Executable:
    """The three steps of a call: unwrap the inputs, call the kernel, and wrap the outputs."""

    plan: Plan
    unwrap_inputs: tuple[tuple[int, Unwrap], ...]
    """For each argument but the static attributes: its position, and the function from the
    caller's value to what the kernel gets."""
    kernel: Kernel
    wrap_outputs: Callable[["Executable", Any, Sequence[Any]], Any]
    """From the kernel's result and the caller's values to what the caller gets."""

    arguments: list[Any]
    """The kernel's arguments: the static attributes, with gaps for ``unwrap_inputs`` to fill."""
    keywords: tuple[str, ...]
    """The names of the last arguments, which are passed by keyword."""
    out_spec: TensorSpec
    """The spec of the only output. It is set only for a CPU plan with one output and no format."""
    out_dtype: Any
    """The NumPy dtype that a result needs for the fast path. None if there is no fast path."""
    out_parts: tuple[tuple[TensorSpec, Any], ...]
    """``out_spec`` and ``out_dtype`` for each output, if the op is a built-in with several."""
    out_container: type
    """The class that holds those outputs."""
    casts_in_kernel: bool
    """Whether the kernel makes the casts of the tensors, so that ``unwrap_inputs`` does not."""

    # Facts about the op, which are faster to read here.
    is_simple: bool
    """Whether the kernel is a built-in's that takes no keywords and writes nothing."""
    ignores_fp_errors: bool
    is_view: bool

    def __init__(
        self,
        plan: Plan,
        unwrap_inputs: tuple[tuple[int, Unwrap], ...],
        kernel: Kernel,
        wrap_outputs: Callable[["Executable", Any, Sequence[Any]], Any],
        keywords: tuple[str, ...],
    ) -> None:
        """``keywords`` are the first keyword-only parameters. The kernel does not get the rest."""
        op = plan.op
        self.plan, self.unwrap_inputs, self.wrap_outputs = plan, unwrap_inputs, wrap_outputs
        self.kernel = _unpacking_last_argument(kernel) if op.is_variadic else kernel
        self.keywords = keywords
        self.arguments = arguments = [None] * len(op.args)
        for position in op.static_positions:
            arguments[position] = plan.attributes[op.args[position].name]
        del arguments[len(arguments) - len(op.keyword_only) + len(keywords) :]
        self.out_dtype, self.casts_in_kernel, self.is_view = None, False, op.view
        self.is_simple = op.tags.numpy_kernel and not keywords and not op.writes
        # A view computes nothing, and a cast ignores errors by itself. A user's kernel may warn.
        self.ignores_fp_errors = op.tags.numpy_kernel and (op.writes or not op.view)


def _unpacking_last_argument(kernel: Kernel) -> Kernel:
    return lambda *args, **kwargs: kernel(*args[:-1], *args[-1], **kwargs)


def run_executable(
    executable: Executable, values: Sequence[Any], get_run_info: GetRunInfo | None = None
) -> Any:
    """Run a call. ``values`` has one item for each of the op's parameters."""
    kernel, arguments = executable.kernel, executable.arguments.copy()
    for position, unwrap in executable.unwrap_inputs:
        value = values[position]
        arguments[position] = value._data if unwrap is unwrap_data else unwrap(value)

    if not executable.is_simple:
        if executable.plan.op.writes:
            result = _call_writing_kernel(executable, arguments, values, get_run_info)
        else:
            result = _call_any_kernel(executable, arguments, get_run_info)
    elif not executable.ignores_fp_errors:
        result = kernel(*arguments)
    elif len(arguments) == 2:  # Passing *arguments would cost half as much as a small add.
        result = ignore_fp_errors().run(kernel, arguments[0], arguments[1])
    elif len(arguments) == 1:
        result = ignore_fp_errors().run(kernel, arguments[0])
    elif len(arguments) == 3:
        result = ignore_fp_errors().run(kernel, arguments[0], arguments[1], arguments[2])
    else:
        result = ignore_fp_errors().run(kernel, *arguments)

    # Most often a built-in's array is just as predicted, and needs only a Tensor around it.
    if (
        type(result) is not ndarray
        or result.dtype is not executable.out_dtype
        or result.shape != executable.out_spec.shape
        or (executable.is_view and (values[0]._storage is not None or values[0]._data is result))
    ):
        return executable.wrap_outputs(executable, result, values)
    tensor = new_object(Tensor)
    tensor._data = result
    tensor._spec = executable.out_spec
    tensor._storage = None
    return tensor


def _call_writing_kernel(
    executable: Executable,
    arguments: list[Any],
    values: Sequence[Any],
    get_run_info: GetRunInfo | None,
) -> Any:
    """Call a kernel that writes, and then update all that depends on the written memory."""
    targets = written_in(executable.plan.op, values)
    try:
        if not any(map(writes_whole_buffer, targets)):
            return _call_any_kernel(executable, arguments, get_run_info)
        write = functools.partial(_call_any_kernel, executable, arguments, get_run_info)
        return write_whole_buffers(targets, write)
    finally:  # Even a kernel that failed may have written.
        for tensor in targets:
            if tensor._storage is not None:
                tensor._storage.note_write()


def _call_any_kernel(
    executable: Executable, arguments: list[Any], get_run_info: GetRunInfo | None
) -> Any:
    """Call a kernel that takes keywords, or is a user's and may ask for its run-info."""
    keywords = {}
    first_keyword = len(arguments) - len(executable.keywords)
    for name in executable.keywords:
        keywords[name] = arguments.pop(first_keyword)
    if executable.plan.op.tags.numpy_kernel:
        return ignore_fp_errors().run(executable.kernel, *arguments, **keywords)
    outer = RUNNING.get()
    try:
        RUNNING.set(get_run_info or outer)
        result = executable.kernel(*arguments, **keywords)
        RUNNING.set(outer)  # Not in `finally`, which an interrupt could cut short.
        return result
    except BaseException:
        RUNNING.set(outer)
        raise


def current_run_info() -> FrontendOpRunInfo | None:
    """Inside a user's kernel, the run-info of the call that it serves. Elsewhere, None."""
    get_run_info = RUNNING.get()
    return None if get_run_info is None else get_run_info()
