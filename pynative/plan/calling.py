"""Around a kernel: telling it which call it serves, and cleaning up after it."""

import contextvars
import functools
import types
from collections.abc import Callable
from typing import Any

from ops.errors import DefinitionError, DispatchError, as_refusal, listed
from ops.op_def import AnyOp
from pynative.run_info import FrontendOpRunInfo

# On a replay there is no run-info, so this holds a function that makes one, and its arguments.
Running = FrontendOpRunInfo | tuple[Any, ...]
_RUNNING: contextvars.ContextVar[Running | None] = contextvars.ContextVar("running", default=None)


def run_users_kernel(
    call: Running, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a kernel in the caller's context, where ``current_run_info`` finds its call."""
    token = _RUNNING.set(call)
    try:
        return kernel(*args, **kwargs)
    finally:
        _RUNNING.reset(token)


def takes_all_by_position(op: AnyOp) -> bool:
    """Whether a plan's kernel gets even its keyword-only arguments by position."""
    return op.builtin and not any(arg.variadic for arg in op.args)


@functools.cache
def by_position(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A built-in's kernel with no keyword-only parameters, since Python passes those slowly."""
    if not isinstance(kernel, types.FunctionType) or not kernel.__code__.co_kwonlyargcount:
        return kernel
    code = kernel.__code__
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    return types.FunctionType(code, kernel.__globals__, closure=kernel.__closure__)


def current_run_info() -> FrontendOpRunInfo | None:
    """Inside a user's kernel, the run-info of the call that it serves. Elsewhere, None."""
    call = _RUNNING.get()
    if isinstance(call, tuple):
        rebuild: Callable[..., FrontendOpRunInfo] = call[0]
        return rebuild(*call[1:], beyond=run_users_kernel.__code__)
    return call


def blame(error: Exception, info: FrontendOpRunInfo) -> None:
    """Raise the refusal that a kernel's exception stands for, or add a note to a user's own."""
    guarded = [each.name for each in info.operands if not each.mark.write]
    if info.op_def.builtin:
        refusal = as_refusal(error)
        if refusal and refusal is not error:
            raise refusal from error
    elif type(error) is ValueError and "read-only" in str(error) and guarded:
        names = listed(guarded)
        raise DefinitionError(
            f"the kernel wrote to a read-only array. If that is {names}, work on a copy, "
            "or mark it as Annotated[Any, Input(write=True)]."
        ) from error
    elif not isinstance(error, DispatchError) or error.run_info is not None:
        error.add_note(f"Raised by the kernel of {info}")


def after_write(op: AnyOp, values: tuple[Any, ...]) -> None:
    """Drop the kept casts of whatever the kernel may have written, even if it failed."""
    for mark, value in zip(op.marks, values, strict=True):
        if mark.write and value is not None:
            for tensor in value if isinstance(value, list | tuple) else (value,):
                if tensor._master is not None:
                    tensor._master.drop_casts()
