"""``Settings``: everything that the open scopes tell the stages."""

from collections.abc import Mapping
from typing import Literal

import attrs

from ops.args import AutocastRule
from ops.device import Device
from ops.dtype import Number
from ops.promotion import RULE_SETS, RuleSet
from pynative.layer_recipes import LayerRecipes, Product
from pynative.patterns import match_scope


@attrs.frozen(eq=False)
class AutocastPolicy:
    """The arguments of one ``autocast``."""

    dtype: Number
    level: Literal["auto", "all"] = "auto"
    rules: Mapping[str, AutocastRule] = attrs.Factory(dict)
    keep_float32: tuple[str, ...] = ()
    recipe: str | Mapping[str, str | None] | None = None
    recipes: LayerRecipes | None = None
    """The state of ``recipe`` in one entry of the ``autocast``."""
    product: Product | None = None
    """In the gradient rule of a quantised product, how the rule's own product is quantised."""
    key: str = attrs.field()
    """The part of the policy that plans depend on. No layer's plan is kept under a recipe."""

    @key.default
    def _key(self) -> str:
        has_recipe = self.recipes is not None or self.product is not None
        return f"{self.dtype} {self.level} {self.rules}{' recipe' * has_recipe}"


@attrs.frozen
class Settings:
    """All that a stage may read besides the call itself."""

    rules: RuleSet = RULE_SETS["default"]
    autocast: AutocastPolicy | None = None
    scope: str = ""
    device: Device | None = None
    """The device of new tensors, if ``pn.device`` has set one."""

    @property
    def keep_float32_match(self) -> str | None:
        """The ``keep_float32`` pattern that covers the scope, if there is one."""
        patterns = self.autocast and self.autocast.keep_float32
        return match_scope(patterns, self.scope) if patterns and self.scope else None

    @property
    def key(self) -> str:
        """The part of a plan's key that comes from the settings. It leaves out the scope's name."""
        key = self.rules.name
        if self.autocast is not None:
            key = f"{key} {self.autocast.key}{'' if self.keep_float32_match is None else ' kept'}"
        return key if self.device is None else f"{key} on {self.device}"
