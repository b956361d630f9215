"""Gradient rules, and matching their parameters to those of their op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ops.args import Arg
from ops.errors import DefinitionError, listed, shown, suggest

Grad = Mapping[str, Callable[..., Any] | None]
"""For each input by name, its rule. None says that no gradient flows to it."""

OUT = "out"
SPEC = "_spec"


class GradRule(NamedTuple):
    """A rule, as in ``lambda xp, g, x2: ...``. The names of its parameters say what is saved.

    A first parameter ``xp`` gets the namespace, and the next one the result's gradient. Each of the
    others is an input, an attribute, ``out``, or an input's spec such as ``x_spec``.
    """

    function: Callable[..., Any]
    takes_namespace: bool
    saves: tuple[str, ...]
    is_positional: bool
    """Whether what is saved can be passed by position."""

    @classmethod
    def of(cls, name: str, function: Any, args: Sequence[Arg]) -> Self:
        """Read the rule for the input ``name``. Raise DefinitionError if it does not fit."""
        if not callable(function):
            raise DefinitionError(
                f"the rule for {name} must be a function or None, not {shown(function)}."
            )
        parameters = list(inspect.signature(function).parameters.values())
        takes_namespace = bool(parameters) and parameters[0].name == "xp"
        if takes_namespace:
            del parameters[0]
        if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise DefinitionError(f"the rule for {name} needs a parameter for the gradient.")
        known = [*(x.name for x in args), OUT, *(x.name + SPEC for x in args if x.input)]
        others = parameters[1:]
        for each in others:
            if each.name not in known and each.default is each.empty:
                hint = suggest(each.name, known) or f" It may take {listed(known, 'and')}."
                raise DefinitionError(
                    f"the rule for {name} takes {each.name}, which the op does not have.{hint}"
                )
        saves = tuple(each.name for each in others if each.name in known)
        is_positional = all(x.name in known and x.kind < x.VAR_POSITIONAL for x in others)
        return cls(function, takes_namespace, saves, is_positional)


def read_rules(grad: Grad, args: Sequence[Arg]) -> dict[str, GradRule | None]:
    """The rules of one op."""
    inputs = [each.name for each in args if each.input]
    for name in grad:
        if name not in inputs:
            raise DefinitionError(
                f"grad has a rule for {shown(name)}, which is no input.{suggest(name, inputs)}"
            )
    return {x: None if rule is None else GradRule.of(x, rule, args) for x, rule in grad.items()}
