"""``LayerRecipes``: each scope's recipe in one open ``autocast``, and what has been quantised."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ops.errors import DispatchTypeError, shown
from ops.recipes import Recipe, Role, get_recipe
from pynative.patterns import match_scope

Choices = dict[str, Recipe | None]
"""Recipes by pattern. The first pattern that covers a scope wins."""


def checked_recipes(recipe: object) -> Choices:
    """Read a user's ``recipe=``, which is a name or ``{pattern: name or None}``."""
    if not isinstance(recipe, Mapping):
        return {"*": get_recipe(recipe)}
    if wrong := [each for each in recipe if not isinstance(each, str)]:
        raise DispatchTypeError(f"a pattern in recipe must be a string, not {shown(wrong[0])}.")
    return {x: None if name is None else get_recipe(name) for x, name in recipe.items()}


class Product(NamedTuple):
    """The recipe of one matrix product, and what its two factors are."""

    recipe: Recipe
    left: Role = "input"
    right: Role = "weight"
    pattern: str = "*"

    def gradient_for(self, factor: int) -> "Product":
        """The product that gives the gradient of the left factor (0), or of the right one (1)."""
        if factor == 0:
            return Product(self.recipe, "gradient", self.right, self.pattern)
        return Product(self.recipe, self.left, "gradient", self.pattern)


class LayerRecipes:
    """It is made anew each time that an ``autocast`` with a recipe opens."""

    def __init__(self, choices: Choices, cleanups: list[Callable[[], object]]) -> None:
        self._choices, self._patterns = choices, tuple(choices)
        self.scopes: dict[str, str | None] = {}
        """For the scope of each layer that has run, the pattern that chose its recipe, if any."""
        self.kept: dict[str, None] = {}
        """The scopes of the layers that have run with no recipe."""
        self.switched_off: dict[str, None] = {}
        """Those of them that have a recipe, but for which a torch model has turned autocast off."""
        self.has_quantized = False
        self.warns = True
        """False if a tool reports the problems in its own way."""
        self.is_open = True
        self.cleanups = cleanups
        """They are called when the ``autocast`` closes."""
        self.weights: dict[object, Any] = {}
        """The quantised weights of torch's layers. Our own are in the ``CastCache``."""
        self.probe: Callable[..., Any] | None = None
        """If this is set, no layer is quantised, and each of torch's passes its result to it."""

    @property
    def names(self) -> list[str]:
        """The names of the recipes."""
        return list(dict.fromkeys(each.name for each in self._choices.values() if each))

    def for_layer(self, scope: str, is_kept: bool, is_on: bool = True) -> Product | None:
        """Note that a layer runs, and return its product unless it stays unquantised."""
        pattern = self.scopes[scope] = _first_match(self._patterns, scope)
        if pattern is None or is_kept or (recipe := self._choices[pattern]) is None:
            self.kept[scope] = None
            return None
        if not is_on:
            self.kept[scope] = self.switched_off[scope] = None
            return None
        self.has_quantized = True
        return Product(recipe, pattern=pattern)

    def problems(self) -> list[str]:
        """Sentences on a recipe that has quantised nothing, or on patterns with no effect."""
        if not self.scopes:
            problem = (
                "the recipe quantised nothing, since no linear layer ran under it. An inner "
                "autocast replaces it."
            )
            if "torch" in sys.modules:
                problem += (
                    " Torch's layers count only inside pn.torch.wrap or with --torch, and not in "
                    "float64 or on the meta device."
                )
            return [problem]
        unused = [each for each in self._patterns if each not in self.scopes.values()]
        problems = [f"the recipe's pattern {each!r} {self._why_unused(each)}" for each in unused]
        if self.switched_off:
            first, *others = self.switched_off
            layers = repr(first) + (f" and {len(others)} more" if others else "")
            problems.append(f"the recipe left out {layers}, where the model turns autocast off.")
        if not self.has_quantized:
            problems.append("the recipe quantised nothing, since it keeps every layer as it is.")
        return problems

    def _why_unused(self, pattern: str) -> str:
        for scope, winner in self.scopes.items():
            if match_scope((pattern,), scope) is not None:
                return f"has no effect, since {winner!r} is listed first. Move it to the front."
        if any(match_scope((f"*.{pattern}",), scope) for scope in self.scopes):
            return f"matched no layer. It starts at the outermost scope: try {'*.' + pattern!r}."
        return "matched no layer."

    def close(self) -> list[str]:
        """Free the weights, and return the problems that are still to be reported."""
        warns, self.warns, self.is_open = self.warns, False, False
        self.weights.clear()
        return self.problems() if warns else []


@functools.lru_cache(maxsize=4096)
def _first_match(patterns: tuple[str, ...], scope: str) -> str | None:
    return next((each for each in patterns if match_scope((each,), scope) is not None), None)
