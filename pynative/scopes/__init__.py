"""The scopes that users open: ``autocast``, ``promotion``, ``scope`` and ``observe``."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from ops.args import AutocastRule
from ops.attributes import check_for
from ops.dtype import HALVES, as_dtype, float16, float32
from ops.errors import DispatchTypeError, DispatchValueError, errors_of, shown
from ops.promotion import get_rule_set
from ops.registry import get_op_def
from pynative.backend.kept_casts import Keeper
from pynative.mode import Layer, Mode, Policy
from pynative.pipeline import STAGES
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes.base import Scope

_check_level = check_for(Literal["auto", "all"])
_check_rules = check_for(Mapping)
_check_rule = check_for(AutocastRule)
_check_patterns = check_for(tuple[str, ...])


class autocast(Scope[None]):
    """Run ops in a low-precision ``dtype``. ``autocast(None)`` turns that off.

    At ``level="auto"`` each op follows its own rule, and at "all" every op runs low. ``rules``
    changes the rule of ops, by name. Ops run in float32 in the scopes that match a pattern of
    ``keep_float32``, and in the scopes below those.
    """

    def __init__(
        self,
        dtype: Any = float16,
        *,
        level: Literal["auto", "all"] = "auto",
        rules: Mapping[Any, AutocastRule] | None = None,
        keep_float32: Sequence[str] = (),
    ) -> None:
        with errors_of("autocast"):
            self.dtype = None if dtype is None else as_dtype(dtype)
            if self.dtype not in (None, *HALVES, float32):
                raise DispatchValueError(
                    f"dtype must be float16, bfloat16, float32 or None, not {self.dtype}."
                )
            self.level: Literal["auto", "all"] = _check_level("level", level)
            self.rules: dict[str, AutocastRule] = {
                get_op_def(op).name: _check_rule(f"the rule for {get_op_def(op).name}", rule)
                for op, rule in _check_rules("rules", {} if rules is None else rules).items()
            }
            patterns = [keep_float32] if isinstance(keep_float32, str) else keep_float32
            self.keep_float32: tuple[str, ...] = _check_patterns("keep_float32", patterns)

    def __repr__(self) -> str:
        keep = list(self.keep_float32)
        options = {
            "level": self.level != "auto" and self.level,
            "rules": self.rules,
            "keep_float32": keep,
        }
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"pn.autocast({f'pn.{self.dtype}' if self.dtype else None}{given})"

    def _open(self) -> Layer:
        key = f"{self.dtype} {self.level} {self.rules}"
        settings = (self.level, dict(self.rules), self.keep_float32, key)
        policy = None if self.dtype is None else Policy(self.dtype, *settings)
        keeper = Keeper()  # Used only if this is the outermost autocast.

        def apply(mode: Mode) -> None:
            mode.policy = policy
            if policy and not mode.keeper:
                mode.keeper = keeper

        return Layer(self, apply, keeper.release)


class promotion(Scope[None]):
    """Promote dtypes by a rule set: "default", "strict", "mindspore", "torch" or "numpy"."""

    def __init__(self, name: str) -> None:
        with errors_of("promotion"):
            self._rules = get_rule_set(name)

    def _open(self) -> Layer:
        return Layer(self, self._apply)

    def _apply(self, mode: Mode) -> None:
        mode.rules = self._rules


class scope(Scope[None]):
    """Name the ops inside. Nested names are joined with dots."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            kind = DispatchValueError if isinstance(name, str) else DispatchTypeError
            raise kind(f"scope: name must be a string that is not empty, not {shown(name)}.")
        self._name = name

    def _open(self) -> Layer:
        return Layer(self, self._apply)

    def _apply(self, mode: Mode) -> None:
        mode.scope = f"{mode.scope}.{self._name}" if mode.scope else self._name


Observer = Callable[[FrontendOpRunInfo], object]


def observing(callback: Observer, *stages: str) -> Callable[[Mode], None]:
    """What a layer does to add an observer of some stages, or by default of all."""
    names = frozenset(stages or [stage.__name__ for stage in STAGES])

    def apply(mode: Mode) -> None:
        mode.observers += ((callback, names),)
        mode.observed_stages |= names

    return apply


class observe(Scope[None]):
    """Call ``callback(info)`` after each stage of each op.

    No plan is replayed meanwhile, and the ops that the callback runs are not observed.
    """

    def __init__(self, callback: Observer) -> None:
        if not callable(callback):
            raise DispatchTypeError(f"observe: callback must be callable, not {shown(callback)}.")
        self._callback = callback

    def _open(self) -> Layer:
        return Layer(self, observing(self._callback))
