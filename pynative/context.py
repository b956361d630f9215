"""The context of the next call: the settings of the open scopes, and their stack of interceptors.

Entering a scope pushes a ``Frame``, which makes a new ``Context`` over the current one. The current
context is held in a context variable, so each thread and each asyncio task has its own.

An ``Interceptor`` is the one way in which a tool takes part in calls. The gradient tape, the
recorder, breakpoints, the audit and the tuner's rollback are all interceptors. A call passes the
stack from the newest interceptor to the oldest, and then its kernel runs.
"""

import abc
import contextvars
import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import attrs

from ops.device import CPU
from ops.extensions import is_set
from ops.op_def import AnyOp
from pynative.cast_cache import CastCache
from pynative.events import Cleanups, Event
from pynative.plan import Plan
from pynative.run_info import FrontendOpRunInfo, OpGradInfo
from pynative.settings import Settings

T = TypeVar("T")

DEBUG = is_set("PYNATIVE_DEBUG")


@attrs.define(eq=False, weakref_slot=False)
class Call(abc.ABC):
    """One call of an op, after the stages have decided its casts and before its kernel runs."""

    op: AnyOp
    plan: Plan | None
    """None for an internal op, and for an op of another framework."""
    values: Sequence[Any]
    """One value for each of the op's parameters, before any cast."""
    context: "Context"
    """The context of the caller."""
    frame: FrameType | None
    """A Python frame of the call. ``call_site.caller`` finds the user's line from it."""

    @property
    @abc.abstractmethod
    def info(self) -> FrontendOpRunInfo:
        """The run-info, which has the outputs after ``proceed``. A replay builds it on demand."""

    @abc.abstractmethod
    def run(self) -> Any:
        """Run the kernel. An interceptor calls ``proceed``, which ends here."""


Proceed = Callable[[Call], Any]


class Interceptor:
    """The base class. A subclass overrides only what it needs."""

    stages: frozenset[str] = frozenset()
    """The stages that ``after_stage`` is called for. With any, intercepted ops are not replayed."""

    sees_external_ops = True
    """Whether this interceptor sees PyTorch's ops, inside ``pn.torch.wrap``."""

    follows_values = True
    """Whether it relies on the caller getting the result that ``call`` saw, as a gradient does."""

    def intercepts(self, op: AnyOp) -> bool:
        """Whether to see the calls of an op. The answer is cached, and other ops stay fast."""
        return not op.tags.internal

    def call(self, call: Call, proceed: Proceed) -> Any:
        """Give the call's result. Only older interceptors see the ops that this method calls."""
        return proceed(call)

    def after_stage(self, info: FrontendOpRunInfo) -> None:
        """Look at a call after one of ``stages``. No interceptor sees the ops that this calls."""

    def event(self, event: Event) -> None:
        """React to something that is not a call. No interceptor sees the ops that this calls."""


@attrs.define(eq=False)
class Frame:
    """One entry into a scope, and what that entry adds to the context."""

    owner: object
    cleanups: Cleanups = attrs.Factory(list)
    """After an interrupt, one of the cleanups may be called a second time."""
    update: Callable[[Settings], Settings] | None = None
    cast_cache: CastCache | None = None
    """It is used unless an outer frame has one."""
    interceptor: Interceptor | None = None
    is_process_wide: bool = False
    """Whether the interceptor also sees the calls of every other thread and context."""
    serial: int | None = None
    """It orders the frames by the time of their push. None before the push."""
    is_removed: bool = False
    """Whether the scope ended while a scope inside it was still open."""

    def close(self) -> None:
        """Run the cleanups that have not finished yet."""
        while self.cleanups:
            self.cleanups[-1]()
            self.cleanups.pop()


PROCESS_WIDE: set[Frame] = set()
"""The open frames whose interceptors see all calls, also in threads that inherit no context."""


@attrs.define(eq=False, weakref_slot=False)
class Chain:
    """The interceptors of one op: the newest one, and the way to the older ones."""

    interceptor: Interceptor
    older: "InterceptorStack"
    """The stack that is in force while the newest interceptor runs."""
    proceed: Proceed
    interceptors: tuple[Interceptor, ...]
    """All of the op's interceptors, oldest first."""
    needs_stages: bool

    def run(self, call: Call) -> Any:
        """Take a call through the interceptors, and then run its kernel."""
        return run_in(
            call.context.with_stack(self.older), self.interceptor.call, call, self.proceed
        )


@attrs.define(eq=False, init=False, weakref_slot=False)
class InterceptorStack:
    """The frames that have an interceptor, oldest first. Contexts share a stack until it grows."""

    frames: tuple[Frame, ...]
    interceptors: tuple[Interceptor, ...]
    is_isolated: bool
    """Whether process-wide interceptors are left out, as they are while an interceptor runs."""
    chains: dict[AnyOp, Chain | None]
    """The cache of ``chain_for``. The compiled replay reads it."""
    _members: frozenset[Frame]
    _merged: "InterceptorStack | None"

    def __init__(self, frames: tuple[Frame, ...] = (), is_isolated: bool = False) -> None:
        self.frames, self.is_isolated, self._members = frames, is_isolated, frozenset(frames)
        self.interceptors = tuple([each.interceptor for each in frames if each.interceptor])
        self.chains, self._merged = {}, None

    def with_process_wide(self) -> "InterceptorStack":
        """This stack, merged with the process-wide interceptors that it lacks."""
        if self.is_isolated or self._members.issuperset(PROCESS_WIDE):
            return self
        merged = self._merged
        if merged is None or merged._members != self._members | PROCESS_WIDE:
            frames = sorted(self._members | PROCESS_WIDE, key=operator.attrgetter("serial"))
            merged = self._merged = InterceptorStack(tuple(frames))
        return merged

    def chain_for(self, op: AnyOp) -> Chain | None:
        """The interceptors in force that want an op's calls. None if there are none."""
        stack = self.with_process_wide()
        if not stack.frames:  # The empty stack lives for ever, so it must not hold on to ops.
            return None
        return stack.chains[op] if op in stack.chains else stack.add_chain(op)

    def add_chain(self, op: AnyOp) -> Chain | None:
        """Ask each interceptor whether it wants an op, and cache the outcome."""
        chain = None
        for i, each in enumerate(self.interceptors):
            if each.intercepts(op) and (each.sees_external_ops or not op.tags.external):
                older = InterceptorStack(self.frames[:i], is_isolated=True) if i else _NO_STACK
                if chain is None:
                    chain = Chain(each, older, run_kernel, (each,), bool(each.stages))
                else:
                    needs_stages = chain.needs_stages or bool(each.stages)
                    chain = Chain(each, older, chain.run, (*chain.interceptors, each), needs_stages)
        self.chains[op] = chain
        return chain


_NO_STACK = InterceptorStack(is_isolated=True)


@attrs.define(eq=False)
class Context:
    """A snapshot of the open scopes. It changes only if one of them ends out of order."""

    settings: Settings
    key: str | None
    """``settings.key``, or None if no plan may be replayed."""
    stack: InterceptorStack
    cast_cache: CastCache | None = None
    forward_call: Callable[[], OpGradInfo | None] | None = None
    """In a backward pass, it gives the forward call whose gradient is being computed."""
    frame: Frame | None = None
    outer: "Context | None" = None
    cached_with_stack: "Context | None" = None
    """The last result of ``with_stack``."""

    def pushed(self, frame: Frame) -> "Context":
        """This context with a frame on top."""
        settings, key, stack, cast_cache = self.settings, self.key, self.stack, self.cast_cache
        if not frame.is_removed:
            cast_cache = cast_cache or frame.cast_cache
            if frame.update:
                settings = frame.update(settings)
                key = None if DEBUG else settings.key
            if frame.interceptor:
                stack = InterceptorStack((*stack.frames, frame), stack.is_isolated)
        return Context(settings, key, stack, cast_cache, self.forward_call, frame, self)

    def with_stack(self, stack: InterceptorStack) -> "Context":
        """This context with other interceptors, for the time that an interceptor runs."""
        variant = self.cached_with_stack
        if variant is None or variant.stack is not stack:
            variant = Context(self.settings, self.key, stack, self.cast_cache, self.forward_call)
            self.cached_with_stack = variant
        return variant


CONTEXT = contextvars.ContextVar(
    "pynative.context",
    default=Context(Settings(), None if DEBUG else Settings().key, InterceptorStack()),  # noqa: B039
)
current_context = CONTEXT.get


def current_settings() -> Settings:
    """The settings of the open scopes."""
    return CONTEXT.get().settings


def run_in(context: Context, function: Callable[..., T], *args: Any) -> T:
    """Call a function with another context as the current one."""
    outer = CONTEXT.get()
    try:
        CONTEXT.set(context)
        result = function(*args)
        CONTEXT.set(outer)  # Not in `finally`, which an interrupt could cut short.
    except BaseException:
        CONTEXT.set(outer)
        raise
    return result


def untraced(function: Callable[..., T], *args: Any) -> T:
    """Call a function whose ops no interceptor sees."""
    return run_in(CONTEXT.get().with_stack(_NO_STACK), function, *args)


def untraced_with(settings: Settings, function: Callable[..., T], *args: Any) -> T:
    """Like ``untraced``, but with other settings."""
    outer, key = CONTEXT.get(), None if DEBUG else settings.key
    context = Context(settings, key, _NO_STACK, outer.cast_cache, outer.forward_call)
    return run_in(context, function, *args)


def run_kernel(call: Call) -> Any:
    """Run the kernel. If a user's kernel calls ops, all of the caller's interceptors see them."""
    if call.op.tags.numpy_kernel and call.plan and call.plan.device is CPU:
        return call.run()
    return run_in(call.context, call.run)


@attrs.define(eq=False, weakref_slot=False)
class _DirectCall(Call):
    _kernel: Callable[[], Any]
    _info: FrontendOpRunInfo | None

    @property
    def info(self) -> FrontendOpRunInfo:
        assert self._info is not None, "An internal op has no run-info."
        return self._info

    def run(self) -> Any:
        return self._kernel()


def intercept(
    op: AnyOp,
    values: Sequence[Any],
    kernel: Callable[[], T],
    plan: Plan | None = None,
    info: FrontendOpRunInfo | None = None,
) -> T:
    """Take a call through the interceptors that want it, and then call ``kernel()``."""
    context = CONTEXT.get()
    if not is_intercepted() or (chain := context.stack.chain_for(op)) is None:
        return kernel()
    return chain.run(_DirectCall(op, plan, values, context, None, kernel, info))  # type: ignore[no-any-return]


def is_intercepted() -> bool:
    """Whether any interceptor is in force."""
    stack = CONTEXT.get().stack
    return stack.frames != () or (not stack.is_isolated and len(PROCESS_WIDE) > 0)


def emit(event: Event) -> None:
    """Tell every interceptor in force of an event."""
    for interceptor in CONTEXT.get().stack.with_process_wide().interceptors:
        untraced(interceptor.event, event)
