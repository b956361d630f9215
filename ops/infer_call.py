"""Matching the parameters of an ``infer`` or ``whole_axes`` function to those of its op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ops.args import REQUIRED, Arg
from ops.dtype import Number
from ops.errors import DefinitionError

RESULT_DTYPE = "result_dtype"
"""An ``infer`` that names this gets the dtype that promotion gives the result."""

_ParameterKind = inspect._ParameterKind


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
    is_like_broadcast: bool
    """Whether it takes every input in order, and then ``result_dtype`` alone. Most do."""

    @classmethod
    def between(
        cls, function: Callable[..., Any], args: Sequence[Arg], role: str = "infer"
    ) -> Self:
        """Match ``function`` to an op's arguments. Raise DefinitionError if they do not fit."""
        parameters = inspect.signature(function).parameters.values()
        inputs = [arg for arg in args if arg.input]
        position = {arg.name: i for i, arg in enumerate(inputs)}
        attributes = [arg.name for arg in args if not arg.input]
        named = {*attributes, RESULT_DTYPE}
        by_name = all(
            parameter.name in named
            or parameter.name in position
            or parameter.kind >= _ParameterKind.KEYWORD_ONLY
            for parameter in parameters
        )
        unmatched_inputs = list(range(len(inputs)))
        positional: list[tuple[int | str, bool]] = []
        keywords: dict[str, int | str] = {}
        skipped_a_default = False  # After that, the later parameters must go by keyword.
        for parameter in parameters:
            source: int | str
            is_keyword_only = parameter.kind is _ParameterKind.KEYWORD_ONLY
            if parameter.kind is _ParameterKind.VAR_POSITIONAL:
                positional += [(i, inputs[i].variadic) for i in unmatched_inputs]
                unmatched_inputs = []
                continue
            if parameter.kind is _ParameterKind.VAR_KEYWORD:
                used = {each for each, _ in positional}
                keywords |= {name: name for name in attributes if name not in used}
                continue
            if parameter.name in named:
                source = parameter.name
            elif parameter.name in position and (by_name or is_keyword_only):
                source = position[parameter.name]
                unmatched_inputs = [i for i in unmatched_inputs if i != source]
            elif unmatched_inputs and not by_name and not is_keyword_only:
                source = unmatched_inputs.pop(0)
            elif parameter.default is not REQUIRED:
                skipped_a_default = True
                continue
            else:
                raise DefinitionError(f"{role} takes {parameter.name}, which the op does not have.")
            if skipped_a_default or is_keyword_only:
                keywords[parameter.name] = source
            else:
                positional.append((source, False))
        if unmatched_inputs and not by_name:
            raise DefinitionError(
                f"{role} has no parameter for the input {inputs[unmatched_inputs[0]].name}."
            )
        sources = {*keywords.values(), *(each for each, _ in positional)}
        needed = frozenset(name for name in attributes if name in sources)
        in_order = positional == [(i, False) for i in range(len(inputs))]
        is_like_broadcast = in_order and not needed and list(keywords) == [RESULT_DTYPE]
        return cls(function, tuple(positional), tuple(keywords.items()), needed, is_like_broadcast)

    def run(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], result_dtype: Number | None
    ) -> Any:
        """Call the function for one call of the op."""
        if self.is_like_broadcast:
            return self.function(*inputs, result_dtype=result_dtype)
        # The only name that is not among the attributes is RESULT_DTYPE.
        args, kwargs = [], {}
        for source, spread in self.positional:
            if type(source) is str:
                args.append(attributes.get(source, result_dtype))
            elif spread:
                args.extend(inputs[source])
            else:
                args.append(inputs[source])
        for name, source in self.keywords:
            if type(source) is int:
                kwargs[name] = inputs[source]
            else:
                kwargs[name] = attributes.get(name, result_dtype)
        return self.function(*args, **kwargs)
