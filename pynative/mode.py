"""The mode: everything that the open scopes say about the next call."""

import contextvars
import fnmatch
import functools
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

import attrs

from ops.args import AutocastRule
from ops.device import Device
from ops.dtype import Number
from ops.extensions import is_set
from ops.promotion import RULE_SETS, RuleSet
from pynative.backend.kept_casts import Keeper

T = TypeVar("T")


DEBUG = is_set("PYNATIVE_DEBUG")


@attrs.define(eq=False, weakref_slot=False)
class Policy:
    """What one ``autocast`` asks for."""

    dtype: Number
    level: Literal["auto", "all"]
    rules: Mapping[str, AutocastRule]
    keep_float32: tuple[str, ...]
    key: str
    """What plans depend on of all this."""


@attrs.define(eq=False, weakref_slot=False)
class Layer:
    """One entry into a scope."""

    owner: object
    apply: Callable[["Mode"], None]
    """Changes a fresh copy of the mode around it."""
    close: Callable[[], None] | None = None
    value: Any = None
    """What ``with ... as`` gives."""
    generator: int | None = None
    """The ``id`` of the frame that entered it, if that is a generator's or a coroutine's."""


class Watcher(Protocol):
    """Told of what happens to a tensor's values outside any op."""

    def read(self, tensor: Any, is_lent: bool) -> None:
        """They left for Python. If ``is_lent``, as an array that may share their memory."""

    def computed_by_numpy(self, tensor: Any, function_name: str) -> None:
        """A NumPy function is about to work on them."""

    def truncated(self, tensor: Any) -> None:
        """``int`` is about to drop the fraction of the one value."""

    def pickled(self, tensor: Any, data: bytes) -> None:
        """They have become the bytes of a pickle, as they also do in ``copy`` and ``deepcopy``."""

    def unpickled(self, data: bytes, tensor: Any) -> None:
        """Such bytes have become a tensor."""

    def copied(self, data: Any, tensor: Any) -> None:
        """``Tensor(data)`` has made a tensor."""

    def replaced(self, old: Any, new: Any) -> None:
        """A weight's memory has been swapped for another's, which amounts to a write."""

    def lost(self, reason: str) -> None:
        """Something works on values that cannot be followed."""

    def backward_begins(self, seeds: list[Any]) -> None:
        """A backward pass starts, from these gradients if the caller gave any."""

    def backward_ends(self, layers: list[list[Any]]) -> None:
        """It has stored these gradients, which are listed layer by layer."""


class Bridge(Protocol):
    """Another framework whose ops pass our stages."""

    def enter_autocast(self, policy: Policy | None) -> Callable[[], None]:
        """Put an ``autocast`` in force there too. What is returned ends that."""


class Tape(Protocol):
    """Told of each call while a function is differentiated."""

    def record(self, plan: Any, values: Sequence[Any], result: Any) -> None:
        """A call that writes nothing has run."""

    def before_write(self, plan: Any, values: Sequence[Any]) -> Callable[[Any], None]:
        """A call that writes is about to. What is returned is called with its result."""

    def copied(self, source: Any, copy: Any) -> None:
        """``Tensor(source)`` has made a tensor."""

    def follows(self, tensor: Any) -> bool:
        """Whether a gradient flows through a tensor."""

    def check_is_constant(self, tensor: Any, what: str) -> None:
        """Refuse a tensor that a gradient flows through, since ``what`` would lose that."""


TAPED = " taped"
"""The end of the key of a mode that has tapes."""


@attrs.define(eq=False)
class Mode:
    """A snapshot of the open scopes. A scope makes a new one over the old.

    Once current, it changes only if a scope that it holds is left out of turn, or by
    ``observe_everywhere`` and ``open_tape``.
    """

    rules: RuleSet = RULE_SETS["default"]
    policy: Policy | None = None
    keeper: Keeper | None = None
    scope: str = ""
    device: Device | None = None
    """The default for creation, if ``pn.device`` has set one."""
    observers: tuple[tuple[Callable[[Any], object], frozenset[str]], ...] = ()
    """Each with the names of the stages that it is called after."""
    observed_stages: frozenset[str] = frozenset()
    watchers: tuple[Watcher, ...] = ()
    bridge: Bridge | None = None
    tapes: Sequence[Tape] | None = None
    """Those of the functions that are being differentiated, in any thread."""
    op_grad_info: Any = None
    """In a backward pass that is observed, the forward call."""
    layer: Layer | None = None
    outer: "Mode | None" = None
    kept_by: str | None = None
    """The ``keep_float32`` pattern that covers the scope, if one does."""
    key: str | None = None if DEBUG else "default"
    """All that plans depend on, which leaves out scope names. None turns replay off."""
    is_unobserved: bool = False
    """Whether it only stands in for the mode of its layer, while observers run."""
    _unobserved: "Mode | None" = None

    def under(self, layer: Layer) -> "Mode":
        """This mode with a layer on top."""
        mode = object.__new__(Mode)
        mode.layer, mode.outer = layer, self
        mode.is_unobserved, mode._unobserved = False, None
        mode.rules, mode.policy, mode.keeper = self.rules, self.policy, self.keeper
        mode.scope, mode.device, mode.watchers = self.scope, self.device, self.watchers
        mode.observers, mode.observed_stages = self.observers, self.observed_stages
        mode.bridge, mode.tapes, mode.op_grad_info = self.bridge, self.tapes, self.op_grad_info
        layer.apply(mode)

        key, policy = mode.rules.name, mode.policy
        mode.kept_by = None
        if policy is not None:
            if policy.keep_float32 and mode.scope:
                mode.kept_by = covering(policy.keep_float32, mode.scope)
            key = f"{key} {policy.key}" if mode.kept_by is None else f"{key} {policy.key} kept"
        if mode.device is not None:
            key = f"{key} on {mode.device}"
        if mode.tapes is not None:
            key += TAPED
        mode.key = None if DEBUG or mode.observers else key
        return mode

    def unobserved(self) -> "Mode":
        """The mode that observers run in."""
        twin = self._unobserved
        if twin is None:
            twin = self.under(_UNOBSERVED)
            twin.layer, twin.outer = self.layer, self.outer  # No cycle, and no scope of its own.
            twin.is_unobserved = True
            self._unobserved = twin
        return twin


def _unobserve(mode: Mode) -> None:
    mode.observers, mode.observed_stages, mode.watchers = (), frozenset(), ()
    mode.bridge = mode.tapes = None


_UNOBSERVED = Layer(None, _unobserve)


@functools.lru_cache(maxsize=1024)
def covering(patterns: tuple[str, ...], scope: str) -> str | None:
    """The first pattern that matches a scope, or a scope above it."""
    for path in itertools.accumulate(scope.split("."), lambda outer, name: f"{outer}.{name}"):
        for pattern in patterns:
            if path == pattern or _compiled(pattern).match(path):
                return pattern
    return None


@functools.lru_cache(maxsize=1024)  # fnmatch's own cache grows to tens of megabytes.
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))


def literal_pattern(scope: str) -> str:
    """The ``keep_float32`` pattern for just this scope, whatever characters it holds."""
    return "".join(f"[{each}]" if each in "*?[" else each for each in scope)


_ROOT = Mode()
MODE = contextvars.ContextVar("pynative.mode", default=_ROOT)
current_mode = MODE.get


def run_unobserved(function: Callable[..., T], *args: Any) -> T:
    """Call a function whose ops no observer sees."""
    mode = MODE.get()
    try:
        MODE.set(mode.unobserved())
        result = function(*args)
        MODE.set(mode)  # Not in `finally`, which an interrupt could cut short.
    except BaseException:
        MODE.set(mode)
        raise
    return result


_open: dict[int, weakref.ref[Mode]] = {}
"""By ``id``, the mode of every open scope in any thread or task. A WeakSet is too slow."""

_ENDED = Layer(None, lambda mode: None)


def _open_modes() -> list[Mode]:
    """Each comes after the modes that it lies over."""
    alive = filter(None, [reference() for reference in list(_open.values())])
    return sorted(alive, key=lambda mode: len(list(_outwards(mode))))


def _innermost_open() -> Mode:
    mode = MODE.get()
    while mode.layer is _ENDED and mode.outer:
        mode = mode.outer
    return mode


def push(layer: Layer) -> None:
    """Put a layer on the current mode."""
    mode = _innermost_open().under(layer)
    _open[id(mode)] = weakref.ref(mode)
    MODE.set(mode)


def pop(owner: object, generator: int | None, is_abandoned: bool) -> None:
    """Take off the layer that ``owner`` opened, and close it.

    That is the top layer, unless a generator was suspended inside a scope. It may leave the scope
    at any time and in any context, as when it ``is_abandoned`` and the garbage collector closes it.
    """
    mode = _innermost_open()
    layer = mode.layer
    is_on_top = layer is not None and layer.owner is owner and layer.generator == generator
    if is_on_top and mode.outer and not mode.is_unobserved and not is_abandoned:
        MODE.set(mode.outer)
        _open.pop(id(mode), None)
    else:
        layer = _end_everywhere(owner, generator)
    if layer and layer.close:
        layer.close()


def _end_everywhere(owner: object, generator: int | None) -> Layer | None:
    """Take a layer out of the modes that hold it. No context can be set from outside it."""
    ours = {each.layer for each in _outwards(MODE.get())}
    entries = [each for each in _open_modes() if each.layer and each.layer.owner is owner]
    if not entries:
        return None

    def likelihood(mode: Mode) -> tuple[bool, bool]:
        return bool(mode.layer and mode.layer.generator == generator), mode.layer in ours

    ended = max(reversed(entries), key=likelihood)
    layer, ended.layer = ended.layer, _ENDED
    _open.pop(id(ended), None)
    for mode in [ended, *_open_modes()]:
        if ended in _outwards(mode):
            _refresh(mode)
    return layer


def _refresh(mode: Mode) -> None:
    """Derive a mode again, in place, after the one under it has changed."""
    if mode.outer and mode.layer:
        fresh = mode.outer.under(mode.layer)
        mode.key = None  # No plan is kept under the old key meanwhile.
        for name in attrs.fields_dict(Mode):
            setattr(mode, name, getattr(fresh, name))


def observe_everywhere(observer: Callable[[Any], object] | None) -> None:
    """Call ``observer`` after each call in every thread and task. None stops that."""
    stages = frozenset(["execute"] if observer else [])
    _ROOT.observers, _ROOT.observed_stages = ((observer, stages),) if observer else (), stages
    _set_roots_key()
    for mode in _open_modes():
        _refresh(mode)


def _set_roots_key() -> None:
    key = _ROOT.rules.name if _ROOT.tapes is None else _ROOT.rules.name + TAPED
    _ROOT.key = None if DEBUG or _ROOT.observers else key


_running_tapes: list[Tape] = []
_tapes_lock = threading.Lock()


def open_tape(tape: Tape, keeper: Keeper | None) -> Layer:
    """The layer that adds a tape. Until it closes, the tape hears from other threads too.

    They did not inherit the mode, and a gradient through a worker's ops would otherwise be lost.
    """

    def apply(mode: Mode) -> None:
        mode.tapes = tuple(dict.fromkeys((*(mode.tapes or ()), tape)))
        mode.keeper = mode.keeper or keeper

    def close() -> None:
        with _tapes_lock:
            _running_tapes.remove(tape)
            _ROOT.tapes = _running_tapes or None
            _set_roots_key()

    with _tapes_lock:
        _running_tapes.append(tape)
        _ROOT.tapes = _running_tapes
        _set_roots_key()
    return Layer(tape, apply, close)


def is_inside(owner: object) -> bool:
    """Whether this context is inside a layer that ``owner`` opened."""
    return any(mode.layer and mode.layer.owner is owner for mode in _outwards(MODE.get()))


def _outwards(mode: Mode | None) -> Iterator[Mode]:
    while mode is not None:
        yield mode
        mode = mode.outer


def lift_to(base: Mode) -> list[Layer]:
    """Make ``base`` current again, and give the layers that were over it, which stay unclosed."""
    below = set(_outwards(base))
    layers = []
    for mode in _outwards(MODE.get()):
        if mode.layer and mode.layer is not _ENDED and mode not in below:
            layers.append(mode.layer)
            _open.pop(id(mode), None)
    MODE.set(base)
    return layers[::-1]
