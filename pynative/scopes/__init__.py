"""Users' scopes: ``autocast``, ``promotion``, ``device``, ``scope`` and ``observe``."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs

from ops.args import AutocastRule
from ops.attributes import check_for
from ops.device import CPU, Device
from ops.dtype import HALVES, Number, as_dtype, bfloat16, float16, float32
from ops.errors import (
    DispatchError,
    DispatchTypeError,
    DispatchValueError,
    errors_of,
    reworded,
    shown,
)
from ops.promotion import get_rule_set
from pynative.call_site import debugger_depth, warn_at_caller
from pynative.cast_cache import CastCache
from pynative.context import Frame, Interceptor, emit, is_intercepted
from pynative.devices import BACKENDS
from pynative.events import AutocastBegins, Cleanups
from pynative.foreign import name_of_op
from pynative.layer_recipes import LayerRecipes, checked_recipes
from pynative.pipeline import STAGES
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes.base import Scope
from pynative.settings import AutocastPolicy, Settings

_LOW_DTYPES = (*HALVES, float32)
_check_level = check_for(Literal["auto", "all"])
_check_rules = check_for(Mapping)
_check_rule = check_for(AutocastRule)
_check_patterns = check_for(tuple[str, ...])


def _low_dtype(value: Any) -> Number:
    dtype = as_dtype(value)
    if dtype not in _LOW_DTYPES:
        raise DispatchValueError(f"dtype must be float16, bfloat16, float32 or None, not {dtype}.")
    return dtype


@functools.lru_cache(maxsize=256)
def _policy(dtype: Number, level: Any, rules: tuple[Any, ...], keep: Any) -> AutocastPolicy:
    return AutocastPolicy(dtype, level, dict(rules), keep)


def _with_recipes(policy: AutocastPolicy, recipe: Any, cleanups: Cleanups) -> AutocastPolicy:
    recipes, outer_error = LayerRecipes(checked_recipes(recipe), cleanups), sys.exception()

    def close() -> None:
        for problem in recipes.close():
            if sys.exception() is outer_error:  # A block that has failed may not have got so far.
                warn_at_caller(f"autocast: {problem}")

    cleanups.append(close)
    options = policy.dtype, policy.level, policy.rules, policy.keep_float32
    return AutocastPolicy(*options, recipe, recipes)


class autocast(Scope[None]):
    """Run ops in a low-precision ``dtype``. ``autocast(None)`` turns that off.

    At ``level="auto"`` each op follows its own rule, and at "all" every op runs low. ``rules``
    changes the rule of ops, by name. Ops run in float32 in the scopes that match a pattern of
    ``keep_float32``, and in the scopes below those.

    ``recipe`` also quantises linear layers, as with "mxfp4". A dict gives a name or None for each
    pattern of scopes, and the first pattern that matches wins.
    """

    recipe: str | Mapping[str, str | None] | None = None

    def __init__(
        self,
        dtype: Any = float16,
        *,
        level: Literal["auto", "all"] = "auto",
        rules: Mapping[Any, AutocastRule] | None = None,
        keep_float32: Sequence[str] = (),
        recipe: str | Mapping[str, str | None] | None = None,
    ) -> None:
        # Some programs enter this for each op, so the usual arguments skip their checks.
        self.dtype: Number | None = None
        self.level = level
        self.rules: dict[str, AutocastRule] = {}
        self.keep_float32: tuple[str, ...] = ()
        try:
            if dtype is float16 or dtype is bfloat16:
                self.dtype = dtype
            elif dtype is not None:
                self.dtype = _low_dtype(dtype)
            if type(level) is not str or level != "auto":
                self.level = _check_level("level", level)
            if rules is not None:
                for op, rule in _check_rules("rules", rules).items():
                    name = name_of_op(op)
                    self.rules[name] = _check_rule(f"the rule for {name}", rule)
            if type(keep_float32) is not tuple or keep_float32:
                patterns = [keep_float32] if isinstance(keep_float32, str) else keep_float32
                self.keep_float32 = _check_patterns("keep_float32", patterns)
            if recipe is not None:
                checked_recipes(recipe)
                self.recipe = recipe if isinstance(recipe, str) else dict(recipe)
                if dtype is None:
                    raise DispatchValueError("a recipe needs a dtype, such as float32.")
        except DispatchError as error:
            raise reworded(error, before="autocast: ") from None

    def __repr__(self) -> str:
        options = {
            "level": None if self.level == "auto" else self.level,
            "rules": self.rules,
            "keep_float32": list(self.keep_float32),
            "recipe": self.recipe,
        }
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        dtype = f"pn.{self.dtype}" if self.dtype else "None"
        return f"pn.autocast({dtype}{given})"

    def _open(self, frame: Frame) -> None:
        policy = None
        if self.dtype is not None:
            rules = tuple(self.rules.items()) if self.rules else ()
            policy = _policy(self.dtype, self.level, rules, tuple(self.keep_float32))
            if self.recipe is not None:
                policy = _with_recipes(policy, self.recipe, frame.cleanups)
        frame.update = lambda old: attrs.evolve(old, autocast=policy)
        if policy is not None:
            frame.cast_cache = CastCache()
            frame.cleanups.append(frame.cast_cache.release)
        if is_intercepted():
            emit(AutocastBegins(policy, frame.cleanups))


class promotion(Scope[None]):
    """Promote dtypes by a rule set: "default", "strict", "mindspore", "torch" or "numpy"."""

    def __init__(self, name: str) -> None:
        with errors_of("promotion"):
            self._rules = get_rule_set(name)

    def _open(self, frame: Frame) -> None:
        frame.update = lambda old: attrs.evolve(old, rules=self._rules)


class device(Scope[None]):
    """Make new tensors on a device, such as "meta", unless a call names another."""

    def __init__(self, name: str) -> None:
        with errors_of("device"):
            self._device = Device(name)
            BACKENDS[self._device]  # A missing extra is named now.

    def _open(self, frame: Frame) -> None:
        default = None if self._device is CPU else self._device
        frame.update = lambda old: attrs.evolve(old, device=default)


class scope(Scope[None]):
    """Name the ops inside. Nested names are joined with dots."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            kind = DispatchValueError if isinstance(name, str) else DispatchTypeError
            raise kind(f"scope: name must be a string that is not empty, not {shown(name)}.")
        self._name = name

    def _open(self, frame: Frame) -> None:
        frame.update = self._update

    def _update(self, old: Settings) -> Settings:
        path = f"{old.scope}.{self._name}" if old.scope else self._name
        return attrs.evolve(old, scope=path)


class _Observer(Interceptor):
    stages = frozenset(stage.__name__ for stage in STAGES)
    follows_values = False

    def __init__(self, callback: Callable[[FrontendOpRunInfo], object]) -> None:
        self._callback, self._debugger_depth = callback, debugger_depth()

    def after_stage(self, info: FrontendOpRunInfo) -> None:
        if debugger_depth() <= self._debugger_depth:
            self._callback(info)


class observe(Scope[None]):
    """Call ``callback(info)`` after each stage of each op.

    No plan is replayed meanwhile, and the ops that the callback runs are not observed.
    """

    def __init__(self, callback: Callable[[FrontendOpRunInfo], object]) -> None:
        if not callable(callback):
            raise DispatchTypeError(f"observe: callback must be callable, not {shown(callback)}.")
        self._callback = callback

    def _open(self, frame: Frame) -> None:
        frame.interceptor = _Observer(self._callback)
