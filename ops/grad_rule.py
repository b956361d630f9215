"""Gradient rules, and matching their parameters to those of their op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ops.args import Arg
from ops.errors import DefinitionError, listed, shown, suggest

Grad = Mapping[Any, Callable[..., Any] | None]
"""The rule for each input's name, or for a tuple of names. None says that no gradient flows."""

OUT = "out"
NEEDED = "needed"
SPEC = "_spec"


class GradRule(NamedTuple):
    """A rule, as in ``lambda xp, g, x2: ...``. The names of its parameters say what is saved.

    A first parameter ``xp`` gets the namespace, and the next one the result's gradient. Each of the
    others is an input, an attribute, ``out``, or an input's spec such as ``x_spec``. A joint rule
    may also take ``needed``.
    """

    function: Callable[..., Any]
    takes_namespace: bool
    saves: tuple[str, ...]
    is_positional: bool
    """Whether what is saved can be passed by position."""
    joint_inputs: tuple[str, ...] = ()
    """The inputs of a joint rule, which returns a gradient for each. Empty for any other rule."""

    @classmethod
    def of(cls, key: str | tuple[str, ...], function: Any, args: Sequence[Arg]) -> Self:
        """Read the rule for an input or a tuple of inputs, or raise DefinitionError."""
        joint_inputs = key if isinstance(key, tuple) else ()
        rule = f"the rule for {listed(joint_inputs, 'and') if joint_inputs else key}"
        if not callable(function):
            raise DefinitionError(f"{rule} must be a function or None, not {shown(function)}.")
        parameters = list(inspect.signature(function).parameters.values())
        takes_namespace = bool(parameters) and parameters[0].name == "xp"
        if takes_namespace:
            del parameters[0]
        if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise DefinitionError(f"{rule} needs a parameter for the gradient.")
        known = [*(x.name for x in args), OUT, *(x.name + SPEC for x in args if x.input)]
        others = parameters[1:]
        if joint_inputs:
            if NEEDED in known and any(each.name == NEEDED for each in others):
                raise DefinitionError(
                    f"{rule} takes {NEEDED}, which is also a parameter of the op. Rename the op's."
                )
            known.append(NEEDED)
        for each in others:
            if each.name not in known and each.default is each.empty:
                hint = suggest(each.name, known) or f" It may take {listed(known, 'and')}."
                if each.name == NEEDED:
                    hint = " Only a rule for a tuple of inputs may take it."
                raise DefinitionError(
                    f"{rule} takes {each.name}, which the op does not have.{hint}"
                )
        saves = tuple(each.name for each in others if each.name in known)
        is_positional = all(x.name in known and x.kind < x.VAR_POSITIONAL for x in others)
        return cls(function, takes_namespace, saves, is_positional, joint_inputs)


def read_rules(grad: Grad, args: Sequence[Arg]) -> dict[str, GradRule | None]:
    """The rules of one op, by each input's name. The inputs of a joint rule share that rule."""
    inputs = [each.name for each in args if each.input]
    rules: dict[str, GradRule | None] = {}
    for key, function in grad.items():
        for name in key if isinstance(key, tuple) and key else [key]:
            if name not in inputs:
                hint = suggest(name, inputs)
                raise DefinitionError(
                    f"grad has a rule for {shown(name)}, which is no input.{hint}"
                )
            if name in rules:
                raise DefinitionError(f"grad names {name} twice. An input has one rule.")
            rules[name] = None
        if function is not None:
            rule = GradRule.of(key, function, args)
            rules.update(dict.fromkeys(rule.joint_inputs or [key], rule))
    return rules
