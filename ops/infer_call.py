"""Matching the parameters of an ``infer`` function to those of its op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ops.args import REQUIRED, Arg
from ops.dtype import Number
from ops.errors import DefinitionError

RESULT_DTYPE = "result_dtype"
"""An ``infer`` that names this gets the dtype that promotion gives the result."""

_Kind = inspect._ParameterKind


class InferCall(NamedTuple):
    """An ``infer`` function, and where each of its arguments comes from.

    A parameter named as an attribute gets that attribute. The others get the inputs: by name if
    all are named as inputs, else in order.
    """

    function: Callable[..., Any]
    positional: tuple[tuple[Any, bool], ...]
    """An input's position or an attribute's name, and whether to spread it as ``*args``."""
    keywords: tuple[tuple[str, int | str], ...]
    attributes: frozenset[str]
    """The attributes that it names. Plans depend on these alone."""

    @classmethod
    def between(cls, function: Callable[..., Any], args: Sequence[Arg]) -> Self:
        """Match ``function`` to an op's arguments, or say why it cannot be."""
        parameters = inspect.signature(function).parameters.values()
        inputs = [arg for arg in args if arg.input]
        position = {arg.name: i for i, arg in enumerate(inputs)}
        attributes = [arg.name for arg in args if not arg.input]
        named = {*attributes, RESULT_DTYPE}
        by_name = all(
            p.name in named or p.name in position or p.kind >= _Kind.KEYWORD_ONLY
            for p in parameters
        )
        waiting = list(range(len(inputs)))
        positional: list[tuple[int | str, bool]] = []
        keywords: dict[str, int | str] = {}
        skipped = False  # Once a parameter keeps its default, the later ones go by keyword.
        for p in parameters:
            source: int | str
            if p.kind is _Kind.VAR_POSITIONAL:
                positional += [(i, inputs[i].variadic) for i in waiting]
                waiting = []
                continue
            if p.kind is _Kind.VAR_KEYWORD:
                used = {each for each, _ in positional}
                keywords |= {name: name for name in attributes if name not in used}
                continue
            if p.name in named:
                source = p.name
            elif p.name in position and (by_name or p.kind is _Kind.KEYWORD_ONLY):
                source = position[p.name]
                waiting = [i for i in waiting if i != source]
            elif waiting and not by_name and p.kind is not _Kind.KEYWORD_ONLY:
                source = waiting.pop(0)
            elif p.default is not REQUIRED:
                skipped = True
                continue
            else:
                raise DefinitionError(f"infer takes {p.name}, which the op does not have.")
            if skipped or p.kind is _Kind.KEYWORD_ONLY:
                keywords[p.name] = source
            else:
                positional.append((source, False))
        if waiting and not by_name:
            raise DefinitionError(
                f"infer has no parameter for the input {inputs[waiting[0]].name}."
            )
        sources = {*keywords.values(), *(each for each, _ in positional)}
        needed = frozenset(name for name in attributes if name in sources)
        return cls(function, tuple(positional), tuple(keywords.items()), needed)

    def __call__(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], result_dtype: Number | None
    ) -> Any:
        """Call the function for one call of the op."""
        args, kwargs = [], {}
        for source, spread in self.positional:
            if type(source) is str:
                args.append(attributes.get(source, result_dtype))
            elif spread:
                args.extend(inputs[source])
            else:
                args.append(inputs[source])
        for name, source in self.keywords:
            kwargs[name] = (
                inputs[source] if type(source) is int else attributes.get(name, result_dtype)
            )
        return self.function(*args, **kwargs)
